/* Plans as a GPU runs them, but with ranks and teams as threads: random plans, sizes, offsets and
 * grids, random delays, and the bytecode of the special kernels. Staging is tiny, so there are many
 * passes.
 *
 * usage: stress_plans SEED TEAMS CALLS PLAN...   The plans are for one node of the same size. */
#include <string.h>

#include "hooks.h"
#include "kernels/entry/host.h"
#include "plans/registry.h"
#include "tuning/plan_launch.h"

enum { STAGING_SLOT = 2 << 10, MOST_PLANS = 16 };

static uint64_t seed, calls;
static int world, teams, plan_count;
static const mscc_schedule *plans[MOST_PLANS];
static atomic_ulong kernels[MSCC_HAS_ALL + 1];

static struct rank {
    mscc_select_context context;
    pthread_barrier_t launch; /* plays the boundary between two kernels */
    const mscc_plan_call *call;
    mscc_kernel kernel;
} ranks[MSCC_MAX_RANKS];

/* Runs this team's part of the rank's next kernel. False when there are no more. */
static bool launch(struct rank *self, uint32_t team) {
    pthread_barrier_wait(&self->launch);
    if (!self->call) return false;
    if (self->call->call.pre_entered) {
        mscc_call pre_barrier = self->call->call;
        pre_barrier.teams = 1;
        if (team == 0) mscc_host_pre_barrier(&pre_barrier, NULL, 0);
        pthread_barrier_wait(&self->launch);
    }
    const mscc_kernel_info *kernel = &mscc_kernels[self->kernel];
    if (team < self->call->call.teams)
        CHECK(mscc_host_run_plan_as(self->call, team, kernel->spec, kernel->has));
    pthread_barrier_wait(&self->launch);
    return true;
}

static mscc_status run(void *engine, mscc_plan_call *call, mscc_kernel kernel) {
    struct rank *self = engine;
    CHECK(call->call.teams <= teams);
    atomic_fetch_add_explicit(&kernels[mscc_kernels[kernel].has], 1, memory_order_relaxed);
    self->call = call;
    self->kernel = kernel;
    launch(self, 0);
    return MSCC_OK;
}

static float value_of(uint32_t key, int rank, uint64_t index) {
    return (float)((key + (uint32_t)rank * 977 + index * (uint32_t)(rank + 3)) % 4099);
}

static void make_call(struct rank *self, int rank, uint64_t *random) {
    static const uint32_t most[] = {2, 40, 700, 9000};
    const mscc_schedule *schedule = plans[below(random, (uint32_t)plan_count)];
    const mscc_operation operation = (mscc_operation)schedule->algorithm.collective;
    const bool gathers = operation == MSCC_OP_ALL_GATHER, in_place = below(random, 2);
    const bool scatters = operation == MSCC_OP_REDUCE_SCATTER;
    const uint32_t key = below(random, 4099), blocks = below(random, (uint32_t)teams + 1);
    const uint64_t count = below(random, most[below(random, 4)]) * (1 + below(random, 2));
    const uint64_t inputs = count * (scatters ? world : 1), outputs = count * (gathers ? world : 1);
    self->context.grid.waiting = 1 + below(random, (uint32_t)teams);

    /* Each ends where its allocation ends, so that AddressSanitizer sees any overrun. */
    const uint32_t offset = 1 + (below(&jitter_state, 4) != 0);
    float *first = malloc((offset + (in_place ? MSCC_MAX_OF(inputs, outputs) : inputs)) * 4);
    float *second = malloc((offset + outputs) * 4);
    float *input = first + offset + (in_place && gathers ? rank * count : 0);
    float *output = in_place ? first + offset + (scatters ? rank * count : 0) : second + offset;
    for (uint64_t i = 0; i < inputs; i++) input[i] = value_of(key, rank, i);

    const mscc_request request = {.operation = operation,
                                  .dtype = MSCC_FLOAT32,
                                  .count = count,
                                  .blocks = blocks,
                                  .schedule = schedule,
                                  .invocation = {.input = input, .output = output}};
    OK(mscc_run_schedule(&(mscc_plan_runner){NULL, &self->context, NULL, self, run}, &request));
    for (uint64_t i = 0; i < outputs; i++) {
        float expected = gathers ? value_of(key, (int)(i / count), i % count) : 0;
        for (int peer = 0; !gathers && peer < world; peer++)
            expected += value_of(key, peer, i + (scatters ? rank * count : 0));
        CHECK(output[i] == expected);
    }
    free(first);
    free(second);
}

/* Team 0's thread is the rank's host too. */
static void *play(void *argument) {
    const int index = (int)(intptr_t)argument, rank = index / teams;
    uint64_t random = seed;
    jitter_state = seed * 1000 + (uint64_t)index;
    if (index % teams == 0) {
        for (uint64_t made = 0; made < calls; made++) make_call(&ranks[rank], rank, &random);
        ranks[rank].call = NULL;
    }
    while (launch(&ranks[rank], (uint32_t)(index % teams))) continue;
    return NULL;
}

int main(int argc, char **argv) {
    plan_count = argc - 4;
    CHECK(plan_count >= 1 && plan_count <= MOST_PLANS);
    seed = number_argument(argv, 1);
    teams = (int)number_argument(argv, 2);
    calls = number_argument(argv, 3);
    for (int i = 0; i < plan_count; i++) OK(mscc_schedule_load(argv[4 + i], &plans[i]));
    world = plans[0]->sizes.ranks;
    for (int rank = 0; rank < world; rank++) {
        mscc_select_context *context = &ranks[rank].context;
        *context = (mscc_select_context){
            .rank = rank,
            .topology = {.fabric = MSCC_PCIE, .world = world, .ranks_per_gpu = 1},
            .grid = {(uint32_t)teams, (uint32_t)teams},
            .has_given_grid = true,
            .state = calloc(1, sizeof(mscc_state)),
            .control = calloc(1, sizeof(mscc_control))};
        const size_t staging = (size_t)(teams + 1) * 2 * (size_t)world * STAGING_SLOT;
        context->scratch[rank] =
            calloc(1, mscc_lay_out_scratch(context, MSCC_GPU_LL_SLOT_BYTES, staging));
        pthread_barrier_init(&ranks[rank].launch, NULL, (unsigned)teams);
    }
    for (int rank = 0; rank < world; rank++) {
        for (int peer = 0; peer < world; peer++)
            ranks[rank].context.scratch[peer] = ranks[peer].context.scratch[peer];
    }
    on_threads(world * teams, play);
    printf("words %lu ranges %lu any %lu\n", kernels[MSCC_HAS_WORDS], kernels[MSCC_HAS_RANGES],
           kernels[MSCC_HAS_ALL]);
    return 0;
}
