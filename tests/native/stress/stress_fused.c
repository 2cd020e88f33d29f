/* The fused norm, grouped collectives, dispatch and combine as a GPU runs them, but with ranks and
 * teams as threads: random shapes, forms, grids and aliases, random delays, and mappings that come
 * and go. A norm's result is compared with that of a plain sum and the local norm.
 *
 * usage: stress_fused SEED RANKS TEAMS CALLS */
#include <string.h>

#include "control.h"
#include "fused/fused.h"
#include "hooks.h"
#include "kernels/entry/host.h"
#include "kernels/prims/floats.h"
#include "moe/moe.h"

enum { LL_SLOT_BYTES = 96 << 10, STAGING_SLOT = 4 << 10, MEMBERS = 12 };

static uint64_t seed, calls;
static int world, teams;
static unsigned long forms[MSCC_NORM_SLICED + 1], groups_in_turn; /* on rank 0 */

static struct rank {
    mscc_comm comm;
    mscc_select_context context;
    pthread_barrier_t launch; /* plays the boundary between two kernels */
    mscc_kernel kernel;
    mscc_call *call; /* NULL: stop */
    void *more;
} ranks[MSCC_WIDEST_BATCH];

/* ---- The engine ------------------------------------------------------------------------------ */

static bool run_team(struct rank *self, uint32_t team) {
    pthread_barrier_wait(&self->launch);
    if (!self->call) return false;
    if (team < self->call->teams) {
        CHECK(self->kernel == mscc_grouped       ? mscc_host_run_group(self->call, self->more, team)
              : mscc_is_moe_kernel(self->kernel) ? mscc_host_run_moe(self->call, self->more, team)
              : self->more                       ? mscc_host_run_norm(self->call, self->more, team)
                                                 : mscc_host_run(self->call, team));
    }
    pthread_barrier_wait(&self->launch);
    return true;
}

/* All ranks share an address space, so every shift is 0. Peers have mapped ref 1, and not ref 2. */
static mscc_status launch(void *engine, mscc_kernel kernel, mscc_call *call, void *more) {
    struct rank *self = engine;
    const uint32_t ref = below(&jitter_state, 4 * (uint32_t)world) == 0 ? 2 : 1;
    for (int peer = 0; peer < world; peer++)
        call->route[peer].send_ref = call->route[peer].recv_ref = ref;
    if (self == ranks && more && kernel < mscc_moe_move) forms[((const mscc_norm *)more)->form]++;
    self->kernel = kernel;
    self->call = call;
    self->more = more;
    run_team(self, 0);
    return MSCC_OK;
}

static mscc_status collective(void *engine, const mscc_request *request) {
    struct rank *self = engine;
    mscc_tiler tiler = mscc_tiler_begin(&self->context, request);
    for (mscc_call call; mscc_tiler_next(&tiler, &call);)
        launch(self, mscc_any_collective, &call, NULL);
    return MSCC_OK;
}

static mscc_status norm_locally(void *engine, mscc_kernel kernel, uint32_t count, void *step) {
    (void)engine, (void)kernel;
    for (uint32_t team = 0; team < count; team++) mscc_host_norm_locally(step, team);
    return MSCC_OK;
}

static void run_steps(struct rank *self, const mscc_request *request) {
    const mscc_runner runner = {&self->comm, &self->context, 3,           self,
                                collective,  launch,         norm_locally};
    OK(request->steps(&runner, request));
}

/* ---- Values ---------------------------------------------------------------------------------- */

static uint16_t value_of(uint32_t key, int rank, size_t index) {
    const uint32_t mixed = ((uint32_t)index + key) * 2654435761u * (2u * (uint32_t)rank + 1) >> 16;
    return (uint16_t)(0x3c00 + mixed % 0x400 + (mixed & 0x8000));
}

static uint16_t sum_of(uint32_t key, size_t index) {
    float sum = 0;
    for (int rank = 0; rank < world; rank++) sum += mscc_widen_BFLOAT16(value_of(key, rank, index));
    return mscc_narrow_BFLOAT16(sum);
}

/* Each is an allocation of its own, so that AddressSanitizer sees any overrun. */
static uint16_t *values(uint32_t key, int rank, size_t count) {
    uint16_t *all = malloc(count * sizeof *all);
    CHECK(all);
    for (size_t i = 0; i < count; i++) all[i] = value_of(key, rank, i);
    return all;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static void check_norm(struct rank *self, uint64_t *random) {
    const int rank = self->comm.rank;
    const uint32_t key = (uint32_t)next_random(random), widths[] = {8, 200, 256, 1032, 2048, 77};
    const bool scatters = below(random, 4) == 0;
    const size_t width = widths[below(random, MSCC_COUNT(widths))],
                 shares = scatters ? (size_t)world : 1;
    const size_t rows = 1 + below(random, below(random, 2) ? 3 : 60 / (uint32_t)shares),
                 count = rows * width;
    const size_t own = scatters ? (size_t)rank * count : 0;
    uint16_t *input = values(key, rank, count * shares), *residual = values(key, 20, count);
    uint16_t *weight = values(key, 21, width), *apart = values(key, 0, count);
    uint16_t *sums = values(key, 0, count), *added = values(key, 0, count);

    for (size_t i = 0; i < count; i++) sums[i] = sum_of(key, own + i);
    const mscc_norm plain = {.residual = (char *)residual,
                             .weight = (char *)weight,
                             .output = (char *)sums,
                             .residual_output = (char *)added,
                             .inverse_width = 1 / (float)width,
                             .dtype = MSCC_BFLOAT16};
    mscc_host_norm_locally(&(mscc_local_norm){plain, (char *)sums, rows, 2 * width, 1}, 0);

    const mscc_rms_norm norm = {sizeof norm,   scatters ? MSCC_OWN_ROWS : MSCC_ALL_ROWS,
                                MSCC_BFLOAT16, MSCC_BFLOAT16,
                                rows * shares, width,
                                input,         residual,
                                weight,        below(&jitter_state, 2) ? input + own : apart,
                                residual};
    run_steps(self,
              &(mscc_request){.dtype = MSCC_BFLOAT16,
                              .steps = mscc_norm_steps,
                              .payload = &norm,
                              .fused = mscc_fused_signature(MSCC_OP_ALL_REDUCE_NORM, MSCC_BFLOAT16,
                                                            count, width, key)});
    CHECK(memcmp(norm.output, sums, 2 * count) == 0 && memcmp(residual, added, 2 * count) == 0);
    void *all[] = {input, residual, weight, apart, sums, added};
    for (size_t i = 0; i < MSCC_COUNT(all); i++) free(all[i]);
}

static void check_member(const mscc_comm *comm, const mscc_grouped_call *call, uint32_t key) {
    const uint16_t *output = call->output;
    const size_t own =
        call->collective == MSCC_REDUCE_SCATTER ? (size_t)comm->rank * call->count : 0;
    for (size_t i = 0; i < mscc_output_of(comm, call).bytes / 2; i++) {
        const int sender = call->collective == MSCC_BROADCAST ? call->root : (int)(i / call->count);
        CHECK(output[i] == (mscc_operation_of(call->collective)->reduces
                                ? sum_of(key, own + i)
                                : value_of(key, sender, i % call->count)));
    }
}

/* Now and then a rank's outputs start one element into its inputs, so that it runs them in turn. */
static void check_group(struct rank *self, uint64_t *random) {
    const uint32_t key = (uint32_t)next_random(random), count = 2 + below(random, MEMBERS - 1);
    const bool skewed = below(&jitter_state, 4) == 0;
    mscc_grouped_call members[MEMBERS];
    for (uint32_t i = 0; i < count; i++) {
        const size_t elements = below(random, 300), room = elements * (size_t)world + 1;
        uint16_t *input = values(key + i, self->comm.rank, room);
        members[i] = (mscc_grouped_call){(mscc_collective)(1 + below(random, 5)),
                                         input,
                                         skewed ? input + 1 : values(0, 0, room),
                                         elements,
                                         MSCC_BFLOAT16,
                                         MSCC_SUM,
                                         (int)below(random, (uint32_t)world)};
    }
    mscc_group_table table;
    const mscc_request request = mscc_merge_members(&self->comm, members, count, &table);
    if (self == ranks) groups_in_turn += table.in_turn;
    run_steps(self, &request);
    for (uint32_t i = 0; i < count; i++) {
        check_member(&self->comm, &members[i], key + i);
        if (!skewed) free(members[i].output);
        free((void *)members[i].input);
    }
}

enum { TOP_K = 2, RANK_EXPERTS = 2 };

static int32_t expert_of(uint32_t key, int rank, size_t index) {
    return value_of(key, rank, index) % (RANK_EXPERTS * world + 1) - 1;
}

static bool goes_to(uint32_t key, int sender, size_t token, int receiver) {
    bool goes = false;
    for (size_t k = 0; k < TOP_K; k++) {
        const int32_t id = expert_of(key, sender, token * TOP_K + k);
        goes |= id >= 0 && id / RANK_EXPERTS == receiver;
    }
    return goes;
}

static size_t tokens_of(uint32_t key, int rank, size_t most) {
    return value_of(key, rank, 0) % 3 == 0 ? most : value_of(key, rank, 1) % (most + 1);
}

static void run_moe(struct rank *self, const mscc_moe_job *job) {
    const mscc_operation operation = job->kind == MSCC_COMBINE ? MSCC_OP_COMBINE : MSCC_OP_DISPATCH;
    const mscc_moe_sizes sizes = {job->rows.max_tokens, job->rows.hidden};
    run_steps(self, &(mscc_request){.operation = operation,
                                    .steps = mscc_moe_within_node,
                                    .payload = job,
                                    .fused = mscc_moe_signature(operation, MSCC_BFLOAT16, sizes)});
}

static void check_received(uint32_t key, int rank, const mscc_moe_job *job) {
    const size_t most = job->rows.max_tokens, hidden = job->rows.hidden;
    for (int sender = 0; sender < world; sender++) {
        const uint16_t *row = (const uint16_t *)job->rows.output + (size_t)sender * most * hidden;
        const int32_t *ids =
            (const int32_t *)job->routing.got_expert_ids + (size_t)sender * most * TOP_K;
        size_t count = 0;
        for (size_t token = 0; token < tokens_of(key, sender, most); token++) {
            if (!goes_to(key, sender, token, rank)) continue;
            for (size_t i = 0; i < hidden; i++)
                CHECK(*row++ == value_of(key, sender, token * hidden + i));
            for (size_t k = 0; k < TOP_K; k++) {
                const int32_t id = expert_of(key, sender, token * TOP_K + k);
                CHECK(*ids++ == (id / RANK_EXPERTS == rank ? id : -1));
            }
            count++;
        }
        CHECK((size_t)job->routing.got_counts[sender] == count);
        for (size_t i = 0; i < (most - count) * hidden; i++) CHECK(row[i] == 0);
        for (size_t i = 0; i < (most - count) * TOP_K; i++) CHECK(ids[i] == -1);
    }
}

/* A dispatch, the same again by its routes, and a combine of what has come. */
static void check_moe(struct rank *self, uint64_t *random) {
    const int rank = self->comm.rank;
    const uint32_t key = (uint32_t)next_random(random);
    const size_t hidden = (size_t[]){3, 8, 300, 2100}[below(random, 4)];
    const size_t most = 1 + below(random, hidden < 10 ? 2400 : 6000 / (uint32_t)hidden);
    const size_t own = tokens_of(key, rank, most), all = (size_t)world * most;
    uint16_t *tokens = values(key, rank, own * hidden), *got = values(0, 0, all * hidden);
    int32_t *ids = calloc(own * TOP_K, sizeof *ids), *got_ids = calloc(all * TOP_K, sizeof *ids);
    float *weights = calloc(own * TOP_K, sizeof *weights),
          *got_weights = calloc(all * TOP_K, sizeof *weights);
    void *routes = calloc(1, mscc_moe_routes_bytes(&self->comm, most));
    int32_t counts[MSCC_WIDEST_BATCH];
    for (size_t i = 0; i < own * TOP_K; i++) ids[i] = expert_of(key, rank, i);
    mscc_moe_job job = {MSCC_DISPATCH,
                        {0, MSCC_BFLOAT16, hidden, most, own, tokens, got, routes},
                        {0, MSCC_INT32, RANK_EXPERTS * (size_t)world, TOP_K, 0, MSCC_UINT8, ids,
                         weights, NULL, got_ids, got_weights, NULL, counts}};
    for (; job.kind != MSCC_COMBINE; job.kind++) {
        memset(got, 1, all * hidden * sizeof *got);
        run_moe(self, &job);
        check_received(key, rank, &job);
    }
    job.rows.input = got;
    job.rows.output = tokens;
    job.routing = (mscc_moe_routing){0};
    run_moe(self, &job);
    for (size_t token = 0; token < own; token++) {
        float copies = 0;
        for (int peer = 0; peer < world; peer++) copies += (float)goes_to(key, rank, token, peer);
        for (size_t i = token * hidden; i < (token + 1) * hidden; i++) {
            CHECK(mscc_widen_BFLOAT16(tokens[i]) ==
                  mscc_widen_BFLOAT16(
                      mscc_narrow_BFLOAT16(copies * mscc_widen_BFLOAT16(value_of(key, rank, i)))));
        }
    }
    void *buffers[] = {tokens, got, ids, got_ids, weights, got_weights, routes};
    for (size_t i = 0; i < MSCC_COUNT(buffers); i++) free(buffers[i]);
}

static void *play(void *argument) {
    const int index = (int)(intptr_t)argument;
    struct rank *self = &ranks[index / teams];
    uint64_t random = seed;
    jitter_state = seed * 1000 + (uint64_t)index;
    if (index % teams != 0) {
        while (run_team(self, (uint32_t)(index % teams))) continue;
        return NULL;
    }
    for (uint64_t made = 0; made < calls; made++) {
        mscc_select_context *context = &self->context;
        context->algorithm = (mscc_algo[]){MSCC_ALGO_AUTO, MSCC_ALGO_DIRECT}[below(&random, 2)];
        /* With many ranks on a GPU, slices are faster even for small calls. */
        context->topology.ranks_per_gpu = below(&random, 2) ? 1 : 500;
        context->grid.most = context->grid.waiting = 1 + below(&random, (uint32_t)teams);
        context->latest.bytes = 0;
        (below(&random, 4) == 0 ? check_group : check_norm)(self, &random);
        if (made % 8 != 0) continue;
        if (below(&random, 3) == 0) context->algorithm = MSCC_ALGO_PUSH;
        check_moe(self, &random);
    }
    self->call = NULL;
    run_team(self, 0);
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
        ranks[rank].comm.rank = rank;
        ranks[rank].comm.size = world;
        *context = (mscc_select_context){.rank = rank,
                                         .topology = {MSCC_NVLINK_4, .world = world},
                                         .grid = {(uint32_t)teams, (uint32_t)teams},
                                         .may_map = true,
                                         .state = calloc(1, sizeof(mscc_state)),
                                         .control = control_with_mappings(),
                                         .mappings = calloc(1, sizeof(mscc_mappings))};
        const size_t staging = (size_t)teams * 2 * (size_t)world * STAGING_SLOT;
        char *scratch = calloc(1, mscc_lay_out_scratch(context, LL_SLOT_BYTES, staging));
        for (int peer = 0; peer < world; peer++) (*context->control->mappings)[1][peer].ref = 1;
        context->scratch[rank] = scratch;
        pthread_barrier_init(&ranks[rank].launch, NULL, (unsigned)teams);
    }
    for (int rank = 0; rank < world; rank++) {
        for (int peer = 0; peer < world; peer++)
            ranks[rank].context.scratch[peer] = ranks[peer].context.scratch[peer];
    }
    on_threads(world * teams, play);
    const uint64_t *counted = ranks[0].context.state->calls;
    printf("packets %lu whole %lu sliced %lu direct %lu staged %lu in_turn %lu\n",
           forms[MSCC_NORM_PACKETS], forms[MSCC_NORM_WHOLE], forms[MSCC_NORM_SLICED],
           counted[MSCC_ALGO_DIRECT], counted[MSCC_ALGO_STAGED], groups_in_turn);
    return 0;
}
