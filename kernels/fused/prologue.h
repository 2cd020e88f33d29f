/* The prologue of a kernel that reads all ranks' inputs and does its own work on them. The fused
 * norm, dispatch and combine are built on it, and mscc_device.h offers it to users.
 *
 * It hands a team its tiles one by one, with a pointer to each rank's. Those point into the ranks'
 * own tensors if all peers have mapped them, and otherwise to copies in staging slots.
 *
 * Direct: a team signals when it has read a tile, and waits for its peers' signals only before it
 * overwrites its own input, and at the end. Staged: a barrier follows each tile's copy, and tiles
 * alternate between two sets of slots, as in kernels/algorithms/staged.h. */
#pragma once

#include "kernels/protocol/barrier.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/simple_opening.h"
#include "kernels/protocol/staging.h"

typedef struct mscc_tile_reader {
    uint64_t at;    /* the current tile's offset */
    uint32_t bytes; /* and its size */
    uint32_t step;  /* its number, from 1 */
    bool direct, holds_tile;
} mscc_tile_reader;

/* Where ranks cannot read their peers' scratch, a tile is copied to each reader's. */
MSCC_FN bool mscc_pushes_tiles(const mscc_team *team) {
    return team->spec.level == MSCC_RAGGED && team->call->algo == MSCC_ALGO_PUSH;
}

/* The first step of mscc_open_tiles. False if the call is refused. */
MSCC_FN bool mscc_enter_tiles(mscc_team *team) {
    const mscc_call *call = team->call;
    if (!mscc_open_simple(team, mscc_enter_simple(team, call->pre_entered))) return false;
    MSCC_FOR_PEERS (peer, team) {
        const char *scratch =
            mscc_pushes_tiles(team) ? mscc_inbox(team, peer) : call->route[peer].scratch;
        const uint32_t slot = mscc_pushes_tiles(team) ? peer : mscc_slot_for(call, call->rank);
        team->shared->scratch[peer] = (uint64_t)scratch + mscc_slot(team, 0, slot);
    }
    return true;
}

/* And its last. */
MSCC_FN mscc_tile_reader mscc_begin_tiles(mscc_team *team, uint32_t peer_flags) {
    mscc_tile_reader reader = {0, 0, 0, false, false};
    mscc_share_headers(team, &peer_flags);
    reader.direct = team->call->may_map && peer_flags % MSCC_UNALIGNED == 0;
    return reader;
}

/* Enters the call, and exchanges and checks its headers. */
MSCC_FN mscc_tile_reader mscc_open_tiles(mscc_team *team) {
    return mscc_begin_tiles(team, mscc_enter_tiles(team) ? mscc_wait_simple_headers(team) : 0);
}

/* From a team's first set of staging slots to that of `step`. */
MSCC_FN uint64_t mscc_set_offset(const mscc_team *team, uint32_t step) {
    return mscc_slot(team, step, 0) - mscc_slot(team, 0, 0);
}

MSCC_FN mscc_pointer_set mscc_tile_inputs(const mscc_team *team, const mscc_tile_reader *reader) {
    const mscc_pointer_set inputs = {
        reader->direct ? team->shared->peer_header[MSCC_HDR_SEND] : team->shared->scratch,
        reader->direct ? reader->at : mscc_set_offset(team, reader->step),
        team->call->own.send + reader->at,
        mscc_everyone(team->call),
        false,
        !reader->direct};
    return inputs;
}

MSCC_FN uint32_t mscc_other_ranks(const mscc_team *team) {
    return mscc_everyone(team->call) & ~mscc_self(team->call);
}

/* A barrier of the team, which tells the peers that it has read the tile. Without `fences`, each
 * lane must have used all that it has loaded: see mscc_store_after_reads. False if the team has
 * given up.
 */
MSCC_FN bool mscc_release_inputs(mscc_team *team, mscc_tile_reader *reader, bool fences) {
    reader->holds_tile = false;
    if (!mscc_sync(team)) return false;
    if (reader->direct && mscc_in_control_warp())
        mscc_signal_peers(team, mscc_other_ranks(team), reader->step, fences);
    return true;
}

/* May follow that. After the next mscc_sync, the peers have read this rank's tile. */
MSCC_FN void mscc_await_readers(mscc_team *team, const mscc_tile_reader *reader) {
    if (reader->direct && mscc_in_control_warp())
        mscc_await_barrier(team, mscc_other_ranks(team), reader->step);
}

MSCC_OUTLINED void mscc_copy_tile(char *slot, const char *tile, uint32_t bytes) {
    mscc_copy_by(mscc_lane(), mscc_lanes(), slot, tile, bytes);
}

/* Where this rank stages the current tile for `peer`. */
MSCC_FN char *mscc_slot_for_reader(const mscc_team *team, const mscc_tile_reader *reader,
                                   uint32_t peer) {
    const mscc_call *call = team->call;
    return mscc_pushes_tiles(team)
               ? call->route[peer].scratch + mscc_slot(team, reader->step, call->rank)
               : mscc_own_slot(team, reader->step, mscc_slot_for(call, peer));
}

/* After that, all ranks' slots have it. */
MSCC_FN void mscc_publish_tile(mscc_team *team, const mscc_tile_reader *reader) {
    mscc_peer_barrier(team, mscc_everyone(team->call), reader->step, true);
    mscc_sync(team);
}

MSCC_FN void mscc_stage_tile(mscc_team *team, const mscc_tile_reader *reader) {
    const mscc_call *call = team->call;
    uint32_t readers = mscc_other_ranks(team);
    if (call->same_send && !mscc_pushes_tiles(team)) readers &= 0u - readers;
    MSCC_FOR_RANKS (peer, readers) {
        mscc_copy_tile(mscc_slot_for_reader(team, reader, peer),
                       call->route[peer].send + reader->at, reader->bytes);
    }
    mscc_publish_tile(team, reader);
}

/* The offset of this team's tile number `number`, from 0. */
MSCC_FN uint64_t mscc_tile_at(const mscc_team *team, uint32_t number) {
    return (uint64_t)team->index * team->call->tile + number * team->call->stride;
}

/* Goes on to the team's next tile. False if there is none, or the team has given up. */
MSCC_FN bool mscc_step_to_tile(const mscc_team *team, mscc_tile_reader *reader) {
    const mscc_call *call = team->call;
    reader->at = mscc_tile_at(team, reader->step);
    if (team->failed || reader->at >= call->longest) return false;
    reader->bytes = mscc_clip(call->longest, reader->at, call->tile);
    reader->step++;
    return true;
}

/* The same, which also releases the tile before it, and stages this one if need be. */
MSCC_FN bool mscc_advance_tile(mscc_team *team, mscc_tile_reader *reader) {
    if (reader->holds_tile) mscc_release_inputs(team, reader, true);
    if (!mscc_step_to_tile(team, reader)) return false;
    if (!reader->direct) mscc_stage_tile(team, reader);
    reader->holds_tile = !team->failed;
    return reader->holds_tile;
}

/* Follows the last tile, and precedes mscc_finish, whose algorithm it returns. */
MSCC_FN mscc_algo mscc_close_tiles(mscc_team *team, const mscc_tile_reader *reader) {
    mscc_allow_dependents(team, team->failed ? 0 : team->shared->peer_flags);
    if (reader->step != 0 && !team->failed) mscc_await_readers(team, reader);
    return reader->direct            ? MSCC_ALGO_DIRECT
           : mscc_pushes_tiles(team) ? MSCC_ALGO_PUSH
                                     : MSCC_ALGO_STAGED;
}
