#include "core/bootstrap.h"

#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "core/mail.h"
#include "core/meeting.h"

#define STORE_KEY "mscc/invitation"
#define MAGIC "mscc-id"

/* The content of an mscc_unique_id, and of our one key in a store. A store may still hold the
 * invitation of an earlier communicator; its host is then gone, or no longer knows the meeting. */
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
    int64_t deadline;
    bool may_be_stale; /* the failure could be that of an invitation that is out of date */
    mscc_roster roster;
} attempt;

static mscc_status fail_as_absent(const mscc_comm *comm, uint32_t absent) {
    char ranks[MSCC_RANKS_TEXT];
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "%s did not join the group within %g s; check that all %d ranks started and "
                     "create their groups in the same order, or raise the time-out",
                     mscc_spell_ranks(absent, ranks), (double)comm->timeout_ms / 1000, comm->world);
}

static mscc_status await_roster(attempt *self, mscc_link *host) {
    mscc_comm *comm = self->comm;
    uint32_t present = 0;
    for (mscc_message message;; mscc_await_news(self->deadline)) {
        while (mscc_mail_take(comm, MSCC_PRESENT, 0, 0, &message, NULL)) {
            present |= (uint32_t)message.present;
        }
        if (mscc_mail_take(comm, MSCC_ROSTER, 0, 0, &message, NULL)) {
            self->roster = message.roster;
            return MSCC_OK;
        }
        if (mscc_mail_take(comm, MSCC_CANCEL, 0, 0, &message, NULL)) {
            return mscc_fail((mscc_status)message.cancel.status, "%s", message.cancel.text);
        }
        if (mscc_mail_take(comm, MSCC_UNKNOWN, 0, 0, &message, NULL)) {
            self->may_be_stale = true;
            return mscc_fail(MSCC_ERR_ARGUMENT,
                             "this id has been used; each group needs a new one");
        }
        if (mscc_link_is_lost(host)) {
            self->may_be_stale = present == 0;
            return mscc_fail(MSCC_ERR_PEER,
                             "rank 0, or whichever process made the group's id, died "
                             "while the group was being set up");
        }
        if (mscc_now() >= self->deadline) {
            return fail_as_absent(comm, present ? ((1u << comm->world) - 1) & ~present : 1);
        }
    }
}

/* Under the lock. */
static mscc_status attend(attempt *self, const invitation *invited) {
    mscc_comm *comm = self->comm;
    mscc_link *host = NULL;
    self->may_be_stale = false;
    if (memcmp(invited->magic, MAGIC, sizeof invited->magic) != 0) {
        self->may_be_stale = true;
        return mscc_fail(MSCC_ERR_ARGUMENT, "the id is not one that mscc_unique_id_create made");
    }
    if (invited->host.node != self->card.address.node) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "rank %d is on another machine, or in another network namespace, than "
                         "rank 0; all ranks of a group must be on one node",
                         comm->rank);
    }
    mscc_status status = mscc_link_open(&invited->host, &host);
    self->may_be_stale = status == MSCC_ERR_PEER || status == MSCC_ERR_TIMEOUT;
    if (status == MSCC_ERR_PEER) mscc_set_error("the process that made the group's id has gone");
    MSCC_TRY(status);

    mscc_mail_discard(comm); /* of an earlier attempt */
    mscc_message message = {
        .kind = MSCC_JOIN, .from = (uint32_t)comm->rank, .to = invited->meeting};
    message.join = (mscc_join){.world = (uint64_t)comm->world, .card = self->card};
    if (invited->wire_version == MSCC_WIRE_VERSION) {
        mscc_link_send(host, &message, -1);
        status = await_roster(self, host);
    } else {
        status = mscc_fail(MSCC_ERR_MISMATCH,
                           "rank %d and rank 0 run different versions of libmscc", comm->rank);
    }
    if (status == MSCC_ERR_TIMEOUT) {
        message.kind = MSCC_CANCEL;
        message.cancel = (mscc_verdict){.status = status};
        snprintf(message.cancel.text, sizeof message.cancel.text, "%s", mscc_last_error());
        mscc_link_send(host, &message, -1);
    }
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
    if (store->set(store->context, STORE_KEY, &made, sizeof made) != 0) {
        return mscc_fail(MSCC_ERR_SYSTEM, "rank 0 cannot write to the store");
    }
    return attend_unlocked(self, &made);
}

static mscc_status attend_through_store(attempt *self, const mscc_store *store) {
    for (int64_t pause = MSCC_MS / 10;; pause = MSCC_MIN_OF(pause * 2, 20 * MSCC_MS)) {
        invitation found = {0};
        size_t bytes = 0;
        if (store->get(store->context, STORE_KEY, &found, sizeof found, &bytes) != 0) {
            return mscc_fail(
                MSCC_ERR_SYSTEM,
                "rank %d cannot read from the store; has its host, often rank 0, died?",
                self->comm->rank);
        }
        const mscc_status status = attend_unlocked(self, &found);
        if (status == MSCC_OK || !self->may_be_stale) return status;
        if (mscc_now() >= self->deadline) return fail_as_absent(self->comm, 1);
        mscc_sleep(pause);
    }
}

/* Every rank compares all cards with rank 0's, so all reach the same verdict. */
static mscc_status compare_cards(const mscc_roster *roster, int world) {
    const mscc_card *first = &roster->cards[0];
    for (int rank = 1; rank < world; rank++) {
        const mscc_card *card = &roster->cards[rank];
        if (strcmp(first->version, card->version) != 0) {
            return mscc_fail(MSCC_ERR_MISMATCH, "libmscc is version %s on rank 0 but %s on rank %d",
                             first->version, card->version, rank);
        }
        MSCC_TRY(mscc_settings_compare(&first->settings, 0, &card->settings, rank));
    }
    return MSCC_OK;
}

/* Under the lock. Links to all that it can, so that they hear of a failure. */
static mscc_status link_to_peers(attempt *self) {
    mscc_comm *comm = self->comm;
    mscc_status outcome = MSCC_OK;
    for (int peer = 0; peer < comm->world; peer++) {
        comm->ids[peer] = self->roster.cards[peer].comm;
        if (peer == comm->rank) continue;
        const mscc_address *address = &self->roster.cards[peer].address;
        mscc_status status;
        while ((status = mscc_link_open(address, &comm->links[peer])) == MSCC_ERR_TIMEOUT &&
               mscc_now() < self->deadline) {
            mscc_await_news(mscc_now() + MSCC_MS);
        }
        if (status == MSCC_ERR_PEER)
            mscc_set_error("rank %d died while the group was being set up", peer);
        if (status != MSCC_OK) outcome = status;
    }
    return outcome;
}

mscc_status mscc_bootstrap(mscc_comm *comm, const mscc_store *store, const mscc_unique_id *id) {
    attempt self = {.comm = comm, .deadline = mscc_comm_deadline(comm)};
    self.card = (mscc_card){.comm = comm->id, .version = MSCC_VERSION, .settings = comm->settings};
    mscc_lock();
    mscc_status status = mscc_service_start(&self.card.address);
    mscc_unlock();
    MSCC_TRY(status);

    if (id) {
        invitation given;
        memcpy(&given, id, sizeof given);
        MSCC_TRY(attend_unlocked(&self, &given));
    } else if (comm->rank == 0) {
        MSCC_TRY(host_through_store(&self, store));
    } else {
        MSCC_TRY(attend_through_store(&self, store));
    }
    MSCC_TRY(compare_cards(&self.roster, comm->world));
    mscc_lock();
    status = link_to_peers(&self);
    mscc_unlock();
    return status;
}
