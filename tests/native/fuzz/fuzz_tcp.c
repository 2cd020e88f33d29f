/* The streams of a TCP connection, as its receiving end reads them: any headers, in any pieces. */
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz.h"
#include "transport/net/net.h"

enum { BYTES = 160 << 10, WORDS = 4, PUTS = 6, SOCKETS = 3, STRIPED_FROM = 128 << 10, UNIT = 4096 };

typedef struct header {
    uint64_t to, bytes, word, value;
} header;

typedef struct stream {
    char bytes[PUTS * (sizeof(header) + BYTES)];
    size_t size, sent;
    int socket;
} stream;

static stream streams[SOCKETS];
static char noise[BYTES + PUTS], expected[BYTES];
static uint64_t expected_words[WORDS];

/* Mostly near one end of what is allowed, on either side of it. */
static uint64_t take_number(input *from, uint64_t limit) {
    uint64_t any = 0;
    switch (take_below(from, 8)) {
        case 7: take(from, &any, sizeof any); return any;
        case 6: return UINT64_MAX - take_below(from, 4);
        case 5:
        case 4: return limit + 1 - take_below(from, (uint32_t)MSCC_MIN_OF(limit, 40000));
        default: return take_below(from, (uint32_t)MSCC_MIN_OF(limit, 30000));
    }
}

static void append(stream *to, const void *bytes, size_t size) {
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
}

/* Fills the streams and says what they must do. False if they end with a header to refuse. */
static bool compose(input *from, uint32_t sockets) {
    for (uint32_t left = take_below(from, PUTS + 1); left > 0; left--) {
        header put = {.value = left};
        put.bytes = take_number(from, BYTES);
        put.to = take_number(from, put.bytes < BYTES ? BYTES - put.bytes : 1);
        put.word = take_number(from, WORDS);
        append(&streams[0], &put, sizeof put);
        if ((unsigned __int128)put.to + put.bytes > BYTES ||
            (put.word >= WORDS && put.word != MSCC_NO_WORD)) {
            append(&streams[0], noise, 100);
            return false;
        }
        const uint32_t count = put.bytes < STRIPED_FROM ? 1 : sockets;
        const uint64_t each = put.bytes / count / UNIT * UNIT;
        for (uint32_t i = 0; i < count; i++) {
            append(&streams[i], noise + left + i * each,
                   i + 1 < count ? each : put.bytes - i * each);
        }
        memcpy(expected + put.to, noise + left, put.bytes);
        if (put.word != MSCC_NO_WORD) expected_words[put.word] = put.value;
    }
    return true;
}

/* Closes the socket after its last byte, however far behind the others are. */
static void feed(stream *one, size_t most) {
    if (one->socket < 0) return;
    const size_t bytes = MSCC_MIN_OF(most, one->size - one->sent);
    const ssize_t sent = send(one->socket, one->bytes + one->sent, bytes, MSG_NOSIGNAL);
    if (sent > 0) one->sent += (size_t)sent;
    if (one->sent < one->size) return;
    close(one->socket);
    one->socket = -1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static uint64_t seed;
    if (seed == 0) {
        for (size_t i = 0; i < sizeof noise; i++) noise[i] = (char)next_random(&seed);
    }
    input from = {data, size};
    uint64_t words[WORDS] = {0};
    mscc_region region = {calloc(1, BYTES), BYTES, words, WORDS, .dma_buf = -1};
    CHECK(region.data);
    memset(expected, 0, sizeof expected);
    memset(expected_words, 0, sizeof expected_words);

    mscc_net_conn conn = {.region = &region, .socket_count = 1 + take_below(&from, SOCKETS)};
    for (uint32_t i = 0; i < conn.socket_count; i++) {
        int pair[2];
        CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
        conn.sockets[i] = pair[0];
        streams[i].socket = pair[1];
        streams[i].size = streams[i].sent = 0;
    }
    mscc_conn_handle handle;
    OK(mscc_tcp.open(&conn, &handle));
    OK(mscc_tcp.connect(&conn, &handle));

    const bool valid = compose(&from, conn.socket_count);
    stream *victim = &streams[take_below(&from, conn.socket_count)];
    const size_t lost = take_below(&from, 8) == 7 ? take_below(&from, 65536) : 0;
    victim->size -= MSCC_MIN_OF(victim->size, lost);

    mscc_status status = MSCC_OK;
    for (uint32_t step = 0; status == MSCC_OK; step++) {
        const bool chosen = from.left > 0;
        stream *next =
            &streams[chosen ? take_below(&from, conn.socket_count) : step % conn.socket_count];
        feed(next, chosen ? take_below(&from, step % 2 ? 50 : 65536) : SIZE_MAX);
        bool moved = false;
        status = mscc_tcp.advance(&conn, &moved);
    }
    if (lost != 0) {
        CHECK(status == MSCC_ERR_PEER || (status == MSCC_ERR_SYSTEM && !valid));
    } else {
        CHECK(status == (valid ? MSCC_ERR_PEER : MSCC_ERR_SYSTEM));
        CHECK(memcmp(region.data, expected, BYTES) == 0);
        CHECK(memcmp(words, expected_words, sizeof words) == 0);
    }

    mscc_tcp.close(&conn);
    for (uint32_t i = 0; i < conn.socket_count; i++) {
        close(conn.sockets[i]);
        if (streams[i].socket >= 0) close(streams[i].socket);
    }
    free(region.data);
    return 0;
}
