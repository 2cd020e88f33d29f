/* Copies between a user's buffer and a share, whose pieces lie apart there. */
#pragma once

#include "kernels/args/pipeline.h"
#include "kernels/internode/block_list.h"
#include "kernels/internode/widening.h"

/* One piece of one chunk. */
typedef struct mscc_piece {
    char *user;
    mscc_extent extent; /* in the share; only as long as the user's data lasts */
} mscc_piece;

/* What one rail's share has of one side of one chunk. */
typedef struct mscc_pieces {
    const mscc_pipeline *pipeline;
    mscc_side side;
    uint32_t rail, chunk;
} mscc_pieces;

MSCC_FN mscc_piece mscc_piece_at(mscc_pieces pieces, uint32_t index) {
    const mscc_pipeline_geometry *geometry = &pieces.pipeline->geometry;
    const mscc_cut_buffer *buffer = &pieces.pipeline->schedule.buffer[pieces.side];
    const uint32_t widening = pieces.pipeline->schedule.widening;
    const uint32_t place = geometry->rail_first[pieces.rail] + index;
    const bool is_listed = buffer->user.list != NULL;
    const mscc_listed_block block =
        mscc_block_at(&buffer->user, is_listed                 ? place
                                     : buffer->user.has_blocks ? geometry->order[place]
                                                               : 0);
    const uint32_t most = (is_listed ? block.piece : buffer->piece) >> widening;
    const uint64_t start = pieces.chunk * (is_listed ? most : buffer->step) +
                           (uint64_t)pieces.rail * buffer->rail_step;
    const mscc_piece piece = {(char *)((uint64_t)block.at + start),
                              {is_listed ? block.offset : index * buffer->piece,
                               mscc_clip(block.bytes, start, most) << widening}};
    return piece;
}

/* The last of `count` pieces that starts at or before `at`. */
MSCC_FN uint32_t mscc_piece_holding(mscc_pieces pieces, uint32_t count, uint32_t at) {
    const mscc_cut_buffer *buffer = &pieces.pipeline->schedule.buffer[pieces.side];
    if (!buffer->user.list) return at / buffer->piece;
    const mscc_listed_block *list =
        buffer->user.list + pieces.pipeline->geometry.rail_first[pieces.rail];
    uint32_t first = 0;
    for (uint32_t end = count; end - first > 1;) {
        const uint32_t middle = (first + end) / 2;
        if (list[middle].offset <= at) {
            first = middle;
        } else {
            end = middle;
        }
    }
    return first;
}

MSCC_FN void mscc_copy_piece(mscc_warp_group group, mscc_pieces pieces, char *user, char *staged,
                             uint32_t bytes) {
    const mscc_pipeline_schedule *schedule = &pieces.pipeline->schedule;
    const bool is_input = pieces.side == MSCC_INPUT_SIDE;
    char *to = is_input ? staged : user;
    const char *from = is_input ? user : staged;
    if (schedule->widening == 0)
        return mscc_copy(group, to, from, bytes,
                         is_input ? MSCC_INTO_STAGING : MSCC_OUT_OF_STAGING);
    mscc_convert(group, schedule->user_dtype,
                 is_input ? MSCC_WIDEN : pieces.pipeline->geometry.ranks, to, from,
                 bytes >> schedule->widening);
}

/* Copies `tile` of the share at `share` from the input, or to the output. A warp has enough loads
 * in flight for a short piece, so then each takes pieces of its own. */
MSCC_OUTLINED void mscc_copy_pieces(mscc_warp_group group, mscc_pieces pieces, char *share,
                                    mscc_extent tile) {
    enum { SHORT_PIECE = 4 << 10 };
    const mscc_cut_buffer *buffer = &pieces.pipeline->schedule.buffer[pieces.side];
    const uint16_t *first = &pieces.pipeline->geometry.rail_first[pieces.rail];
    const uint32_t count = buffer->user.has_blocks ? (uint32_t)(first[1] - first[0]) : 1;
    const uint32_t lanes =
        count > 1 && buffer->piece <= SHORT_PIECE ? mscc_entry_lanes() : group.lanes;
    const mscc_warp_group some = {group.peer, group.lane % lanes, lanes, 0};
    const uint32_t end = tile.at + tile.bytes;
    for (uint32_t i = mscc_piece_holding(pieces, count, tile.at) + group.lane / lanes; i < count;
         i += group.lanes / lanes) {
        const mscc_piece piece = mscc_piece_at(pieces, i);
        if (piece.extent.at >= end) return;
        const uint32_t at = piece.extent.at > tile.at ? piece.extent.at : tile.at;
        const uint32_t skipped = at - piece.extent.at;
        const uint32_t bytes = mscc_clip(piece.extent.bytes, skipped, end - at);
        if (bytes == 0) continue;
        mscc_copy_piece(some, pieces, piece.user + (skipped >> pieces.pipeline->schedule.widening),
                        share + at, bytes);
    }
}
