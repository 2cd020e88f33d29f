#include "core/wording.h"

#include <inttypes.h>
#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "core/signature.h"

#define PHRASE MSCC_TEXT(320)

/* ---- Phrases --------------------------------------------------------------------------------- */

static int own_rank(const mscc_comm *comm) {
    return comm->job_ranks[comm->rank];
}

static const char *engine_name(unsigned engine) {
    return engine == MSCC_HOST ? "CPU" : "CUDA";
}

static const char *departure(mscc_presence presence) {
    static const char *const texts[] = {
        [MSCC_IS_HERE] = "gave up",
        [MSCC_HAS_LEFT] = "destroyed its group",
        [MSCC_HAS_ABORTED] = "aborted its group",
        [MSCC_HAS_DIED] = "died or exited",
    };
    return texts[presence];
}

static const char *say_group(mscc_text *text, const char *name) {
    return mscc_say(text, "%s%s", *name ? "group " : "a new group", name);
}

/* "rank 1, rank 2 and rank 3". A call that waits for no peer waits for a transfer of our own. */
static const char *say_ranks(mscc_text *text, const mscc_comm *comm, uint32_t mask) {
    if (mask == 0) mask = 1u << comm->rank;
    for (uint32_t rest = mask; rest; rest &= rest - 1) {
        const char *joint = rest == mask ? "" : rest & (rest - 1) ? ", " : " and ";
        mscc_say(text, "%srank %d", joint, comm->job_ranks[__builtin_ctz(rest)]);
    }
    return text->at;
}

/* "reduce(count=8, dtype=float32, op=SUM, root=2)". `root` is the job's number for it. */
static const char *say_signature(mscc_text *text, mscc_signature signature, int root) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    const mscc_operation_info *operation = mscc_operation_of(kind.operation);
    if (kind.operation == MSCC_OP_BARRIER) return mscc_say(text, "%s", operation->name);
    mscc_say(text, "%s(count=%" PRIu64 "%s, dtype=%s", operation->name, signature.count,
             kind.uneven ? " for this pair" : "", mscc_dtype_of(kind.dtype)->name);
    if (operation->reduces) mscc_say(text, ", op=%s", mscc_reduction_name(kind.reduction));
    if (operation->rooted) mscc_say(text, ", root=%d", root);
    return mscc_say(text, ")");
}

static const char *say_side(mscc_text *text, const mscc_comm *comm, mscc_signature signature) {
    const unsigned root = mscc_unpack_kind(signature.kind).root;
    return say_signature(text, signature, comm->job_ranks[root % MSCC_MAX_RANKS]);
}

/* "all_reduce (CUDA call 7 of group 0)". */
static const char *say_call(mscc_text *text, const mscc_comm *comm, mscc_wait wait) {
    const unsigned operation = mscc_unpack_kind(wait.kind).operation;
    const bool pair = mscc_is_transfer(operation);
    return mscc_say(text, "%s (%s %s %" PRIu64 " of %sgroup %s)",
                    mscc_operation_of(operation)->name, engine_name(wait.engine),
                    pair ? "message" : "call", wait.number + 1, pair ? "the pair in " : "",
                    comm->name);
}

/* ---- Journals -------------------------------------------------------------------------------- */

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
    mscc_entry entries[MSCC_JOURNAL_ENTRIES];
    const int64_t now = mscc_roughly_now();
    for (int i = mscc_journal_read(mscc_own_journal(), entries, most); i-- > 0;) {
        mscc_say(text, "\n  %.2f s ago: rank %d entered %s",
                 (double)MSCC_MAX_OF(now - entries[i].at, 0) / (1000 * MSCC_MS), entries[i].rank,
                 mscc_say_entry(PHRASE, &entries[i]));
    }
}

static bool find_last_call(const mscc_comm *comm, int peer, mscc_entry *last) {
    const mscc_link *link = mscc_comm_link_to(comm, peer);
    mscc_entry entries[MSCC_JOURNAL_ENTRIES];
    const int count =
        mscc_journal_read(link ? mscc_link_journal(link) : NULL, entries, MSCC_JOURNAL_ENTRIES);
    for (int i = 0; i < count; i++) {
        *last = entries[i];
        /* The peer's process may hold other ranks of this group too. */
        if (strcmp(last->group, comm->name) != 0 || last->rank == comm->job_ranks[peer])
            return true;
    }
    return false;
}

/* "stopped running, and last entered ...", or nothing if we have never met the peer. */
static void say_state(mscc_text *text, const mscc_comm *comm, int peer, const mscc_wait *wait) {
    mscc_entry last;
    if (!find_last_call(comm, peer, &last)) return;
    if (comm->presence[peer] != MSCC_IS_HERE) {
        mscc_say(text, "%s, and ", departure(comm->presence[peer]));
    } else if (mscc_link_is_stopped(mscc_comm_link_to(comm, peer))) {
        mscc_say(text, "stopped running, and ");
    }
    mscc_say(text, "last entered ");
    mscc_say_entry(text, &last);
    if (!wait && !comm->links[peer] && strcmp(last.group, comm->name) == 0) {
        mscc_say(text, ", and may have given up before this rank came");
    }
    if (wait && wait->engine == MSCC_CUDA && last.engine == MSCC_CUDA &&
        !mscc_is_transfer(mscc_unpack_kind(wait->kind).operation) && last.number > wait->number &&
        strcmp(last.group, comm->name) == 0) {
        mscc_say(text, ", but the GPU has not got that far");
    }
}

/* "; rank 1 and rank 2 last entered ...; rank 3 ...". `wait` is NULL for a set-up. */
static const char *say_whereabouts(mscc_text *text, const mscc_comm *comm, uint32_t absent,
                                   const mscc_wait *wait) {
    char states[MSCC_MAX_RANKS][256] = {""};
    MSCC_FOR_RANKS (peer, absent) {
        say_state(&(mscc_text){states[peer], sizeof states[peer], 0}, comm, (int)peer, wait);
    }
    while (absent != 0) {
        const char *state = states[__builtin_ctz(absent)];
        uint32_t alike = 0;
        MSCC_FOR_RANKS (peer, absent) alike |= (uint32_t)(strcmp(states[peer], state) == 0) << peer;
        if (*state) mscc_say(text, "; %s %s", say_ranks(PHRASE, comm, alike), state);
        absent &= ~alike;
    }
    return text->at;
}

#define WHEREABOUTS(comm, absent, wait) \
    say_whereabouts(MSCC_TEXT(MSCC_MESSAGE_BYTES), comm, absent, wait)

/* ---- Calls ----------------------------------------------------------------------------------- */

mscc_status mscc_describe_fault(const mscc_comm *comm, const mscc_fault *fault,
                                mscc_engine engine) {
    const char *call =
        say_call(PHRASE, comm, (mscc_wait){engine, fault->ours.kind, fault->number, 0});
    const int peer = comm->job_ranks[fault->peer];
    switch (fault->kind) {
        case MSCC_FAULT_MISMATCH:
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "ranks disagree in %s: rank %d has %s, but rank %d has %s", call,
                             own_rank(comm), say_side(PHRASE, comm, fault->ours), peer,
                             say_side(PHRASE, comm, fault->theirs));
        case MSCC_FAULT_OVERLAP:
            return mscc_fail(
                MSCC_ERR_OVERLAP,
                "%s started on rank %d while an earlier call of its group was running; "
                "order a graph's replay after the group's other calls, or leave "
                "MSCC_ORDER_GRAPHS on",
                call, own_rank(comm));
        default:
            return mscc_fail(MSCC_ERR_PEER, "rank %d %s while rank %d waited for it in %s", peer,
                             departure(comm->presence[fault->peer]), own_rank(comm), call);
    }
}

mscc_status mscc_describe_time_out(const mscc_comm *comm, mscc_wait wait, int64_t timeout_ms) {
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "rank %d waited %g s for %s in %s%s; check that every rank makes its call, or "
                     "raise the time-out",
                     own_rank(comm), (double)timeout_ms / 1000,
                     say_ranks(PHRASE, comm, wait.absent), say_call(PHRASE, comm, wait),
                     WHEREABOUTS(comm, wait.absent, &wait));
}

mscc_status mscc_describe_interrupt(const mscc_comm *comm, mscc_wait wait) {
    return mscc_fail(MSCC_ERR_INTERRUPTED, "rank %d was interrupted while it waited for %s in %s%s",
                     own_rank(comm), say_ranks(PHRASE, comm, wait.absent),
                     say_call(PHRASE, comm, wait), WHEREABOUTS(comm, wait.absent, &wait));
}

mscc_status mscc_describe_early_gpu_call(const mscc_comm *comm, mscc_wait barrier, int peer) {
    mscc_entry last;
    return mscc_fail(MSCC_ERR_MISMATCH,
                     "ranks disagree in %s: rank %d has barrier, but rank %d has %s",
                     say_call(PHRASE, comm, barrier), own_rank(comm), comm->job_ranks[peer],
                     find_last_call(comm, peer, &last) && last.engine == MSCC_CUDA
                         ? mscc_say_entry(PHRASE, &last)
                         : "a CUDA collective");
}

mscc_status mscc_describe_gone_receiver(const mscc_comm *comm, int peer) {
    return mscc_fail(MSCC_ERR_PEER, "rank %d %s before a send of rank %d to it in group %s",
                     comm->job_ranks[peer], departure(comm->presence[peer]), own_rank(comm),
                     comm->name);
}

/* ---- Set-up ---------------------------------------------------------------------------------- */

mscc_status mscc_describe_set_up_departure(const mscc_comm *comm, int peer,
                                           mscc_presence presence) {
    return mscc_fail(MSCC_ERR_PEER, "rank %d %s while rank %d waited for it in the set-up of %s",
                     comm->job_ranks[peer], departure(presence), own_rank(comm),
                     say_group(PHRASE, comm->name));
}

mscc_status mscc_describe_set_up_time_out(const mscc_comm *comm, mscc_stage stage,
                                          uint32_t absent) {
    static const struct {
        const char *deed, *advice;
    } stages[] = {
        [MSCC_JOINING] = {"join", "started, and create their groups in the same order"},
        [MSCC_SETTING_UP] = {"finish setting up", "are running"},
        [MSCC_STARTING_GPU] = {"make the first CUDA collective of", "make that call"},
    };
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "%s did not %s %s within %g s%s; check that all %d ranks %s, or raise the "
                     "time-out",
                     say_ranks(PHRASE, comm, absent), stages[stage].deed,
                     say_group(PHRASE, comm->name), (double)comm->timeout_ms / 1000,
                     WHEREABOUTS(comm, absent, NULL), comm->world, stages[stage].advice);
}

mscc_status mscc_describe_set_up_interrupt(const mscc_comm *comm, uint32_t absent) {
    return mscc_fail(MSCC_ERR_INTERRUPTED,
                     "rank %d was interrupted while it waited for %s in the set-up of %s%s",
                     own_rank(comm), say_ranks(PHRASE, comm, absent), say_group(PHRASE, comm->name),
                     WHEREABOUTS(comm, absent, NULL));
}

/* ---- The dump -------------------------------------------------------------------------------- */

size_t mscc_dump(char *buffer, size_t capacity) {
    mscc_text text = {.capacity = buffer ? capacity : 0};
    text.at = buffer;
    mscc_say(&text, "recent calls, oldest first:");
    mscc_lock();
    mscc_say_recent_calls(&text, MSCC_JOURNAL_ENTRIES);
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (comm->status == MSCC_OK) continue;
        mscc_say(&text, "\n%s has failed: %s", say_group(PHRASE, comm->name), comm->verdict);
    }
    mscc_unlock();
    return text.length;
}
