#include "core/health.h"

#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "core/cluster/cluster.h"
#include "core/stalls.h"
#include "core/wording.h"

#define COLLECT_WITHIN (10000 * MSCC_MS)
#define LAST_WORDS_WITHIN (500 * MSCC_MS) /* from a dead rank whose sockets have not closed */
enum { CALLS_PRINTED = 16 };
enum { MOST_DEATHS_TOLD = MSCC_MAX_RANKS }; /* each floods the group, and a whole job may die */

static mscc_watch *orphans;
static _Thread_local bool works_for_kernels;

static mscc_fault_kind fault_of(const mscc_watch *watch) {
    return (mscc_fault_kind)__atomic_load_n(&watch->beacon->fault.kind, __ATOMIC_ACQUIRE);
}

/* The first watch whose teams have given up. */
static const mscc_watch *struck(const mscc_comm *comm) {
    const mscc_watch *watch = comm->watches;
    while (watch && fault_of(watch) == MSCC_FAULT_NONE) watch = watch->next;
    return watch;
}

int mscc_watched_rank(const mscc_comm *comm, const mscc_watch *watch, uint32_t place) {
    const uint64_t *rank = &watch->beacon->ranks[place % MSCC_MAX_RANKS];
    return (int)(__atomic_load_n(rank, __ATOMIC_RELAXED) % (uint64_t)comm->size);
}

void mscc_health_inform(const mscc_comm *comm, const mscc_watch *watch) {
    mscc_beacon *beacon = watch->beacon;
    uint32_t gone = 0;
    __atomic_store_n(&beacon->abort, comm->status != MSCC_OK, __ATOMIC_RELAXED);
    for (int place = 0; place < watch->places && comm->gone != 0; place++) {
        const int rank = mscc_watched_rank(comm, watch, (uint32_t)place);
        if (comm->members[rank].gone_as == 0) continue;
        if (watch->for_channels && comm->members[rank].pipes > 0) continue;
        gone |= 1u << place;
        __atomic_store_n(&beacon->gone_ranks[place], (uint64_t)rank + 1, __ATOMIC_RELEASE);
    }
    if (!watch->has_partners) __atomic_store_n(&beacon->gone, gone, __ATOMIC_RELEASE);
}

static void inform_teams(mscc_comm *comm) {
    for (const mscc_watch *watch = comm->watches; watch; watch = watch->next)
        mscc_health_inform(comm, watch);
    mscc_announce_news();
}

static void print_verdict(const mscc_comm *comm) {
    mscc_text *calls = MSCC_TEXT(CALLS_PRINTED * 180);
    mscc_say_recent_calls(calls, CALLS_PRINTED);
    mscc_log(MSCC_LOG_ERROR, "%s", comm->verdict);
    if (calls->length != 0) mscc_log(MSCC_LOG_ERROR, "recent calls, oldest first:%s", calls->at);
}

static bool record(mscc_comm *comm, mscc_status status, const char *text) {
    if (comm->status != MSCC_OK) return false;
    snprintf(comm->verdict, sizeof comm->verdict, "%s", text);
    comm->failed_at = mscc_now();
    comm->interrupted = comm->collected = status == MSCC_ERR_INTERRUPTED; /* as the program asked */
    comm->status = status;
    inform_teams(comm);
    if (status != MSCC_ERR_ABORTED) print_verdict(comm);
    return true;
}

static void spread_verdict(mscc_comm *comm) {
    mscc_message message = mscc_message_of_failure(MSCC_VERDICT, comm->status, comm->verdict);
    mscc_comm_send_to_all(comm, &message, -1);
}

void mscc_health_fail(mscc_comm *comm, mscc_status status) {
    if (status == MSCC_ERR_SYSTEM || status == MSCC_ERR_CUDA) {
        mscc_set_error("rank %d: %s", mscc_own_job_rank(comm), mscc_last_error());
    }
    if (record(comm, status, mscc_last_error())) spread_verdict(comm);
}

void mscc_health_on_verdict(mscc_comm *comm, const mscc_verdict *verdict) {
    const bool interrupted = verdict->status == MSCC_ERR_INTERRUPTED;
    if (!record(comm, interrupted ? MSCC_ERR_PEER : (mscc_status)verdict->status, verdict->text))
        return;
    comm->interrupted = interrupted;
    /* Its author has links to only some ranks of other nodes. */
    mscc_message message = {.kind = MSCC_VERDICT, .verdict = *verdict};
    if (comm->cluster) mscc_comm_send_to_all(comm, &message, -1);
}

void mscc_health_on_gone(mscc_comm *comm, int peer) {
    if (comm->members[peer].gone_as != 0) return;
    comm->members[peer].gone_as = comm->gone + 1;
    comm->gone++;
    inform_teams(comm);
}

void mscc_health_on_departure(mscc_comm *comm, int peer, mscc_presence presence) {
    mscc_member *member = &comm->members[peer];
    if (member->presence != MSCC_IS_HERE) return;
    member->presence = presence;
    if (presence != MSCC_HAS_LEFT) {
        if (mscc_first_loss_at(comm) == 0) comm->lost = peer;
        member->lost_at = mscc_now();
    }
    if (presence == MSCC_HAS_DIED && comm->cluster && comm->deaths_told++ < MOST_DEATHS_TOLD) {
        mscc_comm_send_to_all(comm, &(mscc_message){.kind = MSCC_DEATH, .dead = (uint64_t)peer},
                              -1);
    }
    if (member->place < 0 && comm->cluster && comm->cluster->proxy) {
        mscc_proxy_on_departure(comm->cluster->proxy);
    } else {
        mscc_health_on_gone(comm, peer);
    }
}

/* Makes a verdict of what our own teams have reported. A peer that gave up knows better why, so its
 * verdict gets a moment to arrive. */
static void judge_faults(mscc_comm *comm, int64_t now) {
    const mscc_watch *watch = struck(comm);
    if (!watch || comm->status != MSCC_OK) return;
    mscc_fault fault = watch->beacon->fault;
    fault.peer = (uint32_t)mscc_watched_rank(comm, watch, fault.peer);
    if (fault.kind == MSCC_FAULT_POISONED && comm->members[fault.peer].presence == MSCC_IS_HERE) {
        if (comm->suspect_since == 0) comm->suspect_since = now;
        if (now - comm->suspect_since < MSCC_CAUSE_WITHIN) return;
    }
    mscc_health_fail(comm, mscc_describe_fault(comm, &fault, watch->engine));
}

static void end_process(const mscc_comm *comm, const char *why) {
    if (comm->collected || !comm->settings.exit_on_error) return;
    mscc_log(MSCC_LOG_ERROR,
             "ending rank %d, because %s (MSCC_EXIT_ON_ERROR=off prevents this): %s",
             mscc_own_job_rank(comm), why, comm->verdict);
    _exit(1);
}

void mscc_health_open_gate(const mscc_watch *watch) {
    if (!watch->gate) return;
    atomic_thread_fence(memory_order_seq_cst); /* after the abort word: see mscc_knock */
    __atomic_store_n(&watch->gate->open, 1, __ATOMIC_RELAXED);
}

static void give_up_on_lost(mscc_comm *comm, int64_t now) {
    for (int peer = 0; peer < comm->size; peer++) {
        mscc_member *member = &comm->members[peer];
        const int64_t last_sign = MSCC_MAX_OF(member->lost_at, member->heard_at);
        if (member->lost_at == 0 || now - last_sign <= LAST_WORDS_WITHIN) continue;
        mscc_health_on_gone(comm, peer);
        if (member->pipes <= 0) continue;
        member->pipes = 0;
        inform_teams(comm);
    }
}

void mscc_health_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->cluster) mscc_cluster_tick(comm);
        if (mscc_first_loss_at(comm) != 0) give_up_on_lost(comm, now);
        judge_faults(comm, now);
        for (mscc_watch *watch = comm->watches; watch; watch = watch->next) {
            mscc_health_open_gate(watch);
            if (comm->status == MSCC_OK) mscc_judge_stall(comm, watch, now);
        }
        if (comm->status == MSCC_OK) continue;
        const mscc_watch *watch = struck(comm);
        if (watch && watch->beacon->fault.captured) end_process(comm, "a graph replay failed");
        if (now - comm->failed_at > COLLECT_WITHIN) end_process(comm, "nobody collected its error");
    }
    for (mscc_watch *watch = orphans; watch; watch = watch->next) {
        if (fault_of(watch) == MSCC_FAULT_NONE) continue;
        mscc_log(MSCC_LOG_ERROR,
                 "ending the process: a graph was replayed after its group had been "
                 "destroyed, so its results are wrong");
        _exit(1);
    }
}

static void await_verdict(mscc_comm *comm) {
    for (judge_faults(comm, mscc_now()); comm->status == MSCC_OK; judge_faults(comm, mscc_now())) {
        mscc_await_news(mscc_now() + 10 * MSCC_MS);
    }
}

void mscc_health_on_destroy(mscc_comm *comm) {
    if (struck(comm)) await_verdict(comm);
    /* Our leaving may reach a peer before the verdict that made us leave. */
    if (comm->status != MSCC_OK && comm->status != MSCC_ERR_ABORTED) spread_verdict(comm);
    if (struck(comm) || comm->transfer_failed)
        end_process(comm, "a call failed and nobody collected the error");
}

void mscc_health_work_for_kernels(void) {
    works_for_kernels = true;
}

static mscc_status hand_over(mscc_comm *comm, bool collect) {
    comm->collected |= collect && !works_for_kernels;
    mscc_set_error("%s", comm->verdict);
    mscc_unlock();
    return comm->status;
}

void mscc_health_report(mscc_comm *comm, mscc_status status) {
    mscc_lock();
    mscc_health_fail(comm, status);
    mscc_unlock();
}

mscc_status mscc_health_fail_here(mscc_comm *comm, mscc_status status) {
    mscc_lock();
    mscc_health_fail(comm, status);
    return hand_over(comm, true);
}

mscc_status mscc_health_explain(mscc_comm *comm, bool collect) {
    mscc_lock();
    await_verdict(comm);
    return hand_over(comm, collect);
}

mscc_status mscc_comm_check(mscc_comm *comm) {
    if (!comm) return mscc_fail(MSCC_ERR_ARGUMENT, "comm is NULL");
    if (comm->inherited) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "a forked process cannot use its parent's group");
    }
    return comm->status == MSCC_OK && !struck(comm) ? MSCC_OK : mscc_health_explain(comm, true);
}

void mscc_comm_abort(mscc_comm *comm) {
    if (!comm || comm->inherited) return;
    mscc_lock();
    mscc_set_error("rank %d aborted its group", mscc_own_job_rank(comm));
    if (record(comm, MSCC_ERR_ABORTED, mscc_last_error())) {
        mscc_comm_send_to_all(comm, &(mscc_message){.kind = MSCC_LEAVE, .aborted = 1}, -1);
    }
    comm->collected = true;
    mscc_unlock();
}

void mscc_health_watch(mscc_comm *comm, mscc_watch *watch, mscc_beacon *beacon, mscc_gate *gate,
                       mscc_engine engine, int whom) {
    mscc_lock();
    *watch = (mscc_watch){.next = comm->watches,
                          .beacon = beacon,
                          .gate = gate,
                          .engine = engine,
                          .places = whom >= 0                    ? 1
                                    : whom == MSCC_WATCHES_MATES ? comm->world
                                                                 : MSCC_MAX_RANKS,
                          .has_partners = whom == MSCC_WATCHES_PARTNERS};
    for (int place = 0; place < watch->places && !watch->has_partners; place++) {
        beacon->ranks[place] = (uint64_t)(whom >= 0 ? whom : comm->mates[place]);
    }
    if (whom >= 0 && comm->cluster) mscc_cluster_watch(comm, whom);
    comm->watches = watch;
    inform_teams(comm);
    mscc_unlock();
}

void mscc_health_watch_channels(mscc_comm *comm, mscc_watch *watch, mscc_beacon *beacon,
                                mscc_engine engine, int peer) {
    mscc_health_watch(comm, watch, beacon, NULL, engine, peer);
    mscc_lock();
    watch->for_channels = true;
    mscc_health_inform(comm, watch);
    mscc_unlock();
}

void mscc_health_count_pipe(mscc_comm *comm, int peer, int change) {
    mscc_lock();
    comm->members[peer].pipes += change;
    inform_teams(comm);
    mscc_unlock();
}

void mscc_health_adopt(mscc_watch *watch) {
    mscc_lock();
    watch->next = orphans;
    orphans = watch;
    mscc_unlock();
}

void mscc_health_disown(mscc_watch *watch) {
    mscc_lock();
    mscc_watch **at = &orphans;
    while (*at && *at != watch) at = &(*at)->next;
    if (*at) *at = watch->next;
    mscc_unlock();
}

void mscc_health_on_fork(void) {
    orphans = NULL;
}
