#include "comm/watchdog.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "comm/error_text.h"
#include "comm/fault_state.h"
#include "comm/remote_status.h"
#include "comm/shrinking.h"
#include "comm/stream_holds.h"

enum { CALLS_PRINTED = 16 };
/* Each departure floods the group, and a whole job may end. */
enum { MOST_TOLD = MSCC_MAX_RANKS, MOST_LOSSES_TOLD = 512 };

static bool is_exiting, has_told_a_loss;
static void (*_Atomic observer)(mscc_notice);
static _Thread_local bool works_for_kernels;

/* A receive that nobody has waited for may end with its sender's group, or with ours. */
static bool is_harmless(const mscc_comm *comm, const mscc_watchdog_entry *watch) {
    const mscc_fault *fault = &watch->status_block->fault;
    if (!mscc_is_unused_receive(watch, __atomic_load_n(&fault->ticket, __ATOMIC_RELAXED)))
        return false;
    const mscc_presence sender = comm->members[mscc_watched_rank(comm, watch, 0)].presence;
    return watch->cancelled ||
           (__atomic_load_n(&fault->kind, __ATOMIC_RELAXED) == MSCC_FAULT_GONE &&
            (sender == MSCC_IS_HERE || mscc_left_in_order(sender)));
}

/* The first entry whose teams have given up. */
static const mscc_watchdog_entry *first_faulted(const mscc_comm *comm) {
    const mscc_watchdog_entry *watch = comm->faults->watches;
    while (watch && (!mscc_has_fault(watch) || is_harmless(comm, watch))) watch = watch->next;
    return watch;
}

int mscc_watched_rank(const mscc_comm *comm, const mscc_watchdog_entry *watch,
                      uint32_t local_rank) {
    const uint64_t *rank = &watch->status_block->ranks[local_rank % MSCC_MAX_RANKS];
    return (int)(__atomic_load_n(rank, __ATOMIC_RELAXED) % (uint64_t)comm->size);
}

void mscc_watchdog_inform(const mscc_comm *comm, const mscc_watchdog_entry *watch) {
    mscc_status_block *status_block = watch->status_block;
    uint32_t gone = 0;
    __atomic_store_n(&status_block->abort, comm->status != MSCC_OK || watch->cancelled,
                     __ATOMIC_RELAXED);
    for (int local_rank = 0; local_rank < watch->local_ranks && comm->gone != 0; local_rank++) {
        const int rank = mscc_watched_rank(comm, watch, (uint32_t)local_rank);
        const mscc_member *member = &comm->members[rank];
        if (member->gone_as[mscc_matching_class(watch->engine, watch->kind)] == 0) continue;
        if (watch->for_channels &&
            (member->net_connections > 0 || member->presence == MSCC_IS_HERE))
            continue;
        gone |= 1u << local_rank;
        __atomic_store_n(&status_block->gone_ranks[local_rank], (uint64_t)rank + 1,
                         __ATOMIC_RELEASE);
    }
    if (!watch->has_partners) __atomic_store_n(&status_block->gone, gone, __ATOMIC_RELEASE);
}

static void inform_teams(mscc_comm *comm) {
    for (const mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next)
        mscc_watchdog_inform(comm, watch);
    mscc_announce_news();
}

static void print_comm_error(const mscc_comm *comm) {
    mscc_text *calls = MSCC_TEXT(CALLS_PRINTED * 180);
    mscc_say_recent_calls(calls, CALLS_PRINTED);
    mscc_log(MSCC_LOG_ERROR, "%s", comm->faults->error);
    if (calls->length != 0) mscc_log(MSCC_LOG_ERROR, "recent calls, oldest first:%s", calls->at);
}

void mscc_set_observer(void (*function)(mscc_notice)) {
    observer = function;
}

void mscc_tell_observer(mscc_notice notice) {
    void (*const function)(mscc_notice) = observer;
    if (function) function(notice);
}

/* Survivors must agree on who is lost, though only some may have seen it. */
static void tell_loss(mscc_comm *comm, int peer) {
    if (comm->faults->losses_told++ < MOST_LOSSES_TOLD)
        mscc_comm_send_to_all(comm, &(mscc_message){.kind = MSCC_LOST, .lost = (uint64_t)peer}, -1);
}

/* In a group that works, the ranks that leave are no news to anybody. */
void mscc_watchdog_on_loss(mscc_comm *comm, int peer) {
    if (comm->members[peer].is_lost || peer == comm->rank) return;
    comm->members[peer].is_lost = true;
    if (comm->status != MSCC_OK) tell_loss(comm, peer);
}

static bool record(mscc_comm *comm, mscc_status status, const char *text) {
    if (comm->status != MSCC_OK) return false;
    snprintf(comm->faults->error, sizeof comm->faults->error, "%s", text);
    comm->faults->interrupted = comm->faults->collected =
        status == MSCC_ERR_INTERRUPTED; /* as the program asked */
    comm->status = status;
    inform_teams(comm);
    for (int peer = 0; peer < comm->size; peer++) {
        if (comm->members[peer].is_lost) tell_loss(comm, peer);
    }
    if (status == MSCC_ERR_ABORTED) return true;
    print_comm_error(comm);
    mscc_tell_observer(MSCC_COMM_HAS_FAILED);
    return true;
}

static void broadcast_comm_error(mscc_comm *comm) {
    mscc_message message = mscc_message_of_comm_error(comm, MSCC_COMM_ERROR);
    mscc_comm_send_to_all(comm, &message, -1);
}

void mscc_watchdog_fail(mscc_comm *comm, mscc_status status) {
    if (status == MSCC_ERR_SYSTEM || status == MSCC_ERR_CUDA) {
        mscc_set_error("rank %d: %s", mscc_own_global_rank(comm), mscc_last_error());
    }
    if (status == MSCC_ERR_TIMEOUT && comm->status == MSCC_OK) mscc_ask_for_stacks(comm);
    if (record(comm, status, mscc_last_error())) broadcast_comm_error(comm);
}

void mscc_watchdog_on_comm_error(mscc_comm *comm, const mscc_comm_error *error) {
    const bool interrupted = error->status == MSCC_ERR_INTERRUPTED;
    if (!record(comm, interrupted ? MSCC_ERR_PEER : (mscc_status)error->status, error->text))
        return;
    comm->faults->interrupted = interrupted;
    /* The rank that failed has links to only some ranks of other nodes, so pass it on. */
    mscc_message message = {.kind = MSCC_COMM_ERROR, .error = *error};
    if (comm->remote) mscc_comm_send_to_all(comm, &message, -1);
}

void mscc_watchdog_on_finished(mscc_comm *comm, int peer, uint32_t classes) {
    bool is_news = false;
    for (int i = 0; i < MSCC_CALL_CLASSES; i++) {
        if (!(classes >> i & 1) || comm->members[peer].gone_as[i] != 0) continue;
        comm->members[peer].gone_as[i] = comm->gone + 1;
        is_news = true;
    }
    comm->gone += is_news;
    if (is_news) inform_teams(comm);
}

void mscc_watchdog_on_gone(mscc_comm *comm, int peer) {
    mscc_watchdog_on_finished(comm, peer, UINT32_MAX);
    inform_teams(comm);
}

static void tell_other_nodes(mscc_comm *comm, int peer, mscc_presence presence, int *told) {
    mscc_message message = {.kind = MSCC_DEPARTURE, .departure = {(uint32_t)peer, presence}};
    if (comm->remote && (*told)++ < MOST_TOLD) mscc_comm_send_to_all(comm, &message, -1);
}

/* For the groups that are yet to be made. A rank that has only aborted may still join those. Only
 * the whole job's notes are read, but a child becomes the whole job only once it is created. */
static void note_departure(mscc_comm *comm, int peer, mscc_presence presence) {
    if (comm->members[peer].departure_kind != MSCC_IS_HERE ||
        !(mscc_left_in_order(presence) || presence == MSCC_HAS_ABORTED_AND_EXITED)) {
        return;
    }
    comm->members[peer].departure_kind = presence;
    if (comm->scope == MSCC_WHOLE_JOB)
        tell_other_nodes(comm, peer, presence, &comm->faults->departures_told);
}

/* A rank that left may have sent us messages that are still on their way, so only its own word
 * makes it gone. */
void mscc_watchdog_on_report(mscc_comm *comm, mscc_departure departure) {
    const int peer = (int)departure.rank;
    if (departure.presence == MSCC_HAS_DIED && comm->members[peer].local_rank < 0)
        mscc_watchdog_on_departure(comm, peer, MSCC_HAS_DIED);
    note_departure(comm, peer, (mscc_presence)departure.presence);
}

/* A survivor may abort a group, or destroy one that has failed. It then closes the links that it
 * has opened, and those that we have opened only by ending. */
static bool is_loss(const mscc_comm *comm, const mscc_member *member, mscc_presence presence) {
    if (member->presence != MSCC_IS_HERE)
        return member->link && mscc_link_is_lost(member->link) && mscc_link_is_ours(member->link);
    return presence == MSCC_HAS_LEFT ? comm->status == MSCC_OK : !mscc_may_be_back(presence);
}

void mscc_watchdog_on_departure(mscc_comm *comm, int peer, mscc_presence presence) {
    mscc_member *member = &comm->members[peer];
    if (is_loss(comm, member, presence)) mscc_watchdog_on_loss(comm, peer);
    if (member->presence != MSCC_IS_HERE) return;
    if (presence == MSCC_IS_OUT_OF_REACH && mscc_departure_of(comm, peer) != MSCC_IS_HERE)
        presence = mscc_departure_of(comm, peer);
    member->presence = presence;
    if (!mscc_left_in_order(presence)) {
        if (mscc_first_loss_at(comm) == 0) comm->faults->lost = peer;
        member->lost_at = mscc_now();
    }
    if (presence == MSCC_HAS_DIED)
        tell_other_nodes(comm, peer, presence, &comm->faults->deaths_told);
    note_departure(comm, peer, presence);
    if (member->local_rank < 0 && comm->remote && comm->remote->proxy) {
        comm->remote->on_departure(comm->remote->proxy);
    } else {
        mscc_watchdog_on_gone(comm, peer);
    }
}

/* Turns a fault that our own teams have reported into the group's error. A peer that gave up knows
 * the real cause, so its error gets a moment to arrive first. */
static void judge_faults(mscc_comm *comm, int64_t now) {
    const mscc_watchdog_entry *watch = first_faulted(comm);
    if (!watch || comm->status != MSCC_OK) return;
    mscc_fault fault = watch->status_block->fault;
    fault.peer = (uint32_t)mscc_watched_rank(comm, watch, fault.peer);
    if (fault.kind == MSCC_FAULT_POISONED && comm->members[fault.peer].presence == MSCC_IS_HERE) {
        if (comm->faults->suspect_since == 0) comm->faults->suspect_since = now;
        if (now - comm->faults->suspect_since < MSCC_CAUSE_WITHIN) return;
    }
    mscc_watchdog_fail(comm, mscc_describe_fault(comm, &fault, watch->engine));
}

void mscc_watchdog_open_stream_barrier(const mscc_watchdog_entry *watch) {
    if (!watch->stream_barrier) return;
    atomic_thread_fence(
        memory_order_seq_cst); /* after the abort word: see mscc_arrive_at_barrier */
    __atomic_store_n(&watch->stream_barrier->open, 1, __ATOMIC_RELAXED);
}

static void give_up_on_lost(mscc_comm *comm, int64_t now) {
    for (int peer = 0; peer < comm->size; peer++) {
        mscc_member *member = &comm->members[peer];
        const int64_t last_sign = MSCC_MAX_OF(member->lost_at, member->heard_at);
        if (member->lost_at == 0 || now - last_sign <= MSCC_LAST_WORDS_WITHIN) continue;
        mscc_watchdog_on_finished(comm, peer, UINT32_MAX);
        if (member->net_connections <= 0) continue;
        member->net_connections = 0;
        inform_teams(comm);
    }
}

void mscc_watchdog_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->remote) mscc_remote_tick(comm);
        if (mscc_first_loss_at(comm) != 0) give_up_on_lost(comm, now);
        judge_faults(comm, now);
        for (mscc_watchdog_entry *watch = comm->faults->watches; watch; watch = watch->next) {
            mscc_watchdog_open_stream_barrier(watch);
            if (comm->status == MSCC_OK) mscc_judge_stall(comm, watch, now);
        }
    }
}

static void await_comm_error(mscc_comm *comm) {
    for (judge_faults(comm, mscc_now()); comm->status == MSCC_OK; judge_faults(comm, mscc_now())) {
        mscc_await_news(mscc_now() + 10 * MSCC_MS);
    }
}

void mscc_watchdog_on_destroy(mscc_comm *comm) {
    if (first_faulted(comm)) await_comm_error(comm);
    /* Otherwise our LEAVE could reach a peer before the error that made us leave. */
    if (comm->status != MSCC_OK && comm->status != MSCC_ERR_ABORTED) broadcast_comm_error(comm);
}

bool mscc_watchdog_has_told_a_loss(void) {
    return has_told_a_loss;
}

void mscc_announce_exit(void) {
    mscc_lock();
    is_exiting = true;
    mscc_unlock();
}

mscc_message mscc_message_of_leaving(uint64_t id, bool aborted) {
    static const mscc_presence presences[2][2] = {{MSCC_HAS_LEFT, MSCC_HAS_EXITED},
                                                  {MSCC_HAS_ABORTED, MSCC_HAS_ABORTED_AND_EXITED}};
    mscc_presence presence = presences[aborted][is_exiting];
    if (presence == MSCC_HAS_LEFT && mscc_is_left_by_shrinking(id))
        presence = MSCC_HAS_LEFT_BY_SHRINKING;
    return (mscc_message){.kind = MSCC_LEAVE, .presence = presence};
}

void mscc_watchdog_work_for_kernels(void) {
    works_for_kernels = true;
}

static mscc_status hand_over(mscc_comm *comm, bool collect) {
    comm->faults->collected |= collect && !works_for_kernels;
    has_told_a_loss |= comm->faults->collected && comm->status == MSCC_ERR_PEER;
    mscc_set_error("%s", comm->faults->error);
    mscc_unlock();
    return comm->status;
}

void mscc_watchdog_report(mscc_comm *comm, mscc_status status) {
    mscc_lock();
    mscc_watchdog_fail(comm, status);
    mscc_unlock();
}

mscc_status mscc_watchdog_fail_here(mscc_comm *comm, mscc_status status) {
    mscc_lock();
    mscc_watchdog_fail(comm, status);
    return hand_over(comm, true);
}

mscc_status mscc_watchdog_explain(mscc_comm *comm, bool collect) {
    mscc_lock();
    await_comm_error(comm);
    return hand_over(comm, collect);
}

static mscc_status check(mscc_comm *comm, bool collect) {
    if (!comm) return mscc_fail(MSCC_ERR_ARGUMENT, "comm is NULL");
    if (comm->inherited) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "a forked process cannot use its parent's group");
    }
    return comm->status == MSCC_OK && !first_faulted(comm) ? MSCC_OK
                                                           : mscc_watchdog_explain(comm, collect);
}

mscc_status mscc_comm_check(mscc_comm *comm) {
    return check(comm, true);
}

mscc_status mscc_comm_peek(mscc_comm *comm) {
    return check(comm, false);
}

size_t mscc_comm_lost_ranks(mscc_comm *comm, int32_t *ranks, size_t capacity) {
    const int64_t news_takes = 100 * MSCC_MS;
    size_t count = 0;
    mscc_comm_peek(comm);
    mscc_lock();
    const int64_t settled_at = comm->status == MSCC_OK ? 0 : mscc_now() + news_takes;
    while (mscc_now() < settled_at) mscc_await_news(settled_at);
    for (int peer = 0; peer < comm->size; peer++) {
        if (!comm->members[peer].is_lost) continue;
        if (count < capacity) ranks[count] = peer;
        count++;
    }
    mscc_unlock();
    return count;
}

void mscc_comm_abort(mscc_comm *comm) {
    if (!comm || comm->inherited) return;
    mscc_lock();
    mscc_set_error("rank %d aborted its group", mscc_own_global_rank(comm));
    mscc_message leave = mscc_message_of_leaving(comm->id, true);
    if (record(comm, MSCC_ERR_ABORTED, mscc_last_error())) mscc_comm_send_to_all(comm, &leave, -1);
    comm->faults->collected = true;
    mscc_unlock();
}

/* `whom` may also be one peer. */
static void start_watching(mscc_comm *comm, mscc_watchdog_entry *watch, int whom) {
    watch->has_partners = whom == MSCC_WATCHES_NET_PEERS;
    watch->local_ranks = whom >= 0 ? 1 : watch->has_partners ? MSCC_MAX_RANKS : comm->local_size;
    for (int local_rank = 0; local_rank < watch->local_ranks && !watch->has_partners;
         local_rank++) {
        watch->status_block->ranks[local_rank] =
            (uint64_t)(whom >= 0 ? whom : comm->local_to_rank[local_rank]);
    }
    mscc_lock();
    if (whom >= 0 && comm->remote) mscc_remote_watch(comm, whom);
    mscc_holds_arm(comm, watch);
    watch->next = comm->faults->watches;
    comm->faults->watches = watch;
    inform_teams(comm);
    mscc_unlock();
}

void mscc_watchdog_watch(mscc_comm *comm, mscc_watchdog_entry *watch,
                         mscc_status_block *status_block, mscc_stream_barrier *stream_barrier,
                         mscc_engine engine, int whom) {
    *watch = (mscc_watchdog_entry){.status_block = status_block,
                                   .stream_barrier = stream_barrier,
                                   .engine = engine,
                                   .kind = MSCC_COLLECTIVES};
    start_watching(comm, watch, whom);
}

void mscc_watchdog_watch_transfers(mscc_comm *comm, mscc_watchdog_entry *watch,
                                   mscc_status_block *status_block, int peer,
                                   mscc_direction direction) {
    *watch = (mscc_watchdog_entry){
        .status_block = status_block, .engine = MSCC_CUDA, .kind = (int)direction};
    start_watching(comm, watch, peer);
}

void mscc_watchdog_watch_channels(mscc_comm *comm, mscc_watchdog_entry *watch,
                                  mscc_status_block *status_block, mscc_engine engine, int peer) {
    *watch = (mscc_watchdog_entry){.status_block = status_block,
                                   .engine = engine,
                                   .kind = MSCC_COLLECTIVES,
                                   .for_channels = true};
    if (engine == MSCC_CUDA) comm->has_unseen_work = true;
    start_watching(comm, watch, peer);
}

void mscc_watchdog_count_net_connection(mscc_comm *comm, int peer, int change) {
    mscc_lock();
    comm->members[peer].net_connections += change;
    inform_teams(comm);
    mscc_unlock();
}

mscc_message mscc_message_of_comm_error(const mscc_comm *comm, mscc_kind kind) {
    return mscc_message_of_failure(kind, comm->status, comm->faults->error);
}

bool mscc_watchdog_was_interrupted(const mscc_comm *comm) {
    return comm->faults->interrupted;
}

mscc_fault_state *mscc_watchdog_create(void) {
    return calloc(1, sizeof(mscc_fault_state));
}
