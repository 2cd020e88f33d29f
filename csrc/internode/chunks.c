#include "internode/chunks.h"

#include "base/dtypes.h"
#include "base/system.h"

enum {
    OVERLAPPING_CHUNKS = 4,
    LEAST_SHARE_BYTES = 128 << 10, /* less is not worth its messages */
    LONG_PIECE = 2 << 10,          /* from here on, pieces are whole cache lines */
};

/* ---- What travels ---------------------------------------------------------------------------- */

static bool is_integer(mscc_dtype dtype) {
    return mscc_dtype_of(dtype)->reductions == MSCC_MEANS_INTEGER;
}

/* bfloat16 has the range of float32, and is what training sends most of. */
static mscc_dtype wide_dtype(mscc_dtype dtype) {
    if (is_integer(dtype)) return MSCC_INT64;
    if (dtype == MSCC_COMPLEX32) return MSCC_COMPLEX64;
    return mscc_dtype_of(dtype)->size < 4 && dtype != MSCC_BFLOAT16 ? MSCC_FLOAT32 : dtype;
}

static uint32_t widening_of(mscc_dtype dtype) {
    const uint32_t wide_size = mscc_dtype_of(wide_dtype(dtype))->size * (is_integer(dtype) ? 2 : 1);
    return (uint32_t)__builtin_ctz(wide_size / mscc_dtype_of(dtype)->size);
}

bool mscc_is_widened(mscc_dtype dtype) {
    return widening_of(dtype) != 0;
}

/* ---- Cutting --------------------------------------------------------------------------------- */

static uint64_t grain_of(uint64_t piece) {
    return piece >= LONG_PIECE ? MSCC_GRAIN : MSCC_LEAST_PIECE;
}

/* The piece that makes `chunks` chunks of `bytes`, or fewer. */
static uint32_t piece_for(uint64_t bytes, uint64_t chunks) {
    const uint64_t piece = mscc_divide_up(bytes, chunks);
    return (uint32_t)mscc_round_up(piece, grain_of(piece));
}

/* A share has room for `pieces` pieces, each cut from `bytes`. */
static void cut(mscc_chunking *self, const mscc_net_layout *layout, uint64_t pieces,
                uint64_t bytes) {
    const uint64_t room = layout->share_bytes / pieces;
    const uint64_t wanted = MSCC_MAX_OF(mscc_divide_up(bytes, OVERLAPPING_CHUNKS),
                                        mscc_divide_up(LEAST_SHARE_BYTES, pieces));
    const uint64_t most = MSCC_MIN_OF(wanted, room / grain_of(room) * grain_of(room));
    bytes = MSCC_MAX_OF(bytes, 1u);
    self->piece = piece_for(bytes, mscc_divide_up(bytes, most));
    self->chunks = (uint32_t)mscc_divide_up(bytes, self->piece);
}

/* Each block is spread over all chunks, so a short one takes little room in any. */
static void list_blocks(const mscc_chunking *self, const mscc_range blocks[], bool uneven,
                        mscc_listed_block list[]) {
    const mscc_nodes *nodes = self->nodes;
    for (int rail = 0; rail < nodes->rails; rail++) {
        uint32_t offset = 0;
        for (int place = nodes->rail_first[rail]; place < nodes->rail_first[rail + 1]; place++) {
            const mscc_range block = blocks[nodes->order[place]];
            const uint32_t piece =
                uneven ? piece_for(block.bytes << self->widening, self->chunks) : self->piece;
            list[place] = (mscc_listed_block){block.at, block.bytes, offset, piece};
            offset += piece;
        }
    }
}

mscc_chunking mscc_cut_into_chunks(const mscc_nodes *nodes, const mscc_net_layout *layout,
                                   const mscc_request *request, mscc_listed_block list[]) {
    const mscc_operation operation = request->operation;
    const bool widens = request->reduction == MSCC_AVG && mscc_is_widened(request->dtype);
    mscc_chunking self = {
        .nodes = nodes,
        .reduces = mscc_operation_of(operation)->reduces,
        .gathers = operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_GATHER,
        .scatters = operation == MSCC_OP_REDUCE_SCATTER || operation == MSCC_OP_SCATTER,
        .dtype = widens ? wide_dtype(request->dtype) : request->dtype,
        .widening = widens ? widening_of(request->dtype) : 0};
    const uint64_t units = (uint64_t)nodes->units;
    uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size;
    if (!self.gathers && !self.scatters) {
        bytes <<= self.widening;
        self.small = bytes <= MSCC_SMALL_BYTES;
        if (self.small) {
            self.chunks = 1;
            self.piece = (uint32_t)mscc_round_up(bytes, MSCC_LEAST_PIECE);
        } else {
            cut(&self, layout, units, mscc_divide_up(bytes, units * (uint64_t)nodes->rails));
        }
        self.unit = self.piece;
        return self;
    }
    const bool needs_blocks = !mscc_operation_of(operation)->rooted || request->root == nodes->rank;
    const mscc_range *blocks = request->all_ranges && needs_blocks
                                   ? request->all_ranges + (self.gathers ? nodes->size : 0)
                                   : NULL;
    for (int rank = 0; blocks && rank < nodes->size; rank++)
        bytes = MSCC_MAX_OF(bytes, blocks[rank].bytes);
    cut(&self, layout, units * (uint64_t)nodes->fullest, bytes << self.widening);
    self.unit = self.piece * (uint32_t)nodes->fullest;
    if (blocks) list_blocks(&self, blocks, request->uneven, list);
    self.list = blocks ? list : NULL;
    return self;
}

/* ---- Shares ---------------------------------------------------------------------------------- */

/* Where a share's piece number `index` starts. One past the last gives the share's length. */
static uint32_t offset_of(const mscc_chunking *self, int rail, int index) {
    if (!self->list || index == 0) return (uint32_t)index * self->piece;
    const mscc_listed_block *before = &self->list[self->nodes->rail_first[rail] + index - 1];
    return before->offset + before->piece;
}

static mscc_extent pieces_from(const mscc_chunking *self, int first, int end) {
    const int rail = self->nodes->local_rank % self->nodes->rails;
    const uint32_t at = offset_of(self, rail, first);
    return (mscc_extent){at, offset_of(self, rail, end) - at};
}

uint32_t mscc_share_bytes(const mscc_chunking *self, int rail) {
    const mscc_nodes *nodes = self->nodes;
    if (self->small) return self->piece;
    if (!self->gathers && !self->scatters) return (uint32_t)nodes->units * self->piece;
    return offset_of(self, rail, nodes->rail_first[rail + 1] - nodes->rail_first[rail]);
}

mscc_extent mscc_part_for_nodes(const mscc_chunking *self, int first, int end) {
    const mscc_nodes *nodes = self->nodes;
    if (self->small) return (mscc_extent){0, self->piece};
    if (self->gathers || self->scatters)
        return pieces_from(self, nodes->on_rail_before[first], nodes->on_rail_before[end]);
    return pieces_from(self, mscc_unit_of_node(nodes, first), mscc_unit_of_node(nodes, end));
}

mscc_extent mscc_piece_of_rank(const mscc_chunking *self, int local_rank) {
    const mscc_nodes *nodes = self->nodes;
    const int index = nodes->on_rail_before[nodes->node] + local_rank / nodes->rails;
    return pieces_from(self, index, index + 1);
}
