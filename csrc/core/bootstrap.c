#include "core/bootstrap.h"

#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "core/health.h"
#include "core/mail.h"
#include "core/meeting.h"
#include "core/signature.h"

#define STORE_KEY "mscc/invitation"
#define MAGIC "mscc-id"

/* The content of an mscc_unique_id, and of our one key in a store. A store may still hold the
 * invitation of an earlier communicator; its host is then gone, or no longer knows the meeting.
 * The layout is the same in every version, so that a rank can tell when it has met another. */
typedef struct invitation {
    char magic[8];
    uint64_t wire_version;
    uint64_t meeting;
    mscc_address host;
} invitation;

_Static_assert(sizeof(invitation) <= sizeof(mscc_unique_id), "an id holds an invitation");

static mscc_status invite(invitation *made) {
    *made = (invitation){.magic = MAGIC, .wire_version = MSCC_WIRE_VERSION};
    mscc_lock();
    mscc_status status = mscc_service_start(&made->host);
    if (status == MSCC_OK) status = mscc_meeting_open(&made->meeting);
    mscc_unlock();
    return status;
}

mscc_status mscc_unique_id_create(mscc_unique_id *out) {
    if (!out) return mscc_fail(MSCC_ERR_ARGUMENT, "out is NULL");
    invitation made;
    MSCC_TRY(invite(&made));
    memset(out, 0, sizeof *out);
    memcpy(out, &made, sizeof made);
    return MSCC_OK;
}

typedef struct attempt {
    mscc_comm *comm;
    mscc_card card;
    int64_t since;
    bool may_be_stale; /* the failure could be that of an invitation that is out of date */
    mscc_roster roster;
} attempt;

static mscc_status await_roster(attempt *self, const mscc_link *host) {
    mscc_comm *comm = self->comm;
    uint32_t present = 0;
    for (mscc_message message;;) {
        while (mscc_mail_take(comm, MSCC_PRESENT, 0, 0, &message, NULL)) {
            present |= (uint32_t)message.present;
        }
        if (mscc_mail_take(comm, MSCC_ROSTER, 0, 0, &message, NULL)) {
            self->roster = message.roster;
            return MSCC_OK;
        }
        if (mscc_mail_take(comm, MSCC_CANCEL, 0, 0, &message, NULL)) {
            mscc_health_on_verdict(comm, &message.cancel);
        } else if (mscc_mail_take(comm, MSCC_UNKNOWN, 0, 0, &message, NULL)) {
            self->may_be_stale = true;
            return mscc_fail(MSCC_ERR_ARGUMENT,
                             "this id has been used; each group needs a new one");
        } else if (mscc_link_is_lost(host)) {
            self->may_be_stale = present == 0;
            return mscc_fail(MSCC_ERR_PEER,
                             "rank %d, or whichever process made the group's id, died or exited "
                             "while the group was being set up",
                             comm->job_ranks[0]);
        }
        const uint32_t absent = present ? ((1u << comm->world) - 1) & ~present : 1;
        MSCC_TRY(mscc_mail_await(comm, MSCC_JOINING, absent, self->since, INT64_MAX));
    }
}

static mscc_status join(attempt *self, mscc_link *host, uint64_t meeting) {
    mscc_comm *comm = self->comm;
    mscc_mail_discard(comm); /* of an earlier attempt */
    mscc_message message = {.kind = MSCC_JOIN, .from = (uint32_t)comm->rank, .to = meeting};
    message.join = (mscc_join){.world = (uint64_t)comm->world, .card = self->card};
    mscc_link_send(host, &message, -1);
    const mscc_status status = await_roster(self, host);
    if (status == MSCC_OK || self->may_be_stale) return status;
    mscc_health_fail(comm, status);
    message = mscc_message_of_failure(MSCC_CANCEL, comm->status, comm->verdict);
    message.to = meeting;
    mscc_link_send(host, &message, -1);
    return comm->status;
}

/* Under the lock. */
static mscc_status attend(attempt *self, const invitation *invited) {
    const mscc_comm *comm = self->comm;
    const int own = comm->job_ranks[comm->rank], first = comm->job_ranks[0];
    mscc_link *host = NULL;
    self->may_be_stale = false;
    if (memcmp(invited->magic, MAGIC, sizeof invited->magic) != 0) {
        self->may_be_stale = true;
        return mscc_fail(MSCC_ERR_ARGUMENT, "the id is not one that mscc_unique_id_create made");
    }
    if (invited->host.node != self->card.address.node) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "rank %d is on another machine, or in another network namespace, than "
                         "rank %d; all ranks of a group must be on one node",
                         own, first);
    }
    mscc_status status = mscc_link_open(&invited->host, &host);
    self->may_be_stale = status == MSCC_ERR_PEER || status == MSCC_ERR_TIMEOUT;
    if (status == MSCC_ERR_PEER) mscc_set_error("the process that made the group's id has gone");
    MSCC_TRY(status);
    status = invited->wire_version == MSCC_WIRE_VERSION
                 ? join(self, host, invited->meeting)
                 : mscc_fail(MSCC_ERR_MISMATCH,
                             "libmscc is version " MSCC_VERSION
                             " on rank %d but another on rank %d; "
                             "give all ranks the same install",
                             own, first);
    mscc_link_release(host);
    return status;
}

static mscc_status attend_unlocked(attempt *self, const invitation *invited) {
    mscc_lock();
    const mscc_status status = attend(self, invited);
    mscc_unlock();
    return status;
}

static mscc_status host_through_store(attempt *self, const mscc_store *store) {
    invitation made;
    MSCC_TRY(invite(&made));
    const mscc_status status = store->set(store->context, STORE_KEY, &made, sizeof made) == 0
                                   ? attend_unlocked(self, &made)
                                   : mscc_fail(MSCC_ERR_SYSTEM, "cannot write to the store");
    if (status == MSCC_OK) return MSCC_OK;
    /* The meeting must end even if we could not reach it through a socket. */
    mscc_lock();
    mscc_health_fail(self->comm, status);
    mscc_message cancel =
        mscc_message_of_failure(MSCC_CANCEL, self->comm->status, self->comm->verdict);
    cancel.to = made.meeting;
    mscc_meeting_on_cancel(&cancel);
    mscc_unlock();
    return status;
}

static mscc_status attend_through_store(attempt *self, const mscc_store *store) {
    for (int64_t pause = MSCC_MS / 10;; pause = MSCC_MIN_OF(pause * 2, 20 * MSCC_MS)) {
        invitation found = {0};
        size_t bytes = 0;
        if (store->get(store->context, STORE_KEY, &found, sizeof found, &bytes) != 0) {
            return mscc_fail(MSCC_ERR_SYSTEM,
                             "cannot read from the store; has its host, often rank 0, died?");
        }
        mscc_status status = attend_unlocked(self, &found);
        if (status == MSCC_OK || !self->may_be_stale) return status;
        mscc_lock();
        status = mscc_mail_await(self->comm, MSCC_JOINING, 1, self->since, 0);
        mscc_unlock();
        MSCC_TRY(status);
        mscc_sleep(pause);
    }
}

/* Every rank compares all cards with rank 0's, so all reach the same verdict. */
static mscc_status compare_cards(const mscc_comm *comm, const mscc_roster *roster) {
    const mscc_card *first = &roster->cards[0];
    const int *ranks = comm->job_ranks;
    for (int rank = 1; rank < comm->world; rank++) {
        const mscc_card *card = &roster->cards[rank];
        if (strcmp(first->version, card->version) != 0) {
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "libmscc is version %s on rank %d but %s on rank %d; give all ranks "
                             "the same install",
                             first->version, ranks[0], card->version, ranks[rank]);
        }
        MSCC_TRY(mscc_settings_compare(&first->settings, ranks[0], &card->settings, ranks[rank]));
    }
    return MSCC_OK;
}

/* Under the lock. Links to all that it can, so that they hear of a failure. */
static mscc_status link_to_peers(attempt *self) {
    mscc_comm *comm = self->comm;
    mscc_status outcome = MSCC_OK;
    if (!*comm->name) {
        snprintf(comm->name, sizeof comm->name, "%06x",
                 (unsigned)(self->roster.cards[0].comm >> 40));
    }
    for (int peer = 0; peer < comm->world; peer++) {
        comm->ids[peer] = self->roster.cards[peer].comm;
        if (peer == comm->rank) continue;
        const mscc_address *address = &self->roster.cards[peer].address;
        mscc_status status;
        while ((status = mscc_link_open(address, &comm->links[peer])) == MSCC_ERR_TIMEOUT) {
            MSCC_TRY(mscc_mail_await(comm, MSCC_SETTING_UP, 1u << peer, self->since, MSCC_MS));
        }
        if (status == MSCC_ERR_PEER) mscc_describe_set_up_departure(comm, peer, MSCC_HAS_DIED);
        if (status != MSCC_OK) outcome = status;
    }
    return outcome;
}

mscc_status mscc_bootstrap(mscc_comm *comm, const mscc_store *store, const mscc_unique_id *id) {
    attempt self = {.comm = comm, .since = mscc_now()};
    self.card = (mscc_card){.comm = comm->id,
                            .version = MSCC_VERSION,
                            .job_rank = comm->job_ranks[comm->rank],
                            .settings = comm->settings};
    mscc_lock();
    mscc_status status = mscc_service_start(&self.card.address);
    mscc_unlock();
    MSCC_TRY(status);
    const mscc_signature creation = {0, mscc_pack_kind(MSCC_OP_CREATE, 0, MSCC_SUM, 0, false)};
    mscc_comm_note_call(comm, MSCC_HOST, creation, 0, 0, false);

    if (id) {
        invitation given;
        memcpy(&given, id, sizeof given);
        MSCC_TRY(attend_unlocked(&self, &given));
    } else if (comm->rank == 0) {
        MSCC_TRY(host_through_store(&self, store));
    } else {
        MSCC_TRY(attend_through_store(&self, store));
    }
    MSCC_TRY(compare_cards(comm, &self.roster));
    mscc_lock();
    status = link_to_peers(&self);
    mscc_unlock();
    return status;
}
