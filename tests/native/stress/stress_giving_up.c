/* A team that gives up on a direct RSAG stays while the peer's team of its number may still write
 * to its output, also when another team has poisoned that peer's header. It does not stay for ever.
 * With the tile scheduler, it also stays for its own rank's teams. */
#include <string.h>

#include "control.h"
#include "hooks.h"
#include "kernels/entry/host.h"
#include "select/tiling.h"

enum { RANKS = 2, TEAMS = 2, ONE_ROUND = 64 << 10, ROUNDS = 4 << 20, REF = 1 };

static mscc_select_context contexts[RANKS];
static mscc_call calls[RANKS];
static char tensors[RANKS][ROUNDS];
static atomic_bool writer_is_done;

static void tile_all_reduce(int rank, size_t bytes) {
    mscc_request request = {
        .operation = MSCC_OP_ALL_REDUCE, .dtype = MSCC_FLOAT32, .count = bytes / 4};
    for (int peer = 0; peer < RANKS; peer++) {
        contexts[rank].scratch[peer] = contexts[peer].scratch[peer];
        (*contexts[rank].control->mappings)[REF][peer].ref = REF;
        request.send[peer] = request.recv[peer] = (mscc_range){tensors[rank], bytes};
    }
    mscc_tiler tiler = mscc_tiler_begin(&contexts[rank], &request);
    mscc_call *call = &calls[rank];
    CHECK(mscc_tiler_next(&tiler, call));
    CHECK(call->pattern == MSCC_RSAG && call->teams == TEAMS);
    call->pre_entered = true; /* as the CUDA engine does behind a pre-barrier kernel */
    for (int peer = 0; peer < RANKS; peer++)
        call->route[peer].send_ref = call->route[peer].recv_ref = REF;
}

static void *send_header_and_fail(void *rank) {
    mscc_call pre_barrier = calls[(intptr_t)rank];
    pre_barrier.teams = 1;
    mscc_host_pre_barrier(&pre_barrier, NULL, 0);
    pre_barrier.state->failed = MSCC_FAILED;
    return NULL;
}

static void *run_second_team(void *rank) {
    const int64_t began = mscc_now();
    if (rank) {
        mscc_sleep(50 * MSCC_MS);
        writer_is_done = true;
    }
    CHECK(!mscc_host_run(&calls[(intptr_t)rank], 1));
    CHECK(writer_is_done || mscc_now() - began > 400 * MSCC_MS);
    return NULL;
}

/* The second team plays one that has taken all tiles, and fails only afterwards. */
static void *run_scheduled_team(void *team) {
    if (team) {
        mscc_sleep(50 * MSCC_MS);
        memset(tensors[1], 1, ROUNDS);
    }
    CHECK(!mscc_host_run(&calls[1], (uint32_t)(intptr_t)team));
    return NULL;
}

static void *fail_beside_a_healthy_team(void *team) {
    if (team) {
        __atomic_fetch_add(&contexts[1].state->left, 1, __ATOMIC_RELAXED);
    } else {
        CHECK(!mscc_host_run(&calls[1], 0));
    }
    return NULL;
}

int main(void) {
    for (int rank = 0; rank < RANKS; rank++) {
        mscc_select_context *context = &contexts[rank];
        *context = (mscc_select_context){.rank = rank,
                                         .topology = {.fabric = MSCC_NVLINK_4, .world = RANKS},
                                         .algorithm = MSCC_ALGO_DIRECT,
                                         .grid = {TEAMS, 1},
                                         .has_given_grid = true,
                                         .may_map = true,
                                         .state = calloc(1, sizeof(mscc_state)),
                                         .control = control_with_mappings(),
                                         .mappings = calloc(1, sizeof(mscc_mappings))};
        context->scratch[rank] =
            calloc(1, mscc_lay_out_scratch(context, MSCC_HOST_LL_SLOT_BYTES, 1 << 20));
    }
    for (int rank = 0; rank < RANKS; rank++) tile_all_reduce(rank, ONE_ROUND);
    on_threads(RANKS, send_header_and_fail);
    CHECK(!mscc_host_run(&calls[1], 0)); /* rank 0's first team never answers */
    on_threads(RANKS, run_second_team);

    tile_all_reduce(1, ROUNDS);
    CHECK(calls[1].scheduled_tiles != 0);
    on_threads(TEAMS, run_scheduled_team);
    for (size_t at = 0; at < ROUNDS; at++) CHECK(tensors[1][at] == (char)calls[1].nan);

    /* The other team finishes without a fault, though tiles of its share have not been done. */
    memset(tensors[1], 1, ROUNDS);
    on_threads(TEAMS, fail_beside_a_healthy_team);
    for (size_t at = 0; at < ROUNDS; at++) CHECK(tensors[1][at] == (char)calls[1].nan);
    puts("passed");
    return 0;
}
