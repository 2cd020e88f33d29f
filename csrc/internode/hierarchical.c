#include "internode/hierarchical.h"

#include <stdlib.h>
#include <string.h>

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"

_Static_assert(sizeof(mscc_pipeline) <= 4096 && sizeof(mscc_list_upload) <= 4096,
               "a kernel's arguments are limited");

enum {
    PAIR_PAYLOAD = 128 << 10,
    HOST_PAIR_BUFFERS = 8,
    KEPT_SCHEDULES = 16, /* a step of training has a few sizes of each operation */
};

/* All that a schedule without a list depends on. */
typedef struct schedule_key {
    uint64_t count;
    uint32_t kind, root;
} schedule_key;

typedef struct kept_schedule {
    schedule_key key;
    mscc_dtype dtype; /* of what travels */
    mscc_pipeline pipeline;
} kept_schedule;

typedef struct mscc_schedule_cache {
    uint32_t made;
    kept_schedule kept[KEPT_SCHEDULES], listed;
    mscc_listed_block lists[];
} mscc_schedule_cache;

size_t mscc_bytes_of_lists(const mscc_nodes *nodes) {
    return 2 * (size_t)nodes->size * sizeof(mscc_listed_block);
}

mscc_status mscc_make_schedule_cache(mscc_net_runner *runner) {
    runner->cache = calloc(1, sizeof *runner->cache + mscc_bytes_of_lists(runner->nodes));
    if (!runner->cache) return mscc_fail_errno("allocate a communicator");
    if (!runner->lists) runner->lists = runner->cache->lists;
    return MSCC_OK;
}

/* ---- Lists of blocks ------------------------------------------------------------------------- */

/* Where blocks differ in size, all ranks know all sizes, and compare a checksum of them. */
static uint64_t checksum_of(const mscc_request *request, int size) {
    const mscc_range *blocks =
        request->all_ranges + (request->operation == MSCC_OP_ALL_GATHER ? size : 0);
    uint64_t sum = 0;
    for (int rank = 0; rank < size; rank++) {
        sum = (sum ^ sum >> 29 ^ blocks[rank].bytes) * 0x9e3779b97f4a7c15 + 1;
    }
    return sum >> (64 - MSCC_NET_ROOT_AT);
}

/* Brings the first `count` blocks of the cache's lists to the engine's. */
static mscc_status upload_lists(const mscc_net_runner *runner, mscc_signature signature,
                                uint32_t count) {
    mscc_list_upload upload;
    for (uint32_t first = 0; runner->upload && first < count; first += MSCC_BLOCKS_OF_UPLOAD) {
        upload.node_state = runner->context->state;
        upload.state = runner->access.state;
        upload.status_block = &runner->context->control->status_block;
        upload.signature = signature;
        upload.to = runner->lists + first;
        upload.count = MSCC_MIN_OF(count - first, (uint32_t)MSCC_BLOCKS_OF_UPLOAD);
        upload.is_first = first == 0;
        memcpy(upload.blocks, runner->cache->lists + first, upload.count * sizeof *upload.blocks);
        MSCC_TRY(runner->upload(runner->engine, &upload));
    }
    return MSCC_OK;
}

/* One side of a request. `list` is where the engine finds its blocks, if those were listed. */
static mscc_user_buffer buffer_of(const mscc_nodes *nodes, const mscc_request *request,
                                  mscc_side side, bool has_blocks, const mscc_listed_block *list) {
    mscc_range range = side == MSCC_INPUT_SIDE ? request->send[0] : request->recv[0];
    if (request->all_ranges) range = request->all_ranges[side * nodes->size + request->root];
    return (mscc_user_buffer){range.at, range.bytes / (has_blocks ? (uint64_t)nodes->size : 1),
                              has_blocks ? list : NULL, has_blocks};
}

/* ---- Pipelines ------------------------------------------------------------------------------- */

static mscc_pipeline_geometry geometry_of(const mscc_net_runner *runner) {
    const mscc_nodes *nodes = runner->nodes;
    const mscc_net_layout *layout = &runner->layout;
    const uint32_t sums_at = runner->context->layout.staging_at + layout->sums_at;
    mscc_pipeline_geometry geometry = {.ranks = (uint32_t)nodes->size,
                                       .in_flight = layout->in_flight,
                                       .slots_at = layout->slots_at,
                                       .slot_bytes = layout->slot_bytes,
                                       .share_bytes = layout->share_bytes,
                                       .sums_at = runner->traits.is_across_bus ? sums_at : 0,
                                       .order = runner->order};
    memcpy(geometry.rail_first, nodes->rail_first, sizeof geometry.rail_first);
    for (const mscc_level *level = nodes->level; level < nodes->level + nodes->levels; level++) {
        for (int distance = 1; level->own >= 0 && distance < level->count; distance++) {
            const int peer = level->first_peer + distance - 1;
            geometry.peer_rank[peer] =
                (uint16_t)level->members[(level->own + distance) % level->count];
            geometry.their_index[peer] = (uint8_t)(level->first_peer + level->count - distance - 1);
        }
    }
    return geometry;
}

/* Sets `*has_list` if it has filled the cache's first list. */
static kept_schedule *schedule_for(const mscc_net_runner *runner, const mscc_request *request,
                                   bool *has_list) {
    mscc_schedule_cache *cache = runner->cache;
    const schedule_key key = {
        request->count,
        mscc_pack_kind(request->operation, request->dtype, request->reduction, 0, false),
        (uint32_t)request->root};
    const uint32_t count = request->all_ranges ? 0 : MSCC_MIN_OF(cache->made, KEPT_SCHEDULES);
    *has_list = false;
    for (kept_schedule *kept = cache->kept; kept < cache->kept + count; kept++) {
        if (memcmp(&kept->key, &key, sizeof key) == 0) return kept;
    }
    kept_schedule *kept =
        request->all_ranges ? &cache->listed : &cache->kept[cache->made++ % KEPT_SCHEDULES];
    const mscc_chunking chunking =
        mscc_cut_into_chunks(runner->nodes, &runner->layout, request, cache->lists);
    kept->key = key;
    kept->dtype = chunking.dtype;
    kept->pipeline.geometry = geometry_of(runner);
    mscc_make_schedule(&chunking, request, runner->traits, &kept->pipeline.schedule);
    *has_list = chunking.list != NULL;
    return kept;
}

/* To a rank's local peers it is a staged call that has no routes. */
static void describe_call(const mscc_net_runner *runner, const mscc_request *request,
                          mscc_signature signature, mscc_call *call) {
    mscc_describe_call(runner->context, request, (mscc_algo_choice){MSCC_ALGO_STAGED, MSCC_MOVE},
                       call);
    call->signature = signature;
    call->per_pair = false;
    for (int peer = 0; peer < call->world; peer++)
        call->route[peer] = (mscc_route){.scratch = runner->context->scratch[peer]};
    call->own = call->route[call->rank];
}

static mscc_pipeline *describe_pipeline(const mscc_net_runner *runner, const mscc_request *request,
                                        mscc_signature signature, bool *has_list) {
    kept_schedule *kept = schedule_for(runner, request, has_list);
    mscc_pipeline *pipeline = &kept->pipeline;
    describe_call(runner, request, signature, &pipeline->call);
    pipeline->call.teams = pipeline->schedule.teams;
    pipeline->call.longest = pipeline->schedule.longest_message;
    pipeline->call.dtype = (uint8_t)kept->dtype;
    if (mscc_is_mean(request->reduction)) pipeline->call.reduction = MSCC_SUM;
    pipeline->net = runner->access;
    return pipeline;
}

static mscc_status run_pipeline(const mscc_net_runner *runner, const mscc_request *request,
                                mscc_signature signature) {
    bool has_list = false;
    mscc_pipeline *pipeline = describe_pipeline(runner, request, signature, &has_list);
    if (has_list) MSCC_TRY(upload_lists(runner, signature, (uint32_t)runner->nodes->size));
    mscc_user_buffer *input = &pipeline->schedule.buffer[MSCC_INPUT_SIDE].user;
    mscc_user_buffer *output = &pipeline->schedule.buffer[MSCC_OUTPUT_SIDE].user;
    const mscc_listed_block *list = has_list ? runner->lists : NULL;
    *input = buffer_of(runner->nodes, request, MSCC_INPUT_SIDE, input->has_blocks, list);
    *output = buffer_of(runner->nodes, request, MSCC_OUTPUT_SIDE, output->has_blocks, list);
    /* A root's input is only read. */
    if (request->operation == MSCC_OP_BROADCAST && input->at == output->at) output->bytes = 0;
    return runner->launch(runner->engine, mscc_net_pipeline, &pipeline->call);
}

/* After a fault it fills `output` with the NaN of `call`, if those are set. */
static mscc_status run_barrier(const mscc_net_runner *runner, mscc_signature signature,
                               const mscc_call *call, mscc_user_buffer output) {
    static const mscc_request barrier = {.operation = MSCC_OP_BARRIER};
    mscc_pipeline *pipeline = describe_pipeline(runner, &barrier, signature, &(bool){false});
    pipeline->call.nan = call ? call->nan : 0;
    pipeline->schedule.buffer[MSCC_OUTPUT_SIDE].user = output;
    return runner->launch(runner->engine, mscc_net_pipeline, &pipeline->call);
}

mscc_status mscc_run_barrier(const mscc_net_runner *runner, mscc_signature signature) {
    return run_barrier(runner, signature, NULL, (mscc_user_buffer){0});
}

/* ---- All-to-all ------------------------------------------------------------------------------ */

static mscc_range block_of(const mscc_nodes *nodes, const mscc_request *request, mscc_side side,
                           int rank) {
    if (request->all_ranges) return request->all_ranges[side * nodes->size + rank];
    const mscc_user_buffer flat = buffer_of(nodes, request, side, true, NULL);
    return (mscc_range){(char *)((uintptr_t)flat.at + (uint64_t)rank * flat.bytes), flat.bytes};
}

static mscc_status run_within(const mscc_net_runner *runner, const mscc_request *request,
                              mscc_signature signature) {
    const mscc_nodes *nodes = runner->nodes;
    const int world = mscc_ranks_on(nodes, nodes->node);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL,
                         .dtype = request->dtype,
                         .uneven = true,
                         .part_of = &signature};
    for (int local_rank = 0; local_rank < world; local_rank++) {
        const int peer = mscc_rank_at(nodes, nodes->node, local_rank);
        step.send[local_rank] = block_of(nodes, request, MSCC_INPUT_SIDE, peer);
        step.recv[local_rank] = block_of(nodes, request, MSCC_OUTPUT_SIDE, peer);
    }
    return runner->within(runner->engine, &step);
}

/* A GPU has a team for each pair buffer. All ranks must cut the slots alike. */
static void describe_pairs(const mscc_net_runner *runner, mscc_pairs_call *pairs) {
    const mscc_nodes *nodes = runner->nodes;
    const mscc_net_layout *layout = &runner->layout;
    const bool on_host = runner->context->topology.fabric == MSCC_CPU_CACHES;
    const uint32_t size = (uint32_t)nodes->size;
    const uint32_t most = on_host ? HOST_PAIR_BUFFERS : MSCC_MOST_PAIR_BUFFERS;
    pairs->net = runner->access;
    pairs->rank = (uint32_t)nodes->rank;
    pairs->size = size;
    pairs->stripes = on_host ? 1 : MSCC_MAX_OF(most / size, 1u);
    pairs->buffers = MSCC_MIN_OF(size * pairs->stripes, most);
    pairs->at = layout->slots_at;
    const uint32_t room = (layout->plans_at - layout->slots_at) / pairs->buffers / MSCC_PAIR_SLOTS;
    pairs->slot_bytes =
        MSCC_MIN_OF(room / MSCC_GRAIN * MSCC_GRAIN, (uint32_t)MSCC_PAIR_HEADER + PAIR_PAYLOAD);
    pairs->call.teams = (uint8_t)MSCC_MIN_OF(pairs->buffers, runner->traits.most_teams);
    for (int local_rank = 0; local_rank < pairs->call.world; local_rank++)
        pairs->local_ranks[local_rank] = (uint16_t)mscc_rank_at(nodes, nodes->node, local_rank);
}

static mscc_status run_all_to_all(const mscc_net_runner *runner, const mscc_request *request,
                                  mscc_signature signature) {
    const mscc_nodes *nodes = runner->nodes;
    const mscc_range *listed = request->all_ranges;
    mscc_pairs_call pairs;
    describe_call(runner, request, signature, &pairs.call);
    describe_pairs(runner, &pairs);
    pairs.input = buffer_of(nodes, request, MSCC_INPUT_SIDE, true, listed ? runner->lists : NULL);
    pairs.output = buffer_of(nodes, request, MSCC_OUTPUT_SIDE, true,
                             listed ? runner->lists + nodes->size : NULL);
    pairs.call.longest = mscc_request_bytes(request, nodes->size) / (uint64_t)nodes->size;
    const mscc_row_counts *rows = request->row_counts;
    pairs.input_rows = rows ? rows[MSCC_INPUT_SIDE] : (mscc_row_counts){0};
    pairs.output_rows = rows ? rows[MSCC_OUTPUT_SIDE] : (mscc_row_counts){0};
    /* With counts, the all-to-all before this one has just ended in such a barrier. */
    if (!rows) MSCC_TRY(mscc_run_barrier(runner, signature));
    for (int i = 0; listed && i < 2 * nodes->size; i++)
        runner->cache->lists[i] = (mscc_listed_block){.at = listed[i].at, .bytes = listed[i].bytes};
    if (listed) MSCC_TRY(upload_lists(runner, signature, 2 * (uint32_t)nodes->size));
    MSCC_TRY(run_within(runner, request, signature));
    MSCC_TRY(runner->launch(runner->engine, mscc_net_pairs, &pairs.call));
    return run_barrier(runner, signature, &pairs.call, pairs.output);
}

mscc_status mscc_run_over_nodes(const mscc_net_runner *runner, const mscc_request *request) {
    const mscc_operation operation = request->operation;
    const uint64_t count = request->uneven && operation != MSCC_OP_ALL_TO_ALL
                               ? checksum_of(request, runner->nodes->size)
                               : request->count;
    mscc_signature signature = {
        count | (uint64_t)request->root << MSCC_NET_ROOT_AT,
        mscc_pack_kind(operation, request->dtype, request->reduction, 0, request->uneven)};
    if (request->fused.kind != 0) signature = request->fused;
    return (operation == MSCC_OP_ALL_TO_ALL ? run_all_to_all : run_pipeline)(runner, request,
                                                                             signature);
}
