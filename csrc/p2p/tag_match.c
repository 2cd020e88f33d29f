#include "p2p/tag_match.h"

#include <stdlib.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "internode/internode.h"
#include "kernels/p2p/net_ring.h"

/* ---- Links ----------------------------------------------------------------------------------- */

static bool is_remote(const mscc_matcher *matcher, int peer) {
    return matcher->comm->members[peer].local_rank < 0;
}

static mscc_status open_local(mscc_matcher *matcher, mscc_direction direction, int peer) {
    const mscc_p2p_link_spec spec = {.engine = MSCC_HOST,
                                     .peer = matcher->comm->members[peer].local_rank,
                                     .direction = direction,
                                     .transport = &mscc_shm};
    if (direction == MSCC_RECV && !mscc_p2p_link_exists(matcher->comm, &spec)) return MSCC_OK;
    return mscc_p2p_link_open(matcher->comm, &spec, &(uint32_t){0},
                              mscc_segment_of(matcher, direction, peer));
}

static mscc_status open_net(mscc_matcher *matcher, mscc_direction direction, int peer) {
    mscc_internode *internode = matcher->comm->internode;
    mscc_proxy_memory memory;
    matcher->reaches_net = true;
    if (direction == MSCC_RECV && !internode->remote.has_sent[peer]) return MSCC_OK;
    MSCC_TRY(mscc_proxy_pool(internode->proxy, MSCC_HOST, &memory));
    const mscc_pool_sizes sizes = mscc_pool_sizes_of(matcher->comm, MSCC_HOST);
    matcher->pool = mscc_pool_access_of(memory.base, &sizes, internode->runner.access.port,
                                        &internode->state.pool);
    mscc_segment_of(matcher, direction, peer)->base =
        (char *)mscc_rings_in_pool(memory.base, &sizes, peer);
    return MSCC_OK;
}

/* Senders make the links, so that a receive from any source costs nothing. `*ring` is NULL while
 * there is none. */
static mscc_status find_ring(mscc_matcher *matcher, mscc_direction direction, int peer,
                             mscc_ring **ring) {
    const mscc_segment *segment = mscc_segment_of(matcher, direction, peer);
    if (!segment->base)
        MSCC_TRY((is_remote(matcher, peer) ? open_net : open_local)(matcher, direction, peer));
    *ring = (mscc_ring *)segment->base;
    return MSCC_OK;
}

static void ring_doorbell(const mscc_comm *comm, int peer) {
    mscc_fence();
    mscc_host_ring(&comm->shm_headers[comm->members[peer].local_rank]->transfers_doorbell);
}

static mscc_net_ring net_ring_of(const mscc_matcher *matcher, int peer, mscc_ring *ring) {
    return (mscc_net_ring){&matcher->pool, ring, (uint32_t)peer, 0,
                           mscc_p2p_link_capacity(matcher->comm, 0)};
}

mscc_p2p_header mscc_header_at(const mscc_matcher *matcher, int peer, mscc_ring *ring,
                               uint64_t position) {
    const mscc_comm *comm = matcher->comm;
    if (is_remote(matcher, peer))
        return mscc_proxy_header_at(comm->internode->proxy, peer, position);
    const uint32_t offset = (uint32_t)(position % mscc_p2p_link_capacity(comm, 0));
    return *(const mscc_p2p_header *)mscc_ring_data(ring, offset);
}

uint64_t mscc_tags_queued_by(const mscc_matcher *matcher, int peer, const mscc_ring *ring) {
    return mscc_load_relaxed(&ring->end[is_remote(matcher, peer) ? MSCC_RECV : MSCC_SEND].queued);
}

/* As mscc_ring_look, for any peer. */
static uint64_t look(const mscc_matcher *matcher, mscc_direction direction, int peer,
                     mscc_ring *ring, bool between_messages, mscc_ring_view *view) {
    const mscc_net_ring net = net_ring_of(matcher, peer, ring);
    if (!is_remote(matcher, peer))
        return mscc_ring_look(ring, net.capacity, direction, between_messages, view);
    if (direction == MSCC_SEND) return mscc_net_ring_room(net);
    view->bytes[MSCC_RECV] = mscc_load_relaxed(&ring->end[MSCC_RECV].bytes);
    view->bytes[MSCC_SEND] = mscc_load_acquire(&ring->end[MSCC_RECV].theirs);
    const uint64_t arrived = view->bytes[MSCC_SEND] - view->bytes[MSCC_RECV];
    if (between_messages && arrived != 0)
        view->p2p_header = mscc_header_at(matcher, peer, ring, view->bytes[MSCC_RECV]);
    return arrived;
}

/* Follows a look. False if a link between nodes has no page for it yet. */
static bool move(const mscc_matcher *matcher, mscc_direction direction, int peer, mscc_ring *ring,
                 mscc_ring_view *view, uint64_t possible, mscc_posting *posting) {
    const mscc_transfer *transfer = &posting->transfer;
    const mscc_p2p_header header = {transfer->block.count, transfer->dtype, transfer->tag};
    const mscc_net_ring net = net_ring_of(matcher, peer, ring);
    if (!is_remote(matcher, peer)) {
        mscc_ring_move(ring, ring, net.capacity, direction, view, possible, header,
                       &posting->stripe);
        ring_doorbell(matcher->comm, peer);
        return true;
    }
    if (!mscc_net_ring_look(net, direction, &posting->stripe, view)) return false;
    mscc_net_ring_move(net, direction, view, header, &posting->stripe);
    return true;
}

/* Publishes the tags of queued sends, which the receiver reads in unexpected.c. */
static void show_queued_tags(const mscc_matcher *matcher, int peer, mscc_ring *ring) {
    uint64_t *shown = &ring->end[MSCC_SEND].queued;
    const uint64_t bits = matcher->pairs[peer].unbegun[MSCC_SEND].bits;
    if (mscc_load_relaxed(shown) == bits) return;
    mscc_store_relaxed(shown, bits);
    if (!is_remote(matcher, peer)) return ring_doorbell(matcher->comm, peer);
    mscc_tell_proxy(net_ring_of(matcher, peer, ring), MSCC_HAS_QUEUED, 0, bits);
}

/* ---- Pending transfers ----------------------------------------------------------------------- */

static void count_unbegun(mscc_matcher *matcher, const mscc_transfer *transfer, int change) {
    mscc_tag_filter_count(transfer->peer == MSCC_ANY_RANK
                              ? &matcher->from_any
                              : &matcher->pairs[transfer->peer].unbegun[transfer->direction],
                          transfer->tag, change);
}

static void add_pending(mscc_matcher *matcher, mscc_posting *posting) {
    posting->serial = ++matcher->serials;
    posting->older = matcher->newest;
    posting->newer = NULL;
    *(matcher->newest ? &matcher->newest->newer : &matcher->oldest) = posting;
    matcher->newest = posting;
}

static void finish(mscc_matcher *matcher, mscc_posting *posting) {
    *(posting->older ? &posting->older->newer : &matcher->oldest) = posting->newer;
    *(posting->newer ? &posting->newer->older : &matcher->newest) = posting->older;
    mscc_queue_push(&matcher->finished, posting);
}

static mscc_posting *older_of(mscc_posting *one, mscc_posting *other) {
    return !other || (one && one->serial < other->serial) ? one : other;
}

mscc_posting *mscc_receive_for(const mscc_matcher *matcher, int peer, int tag) {
    return older_of(mscc_tag_queues_first(&matcher->receives, peer, tag),
                    mscc_tag_queues_first(&matcher->receives, MSCC_ANY_RANK, tag));
}

static mscc_posting *take_receive(mscc_matcher *matcher, int peer, int tag) {
    mscc_posting *receive = mscc_receive_for(matcher, peer, tag);
    if (!receive) return NULL;
    mscc_tag_queues_remove(&matcher->receives, receive);
    count_unbegun(matcher, &receive->transfer, -1);
    return receive;
}

static mscc_posting *take_early(mscc_matcher *matcher, const mscc_transfer *receive) {
    const bool any = receive->peer == MSCC_ANY_RANK;
    const int end = any ? matcher->comm->size : receive->peer + 1;
    mscc_posting *message = NULL;
    for (int peer = any ? 0 : receive->peer; matcher->early.tree && peer < end; peer++)
        message = older_of(message, mscc_tag_queues_first(&matcher->early, peer, receive->tag));
    if (message) mscc_tag_queues_remove(&matcher->early, message);
    return message;
}

/* ---- Matching -------------------------------------------------------------------------------- */

/* Checks a receive against the send that it has been matched with, and tells it the sender. */
static mscc_status pair_up(mscc_matcher *matcher, mscc_posting *receive, const mscc_transfer *send,
                           uint64_t number) {
    mscc_transfer *ours = &receive->transfer;
    if (ours->block.count != send->block.count || ours->dtype != send->dtype)
        return mscc_describe_transfers(matcher, MSCC_FAULT_MISMATCH, ours, send, number);
    ours->peer = send->peer;
    if (ours->sender) *ours->sender = send->peer;
    mscc_backlog_on_served(matcher, 0);
    return MSCC_OK;
}

/* Makes room on the heap for a message that no receive has asked for. */
static mscc_status keep_early(mscc_matcher *matcher, const mscc_transfer *send, uint64_t number,
                              mscc_posting **target) {
    const uint64_t room = (uint64_t)matcher->comm->settings.early_bytes - matcher->early_bytes;
    size_t bytes = 0;
    if (__builtin_mul_overflow(send->block.count, mscc_dtype_of(send->dtype)->size, &bytes) ||
        bytes > room || room - bytes < sizeof **target) {
        return mscc_fail(MSCC_ERR_SYSTEM,
                         "cannot keep a message of %zu elements with tag %d from rank %d until it "
                         "is wanted; post its receive earlier, or raise MSCC_EARLY_BYTES",
                         send->block.count, send->tag,
                         matcher->comm->members[send->peer].global_rank);
    }
    mscc_posting *made = malloc(sizeof *made + bytes);
    if (!made) return mscc_fail_errno("keep a message that came before its receive");
    *made = (mscc_posting){.transfer = *send,
                           .stripe = {.data = (char *)(made + 1), .bytes = bytes},
                           .serial = ++matcher->serials,
                           .number = number};
    matcher->early_bytes += sizeof *made + bytes;
    *target = made;
    return MSCC_OK;
}

static void drop_early(mscc_matcher *matcher, mscc_posting *message) {
    matcher->early_bytes -= sizeof *message + message->stripe.bytes;
    mscc_backlog_on_served(matcher, sizeof *message + message->stripe.bytes);
    free(message);
}

static mscc_status deliver_early(mscc_matcher *matcher, mscc_posting *receive,
                                 mscc_posting *message) {
    const mscc_status status = pair_up(matcher, receive, &message->transfer, message->number);
    if (status == MSCC_OK) {
        if (receive->stripe.bytes != 0)
            memcpy(receive->stripe.data, message->stripe.data, receive->stripe.bytes);
        finish(matcher, receive);
    }
    drop_early(matcher, message);
    return status;
}

mscc_status mscc_matcher_post(mscc_matcher *matcher, mscc_posting *posting) {
    const mscc_transfer *transfer = &posting->transfer;
    posting->stripe =
        (mscc_stripe){.data = transfer->block.data, .bytes = mscc_bytes_of_transfer(transfer)};
    add_pending(matcher, posting);
    if (transfer->direction == MSCC_SEND) {
        mscc_queue_push(&matcher->pairs[transfer->peer].sends, posting);
    } else {
        mscc_posting *message = take_early(matcher, transfer);
        if (message) return deliver_early(matcher, posting, message);
        MSCC_TRY(mscc_tag_queues_push(&matcher->receives, posting));
    }
    count_unbegun(matcher, transfer, 1);
    return MSCC_OK;
}

/* Finds a target for the message that has begun to arrive: its receive, or else perhaps the
 * heap. */
static mscc_status begin_arrival(mscc_matcher *matcher, int peer, mscc_ring *ring,
                                 const mscc_ring_view *view) {
    const mscc_transfer send = {.block.count = view->p2p_header.count,
                                .dtype = (mscc_dtype)view->p2p_header.dtype,
                                .direction = MSCC_SEND,
                                .peer = peer,
                                .tag = view->p2p_header.tag};
    mscc_posting *target = take_receive(matcher, peer, send.tag);
    if (!target && !mscc_backlog_admits(matcher, peer, ring, view)) return MSCC_OK;
    const uint64_t number = mscc_messages_so_far(matcher, MSCC_RECV, peer);
    MSCC_TRY(target ? pair_up(matcher, target, &send, number)
                    : keep_early(matcher, &send, number, &target));
    matcher->pairs[peer].arriving = target;
    return MSCC_OK;
}

static mscc_status end_arrival(mscc_matcher *matcher, int peer) {
    mscc_posting *target = matcher->pairs[peer].arriving;
    matcher->pairs[peer].arriving = NULL;
    if (target->batch) {
        finish(matcher, target);
        return MSCC_OK;
    }
    mscc_posting *receive = take_receive(matcher, peer, target->transfer.tag);
    if (receive) return deliver_early(matcher, receive, target);
    const mscc_status status = mscc_tag_queues_push(&matcher->early, target);
    if (status != MSCC_OK) drop_early(matcher, target);
    return status;
}

static mscc_status end_send(mscc_matcher *matcher, int peer, const mscc_ring *ring, bool *moved) {
    if (is_remote(matcher, peer) && !mscc_ring_is_flushed(ring)) return MSCC_OK;
    finish(matcher, mscc_queue_pop(&matcher->pairs[peer].sends));
    *moved = true;
    return MSCC_OK;
}

bool mscc_matcher_has_pending(const mscc_matcher *matcher, int peer, mscc_direction direction) {
    const mscc_pairing *pair = &matcher->pairs[peer];
    if (direction == MSCC_SEND) return pair->sends.first != NULL;
    return pair->arriving || (pair->unbegun[MSCC_RECV].bits | matcher->from_any.bits) != 0;
}

static mscc_status advance_one(mscc_matcher *matcher, mscc_direction direction, int peer,
                               bool *moved) {
    const bool sends = direction == MSCC_SEND;
    mscc_pairing *pair = &matcher->pairs[peer];
    mscc_posting *posting = sends ? pair->sends.first : pair->arriving;
    mscc_ring *ring = NULL;
    if (mscc_matcher_has_pending(matcher, peer, direction))
        MSCC_TRY(find_ring(matcher, direction, peer, &ring));
    if (!ring) return MSCC_OK;
    if (sends && mscc_stripe_is_done(&posting->stripe)) return end_send(matcher, peer, ring, moved);

    const uint32_t capacity = mscc_p2p_link_capacity(matcher->comm, 0);
    mscc_ring_view view = {0};
    const uint64_t possible = look(matcher, direction, peer, ring, !posting, &view);
    if (possible == 0 && sends) show_queued_tags(matcher, peer, ring);
    if (possible == 0) return MSCC_OK;
    if (possible > capacity) {
        return mscc_fail(MSCC_ERR_SYSTEM, "the buffer shared with rank %d has been overwritten",
                         matcher->comm->members[peer].global_rank);
    }
    if (!posting) MSCC_TRY(begin_arrival(matcher, peer, ring, &view));
    if (!sends) posting = pair->arriving;
    if (!posting) return MSCC_OK;

    const bool begins = posting->stripe.done == 0;
    if (!move(matcher, direction, peer, ring, &view, possible, posting)) return MSCC_OK;
    if (sends && begins) count_unbegun(matcher, &posting->transfer, -1);
    if (sends && mscc_load_relaxed(&ring->end[MSCC_SEND].queued) != 0)
        show_queued_tags(matcher, peer, ring);
    *moved = true;
    matcher->oldest_moved =
        MSCC_MIN_OF(matcher->oldest_moved, posting->batch ? posting->batch->serial : 0);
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

/* ---- Teardown -------------------------------------------------------------------------------- */

void mscc_matcher_abandon(mscc_matcher *matcher, bool fill_nan) {
    mscc_posting *posting;
    while (mscc_tag_queues_pop_any(&matcher->receives)) continue;
    while ((posting = mscc_tag_queues_pop_any(&matcher->early))) drop_early(matcher, posting);
    matcher->from_any = (mscc_tag_filter){0};
    for (mscc_pairing *pair = matcher->pairs; pair < matcher->pairs + matcher->comm->size; pair++) {
        if (pair->arriving && !pair->arriving->batch) drop_early(matcher, pair->arriving);
        pair->arriving = NULL;
        pair->sends = (mscc_queue){0};
        if (pair->unbegun[MSCC_SEND].bits | pair->unbegun[MSCC_RECV].bits)
            memset(pair->unbegun, 0, sizeof pair->unbegun);
    }
    while ((posting = matcher->oldest)) {
        const uint8_t nan = fill_nan ? mscc_dtype_of(posting->transfer.dtype)->nan : 0;
        if (nan != 0 && posting->transfer.direction == MSCC_RECV && posting->stripe.bytes != 0)
            memset(posting->stripe.data, nan, posting->stripe.bytes);
        finish(matcher, posting);
    }
}

void mscc_matcher_release(mscc_matcher *matcher) {
    for (int peer = 0; peer < matcher->comm->size; peer++) {
        mscc_shm.release(&matcher->pairs[peer].segments[MSCC_SEND]);
        mscc_shm.release(&matcher->pairs[peer].segments[MSCC_RECV]);
    }
}
