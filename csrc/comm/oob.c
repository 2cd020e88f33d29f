#include "comm/oob.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/log.h"
#include "comm/fault_state.h"
#include "comm/remote_status.h"
#include "comm/shrinking.h"
#include "comm/store_errors.h"
#include "comm/watchdog.h"

typedef struct mscc_oob_entry {
    struct mscc_oob_entry *next;
    int descriptor;
    int64_t came_at;
    mscc_message message;
} mscc_oob_entry;

void mscc_oob_deliver(mscc_comm *comm, const mscc_message *message, int *descriptor) {
    mscc_oob_entry *entry = malloc(sizeof *entry), **end = &comm->faults->mailbox;
    if (!entry) {
        mscc_watchdog_fail(comm, mscc_fail_errno("keep a peer's message"));
        return;
    }
    *entry =
        (mscc_oob_entry){.descriptor = *descriptor, .came_at = mscc_now(), .message = *message};
    *descriptor = -1;
    while (*end) end = &(*end)->next;
    *end = entry;
}

static void drop(mscc_oob_entry **at) {
    mscc_oob_entry *entry = *at;
    *at = entry->next;
    if (entry->descriptor >= 0) close(entry->descriptor);
    free(entry);
}

static bool matches(const mscc_message *held, mscc_kind kind, int from, uint64_t oob_tag) {
    return held->kind == kind && (int)held->from == from &&
           (kind != MSCC_OOB_PAYLOAD || held->oob_payload.oob_tag == oob_tag);
}

bool mscc_oob_take(mscc_comm *comm, mscc_kind kind, int from, uint64_t oob_tag,
                   mscc_message *message, int *descriptor) {
    for (mscc_oob_entry **at = &comm->faults->mailbox; *at; at = &(*at)->next) {
        if (!matches(&(*at)->message, kind, from, oob_tag)) continue;
        *message = (*at)->message;
        if (descriptor) {
            *descriptor = (*at)->descriptor;
            (*at)->descriptor = -1;
        }
        drop(at);
        return true;
    }
    return false;
}

void mscc_oob_discard(mscc_comm *comm) {
    while (comm->faults->mailbox) drop(&comm->faults->mailbox);
}

bool mscc_oob_has_waited(const mscc_comm *comm, int from, uint64_t oob_tag, int64_t since) {
    const mscc_oob_entry *entry = comm->faults->mailbox;
    while (entry && !matches(&entry->message, MSCC_OOB_PAYLOAD, from, oob_tag)) entry = entry->next;
    return entry && entry->came_at <= since;
}

static uint32_t peers_of(const mscc_comm *comm) {
    return ((1u << comm->local_size) - 1) & ~(1u << comm->local_rank);
}

static bool has_died_in(const mscc_comm *other, int global_rank) {
    if (other->scope == MSCC_BEYOND_JOB || mscc_first_loss_at(other) == 0) return false;
    const mscc_member *member = other->members, *end = member + other->size;
    if (other->scope == MSCC_PART_OF_JOB) {
        while (member < end && member->global_rank != global_rank) member++;
    } else {
        member += MSCC_MIN_OF(global_rank, other->size);
    }
    return member < end && member->presence == MSCC_HAS_DIED;
}

static bool has_died_elsewhere(const mscc_comm *comm, int peer) {
    const mscc_link *link = mscc_comm_link_to(comm, peer);
    if (link || comm->scope != MSCC_PART_OF_JOB) return link && mscc_link_is_lost(link);
    const mscc_comm *other = mscc_comms;
    while (other && !has_died_in(other, comm->members[peer].global_rank)) other = other->next;
    return other != NULL;
}

static mscc_presence departure_from_job(const mscc_comm *comm, int peer) {
    const mscc_presence presence = mscc_departure_of(comm, peer);
    return comm->creation->options->replaces_parent && mscc_may_be_back(presence) ? MSCC_IS_HERE
                                                                                  : presence;
}

static mscc_presence end_in_parent(const mscc_comm *comm, int peer) {
    const mscc_comm_options *options = comm->creation->options;
    return options->parent ? mscc_end_of(options->parent, options->parent_ranks[peer])
                           : MSCC_IS_HERE;
}

static mscc_status check_presence(const mscc_comm *comm, int peer, mscc_stage stage) {
    mscc_presence presence = comm->members[peer].presence;
    if (presence == MSCC_IS_HERE && stage == MSCC_JOINING)
        presence = departure_from_job(comm, peer);
    if (presence == MSCC_IS_HERE && stage == MSCC_JOINING) presence = end_in_parent(comm, peer);
    if (presence == MSCC_IS_HERE && has_died_elsewhere(comm, peer)) presence = MSCC_HAS_DIED;
    if (presence == MSCC_IS_HERE) return MSCC_OK;
    /* The next attempt must do without it. One that has only given this attempt up may be back. */
    const mscc_comm_options *options = comm->creation ? comm->creation->options : NULL;
    if (options && options->parent && comm->members[peer].presence == MSCC_IS_HERE)
        mscc_watchdog_on_loss(options->parent, options->parent_ranks[peer]);
    return mscc_describe_set_up_departure(comm, peer, presence);
}

static void poll_store_errors(mscc_comm *comm) {
    mscc_comm_error posted;
    comm->creation->errors->joined = comm->faults->absent.count != 0;
    mscc_unlock();
    const bool found = mscc_store_errors_read(comm->creation->errors, &posted);
    comm->creation->errors->next_look += comm->size * MSCC_STORE_TURN;
    mscc_lock();
    if (found) mscc_watchdog_on_comm_error(comm, &posted);
}

mscc_status mscc_oob_may_wait(const mscc_comm *comm, mscc_stage stage, mscc_ranks absent,
                              int64_t since) {
    if (comm->status != MSCC_OK) return mscc_fail(comm->status, "%s", comm->faults->error);
    const int *cancel = comm->creation ? comm->creation->options->cancel : NULL;
    if (cancel && __atomic_load_n(cancel, __ATOMIC_RELAXED))
        return mscc_fail(MSCC_ERR_PEER, "rank %d gave up creating its group",
                         mscc_own_global_rank(comm));
    const mscc_stalled_call wait = mscc_stalled_set_up(stage, absent);
    mscc_note_wait(comm, mscc_own_activity(), wait, since);
    if (mscc_is_interrupted(since)) return mscc_describe_set_up_interrupt(comm, absent);
    if ((mscc_now() - since) / MSCC_MS < mscc_timeout_of(comm, 0)) return MSCC_OK;
    return mscc_describe_set_up_time_out(comm, stage, absent);
}

mscc_status mscc_oob_await(mscc_comm *comm, mscc_stage stage, mscc_ranks absent, int64_t since,
                           int64_t pause) {
    if (comm->status != MSCC_OK) return mscc_fail(comm->status, "%s", comm->faults->error);
    if (comm->creation) MSCC_TRY(mscc_service_check());
    if (stage == MSCC_JOINING) mscc_watch_absent(comm, absent);
    /* Nobody can have finished before all have joined, so until then any departure is fatal. */
    for (int peer = 0; stage == MSCC_JOINING && peer < comm->size; peer++) {
        if (peer != comm->rank) MSCC_TRY(check_presence(comm, peer, stage));
    }
    MSCC_FOR_LISTED (peer, absent) {
        if (*peer != comm->rank) MSCC_TRY(check_presence(comm, *peer, stage));
    }
    MSCC_TRY(mscc_oob_may_wait(comm, stage, absent, since));
    const int64_t now = mscc_now();
    if (comm->creation && now >= comm->creation->errors->next_look) {
        poll_store_errors(comm);
    } else {
        mscc_await_news(now + MSCC_MIN_OF(pause, MSCC_STORE_ERRORS_EVERY));
    }
    return MSCC_OK;
}

mscc_status mscc_oob_await_root(mscc_comm *comm, const mscc_link *root, mscc_kind kind,
                                mscc_stage stage, int64_t since, mscc_message *message) {
    while (!mscc_oob_take(comm, kind, 0, 0, message, NULL)) {
        if (mscc_oob_take(comm, MSCC_CANCEL, 0, 0, message, NULL)) {
            mscc_watchdog_on_comm_error(comm, &message->cancel);
        } else if (mscc_oob_take(comm, MSCC_UNKNOWN, 0, 0, message, NULL)) {
            return mscc_fail(MSCC_ERR_ARGUMENT,
                             "this id has been used; each group needs a new one");
        } else if (mscc_link_is_lost(root)) {
            return mscc_fail(MSCC_ERR_PEER,
                             "rank %d, or whichever process made the group's id, died or exited "
                             "while the group was being set up",
                             comm->members[0].global_rank);
        }
        const mscc_ranks absent =
            comm->faults->absent.count != 0 ? comm->faults->absent : MSCC_ONLY(0);
        MSCC_TRY(mscc_oob_await(comm, stage, absent, since, INT64_MAX));
    }
    return MSCC_OK;
}

void mscc_oob_post(mscc_comm *comm, int peer, uint64_t oob_tag, const void *data, size_t bytes,
                   int descriptor) {
    mscc_message message = {
        .kind = MSCC_OOB_PAYLOAD, .from = (uint32_t)peer, .oob_payload.oob_tag = oob_tag};
    memcpy(message.oob_payload.bytes, data, bytes);
    if (comm->remote) mscc_remote_watch(comm, peer);
    if (peer == comm->rank) {
        int copy = descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
        mscc_oob_deliver(comm, &message, &copy);
        if (copy >= 0) close(copy);
        mscc_announce_news();
    } else {
        mscc_comm_send(comm, peer, &message, descriptor);
    }
}

void mscc_oob_send(mscc_comm *comm, int peer, uint64_t oob_tag, const void *data, size_t bytes,
                   int descriptor) {
    mscc_lock();
    mscc_oob_post(comm, peer, oob_tag, data, bytes, descriptor);
    mscc_unlock();
}

mscc_status mscc_oob_recv(mscc_comm *comm, int peer, uint64_t oob_tag, void *data, size_t bytes,
                          int *descriptor) {
    mscc_message message;
    mscc_status status = MSCC_OK;
    mscc_lock();
    if (comm->remote) mscc_remote_watch(comm, peer);
    for (const int64_t since = mscc_now();
         status == MSCC_OK &&
         !mscc_oob_take(comm, MSCC_OOB_PAYLOAD, peer, oob_tag, &message, descriptor);) {
        status = mscc_oob_await(comm, MSCC_PAIRING, MSCC_ONLY(peer), since, INT64_MAX);
    }
    mscc_unlock();
    if (status != MSCC_OK) return mscc_watchdog_fail_here(comm, status);
    memcpy(data, message.oob_payload.bytes, bytes);
    return MSCC_OK;
}

static mscc_status collect(mscc_comm *comm, uint64_t oob_tag, uint32_t missing, char *all,
                           size_t bytes, int *descriptors) {
    const mscc_stage stage = oob_tag == MSCC_OOB_CUDA      ? MSCC_STARTING_GPU
                             : oob_tag == MSCC_OOB_SUSPEND ? MSCC_SUSPENDING
                                                           : MSCC_SETTING_UP;
    for (const int64_t since = mscc_now();;) {
        MSCC_FOR_RANKS (peer, missing) {
            mscc_message message;
            if (!mscc_oob_take(comm, MSCC_OOB_PAYLOAD, comm->local_to_rank[peer], oob_tag, &message,
                               descriptors ? &descriptors[peer] : NULL)) {
                continue;
            }
            if (all) memcpy(all + peer * bytes, message.oob_payload.bytes, bytes);
            missing &= ~(1u << peer);
            if (descriptors && descriptors[peer] < 0) {
                return mscc_fail(MSCC_ERR_SYSTEM,
                                 "cannot receive a peer's memory; raise the limit "
                                 "on open files (ulimit -n)");
            }
        }
        if (missing == 0) return MSCC_OK;
        mscc_ranks absent = {0};
        MSCC_FOR_RANKS (peer, missing) mscc_ranks_add(&absent, comm->local_to_rank[peer]);
        MSCC_TRY(mscc_oob_await(comm, stage, absent, since, INT64_MAX));
    }
}

mscc_status mscc_oob_collect(mscc_comm *comm, uint64_t oob_tag, uint32_t senders, void *all,
                             size_t bytes, int *descriptors) {
    mscc_lock();
    const mscc_status status = collect(comm, oob_tag, senders, all, bytes, descriptors);
    mscc_unlock();
    return status;
}

static void post(mscc_comm *comm, uint64_t oob_tag, const void *mine, size_t bytes,
                 int descriptor) {
    mscc_message message = {.kind = MSCC_OOB_PAYLOAD, .oob_payload.oob_tag = oob_tag};
    if (bytes != 0) memcpy(message.oob_payload.bytes, mine, bytes);
    mscc_lock();
    MSCC_FOR_RANKS (peer, peers_of(comm))
        mscc_comm_send(comm, comm->local_to_rank[peer], &message, descriptor);
    mscc_unlock();
}

mscc_status mscc_oob_allgather(mscc_comm *comm, uint64_t oob_tag, const void *mine, void *all,
                               size_t bytes) {
    post(comm, oob_tag, mine, bytes, -1);
    if (all) memcpy((char *)all + (size_t)comm->local_rank * bytes, mine, bytes);
    return mscc_oob_collect(comm, oob_tag, peers_of(comm), all, bytes, NULL);
}

mscc_status mscc_oob_share_segments(mscc_comm *comm, uint64_t oob_tag,
                                    const mscc_transport *transport, int device, size_t bytes,
                                    mscc_segment segments[], uint32_t *peers) {
    int own = -1, descriptors[MSCC_MAX_RANKS];
    memset(descriptors, -1, sizeof descriptors);
    MSCC_TRY(transport->create(device, bytes, &segments[comm->local_rank], &own));
    post(comm, oob_tag, NULL, 0, own);
    close(own);

    mscc_status status = mscc_oob_collect(comm, oob_tag, peers_of(comm), NULL, 0, descriptors);
    for (int peer = 0; peer < comm->local_size; peer++) {
        if (descriptors[peer] < 0) continue;
        if (status == MSCC_OK && (!peers || *peers >> peer & 1)) {
            status = transport->attach(device, bytes, descriptors[peer], &segments[peer]);
            if (status != MSCC_OK && peers) {
                mscc_log(MSCC_LOG_INFO, "rank %d cannot map the scratch of rank %d: %s",
                         mscc_own_global_rank(comm), mscc_local_member(comm, peer)->global_rank,
                         mscc_last_error());
                *peers &= ~(1u << peer);
                status = MSCC_OK;
            }
        }
        close(descriptors[peer]);
    }
    return status;
}

void mscc_oob_on_absent(mscc_comm *comm, const mscc_ranks *absent) {
    MSCC_FOR_LISTED (rank, *absent) {
        if (*rank >= comm->size) return;
    }
    comm->faults->absent = *absent;
}

bool mscc_oob_knows_absent(const mscc_comm *comm) {
    return comm->faults->absent.count != 0;
}
