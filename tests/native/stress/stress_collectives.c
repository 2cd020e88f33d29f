/* The algorithms and the tiler as a GPU runs them, but with ranks and teams as threads: random
 * operations, algorithms, sizes and offsets, random delays, and mappings that are confirmed at
 * random moments, and now and then a stream barrier or a pre-barrier kernel. Scratch buffers are
 * tiny, and so are the flags.
 *
 * usage: stress_collectives SEED RANKS TEAMS CALLS */
#include <stdatomic.h>
#include <string.h>

#include "base/dtypes.h"
#include "control.h"
#include "hooks.h"
#include "kernels/entry/host.h"
#include "kernels/prims/floats.h"
#include "select/tiling.h"

enum { LL_SLOT_BYTES = 24 << 10, STAGING_SLOT = 2 << 10 };

static uint64_t seed, calls;
static int world, teams;
static atomic_bool finished;
static atomic_ulong pre_barriers, scheduled_calls;

static struct rank {
    mscc_select_context context;
    pthread_barrier_t launch; /* plays the boundary between two kernels */
    char *scratches[2];
    mscc_call call;
    mscc_stream_barrier stream_barrier;
    bool behind_barrier, stop;
    _Atomic uint32_t wanted_ref;
} ranks[MSCC_MAX_RANKS];

static mscc_stream_barriers barriers;

/* In a mixed group, peers do not all ring the doorbell that a team sleeps on. */
void __real_mscc_futex_wait(uint32_t *word, uint32_t value, int64_t nanoseconds);  /* NOLINT */
void __wrap_mscc_futex_wait(uint32_t *word, uint32_t value, int64_t nanoseconds) { /* NOLINT */
    __real_mscc_futex_wait(word, value, MSCC_MIN_OF(nanoseconds, MSCC_MS / 4));
}

/* What all ranks agree on. */
typedef struct job {
    uint64_t key;
    mscc_operation operation;
    mscc_dtype dtype;
    uint32_t size, count;
    int root;
    bool uneven, in_place;
    bool tidy; /* equal slices, and mostly aligned buffers, as the special kernels need */
} job;

/* In a mixed group, ranks of unlike parity go through the second scratch. Flags are wiped in both
 * only by such a group, so here every call says that it has both. */
static void route_scratch(mscc_select_context *context) {
    context->via_host = 0;
    for (int peer = 0; peer < world; peer++) {
        const bool via_host = context->topology.mixed && (peer + context->rank) % 2 != 0;
        context->scratch[peer] = ranks[peer].scratches[via_host];
        context->host_scratch[peer] = ranks[peer].scratches[1];
        context->via_host |= (uint16_t)(via_host << peer);
    }
}

static job draw_job(uint64_t *random, mscc_select_context *context) {
    static const uint32_t most[] = {2, 40, 700, 9000};
    job drawn = {.key = next_random(random), .root = (int)below(random, (uint32_t)world)};
    drawn.operation = (mscc_operation)below(random, MSCC_OP_ALL_TO_ALL + 1);
    drawn.dtype = (mscc_dtype[]){MSCC_UINT8, MSCC_UINT32, MSCC_BFLOAT16}[below(random, 3)];
    drawn.size = mscc_dtype_of(drawn.dtype)->size;
    drawn.count = drawn.operation == MSCC_OP_BARRIER ? 0 : below(random, most[below(random, 4)]);
    drawn.tidy = below(random, 2);
    if (drawn.tidy)
        drawn.count =
            (uint32_t)mscc_round_up(drawn.count, (uint64_t)world * MSCC_GRAIN / drawn.size);
    const bool may_be_uneven =
        drawn.operation == MSCC_OP_ALL_GATHER || drawn.operation == MSCC_OP_REDUCE_SCATTER;
    drawn.uneven =
        drawn.operation == MSCC_OP_ALL_TO_ALL || (may_be_uneven && below(random, 3) == 0);
    drawn.in_place = below(random, 2);
    context->algorithm = (mscc_algo)below(random, MSCC_ALGO_NVLS_PACKETS);
    context->topology.fabric = (mscc_fabric)below(random, MSCC_FABRICS + 1);
    context->topology.mixed = context->topology.fabric == MSCC_FABRICS;
    context->topology.fabric -= context->topology.mixed;
    route_scratch(context);
    context->topology.time_sliced = below(random, 4) == 0;
    context->grid.waiting =
        context->topology.time_sliced ? context->grid.most : 1 + below(random, context->grid.most);
    context->latest.bytes = 0;
    context->may_map = context->topology.fabric != MSCC_CPU_CACHES &&
                       context->topology.fabric != MSCC_HOST_MEMORY && below(random, 8) != 0;
    return drawn;
}

static bool has_one_input(const job *call) {
    return call->operation != MSCC_OP_REDUCE_SCATTER && call->operation != MSCC_OP_SCATTER &&
           call->operation != MSCC_OP_ALL_TO_ALL;
}

/* How many elements `from` sends to `to`. */
static uint32_t count_of(const job *call, int from, int to) {
    const mscc_operation operation = call->operation;
    if ((operation == MSCC_OP_REDUCE || operation == MSCC_OP_GATHER) && to != call->root) return 0;
    if ((operation == MSCC_OP_BROADCAST || operation == MSCC_OP_SCATTER) && from != call->root)
        return 0;
    uint64_t random = call->key + (operation == MSCC_OP_REDUCE_SCATTER ? 0 : (uint64_t)from) * 16 +
                      (operation == MSCC_OP_ALL_GATHER ? 0 : (uint64_t)to);
    return call->uneven ? call->count / (1 + below(&random, 3) * 9) * below(&random, 3)
                        : call->count;
}

static uint32_t value_of(const job *call, int from, int to, uint32_t index) {
    const uint32_t stream = (uint32_t)(from * 16 + (has_one_input(call) ? 0 : to));
    const uint32_t value = (uint32_t)call->key + stream * 0x9e3779b9 +
                           index * (2 * stream + 0x01000193) + (index >> 8);
    return call->dtype == MSCC_BFLOAT16 ? 0x3000 + value % 0x1000 + (value & 0x8000) : value;
}

/* In float32 and in rank order, with one rounding. */
static uint32_t float_sum_of(const job *call, int to, uint32_t index) {
    float sum = 0;
    for (int sender = 0; sender < world; sender++)
        sum += mscc_widen_BFLOAT16((uint16_t)value_of(call, sender, to, index));
    return mscc_narrow_BFLOAT16(sum);
}

static uint32_t expected_of(const job *call, int from, int to, uint32_t index) {
    if (!mscc_operation_of(call->operation)->reduces) return value_of(call, from, to, index);
    if (call->dtype == MSCC_BFLOAT16) return float_sum_of(call, to, index);
    uint32_t sum = 0;
    for (int sender = 0; sender < world; sender++) sum += value_of(call, sender, to, index);
    return sum;
}

/* Each ends where its allocation ends, so that AddressSanitizer sees any overrun. */
typedef struct heap {
    char *blocks[2 * MSCC_MAX_RANKS];
    int count;
    bool aligned;
} heap;

static char *allocate(heap *own, uint64_t bytes) {
    const uint32_t offset = own->aligned ? 16 : 1 + below(&jitter_state, 16);
    char *block = own->blocks[own->count++] = malloc(offset + bytes);
    CHECK(block);
    memset(block, 0xee, offset + bytes);
    return block + offset;
}

static mscc_request prepare(const job *call, int rank, heap *own) {
    const mscc_operation_info *info = mscc_operation_of(call->operation);
    mscc_request request = {.operation = call->operation,
                            .dtype = call->dtype,
                            .uneven = call->uneven,
                            .root = info->rooted ? call->root : 0,
                            .count = call->uneven ? 0 : call->count};
    char *input = NULL, *output = NULL;
    for (int peer = 0; peer < world; peer++) {
        const uint32_t count = count_of(call, rank, peer);
        if (count != 0 && !(input && has_one_input(call))) {
            input = allocate(own, (uint64_t)count * call->size);
            for (uint32_t i = 0; i < count; i++) {
                const uint32_t value = value_of(call, rank, peer, i);
                memcpy(input + (size_t)i * call->size, &value, call->size);
            }
        }
        request.send[peer] = (mscc_range){count ? input : NULL, (uint64_t)count * call->size};
    }
    for (int peer = 0; peer < world; peer++) {
        const uint64_t bytes = (uint64_t)count_of(call, peer, rank) * call->size;
        if (call->in_place && (info->reduces || peer == rank)) {
            output = request.send[rank].at;
        } else if (!(output && info->reduces)) {
            output = allocate(own, bytes);
        }
        request.recv[peer] = (mscc_range){output, bytes};
    }
    return request;
}

static void verify(const job *call, int rank, const mscc_request *request) {
    const int senders = mscc_operation_of(call->operation)->reduces ? 1 : world;
    for (int peer = 0; peer < senders; peer++) {
        for (uint32_t i = 0, count = count_of(call, peer, rank); i < count; i++) {
            CHECK(request->recv[peer].at);
            const uint32_t expected = expected_of(call, peer, rank, i);
            CHECK(memcmp(request->recv[peer].at + (size_t)i * call->size, &expected, call->size) ==
                  0);
        }
    }
}

/* Runs this team's part of the rank's next kernel. False when there are no more. */
static bool launch(struct rank *self, uint32_t team) {
    pthread_barrier_wait(&self->launch);
    if (self->stop) return false;
    if (self->behind_barrier) { /* with no service thread, the last to arrive must open it */
        if (team < (self->call.pre_entered ? self->call.teams : 1u))
            mscc_host_pre_barrier(&self->call, &barriers, team);
        pthread_barrier_wait(&self->launch);
        while (team == 0 && __atomic_load_n(&self->stream_barrier.open, __ATOMIC_RELAXED) != 1)
            sched_yield();
        pthread_barrier_wait(&self->launch);
    }
    if (!self->behind_barrier && self->call.pre_entered) {
        mscc_call pre_barrier = self->call;
        pre_barrier.teams = 1;
        if (team == 0) mscc_host_pre_barrier(&pre_barrier, NULL, 0);
        atomic_fetch_add_explicit(&pre_barriers, 1, memory_order_relaxed);
        pthread_barrier_wait(&self->launch);
    }
    if (team < self->call.teams) CHECK(mscc_host_run(&self->call, team));
    pthread_barrier_wait(&self->launch);
    return true;
}

/* Team 0's thread is the rank's host too. */
static void lead(struct rank *self, int rank) {
    uint64_t random = seed;
    for (uint64_t made = 0; made < calls; made++) {
        const job call = draw_job(&random, &self->context);
        heap own = {.aligned = call.tidy && below(&jitter_state, 8) != 0};
        const mscc_request request = prepare(&call, rank, &own);
        /* Now and then the buffers are in a new allocation, which takes an old one's slot. */
        if (below(&jitter_state, 4 * (uint32_t)world) == 0)
            self->wanted_ref += MSCC_CACHE_SLOTS / 2;
        mscc_tiler tiler = mscc_tiler_begin(&self->context, &request);
        if (tiler.copy_to.bytes != 0)
            memmove(tiler.copy_to.at, tiler.copy_from, tiler.copy_to.bytes);
        while (mscc_tiler_next(&tiler, &self->call)) {
            for (int peer = 0; peer < world; peer++) {
                self->call.route[peer].send_ref = self->call.route[peer].recv_ref =
                    self->wanted_ref;
            }
            self->behind_barrier = self->context.topology.time_sliced;
            self->call.pre_entered = self->behind_barrier
                                         ? self->call.protocol == MSCC_LL
                                         : self->call.teams > self->context.grid.waiting;
            const uint64_t direct = self->context.state->calls[MSCC_ALGO_DIRECT];
            launch(self, 0);
            CHECK(self->context.state->drawn == 0);
            if (self->call.scheduled_tiles != 0 &&
                self->context.state->calls[MSCC_ALGO_DIRECT] != direct)
                atomic_fetch_add_explicit(&scheduled_calls, 1, memory_order_relaxed);
        }
        verify(&call, rank, &request);
        while (own.count > 0) free(own.blocks[--own.count]);
    }
    self->stop = true;
    launch(self, 0);
    finished = true;
}

/* Plays the service threads. All ranks share an address space, so every shift is 0. */
static void confirm_mappings(void) {
    while (!finished) {
        mscc_sleep(below(&jitter_state, MSCC_MS / 5));
        for (int rank = 0; rank < world; rank++) {
            const uint32_t ref = ranks[rank].wanted_ref;
            MSCC_FOR_RANKS (peer, below(&jitter_state, 1u << world)) {
                mscc_mapping *mapping =
                    &(*ranks[rank].context.control->mappings)[ref % MSCC_CACHE_SLOTS][peer];
                __atomic_store_n(&mapping->ref, ref, __ATOMIC_RELEASE);
            }
        }
    }
}

static void *play(void *argument) {
    const int index = (int)(intptr_t)argument, rank = index / teams;
    jitter_state = seed * 1000 + (uint64_t)index;
    if (rank == world) {
        confirm_mappings();
    } else if (index % teams == 0) {
        lead(&ranks[rank], rank);
    } else {
        while (launch(&ranks[rank], (uint32_t)(index % teams))) continue;
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    seed = number_argument(argv, 1);
    world = (int)number_argument(argv, 2);
    teams = (int)number_argument(argv, 3);
    calls = number_argument(argv, 4);
    for (int rank = 0; rank < world; rank++) {
        mscc_select_context *context = &ranks[rank].context;
        *context = (mscc_select_context){
            .rank = rank,
            .topology = {MSCC_HOST_MEMORY, .world = world, .ranks_per_gpu = world},
            .grid = {(uint32_t)teams, (uint32_t)teams},
            .state = calloc(1, sizeof(mscc_state)),
            .control = control_with_mappings(),
            .mappings = calloc(1, sizeof(mscc_mappings))};
        const size_t staging = (size_t)(teams + 1) * 2 * (size_t)world * STAGING_SLOT;
        const size_t bytes = mscc_lay_out_scratch(context, LL_SLOT_BYTES, staging);
        for (int i = 0; i < 2; i++) ranks[rank].scratches[i] = calloc(1, bytes);
        ranks[rank].wanted_ref = MSCC_CACHE_SLOTS;
        barriers.of[rank] = &ranks[rank].stream_barrier;
        pthread_barrier_init(&ranks[rank].launch, NULL, (unsigned)teams);
    }
    on_threads(world * teams + 1, play);

    MSCC_FOR_ALGORITHMS (algo)
        printf("%s %lu\n", mscc_algos[algo].name, ranks[0].context.state->calls[algo]);
    printf("pre_barrier %lu scheduled %lu ragged %lu regular %lu full %lu\n", pre_barriers,
           scheduled_calls, fits[MSCC_RAGGED], fits[MSCC_REGULAR], fits[MSCC_FULL]);
    return 0;
}
