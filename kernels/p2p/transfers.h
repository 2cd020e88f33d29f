/* A batch of transfers, as each of its teams runs it. A team owns some of the rings of every p2p
 * link and polls them in turn, so no transfer waits for another, and no team for another. */
#pragma once

#include "kernels/p2p/net_ring.h"
#include "kernels/protocol/wait.h"

/* How far one ring of one link has got. */
typedef struct mscc_cursor {
    mscc_ring *ring, *remote; /* as for mscc_ring_move */
    uint64_t done;
    uint32_t op;
    uint32_t gone; /* for mscc_check_status_block */
} mscc_cursor;

/* In mscc_cursor.done: the last message to another node is in its ring, and has yet to leave. */
#define MSCC_FLUSHING UINT64_MAX

typedef struct mscc_batch_shared {
    mscc_ring_view view;
    mscc_cursor cursors[MSCC_P2P_LINKS * MSCC_MOST_RINGS];
} mscc_batch_shared;

/* One ring of one of the batch's links. */
typedef struct mscc_track {
    mscc_cursor *cursor;
    const mscc_batch_link *channel;
    const mscc_p2p_op *ops;
    uint32_t op_count; /* 0 if the link has no such ring */
    uint32_t capacity, ring_shift, stripe, direction;
} mscc_track;

MSCC_FN mscc_track mscc_track_of(const mscc_batch_call *batch, mscc_batch_shared *shared,
                                 uint32_t index) {
    const mscc_batch_link *channel = &batch->channel[index % batch->channels];
    const uint32_t stripe = index / batch->channels;
    const mscc_track track = {&shared->cursors[index],
                              channel,
                              &batch->ops[channel->first_op],
                              stripe >> channel->ring_shift ? 0u : channel->ops,
                              channel->capacity,
                              channel->ring_shift,
                              stripe,
                              channel->direction};
    return track;
}

/* The start of a ring that has data. */
MSCC_FN mscc_ring *mscc_ring_at(uint64_t rings, const mscc_track *track) {
    return (mscc_ring *)(rings + track->stripe * (sizeof(mscc_ring) + track->capacity));
}

MSCC_FN void mscc_point_at_gpu_rings(const mscc_track *track, uint64_t senders,
                                     uint64_t receivers) {
    mscc_ring *sender = (mscc_ring *)senders + track->stripe;
    mscc_ring *receiver = mscc_ring_at(receivers, track);
    track->cursor->ring = track->direction == MSCC_SEND ? sender : receiver;
    track->cursor->remote = track->direction == MSCC_SEND ? receiver : sender;
}

MSCC_FN void mscc_begin_track(const mscc_batch_call *batch, const mscc_track *track) {
    mscc_ring *on_host = track->channel->net ? (mscc_ring *)track->channel->rings + track->stripe
                                             : mscc_ring_at((uint64_t)track->channel->rings, track);
    const mscc_cursor start = {on_host, on_host, 0, 0, 0};
    *track->cursor = start;
    if (track->channel->net) return;
    const mscc_gpu_rings *rings = &batch->gpu_rings[track->channel->gpu_rings];
    const uint64_t senders = mscc_load_relaxed(&rings->at[MSCC_SEND]);
    const uint64_t receivers = mscc_load_relaxed(&rings->at[MSCC_RECV]);
    if (mscc_load_relaxed(&rings->moved[track->stripe]) != 0)
        mscc_point_at_gpu_rings(track, senders, receivers);
}

/* For lane 0, on a ring in host memory. The sender moves as soon as both ends are ready, even in
 * mid-message. The receiver follows when it has taken all that the sender left behind. */
MSCC_COLD bool mscc_move_to_gpu_rings(const mscc_batch_call *batch, mscc_track track) {
    mscc_gpu_rings *rings = &batch->gpu_rings[track.channel->gpu_rings];
    mscc_ring_end *ends = track.cursor->ring->end;
    if (mscc_load_acquire(&rings->ready) == 0) return false;
    if (track.direction == MSCC_SEND) {
        mscc_store_release(&ends[MSCC_SEND].moved, 1);
    } else if (mscc_load_acquire(&ends[MSCC_SEND].moved) == 0 ||
               mscc_load_relaxed(&ends[MSCC_SEND].bytes) !=
                   mscc_load_relaxed(&ends[MSCC_RECV].bytes)) {
        return false;
    }
    mscc_point_at_gpu_rings(&track, mscc_load_relaxed(&rings->at[MSCC_SEND]),
                            mscc_load_relaxed(&rings->at[MSCC_RECV]));
    mscc_store_relaxed(&track.cursor->ring->end[track.direction].messages,
                       mscc_load_relaxed(&ends[track.direction].messages));
    mscc_store_relaxed(&rings->moved[track.stripe], 1);
    return true;
}

#define MSCC_FOR_TRACKS(i, batch, team)                                                \
    MSCC_ROLLED                                                                        \
    for (uint32_t i = (team); (i) < (uint32_t)(batch)->channels * (batch)->most_rings; \
         (i) += (batch)->teams)

MSCC_FN uint64_t mscc_bytes_of_op(const mscc_track *track, uint32_t op) {
    return (uint64_t)track->ops[op].count * track->ops[op].element_bytes;
}

/* Between nodes each packet has a cost, so a short message takes only the first ring. */
MSCC_FN bool mscc_is_unstriped(const mscc_track *track, uint32_t op, bool net) {
    enum { SHORT_MESSAGE = 128 << 10 };
    return net && mscc_bytes_of_op(track, op) <= SHORT_MESSAGE;
}

MSCC_FN mscc_stripe mscc_stripe_of(const mscc_track *track, uint32_t op, uint64_t done, bool net) {
    const uint64_t total = mscc_bytes_of_op(track, op);
    const uint32_t shift = mscc_is_unstriped(track, op, net) ? 0 : track->ring_shift;
    const uint64_t round = (uint64_t)MSCC_RING_UNIT << shift;
    const uint64_t each = ((total + round - 1) / MSCC_RING_UNIT >> shift) * MSCC_RING_UNIT;
    const uint64_t start = track->stripe * each < total ? track->stripe * each : total;
    const mscc_stripe stripe = {track->ops[op].data + start,
                                total - start < each ? total - start : each, done};
    return stripe;
}

MSCC_FN mscc_signature mscc_p2p_op_signature(const mscc_batch_call *batch, uint32_t direction,
                                             uint64_t count, uint32_t dtype) {
    const mscc_signature signature = {count, batch->kinds[direction] | dtype << MSCC_KIND_DTYPE_AT};
    return signature;
}

/* The p2p header of one of a track's transfers. */
MSCC_FN mscc_p2p_header mscc_p2p_header_of(const mscc_batch_call *batch, const mscc_track *track,
                                           uint32_t op) {
    const mscc_p2p_header p2p_header = {
        track->ops[op].count, (uint32_t)track->ops[op].dtype,
        batch->has_tags ? batch->tagged.tags[track->channel->first_op + op] : 0};
    return p2p_header;
}

/* Of the track's current message. The host restarts its timeout when this grows. */
MSCC_FN uint64_t mscc_message_number(const mscc_track *track) {
    return mscc_load_relaxed(&track->cursor->ring->end[track->direction].messages) -
           (track->cursor->done == MSCC_FLUSHING);
}

/* For lane 0. The teams that report at once all say the same. */
MSCC_COLD void mscc_report_transfer(const mscc_batch_call *batch, mscc_track track, uint32_t kind,
                                    mscc_p2p_header theirs) {
    const mscc_p2p_header ours = mscc_p2p_header_of(batch, &track, track.cursor->op);
    const mscc_fault fault = {kind,
                              mscc_message_number(&track),
                              mscc_p2p_op_signature(batch, track.direction, ours.count, ours.dtype),
                              mscc_p2p_op_signature(batch, MSCC_SEND, theirs.count, theirs.dtype),
                              0,
                              ours.tag,
                              theirs.tag,
                              batch->ticket};
    if (mscc_load_relaxed(&track.channel->status_block->fault.kind) == MSCC_FAULT_NONE)
        mscc_write_fault(track.channel->status_block, fault);
}

typedef enum mscc_progress { MSCC_FINISHED, MSCC_BLOCKED, MSCC_MOVED, MSCC_REFUSED } mscc_progress;

/* True, with a fault reported, if the view shows a broken ring or another message than is due. */
MSCC_FN bool mscc_refuses(const mscc_batch_call *batch, const mscc_track *track,
                          const mscc_ring_view *view, mscc_cursor cursor, bool can_move) {
    const mscc_p2p_header ours = mscc_p2p_header_of(batch, track, cursor.op);
    const mscc_p2p_header theirs = view->p2p_header;
    const bool differs =
        can_move && track->direction == MSCC_RECV && cursor.done == 0 &&
        (theirs.count != ours.count || theirs.dtype != ours.dtype || theirs.tag != ours.tag);
    if (!view->broken && !differs) return false;
    if (mscc_lane() == 0) {
        mscc_report_transfer(batch, *track, view->broken ? MSCC_FAULT_ABORTED : MSCC_FAULT_MISMATCH,
                             theirs);
    }
    return true;
}

/* For lane 0, after a move. `flushes` says that the message must leave before the batch is over. */
MSCC_FN void mscc_note_move(const mscc_track *track, uint64_t done, bool is_done, bool flushes) {
    track->cursor->gone = 0;
    track->cursor->done = !is_done ? done : flushes ? MSCC_FLUSHING : 0;
    track->cursor->op += is_done && !flushes;
}

MSCC_FN mscc_progress mscc_advance_within(const mscc_batch_call *batch, mscc_ring_view *view,
                                          const mscc_track *track, mscc_cursor cursor) {
    const uint64_t possible =
        mscc_ring_look(cursor.ring, track->capacity, track->direction, cursor.done == 0, view);
    if (!view->broken && cursor.ring == cursor.remote &&
        mscc_any(mscc_lane() == 0 && mscc_move_to_gpu_rings(batch, *track))) {
        return MSCC_MOVED;
    }
    if (mscc_refuses(batch, track, view, cursor, possible != 0)) return MSCC_REFUSED;
    if (possible == 0) return MSCC_BLOCKED;
    mscc_stripe stripe = mscc_stripe_of(track, cursor.op, cursor.done, false);
    mscc_ring_move(cursor.ring, cursor.remote, track->capacity, track->direction, view, possible,
                   mscc_p2p_header_of(batch, track, cursor.op), &stripe);
    if (mscc_lane() == 0) mscc_note_move(track, stripe.done, mscc_stripe_is_done(&stripe), false);
    return MSCC_MOVED;
}

MSCC_FN mscc_progress mscc_advance_between(const mscc_batch_call *batch, mscc_ring_view *view,
                                           const mscc_track *track, mscc_cursor cursor) {
    if (cursor.done == MSCC_FLUSHING) {
        if (!mscc_ring_is_flushed(cursor.ring)) return MSCC_BLOCKED;
        if (mscc_lane() == 0) track->cursor->op++;
        return MSCC_MOVED;
    }
    const bool flushes = track->direction == MSCC_SEND && cursor.op + 1 == track->op_count;
    if (track->stripe != 0 && mscc_is_unstriped(track, cursor.op, true)) {
        uint64_t *messages = &cursor.ring->end[track->direction].messages;
        mscc_any(false); /* every lane has read the cursor */
        if (mscc_lane() != 0) return MSCC_MOVED;
        mscc_store_relaxed(messages, mscc_load_relaxed(messages) + 1);
        mscc_note_move(track, 0, true, flushes);
        return MSCC_MOVED;
    }
    const mscc_net_ring net = {
        &batch->pool, cursor.ring, track->channel->peer, track->stripe,
        mscc_net_ring_capacity(track->capacity, track->stripe, track->ring_shift)};
    mscc_stripe stripe = mscc_stripe_of(track, cursor.op, cursor.done, true);
    const bool can_move = mscc_net_ring_look(net, track->direction, &stripe, view);
    if (mscc_refuses(batch, track, view, cursor, can_move)) return MSCC_REFUSED;
    /* What has come counts, though its sender may have gone. */
    if (mscc_lane() == 0 && view->has_arrived) track->cursor->gone &= MSCC_HAS_LOOKED;
    if (!can_move) return MSCC_BLOCKED;
    mscc_net_ring_move(net, track->direction, view, mscc_p2p_header_of(batch, track, cursor.op),
                       &stripe);
    if (mscc_lane() == 0) mscc_note_move(track, stripe.done, mscc_stripe_is_done(&stripe), flushes);
    return MSCC_MOVED;
}

MSCC_FN mscc_progress mscc_advance(const mscc_batch_call *batch, mscc_batch_shared *shared,
                                   const mscc_track *track, bool net) {
    const mscc_cursor cursor = *track->cursor;
    if (cursor.op == track->op_count) return MSCC_FINISHED;
    return net ? mscc_advance_between(batch, &shared->view, track, cursor)
               : mscc_advance_within(batch, &shared->view, track, cursor);
}

/* For lane 0, when all of the team's rings are blocked. */
MSCC_COLD bool mscc_batch_must_give_up(const mscc_batch_call *batch, mscc_batch_shared *shared,
                                       uint32_t team) {
    MSCC_FOR_TRACKS (i, batch, team) {
        const mscc_track track = mscc_track_of(batch, shared, i);
        /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the team began it */
        if (track.cursor->op == track.op_count) continue;
        const uint64_t number = mscc_message_number(&track);
        mscc_store_relaxed(&track.channel->status_block->waiting_ticket, batch->ticket);
        const mscc_fault_kind fault =
            mscc_check_status_block(track.channel->status_block, number,
                                    batch->kinds[track.direction], 1, &track.cursor->gone);
        if (fault == MSCC_FAULT_NONE) continue;
        const mscc_p2p_header none = {0, 0, 0};
        mscc_report_transfer(batch, track, fault, none);
        return true;
    }
    return false;
}

MSCC_FN uint8_t mscc_nan_of(uint32_t dtype) {
#define MSCC_DTYPE(name, text, class, stored, wide, nan) \
    if (dtype == MSCC_##name) return nan;
#include "base/dtypes.def"
#undef MSCC_DTYPE
    return 0;
}

/* Closes the rings whose transfers are not over, and fills this team's stripes of those receives
 * with NaN. */
MSCC_COLD void mscc_abandon_batch(const mscc_batch_call *batch, mscc_batch_shared *shared,
                                  uint32_t team) {
    enum { PIECE = 1 << 30 };
    MSCC_FOR_TRACKS (i, batch, team) {
        const mscc_track track = mscc_track_of(batch, shared, i);
        if (mscc_lane() == 0 && track.cursor->op < track.op_count) {
            mscc_store_relaxed(&track.cursor->ring->end[track.direction].broken, 1);
        }
        for (uint32_t op = track.cursor->op; track.direction == MSCC_RECV && op < track.op_count;
             op++) {
            const mscc_stripe stripe = mscc_stripe_of(&track, op, 0, track.channel->net);
            const uint8_t nan = mscc_nan_of((uint32_t)track.ops[op].dtype);
            for (uint64_t at = 0; nan != 0 && at < stripe.bytes; at += PIECE) {
                mscc_fill(stripe.data + at, nan, mscc_clip(stripe.bytes, at, PIECE));
            }
        }
    }
}

/* From the last lane down, since the first has the rings to look at. */
MSCC_FN void mscc_count_transfers(const mscc_batch_call *batch) {
    const mscc_batch_link *last = &batch->channel[batch->channels - 1];
    for (uint32_t i = mscc_lanes() - 1 - mscc_lane(); i < (uint32_t)last->first_op + last->ops;
         i += mscc_lanes()) {
        const mscc_p2p_op *op = &batch->ops[i];
        mscc_tally(&batch->tallies->replayed_calls, 1);
        mscc_tally(&batch->tallies->replayed_bytes, (uint64_t)op->count * op->element_bytes);
    }
}

/* Without `reaches_net` all links are within the node, and a kernel has no other code. */
MSCC_FN void mscc_run_batch(const mscc_batch_call *batch, mscc_batch_shared *shared, uint32_t team,
                            bool reaches_net) {
    MSCC_FOR_LANES (i, (uint32_t)batch->channels * batch->most_rings) {
        const mscc_track track = mscc_track_of(batch, shared, i);
        if (i % batch->teams == team) mscc_begin_track(batch, &track);
    }
    if (batch->tallies && team == 0) mscc_count_transfers(batch);
    mscc_spin spin = mscc_new_spin();
    uint32_t doorbell = 0; /* nobody rings it: a host team only backs off */
    bool failed = false;
    while (!mscc_any(failed)) { /* which also publishes lane 0's changes to the cursors */
        uint32_t seen = 0;
        MSCC_FOR_TRACKS (i, batch, team) {
            const mscc_track track = mscc_track_of(batch, shared, i);
            seen |= 1u << mscc_advance(batch, shared, &track, reaches_net && track.channel->net);
        }
        if (seen == 1u << MSCC_FINISHED) return;
        failed = seen >> MSCC_REFUSED & 1;
        if (seen >> MSCC_MOVED & 1) {
            spin = mscc_new_spin();
        } else if (!failed && mscc_lane() == 0 && mscc_pause(&doorbell, &spin)) {
            failed = mscc_batch_must_give_up(batch, shared, team);
        }
    }
    mscc_abandon_batch(batch, shared, team);
    if (mscc_lane() == 0) mscc_hold_stream(batch->channel[0].status_block, batch->ticket);
}
