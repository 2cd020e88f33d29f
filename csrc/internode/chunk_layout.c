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

static bool is_rooted(const mscc_journey *journey) {
    return mscc_operation_of(journey->request->operation)->rooted;
}

/* The user's blocks, of which there is one for each rank. */
static const mscc_range *blocks_of(const mscc_journey *journey) {
    return journey->gathers ? journey->recv : journey->send;
}

static uint64_t count_of(const mscc_journey *journey, int rank) {
    if (!journey->request->uneven) return journey->request->count;
    return blocks_of(journey)[rank].bytes / journey->user_size;
}

/* ---- The cut --------------------------------------------------------------------------------- */

/* What a chunk has for each unit, if the call has `total` bytes for each. */
static uint64_t unit_bytes_for(const mscc_journey *journey, uint64_t total) {
    const mscc_dock_layout *layout = &journey->course->stepper->layout;
    const uint64_t units = (uint64_t)journey->nodes->units;
    uint64_t bytes = MSCC_MAX_OF(total / OVERLAPPING_CHUNKS, LEAST_SHARE_BYTES / units);
    bytes = MSCC_MIN_OF(mscc_round_up(bytes, MSCC_LEAST_UNIT),
                        layout->unit_bytes / (journey->swaps ? 2 : 1) / MSCC_GRAIN * MSCC_GRAIN);
    if (journey->in_output) return bytes;
    const uint64_t room =
        layout->work_bytes / (journey->shares + (uint64_t)journey->nodes->rails) / units;
    return MSCC_MIN_OF(bytes, room / MSCC_GRAIN * MSCC_GRAIN);
}

void mscc_journey_plan(mscc_journey *journey, mscc_course *course, const mscc_request *request) {
    const mscc_nodes *nodes = course->stepper->nodes;
    const mscc_operation operation = request->operation;
    const bool mean = mscc_is_mean(request->reduction);
    const bool widened = request->reduction == MSCC_AVG && mscc_is_widened(request->dtype);
    const bool for_all = operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_BROADCAST;
    const uint32_t user_size = mscc_dtype_of(request->dtype)->size;
    *journey =
        (mscc_journey){.course = course,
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
    journey->swaps = !journey->in_blocks && nodes->level[nodes->levels - 1].count == 2;
    uint64_t longest = request->count;
    for (int rank = 0; request->uneven && rank < nodes->size; rank++) {
        longest = MSCC_MAX_OF(longest, count_of(journey, rank));
    }
    const uint64_t bytes = longest * journey->size;
    const uint64_t parts = (uint64_t)nodes->rails * (uint64_t)nodes->units;
    const uint64_t unit = unit_bytes_for(
        journey, journey->in_blocks ? bytes * (uint64_t)nodes->fullest : bytes / parts);
    journey->small = !journey->in_blocks && bytes <= MSCC_SMALL_BYTES;
    journey->piece = journey->small       ? MSCC_SMALL_BYTES
                     : journey->in_blocks ? unit / (uint64_t)nodes->fullest / 16 * 16
                                          : unit * parts;
    journey->piece /= journey->size;
    journey->chunks = MSCC_MAX_OF(mscc_divide_up(longest, journey->piece), 1u);
    journey->share_bytes = journey->small ? MSCC_SMALL_BYTES : unit * (uint64_t)nodes->units;
    journey->whole =
        course->stepper->work + (journey->in_output ? 0 : journey->shares * journey->share_bytes);
}

/* What a chunk takes of a rank's block, or of the vector. */
static uint64_t piece_of(const mscc_journey *journey, uint64_t chunk, int rank) {
    return clip(count_of(journey, rank), chunk * journey->piece, journey->piece);
}

/* One of `parts` equal parts of `length`, in whole cache lines. */
static uint64_t part_of(const mscc_journey *journey, uint64_t length, int parts) {
    return mscc_round_up(mscc_divide_up(length, (uint64_t)parts), MSCC_GRAIN / journey->size);
}

uint64_t mscc_offset_of(const mscc_journey *journey, uint64_t chunk, int rail, int node) {
    const mscc_nodes *nodes = journey->nodes;
    if (!journey->in_blocks) {
        const uint64_t length = piece_of(journey, chunk, 0);
        const uint64_t each = part_of(journey, length, nodes->rails);
        const uint64_t before = (uint64_t)mscc_unit_of_node(nodes, node);
        return clip(length, (uint64_t)rail * each,
                    MSCC_MIN_OF(each, before * part_of(journey, each, nodes->units)));
    }
    uint64_t offset = 0;
    for (int earlier = 0; earlier < node; earlier++) {
        for (int place = rail; place < mscc_ranks_on(nodes, earlier); place += nodes->rails) {
            offset += piece_of(journey, chunk, mscc_rank_at(nodes, earlier, place));
        }
    }
    return offset;
}

/* `count` elements of `size` bytes from `offset` on. An empty range has no address. */
static mscc_range range_of(char *base, uint64_t offset, uint64_t count, uint32_t size) {
    if (count == 0) return (mscc_range){0};
    return (mscc_range){base + offset * size, count * size};
}

static char *chunk_of(const mscc_journey *journey, uint64_t chunk, mscc_range user) {
    const uint64_t at = chunk * journey->piece * journey->user_size;
    return at < user.bytes ? user.at + at : NULL;
}

/* Cuts a chunk that lies whole at `base` into the rails' shares. */
static void cut_for_rails(const mscc_journey *journey, uint64_t chunk, char *base,
                          mscc_range shares[]) {
    uint64_t offset = 0;
    for (int rail = 0; rail < journey->nodes->rails; rail++) {
        const uint64_t length = mscc_offset_of(journey, chunk, rail, journey->nodes->count);
        shares[rail] = range_of(base, offset, length, journey->size);
        offset += length;
    }
}

static mscc_range share_of(const mscc_journey *journey, uint64_t chunk) {
    const mscc_nodes *nodes = journey->nodes;
    const mscc_range *user = journey->is_source ? journey->send : journey->recv;
    char *base = journey->in_output ? chunk_of(journey, chunk, user[journey->request->root])
                                    : journey->course->stepper->work +
                                          chunk % journey->shares * journey->share_bytes;
    if (journey->small) return range_of(base, 0, journey->request->count, journey->size);
    if (nodes->place >= nodes->rails) return (mscc_range){0};
    const uint64_t each = part_of(journey, piece_of(journey, chunk, 0), nodes->rails);
    return range_of(base, journey->in_output ? (uint64_t)nodes->place * each : 0,
                    mscc_offset_of(journey, chunk, nodes->place, nodes->count), journey->size);
}

mscc_range mscc_parts_of(const mscc_journey *journey, uint64_t chunk, int first, int end) {
    const mscc_range share = share_of(journey, chunk);
    if (journey->small) return share;
    const uint64_t offset = mscc_offset_of(journey, chunk, journey->nodes->place, first);
    return range_of(share.at, offset,
                    mscc_offset_of(journey, chunk, journey->nodes->place, end) - offset,
                    journey->size);
}

/* ---- Steps in the node ----------------------------------------------------------------------- */

static void set_all(mscc_range ranges[], mscc_range range) {
    for (int place = 0; place < MSCC_MAX_RANKS; place++) ranges[place] = range;
}

static mscc_status meet(const mscc_journey *journey) {
    return mscc_step_within(journey->course, &(mscc_request){.operation = MSCC_OP_BARRIER});
}

/* The root's place in this node, or -1. */
static int place_of_root(const mscc_journey *journey) {
    const mscc_nodes *nodes = journey->nodes;
    const int root = journey->request->root;
    return nodes->node_of[root] == nodes->node ? mscc_place_of(nodes, root) : -1;
}

static bool has_further_ranks(const mscc_nodes *nodes) {
    return mscc_ranks_on(nodes, nodes->node) > nodes->rails;
}

static mscc_status convert(const mscc_journey *journey, mscc_conversion conversion, char *to,
                           const char *from, uint64_t count) {
    mscc_repacking step;
    if (conversion == MSCC_KEEP && to == from) return MSCC_OK;
    mscc_repacking_begin(journey->course, journey->request->dtype, conversion, &step);
    MSCC_TRY(mscc_repacking_add(journey->course, &step, to, from, count));
    return mscc_step_repack(journey->course, &step);
}

/* Copies a chunk from the user's blocks to where it lies whole, or back. */
static mscc_status sort_blocks(const mscc_journey *journey, uint64_t chunk) {
    const mscc_nodes *nodes = journey->nodes;
    const bool back = journey->gathers;
    mscc_repacking step;
    mscc_repacking_begin(journey->course, journey->request->dtype, journey->first, &step);
    char *at = journey->whole;
    for (int rail = 0; rail < nodes->rails; rail++) {
        for (int node = 0; node < nodes->count; node++) {
            for (int place = rail; place < mscc_ranks_on(nodes, node); place += nodes->rails) {
                const int rank = mscc_rank_at(nodes, node, place);
                const uint64_t count = piece_of(journey, chunk, rank);
                char *user = chunk_of(journey, chunk, blocks_of(journey)[rank]);
                MSCC_TRY(mscc_repacking_add(journey->course, &step, back ? user : at,
                                            back ? at : user, count));
                at += count * journey->size;
            }
        }
    }
    return mscc_step_repack(journey->course, &step);
}

/* Moves each rank's own piece, which for this rank lies at `own`, to or from its rail rank. */
static mscc_status move_own_pieces(const mscc_journey *journey, uint64_t chunk, char *own) {
    const mscc_nodes *nodes = journey->nodes;
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    mscc_range *of_ranks = journey->gathers ? step.send : step.recv;
    mscc_range *of_rails = journey->gathers ? step.recv : step.send;
    of_ranks[nodes->place % nodes->rails] =
        range_of(own, 0, piece_of(journey, chunk, nodes->rank), journey->size);
    if (nodes->place < nodes->rails) {
        char *parts = mscc_parts_of(journey, chunk, nodes->node, nodes->node + 1).at;
        uint64_t offset = 0;
        for (int place = nodes->place; place < mscc_ranks_on(nodes, nodes->node);
             place += nodes->rails) {
            const uint64_t count =
                piece_of(journey, chunk, mscc_rank_at(nodes, nodes->node, place));
            of_rails[place] = range_of(parts, offset, count, journey->size);
            offset += count;
        }
    }
    return mscc_step_within(journey->course, &step);
}

static mscc_status broadcast_in_node(const mscc_journey *journey, int root, char *from) {
    const mscc_range share = share_of(journey, 0);
    mscc_request step = {.operation = MSCC_OP_BROADCAST, .root = root};
    if (journey->nodes->place == root)
        set_all(step.send, range_of(from, 0, journey->request->count, journey->size));
    step.recv[root] = share;
    return mscc_step_within(journey->course, &step);
}

static mscc_status reduce_in_node(const mscc_journey *journey, uint64_t chunk, char *source) {
    const mscc_request *request = journey->request;
    mscc_request step = {
        .operation = journey->small ? MSCC_OP_ALL_REDUCE : MSCC_OP_REDUCE_SCATTER,
        .reduction = mscc_is_mean(request->reduction) ? MSCC_SUM : request->reduction,
        .factor = request->factor,
        .factor_at = request->factor_at};
    if (journey->small) {
        set_all(step.send, range_of(source, 0, request->count, journey->size));
    } else {
        cut_for_rails(journey, chunk, source, step.send);
    }
    set_all(step.recv, share_of(journey, chunk));
    return mscc_step_within(journey->course, &step);
}

mscc_status mscc_journey_enter(const mscc_journey *journey, uint64_t chunk) {
    const mscc_nodes *nodes = journey->nodes;
    const mscc_request *request = journey->request;
    const bool has_input = journey->reduces || nodes->rank == request->root;
    char *source = chunk_of(journey, chunk, journey->send[request->root]);
    if (journey->gathers) return move_own_pieces(journey, chunk, source);
    if (journey->in_blocks || journey->first != MSCC_KEEP) {
        if (!journey->in_blocks) {
            MSCC_TRY(convert(journey, journey->first, journey->whole, source,
                             piece_of(journey, chunk, 0)));
        } else if (has_input) {
            MSCC_TRY(sort_blocks(journey, chunk));
        }
        source = journey->whole;
    }
    if (journey->reduces) return reduce_in_node(journey, chunk, source);

    const int root = place_of_root(journey);
    if (root < 0) return chunk == 0 ? meet(journey) : MSCC_OK;
    if (journey->small) return broadcast_in_node(journey, root, source);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (has_input) cut_for_rails(journey, chunk, source, step.send);
    step.recv[root] = share_of(journey, chunk);
    return mscc_step_within(journey->course, &step);
}

/* Brings the rails' shares together at `target`, on all of the node's ranks or on the root. */
static mscc_status join_shares(const mscc_journey *journey, uint64_t chunk, char *target,
                               bool for_root) {
    const mscc_range share = share_of(journey, chunk);
    mscc_request step = {.operation = for_root ? MSCC_OP_ALL_TO_ALL : MSCC_OP_ALL_GATHER};
    const int root = for_root ? place_of_root(journey) : journey->nodes->place;
    /* Ranks off the rails learn only here that all nodes have agreed. */
    if (root < 0) return chunk == 0 && has_further_ranks(journey->nodes) ? meet(journey) : MSCC_OK;
    if (for_root) {
        step.send[root] = share;
    } else {
        set_all(step.send, share);
    }
    if (root == journey->nodes->place) cut_for_rails(journey, chunk, target, step.recv);
    return mscc_step_within(journey->course, &step);
}

/* The end of a broadcast in its root's node, where a small one has reached all ranks already. */
static mscc_status leave_beside_root(const mscc_journey *journey, uint64_t chunk, char *output) {
    const char *input = chunk_of(journey, chunk, journey->send[journey->request->root]);
    mscc_request step = {.operation = MSCC_OP_ALL_TO_ALL};
    if (!journey->small) {
        const mscc_nodes *nodes = journey->nodes;
        for (int place = 0; place < mscc_ranks_on(nodes, nodes->node); place++) {
            if (place != place_of_root(journey)) step.send[place] = share_of(journey, chunk);
        }
        if (!journey->is_source) cut_for_rails(journey, chunk, output, step.recv);
    }
    if (!journey->small || has_further_ranks(journey->nodes))
        MSCC_TRY(mscc_step_within(journey->course, &step));
    if (!journey->is_source) return MSCC_OK;
    return convert(journey, MSCC_KEEP, output, input, piece_of(journey, chunk, 0));
}

mscc_status mscc_journey_leave(const mscc_journey *journey, uint64_t chunk) {
    const mscc_nodes *nodes = journey->nodes;
    const mscc_request *request = journey->request;
    const bool for_root = is_rooted(journey) && (journey->reduces || journey->gathers);
    char *output = chunk_of(journey, chunk, journey->recv[request->root]);
    if (request->operation == MSCC_OP_BROADCAST && place_of_root(journey) >= 0)
        return leave_beside_root(journey, chunk, output);
    char *result = journey->gathers || journey->last == MSCC_DIVIDE_WIDE ? journey->whole : output;
    if (journey->small) {
        result = share_of(journey, 0).at;
        if (has_further_ranks(nodes)) MSCC_TRY(broadcast_in_node(journey, 0, result));
    } else if (journey->in_blocks && !journey->gathers) {
        MSCC_TRY(move_own_pieces(journey, chunk, result));
    } else {
        MSCC_TRY(join_shares(journey, chunk, result, for_root));
    }
    if (for_root && nodes->rank != request->root) return MSCC_OK;
    if (journey->gathers) return sort_blocks(journey, chunk);
    return convert(journey, journey->last, output, result, piece_of(journey, chunk, nodes->rank));
}
