#include "core/mail.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "core/health.h"

typedef struct mscc_letter {
    struct mscc_letter *next;
    int descriptor;
    mscc_message message;
} mscc_letter;

void mscc_mail_deliver(mscc_comm *comm, const mscc_message *message, int *descriptor) {
    mscc_letter *letter = malloc(sizeof *letter), **end = &comm->mailbox;
    if (!letter) {
        mscc_health_fail(comm, mscc_fail_errno("keep a peer's message"));
        return;
    }
    *letter = (mscc_letter){.descriptor = *descriptor, .message = *message};
    *descriptor = -1;
    while (*end) end = &(*end)->next;
    *end = letter;
}

static void drop(mscc_letter **at) {
    mscc_letter *letter = *at;
    *at = letter->next;
    if (letter->descriptor >= 0) close(letter->descriptor);
    free(letter);
}

bool mscc_mail_take(mscc_comm *comm, mscc_kind kind, int from, uint64_t topic,
                    mscc_message *message, int *descriptor) {
    for (mscc_letter **at = &comm->mailbox; *at; at = &(*at)->next) {
        const mscc_message *held = &(*at)->message;
        if (held->kind != kind || (int)held->from != from) continue;
        if (kind == MSCC_PARCEL && held->parcel.topic != topic) continue;
        *message = *held;
        if (descriptor) {
            *descriptor = (*at)->descriptor;
            (*at)->descriptor = -1;
        }
        drop(at);
        return true;
    }
    return false;
}

void mscc_mail_discard(mscc_comm *comm) {
    while (comm->mailbox) drop(&comm->mailbox);
}

static mscc_status collect(mscc_comm *comm, uint64_t topic, uint32_t missing, char *all,
                           size_t bytes, int *descriptors) {
    for (const int64_t deadline = mscc_comm_deadline(comm);; mscc_await_news(deadline)) {
        MSCC_FOR_RANKS (peer, missing) {
            mscc_message message;
            if (!mscc_mail_take(comm, MSCC_PARCEL, (int)peer, topic, &message,
                                descriptors ? &descriptors[peer] : NULL)) {
                continue;
            }
            if (all) memcpy(all + peer * bytes, message.parcel.bytes, bytes);
            missing &= ~(1u << peer);
            if (descriptors && descriptors[peer] < 0) {
                return mscc_fail(MSCC_ERR_SYSTEM,
                                 "cannot receive a peer's memory; raise the limit "
                                 "on open files (ulimit -n)");
            }
        }
        if (missing == 0) return MSCC_OK;
        if (comm->status != MSCC_OK) return mscc_fail(comm->status, "%s", comm->verdict);
        MSCC_FOR_RANKS (peer, missing) {
            if (comm->presence[peer] == MSCC_IS_HERE) continue;
            return mscc_fail(MSCC_ERR_PEER, "rank %u %s while rank %d waited for it to set up",
                             peer, mscc_spell_presence(comm->presence[peer]), comm->rank);
        }
        if (mscc_now() >= deadline) {
            char ranks[MSCC_RANKS_TEXT];
            return mscc_fail(
                MSCC_ERR_TIMEOUT, "%s did not %s within %g s", mscc_spell_ranks(missing, ranks),
                topic == MSCC_TOPIC_CUDA ? "make the group's first collective call on a GPU"
                                         : "finish setting up",
                (double)comm->timeout_ms / 1000);
        }
    }
}

mscc_status mscc_mail_collect(mscc_comm *comm, uint64_t topic, uint32_t senders, void *all,
                              size_t bytes, int *descriptors) {
    mscc_lock();
    const mscc_status status = collect(comm, topic, senders, all, bytes, descriptors);
    mscc_unlock();
    return status;
}

static uint32_t peers_of(const mscc_comm *comm) {
    return ((1u << comm->world) - 1) & ~(1u << comm->rank);
}

static void post(mscc_comm *comm, uint64_t topic, const void *mine, size_t bytes, int descriptor) {
    mscc_message message = {.kind = MSCC_PARCEL, .parcel.topic = topic};
    if (bytes != 0) memcpy(message.parcel.bytes, mine, bytes);
    mscc_lock();
    mscc_comm_send_to_all(comm, &message, descriptor);
    mscc_unlock();
}

mscc_status mscc_mail_exchange(mscc_comm *comm, uint64_t topic, const void *mine, void *all,
                               size_t bytes) {
    post(comm, topic, mine, bytes, -1);
    if (all) memcpy((char *)all + (size_t)comm->rank * bytes, mine, bytes);
    return mscc_mail_collect(comm, topic, peers_of(comm), all, bytes, NULL);
}

mscc_status mscc_mail_share_segments(mscc_comm *comm, uint64_t topic,
                                     const mscc_transport *transport, int device, size_t bytes,
                                     mscc_segment segments[], bool *mapped) {
    int own = -1, descriptors[MSCC_MAX_RANKS];
    memset(descriptors, -1, sizeof descriptors);
    MSCC_TRY(transport->create(device, bytes, &segments[comm->rank], &own));
    post(comm, topic, NULL, 0, own);
    close(own);

    const mscc_status collected =
        mscc_mail_collect(comm, topic, peers_of(comm), NULL, 0, descriptors);
    mscc_status status = collected;
    for (int peer = 0; peer < comm->world; peer++) {
        if (descriptors[peer] < 0) continue;
        if (status == MSCC_OK)
            status = transport->attach(device, bytes, descriptors[peer], &segments[peer]);
        close(descriptors[peer]);
    }
    if (!mapped) return status;
    *mapped = status == MSCC_OK;
    return collected;
}
