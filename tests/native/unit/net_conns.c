/* The contract of transport/net/net.h, with both ends of each connection in this process. They take
 * local ranks 0 and 1, and so two adapters where there are two.
 *
 *   net_conns NET                 everything but a cut
 *   net_conns NET traffic         only puts that must arrive
 *   net_conns NET cut COMMAND     puts after COMMAND has cut the network, and prints the error */
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "check.h"
#include "transport/net/net.h"

enum { KIB = 1 << 10, MIB = 1 << 20, GUARD = 4 * KIB, WORDS = 64, MOST_PUTS = 1000 };

static const mscc_net *net;

/* Its data lies between two guards, and its words end at a third. */
typedef struct memory {
    mscc_region region;
    uint64_t words[WORDS + 1];
} memory;

typedef struct pair {
    mscc_net_conn sender, receiver;
    mscc_conn_handle handles[2];
} pair;

static mscc_status make_memory(memory *own, uint32_t local_rank, uint64_t bytes, bool on_gpu) {
    const int file = memfd_create("conns", MFD_CLOEXEC);
    CHECK(file >= 0 && ftruncate(file, (off_t)bytes + 2 * GUARD) == 0);
    char *start = mmap(NULL, bytes + 2 * GUARD, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(start != MAP_FAILED && madvise(start, bytes + 2 * GUARD, MADV_DONTFORK) == 0);
    *own = (memory){.region = {.data = start + GUARD,
                               .bytes = bytes,
                               .words = own->words,
                               .word_count = WORDS,
                               .on_gpu = on_gpu,
                               .dma_buf = on_gpu ? file : -1}};
    mscc_settings settings;
    OK(mscc_settings_read(NULL, &settings));
    OK(net->choose_nic((mscc_nic_hints){.local_rank = local_rank, .settings = &settings},
                       &own->region.nic));
    const mscc_status status = net->reg_mr(&own->region);
    close(file);
    return status;
}

static void free_memory(memory *own) {
    static const char zeros[GUARD];
    mscc_region *region = &own->region;
    net->dereg_mr(region);
    CHECK(memcmp(region->data - GUARD, zeros, GUARD) == 0);
    CHECK(memcmp(region->data + region->bytes, zeros, GUARD) == 0 && own->words[WORDS] == 0);
    munmap(region->data - GUARD, region->bytes + 2 * GUARD);
}

static void fill(const memory *own, uint64_t seed) {
    for (uint64_t at = 0; at + 8 <= own->region.bytes; at += 8) {
        const uint64_t value = next_random(&seed) | 0x0101010101010101;
        memcpy(own->region.data + at, &value, 8);
    }
}

static pair open_pair(const memory *from, const memory *to) {
    const uint32_t count = net->uses_sockets ? 3 : 1;
    pair own = {.sender = {.sends = true, .region = &from->region, .socket_count = count},
                .receiver = {.region = &to->region, .socket_count = count}};
    for (uint32_t i = 0; i < count; i++) {
        int ends[2];
        CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
        own.sender.sockets[i] = ends[0];
        own.receiver.sockets[i] = ends[1];
    }
    OK(net->open(&own.sender, &own.handles[0]));
    OK(net->open(&own.receiver, &own.handles[1]));
    return own;
}

static pair connect_pair(const memory *from, const memory *to) {
    pair own = open_pair(from, to);
    OK(net->connect(&own.receiver, &own.handles[0]));
    OK(net->connect(&own.sender, &own.handles[1]));
    return own;
}

static void close_end(mscc_net_conn *conn) {
    if (conn->socket_count == 0) return;
    net->close(conn);
    while (conn->socket_count > 0) close(conn->sockets[--conn->socket_count]);
    free(conn->puts);
}

static void close_pair(pair *own) {
    close_end(&own->sender);
    close_end(&own->receiver);
}

/* The ring starts tiny, so that it wraps, and moves as it grows. */
static void queue(mscc_net_conn *conn, mscc_put put) {
    if (conn->queued - conn->finished == conn->capacity) {
        const mscc_net_conn before = *conn;
        conn->capacity = MSCC_MAX_OF(2 * conn->capacity, 2);
        CHECK((conn->puts = malloc(conn->capacity * sizeof put)));
        for (uint64_t i = conn->finished; i < conn->queued; i++) {
            *mscc_conn_put(conn, i) = *mscc_conn_put(&before, i);
        }
        free(before.puts);
    }
    *mscc_conn_put(conn, conn->queued++) = put;
}

/* Advances the ends that are given, and if neither moves, sleeps as the core would. So an event
 * that is never announced shows as a failure here. */
static mscc_status step(mscc_net_conn *sender, mscc_net_conn *receiver) {
    mscc_net_conn *const ends[] = {sender, receiver};
    struct pollfd watched[2 * MSCC_MOST_SOCKETS];
    nfds_t count = 0;
    for (int armed = 0; armed < 2; armed++) {
        bool moved = false;
        for (int i = 0; i < 2; i++) {
            if (!ends[i]) continue;
            if (armed && !net->uses_sockets) net->arm(ends[i]);
            const mscc_status status = net->advance(ends[i], &moved);
            if (status != MSCC_OK) return status;
        }
        if (moved) return MSCC_OK;
    }
    for (int i = 0; i < 2; i++) {
        const mscc_net_conn *conn = ends[i];
        if (!conn || (conn->sends && conn->finished == conn->queued)) continue;
        for (uint32_t socket = 0; socket < conn->socket_count; socket++) {
            watched[count++] =
                net->uses_sockets
                    ? (struct pollfd){conn->sockets[socket], conn->sends ? POLLOUT : POLLIN, 0}
                    : (struct pollfd){net->descriptor(conn), POLLIN, 0};
        }
    }
    CHECK(poll(watched, count, 60000) > 0);
    return MSCC_OK;
}

static mscc_status first_failure(mscc_net_conn *sender, mscc_net_conn *receiver) {
    mscc_status status = MSCC_OK;
    while (status == MSCC_OK) status = step(sender, receiver);
    return status;
}

static bool has_arrived(const pair *own, const mscc_put *put) {
    return memcmp(own->sender.region->data + put->from, own->receiver.region->data + put->to,
                  put->bytes) == 0;
}

static void deliver(pair *own, mscc_put put) {
    queue(&own->sender, put);
    while (own->sender.finished < own->sender.queued ||
           own->receiver.region->words[put.word] != put.value) {
        OK(step(&own->sender, &own->receiver));
    }
    CHECK(has_arrived(own, &put));
}

/* Random puts with a byte between them, queued `burst` at a time. Word 0 counts them. */
static void run_round(pair *own, uint64_t *seed, uint32_t count, uint32_t largest, uint32_t burst) {
    const mscc_region *from = own->sender.region, *to = own->receiver.region;
    mscc_put puts[MOST_PUTS];
    memset(to->data, 0, to->bytes);
    to->words[0] = 0;
    uint64_t end = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t sizes[] = {0, below(seed, 130), below(seed, largest), below(seed, largest)};
        const uint32_t bytes = sizes[below(seed, 4)];
        const uint64_t word = i + 1 == count || below(seed, 4) ? 0 : MSCC_NO_WORD;
        puts[i] =
            (mscc_put){below(seed, (uint32_t)from->bytes - bytes), end, bytes, word, i + 1, 0};
        CHECK((end += bytes + 1) <= to->bytes);
    }
    uint32_t queued = 0, checked = 0;
    while (checked < count || own->sender.finished < own->sender.queued) {
        for (uint32_t i = 0; i < burst && queued < count; i++) queue(&own->sender, puts[queued++]);
        OK(step(&own->sender, &own->receiver));
        CHECK(to->words[0] >= checked && to->words[0] <= queued);
        CHECK(own->sender.finished <= own->sender.queued);
        for (; checked < to->words[0]; checked++) CHECK(has_arrived(own, &puts[checked]));
    }
    for (uint32_t i = 0; i < count; i++) CHECK(to->data[puts[i].to + puts[i].bytes] == 0);
}

static void signals_follow_their_data(const memory *from, const memory *to) {
    uint64_t seed = 1;
    pair own = connect_pair(from, to);
    run_round(&own, &seed, 100, 300, 1);
    run_round(&own, &seed, MOST_PUTS, 1500, MOST_PUTS);
    run_round(&own, &seed, 8, 400 * KIB, 3);
    close_pair(&own);
}

/* Soft-RoCE's largest message is 8 MiB. */
static void a_put_may_exceed_a_message(void) {
    const uint64_t bytes = 8 * MIB + 24;
    memory from, to;
    OK(make_memory(&from, 0, bytes, false));
    OK(make_memory(&to, 1, bytes, false));
    fill(&from, 2);
    pair own = connect_pair(&from, &to);
    deliver(&own, (mscc_put){3, 3, bytes - 3, WORDS - 1, UINT64_MAX, 0});
    close_pair(&own);
    free_memory(&from);
    free_memory(&to);
}

static void a_slow_receiver_loses_nothing(const memory *from, memory *to) {
    pair own = connect_pair(from, to);
    for (uint64_t i = 0; i < 10 * WORDS; i++) {
        queue(&own.sender, (mscc_put){.word = i % WORDS, .value = i});
    }
    bool moved = false;
    for (const int64_t end = mscc_deadline_in(500); mscc_now() < end; mscc_sleep(MSCC_MS)) {
        OK(net->advance(&own.sender, &moved));
    }
    deliver(&own, (mscc_put){.word = 0, .value = 12345});
    for (uint64_t i = 1; i < WORDS; i++) CHECK(to->words[i] == 9 * WORDS + i);
    close_pair(&own);
}

static void finished_puts_outlive_their_sender(const memory *from, memory *to) {
    const mscc_put put = {5, 7, 3000, 1, 77, 0};
    pair own = connect_pair(from, to);
    queue(&own.sender, put);
    while (own.sender.finished == 0) OK(step(&own.sender, NULL));
    close_end(&own.sender);
    mscc_status status = MSCC_OK;
    while (to->words[1] != 77 && status == MSCC_OK) status = step(NULL, &own.receiver);
    CHECK(to->words[1] == 77 && has_arrived(&own, &put));
    close_pair(&own);
}

static void an_idle_conn_is_quiet(const memory *from, const memory *to) {
    pair own = connect_pair(from, to);
    deliver(&own, (mscc_put){0, 0, 100, 2, 88, 0});
    mscc_sleep(50 * MSCC_MS);
    mscc_net_conn *const ends[] = {&own.sender, &own.receiver};
    for (int i = 0; i < 2; i++) {
        bool moved = false;
        OK(net->advance(ends[i], &moved));
        CHECK(!moved);
        if (net->uses_sockets) continue;
        net->arm(ends[i]);
        CHECK(poll(&(struct pollfd){net->descriptor(ends[i]), POLLIN, 0}, 1, 0) == 0);
    }
    close_pair(&own);
}

static void conns_share_a_region(const memory *from, const memory *to) {
    pair many[WORDS];
    for (uint64_t i = 0; i < WORDS; i++) many[i] = connect_pair(from, to);
    for (uint64_t i = 0; i < WORDS; i++) {
        deliver(&many[i], (mscc_put){i, 100 * i, 100, i, 5000 + i, 0});
        close_pair(&many[i]);
    }
}

static void a_region_may_have_only_words(void) {
    memory from, to;
    OK(make_memory(&from, 0, 0, false));
    OK(make_memory(&to, 1, 0, false));
    pair own = connect_pair(&from, &to);
    deliver(&own, (mscc_put){.word = 3, .value = 1});
    close_pair(&own);
    free_memory(&from);
    free_memory(&to);
}

/* Host memory poses as a GPU's, with a descriptor that is no dma-buf. That takes the way of peer
 * memory, and every signal then waits for a flush. */
static void gpu_memory_works_or_is_refused(uint64_t bytes) {
    memory from, to;
    const mscc_status expected = net->uses_sockets ? MSCC_ERR_UNSUPPORTED : MSCC_OK;
    CHECK(make_memory(&from, 0, bytes, true) == expected);
    CHECK(make_memory(&to, 1, bytes, true) == expected);
    fill(&from, 3);
    if (expected == MSCC_OK) signals_follow_their_data(&from, &to);
    free_memory(&from);
    free_memory(&to);
}

/* The guards are checked when the memory is freed. */
static void nothing_is_written_outside(const memory *from, const memory *to) {
    const uint64_t end = to->region.bytes;
    const mscc_put puts[] = {{0, 0, 8, WORDS, 1, 0},
                             {0, 0, 0, (uint64_t)1 << 61, 1, 0},
                             {0, end - 8, 9, 0, 1, 0},
                             {0, end + 8, 2000, 0, 1, 0},
                             {0, (uint64_t)-8, 16, 0, 1, 0}};
    to->region.words[0] = 0;
    for (size_t i = 0; i < MSCC_COUNT(puts); i++) {
        pair own = connect_pair(from, to);
        queue(&own.sender, puts[i]);
        CHECK(first_failure(&own.sender, &own.receiver) != MSCC_ERR_PEER);
        CHECK(to->region.words[0] == 0);
        close_pair(&own);
    }
}

/* A net that uses sockets may have no use for handles. */
static void garbage_handles_are_refused(const memory *from, const memory *to) {
    uint64_t seed = 4;
    pair own = open_pair(from, to);
    mscc_net_conn *const ends[] = {&own.sender, &own.receiver};
    for (int i = 0; i < 200; i++) {
        const int end = i % 2, kind = i / 2;
        mscc_conn_handle handle =
            own.handles[kind == 0 ? end : !end]; /* first its own, reflected */
        for (size_t at = kind % 2 ? 0 : 4; kind > 0 && at < sizeof handle.bytes; at++) {
            handle.bytes[at] = kind < 3 ? 0 : kind < 5 ? 0xff : (unsigned char)next_random(&seed);
        }
        CHECK(net->connect(ends[end], &handle) != MSCC_OK || net->uses_sockets);
    }
    close_pair(&own);
}

static void conns_close_at_any_time(const memory *from, const memory *to) {
    net->close(&(mscc_net_conn){.region = &from->region});
    net->dereg_mr(&(mscc_region){.nic = from->region.nic});
    for (int steps = 0; steps < 4; steps++) {
        pair own = connect_pair(from, to);
        for (int i = 0; i < 300; i++) queue(&own.sender, (mscc_put){0, 0, 4 * KIB, 0, 1, 0});
        for (int i = 0; i < steps; i++) OK(step(&own.sender, &own.receiver));
        close_end(steps % 2 ? &own.sender : &own.receiver);
        close_pair(&own);
    }
}

static void *register_and_deregister(void *index) {
    for (int i = 0; i < 3; i++) {
        memory own;
        OK(make_memory(&own, (uint32_t)(intptr_t)index, 8 * KIB, false));
        free_memory(&own);
    }
    return NULL;
}

static void a_fork_harms_neither_side(const memory *from, const memory *to) {
    pair own = connect_pair(from, to);
    const pid_t child = fork();
    if (child == 0) {
        a_region_may_have_only_words();
        _Exit(0);
    }
    int status = -1;
    deliver(&own, (mscc_put){11, 13, 5000, 4, 1, 0});
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    deliver(&own, (mscc_put){17, 19, 5000, 4, 2, 0});
    close_pair(&own);
}

static void a_cut_is_a_time_out(const memory *from, const memory *to, const char *command) {
    pair own = connect_pair(from, to);
    deliver(&own, (mscc_put){0, 0, 5000, 0, 1, 0});
    CHECK(system(command) == 0); /* NOLINT(bugprone-command-processor) */
    queue(&own.sender, (mscc_put){0, 0, 5000, 0, 2, 0});
    CHECK(first_failure(&own.sender, &own.receiver) == MSCC_ERR_TIMEOUT);
    CHECK(own.sender.finished == 1 && to->words[0] == 1);
    printf("%s\n", mscc_last_error());
    close_pair(&own);
}

int main(int argc, char **argv) {
    CHECK(argc >= 2 && mscc_net_index(argv[1]) < MSCC_NETS);
    net = mscc_nets[mscc_net_index(argv[1])];
    if (argc == 2) on_threads(4, register_and_deregister);
    memory from, to;
    OK(make_memory(&from, 0, 3 * MIB, false));
    OK(make_memory(&to, 1, 3 * MIB, false));
    fill(&from, 1);
    if (argc == 4 && strcmp(argv[2], "cut") == 0) {
        a_cut_is_a_time_out(&from, &to, argv[3]);
    } else {
        CHECK(argc == 2 || strcmp(argv[2], "traffic") == 0);
        signals_follow_their_data(&from, &to);
    }
    if (argc == 2) {
        a_put_may_exceed_a_message();
        a_slow_receiver_loses_nothing(&from, &to);
        finished_puts_outlive_their_sender(&from, &to);
        an_idle_conn_is_quiet(&from, &to);
        conns_share_a_region(&from, &to);
        a_region_may_have_only_words();
        gpu_memory_works_or_is_refused(3 * MIB);
        nothing_is_written_outside(&from, &to);
        garbage_handles_are_refused(&from, &to);
        a_fork_harms_neither_side(&from, &to);
        conns_close_at_any_time(&from, &to);
    }
    printf("passed from %s to %s\n", from.region.nic->name, to.region.nic->name);
    free_memory(&from);
    free_memory(&to);
    return 0;
}
