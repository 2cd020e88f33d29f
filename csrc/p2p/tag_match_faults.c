/* Decides when a pending send or receive on the host has waited in vain. */
#include "base/activity.h"
#include "comm/waits.h"
#include "internode/internode.h"
#include "p2p/tag_match.h"

#define LOOK_EVERY (10 * MSCC_MS)

/* The ring counts a send to another node while that still waits to leave it. */
uint64_t mscc_messages_so_far(const mscc_matcher *matcher, mscc_direction direction, int peer) {
    const mscc_ring *ring = (const mscc_ring *)mscc_segment_of(matcher, direction, peer)->base;
    const mscc_posting *send = direction == MSCC_SEND ? matcher->pairs[peer].sends.first : NULL;
    const bool is_flushing = send && mscc_stripe_is_done(&send->stripe);
    return ring ? mscc_load_relaxed(&ring->end[direction].messages) - is_flushing : 0;
}

mscc_status mscc_describe_transfers(const mscc_matcher *matcher, mscc_fault_kind kind,
                                    const mscc_transfer *ours, const mscc_transfer *theirs,
                                    uint64_t number) {
    const mscc_fault fault = {.kind = kind,
                              .number = number,
                              .ours = mscc_transfer_signature(ours),
                              .theirs = mscc_transfer_signature(theirs),
                              .peer = (uint32_t)theirs->peer};
    mscc_lock();
    const mscc_status status = mscc_describe_fault(matcher->comm, &fault, MSCC_HOST);
    mscc_unlock();
    return status;
}

/* Orders ranks for blame. One that we had no control link to may be unreachable only because it has
 * left. */
static int guilt_of(const mscc_comm *comm, int rank) {
    static const int guilt[] = {[MSCC_IS_OUT_OF_REACH] = 1,
                                [MSCC_HAS_ABORTED] = 2,
                                [MSCC_HAS_ABORTED_AND_EXITED] = 2,
                                [MSCC_HAS_DIED] = 3};
    return guilt[comm->members[rank].presence];
}

/* The ranks that could complete a transfer. */
typedef struct prospects {
    mscc_ranks ranks;
    int present;
    int blamed; /* if none is present; -1 if there are no ranks */
} prospects;

/* Whether more of the message from a rank on another node has come, but has no page yet. */
static bool awaits_own_proxy(const mscc_matcher *matcher, const mscc_transfer *transfer, int rank) {
    const mscc_ring *ring = (const mscc_ring *)mscc_segment_of(matcher, MSCC_RECV, rank)->base;
    return transfer->direction == MSCC_RECV && matcher->pairs[rank].arriving &&
           mscc_load_relaxed(&ring->end[MSCC_RECV].theirs) >
               mscc_load_relaxed(&ring->end[MSCC_RECV].bytes);
}

static prospects prospects_of(const mscc_matcher *matcher, const mscc_transfer *transfer,
                              int gone) {
    const mscc_comm *comm = matcher->comm;
    const bool any = transfer->peer == MSCC_ANY_RANK;
    const int needed = mscc_matching_class(MSCC_HOST, (int)transfer->direction);
    prospects found = {.blamed = -1};
    for (int rank = any ? 0 : transfer->peer; rank < (any ? comm->size : transfer->peer + 1);
         rank++) {
        if (any && rank == comm->rank) continue;
        const int gone_as = comm->members[rank].gone_as[needed];
        found.present +=
            gone_as == 0 || gone_as > gone || awaits_own_proxy(matcher, transfer, rank);
        mscc_ranks_add(&found.ranks, rank);
        if (found.blamed < 0 || guilt_of(comm, rank) > guilt_of(comm, found.blamed))
            found.blamed = rank;
    }
    return found;
}

static void ask_remote_ranks(mscc_matcher *matcher, mscc_ranks ranks, int64_t now) {
    MSCC_FOR_LISTED (rank, ranks) {
        if (matcher->comm->members[*rank].local_rank >= 0 || matcher->pairs[*rank].asked_at == now)
            continue;
        matcher->pairs[*rank].asked_at = now;
        mscc_lock();
        mscc_remote_ask(matcher->comm, *rank);
        mscc_unlock();
    }
}

/* Whoever closes the communicator waits for its sends, and gives its receives up in a moment. */
static mscc_interest interest_in(const mscc_matcher *matcher, const mscc_posting *posting) {
    const mscc_comm *comm = matcher->comm;
    if (comm->draining != 0 ||
        (comm->closing_since != 0 && posting->transfer.direction == MSCC_SEND))
        return MSCC_AWAITED;
    return __atomic_load_n(posting->batch->interest, __ATOMIC_RELAXED);
}

/* A batch may be queued behind earlier ones, so their progress is its own. */
static int64_t time_blocked(const mscc_matcher *matcher, mscc_batch_terms *batch,
                            mscc_interest interest, int64_t now) {
    if (batch->blocked_since == 0 || matcher->oldest_moved <= batch->serial)
        batch->blocked_since = now;
    const int64_t active_at = interest == MSCC_MAYBE_AWAITED ? batch->thread->at : 0;
    return now - MSCC_MAX_OF(batch->blocked_since, active_at);
}

/* Whether nobody waits for a receive whose sender has left. */
static bool is_unused(const mscc_comm *comm, mscc_batch_terms *batch, mscc_interest interest) {
    if (interest != MSCC_POLLED) return interest == MSCC_NOT_AWAITED;
    __atomic_compare_exchange_n(batch->interest, &interest, MSCC_NOT_AWAITED, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return !mscc_polls_are_a_wait(&batch->polls, comm->recorder);
}

static mscc_status judge(mscc_matcher *matcher, const mscc_posting *posting, mscc_interest interest,
                         int gone, int64_t now) {
    mscc_comm *comm = matcher->comm;
    const mscc_transfer *transfer = &posting->transfer;
    const prospects from = prospects_of(matcher, transfer, gone);
    const uint64_t number =
        from.blamed < 0 ? 0 : mscc_messages_so_far(matcher, transfer->direction, from.blamed);
    if (from.ranks.count != 0 && from.present == 0) {
        if (transfer->direction == MSCC_RECV && guilt_of(comm, from.blamed) <= 1 &&
            is_unused(comm, posting->batch, interest))
            return MSCC_OK;
        mscc_transfer theirs = *transfer;
        theirs.peer = from.blamed;
        return mscc_describe_transfers(matcher, MSCC_FAULT_GONE, transfer, &theirs, number);
    }
    if (comm->internode && from.ranks.count <= MSCC_MAX_RANKS)
        ask_remote_ranks(matcher, from.ranks, now);
    if (interest == MSCC_NOT_AWAITED || interest == MSCC_POLLED) {
        posting->batch->unawaited_at = now;
        posting->batch->blocked_since = 0;
        return MSCC_OK;
    }
    const int64_t timeout_ms = mscc_timeout_of(comm, posting->batch->timeout_ms);
    const bool interrupted = mscc_is_interrupted(posting->batch->unawaited_at);
    /* The group's timeout starts again when a wait with a limit of its own has ended. */
    if (posting->batch->had_own_limit && interest != MSCC_AWAITED_A_WHILE)
        posting->batch->blocked_since = 0;
    posting->batch->had_own_limit = interest == MSCC_AWAITED_A_WHILE;
    const int64_t blocked_for = time_blocked(matcher, posting->batch, interest, now);
    const mscc_stalled_call wait = {MSCC_HOST, mscc_transfer_signature(transfer).kind, number,
                                    from.ranks};
    if (matcher->waits_noted++ < MSCC_OPEN_WAITS / 2) {
        mscc_lock();
        mscc_note_wait(comm, posting, wait, now - blocked_for);
        mscc_unlock();
    }
    if (!interrupted && (interest == MSCC_AWAITED_A_WHILE || blocked_for / MSCC_MS < timeout_ms))
        return MSCC_OK;
    mscc_lock();
    const mscc_status status = interrupted ? mscc_describe_interrupt(comm, wait)
                                           : mscc_describe_time_out(comm, wait, timeout_ms);
    mscc_unlock();
    return status;
}

/* However many transfers are pending, looking takes at most a tenth of the time. */
mscc_status mscc_matcher_look_for_faults(mscc_matcher *matcher, int gone) {
    const int64_t now = mscc_now();
    if (now < matcher->next_look) return MSCC_OK;
    bool awaits_a_receive = false;
    matcher->waits_noted = 0;
    for (const mscc_posting *posting = matcher->oldest; posting; posting = posting->newer) {
        const mscc_interest interest = interest_in(matcher, posting);
        awaits_a_receive |=
            posting->transfer.direction == MSCC_RECV && interest != MSCC_NOT_AWAITED;
        MSCC_TRY(judge(matcher, posting, interest, gone, now));
    }
    mscc_backlog_on_look(matcher, awaits_a_receive, now);
    matcher->oldest_moved = UINT64_MAX;
    matcher->next_look = now + MSCC_MAX_OF(LOOK_EVERY, 10 * (mscc_now() - now));
    return MSCC_OK;
}
