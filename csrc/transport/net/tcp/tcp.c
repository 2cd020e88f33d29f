/* Puts over TCP. Socket 0 carries each put's header and then its data. A large put is split into
 * one stripe per socket. Both ends derive the stripes from its size, so the others carry only data.
 *
 * Each end finishes a put on all sockets before it starts the next, which keeps writes and signals
 * in order. The kernel's buffers keep the sockets busy meanwhile. Nothing flows back: unread bytes
 * would turn the sender's close into a reset, which drops what it has not transmitted yet. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/status.h"
#include "base/system.h"
#include "transport/net/net.h"

enum {
    STRIPED_FROM = 128 << 10,
    STRIPE_UNIT = 4 << 10,
    AHEAD_BYTES = 20 << 10, /* a put of 16 KiB, and the small ones around it */
    PUTS_AT_ONCE = 32,
    /* These two bound an `advance`, so that a long put does not hold up other connections. */
    CALL_BYTES = 1 << 20, /* of one stripe in one system call */
    MOST_ROUNDS = 4,
};

typedef struct header { /* little-endian */
    uint64_t to, bytes, word, value;
} header;
_Static_assert(sizeof(header) == 32 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "headers travel as they are");

typedef struct state {
    /* How much of the current put each socket has carried. The sender counts the header too. */
    uint64_t done[MSCC_MOST_SOCKETS];

    /* The rest is the receiver's. */
    bool in_put;
    header put;
    size_t start, end; /* of the bytes in `ahead`: read from socket 0, but not yet delivered */
    char ahead[];
} state;

/* One call of `advance`. */
typedef struct turn {
    mscc_net_conn *conn;
    state *own;
    bool spent[MSCC_MOST_SOCKETS]; /* a call was short, so the socket is full or empty */
    bool moved;
} turn;

typedef struct stripe {
    uint64_t start, bytes;
} stripe;

static uint32_t stripes_in(const mscc_net_conn *conn, uint64_t bytes) {
    return bytes < STRIPED_FROM ? 1 : conn->socket_count;
}

static stripe stripe_of(const mscc_net_conn *conn, uint64_t bytes, uint32_t socket) {
    const uint32_t count = stripes_in(conn, bytes);
    const uint64_t each = bytes / count / STRIPE_UNIT * STRIPE_UNIT, start = socket * each;
    return (stripe){start, socket == count - 1 ? bytes - start : each};
}

static mscc_status closed(void) {
    return mscc_fail(MSCC_ERR_PEER, "the peer has closed its TCP connection");
}

static mscc_status failure(const mscc_net_conn *conn) {
    const int code = errno;
    if (code == EPIPE || code == ECONNRESET || code == ECONNREFUSED) return closed();
    mscc_set_errno_error(conn->sends ? "send over TCP" : "receive over TCP");
    if (code != ETIMEDOUT && code != EHOSTUNREACH && code != EHOSTDOWN && code != ENETUNREACH &&
        code != ENETDOWN) {
        return MSCC_ERR_SYSTEM;
    }
    return mscc_fail(MSCC_ERR_TIMEOUT, "%s; check the peer's machine and the network to it",
                     mscc_last_error());
}

/* One system call, in the connection's direction. The parts are not all empty. */
static mscc_status carry(turn *now, uint32_t socket, struct iovec *parts, size_t count,
                         uint64_t *carried) {
    const mscc_net_conn *conn = now->conn;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t result;
    do {
        result = conn->sends ? sendmsg(conn->sockets[socket], &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                             : recvmsg(conn->sockets[socket], &message, MSG_DONTWAIT);
    } while (result < 0 && errno == EINTR);
    if (result == 0) return closed();
    if (result < 0 && errno != EAGAIN) return failure(conn);
    uint64_t asked = 0;
    for (size_t i = 0; i < count; i++) asked += parts[i].iov_len;
    *carried = result < 0 ? 0 : (uint64_t)result;
    now->spent[socket] = *carried < asked;
    now->moved |= *carried != 0;
    return MSCC_OK;
}

/* The next part of a stripe of the put that lies at `offset` in this end's region. */
static struct iovec next_part(const mscc_net_conn *conn, uint64_t offset, stripe cut,
                              uint64_t done) {
    if (done == cut.bytes) return (struct iovec){0};
    return (struct iovec){conn->region->data + offset + cut.start + done,
                          MSCC_MIN_OF(cut.bytes - done, CALL_BYTES)};
}

/* Works on the current put's stripes after the first. */
static mscc_status carry_stripes(turn *now, uint64_t offset, uint64_t bytes) {
    for (uint32_t socket = 1; socket < stripes_in(now->conn, bytes); socket++) {
        uint64_t *done = &now->own->done[socket], carried = 0;
        struct iovec part =
            next_part(now->conn, offset, stripe_of(now->conn, bytes, socket), *done);
        if (part.iov_len == 0 || now->spent[socket]) continue;
        MSCC_TRY(carry(now, socket, &part, 1, &carried));
        *done += carried;
    }
    return MSCC_OK;
}

static bool stripes_are_through(const turn *now, uint64_t bytes) {
    for (uint32_t socket = 1; socket < stripes_in(now->conn, bytes); socket++) {
        if (now->own->done[socket] < stripe_of(now->conn, bytes, socket).bytes) return false;
    }
    return true;
}

/* Sends socket 0's part of the current put, and of the following ones up to the first large one. */
static mscc_status send_first_stripes(turn *now) {
    const mscc_net_conn *conn = now->conn;
    header headers[PUTS_AT_ONCE];
    struct iovec parts[2 * PUTS_AT_ONCE];
    size_t count = 0;
    const uint64_t puts = MSCC_MIN_OF(conn->queued - conn->finished, PUTS_AT_ONCE);
    for (uint64_t i = 0, done = now->own->done[0]; i < puts; i++, done = 0) {
        const mscc_put *put = mscc_conn_put(conn, conn->finished + i);
        headers[i] = (header){put->to, put->bytes, put->word, put->value};
        if (done < sizeof(header)) {
            parts[count++] = (struct iovec){(char *)&headers[i] + done, sizeof(header) - done};
        }
        done -= MSCC_MIN_OF(done, sizeof(header));
        parts[count] = next_part(conn, put->from, stripe_of(conn, put->bytes, 0), done);
        count += parts[count].iov_len != 0;
        if (put->bytes >= STRIPED_FROM) break;
    }
    uint64_t carried = 0;
    if (count != 0 && !now->spent[0]) MSCC_TRY(carry(now, 0, parts, count, &carried));
    now->own->done[0] += carried;
    return MSCC_OK;
}

static void retire_sent_puts(turn *now) {
    mscc_net_conn *conn = now->conn;
    uint64_t *done = now->own->done;
    for (; conn->finished < conn->queued; conn->finished++) {
        const uint64_t bytes = mscc_conn_put(conn, conn->finished)->bytes;
        const uint64_t on_first = sizeof(header) + stripe_of(conn, bytes, 0).bytes;
        if (done[0] < on_first || !stripes_are_through(now, bytes)) return;
        done[0] -= on_first;
        memset(done + 1, 0, (MSCC_MOST_SOCKETS - 1) * sizeof *done);
    }
}

static mscc_status send_round(turn *now) {
    const mscc_net_conn *conn = now->conn;
    if (conn->finished == conn->queued) return MSCC_OK;
    MSCC_TRY(send_first_stripes(now));
    retire_sent_puts(now);
    if (conn->finished == conn->queued) return MSCC_OK;
    const mscc_put *put = mscc_conn_put(conn, conn->finished);
    MSCC_TRY(carry_stripes(now, put->from, put->bytes));
    retire_sent_puts(now);
    return MSCC_OK;
}

static mscc_status check_header(const mscc_region *region, const header *put) {
    if (put->to <= region->bytes && put->bytes <= region->bytes - put->to &&
        (put->word == MSCC_NO_WORD || put->word < region->word_count)) {
        return MSCC_OK;
    }
    return mscc_fail(MSCC_ERR_SYSTEM,
                     "a put of %" PRIu64 " bytes at %" PRIu64 " with word %" PRId64
                     " leads outside a region of %" PRIu64 " bytes and %" PRIu64
                     " words; check that all ranks run the same build",
                     put->bytes, put->to, (int64_t)put->word, region->bytes, region->word_count);
}

/* Delivers all that needs no system call. What stays in `ahead` is less than a header, or lies
 * behind a put that waits for another socket, so an event will come for it. */
static mscc_status deliver(turn *now) {
    const mscc_region *region = now->conn->region;
    state *own = now->own;
    const header *put = &own->put;
    for (;;) {
        if (!own->in_put) {
            if (own->end - own->start < sizeof *put) return MSCC_OK;
            memcpy(&own->put, own->ahead + own->start, sizeof *put);
            MSCC_TRY(check_header(region, put));
            own->start += sizeof *put;
            own->in_put = true;
            memset(own->done, 0, sizeof own->done);
        }
        const uint64_t missing = stripe_of(now->conn, put->bytes, 0).bytes - own->done[0];
        const size_t here = MSCC_MIN_OF(missing, own->end - own->start);
        if (here != 0) memcpy(region->data + put->to + own->done[0], own->ahead + own->start, here);
        own->start += here;
        own->done[0] += here;
        if (here < missing || !stripes_are_through(now, put->bytes)) return MSCC_OK;
        mscc_conn_signal(now->conn, put->word, put->value);
        own->in_put = false;
    }
}

/* Reads the current put's first stripe into the region, and what follows it into `ahead`. */
static mscc_status receive_first_stripe(turn *now) {
    state *own = now->own;
    struct iovec parts[2] = {0};
    bool reaches_end = true;
    if (own->in_put) {
        const stripe cut = stripe_of(now->conn, own->put.bytes, 0);
        if (own->done[0] == cut.bytes) return MSCC_OK;
        parts[0] = next_part(now->conn, own->put.to, cut, own->done[0]);
        reaches_end = own->done[0] + parts[0].iov_len == cut.bytes;
    }
    memmove(own->ahead, own->ahead + own->start, own->end - own->start);
    own->end -= own->start;
    own->start = 0;
    if (reaches_end) parts[1] = (struct iovec){own->ahead + own->end, AHEAD_BYTES - own->end};
    uint64_t carried = 0;
    MSCC_TRY(carry(now, 0, parts + !own->in_put, 1 + own->in_put, &carried));
    const uint64_t direct = MSCC_MIN_OF(carried, parts[0].iov_len);
    own->done[0] += direct;
    own->end += carried - direct;
    return MSCC_OK;
}

/* A socket is read only when the next put needs it. So its EOF is seen only after all earlier puts,
 * even if it arrived before them. */
static mscc_status receive_round(turn *now) {
    const state *own = now->own;
    if (!now->spent[0]) MSCC_TRY(receive_first_stripe(now));
    MSCC_TRY(deliver(now));
    if (!own->in_put) return MSCC_OK;
    MSCC_TRY(carry_stripes(now, own->put.to, own->put.bytes));
    return deliver(now);
}

static mscc_status tcp_advance(mscc_net_conn *conn, bool *moved) {
    turn now = {.conn = conn, .own = conn->own, .moved = true};
    mscc_status status = MSCC_OK;
    for (int round = 0; round < MOST_ROUNDS && now.moved && status == MSCC_OK; round++) {
        now.moved = false;
        status = conn->sends ? send_round(&now) : receive_round(&now);
        if (now.moved) *moved = true;
    }
    return status;
}

static mscc_status tcp_choose_nic(mscc_nic_hints hints, const mscc_nic **nic) {
    static const mscc_nic only = {.name = "tcp", .numa_node = -1};
    (void)hints;
    *nic = &only;
    return MSCC_OK;
}

/* The sockets announce all events, so there is nothing to complete. */
static mscc_status tcp_open_cq(mscc_cq *cq) {
    cq->descriptor = -1;
    return MSCC_OK;
}

static void tcp_close_cq(mscc_cq *cq) {
    (void)cq;
}

static bool tcp_poll(mscc_cq *cq) {
    (void)cq;
    return false;
}

static bool tcp_arm(mscc_cq *cq) {
    (void)cq;
    return true;
}

static mscc_status tcp_reg_mr(mscc_region *region) {
    if (!region->on_gpu) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "TCP cannot reach GPU memory");
}

static void tcp_dereg_mr(mscc_region *region) {
    (void)region;
}

static mscc_status tcp_open(mscc_net_conn *conn, mscc_conn_handle *own) {
    *own = (mscc_conn_handle){0};
    conn->own = calloc(1, sizeof(state) + (conn->sends ? 0 : AHEAD_BYTES));
    return conn->own ? MSCC_OK : mscc_fail_errno("allocate a TCP connection");
}

static mscc_status tcp_connect(mscc_net_conn *conn, const mscc_conn_handle *theirs) {
    (void)conn, (void)theirs;
    return MSCC_OK;
}

static void tcp_close(mscc_net_conn *conn) {
    free(conn->own);
    conn->own = NULL;
}

const mscc_net mscc_tcp = {
    .name = "tcp",
    .uses_sockets = true,
    .choose_nic = tcp_choose_nic,
    .open_cq = tcp_open_cq,
    .close_cq = tcp_close_cq,
    .poll = tcp_poll,
    .arm = tcp_arm,
    .reg_mr = tcp_reg_mr,
    .dereg_mr = tcp_dereg_mr,
    .open = tcp_open,
    .connect = tcp_connect,
    .advance = tcp_advance,
    .close = tcp_close,
};
