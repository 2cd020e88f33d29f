#include "internode/chunk_layout.h"

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"

enum {
    OVERLAPPING_CHUNKS = 4,
    LEAST_SHARE_BYTES = 128 << 10, /* less is not worth its steps */
};

static uint64_t clip(uint64_t total, uint64_t at, uint64_t most) {
    return at >= total ? 0 : MSCC_MIN_OF(total - at, most);
}

static bool is_rooted(const mscc_chunk_layout *chunk_layout) {
    return mscc_operation_of(chunk_layout->request->operation)->rooted;
}

/* The user's blocks, of which there is one for each rank. */
static const mscc_range *blocks_of(const mscc_chunk_layout *chunk_layout) {
    return chunk_layout->gathers ? chunk_layout->recv : chunk_layout->send;
}

static uint64_t count_of(const mscc_chunk_layout *chunk_layout, int rank) {
    if (!chunk_layout->request->uneven) return chunk_layout->request->count;
    return blocks_of(chunk_layout)[rank].bytes / chunk_layout->user_size;
}

/* ---- The cut --------------------------------------------------------------------------------- */

/* What a chunk has for each unit, if the call has `total` bytes for each. */
static uint64_t unit_bytes_for(const mscc_chunk_layout *chunk_layout, uint64_t total) {
    const mscc_net_staging_layout *layout = &chunk_layout->net_op->step_ops->layout;
    const uint64_t units = (uint64_t)chunk_layout->nodes->units;
    uint64_t bytes = MSCC_MAX_OF(total / OVERLAPPING_CHUNKS, LEAST_SHARE_BYTES / units);
    bytes =
        MSCC_MIN_OF(mscc_round_up(bytes, MSCC_LEAST_UNIT),
                    layout->unit_bytes / (chunk_layout->swaps ? 2 : 1) / MSCC_GRAIN * MSCC_GRAIN);
    if (chunk_layout->in_output) return bytes;
    const uint64_t room =
        layout->work_bytes / (chunk_layout->shares + (uint64_t)chunk_layout->nodes->rails) / units;
    return MSCC_MIN_OF(bytes, room / MSCC_GRAIN * MSCC_GRAIN);
}

void mscc_chunk_layout_init(mscc_chunk_layout *chunk_layout, mscc_internode_op *net_op,
                            const mscc_request *request) {
    const mscc_nodes *nodes = net_op->step_ops->nodes;
    const mscc_operation operation = request->operation;
    const bool mean = mscc_is_mean(request->reduction);
    const bool widened = request->reduction == MSCC_AVG && mscc_is_widened(request->dtype);
    const bool for_all = operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_BROADCAST;
    const uint32_t user_size = mscc_dtype_of(request->dtype)->size;
    *chunk_layout = (mscc_chunk_layout){
        .net_op = net_op,
        .nodes = nodes,
        .request = request,
        .send = request->all_ranges,
        .recv = request->all_ranges + nodes->size,
        .reduces = mscc_operation_of(operation)->reduces,
        .gathers = operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_GATHER,
        .is_source = operation == MSCC_OP_BROADCAST && request->root == nodes->rank,
        .in_blocks = !for_all && operation != MSCC_OP_REDUCE,
        .in_output = for_all && !widened,
        .first = widened ? MSCC_WIDEN : MSCC_KEEP,
        .last = widened ? MSCC_DIVIDE_WIDE
                : mean  ? MSCC_DIVIDE
                        : MSCC_KEEP,
        .size = widened ? mscc_wide_size(request->dtype) : user_size,
        .user_size = user_size,
        .shares = 2 * (uint64_t)nodes->levels + 1};
    chunk_layout->swaps = !chunk_layout->in_blocks && nodes->level[nodes->levels - 1].count == 2;
    uint64_t longest = request->count;
    for (int rank = 0; request->uneven && rank < nodes->size; rank++) {
        longest = MSCC_MAX_OF(longest, count_of(chunk_layout, rank));
    }
    const uint64_t bytes = longest * chunk_layout->size;
    const uint64_t parts = (uint64_t)nodes->rails * (uint64_t)nodes->units;
    const uint64_t unit = unit_bytes_for(
        chunk_layout, chunk_layout->in_blocks ? bytes * (uint64_t)nodes->fullest : bytes / parts);
    chunk_layout->small = !chunk_layout->in_blocks && bytes <= MSCC_SMALL_BYTES;
    chunk_layout->piece = chunk_layout->small       ? MSCC_SMALL_BYTES
                          : chunk_layout->in_blocks ? unit / (uint64_t)nodes->fullest / 16 * 16
                                                    : unit * parts;
    chunk_layout->piece /= chunk_layout->size;
    chunk_layout->chunks = MSCC_MAX_OF(mscc_divide_up(longest, chunk_layout->piece), 1u);
    chunk_layout->share_bytes =
        chunk_layout->small ? MSCC_SMALL_BYTES : unit * (uint64_t)nodes->units;
    chunk_layout->whole =
        net_op->step_ops->work +
        (chunk_layout->in_output ? 0 : chunk_layout->shares * chunk_layout->share_bytes);
}

/* What a chunk takes of a rank's block, or of the vector. */
static uint64_t piece_of(const mscc_chunk_layout *chunk_layout, uint64_t chunk, int rank) {
    return clip(count_of(chunk_layout, rank), chunk * chunk_layout->piece, chunk_layout->piece);
}

/* One of `parts` equal parts of `length`, in whole cache lines. */
static uint64_t part_of(const mscc_chunk_layout *chunk_layout, uint64_t length, int parts) {
    return mscc_round_up(mscc_divide_up(length, (uint64_t)parts), MSCC_GRAIN / chunk_layout->size);
}

uint64_t mscc_offset_of(const mscc_chunk_layout *chunk_layout, uint64_t chunk, int rail, int node) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    if (!chunk_layout->in_blocks) {
        const uint64_t length = piece_of(chunk_layout, chunk, 0);
        const uint64_t each = part_of(chunk_layout, length, nodes->rails);
        const uint64_t before = (uint64_t)mscc_unit_of_node(nodes, node);
        return clip(length, (uint64_t)rail * each,
                    MSCC_MIN_OF(each, before * part_of(chunk_layout, each, nodes->units)));
    }
    uint64_t offset = 0;
    for (int earlier = 0; earlier < node; earlier++) {
        for (int local_rank = rail; local_rank < mscc_ranks_on(nodes, earlier);
             local_rank += nodes->rails) {
            offset += piece_of(chunk_layout, chunk, mscc_rank_at(nodes, earlier, local_rank));
        }
    }
    return offset;
}

/* `count` elements of `size` bytes from `offset` on. An empty range has no address. */
static mscc_range range_of(char *base, uint64_t offset, uint64_t count, uint32_t size) {
    if (count == 0) return (mscc_range){0};
    return (mscc_range){base + offset * size, count * size};
}

static char *chunk_of(const mscc_chunk_layout *chunk_layout, uint64_t chunk, mscc_range user) {
    const uint64_t at = chunk * chunk_layout->piece * chunk_layout->user_size;
    return at < user.bytes ? user.at + at : NULL;
}

/* Cuts a chunk that lies whole at `base` into the rails' shares. */
static void cut_for_rails(const mscc_chunk_layout *chunk_layout, uint64_t chunk, char *base,
                          mscc_range shares[]) {
    uint64_t offset = 0;
    for (int rail = 0; rail < chunk_layout->nodes->rails; rail++) {
        const uint64_t length =
            mscc_offset_of(chunk_layout, chunk, rail, chunk_layout->nodes->count);
        shares[rail] = range_of(base, offset, length, chunk_layout->size);
        offset += length;
    }
}

static mscc_range share_of(const mscc_chunk_layout *chunk_layout, uint64_t chunk) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    const mscc_range *user = chunk_layout->is_source ? chunk_layout->send : chunk_layout->recv;
    char *base = chunk_layout->in_output
                     ? chunk_of(chunk_layout, chunk, user[chunk_layout->request->root])
                     : chunk_layout->net_op->step_ops->work +
                           chunk % chunk_layout->shares * chunk_layout->share_bytes;
    if (chunk_layout->small)
        return range_of(base, 0, chunk_layout->request->count, chunk_layout->size);
    if (nodes->local_rank >= nodes->rails) return (mscc_range){0};
    const uint64_t each = part_of(chunk_layout, piece_of(chunk_layout, chunk, 0), nodes->rails);
    return range_of(base, chunk_layout->in_output ? (uint64_t)nodes->local_rank * each : 0,
                    mscc_offset_of(chunk_layout, chunk, nodes->local_rank, nodes->count),
                    chunk_layout->size);
}

mscc_range mscc_parts_of(const mscc_chunk_layout *chunk_layout, uint64_t chunk, int first,
                         int end) {
    const mscc_range share = share_of(chunk_layout, chunk);
    if (chunk_layout->small) return share;
    const uint64_t offset =
        mscc_offset_of(chunk_layout, chunk, chunk_layout->nodes->local_rank, first);
    return range_of(
        share.at, offset,
        mscc_offset_of(chunk_layout, chunk, chunk_layout->nodes->local_rank, end) - offset,
        chunk_layout->size);
}

/* ---- Steps in the node ----------------------------------------------------------------------- */

static void set_all(mscc_range ranges[], mscc_range range) {
    for (int local_rank = 0; local_rank < MSCC_MAX_RANKS; local_rank++) ranges[local_rank] = range;
}

static mscc_status meet(const mscc_chunk_layout *chunk_layout) {
    return mscc_step_within(chunk_layout->net_op, &(mscc_request){.operation = MSCC_OP_BARRIER});
}

/* The root's place in this node, or -1. */
static int place_of_root(const mscc_chunk_layout *chunk_layout) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    const int root = chunk_layout->request->root;
    return nodes->node_of[root] == nodes->node ? mscc_place_of(nodes, root) : -1;
}

static bool has_further_ranks(const mscc_nodes *nodes) {
    return mscc_ranks_on(nodes, nodes->node) > nodes->rails;
}

static mscc_status convert(const mscc_chunk_layout *chunk_layout, mscc_conversion conversion,
                           char *to, const char *from, uint64_t count) {
    mscc_repacking step;
    if (conversion == MSCC_KEEP && to == from) return MSCC_OK;
    mscc_repacking_begin(chunk_layout->net_op, chunk_layout->request->dtype, conversion, &step);
    MSCC_TRY(mscc_repacking_add(chunk_layout->net_op, &step, to, from, count));
    return mscc_step_repack(chunk_layout->net_op, &step);
}

/* Copies a chunk from the user's blocks to where it lies whole, or back. */
static mscc_status sort_blocks(const mscc_chunk_layout *chunk_layout, uint64_t chunk) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    const bool back = chunk_layout->gathers;
    mscc_repacking step;
    mscc_repacking_begin(chunk_layout->net_op, chunk_layout->request->dtype, chunk_layout->first,
                         &step);
    char *at = chunk_layout->whole;
    for (int rail = 0; rail < nodes->rails; rail++) {
        for (int node = 0; node < nodes->count; node++) {
            for (int local_rank = rail; local_rank < mscc_ranks_on(nodes, node);
                 local_rank += nodes->rails) {
                const int rank = mscc_rank_at(nodes, node, local_rank);
                const uint64_t count = piece_of(chunk_layout, chunk, rank);
                char *user = chunk_of(chunk_layout, chunk, blocks_of(chunk_layout)[rank]);
                MSCC_TRY(mscc_repacking_add(chunk_layout->net_op, &step, back ? user : at,
                                            back ? at : user, count));
                at += count * chunk_layout->size;
            }
        }
    }
    return mscc_step_repack(chunk_layout->net_op, &step);
}

/* Moves each rank's own piece, which for this rank lies at `own`, to or from its rail rank. */
static mscc_status move_own_pieces(const mscc_chunk_layout *chunk_layout, uint64_t chunk,
                                   char *own) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    mscc_range *of_ranks = chunk_layout->gathers ? step.send : step.recv;
    mscc_range *of_rails = chunk_layout->gathers ? step.recv : step.send;
    of_ranks[nodes->local_rank % nodes->rails] =
        range_of(own, 0, piece_of(chunk_layout, chunk, nodes->rank), chunk_layout->size);
    if (nodes->local_rank < nodes->rails) {
        char *parts = mscc_parts_of(chunk_layout, chunk, nodes->node, nodes->node + 1).at;
        uint64_t offset = 0;
        for (int local_rank = nodes->local_rank; local_rank < mscc_ranks_on(nodes, nodes->node);
             local_rank += nodes->rails) {
            const uint64_t count =
                piece_of(chunk_layout, chunk, mscc_rank_at(nodes, nodes->node, local_rank));
            of_rails[local_rank] = range_of(parts, offset, count, chunk_layout->size);
            offset += count;
        }
    }
    return mscc_step_within(chunk_layout->net_op, &step);
}

static mscc_status broadcast_in_node(const mscc_chunk_layout *chunk_layout, int root, char *from) {
    const mscc_range share = share_of(chunk_layout, 0);
    mscc_request step = {.operation = MSCC_OP_BROADCAST, .root = root};
    if (chunk_layout->nodes->local_rank == root)
        set_all(step.send, range_of(from, 0, chunk_layout->request->count, chunk_layout->size));
    step.recv[root] = share;
    return mscc_step_within(chunk_layout->net_op, &step);
}

static mscc_status reduce_in_node(const mscc_chunk_layout *chunk_layout, uint64_t chunk,
                                  char *source) {
    const mscc_request *request = chunk_layout->request;
    mscc_request step = {
        .operation = chunk_layout->small ? MSCC_OP_ALL_REDUCE : MSCC_OP_REDUCE_SCATTER,
        .reduction = mscc_is_mean(request->reduction) ? MSCC_SUM : request->reduction,
        .factor = request->factor,
        .factor_at = request->factor_at};
    if (chunk_layout->small) {
        set_all(step.send, range_of(source, 0, request->count, chunk_layout->size));
    } else {
        cut_for_rails(chunk_layout, chunk, source, step.send);
    }
    set_all(step.recv, share_of(chunk_layout, chunk));
    return mscc_step_within(chunk_layout->net_op, &step);
}

mscc_status mscc_chunk_layout_pack(const mscc_chunk_layout *chunk_layout, uint64_t chunk) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    const mscc_request *request = chunk_layout->request;
    const bool has_input = chunk_layout->reduces || nodes->rank == request->root;
    char *source = chunk_of(chunk_layout, chunk, chunk_layout->send[request->root]);
    if (chunk_layout->gathers) return move_own_pieces(chunk_layout, chunk, source);
    if (chunk_layout->in_blocks || chunk_layout->first != MSCC_KEEP) {
        if (!chunk_layout->in_blocks) {
            MSCC_TRY(convert(chunk_layout, chunk_layout->first, chunk_layout->whole, source,
                             piece_of(chunk_layout, chunk, 0)));
        } else if (has_input) {
            MSCC_TRY(sort_blocks(chunk_layout, chunk));
        }
        source = chunk_layout->whole;
    }
    if (chunk_layout->reduces) return reduce_in_node(chunk_layout, chunk, source);

    const int root = place_of_root(chunk_layout);
    if (root < 0) return chunk == 0 ? meet(chunk_layout) : MSCC_OK;
    if (chunk_layout->small) return broadcast_in_node(chunk_layout, root, source);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (has_input) cut_for_rails(chunk_layout, chunk, source, step.send);
    step.recv[root] = share_of(chunk_layout, chunk);
    return mscc_step_within(chunk_layout->net_op, &step);
}

/* Brings the rails' shares together at `target`, on all of the node's ranks or on the root. */
static mscc_status join_shares(const mscc_chunk_layout *chunk_layout, uint64_t chunk, char *target,
                               bool for_root) {
    const mscc_range share = share_of(chunk_layout, chunk);
    mscc_request step = {.operation = for_root ? MSCC_OP_ALL_TO_ALL : MSCC_OP_ALL_GATHER};
    const int root = for_root ? place_of_root(chunk_layout) : chunk_layout->nodes->local_rank;
    /* Ranks off the rails learn only here that all nodes have agreed. */
    if (root < 0)
        return chunk == 0 && has_further_ranks(chunk_layout->nodes) ? meet(chunk_layout) : MSCC_OK;
    if (for_root) {
        step.send[root] = share;
    } else {
        set_all(step.send, share);
    }
    if (root == chunk_layout->nodes->local_rank)
        cut_for_rails(chunk_layout, chunk, target, step.recv);
    return mscc_step_within(chunk_layout->net_op, &step);
}

/* The end of a broadcast in its root's node, where a small one has reached all ranks already. */
static mscc_status leave_beside_root(const mscc_chunk_layout *chunk_layout, uint64_t chunk,
                                     char *output) {
    const char *input =
        chunk_of(chunk_layout, chunk, chunk_layout->send[chunk_layout->request->root]);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (!chunk_layout->small) {
        const mscc_nodes *nodes = chunk_layout->nodes;
        for (int local_rank = 0; local_rank < mscc_ranks_on(nodes, nodes->node); local_rank++) {
            if (local_rank != place_of_root(chunk_layout))
                step.send[local_rank] = share_of(chunk_layout, chunk);
        }
        if (!chunk_layout->is_source) cut_for_rails(chunk_layout, chunk, output, step.recv);
    }
    if (!chunk_layout->small || has_further_ranks(chunk_layout->nodes))
        MSCC_TRY(mscc_step_within(chunk_layout->net_op, &step));
    if (!chunk_layout->is_source) return MSCC_OK;
    return convert(chunk_layout, MSCC_KEEP, output, input, piece_of(chunk_layout, chunk, 0));
}

mscc_status mscc_chunk_layout_unpack(const mscc_chunk_layout *chunk_layout, uint64_t chunk) {
    const mscc_nodes *nodes = chunk_layout->nodes;
    const mscc_request *request = chunk_layout->request;
    const bool for_root =
        is_rooted(chunk_layout) && (chunk_layout->reduces || chunk_layout->gathers);
    char *output = chunk_of(chunk_layout, chunk, chunk_layout->recv[request->root]);
    if (request->operation == MSCC_OP_BROADCAST && place_of_root(chunk_layout) >= 0)
        return leave_beside_root(chunk_layout, chunk, output);
    char *result = chunk_layout->gathers || chunk_layout->last == MSCC_DIVIDE_WIDE
                       ? chunk_layout->whole
                       : output;
    if (chunk_layout->small) {
        result = share_of(chunk_layout, 0).at;
        if (has_further_ranks(nodes)) MSCC_TRY(broadcast_in_node(chunk_layout, 0, result));
    } else if (chunk_layout->in_blocks && !chunk_layout->gathers) {
        MSCC_TRY(move_own_pieces(chunk_layout, chunk, result));
    } else {
        MSCC_TRY(join_shares(chunk_layout, chunk, result, for_root));
    }
    if (for_root && nodes->rank != request->root) return MSCC_OK;
    if (chunk_layout->gathers) return sort_blocks(chunk_layout, chunk);
    return convert(chunk_layout, chunk_layout->last, output, result,
                   piece_of(chunk_layout, chunk, nodes->rank));
}
