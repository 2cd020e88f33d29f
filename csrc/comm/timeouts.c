
#include <string.h>

#include "base/activity.h"
#include "comm/fault_state.h"
#include "comm/oob.h"
#include "comm/remote_status.h"
#include "comm/watchdog.h"
#include "select/signature.h"

#define ROLL_CALL_TAKES (600 * MSCC_MS)

/* In a roll call every rank that waits connects to every other. */
enum { LARGEST_ROLL_CALL = 256 };

static bool is_barrier(mscc_stalled_call wait) {
    return mscc_unpack_kind(wait.kind).operation == MSCC_OP_BARRIER;
}

/* A barrier on the GPU may be paired with one on the host that has a timeout of its own. */
static int64_t time_out_of(const mscc_comm *comm, const mscc_watchdog_entry *watch,
                           mscc_stalled_call wait) {
    int64_t own_ms = watch->timeout_ms;
    for (const mscc_watchdog_entry *other = comm->faults->watches; other && is_barrier(wait);
         other = other->next) {
        if (other->engine == MSCC_HOST) own_ms = other->timeout_ms;
    }
    return mscc_timeout_of(comm, own_ms);
}

/* True only if the peer's flight recorder proves it, which it cannot once the group has been
 * captured. */
static bool has_yet_to_enter(const mscc_comm *comm, int peer, mscc_stalled_call wait) {
    const mscc_member *member = &comm->members[peer];
    mscc_entry entries[MSCC_FLIGHT_RECORDER_ENTRIES];
    const int count = mscc_flight_recorder_read(mscc_link_flight_recorder(member->link), entries,
                                                MSCC_FLIGHT_RECORDER_ENTRIES);
    for (const mscc_entry *entry = entries; entry < entries + count; entry++) {
        const unsigned operation = mscc_unpack_kind(entry->kind).operation;
        if (strcmp(entry->group, comm->name) != 0 || entry->rank != member->global_rank) continue;
        if (operation == MSCC_OP_CREATE) return true;
        if (entry->engine != wait.engine || mscc_is_transfer(operation)) continue;
        return entry->number != 0 && entry->number <= wait.number;
    }
    return false;
}

/* The same over several nodes, for any call that we have made. What we have heard is a moment old,
 * but a call that all had entered by then would not still be waiting. */
static bool holds_up_a_call(const mscc_comm *comm, int peer, mscc_stalled_call wait, int64_t now) {
    const mscc_status_reply *status_reply = mscc_remote_status_reply(comm, peer);
    return status_reply && now - mscc_first_loss_at(comm) >= MSCC_CAUSE_WITHIN &&
           status_reply->entered[wait.engine] != 0 &&
           status_reply->entered[wait.engine] < comm->remote->entered[wait.engine];
}

/* A kernel notices only the loss of a rank that it waits for. But if some rank has yet to enter the
 * collective, no rank can have finished it, so any lost rank makes it fail. */
static void judge_loss(mscc_comm *comm, mscc_stalled_call wait, int64_t now) {
    bool unfinished = false;
    MSCC_FOR_LISTED (peer, wait.absent) {
        unfinished |= comm->remote ? holds_up_a_call(comm, *peer, wait, now)
                                   : has_yet_to_enter(comm, *peer, wait);
    }
    if (!unfinished || mscc_is_pairwise(wait.kind)) return;
    const mscc_fault fault = {.kind = MSCC_FAULT_GONE,
                              .number = wait.number,
                              .ours.kind = wait.kind,
                              .peer = (uint32_t)comm->faults->lost};
    mscc_watchdog_fail(comm, mscc_describe_fault(comm, &fault, wait.engine));
}

static bool is_on_gpu_instead(const mscc_comm *comm, int peer) {
    const mscc_status_reply *status_reply =
        comm->remote ? mscc_remote_status_reply(comm, peer) : NULL;
    return status_reply && status_reply->own[MSCC_CUDA] != 1 &&
           comm->remote->entered[MSCC_CUDA] == 1 &&
           status_reply->own[MSCC_HOST] < comm->remote->entered[MSCC_HOST];
}

/* No header can show that a peer is in its first CUDA collective while we are in a host barrier,
 * but the OOB payload that begins that call's set-up is then unread in our queue. A peer on another
 * node says so in its status reply. */
static void judge_barrier(mscc_comm *comm, mscc_stalled_call wait, int64_t now) {
    if (wait.engine != MSCC_HOST || !is_barrier(wait)) return;
    MSCC_FOR_LISTED (peer, wait.absent) {
        if (!mscc_oob_has_waited(comm, *peer, MSCC_OOB_CUDA, now - MSCC_CAUSE_WITHIN) &&
            !is_on_gpu_instead(comm, *peer))
            continue;
        mscc_watchdog_fail(comm, mscc_describe_early_gpu_call(comm, wait, *peer));
    }
}

/* Waiting teams keep setting their marks and we keep clearing them, so a mark is always fresh.
 * False if there is none. */
static bool read_marks(mscc_watchdog_entry *watch, int64_t now) {
    bool waiting = false;
    for (int local_rank = 0; local_rank < watch->local_ranks; local_rank++) {
        uint64_t *mark = &watch->status_block->awaited[local_rank];
        const uint64_t call = __atomic_load_n(mark, __ATOMIC_ACQUIRE);
        if (call == 0) continue;
        __atomic_store_n(mark, 0, __ATOMIC_RELAXED);
        if (call > watch->stalled_call) {
            watch->stalled_call = call;
            watch->stalled_since = watch->progressed_at = now;
            memset(watch->sighted, 0, sizeof watch->sighted);
        }
        if (call == watch->stalled_call || watch->for_channels) watch->sighted[local_rank] = now;
        waiting = true;
    }
    if (waiting && __atomic_exchange_n(&watch->status_block->progressed, 0, __ATOMIC_RELAXED) != 0)
        watch->progressed_at = now;
    return waiting;
}

/* A transfer may stand for as long as its thread goes on with other calls. */
static int64_t blocked_since(const mscc_watchdog_entry *watch) {
    const mscc_activity *thread = watch->thread;
    return MSCC_MAX_OF(watch->progressed_at, thread ? thread->at : 0);
}

static void query_absent(mscc_comm *comm, const mscc_watchdog_entry *watch, mscc_stalled_call wait,
                         int64_t now) {
    mscc_watchdog_inform(comm, watch);
    MSCC_FOR_LISTED (peer, wait.absent) {
        mscc_remote_watch(comm, *peer);
        if (now != watch->stalled_since) mscc_remote_ask(comm, *peer);
    }
    if (wait.absent.count == 0 || mscc_is_pairwise(wait.kind)) return;
    comm->faults->held_up_by = wait.absent.of[0];
    comm->faults->held_up_at = now;
}

static bool has_roll_call(const mscc_comm *comm, mscc_stalled_call wait) {
    return comm->remote && !comm->creation && comm->size <= LARGEST_ROLL_CALL &&
           !mscc_is_pairwise(wait.kind);
}

/* The ranks that do not answer or have not made the call, or else those that `wait` has. A GPU may
 * be some calls behind its host, so there only the ranks furthest behind are known not to have. */
static mscc_ranks call_roll(const mscc_comm *comm, mscc_stalled_call wait) {
    uint64_t entered[LARGEST_ROLL_CALL], needed = comm->remote->entered[wait.engine];
    const int size = comm->size;
    for (int peer = 0; peer < size; peer++) {
        const mscc_status_reply *status_reply = mscc_remote_status_reply(comm, peer);
        entered[peer] = status_reply ? status_reply->own[wait.engine] : 0;
        if (wait.engine == MSCC_CUDA && entered[peer] != 0)
            needed = MSCC_MIN_OF(needed, entered[peer] + 1);
    }
    mscc_ranks absent = {0};
    for (int peer = 0; peer < size; peer++) {
        const bool behind = entered[peer] != 0 && entered[peer] < needed;
        const bool here = comm->members[peer].presence == MSCC_IS_HERE;
        if (behind || (here && mscc_remote_is_silent(comm, peer))) mscc_ranks_add(&absent, peer);
    }
    return absent.count != 0 ? absent : wait.absent;
}

void mscc_judge_stall(mscc_comm *comm, mscc_watchdog_entry *watch, int64_t now) {
    if (!read_marks(watch, now)) return;
    mscc_ranks absent = {0};
    for (int local_rank = 0; local_rank < watch->local_ranks; local_rank++) {
        const int peer = mscc_watched_rank(comm, watch, (uint32_t)local_rank);
        if (now - watch->sighted[local_rank] < MSCC_STILL_WAITING && peer != comm->rank)
            mscc_ranks_add(&absent, peer);
    }
    const uint32_t kind =
        (uint32_t)__atomic_load_n(&watch->status_block->waiting_kind, __ATOMIC_RELAXED);
    mscc_stalled_call wait = {watch->engine, kind, watch->stalled_call - 1, absent};
    const int64_t timeout_ms = time_out_of(comm, watch, wait);
    /* A rank on the late rank's own node can say more, so let it time out first. */
    const int64_t grace = watch->has_partners ? MSCC_CAUSE_WITHIN : 0;
    if (comm->remote) query_absent(comm, watch, wait, now);
    const uint64_t ticket = __atomic_load_n(&watch->status_block->waiting_ticket, __ATOMIC_RELAXED);
    if (watch->kind != MSCC_RECV || !mscc_is_unused_receive(watch, ticket))
        mscc_note_wait(comm, watch, wait, blocked_since(watch));
    const int64_t blocked_for = now - blocked_since(watch);
    const bool is_due = (blocked_for + ROLL_CALL_TAKES) / MSCC_MS >= timeout_ms;
    for (int peer = 0; is_due && has_roll_call(comm, wait) && peer < comm->size; peer++) {
        if (peer != comm->rank) mscc_remote_ask(comm, peer);
    }
    if (mscc_is_interrupted(watch->stalled_since)) {
        mscc_watchdog_fail(comm, mscc_describe_interrupt(comm, wait));
    } else if ((blocked_for - grace) / MSCC_MS >= timeout_ms) {
        if (has_roll_call(comm, wait)) wait.absent = call_roll(comm, wait);
        mscc_watchdog_fail(comm, mscc_describe_time_out(comm, wait, timeout_ms));
    } else if (now - watch->stalled_since >= MSCC_CAUSE_WITHIN) {
        if (mscc_first_loss_at(comm) != 0) judge_loss(comm, wait, now);
        judge_barrier(comm, wait, now);
    }
}

static bool has_awaited(const mscc_comm *comm, const mscc_watchdog_entry *watch, uint64_t process,
                        int64_t since) {
    for (int local_rank = 0; watch->engine == MSCC_CUDA && local_rank < watch->local_ranks;
         local_rank++) {
        if (watch->sighted[local_rank] <= since) continue;
        const int peer = mscc_watched_rank(comm, watch, (uint32_t)local_rank);
        if (process == 0 || mscc_link_leads_to(comm->members[peer].link, process)) return true;
    }
    return false;
}

bool mscc_gpu_has_awaited(uint64_t process, int64_t since) {
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        for (const mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next) {
            if (has_awaited(comm, watch, process, since)) return true;
        }
    }
    return false;
}

/* The wait was last seen at most two ticks ago, and not for the first time. */
bool mscc_gpu_is_stalled(int64_t nanoseconds) {
    const int64_t recently = mscc_now() - 45 * MSCC_MS;
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        for (const mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next) {
            if (has_awaited(comm, watch, 0,
                            MSCC_MAX_OF(recently, watch->stalled_since + nanoseconds)))
                return true;
        }
    }
    return false;
}
