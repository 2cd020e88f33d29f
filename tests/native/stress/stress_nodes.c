/* Groups that span nodes, through mscc.h: random calls of every operation with every value checked.
 * Ranks are threads, dealt out to their nodes in a random order. Half of them have several teams,
 * as a GPU does.
 *
 * usage: stress_nodes SEED CALLS MOST_ELEMENTS RANKS_OF_NODE...
 * With DEVICE_PREFIX set, each node is a process, and node n uses only the verbs device of that
 * prefix and n. */
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "disorder.h"
#include "hooks.h"
#include "internode/net_vote.h"
#include "kernels/entry/host.h"

enum { MOST_RANKS = 512, MOST_TEAMS = 4 };

static uint64_t seed, calls, most_elements;
static int world, node_of[MOST_RANKS];
static mscc_unique_id id;
static pthread_barrier_t all_here;
static mscc_stats after_all_reduce;
static _Atomic(const char *) net_name;

/* ---- Teams ----------------------------------------------------------------------------------- */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(mscc_host_run_pipeline) __real_mscc_host_run_pipeline;
__typeof__(mscc_host_run_pairs) __real_mscc_host_run_pairs;

typedef struct team {
    const mscc_pipeline *pipeline; /* or else */
    const mscc_pairs_call *pairs;
    uint32_t index;
    bool succeeded;
    pthread_t thread;
} team;

static void *run_team(void *argument) {
    team *self = argument;
    self->succeeded = self->pipeline ? __real_mscc_host_run_pipeline(self->pipeline, self->index)
                                     : __real_mscc_host_run_pairs(self->pairs, self->index);
    return NULL;
}

static bool run_teams(team like, uint32_t count) {
    team teams[MOST_TEAMS];
    for (uint32_t i = 1; i < count; i++) {
        teams[i] = like;
        teams[i].index = i;
        CHECK(pthread_create(&teams[i].thread, NULL, run_team, &teams[i]) == 0);
    }
    run_team(&like);
    for (uint32_t i = 1; i < count; i++) {
        pthread_join(teams[i].thread, NULL);
        like.succeeded &= teams[i].succeeded;
    }
    return like.succeeded;
}

bool __wrap_mscc_host_run_pipeline(const mscc_pipeline *pipeline, uint32_t index) {
    return run_teams((team){.pipeline = pipeline, .index = index}, pipeline->call.teams);
}

bool __wrap_mscc_host_run_pairs(const mscc_pairs_call *pairs, uint32_t index) {
    return run_teams((team){.pairs = pairs, .index = index}, pairs->call.teams);
}

/* Odd seeds get TCP senders, however few cores there are. */
bool __wrap_mscc_has_cores_to_spare(void) {
    return seed % 2;
}

/* A net that is demanded is tested too, as libfabric is only where it has an adapter. */
__typeof__(mscc_net_vote_begin) __real_mscc_net_vote_begin;

void __wrap_mscc_net_vote_begin(const mscc_comm *comm, mscc_net_vote *vote) {
    __real_mscc_net_vote_begin(comm, vote);
    vote->own.untested |= 1u << MSCC_NET_libfabric;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- Values ---------------------------------------------------------------------------------- */

typedef struct job {
    mscc_comm *comm;
    int rank, root;
    uint64_t key;
    mscc_dtype dtype;
    mscc_reduction reduction;
    mscc_call_options options;
    size_t count;
    bool uneven, in_place;
} job;

/* Element `i` of what `from` has for `to`. Means of 8-bit integers overflow on the way. */
static int64_t value_of(const job *call, int from, int to, size_t i) {
    return (int64_t)((call->key + (uint64_t)from * 37 + (uint64_t)to * 11 + i * 7 + i / 97) % 201) -
           100;
}

static size_t size_of(const job *call) {
    return call->dtype == MSCC_INT8 ? 1 : 4;
}

static void write_element(const job *call, void *data, size_t i, double value) {
    if (call->dtype == MSCC_INT8) ((int8_t *)data)[i] = (int8_t)(int64_t)value;
    if (call->dtype == MSCC_INT32) ((int32_t *)data)[i] = (int32_t)value;
    if (call->dtype == MSCC_FLOAT32) ((float *)data)[i] = (float)value;
}

static void expect(const job *call, const void *data, size_t i, double value) {
    uint32_t wanted = 0;
    write_element(call, &wanted, 0, value + 0.0);
    if (call->dtype == MSCC_FLOAT32) {
        CHECK(((const float *)data)[i] == (float)value);
    } else {
        CHECK(memcmp((const char *)data + i * size_of(call), &wanted, size_of(call)) == 0);
    }
}

/* Exactly as long as it has to be, for AddressSanitizer. */
static mscc_block make_block(const job *call, size_t count, int to) {
    const mscc_block block = {calloc(count + !count, size_of(call)), count};
    for (size_t i = 0; i < count; i++) {
        write_element(call, block.data, i,
                      to < 0 ? 111 : (double)value_of(call, call->rank, to, i));
    }
    return block;
}

static void expect_moved(const job *call, mscc_block block, int from, int to) {
    for (size_t i = 0; i < block.count; i++)
        expect(call, block.data, i, (double)value_of(call, from, to, i));
}

static void expect_reduced(const job *call, mscc_block block, int to) {
    for (size_t i = 0; i < block.count; i++) {
        double sum = 0, most = -100;
        for (int from = 0; from < world; from++) {
            const double value = (double)value_of(call, from, to, i);
            sum += call->reduction == MSCC_PREMUL_SUM ? value * (from % 3) : value;
            most = value > most ? value : most;
        }
        expect(call, block.data, i,
               call->reduction == MSCC_MAX   ? most
               : call->reduction == MSCC_AVG ? sum / world
                                             : sum);
    }
}

/* The count of a block, which all ranks can work out. */
static size_t count_of(const job *call, int from, int to) {
    uint64_t random = call->key + (uint64_t)from * MOST_RANKS + (uint64_t)to;
    if (!call->uneven) return call->count / (size_t)world;
    return below(&random, 4) == 0 ? 0
                                  : below(&random, (uint32_t)(2 * call->count / (size_t)world) + 2);
}

/* ---- Operations ------------------------------------------------------------------------------ */

static void on_vector(const job *call, mscc_operation operation) {
    const mscc_block in = make_block(call, call->count, 0),
                     other = make_block(call, call->count, -1);
    const mscc_block out = call->in_place ? in : other;
    const bool is_root = call->rank == call->root;
    if (operation == MSCC_OP_BROADCAST) {
        OK(mscc_broadcast(call->comm, is_root ? in.data : NULL, out.data, in.count, call->dtype,
                          call->root, NULL));
        expect_moved(call, out, call->root, 0);
    } else if (operation == MSCC_OP_REDUCE) {
        OK(mscc_reduce(call->comm, in.data, is_root ? out.data : NULL, in.count, call->dtype,
                       call->reduction, call->root, &call->options));
        if (is_root) expect_reduced(call, out, 0);
    } else {
        OK(mscc_all_reduce(call->comm, in.data, out.data, in.count, call->dtype, call->reduction,
                           &call->options));
        expect_reduced(call, out, 0);
    }
    if (!call->in_place) expect_moved(call, in, call->rank, 0);
    free(in.data);
    free(other.data);
}

static void exchange_with_some(const job *call, const mscc_block in[], const mscc_block out[]) {
    mscc_transfer transfers[6];
    for (int i = 0; i < 3; i++) {
        const int distance = (int)((call->key + (uint64_t)i) % (uint64_t)world);
        const int to = (call->rank + distance) % world,
                  from = (call->rank + world - distance) % world;
        transfers[i] = (mscc_transfer){in[to], call->dtype, MSCC_SEND, to, i, NULL};
        transfers[5 - i] = (mscc_transfer){out[from], call->dtype, MSCC_RECV, from, i, NULL};
    }
    OK(mscc_batch(call->comm, transfers, 6, NULL));
    for (int i = 3; i < 6; i++)
        expect_moved(call, transfers[i].block, transfers[i].peer, call->rank);
}

static void on_blocks(const job *call, mscc_operation operation) {
    const bool pairs = operation == MSCC_OP_ALL_TO_ALL || operation == MSCC_OP_SEND;
    const int rank = call->rank, root = call->root;
    mscc_block in[MOST_RANKS] = {0}, out[MOST_RANKS] = {0};
    for (int peer = 0; peer < world; peer++) {
        in[peer] =
            make_block(call, pairs ? count_of(call, rank, peer) : count_of(call, peer, 0), peer);
        out[peer] = make_block(call, count_of(call, peer, pairs ? rank : 0), -1);
    }
    const mscc_block own = call->in_place ? in[rank] : out[rank];
    if (operation == MSCC_OP_REDUCE_SCATTER) {
        OK(mscc_reduce_scatter_blocks(call->comm, in, own, call->dtype, call->reduction,
                                      &call->options));
        expect_reduced(call, own, rank);
    } else if (operation == MSCC_OP_SCATTER) {
        OK(mscc_scatter_blocks(call->comm, rank == root ? in : NULL, own, call->dtype, root, NULL));
        expect_moved(call, own, root, rank);
    } else if (operation == MSCC_OP_SEND) {
        exchange_with_some(call, in, out);
    } else {
        OK(operation == MSCC_OP_ALL_TO_ALL
               ? mscc_all_to_all_blocks(call->comm, in, out, call->dtype, NULL)
           : operation == MSCC_OP_GATHER
               ? mscc_gather_blocks(call->comm, in[rank], out, call->dtype, root, NULL)
               : mscc_all_gather_blocks(call->comm, in[rank], out, call->dtype, NULL));
        for (int peer = 0; peer < world && (operation != MSCC_OP_GATHER || rank == root); peer++) {
            expect_moved(call, out[peer], peer, pairs ? rank : peer);
        }
    }
    for (int peer = 0; peer < world; peer++) {
        free(in[peer].data);
        free(out[peer].data);
    }
}

/* Operations take turns. In a large group all-to-all is left out: its connections would not fit one
 * process. */
static void make_call(mscc_comm *comm, int rank, uint64_t number) {
    static const mscc_dtype dtypes[] = {MSCC_INT8, MSCC_INT32, MSCC_FLOAT32};
    static const mscc_reduction reductions[] = {MSCC_SUM, MSCC_MAX, MSCC_AVG, MSCC_PREMUL_SUM};
    const mscc_operation operation = (mscc_operation)(number % (MSCC_OP_SEND + 1));
    uint64_t random = seed * 1000003 + number;
    job call = {.comm = comm, .rank = rank, .key = below(&random, 1000000)};
    call.root = (int)below(&random, (uint32_t)world);
    call.dtype = dtypes[below(&random, 3)];
    call.reduction = reductions[below(&random, call.dtype == MSCC_FLOAT32 ? 4 : 3)];
    call.options = (mscc_call_options){.struct_size = sizeof call.options, .factor = rank % 3};
    call.count = below(&random, (uint32_t)(most_elements >> 4 * below(&random, 4)) + 1);
    call.uneven = below(&random, 2) && !mscc_operation_of(operation)->rooted;
    call.in_place = below(&random, 2);
    if (operation == MSCC_OP_BARRIER) {
        OK(mscc_barrier(comm, NULL));
    } else if (operation <= MSCC_OP_BROADCAST) {
        on_vector(&call, operation);
    } else if (operation != MSCC_OP_ALL_TO_ALL || world <= 64) {
        on_blocks(&call, operation);
    }
}

static void *play(void *argument) {
    const int rank = (int)(intptr_t)argument;
    char host_id[16];
    snprintf(host_id, sizeof host_id, "%d", node_of[rank]);
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = world,
                                       .id = &id,
                                       .host_id = host_id};
    mscc_comm *comm = NULL;
    jitter_state = seed * 1000 + (uint64_t)rank;
    OK(mscc_comm_create(&options, &comm));
    net_name = comm->internode->net->name;
    comm->internode->runner.traits.most_teams =
        rank % 2 ? 2 + (uint32_t)rank / 2 % (MOST_TEAMS - 1) : 1;
    for (uint64_t number = 0; number < calls; number++) {
        make_call(comm, rank, number);
        if (number != MSCC_OP_ALL_REDUCE) continue;
        if (pthread_barrier_wait(&all_here) != 0) OK(mscc_stats_get(&after_all_reduce));
        pthread_barrier_wait(&all_here);
    }
    mscc_comm_destroy(comm);
    return NULL;
}

/* Those of one node, or of all. */
static void play_ranks(int node) {
    pthread_t threads[MOST_RANKS];
    unsigned count = 0, started = 0;
    for (int rank = 0; rank < world; rank++) count += node < 0 || node_of[rank] == node;
    CHECK(count != 0);
    pthread_barrier_init(&all_here, NULL, count);
    after_all_reduce.struct_size = sizeof after_all_reduce;
    for (intptr_t rank = 0; rank < world; rank++) {
        if (node >= 0 && node_of[rank] != node) continue;
        CHECK(pthread_create(&threads[started++], NULL, play, (void *)rank) == 0);
    }
    for (unsigned i = 0; i < started; i++) pthread_join(threads[i], NULL);
    if (node > 0) return;
    printf("%lu calls over %s; after an all-reduce a rank has %g connections and %lu KiB\n", calls,
           net_name, (double)after_all_reduce.connections / count,
           after_all_reduce.scratch_bytes[MSCC_HOST] / count >> 10);
}

/* Making the id starts a thread, so it follows the forks: a child could otherwise inherit a locked
 * allocator from AddressSanitizer. */
static int play_nodes_as_processes(int nodes, const char *prefix) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    for (int node = 0; node < nodes; node++) {
        if (fork() != 0) continue;
        close(ends[1]);
        CHECK(read(ends[0], &id, sizeof id) == sizeof id);
        char device[64];
        snprintf(device, sizeof device, "=%s%d", prefix, node);
        setenv("MSCC_IB_HCA", device, 1);
        play_ranks(node);
        fflush(stdout);
        _Exit(0);
    }
    OK(mscc_unique_id_create(&id));
    for (int node = 0; node < nodes; node++) CHECK(write(ends[1], &id, sizeof id) == sizeof id);
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    return failed;
}

int main(int argc, char **argv) {
    CHECK(argc > 4);
    seed = number_argument(argv, 1);
    calls = number_argument(argv, 2);
    most_elements = number_argument(argv, 3);
    uint64_t random = seed;
    for (int node = 0; node < argc - 4; node++) {
        for (uint64_t left = number_argument(argv, 4 + node); left > 0; left--) {
            CHECK(world < MOST_RANKS);
            const uint32_t other = below(&random, (uint32_t)world + 1);
            node_of[world++] = node_of[other];
            node_of[other] = node;
        }
    }
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    const char *prefix = getenv("DEVICE_PREFIX");
    if (prefix) return play_nodes_as_processes(argc - 4, prefix);
    OK(mscc_unique_id_create(&id));
    play_ranks(-1);
    return 0;
}
