#include "comm/waits.h"

#include "base/log.h"
#include "comm/fault_state.h"
#include "comm/remote_status.h"
#include "comm/watchdog.h"
#include "select/signature.h"

#define ASK_AFTER (100 * MSCC_MS)
/* All who wait for a rank time out at about the same time. */
#define STACKS_EVERY (5000 * MSCC_MS)

static bool is_open(const mscc_open_wait *wait, int64_t now) {
    return wait->waiter && now - wait->seen_at < MSCC_STILL_WAITING;
}

mscc_open_wait *mscc_next_wait(const mscc_comm *comm, const mscc_open_wait *after) {
    mscc_open_wait *waits = comm->faults->waits;
    const int64_t now = mscc_now();
    for (ptrdiff_t i = after ? after - waits + 1 : 0; i < MSCC_OPEN_WAITS; i++) {
        if (is_open(&waits[i], now)) return &waits[i];
    }
    return NULL;
}

/* Teams time a collective's waits themselves, and exactly. The others are sampled here. */
void mscc_note_wait(const mscc_comm *comm, const void *waiter, mscc_stalled_call call,
                    int64_t since) {
    const int64_t now = mscc_now();
    mscc_open_wait *place = NULL, *waits = comm->faults->waits;
    for (mscc_open_wait *wait = waits; wait < waits + MSCC_OPEN_WAITS; wait++) {
        if (wait->waiter == waiter || (!place && !is_open(wait, now))) place = wait;
    }
    if (!place) return;
    const bool is_same = place->waiter == waiter && place->since == since;
    if (is_same && is_open(place, now) && mscc_is_pairwise(call.kind) && call.absent.count == 1)
        comm->members[call.absent.of[0]].waited += now - place->seen_at;
    *place = (mscc_open_wait){waiter, call, since, now, is_same && place->is_logged};
}

/* ---- Chains ---------------------------------------------------------------------------------- */

typedef struct contact {
    mscc_comm *comm; /* NULL if it cannot be asked */
    int peer;
} contact;

/* A rank that has yet to join a group can be asked through the job's. */
static contact contact_for(const mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    if (peer == comm->rank) return (contact){0};
    if (member->link || (comm->remote && !comm->creation))
        return (contact){(mscc_comm *)comm, peer};
    mscc_comm *job = comm->creation ? mscc_job_of(comm) : NULL;
    if (!job || job->creation || member->global_rank >= job->size) return (contact){0};
    return (contact){job, member->global_rank};
}

uint64_t mscc_process_of(const mscc_comm *comm, int peer) {
    const mscc_address *address = mscc_service_address_of(comm, peer);
    const contact known = contact_for(comm, peer);
    if (!address && known.comm) address = mscc_service_address_of(known.comm, known.peer);
    return address ? address->process : 0;
}

mscc_wait_chain mscc_wait_chain_behind(const mscc_comm *comm, int peer,
                                       const mscc_stalled_call *call) {
    const contact via = contact_for(comm, peer);
    const mscc_member *member = via.comm ? &via.comm->members[via.peer] : NULL;
    const mscc_status_reply *reply = via.comm ? mscc_remote_status_reply(via.comm, via.peer) : NULL;
    mscc_wait_chain chain = {.length = 1, .kind = MSCC_IS_UNKNOWN};
    if (member && member->presence != MSCC_IS_HERE) {
        chain.kind = MSCC_HAS_ENDED;
    } else if (reply) {
        chain = reply->chain;
    } else if (member && mscc_remote_is_silent(via.comm, via.peer)) {
        chain.kind = member->local_rank >= 0 ? MSCC_IS_STOPPED : MSCC_IS_SILENT;
    }
    if (chain.length == 1 && chain.kind == MSCC_IS_OUTSIDE_CALLS &&
        mscc_gpu_is_behind(comm, peer, call))
        chain.kind = MSCC_IS_IN_A_CALL;
    chain.of[0].process = mscc_process_of(comm, peer);
    chain.of[0].rank = comm->members[peer].global_rank;
    mscc_say_label(&(mscc_text){chain.of[0].group, sizeof chain.of[0].group, 0}, comm);
    return chain;
}

/* A chain that is too long loses the links before its last. */
static void append(mscc_wait_chain *chain, const mscc_wait_chain *rest) {
    chain->kind = rest->kind;
    memcpy(chain->last_call, rest->last_call, sizeof chain->last_call);
    for (uint32_t i = 0; i < rest->length; i++) {
        chain->length += chain->length < MSCC_LONGEST_CHAIN;
        chain->of[chain->length - 1] = rest->of[i];
        if (rest->of[i].process != chain->of[0].process) continue;
        chain->kind = MSCC_WAITS_IN_A_CYCLE;
        return;
    }
}

/* A chain that ends at a rank says more than a cycle, and that more than none. */
static int worth_of(const mscc_wait_chain *chain) {
    if (chain->length == 1) return 0;
    return chain->kind == MSCC_IS_UNKNOWN ? 1 : chain->kind == MSCC_WAITS_IN_A_CYCLE ? 2 : 3;
}

static void follow(const mscc_comm *comm, const mscc_open_wait *wait, mscc_wait_chain *best) {
    MSCC_FOR_LISTED (peer, wait->call.absent) {
        const mscc_wait_chain rest = mscc_wait_chain_behind(comm, *peer, &wait->call);
        mscc_wait_chain chain = {.length = 1, .of = {best->of[0]}};
        append(&chain, &rest);
        if (rest.of[0].process != best->of[0].process && worth_of(&chain) > worth_of(best))
            *best = chain;
    }
}

mscc_wait_chain mscc_own_wait_chain(const mscc_comm *comm) {
    mscc_wait_chain best = {.length = 1,
                            .kind = MSCC_IS_OUTSIDE_CALLS,
                            .of = {{mscc_own_process(), mscc_own_global_rank(comm), ""}}};
    mscc_entry last;
    if (mscc_flight_recorder_read(mscc_own_flight_recorder(), &last, 1) == 1)
        mscc_say_entry(&(mscc_text){best.last_call, sizeof best.last_call, 0}, &last);
    for (const mscc_comm *any = mscc_comms; any; any = any->next) {
        /* The process may hold other ranks of this group, which wait for this one. */
        if (any->status != MSCC_OK || (any != comm && any->hash == comm->hash)) continue;
        if (any->in_host_call && best.length == 1) best.kind = MSCC_IS_IN_A_CALL;
        MSCC_FOR_WAITS (wait, any) follow(any, wait, &best);
    }
    return best;
}

/* ---- Stacks ---------------------------------------------------------------------------------- */

/* To the root cause of each of the communicator's waits, or only to `request.process`. */
static bool pass_on(const mscc_comm *comm, mscc_stack_request request) {
    MSCC_FOR_WAITS (wait, comm) {
        MSCC_FOR_LISTED (peer, wait->call.absent) {
            const contact via = contact_for(comm, *peer);
            const mscc_wait_chain chain = mscc_wait_chain_behind(comm, *peer, &wait->call);
            const uint64_t process = chain.of[chain.length - 1].process;
            if (!via.comm || chain.kind > MSCC_IS_IN_A_CALL) continue;
            if (request.process != 0 && request.process != process) continue;
            mscc_message message = {.kind = MSCC_PRINT_STACK,
                                    .print_stack = {process, request.hops_left}};
            mscc_comm_send(via.comm, via.peer, &message, -1);
            if (request.process != 0) return true;
        }
    }
    return false;
}

void mscc_ask_for_stacks(const mscc_comm *comm) {
    pass_on(comm, (mscc_stack_request){0, MSCC_LONGEST_CHAIN});
}

void mscc_waits_on_stack_request(mscc_stack_request request) {
    static int64_t printed_at, passed_on_at;
    static uint64_t passed_on_to;
    const int64_t now = mscc_now();
    if (request.process == mscc_own_process()) {
        if (printed_at != 0 && now - printed_at < STACKS_EVERY) return;
        printed_at = now;
        return mscc_tell_observer(MSCC_IS_ROOT_CAUSE);
    }
    if (request.process == 0 || request.hops_left-- == 0 ||
        (request.process == passed_on_to && now - passed_on_at < STACKS_EVERY))
        return;
    const mscc_comm *comm = mscc_comms;
    while (comm && !pass_on(comm, request)) comm = comm->next;
    passed_on_to = comm ? request.process : 0;
    passed_on_at = now;
}

/* ---- The tick -------------------------------------------------------------------------------- */

static void attend(mscc_comm *comm, mscc_open_wait *wait, int64_t now) {
    const int64_t waited = wait->seen_at - wait->since;
    MSCC_FOR_LISTED (peer, wait->call.absent) {
        const contact via = waited < ASK_AFTER ? (contact){0} : contact_for(comm, *peer);
        if (via.comm && via.comm->members[via.peer].presence == MSCC_IS_HERE)
            mscc_remote_ask(via.comm, via.peer);
    }
    if (wait->is_logged || waited / MSCC_MS < comm->settings.warn_after_ms) return;
    wait->is_logged = true;
    mscc_log(
        MSCC_LOG_WARNING, "%s",
        mscc_say_long_wait(MSCC_TEXT(MSCC_MESSAGE_BYTES), comm, wait->call, now - wait->since));
}

void mscc_waits_tick(void) {
    const int64_t now = mscc_now();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        MSCC_FOR_WAITS (wait, comm) {
            if (comm->status == MSCC_OK) attend(comm, wait, now);
        }
    }
}
