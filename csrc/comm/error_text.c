#include "comm/error_text.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/dtypes.h"
#include "comm/fault_state.h"
#include "comm/remote_status.h"
#include "select/algorithm_table.h"
#include "select/signature.h"

#define PHRASE MSCC_TEXT(320)

/* ---- Phrases --------------------------------------------------------------------------------- */

#define STILL_HELD_UP (250 * MSCC_MS)

static int global_rank(const mscc_comm *comm, int rank) {
    return comm->members[rank].global_rank;
}

static const char *engine_name(unsigned engine) {
    return engine == MSCC_HOST ? "CPU" : "CUDA";
}

static const char *departure(mscc_presence presence) {
    static const char *const texts[] = {
        [MSCC_IS_HERE] = "gave up",
        [MSCC_HAS_LEFT] = "destroyed its group",
        [MSCC_HAS_LEFT_BY_SHRINKING] = "destroyed its group in shrinking",
        [MSCC_HAS_EXITED] = "exited",
        [MSCC_HAS_ABORTED] = "aborted its group",
        [MSCC_HAS_ABORTED_AND_EXITED] = "aborted its group and exited",
        [MSCC_HAS_DIED] = "died or exited",
        [MSCC_IS_OUT_OF_REACH] = "had ended or could not be reached",
    };
    return texts[presence];
}

/* For a peer that a call needs, but that has gone or is closing. */
static const char *departure_of(const mscc_member *member) {
    if (member->presence != MSCC_IS_HERE || member->finished == 0)
        return departure(member->presence);
    return "was exiting or destroying its group";
}

static const char *say_group(mscc_text *text, const char *name) {
    return mscc_say(text, "%s%s", *name ? "group " : "a new group", name);
}

/* "rank 1, rank 2 and rank 3". A call that waits for no peer waits for a transfer of our own. */
static const char *say_ranks(mscc_text *text, const mscc_comm *comm, mscc_ranks ranks) {
    if (ranks.count == 0) ranks = MSCC_ONLY(comm->rank);
    MSCC_FOR_LISTED (rank, ranks) {
        const char *joint = rank == ranks.of                     ? ""
                            : rank == ranks.of + ranks.count - 1 ? " and "
                                                                 : ", ";
        mscc_say(text, "%srank %d", joint, global_rank(comm, *rank));
    }
    if (ranks.count > MSCC_MAX_RANKS) mscc_say(text, " and %d more", ranks.count - MSCC_MAX_RANKS);
    return text->at;
}

/* " at 10.0.0.2:4711" for a rank on another node. */
static const char *say_address(mscc_text *text, const mscc_comm *comm, int peer) {
    if (!comm->remote || comm->members[peer].local_rank >= 0 ||
        comm->remote->addresses[peer].comm == 0)
        return "";
    return mscc_say(
        text, " at %s",
        mscc_service_spell(&comm->remote->addresses[peer].service, (char[MSCC_ENDPOINT_TEXT]){""}));
}

static const char *say_moe(mscc_text *text, mscc_signature signature) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    const mscc_moe_sizes sizes = mscc_moe_sizes_in(signature);
    mscc_say(text, "%s(", mscc_operation_of(kind.operation)->name);
    if (sizes.experts != 0)
        mscc_say(text, "experts=%" PRIu64 ", top_k=%" PRIu64 ", ", sizes.experts, sizes.top_k);
    mscc_say(text, "hidden=%" PRIu64 ", max_tokens=%" PRIu64 ", dtype=%s", sizes.hidden,
             sizes.max_tokens, mscc_dtype_of(kind.dtype)->name);
    if (sizes.scale_bytes != 0)
        mscc_say(text, ", %" PRIu64 " bytes of %s scales", sizes.scale_bytes,
                 mscc_dtype_of((unsigned)sizes.scale_dtype)->name);
    if (kind.operation == MSCC_OP_DISPATCH && sizes.experts == 0)
        mscc_say(text, ", by earlier routes as in a combine's backward pass");
    static const char *const GRADIENTS[] = {[MSCC_MOE_TOKEN_GRADIENTS] = "tokens",
                                            [MSCC_MOE_WEIGHT_GRADIENTS] = "weights",
                                            [MSCC_MOE_SCALE_GRADIENTS] = "scales"};
    if (sizes.contents != MSCC_MOE_RESULTS && sizes.contents < MSCC_COUNT(GRADIENTS))
        mscc_say(text, ", for the gradient of the dispatched %s", GRADIENTS[sizes.contents]);
    return mscc_say(text, ")");
}

/* See mscc_fused_signature. */
static const char *say_fused(mscc_text *text, mscc_signature signature) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    const uint64_t detail = signature.count >> MSCC_VARIANT_AT;
    const uint64_t count = signature.count - (detail << MSCC_VARIANT_AT);
    const unsigned checksum = signature.kind >> MSCC_KIND_REDUCTION_AT;
    mscc_say(text, "%s(", mscc_operation_of(kind.operation)->name);
    if (kind.operation == MSCC_OP_GROUP) {
        return mscc_say(
            text,
            "calls=%" PRIu64 ", bytes=%" PRIu64 ", checksum of their arguments=%04x%06" PRIx64 ")",
            detail, count % (1 << MSCC_GROUP_BYTES_BITS), checksum, count >> MSCC_GROUP_BYTES_BITS);
    }
    if (detail != 0 && kind.operation != MSCC_OP_USERS_KERNEL) {
        mscc_say(text, "rows=%" PRIu64 ", width=%" PRIu64, count / detail, detail);
    } else {
        mscc_say(text, "count=%" PRIu64, count);
    }
    return mscc_say(text, ", dtype=%s, checksum of %s=%04x)", mscc_dtype_of(kind.dtype)->name,
                    kind.operation == MSCC_OP_USERS_KERNEL ? "name, rows and blocks"
                                                           : "eps and other arguments",
                    checksum);
}

/* "reduce(count=8, dtype=float32, op=SUM, root=2)". `root` is a global rank. */
static const char *say_signature(mscc_text *text, mscc_signature signature, int root) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    const mscc_operation_info *operation = mscc_operation_of(kind.operation);
    if (kind.operation == MSCC_OP_BARRIER) return mscc_say(text, "%s", operation->name);
    if (mscc_is_moe(kind.operation)) return say_moe(text, signature);
    if (mscc_is_fused(kind.operation)) return say_fused(text, signature);
    const unsigned variant = (unsigned)(signature.count >> MSCC_VARIANT_AT);
    signature.count -= (uint64_t)variant << MSCC_VARIANT_AT;
    mscc_say(text, "%s(count=%" PRIu64 "%s, dtype=%s", operation->name, signature.count,
             kind.uneven ? " for this pair" : "", mscc_dtype_of(kind.dtype)->name);
    if (operation->reduces) mscc_say(text, ", op=%s", mscc_reduction_name(kind.reduction));
    if (operation->rooted) mscc_say(text, ", root=%d", root);
    if (kind.algo == MSCC_ALGO_PLAN)
        return mscc_say(text, ", a plan with the checksum %02x%04x)", kind.root, variant);
    if (kind.algo != 0) mscc_say(text, ", algorithm=%s", mscc_algo_suffix(kind.algo));
    if (variant != 0) mscc_say(text, ", blocks=%u", variant);
    return mscc_say(text, ")");
}

static const char *say_side(mscc_text *text, const mscc_comm *comm, mscc_signature signature) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    uint64_t root = kind.root;
    if (comm->remote && kind.algo != MSCC_ALGO_PLAN && !mscc_is_fused(kind.operation)) {
        root = signature.count >> MSCC_NET_ROOT_AT;
        signature.count -= root << MSCC_NET_ROOT_AT;
    }
    if (comm->remote && kind.uneven && kind.operation != MSCC_OP_ALL_TO_ALL) {
        const bool reduces = mscc_operation_of(kind.operation)->reduces;
        return mscc_say(text, "%s(counts with the checksum %" PRIx64 ", dtype=%s%s%s)",
                        mscc_operation_of(kind.operation)->name, signature.count,
                        mscc_dtype_of(kind.dtype)->name, reduces ? ", op=" : "",
                        reduces ? mscc_reduction_name(kind.reduction) : "");
    }
    return say_signature(text, signature, global_rank(comm, (int)(root % (uint64_t)comm->size)));
}

const char *mscc_say_label(mscc_text *text, const mscc_comm *comm) {
    say_group(text, comm->name);
    return *comm->description ? mscc_say(text, ", \"%s\"", comm->description) : text->at;
}

static const struct {
    const char *what, *advice;
} stages[] = {
    [MSCC_JOINING] = {"join",
                      "started, that none runs another backend such as NCCL or gloo, and that "
                      "they create their groups in the same order"},
    [MSCC_SETTING_UP] = {"finish setting up", "are running"},
    [MSCC_STARTING_GPU] = {"make the first CUDA collective of", "make that call"},
    [MSCC_SUSPENDING] = {"suspend or resume", "make that call"},
    [MSCC_PAIRING] = {"send the matching memory, connection or semaphore in",
                      "make the matching calls, with the same tags"},
    [MSCC_DELIVERING] = {"take what a connection sent in",
                         "are running and have finished connecting"},
};

mscc_stalled_call mscc_stalled_set_up(mscc_stage stage, mscc_ranks absent) {
    return (mscc_stalled_call){MSCC_HOST, mscc_pack_kind(MSCC_OP_CREATE, 0, MSCC_SUM, 0, false),
                               stage, absent};
}

static bool is_set_up(mscc_stalled_call wait) {
    return mscc_unpack_kind(wait.kind).operation == MSCC_OP_CREATE;
}

/* Over several nodes epochs count steps, so the number is known only for a host call. */
const char *mscc_say_call(mscc_text *text, const mscc_comm *comm, mscc_stalled_call wait) {
    const unsigned operation = mscc_unpack_kind(wait.kind).operation;
    const bool is_p2p = mscc_is_transfer(operation);
    const char *group = mscc_say_label(PHRASE, comm);
    if (is_set_up(wait) && wait.number < MSCC_COUNT(stages))
        return mscc_say(text, "the step where ranks %s %s", stages[wait.number].what, group);
    if (comm->creation) return mscc_say(text, "the set-up of %s", group);
    if (operation >= MSCC_AWAITS_SIGNAL) {
        return mscc_say(text, "a channel's wait for %s (on the %s, in %s)",
                        operation == MSCC_AWAITS_SIGNAL   ? "a signal"
                        : operation == MSCC_AWAITS_PACKET ? "a packet"
                                                          : "its proxy",
                        wait.engine == MSCC_HOST ? "CPU" : "GPU", group);
    }
    if (comm->remote && !is_p2p && wait.engine == MSCC_CUDA)
        return mscc_say(text, "%s (a CUDA call of %s)", mscc_operation_of(operation)->name, group);
    if (comm->remote && !is_p2p) wait.number = comm->remote->entered[MSCC_HOST] - 2;
    return mscc_say(text, "%s (%s %s %" PRIu64 " of %s%s)", mscc_operation_of(operation)->name,
                    engine_name(wait.engine), is_p2p ? "message" : "call", wait.number + 1,
                    is_p2p ? "the pair in " : "", group);
}

/* ---- Flight recorders ------------------------------------------------------------------------ */

const char *mscc_say_entry(mscc_text *text, const mscc_entry *entry) {
    const mscc_kind_fields kind = mscc_unpack_kind(entry->kind);
    const char *engine = engine_name(entry->engine);
    if (kind.operation == MSCC_OP_CREATE) {
        mscc_say(text, "the set-up of ");
        return say_group(text, entry->group);
    }
    if (kind.uneven) {
        mscc_say(text, "%s(dtype=%s)", mscc_operation_of(kind.operation)->name,
                 mscc_dtype_of(kind.dtype)->name);
    } else {
        say_signature(text, (mscc_signature){entry->count, entry->kind}, entry->peer);
    }
    if (mscc_is_transfer(kind.operation)) {
        mscc_say(text, "%s ", kind.operation == MSCC_OP_SEND ? " to" : " from");
        mscc_say(text, entry->peer == MSCC_ANY_RANK ? "any rank" : "rank %d", entry->peer);
    }
    if (entry->number != 0) {
        mscc_say(text, " as %s call %" PRIu64 " of ", engine, entry->number);
    } else {
        mscc_say(text, " as a %s%s call of ", entry->captured ? "captured " : "", engine);
    }
    return say_group(text, entry->group);
}

void mscc_say_recent_calls(mscc_text *text, int most) {
    mscc_entry entries[MSCC_FLIGHT_RECORDER_ENTRIES];
    const int64_t now = mscc_roughly_now();
    for (int i = mscc_flight_recorder_read(mscc_own_flight_recorder(), entries, most); i-- > 0;) {
        mscc_say(text, "\n  %.2f s ago: rank %d entered %s",
                 (double)MSCC_MAX_OF(now - entries[i].at, 0) / (1000 * MSCC_MS), entries[i].rank,
                 mscc_say_entry(PHRASE, &entries[i]));
    }
}

static bool find_last_call(const mscc_comm *comm, int peer, mscc_entry *last) {
    const mscc_link *link = mscc_comm_link_to(comm, peer);
    const mscc_flight_recorder *recorder = peer == comm->rank ? mscc_own_flight_recorder()
                                           : link             ? mscc_link_flight_recorder(link)
                                                              : NULL;
    mscc_entry entries[MSCC_FLIGHT_RECORDER_ENTRIES];
    const int count = mscc_flight_recorder_read(recorder, entries, MSCC_FLIGHT_RECORDER_ENTRIES);
    for (int i = 0; i < count; i++) {
        *last = entries[i];
        /* The peer's process may hold other ranks of this group too. */
        if (strcmp(last->group, comm->name) != 0 || last->rank == global_rank(comm, peer))
            return true;
    }
    return false;
}

bool mscc_gpu_is_behind(const mscc_comm *comm, int peer, const mscc_stalled_call *wait) {
    mscc_entry last;
    return wait && !comm->remote && wait->engine == MSCC_CUDA && !mscc_is_pairwise(wait->kind) &&
           find_last_call(comm, peer, &last) && last.engine == MSCC_CUDA &&
           last.number > wait->number && strcmp(last.group, comm->name) == 0;
}

/* "stopped running, and last entered ...", or nothing if we know no call of the peer's. */
static void say_state(mscc_text *text, const mscc_comm *comm, int peer,
                      const mscc_stalled_call *wait) {
    mscc_entry last;
    if (comm->remote && comm->members[peer].local_rank < 0 && mscc_remote_is_silent(comm, peer)) {
        mscc_say(text, "does not answer%s, so it has been stopped or the network to it is down",
                 say_address(PHRASE, comm, peer));
        return;
    }
    if (!find_last_call(comm, peer, &last)) return;
    if (comm->members[peer].presence != MSCC_IS_HERE) {
        mscc_say(text, "%s, and ", departure(comm->members[peer].presence));
    } else if (peer != comm->rank && mscc_link_is_stopped(mscc_comm_link_to(comm, peer))) {
        mscc_say(text, "stopped running, and ");
    }
    mscc_say(text, "last entered ");
    mscc_say_entry(text, &last);
    if (!wait && !comm->members[peer].link && peer != comm->rank &&
        strcmp(last.group, comm->name) == 0) {
        mscc_say(text, ", and may have given up before this rank came");
    }
    if (mscc_gpu_is_behind(comm, peer, wait)) mscc_say(text, ", but the GPU has not got that far");
}

/* Finds the rank that holds things up: `peer`, or one that it waits for. A local peer's flight
 * recorder is newer than its status reply. */
static void find_blocker(const mscc_comm *comm, int peer, const mscc_stalled_call *wait,
                         mscc_status_reply *found) {
    const mscc_status_reply *heard = comm->remote ? mscc_remote_status_reply(comm, peer) : NULL;
    mscc_text text = {found->state, sizeof found->state, 0};
    *found = heard ? *heard : (mscc_status_reply){.rank = (uint64_t)peer};
    if (found->rank == (uint64_t)comm->rank && heard) {
        *found = (mscc_status_reply){.rank = (uint64_t)peer};
        mscc_say(&text, "is waiting for rank %d in turn", mscc_own_global_rank(comm));
    } else if (found->rank == (uint64_t)peer && (!heard || comm->members[peer].local_rank >= 0)) {
        say_state(&text, comm, peer, wait);
    }
}

void mscc_make_status_reply(const mscc_comm *comm, mscc_status_reply *status_reply) {
    const bool held_up = mscc_now() - comm->faults->held_up_at < STILL_HELD_UP;
    find_blocker(comm, held_up ? comm->faults->held_up_by : comm->rank, NULL, status_reply);
    for (int i = 0; i < MSCC_ENGINES && comm->remote; i++) {
        status_reply->own[i] = comm->remote->entered[i];
        if (!held_up) status_reply->entered[i] = status_reply->own[i];
    }
}

/* "; rank 1 and rank 2 last entered ...; rank 3 ...". `wait` is NULL for a set-up. */
static const char *say_absent_states(mscc_text *text, const mscc_comm *comm, mscc_ranks absent,
                                     const mscc_stalled_call *wait) {
    char states[MSCC_MAX_RANKS][320] = {""};
    const int count = MSCC_MIN_OF(absent.count, MSCC_MAX_RANKS);
    for (int i = 0; i < count; i++) {
        mscc_text state = {states[i], sizeof states[i], 0};
        mscc_status_reply found;
        find_blocker(comm, absent.of[i], wait, &found);
        if (found.rank != (uint64_t)absent.of[i])
            mscc_say(&state, "waited for rank %d%s", global_rank(comm, (int)found.rank),
                     *found.state ? ", which " : "");
        mscc_say(&state, "%s", found.state);
    }
    for (int i = 0; i < count; i++) {
        mscc_ranks alike = MSCC_ONLY(absent.of[i]);
        for (int other = i + 1; other < count && *states[i]; other++) {
            if (strcmp(states[i], states[other]) != 0) continue;
            mscc_ranks_add(&alike, absent.of[other]);
            *states[other] = '\0';
        }
        if (*states[i]) mscc_say(text, "; %s %s", say_ranks(PHRASE, comm, alike), states[i]);
    }
    return text->at;
}

#define ABSENT_STATES(comm, absent, wait) \
    say_absent_states(MSCC_TEXT(MSCC_MESSAGE_BYTES), comm, absent, wait)

/* ---- Root causes ----------------------------------------------------------------------------- */

/* "; rank 1 waits for rank 3 in group 2; the root cause is rank 3, which ...". Of several ranks
 * that `wait` is for, it takes the first whose chain has a known end. */
static const char *say_root_cause(mscc_text *text, const mscc_comm *comm, mscc_stalled_call wait) {
    static const char *const states[] = {
        [MSCC_IS_OUTSIDE_CALLS] = "is outside any call",
        [MSCC_IS_IN_A_CALL] = "is in a call, and waits for no peer",
        [MSCC_IS_STOPPED] = "is stopped",
        [MSCC_IS_SILENT] = "is stopped or cut off",
        [MSCC_HAS_ENDED] = "has left",
    };
    mscc_wait_chain chain = {.kind = MSCC_IS_UNKNOWN};
    MSCC_FOR_LISTED (peer, wait.absent) {
        const mscc_wait_chain next = mscc_wait_chain_behind(comm, *peer, &wait);
        if (chain.kind >= MSCC_IS_UNKNOWN && next.kind != MSCC_IS_UNKNOWN) chain = next;
    }
    if (chain.kind == MSCC_IS_UNKNOWN) return text->at;
    for (uint32_t i = 1; i < chain.length; i++) {
        mscc_say(text, "; rank %" PRId64 " waits for rank %" PRId64 " in %s", chain.of[i - 1].rank,
                 chain.of[i].rank, chain.of[i].group);
    }
    if (chain.kind == MSCC_WAITS_IN_A_CYCLE)
        return mscc_say(text, "; the root cause is that these ranks wait for each other");
    mscc_say(text, "; the root cause is rank %" PRId64 ", which %s",
             chain.of[chain.length - 1].rank, states[chain.kind]);
    if (chain.length > 1 && *chain.last_call)
        mscc_say(text, " and last entered %s", chain.last_call);
    return text->at;
}

#define ROOT_CAUSE(comm, wait) say_root_cause(MSCC_TEXT(MSCC_MESSAGE_BYTES / 2), comm, wait)

const char *mscc_say_long_wait(mscc_text *text, const mscc_comm *comm, mscc_stalled_call wait,
                               int64_t nanoseconds) {
    mscc_say(text, "rank %d has been waiting %.0f s for %s in %s%s%s; ", mscc_own_global_rank(comm),
             (double)nanoseconds / (1000 * MSCC_MS), say_ranks(PHRASE, comm, wait.absent),
             mscc_say_call(PHRASE, comm, wait),
             ABSENT_STATES(comm, wait.absent, is_set_up(wait) ? NULL : &wait),
             ROOT_CAUSE(comm, wait));
    if (is_set_up(wait) && wait.number == MSCC_JOINING)
        mscc_say(text, "check that all ranks %s; ", stages[MSCC_JOINING].advice);
    return mscc_say(text, "`python -m torch_mscc status %d` shows the whole job", (int)getpid());
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static mscc_status describe_misuse(const mscc_comm *comm, const mscc_fault *fault, int peer) {
    mscc_text *what = PHRASE;
    if (fault->kind == MSCC_FAULT_RANGE) {
        mscc_say(what,
                 "%" PRIu64 " bytes at offset %" PRIu64 " lie outside its %" PRIu64
                 " registered bytes",
                 fault->ours.count, fault->number, fault->theirs.count);
    } else {
        mscc_say(what, fault->kind == MSCC_FAULT_UNALIGNED
                           ? "memory for packets must start at a multiple of 8"
                           : "only the host can signal that semaphore");
    }
    return mscc_fail(MSCC_ERR_PEER, "a kernel of rank %d misused its channel to rank %d: %s",
                     mscc_own_global_rank(comm), peer, what->at);
}

mscc_status mscc_describe_fault(const mscc_comm *comm, const mscc_fault *fault,
                                mscc_engine engine) {
    const char *call = mscc_say_call(
        PHRASE, comm, (mscc_stalled_call){engine, fault->ours.kind, fault->number, {0}});
    const int peer = global_rank(comm, (int)fault->peer);
    if (fault->kind == MSCC_FAULT_MISMATCH && fault->our_tag != fault->their_tag) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "ranks disagree in %s: rank %d has tag %d, but rank %d has tag %d; a GPU "
                         "receives messages in the order in which they were sent",
                         call, mscc_own_global_rank(comm), fault->our_tag, peer, fault->their_tag);
    }
    switch ((mscc_fault_kind)fault->kind) {
        case MSCC_FAULT_MISMATCH:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "ranks disagree in %s: rank %d has %s, but rank %d has %s", call,
                             mscc_own_global_rank(comm), say_side(PHRASE, comm, fault->ours), peer,
                             say_side(PHRASE, comm, fault->theirs));
        case MSCC_FAULT_OVERLAP:
            return mscc_fail(
                MSCC_ERR_OVERLAP,
                "%s started on rank %d while an earlier call of its group was running; "
                "order a graph's replay after the group's other calls, or leave "
                "MSCC_ORDER_GRAPHS on",
                call, mscc_own_global_rank(comm));
        case MSCC_FAULT_OFFSETS:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "ranks disagree in %s: the buffers of rank %d and rank %d are not at "
                             "the same offsets of the same bindings",
                             call, mscc_own_global_rank(comm), peer);
        case MSCC_FAULT_LAYOUT:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "a kernel on rank %d was compiled with headers whose "
                             "MSCC_LAYOUT_VERSION is %" PRIu64
                             ", but this library's is %d; compile it again",
                             mscc_own_global_rank(comm), fault->number, MSCC_LAYOUT_VERSION);
        case MSCC_FAULT_EXPERT_ID:
            return mscc_fail(MSCC_ERR_PEER,
                             "token %" PRIu64 " of rank %d has the expert id %" PRId64
                             " in %s; an id must be from 0 to %u, or -1",
                             fault->ours.count, mscc_own_global_rank(comm),
                             (int64_t)fault->theirs.count, call, fault->theirs.kind - 1);
        case MSCC_FAULT_ROUTES:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "ranks disagree in %s: the routes of rank %d and rank %d are not from "
                             "the same dispatch; combine results in the same order on all ranks, "
                             "and for as many tokens as were dispatched",
                             call, mscc_own_global_rank(comm),
                             global_rank(comm, (int)(fault->theirs.count % (uint64_t)comm->size)));
        case MSCC_FAULT_RANGE:
        case MSCC_FAULT_UNALIGNED:
        case MSCC_FAULT_NOT_OURS: return describe_misuse(comm, fault, peer);
        case MSCC_FAULT_NONE:
        case MSCC_FAULT_ABORTED:
        case MSCC_FAULT_GONE:
        case MSCC_FAULT_POISONED: break;
    }
    if (fault->kind == MSCC_FAULT_ABORTED && comm->suspended) {
        return mscc_fail(MSCC_ERR_PEER,
                         "rank %d replayed a graph while %s was suspended; resume it first",
                         mscc_own_global_rank(comm), mscc_say_label(PHRASE, comm));
    }
    const mscc_presence presence = comm->members[fault->peer].presence;
    const bool unreached = presence == MSCC_IS_OUT_OF_REACH;
    return mscc_fail(MSCC_ERR_PEER, "rank %d %s%s while rank %d waited for it in %s%s", peer,
                     departure_of(&comm->members[fault->peer]),
                     unreached ? say_address(PHRASE, comm, (int)fault->peer) : "",
                     mscc_own_global_rank(comm), call,
                     unreached ? "; if it runs, " MSCC_NETWORK_ADVICE : "");
}

mscc_status mscc_describe_time_out(const mscc_comm *comm, mscc_stalled_call wait,
                                   int64_t timeout_ms) {
    if (mscc_unpack_kind(wait.kind).operation == MSCC_AWAITS_PROXY) {
        return mscc_fail(MSCC_ERR_TIMEOUT,
                         "a kernel of rank %d waited %g s for the proxy of its channel to %s; that "
                         "is the timeout of its group, so start "
                         "the proxy service, and synchronise before loading a kernel or freeing",
                         mscc_own_global_rank(comm), (double)timeout_ms / 1000,
                         say_ranks(PHRASE, comm, wait.absent));
    }
    return mscc_fail(
        MSCC_ERR_TIMEOUT,
        "rank %d waited %g s for %s in %s%s%s; check that every rank makes its call, or "
        "raise the timeout of the group",
        mscc_own_global_rank(comm), (double)timeout_ms / 1000, say_ranks(PHRASE, comm, wait.absent),
        mscc_say_call(PHRASE, comm, wait), ABSENT_STATES(comm, wait.absent, &wait),
        ROOT_CAUSE(comm, wait));
}

mscc_status mscc_describe_interrupt(const mscc_comm *comm, mscc_stalled_call wait) {
    return mscc_fail(MSCC_ERR_INTERRUPTED, "rank %d was interrupted while it waited for %s in %s%s",
                     mscc_own_global_rank(comm), say_ranks(PHRASE, comm, wait.absent),
                     mscc_say_call(PHRASE, comm, wait), ABSENT_STATES(comm, wait.absent, &wait));
}

mscc_status mscc_describe_early_gpu_call(const mscc_comm *comm, mscc_stalled_call barrier,
                                         int peer) {
    mscc_entry last;
    return mscc_fail(
        MSCC_ERR_MISMATCH, "ranks disagree in %s: rank %d has barrier, but rank %d has %s",
        mscc_say_call(PHRASE, comm, barrier), mscc_own_global_rank(comm), global_rank(comm, peer),
        find_last_call(comm, peer, &last) && last.engine == MSCC_CUDA
            ? mscc_say_entry(PHRASE, &last)
            : "a CUDA collective");
}

mscc_status mscc_describe_reset(const mscc_comm *comm, int peer) {
    return mscc_fail(MSCC_ERR_PEER,
                     "a connection between rank %d and rank %d%s in group %s was reset while both "
                     "were running; " MSCC_NETWORK_ADVICE,
                     mscc_own_global_rank(comm), global_rank(comm, peer),
                     say_address(PHRASE, comm, peer), comm->name);
}

mscc_status mscc_describe_gone_receiver(const mscc_comm *comm, int peer) {
    return mscc_fail(MSCC_ERR_PEER, "rank %d %s before a send of rank %d to it in group %s",
                     global_rank(comm, peer), departure_of(&comm->members[peer]),
                     mscc_own_global_rank(comm), comm->name);
}

/* ---- Set-up ---------------------------------------------------------------------------------- */

mscc_status mscc_describe_set_up_departure(const mscc_comm *comm, int peer,
                                           mscc_presence presence) {
    return mscc_fail(MSCC_ERR_PEER, "rank %d %s while rank %d waited for it in the set-up of %s",
                     global_rank(comm, peer), departure(presence), mscc_own_global_rank(comm),
                     say_group(PHRASE, comm->name));
}

mscc_status mscc_describe_set_up_time_out(const mscc_comm *comm, mscc_stage stage,
                                          mscc_ranks absent) {
    return mscc_fail(
        MSCC_ERR_TIMEOUT,
        "%s did not %s %s within %g s%s%s; check that all %d ranks %s, or raise the "
        "timeout of the group",
        say_ranks(PHRASE, comm, absent), stages[stage].what, mscc_say_label(PHRASE, comm),
        (double)mscc_timeout_of(comm, 0) / 1000, ABSENT_STATES(comm, absent, NULL),
        ROOT_CAUSE(comm, mscc_stalled_set_up(stage, absent)), comm->size, stages[stage].advice);
}

mscc_status mscc_describe_set_up_interrupt(const mscc_comm *comm, mscc_ranks absent) {
    return mscc_fail(MSCC_ERR_INTERRUPTED,
                     "rank %d was interrupted while it waited for %s in the set-up of %s%s",
                     mscc_own_global_rank(comm), say_ranks(PHRASE, comm, absent),
                     say_group(PHRASE, comm->name), ABSENT_STATES(comm, absent, NULL));
}

/* ---- The dump -------------------------------------------------------------------------------- */

size_t mscc_dump(char *buffer, size_t capacity) {
    mscc_text text = {.capacity = buffer ? capacity : 0};
    text.at = buffer;
    mscc_say(&text, "recent calls, oldest first:");
    mscc_lock();
    mscc_say_recent_calls(&text, MSCC_FLIGHT_RECORDER_ENTRIES);
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->status == MSCC_OK) continue;
        mscc_say(&text, "\n%s has failed: %s", say_group(PHRASE, comm->name), comm->faults->error);
    }
    mscc_unlock();
    return text.length;
}
