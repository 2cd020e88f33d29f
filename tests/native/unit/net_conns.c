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

#include "base/status.h"
#include "disorder.h"
#include "transport/net/trial.h"

enum { KIB = 1 << 10, MIB = 1 << 20, GUARD = 4 * KIB, WORDS = 320, MOST_PUTS = 1000 };

static const mscc_net *net;
static mscc_settings settings;

/* Its data lies between two guards, and its words end at a third. */
typedef struct memory {
    mscc_cq cq;
    mscc_region region;
    uint64_t words[WORDS + 1];
} memory;

/* It is advanced only when that is due, as in the proxy, so a missed event is a failure here. */
typedef struct end {
    mscc_net_conn conn;
    mscc_conn_handle handle;
    bool is_due;
} end;

typedef struct pair {
    end sender, receiver;
} pair;

static void note_work(void *owner, mscc_net_conn *conn) {
    (void)owner;
    ((end *)conn)->is_due = true;
}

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
                               .dma_buf = on_gpu ? file : -1,
                               .cq = &own->cq},
                    .cq.has_work = note_work};
    const mscc_nic_hints hints = {
        .local_rank = local_rank, .interface = "lo", .settings = &settings};
    OK(net->choose_nic(hints, &own->cq.nic));
    OK(net->open_cq(&own->cq));
    const mscc_status status = net->reg_mr(&own->region);
    close(file);
    return status;
}

static void free_memory(memory *own) {
    static const char zeros[GUARD];
    mscc_region *region = &own->region;
    net->dereg_mr(region);
    net->close_cq(&own->cq);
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

static pair *open_pair(const memory *from, const memory *to) {
    const uint32_t count = net->uses_sockets ? 3 : 1;
    pair *own = malloc(sizeof *own);
    CHECK(own);
    *own = (pair){.sender.conn = {.sends = true, .region = &from->region, .socket_count = count},
                  .receiver.conn = {.region = &to->region, .socket_count = count}};
    for (uint32_t i = 0; i < count; i++) {
        int ends[2];
        CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
        own->sender.conn.sockets[i] = ends[0];
        own->receiver.conn.sockets[i] = ends[1];
    }
    OK(net->open(&own->sender.conn, &own->sender.handle));
    OK(net->open(&own->receiver.conn, &own->receiver.handle));
    return own;
}

static pair *connect_pair(const memory *from, const memory *to) {
    pair *own = open_pair(from, to);
    OK(net->connect(&own->receiver.conn, &own->sender.handle));
    OK(net->connect(&own->sender.conn, &own->receiver.handle));
    return own;
}

static void close_end(end *own) {
    mscc_net_conn *conn = &own->conn;
    if (conn->socket_count == 0) return;
    net->close(conn);
    while (conn->socket_count > 0) close(conn->sockets[--conn->socket_count]);
    free(conn->puts);
}

static void close_pair(pair *own) {
    close_end(&own->sender);
    close_end(&own->receiver);
    free(own);
}

/* The ring starts tiny, so that it wraps, and moves as it grows. */
static void queue(pair *own, mscc_put put) {
    mscc_net_conn *conn = &own->sender.conn;
    own->sender.is_due = true;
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

static bool is_through(const pair *own) {
    return own->sender.conn.finished == own->sender.conn.queued;
}

enum { SENDER = 1, RECEIVER = 2, BOTH = 3 };

/* Polls both queues, advances the ends in the mask, and if nothing moves, sleeps as the core
 * would. */
static mscc_status step(pair *own, int advanced) {
    end *const ends[] = {&own->sender, &own->receiver};
    struct pollfd watched[2 * MSCC_MOST_SOCKETS];
    nfds_t count = 0;
    bool will_announce = true;
    for (int armed = 0; armed < 2; armed++) {
        bool moved = false;
        for (int i = 0; i < 2; i++) {
            mscc_cq *cq = ends[i]->conn.region->cq;
            if (armed) will_announce &= net->arm(cq);
            moved |= net->poll(cq);
            if (!(advanced >> i & 1) || !(ends[i]->is_due || net->uses_sockets)) continue;
            ends[i]->is_due = false;
            MSCC_TRY(net->advance(&ends[i]->conn, &moved));
        }
        if (moved) return MSCC_OK;
    }
    for (int i = 0; i < 2; i++) {
        const mscc_net_conn *conn = &ends[i]->conn;
        if (!net->uses_sockets) {
            watched[count++] = (struct pollfd){conn->region->cq->descriptor, POLLIN, 0};
        } else if (advanced >> i & 1 && !(conn->sends && is_through(own))) {
            for (uint32_t socket = 0; socket < conn->socket_count; socket++)
                watched[count++] =
                    (struct pollfd){conn->sockets[socket], conn->sends ? POLLOUT : POLLIN, 0};
        }
    }
    CHECK(poll(watched, count, will_announce ? 60000 : 1) > 0 || !will_announce);
    return MSCC_OK;
}

static mscc_status first_failure(pair *own) {
    mscc_status status = MSCC_OK;
    while (status == MSCC_OK) status = step(own, BOTH);
    return status;
}

static bool has_arrived(const pair *own, const mscc_put *put) {
    return memcmp(own->sender.conn.region->data + put->from,
                  own->receiver.conn.region->data + put->to, put->bytes) == 0;
}

static void deliver(pair *own, mscc_put put) {
    queue(own, put);
    while (!is_through(own) || own->receiver.conn.region->words[put.word] != put.value) {
        OK(step(own, BOTH));
    }
    CHECK(has_arrived(own, &put));
}

/* Random puts with a byte between them, queued `burst` at a time. Word 0 counts them. */
static void run_round(pair *own, uint64_t *seed, uint32_t count, uint32_t largest, uint32_t burst) {
    const mscc_region *from = own->sender.conn.region, *to = own->receiver.conn.region;
    mscc_put puts[MOST_PUTS];
    memset(to->data, 0, to->bytes);
    to->words[0] = 0;
    uint64_t used = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t sizes[] = {0, below(seed, 130), below(seed, largest), below(seed, largest)};
        const uint32_t bytes = sizes[below(seed, 4)];
        const uint64_t word = i + 1 == count || below(seed, 4) ? 0 : MSCC_NO_WORD;
        puts[i] = (mscc_put){
            below(seed, (uint32_t)from->bytes - bytes), used, bytes, word, i + 1, 0, NULL};
        CHECK((used += bytes + 1) <= to->bytes);
    }
    uint32_t queued = 0, checked = 0;
    while (checked < count || !is_through(own)) {
        for (uint32_t i = 0; i < burst && queued < count; i++) queue(own, puts[queued++]);
        OK(step(own, BOTH));
        CHECK(to->words[0] >= checked && to->words[0] <= queued);
        CHECK(own->sender.conn.finished <= own->sender.conn.queued);
        for (; checked < to->words[0]; checked++) CHECK(has_arrived(own, &puts[checked]));
    }
    for (uint32_t i = 0; i < count; i++) CHECK(to->data[puts[i].to + puts[i].bytes] == 0);
}

static void signals_follow_their_data(const memory *from, const memory *to) {
    uint64_t seed = 1;
    pair *own = connect_pair(from, to);
    run_round(own, &seed, 100, 300, 1);
    run_round(own, &seed, MOST_PUTS, 1500, MOST_PUTS);
    run_round(own, &seed, 8, 400 * KIB, 3);
    close_pair(own);
}

/* Soft-RoCE's largest message is 8 MiB. */
static void a_put_may_exceed_a_message(void) {
    const uint64_t bytes = 8 * MIB + 24;
    memory from, to;
    OK(make_memory(&from, 0, bytes, false));
    OK(make_memory(&to, 1, bytes, false));
    fill(&from, 2);
    pair *own = connect_pair(&from, &to);
    deliver(own, (mscc_put){3, 3, bytes - 3, WORDS - 1, UINT64_MAX, 0, NULL});
    close_pair(own);
    free_memory(&from);
    free_memory(&to);
}

static void a_slow_receiver_loses_nothing(const memory *from, memory *to) {
    pair *own = connect_pair(from, to);
    for (uint64_t i = 0; i < 4 * WORDS; i++) {
        queue(own, (mscc_put){.word = i % WORDS, .value = i});
    }
    bool moved = false;
    for (const int64_t until = mscc_deadline_in(500); mscc_now() < until; mscc_sleep(MSCC_MS)) {
        net->poll(from->region.cq);
        OK(net->advance(&own->sender.conn, &moved));
    }
    deliver(own, (mscc_put){.word = 0, .value = 12345});
    for (uint64_t i = 1; i < WORDS; i++) CHECK(to->words[i] == 3 * WORDS + i);
    close_pair(own);
}

static void finished_puts_outlive_their_sender(const memory *from, memory *to) {
    const mscc_put put = {5, 7, 3000, 1, 77, 0, NULL};
    pair *own = connect_pair(from, to);
    queue(own, put);
    while (own->sender.conn.finished == 0) OK(step(own, SENDER));
    close_end(&own->sender);
    mscc_status status = MSCC_OK;
    while (to->words[1] != 77 && status == MSCC_OK) status = step(own, RECEIVER);
    CHECK(to->words[1] == 77 && has_arrived(own, &put));
    close_pair(own);
}

static void an_idle_conn_is_quiet(const memory *from, const memory *to) {
    pair *own = connect_pair(from, to);
    deliver(own, (mscc_put){0, 0, 100, 2, 88, 0, NULL});
    end *const ends[] = {&own->sender, &own->receiver};
    for (int i = 0; i < 50; i++, mscc_sleep(MSCC_MS)) {
        net->arm(ends[i % 2]->conn.region->cq);
        net->poll(ends[i % 2]->conn.region->cq);
    }
    for (int i = 0; i < 2; i++) {
        mscc_cq *cq = ends[i]->conn.region->cq;
        bool moved = net->poll(cq);
        OK(net->advance(&ends[i]->conn, &moved));
        CHECK(!moved && net->arm(cq));
        CHECK(poll(&(struct pollfd){cq->descriptor, POLLIN, 0}, 1, 0) == 0);
    }
    close_pair(own);
}

/* Together they have more puts than a queue has work requests, or receives. Where they are cheap,
 * there are so many that some get no request at first. */
static void conns_share_a_region_and_a_queue(const memory *from, const memory *to) {
    enum { PUTS = 40 };
    const uint64_t count = net == &mscc_libfabric ? WORDS : 24;
    pair *many[WORDS];
    for (uint64_t i = 0; i < count; i++) many[i] = connect_pair(from, to);
    for (uint64_t i = 0; i < count; i++) {
        for (uint64_t k = 0; k < PUTS; k++)
            queue(many[i], (mscc_put){i + k, 100 * (i * PUTS + k), 100, i, 5000 + k, 0, NULL});
        many[i]->sender.is_due = false;
        OK(net->advance(&many[i]->sender.conn, &(bool){false}));
    }
    for (uint64_t i = count; i-- > 0; close_pair(many[i])) {
        while (!is_through(many[i]) || to->words[i] != 5000 + PUTS - 1) OK(step(many[i], BOTH));
        for (uint64_t k = 0; k < PUTS; k++)
            CHECK(
                has_arrived(many[i], &(mscc_put){i + k, 100 * (i * PUTS + k), 100, 0, 0, 0, NULL}));
    }
}

/* Their receiver's queue is never polled, as if its process were stopped. */
static void stuck_conns_hold_no_other_up(void) {
    enum { STUCK = 30 };
    memory from, stopped, to;
    OK(make_memory(&from, 0, 64 * KIB, false));
    OK(make_memory(&stopped, 1, 64 * KIB, false));
    OK(make_memory(&to, 1, 64 * KIB, false));
    pair *stuck[STUCK], *healthy = connect_pair(&from, &to);
    for (int i = 0; i < STUCK; i++) {
        stuck[i] = connect_pair(&from, &stopped);
        for (int k = 0; k < 64; k++) queue(stuck[i], (mscc_put){.word = 0, .value = 1});
        OK(net->advance(&stuck[i]->sender.conn, &(bool){false}));
    }
    deliver(healthy, (mscc_put){0, 0, 50 * KIB, 0, 1, 0, NULL});
    close_pair(healthy);
    for (int i = 0; i < STUCK; i++) close_pair(stuck[i]);
    free_memory(&from);
    free_memory(&stopped);
    free_memory(&to);
}

/* They agree on the lesser number of paths. */
static void ends_may_differ_in_their_queue_pairs(const memory *from) {
    const int64_t before = settings.ib_queue_pairs;
    memory to;
    settings.ib_queue_pairs = 3;
    OK(make_memory(&to, 1, 3 * MIB, false));
    settings.ib_queue_pairs = before;
    pair *there = connect_pair(from, &to), *back = connect_pair(&to, from);
    deliver(there, (mscc_put){0, 0, MIB, 0, 1, 0, NULL});
    deliver(back, (mscc_put){0, MIB, MIB, 0, 1, 0, NULL});
    close_pair(there);
    close_pair(back);
    free_memory(&to);
}

static void a_region_may_have_only_words(void) {
    memory from, to;
    OK(make_memory(&from, 0, 0, false));
    OK(make_memory(&to, 1, 0, false));
    pair *own = connect_pair(&from, &to);
    deliver(own, (mscc_put){.word = 3, .value = 1});
    close_pair(own);
    free_memory(&from);
    free_memory(&to);
}

static mscc_status read_truly(const void *context, void *to, const void *from, size_t bytes) {
    (void)context;
    memcpy(to, from, bytes);
    return MSCC_OK;
}

/* As if the adapter's writes had gone elsewhere. */
static mscc_status read_zeros(const void *context, void *to, const void *from, size_t bytes) {
    (void)context, (void)from;
    memset(to, 0, bytes);
    return MSCC_OK;
}

/* Host memory poses as a GPU's, with a descriptor that is no dma-buf. Over verbs that takes the way
 * of peer memory, and every signal then waits for a flush. */
static void gpu_memory_works_or_is_refused(uint64_t bytes) {
    memory from, to;
    const bool works = net == &mscc_verbs || getenv("DISORDER");
    CHECK((make_memory(&from, 0, bytes, true) == MSCC_OK) == works);
    CHECK((make_memory(&to, 1, bytes, true) == MSCC_OK) == works);
    fill(&from, 3);
    if (works) {
        signals_follow_their_data(&from, &to);
        const mscc_region on_gpu = {to.region.data, bytes, .on_gpu = true, .dma_buf = -1};
        OK(mscc_test_gpudirect(net, to.cq.nic, on_gpu, read_truly, NULL));
        CHECK(mscc_test_gpudirect(net, to.cq.nic, on_gpu, read_zeros, NULL) == MSCC_ERR_SYSTEM);
        CHECK(strstr(mscc_last_error(), "arrived damaged"));
    }
    free_memory(&from);
    free_memory(&to);
}

/* The connection's own regions have only words. A key that is out of date writes nothing. */
static void a_direct_put_goes_between_other_regions(void) {
    const bool on_gpu = net == &mscc_verbs || getenv("DISORDER");
    if (!net->describe_mr) return;
    static char source[MIB], target[MIB];
    memory from, to;
    OK(make_memory(&from, 0, 0, false));
    OK(make_memory(&to, 1, 0, false));
    mscc_region regions[] = {{source, MIB, .on_gpu = on_gpu, .dma_buf = -1, .cq = &from.cq},
                             {target, MIB, .on_gpu = on_gpu, .dma_buf = -1, .cq = &to.cq}};
    mscc_direct_put direct = {.source = &regions[0]};
    for (int i = 0; i < 2; i++) OK(net->reg_mr(&regions[i]));
    net->describe_mr(&regions[1], &direct.target);
    pair *own = connect_pair(&from, &to);
    if (on_gpu) own->receiver.conn.flushed_through = &regions[1];
    for (uint64_t round = 1, seed = 5; round <= 6; round++) {
        const uint64_t bytes = 1 + below(&seed, round % 2 ? 100 : MIB - 16);
        memset(source + 3, (int)round, bytes);
        memset(target, 0, MIB);
        queue(own, (mscc_put){3, 9, bytes, MSCC_NO_WORD, 0, 0, &direct});
        deliver(own, (mscc_put){.word = 0, .value = round});
        CHECK(memcmp(target + 9, source + 3, bytes) == 0 && !target[8] && !target[9 + bytes]);
    }
    own->receiver.conn.flushed_through = NULL;
    net->dereg_mr(&regions[1]);
    queue(own, (mscc_put){3, 0, 4 * KIB, 0, 7, 0, &direct});
    CHECK(first_failure(own) != MSCC_OK && target[0] == 0 && to.words[0] == 6);
    close_pair(own);
    net->dereg_mr(&regions[0]);
    free_memory(&from);
    free_memory(&to);
}

/* The guards are checked when the memory is freed. libfabric may answer such a write by hanging up,
 * which takes every connection to that peer with it. */
static void nothing_is_written_outside(void) {
    enum { BYTES = 64 * KIB };
    const mscc_put puts[] = {
        {0, 0, 8, WORDS, 1, 0, NULL},           {0, 0, 0, (uint64_t)1 << 61, 1, 0, NULL},
        {0, BYTES - 8, 9, 0, 1, 0, NULL},       {0, BYTES + 8, 2000, 0, 1, 0, NULL},
        {0, BYTES - 7000, 9000, 0, 1, 0, NULL}, {0, (uint64_t)-8, 16, 0, 1, 0, NULL}};
    for (size_t i = 0; i < MSCC_COUNT(puts); i++) {
        memory from, to;
        OK(make_memory(&from, 0, BYTES, false));
        OK(make_memory(&to, 1, BYTES, false));
        fill(&from, i);
        pair *own = connect_pair(&from, &to);
        queue(own, puts[i]);
        CHECK(first_failure(own) != MSCC_ERR_PEER || net == &mscc_libfabric);
        CHECK(to.words[0] == 0);
        close_pair(own);
        free_memory(&from);
        free_memory(&to);
    }
}

/* A net that uses sockets may have no use for handles. */
static void garbage_handles_are_refused(const memory *from, const memory *to) {
    uint64_t seed = 4;
    pair *own = open_pair(from, to);
    end *const ends[] = {&own->sender, &own->receiver};
    for (int i = 0; i < 200; i++) {
        const int which = i % 2, kind = i / 2;
        /* First its own, reflected. Then ever more of the peer's is left, up to its first path. */
        mscc_conn_handle handle = ends[kind == 0 ? which : !which]->handle;
        for (size_t at = (size_t)kind % 40; kind > 0 && at < sizeof handle.bytes; at++) {
            handle.bytes[at] = kind < 3 ? 0 : kind < 5 ? 0xff : (unsigned char)next_random(&seed);
        }
        CHECK(net->connect(&ends[which]->conn, &handle) != MSCC_OK || net->uses_sockets);
    }
    close_pair(own);
}

static void conns_close_at_any_time(const memory *from, const memory *to) {
    net->close(&(mscc_net_conn){.region = &from->region});
    net->dereg_mr(&(mscc_region){0});
    net->close_cq(&(mscc_cq){0});
    for (int steps = 0; steps < 4; steps++) {
        pair *own = connect_pair(from, to);
        for (uint64_t i = 0; i < 300; i++)
            queue(own, (mscc_put){0, i * 8 * KIB, 8 * KIB, 0, 1, 0, NULL});
        for (int i = 0; i < steps; i++) OK(step(own, BOTH));
        close_end(steps % 2 ? &own->sender : &own->receiver);
        close_pair(own);
    }
    /* Their work requests come back, whatever became of their puts. */
    pair *own = connect_pair(from, to);
    for (uint64_t i = 0; i < 300; i++) queue(own, (mscc_put){.word = 5, .value = i});
    deliver(own, (mscc_put){.word = 5, .value = 300});
    close_pair(own);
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
    pair *own = connect_pair(from, to);
    const pid_t child = fork();
    if (child == 0) {
        a_region_may_have_only_words();
        _Exit(0);
    }
    int status = -1;
    deliver(own, (mscc_put){11, 13, 5000, 4, 1, 0, NULL});
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    deliver(own, (mscc_put){17, 19, 5000, 4, 2, 0, NULL});
    close_pair(own);
}

static void a_cut_is_a_time_out(const memory *from, const memory *to, const char *command) {
    pair *own = connect_pair(from, to);
    deliver(own, (mscc_put){0, 0, 5000, 0, 1, 0, NULL});
    CHECK(system(command) == 0); /* NOLINT(bugprone-command-processor) */
    queue(own, (mscc_put){0, 0, 5000, 0, 2, 0, NULL});
    CHECK(first_failure(own) == MSCC_ERR_TIMEOUT);
    CHECK(own->sender.conn.finished == 1 && to->words[0] == 1);
    printf("%s\n", mscc_last_error());
    close_pair(own);
}

int main(int argc, char **argv) {
    CHECK(argc >= 2 && mscc_net_index(argv[1]) < MSCC_NETS);
    net = mscc_nets[mscc_net_index(argv[1])];
    OK(mscc_settings_read(NULL, &settings));
    delays_gpu_writes = true;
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
        conns_share_a_region_and_a_queue(&from, &to);
        ends_may_differ_in_their_queue_pairs(&from);
        stuck_conns_hold_no_other_up();
        a_region_may_have_only_words();
        gpu_memory_works_or_is_refused(3 * MIB);
        a_direct_put_goes_between_other_regions();
        nothing_is_written_outside();
        garbage_handles_are_refused(&from, &to);
        a_fork_harms_neither_side(&from, &to);
        conns_close_at_any_time(&from, &to);
    }
    printf("passed from %s to %s\n", from.cq.nic->name, to.cq.nic->name);
    free_memory(&from);
    free_memory(&to);
    return 0;
}
