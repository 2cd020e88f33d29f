#include "core/health.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "core/signature.h"

#define COLLECT_WITHIN (10000 * MSCC_MS)
#define CAUSE_WITHIN (300 * MSCC_MS) /* for the verdict of a peer that gave up before us */
#define STILL_WAITING (250 * MSCC_MS)

static mscc_watch *orphans;

const char *mscc_spell_presence(mscc_presence presence) {
    static const char *const texts[] = {
        [MSCC_IS_HERE] = "gave up",
        [MSCC_HAS_LEFT] = "destroyed its group",
        [MSCC_HAS_ABORTED] = "aborted its group",
        [MSCC_HAS_DIED] = "died or exited",
    };
    return texts[presence];
}

static mscc_fault_kind fault_of(const mscc_watch *watch) {
    return (mscc_fault_kind)__atomic_load_n(&watch->beacon->fault.kind, __ATOMIC_ACQUIRE);
}

/* The first watch whose teams have given up. */
static const mscc_watch *struck(const mscc_comm *comm) {
    const mscc_watch *watch = comm->watches;
    while (watch && fault_of(watch) == MSCC_FAULT_NONE) watch = watch->next;
    return watch;
}

static void inform_teams(mscc_comm *comm) {
    uint64_t gone = 0;
    for (int peer = 0; peer < comm->world; peer++) {
        gone |= (uint64_t)(comm->presence[peer] != MSCC_IS_HERE) << peer;
    }
    comm->gone = (uint32_t)gone;
    for (mscc_watch *watch = comm->watches; watch; watch = watch->next) {
        __atomic_store_n(&watch->beacon->abort, comm->status != MSCC_OK, __ATOMIC_RELAXED);
        __atomic_store_n(&watch->beacon->gone, gone, __ATOMIC_RELEASE);
    }
    mscc_announce_news();
}

static bool record(mscc_comm *comm, mscc_status status, const char *text) {
    if (comm->status != MSCC_OK) return false;
    snprintf(comm->verdict, sizeof comm->verdict, "%s", text);
    comm->failed_at = mscc_now();
    comm->status = status;
    inform_teams(comm);
    if (status != MSCC_ERR_ABORTED) mscc_log(MSCC_LOG_ERROR, "%s", text);
    return true;
}

void mscc_health_fail(mscc_comm *comm, mscc_status status) {
    if (!record(comm, status, mscc_last_error())) return;
    mscc_message message = {.kind = MSCC_VERDICT, .verdict.status = status};
    snprintf(message.verdict.text, sizeof message.verdict.text, "%s", comm->verdict);
    mscc_comm_send_to_all(comm, &message, -1);
}

void mscc_health_on_verdict(mscc_comm *comm, const mscc_verdict *verdict) {
    record(comm, (mscc_status)verdict->status, verdict->text);
}

void mscc_health_on_departure(mscc_comm *comm, int peer, mscc_presence presence) {
    if (comm->presence[peer] == MSCC_IS_HERE) comm->presence[peer] = presence;
    inform_teams(comm);
}

mscc_status mscc_health_describe(const mscc_comm *comm, const mscc_fault *fault,
                                 const char *engine) {
    char call[MSCC_SIGNATURE_TEXT], ours[MSCC_SIGNATURE_TEXT], theirs[MSCC_SIGNATURE_TEXT];
    mscc_spell_call(fault->ours.kind, engine, fault->number, call);
    switch (fault->kind) {
        case MSCC_FAULT_MISMATCH:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "ranks disagree in %s: rank %d has %s, but rank %u has %s", call,
                             comm->rank, mscc_spell_signature(fault->ours, ours), fault->peer,
                             mscc_spell_signature(fault->theirs, theirs));
        case MSCC_FAULT_OVERLAP:
            return mscc_fail(
                MSCC_ERR_OVERLAP,
                "%s started on rank %d while an earlier call of its group was running; "
                "order a graph's replay after the group's other calls, or leave "
                "MSCC_ORDER_GRAPHS on",
                call, comm->rank);
        default:
            return mscc_fail(MSCC_ERR_PEER, "rank %u %s while rank %d waited for it in %s",
                             fault->peer, mscc_spell_presence(comm->presence[fault->peer]),
                             comm->rank, call);
    }
}

mscc_status mscc_health_describe_stall(const mscc_comm *comm, uint32_t absent, const char *call,
                                       int64_t timeout_ms) {
    char ranks[MSCC_RANKS_TEXT];
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "rank %d waited %g s for %s in %s; check that every rank makes its call, or "
                     "raise the time-out",
                     comm->rank, (double)timeout_ms / 1000,
                     mscc_spell_ranks(absent ? absent : 1u << comm->rank, ranks), call);
}

/* Makes a verdict of what our own teams have reported. A peer that gave up knows better why, so its
 * verdict gets a moment to arrive. */
static void judge_faults(mscc_comm *comm, int64_t now) {
    const mscc_watch *watch = struck(comm);
    if (!watch || comm->status != MSCC_OK) return;
    if (fault_of(watch) == MSCC_FAULT_POISONED &&
        comm->presence[watch->beacon->fault.peer] == MSCC_IS_HERE) {
        if (comm->suspect_since == 0) comm->suspect_since = now;
        if (now - comm->suspect_since < CAUSE_WITHIN) return;
    }
    mscc_health_fail(comm, mscc_health_describe(comm, &watch->beacon->fault, watch->engine));
}

/* Waiting teams keep setting their marks and we keep clearing them, so a mark is always fresh. */
static void judge_stall(mscc_comm *comm, mscc_watch *watch, int64_t now) {
    uint32_t absent = 0;
    bool waiting = false;
    for (int peer = 0; peer < comm->world; peer++) {
        uint64_t *mark = &watch->beacon->awaited[peer];
        const uint64_t call = __atomic_load_n(mark, __ATOMIC_RELAXED);
        if (call != 0) {
            __atomic_store_n(mark, 0, __ATOMIC_RELAXED);
            if (call > watch->stalled_call) watch->stalled_since = now;
            watch->stalled_call = MSCC_MAX_OF(call, watch->stalled_call);
            watch->sighted[peer] = now;
            waiting = true;
        }
        if (now - watch->sighted[peer] < STILL_WAITING && peer != comm->rank) absent |= 1u << peer;
    }
    const int64_t own_ms = watch->timeout_ms, timeout_ms = own_ms != 0 ? own_ms : comm->timeout_ms;
    if (!waiting || (now - watch->stalled_since) / MSCC_MS < timeout_ms) return;
    char call[MSCC_SIGNATURE_TEXT];
    const uint32_t kind = (uint32_t)__atomic_load_n(&watch->beacon->waiting_kind, __ATOMIC_RELAXED);
    mscc_spell_call(kind, watch->engine, watch->stalled_call - 1, call);
    mscc_health_fail(comm, mscc_health_describe_stall(comm, absent, call, timeout_ms));
}

static void end_process(const mscc_comm *comm, const char *why) {
    if (comm->collected || !comm->settings.exit_on_error) return;
    mscc_log(MSCC_LOG_ERROR,
             "ending rank %d, because %s (MSCC_EXIT_ON_ERROR=off prevents this): %s", comm->rank,
             why, comm->verdict);
    _exit(1);
}

void mscc_health_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        judge_faults(comm, now);
        for (mscc_watch *watch = comm->watches; watch && comm->status == MSCC_OK;
             watch = watch->next) {
            judge_stall(comm, watch, now);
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
    if (struck(comm) || comm->transfer_failed)
        end_process(comm, "a call failed and nobody collected the error");
}

static mscc_status hand_over(mscc_comm *comm, bool collect) {
    comm->collected |= collect;
    mscc_set_error("%s", comm->verdict);
    mscc_unlock();
    return comm->status;
}

mscc_status mscc_health_fail_set_up(mscc_comm *comm, mscc_status status) {
    if (status == MSCC_ERR_SYSTEM || status == MSCC_ERR_CUDA) {
        mscc_set_error("rank %d: %s", comm->rank, mscc_last_error());
    }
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
    mscc_set_error("rank %d aborted its group", comm->rank);
    if (record(comm, MSCC_ERR_ABORTED, mscc_last_error())) {
        mscc_comm_send_to_all(comm, &(mscc_message){.kind = MSCC_LEAVE, .aborted = 1}, -1);
    }
    comm->collected = true;
    mscc_unlock();
}

void mscc_health_watch(mscc_comm *comm, mscc_watch *watch, mscc_beacon *beacon,
                       const char *engine) {
    mscc_lock();
    *watch = (mscc_watch){.next = comm->watches, .beacon = beacon, .engine = engine};
    comm->watches = watch;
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
