#include "core/matcher.h"

#include <stdlib.h>

#include "base/dtypes.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "core/cluster/cluster.h"
#include "core/wording.h"
#include "kernels/far_ring.h"

static void push(mscc_queue *queue, mscc_posting *posting) {
    posting->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = posting;
    queue->last = posting;
}

mscc_posting *mscc_queue_pop(mscc_queue *queue) {
    mscc_posting *first = queue->first;
    if (first) queue->first = first->next;
    if (!queue->first) queue->last = NULL;
    return first;
}

static bool could_be(int first, int second) {
    return first == second || first == MSCC_ANY_RANK || second == MSCC_ANY_RANK;
}

/* Takes out the oldest posting with this peer and tag. */
static mscc_posting *take_match(mscc_queue *queue, int peer, int tag) {
    mscc_posting *before = NULL;
    for (mscc_posting *entry = queue->first; entry; before = entry, entry = entry->next) {
        if (entry->transfer.tag != tag || !could_be(entry->transfer.peer, peer)) continue;
        *(before ? &before->next : &queue->first) = entry->next;
        if (queue->last == entry) queue->last = before;
        return entry;
    }
    return NULL;
}

/* ---- Channels -------------------------------------------------------------------------------- */

static mscc_channel_spec spec_of(mscc_direction direction, int peer) {
    static const mscc_transport *const transports[] = {&mscc_shm};
    return (mscc_channel_spec){.engine = MSCC_HOST,
                               .peer = peer,
                               .direction = direction,
                               .transports = transports,
                               .transport_count = 1};
}

static bool is_far(const mscc_matcher *matcher, int peer) {
    return matcher->comm->members[peer].place < 0;
}

static mscc_segment *segment_of(mscc_matcher *matcher, mscc_direction direction, int peer) {
    return &matcher->pairs[peer]
                .segments[peer == matcher->comm->group_rank ? MSCC_SEND : direction];
}

static mscc_status open_near(mscc_matcher *matcher, mscc_direction direction, int peer) {
    const mscc_channel_spec spec = spec_of(direction, matcher->comm->members[peer].place);
    mscc_channel_form form;
    if (direction == MSCC_RECV && !mscc_channel_exists(matcher->comm, &spec)) return MSCC_OK;
    return mscc_channel_open(matcher->comm, &spec, &form, segment_of(matcher, direction, peer));
}

static mscc_status open_far(mscc_matcher *matcher, mscc_direction direction, int peer) {
    mscc_cluster *cluster = matcher->comm->cluster;
    mscc_lent_memory memory;
    matcher->reaches_far = true;
    if (direction == MSCC_RECV && !cluster->has_sent[peer]) return MSCC_OK;
    MSCC_TRY(mscc_proxy_channel(cluster->proxy, MSCC_HOST, direction, peer, &memory));
    segment_of(matcher, direction, peer)->base = memory.base;
    return MSCC_OK;
}

/* Senders make the channels, so that a receive from any source costs nothing. `*ring` is NULL while
 * there is none. */
static mscc_status find_ring(mscc_matcher *matcher, mscc_direction direction, int peer,
                             mscc_ring **ring) {
    const mscc_segment *segment = segment_of(matcher, direction, peer);
    if (!segment->base)
        MSCC_TRY((is_far(matcher, peer) ? open_far : open_near)(matcher, direction, peer));
    *ring = (mscc_ring *)segment->base;
    return MSCC_OK;
}

/* Follows a move from `view`. */
static void tell_peer(const mscc_matcher *matcher, mscc_direction direction, int peer,
                      mscc_ring *ring, const mscc_ring_view *view) {
    const mscc_comm *comm = matcher->comm;
    if (is_far(matcher, peer)) {
        return mscc_ring_mirror(&comm->cluster->stepper.port, (uint32_t)peer, (const char *)ring,
                                ring, mscc_channel_capacity(comm, 0), direction, view);
    }
    mscc_fence();
    mscc_host_ring(&mscc_doorway_of(comm, comm->members[peer].place)->transfers_doorbell);
}

/* ---- Faults ---------------------------------------------------------------------------------- */

/* The ring counts a send to another node while that still waits to leave it. */
static uint64_t messages_so_far(mscc_matcher *matcher, mscc_direction direction, int peer) {
    const mscc_ring *ring = (const mscc_ring *)segment_of(matcher, direction, peer)->base;
    const mscc_posting *send = direction == MSCC_SEND ? matcher->pairs[peer].sends.first : NULL;
    const bool is_flushing = send && mscc_stripe_is_done(&send->stripe);
    return ring ? mscc_load_relaxed(&ring->end[direction].messages) - is_flushing : 0;
}

static mscc_status describe(mscc_matcher *matcher, mscc_fault_kind kind, const mscc_transfer *ours,
                            const mscc_transfer *theirs, int peer, uint64_t number) {
    const mscc_fault fault = {.kind = kind,
                              .number = number,
                              .ours = mscc_transfer_signature(ours),
                              .theirs = mscc_transfer_signature(theirs),
                              .peer = (uint32_t)peer};
    mscc_lock();
    const mscc_status status = mscc_describe_fault(matcher->comm, &fault, MSCC_HOST);
    mscc_unlock();
    return status;
}

/* A rank that we had no link to may be out of reach only because it has left. */
static int guilt_of(const mscc_comm *comm, int rank) {
    static const int guilt[] = {
        [MSCC_IS_OUT_OF_REACH] = 1, [MSCC_HAS_ABORTED] = 2, [MSCC_HAS_DIED] = 3};
    return guilt[comm->members[rank].presence];
}

static mscc_status check_progress(mscc_matcher *matcher, const mscc_posting *posting, int peer,
                                  int gone) {
    if (!posting || !posting->owner) return MSCC_OK;
    mscc_comm *comm = matcher->comm;
    const mscc_transfer *transfer = &posting->transfer;
    const bool any = peer == MSCC_ANY_RANK;
    mscc_ranks awaited = {0};
    int blamed = -1, present = 0;
    for (int rank = any ? 0 : peer; rank < (any ? comm->size : peer + 1); rank++) {
        if (any && rank == comm->group_rank) continue;
        const int gone_as = comm->members[rank].gone_as;
        present += gone_as == 0 || gone_as > gone;
        mscc_ranks_add(&awaited, rank);
        if (blamed < 0 || guilt_of(comm, rank) > guilt_of(comm, blamed)) blamed = rank;
    }
    const uint64_t number = blamed < 0 ? 0 : messages_so_far(matcher, transfer->direction, blamed);
    if (awaited.count != 0 && present == 0)
        return describe(matcher, MSCC_FAULT_GONE, transfer, transfer, blamed, number);
    if (comm->cluster && awaited.count <= MSCC_MAX_RANKS) {
        mscc_lock();
        MSCC_FOR_LISTED (rank, awaited) {
            if (is_far(matcher, *rank)) mscc_cluster_ask(comm, *rank);
        }
        mscc_unlock();
    }
    const bool interrupted = mscc_is_interrupted(posting->posted_at);
    const bool overdue = (mscc_now() - posting->posted_at) / MSCC_MS >= posting->timeout_ms;
    if (!interrupted && !overdue) return MSCC_OK;
    const mscc_wait wait = {MSCC_HOST, mscc_transfer_signature(transfer).kind, number, awaited};
    mscc_lock();
    const mscc_status status = interrupted
                                   ? mscc_describe_interrupt(comm, wait)
                                   : mscc_describe_time_out(comm, wait, posting->timeout_ms);
    mscc_unlock();
    return status;
}

mscc_status mscc_matcher_look_for_faults(mscc_matcher *matcher, int gone) {
    for (int peer = 0; peer < matcher->comm->size; peer++) {
        MSCC_TRY(check_progress(matcher, matcher->pairs[peer].sends.first, peer, gone));
        MSCC_TRY(check_progress(matcher, matcher->pairs[peer].arriving, peer, gone));
    }
    for (const mscc_posting *posting = matcher->receives.first; posting; posting = posting->next) {
        MSCC_TRY(check_progress(matcher, posting, posting->transfer.peer, gone));
    }
    return MSCC_OK;
}

/* ---- Matching -------------------------------------------------------------------------------- */

/* Checks a receive against the send that it has been matched with, and tells it the sender. */
static mscc_status pair_up(mscc_matcher *matcher, mscc_posting *receive, const mscc_transfer *send,
                           uint64_t number) {
    const mscc_transfer *ours = &receive->transfer;
    if (ours->block.count != send->block.count || ours->dtype != send->dtype) {
        push(&matcher->receives, receive);
        return describe(matcher, MSCC_FAULT_MISMATCH, ours, send, send->peer, number);
    }
    if (ours->sender) *ours->sender = send->peer;
    return MSCC_OK;
}

/* Makes room on the heap for a message that no receive has asked for. */
static mscc_status keep_early(mscc_matcher *matcher, const mscc_transfer *send, uint64_t number,
                              mscc_posting **place) {
    const uint64_t room = (uint64_t)matcher->comm->settings.early_bytes - matcher->early_bytes;
    size_t bytes = 0;
    if (__builtin_mul_overflow(send->block.count, mscc_dtype_of(send->dtype)->size, &bytes) ||
        bytes > room || room - bytes < sizeof **place) {
        return mscc_fail(MSCC_ERR_SYSTEM,
                         "cannot keep a message of %zu elements with tag %d from rank %d until it "
                         "is wanted; post its receive earlier, or raise MSCC_EARLY_BYTES",
                         send->block.count, send->tag, matcher->comm->members[send->peer].job_rank);
    }
    mscc_posting *made = malloc(sizeof *made + bytes);
    if (!made) return mscc_fail_errno("keep a message that came before its receive");
    *made = (mscc_posting){.transfer = *send,
                           .stripe = {.data = (char *)(made + 1), .bytes = bytes},
                           .number = number};
    matcher->early_bytes += sizeof *made + bytes;
    *place = made;
    return MSCC_OK;
}

static void drop_early(mscc_matcher *matcher, mscc_posting *message) {
    matcher->early_bytes -= sizeof *message + message->stripe.bytes;
    free(message);
}

static mscc_status deliver_early(mscc_matcher *matcher, mscc_posting *receive,
                                 mscc_posting *message) {
    const mscc_status status = pair_up(matcher, receive, &message->transfer, message->number);
    if (status == MSCC_OK) {
        if (receive->stripe.bytes != 0)
            memcpy(receive->stripe.data, message->stripe.data, receive->stripe.bytes);
        push(&matcher->finished, receive);
    }
    drop_early(matcher, message);
    return status;
}

mscc_status mscc_matcher_post(mscc_matcher *matcher, mscc_posting *posting) {
    const mscc_transfer *transfer = &posting->transfer;
    posting->stripe =
        (mscc_stripe){.data = transfer->block.data,
                      .bytes = transfer->block.count * mscc_dtype_of(transfer->dtype)->size};
    if (transfer->direction == MSCC_SEND) {
        push(&matcher->pairs[transfer->peer].sends, posting);
        return MSCC_OK;
    }
    mscc_posting *message = take_match(&matcher->early, transfer->peer, transfer->tag);
    if (message) return deliver_early(matcher, posting, message);
    push(&matcher->receives, posting);
    return MSCC_OK;
}

/* Finds a place for the message that has begun to arrive: its receive, or else the heap, since the
 * message that is wanted may lie behind it. */
static mscc_status begin_arrival(mscc_matcher *matcher, int peer, mscc_envelope envelope) {
    const mscc_transfer send = {.block.count = envelope.count,
                                .dtype = (mscc_dtype)envelope.dtype,
                                .direction = MSCC_SEND,
                                .peer = peer,
                                .tag = envelope.tag};
    mscc_posting *place = take_match(&matcher->receives, peer, envelope.tag);
    const uint64_t number = messages_so_far(matcher, MSCC_RECV, peer);
    MSCC_TRY(place ? pair_up(matcher, place, &send, number)
                   : keep_early(matcher, &send, number, &place));
    matcher->pairs[peer].arriving = place;
    return MSCC_OK;
}

static mscc_status end_arrival(mscc_matcher *matcher, int peer) {
    mscc_posting *place = matcher->pairs[peer].arriving;
    matcher->pairs[peer].arriving = NULL;
    mscc_posting *receive =
        place->owner ? NULL : take_match(&matcher->receives, peer, place->transfer.tag);
    if (receive) return deliver_early(matcher, receive, place);
    push(place->owner ? &matcher->finished : &matcher->early, place);
    return MSCC_OK;
}

static mscc_status end_send(mscc_matcher *matcher, int peer, const mscc_ring *ring, bool *moved) {
    if (is_far(matcher, peer) && !mscc_ring_is_flushed(ring)) return MSCC_OK;
    push(&matcher->finished, mscc_queue_pop(&matcher->pairs[peer].sends));
    *moved = true;
    return MSCC_OK;
}

static bool is_wanted(const mscc_matcher *matcher, int peer) {
    const mscc_posting *receive = matcher->receives.first;
    while (receive && !could_be(receive->transfer.peer, peer)) receive = receive->next;
    return receive != NULL;
}

static mscc_status advance_one(mscc_matcher *matcher, mscc_direction direction, int peer,
                               bool *moved) {
    const bool sends = direction == MSCC_SEND;
    mscc_posting *posting =
        sends ? matcher->pairs[peer].sends.first : matcher->pairs[peer].arriving;
    mscc_ring *ring = NULL;
    if (posting || (!sends && is_wanted(matcher, peer)))
        MSCC_TRY(find_ring(matcher, direction, peer, &ring));
    if (!ring) return MSCC_OK;
    if (sends && mscc_stripe_is_done(&posting->stripe)) return end_send(matcher, peer, ring, moved);

    const uint32_t capacity = mscc_channel_capacity(matcher->comm, 0);
    mscc_ring_view view = {0};
    const uint64_t possible = mscc_ring_look(ring, capacity, direction, !posting, &view);
    if (possible == 0) return MSCC_OK;
    if (possible > capacity) {
        return mscc_fail(MSCC_ERR_SYSTEM, "the buffer shared with rank %d has been overwritten",
                         matcher->comm->members[peer].job_rank);
    }
    if (!posting) {
        MSCC_TRY(begin_arrival(matcher, peer, view.envelope));
        posting = matcher->pairs[peer].arriving;
    }
    const mscc_transfer *transfer = &posting->transfer;
    const mscc_envelope envelope = {transfer->block.count, transfer->dtype, transfer->tag};
    mscc_ring_move(ring, capacity, direction, &view, possible, envelope, &posting->stripe);
    tell_peer(matcher, direction, peer, ring, &view);
    *moved = true;
    if (!mscc_stripe_is_done(&posting->stripe)) return MSCC_OK;
    return sends ? end_send(matcher, peer, ring, moved) : end_arrival(matcher, peer);
}

mscc_status mscc_matcher_advance(mscc_matcher *matcher, bool *moved) {
    for (int peer = 0; peer < matcher->comm->size; peer++) {
        MSCC_TRY(advance_one(matcher, MSCC_SEND, peer, moved));
        MSCC_TRY(advance_one(matcher, MSCC_RECV, peer, moved));
    }
    return MSCC_OK;
}

bool mscc_matcher_has_sends(const mscc_matcher *matcher) {
    bool any = false;
    for (int peer = 0; peer < matcher->comm->size; peer++)
        any |= matcher->pairs[peer].sends.first != NULL;
    return any;
}

static void abandon(mscc_matcher *matcher, mscc_posting *posting, bool spoil) {
    if (!posting->owner) {
        drop_early(matcher, posting);
        return;
    }
    const uint8_t nan = mscc_dtype_of(posting->transfer.dtype)->nan;
    if (spoil && nan != 0 && posting->transfer.direction == MSCC_RECV &&
        posting->stripe.bytes != 0) {
        memset(posting->stripe.data, nan, posting->stripe.bytes);
    }
    push(&matcher->finished, posting);
}

void mscc_matcher_abandon(mscc_matcher *matcher, bool spoil) {
    mscc_posting *posting;
    for (int peer = 0; peer < matcher->comm->size; peer++) {
        while ((posting = mscc_queue_pop(&matcher->pairs[peer].sends)))
            abandon(matcher, posting, spoil);
        if (matcher->pairs[peer].arriving) abandon(matcher, matcher->pairs[peer].arriving, spoil);
        matcher->pairs[peer].arriving = NULL;
    }
    while ((posting = mscc_queue_pop(&matcher->receives))) abandon(matcher, posting, spoil);
    while ((posting = mscc_queue_pop(&matcher->early))) abandon(matcher, posting, spoil);
}

void mscc_matcher_release(mscc_matcher *matcher) {
    for (int peer = 0; peer < matcher->comm->size; peer++) {
        mscc_shm.release(&matcher->pairs[peer].segments[MSCC_SEND]);
        mscc_shm.release(&matcher->pairs[peer].segments[MSCC_RECV]);
    }
}
