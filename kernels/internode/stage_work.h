/* What one team copies or reduces when a chunk passes a stage of a pipeline. It waits for nobody.
 *
 * Within the node all data is pushed to the receiver's scratch, which every kind of link can do. */
#pragma once

#include "kernels/internode/pieces.h"
#include "kernels/protocol/epoch.h"

/* One chunk at one stage. */
typedef struct mscc_pipeline_step {
    const mscc_pipeline *pipeline;
    const mscc_pipeline_stage *stage;
    uint32_t chunk;  /* of the call */
    uint64_t number; /* among all calls' chunks */
} mscc_pipeline_step;

MSCC_FN uint32_t mscc_slot_index(mscc_pipeline_step step) {
    return (uint32_t)(step.number % (2 * step.pipeline->geometry.in_flight));
}

/* The chunk's slot in any rank's staging buffer. It starts with the share. */
MSCC_FN uint64_t mscc_slot_offset(mscc_pipeline_step step) {
    const mscc_pipeline_geometry *geometry = &step.pipeline->geometry;
    return geometry->slots_at + (uint64_t)mscc_slot_index(step) * geometry->slot_bytes;
}

MSCC_FN char *mscc_share_of(mscc_pipeline_step step) {
    return step.pipeline->net.slots + mscc_slot_offset(step);
}

MSCC_FN char *mscc_sums_of(mscc_pipeline_step step) {
    const mscc_pipeline_geometry *geometry = &step.pipeline->geometry;
    if (geometry->sums_at == 0) return mscc_share_of(step);
    return step.pipeline->call.own.scratch + geometry->sums_at +
           (uint64_t)(step.chunk % geometry->in_flight) * geometry->share_bytes;
}

MSCC_FN char *mscc_result_of(mscc_pipeline_step step) {
    return step.pipeline->schedule.result_in_sums ? mscc_sums_of(step) : mscc_share_of(step);
}

/* Where `sender` pushes the chunk, in any local rank's scratch. */
MSCC_FN uint64_t mscc_node_slot(mscc_pipeline_step step, mscc_side side, uint32_t sender) {
    const mscc_call *call = &step.pipeline->call;
    const uint32_t set = side * MSCC_NODE_SLOTS + step.chunk % MSCC_NODE_SLOTS;
    return call->layout.staging_at +
           (uint64_t)(set * call->world + sender) * step.pipeline->geometry.share_bytes;
}

MSCC_FN char *mscc_slot_at_target(mscc_pipeline_step step, mscc_side side, uint32_t target) {
    const mscc_call *call = &step.pipeline->call;
    return call->route[target].scratch + mscc_node_slot(step, side, call->rank);
}

MSCC_FN char *mscc_slot_of_source(const mscc_team *team, mscc_pipeline_step step, mscc_side side,
                                  uint32_t source) {
    return mscc_inbox(team, source) + mscc_node_slot(step, side, source);
}

MSCC_FN bool mscc_was_pushed(mscc_pipeline_step step, mscc_side side, uint32_t source) {
    return step.pipeline->schedule.exchange[side].sources >> source & 1;
}

/* The part of a share that the data of a local rank's buffer makes up. */
MSCC_FN mscc_extent mscc_extent_for(mscc_pipeline_step step, mscc_side side, uint32_t local_rank) {
    const mscc_pipeline_schedule *schedule = &step.pipeline->schedule;
    return schedule->buffer[side].is_own_block ? schedule->own_piece[local_rank] : step.stage->part;
}

MSCC_FN mscc_pieces mscc_pieces_of(mscc_pipeline_step step, mscc_side side, uint32_t rail) {
    const mscc_pieces pieces = {step.pipeline, side, rail, step.chunk};
    return pieces;
}

/* ---- Reductions ------------------------------------------------------------------------------ */

/* Reduces the sources of an open list into `tile` of the stage's targets. A mean is rounded as a
 * sum first, so that its bits are those of that sum, divided. */
MSCC_FN void mscc_reduce_tile(const mscc_team *team, mscc_pipeline_step step, mscc_list *list,
                              uint32_t sources, uint32_t reduction, mscc_extent tile) {
    const mscc_pipeline_stage *stage = step.stage;
    char *share = mscc_share_of(step) + tile.at, *sums = mscc_sums_of(step) + tile.at;
    mscc_listed listed = {sources, 1, 1, false};
    if (stage->divides) {
        if (mscc_entry_lane() == 0) list->to[0] = sums;
        mscc_reduce_list(team, list, listed, reduction, tile.bytes);
        mscc_any(false);
        if (mscc_entry_lane() == 0) list->from[0] = sums;
        listed.sources = 1;
        listed.ranks = step.pipeline->geometry.ranks;
        reduction = step.pipeline->schedule.mean;
    }
    if (mscc_entry_lane() == 0) {
        list->to[0] = stage->to_sums ? sums : share;
        list->to[1] = share;
    }
    listed.targets += stage->to_sums && stage->to_share && sums != share;
    mscc_reduce_list(team, list, listed, reduction, tile.bytes);
}

MSCC_FN void mscc_reduce_input(const mscc_team *team, mscc_pipeline_step step, mscc_extent tile) {
    const mscc_call *call = team->call;
    const char *own = NULL;
    if (!mscc_was_pushed(step, MSCC_INPUT_SIDE, call->rank)) {
        const mscc_piece piece =
            mscc_piece_at(mscc_pieces_of(step, MSCC_INPUT_SIDE, call->rank), 0);
        tile.bytes = mscc_clip(piece.extent.bytes, tile.at, tile.bytes);
        if (tile.bytes == 0) return;
        own = piece.user;
    }
    mscc_list spare, *list = mscc_open_list(&spare);
    MSCC_FOR_ENTRIES (source, call->world) {
        const bool is_own = own && source == call->rank;
        list->from[source] =
            (is_own ? own : mscc_slot_of_source(team, step, MSCC_INPUT_SIDE, source)) + tile.at;
    }
    mscc_reduce_tile(team, step, list, call->world, call->reduction, tile);
}

/* In the members' order, which is the same on all of them. */
MSCC_FN void mscc_reduce_part(const mscc_team *team, mscc_pipeline_step step, mscc_extent tile) {
    const mscc_pipeline_stage *stage = step.stage;
    const uint32_t members = stage->peers + 1u, reduction = team->call->reduction;
    const char *terms = mscc_share_of(step) + stage->inbox_at + tile.at;
    tile.at += stage->part.at;
    mscc_list spare, *list = mscc_open_list(&spare);
    MSCC_FOR_ENTRIES (member, members) {
        const uint32_t distance = (member + members - stage->own) % members;
        list->from[member] = distance == 0 ? mscc_sums_of(step) + tile.at
                                           : terms + (size_t)(distance - 1) * stage->part.bytes;
    }
    mscc_reduce_tile(team, step, list, members,
                     reduction == MSCC_PREMUL_SUM ? (uint32_t)MSCC_SUM : reduction, tile);
}

/* ---- Copies ---------------------------------------------------------------------------------- */

MSCC_FN void mscc_push_input(mscc_pipeline_step step, mscc_extent tile) {
    MSCC_FOR_WARP_GROUPS (group, step.pipeline->schedule.exchange[MSCC_INPUT_SIDE].data_targets) {
        mscc_copy_pieces(group, mscc_pieces_of(step, MSCC_INPUT_SIDE, group.peer),
                         mscc_slot_at_target(step, MSCC_INPUT_SIDE, group.peer), tile);
    }
}

MSCC_FN void mscc_collect_input(const mscc_team *team, mscc_pipeline_step step, mscc_extent tile) {
    MSCC_FOR_WARP_GROUPS (group, step.pipeline->schedule.exchange[MSCC_INPUT_SIDE].data_sources) {
        const mscc_extent extent = mscc_extent_for(step, MSCC_INPUT_SIDE, group.peer);
        char *to = mscc_share_of(step) + extent.at;
        if (mscc_was_pushed(step, MSCC_INPUT_SIDE, group.peer)) {
            mscc_copy(group, to + tile.at,
                      mscc_slot_of_source(team, step, MSCC_INPUT_SIDE, group.peer) + tile.at,
                      mscc_clip(extent.bytes, tile.at, tile.bytes), MSCC_UNSTAGED);
        } else {
            mscc_copy_pieces(group, mscc_pieces_of(step, MSCC_INPUT_SIDE, group.peer), to, tile);
        }
    }
}

/* A whole share is read once for all its targets, since it may lie across a bus. */
MSCC_FN void mscc_push_result(mscc_pipeline_step step, mscc_extent tile) {
    const mscc_pipeline_schedule *schedule = &step.pipeline->schedule;
    const uint32_t targets = schedule->exchange[MSCC_OUTPUT_SIDE].data_targets;
    const char *result = mscc_result_of(step) + tile.at;
    if (schedule->buffer[MSCC_OUTPUT_SIDE].is_own_block) {
        MSCC_FOR_WARP_GROUPS (group, targets) {
            const mscc_extent piece = schedule->own_piece[group.peer];
            mscc_copy(group, mscc_slot_at_target(step, MSCC_OUTPUT_SIDE, group.peer) + tile.at,
                      result + piece.at, mscc_clip(piece.bytes, tile.at, tile.bytes),
                      MSCC_INTO_STAGING);
        }
        return;
    }
    mscc_list spare, *list = mscc_open_list(&spare);
    uint32_t count = 0;
    MSCC_FOR_RANKS (target, targets) {
        if (mscc_entry_lane() == 0)
            list->to[count] = mscc_slot_at_target(step, MSCC_OUTPUT_SIDE, target) + tile.at;
        count++;
    }
    if (mscc_entry_lane() == 0) list->from[0] = result;
    mscc_copy_list(list, count, tile.bytes);
}

MSCC_FN void mscc_take_result(const mscc_team *team, mscc_pipeline_step step, mscc_extent tile) {
    MSCC_FOR_WARP_GROUPS (group, step.pipeline->schedule.exchange[MSCC_OUTPUT_SIDE].data_sources) {
        char *from =
            mscc_was_pushed(step, MSCC_OUTPUT_SIDE, group.peer)
                ? mscc_slot_of_source(team, step, MSCC_OUTPUT_SIDE, group.peer)
                : mscc_result_of(step) + mscc_extent_for(step, MSCC_OUTPUT_SIDE, group.peer).at;
        mscc_copy_pieces(group, mscc_pieces_of(step, MSCC_OUTPUT_SIDE, group.peer), from, tile);
    }
}

/* This team's tile, from the start of the stage's part. It is empty if there is nothing to do. */
MSCC_FN mscc_extent mscc_tile_of(const mscc_team *team, const mscc_pipeline_stage *stage) {
    enum { LINE = 128 };
    const uint32_t each =
        (stage->part.bytes + stage->teams * LINE - 1) / (stage->teams * LINE) * LINE;
    const uint32_t at = (team->index - stage->first_team) * each;
    const mscc_extent tile = {at, mscc_clip(stage->part.bytes, at, each)};
    return tile;
}

MSCC_FN void mscc_work_on_step(const mscc_team *team, mscc_pipeline_step step) {
    const mscc_extent tile = mscc_tile_of(team, step.stage);
    if (tile.bytes == 0) return;
    switch (step.stage->kind) {
        case MSCC_PUSH_INPUT: return mscc_push_input(step, tile);
        case MSCC_TAKE_INPUT:
            if (team->call->reduces) return mscc_reduce_input(team, step, tile);
            return mscc_collect_input(team, step, tile);
        case MSCC_REDUCE_PART: return mscc_reduce_part(team, step, tile);
        case MSCC_PUSH_RESULT: return mscc_push_result(step, tile);
        default: return mscc_take_result(team, step, tile);
    }
}
