/* Grids, staging and the choice of algorithm, for machines that need not be here. */
#include <string.h>

#include "base/system.h"
#include "check.h"
#include "select/grid.h"
#include "select/selection.h"
#include "select/tiling.h"

enum { MULTIPROCESSORS = 132, CACHE_BYTES = 50 << 20, STAGING_BYTES = 32 << 20 };

static mscc_links links;
static mscc_gpu_info *const gpu_infos = links.gpus;

static mscc_select_context context_for(int world, int gpus, bool mps, int64_t max_blocks) {
    for (int rank = 0; rank < world; rank++) {
        gpu_infos[rank] = (mscc_gpu_info){.uuid = {(char)(rank % gpus)},
                                          .cache_bytes = CACHE_BYTES,
                                          .multiprocessors = MULTIPROCESSORS,
                                          .resident_blocks = 2 * MULTIPROCESSORS,
                                          .visible_gpus = gpus,
                                          .job_size = world,
                                          .process = mps ? 0 : 100 + rank,
                                          .major = 9,
                                          .place.nvlinks = MSCC_MOST_NVLINKS};
        memset(gpu_infos[rank].place.nvlink_to, 0xff, sizeof gpu_infos->place.nvlink_to);
    }
    links.world = world;
    mscc_select_context context = {.topology = mscc_topology_of(&links), .may_map = true};
    context.grid = mscc_agree_on_grid(gpu_infos, &context.topology, max_blocks);
    mscc_lay_out_scratch(&context, MSCC_GPU_LL_SLOT_BYTES,
                         mscc_agree_on_staging(gpu_infos, world, context.grid, STAGING_BYTES));
    return context;
}

static mscc_call call_for(mscc_select_context *context, mscc_operation operation, uint64_t bytes) {
    mscc_request request = {
        .operation = operation, .dtype = MSCC_UINT8, .uneven = operation == MSCC_OP_ALL_TO_ALL};
    request.count = request.uneven ? 0 : bytes;
    for (int peer = 0; peer < context->topology.world; peer++) {
        request.send[peer] = (mscc_range){(char *)(1ull << 40), bytes};
        request.recv[peer] = (mscc_range){(char *)(2ull << 40), bytes};
    }
    mscc_tiler plan = mscc_tiler_begin(context, &request);
    mscc_call call;
    CHECK(mscc_tiler_next(&plan, &call));
    return call;
}

/* The most teams of any call, and the most of one that has no pre-barrier kernel. */
static mscc_grid widest(mscc_select_context context) {
    static const mscc_operation operations[] = {MSCC_OP_ALL_REDUCE, MSCC_OP_REDUCE_SCATTER,
                                                MSCC_OP_ALL_GATHER, MSCC_OP_ALL_TO_ALL};
    mscc_grid grid = {0, 0};
    for (size_t i = 0; i < MSCC_COUNT(operations); i++) {
        for (uint64_t bytes = 1; bytes < 1ull << 33; bytes += bytes / 2 + 1) {
            const mscc_call call = call_for(&context, operations[i], bytes);
            const bool has_pre_barrier = call.teams > context.grid.waiting;
            CHECK(!has_pre_barrier || call.protocol == MSCC_SIMPLE);
            grid.most = MSCC_MAX_OF(grid.most, call.teams);
            if (!has_pre_barrier) grid.waiting = MSCC_MAX_OF(grid.waiting, call.teams);
        }
    }
    return grid;
}

static void a_rank_with_its_own_gpu_takes_32_blocks_unless_told(int world) {
    const mscc_select_context context = context_for(world, world, false, 0);
    CHECK(context.topology.fabric == MSCC_NVLINK_4 && !context.topology.time_sliced);
    CHECK(widest(context).most == 32 && widest(context).waiting == 32);
    CHECK(widest(context_for(world, world, false, 64)).waiting == 64);
    CHECK(widest(context_for(world, world, false, 3)).most == 3);
    CHECK(mscc_model_blocks(MSCC_PCIE) == 8 && mscc_model_blocks(MSCC_NVLINK_5) == 64);
}

static void ranks_that_wait_leave_half_of_a_shared_gpu_free(int world, int gpus) {
    const mscc_select_context context = context_for(world, gpus, true, 0);
    const uint32_t ranks_per_gpu = (uint32_t)context.topology.ranks_per_gpu;
    CHECK((int)ranks_per_gpu == (world + gpus - 1) / gpus && !context.topology.time_sliced);
    CHECK(widest(context).waiting * (ranks_per_gpu - 1) <= MULTIPROCESSORS / 2);
    CHECK(widest(context).most * ranks_per_gpu <= MULTIPROCESSORS &&
          widest(context).most == context.grid.most);
}

static void ranks_that_take_turns_need_no_pre_barrier_and_few_trips(int world) {
    mscc_select_context context = context_for(world, 1, false, 0);
    CHECK(context.topology.time_sliced && widest(context).waiting == widest(context).most);
    CHECK(call_for(&context, MSCC_OP_ALL_REDUCE, 64 << 10).algo == MSCC_ALGO_ONE_SHOT);
}

static void families_follow_each_other_as_messages_grow(int world, mscc_fabric fabric) {
    mscc_select_context context = context_for(world, world, false, 0);
    context.topology.fabric = fabric;
    context.may_map = fabric < MSCC_PCIE;
    mscc_algo last = MSCC_ALGO_ONE_SHOT;
    CHECK(mscc_select(&context, MSCC_OP_ALL_REDUCE, 4).algo == last);
    for (uint64_t bytes = 4; bytes < 1 << 30; bytes += bytes / 4) {
        const mscc_algo algo = mscc_select(&context, MSCC_OP_ALL_REDUCE, bytes).algo;
        CHECK(algo >= last || (fabric == MSCC_HOST_MEMORY && last == MSCC_ALGO_STAGED));
        last = algo;
    }
    CHECK(last == (fabric < MSCC_PCIE ? MSCC_ALGO_DIRECT : MSCC_ALGO_PUSH));
}

static void a_slower_link_gives_packets_up_sooner(void) {
    mscc_select_context context = context_for(8, 8, false, 0);
    CHECK(mscc_select(&context, MSCC_OP_ALL_REDUCE, 256 << 10).algo == MSCC_ALGO_TWO_SHOT);
    context.topology.fabric = MSCC_PCIE;
    CHECK(mscc_select(&context, MSCC_OP_ALL_REDUCE, 256 << 10).algo == MSCC_ALGO_PUSH);
}

/* Slurm gives each task its own two of eight GPUs, say. */
static void ranks_that_see_few_gpus_do_not_count_as_sharing(void) {
    context_for(8, 8, true, 0);
    for (int rank = 0; rank < 8; rank++) gpu_infos[rank].visible_gpus = 2;
    CHECK(mscc_ranks_on_gpu(gpu_infos, 8, 0) == 1);
    CHECK(mscc_ranks_on_gpu(gpu_infos, 2, 0) == 4); /* under MPS, the other six may be here */
    gpu_infos[0].process = 100;
    CHECK(mscc_ranks_on_gpu(gpu_infos, 2, 0) == 1);
}

static void uneven_tiles_hide_a_links_latency(void) {
    mscc_select_context context = context_for(8, 8, false, 0);
    CHECK(call_for(&context, MSCC_OP_ALL_TO_ALL, 4 << 20).tile == 64 << 10);
}

static void a_switch_pays_only_for_large_sums_on_many_ranks(void) {
    const mscc_select_context two = context_for(2, 2, false, 0),
                              eight = context_for(8, 8, false, 0);
    CHECK(mscc_switch_is_faster(&eight, 64 << 20) && !mscc_switch_is_faster(&eight, 1 << 20));
    CHECK(!mscc_switch_is_faster(&two, 1 << 30));
}

static void staging_fits_the_cache_and_the_setting(void) {
    const mscc_select_context shared = context_for(2, 1, true, 0);
    CHECK(mscc_agree_on_staging(gpu_infos, 2, shared.grid, STAGING_BYTES) == CACHE_BYTES / 3);
    CHECK(mscc_agree_on_staging(gpu_infos, 2, shared.grid, 1 << 20) == 1 << 20);
    CHECK(context_for(8, 1, true, 0).layout.staging_slot == MSCC_ROUND);
    CHECK(context_for(8, 8, false, 0).layout.staging_slot == 2 * MSCC_ROUND);
}

static void long_calls_go_in_whole_rows_and_short_ones_use_all_teams(int world) {
    mscc_select_context context = context_for(world, 1, true, 0);
    CHECK(call_for(&context, MSCC_OP_ALL_REDUCE, 256 << 20).tile % (MSCC_BLOCK_THREADS * 16) == 0);
    context.algorithm = MSCC_ALGO_DIRECT;
    CHECK(call_for(&context, MSCC_OP_ALL_REDUCE, 1 << 20).teams + 1u >= context.grid.waiting);
}

int main(void) {
    for (int world = 2; world <= MSCC_MAX_RANKS; world++) {
        a_rank_with_its_own_gpu_takes_32_blocks_unless_told(world);
        ranks_that_wait_leave_half_of_a_shared_gpu_free(world, 1);
        if (world > 3) ranks_that_wait_leave_half_of_a_shared_gpu_free(world, 2);
        ranks_that_take_turns_need_no_pre_barrier_and_few_trips(world);
        if (world <= 8) long_calls_go_in_whole_rows_and_short_ones_use_all_teams(world);
        for (mscc_fabric fabric = MSCC_ONE_GPU; fabric < MSCC_FABRICS; fabric++)
            families_follow_each_other_as_messages_grow(world, fabric);
    }
    a_slower_link_gives_packets_up_sooner();
    ranks_that_see_few_gpus_do_not_count_as_sharing();
    uneven_tiles_hide_a_links_latency();
    a_switch_pays_only_for_large_sums_on_many_ranks();
    staging_fits_the_cache_and_the_setting();
    puts("passed");
    return 0;
}
