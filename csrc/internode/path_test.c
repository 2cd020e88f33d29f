#include "internode/path_test.h"

#include <stdlib.h>
#include <string.h>

#include "comm/oob.h"
#include "transport/net/trial.h"

/* Enough for a lost packet to be sent again twice. */
enum { MOST_MS = 10000 };

/* What ranks tell each other at each step. One that has failed still takes every step. */
typedef struct step_message {
    uint32_t has_failed, slot;
    mscc_conn_handle sending, receiving;
} step_message;
_Static_assert(sizeof(step_message) <= MSCC_OOB_PAYLOAD_BYTES, "it is sent in one piece");

typedef struct rail_peer {
    int rank;
    mscc_trial_pair pair;
    step_message said;
} rail_peer;

typedef struct path_test {
    mscc_comm *comm;
    mscc_path_verdict *verdict;
    mscc_trial trial;
    bool has_failed; /* this rank or a peer */
    int count;
    rail_peer peers[];
} path_test;

/* `peer` may be NULL. */
static void note(path_test *self, const rail_peer *peer, mscc_status status) {
    if (status == MSCC_OK || self->has_failed) return;
    mscc_text text = {self->verdict->failure, sizeof self->verdict->failure, 0};
    if (peer) mscc_say(&text, "with rank %d, ", self->comm->members[peer->rank].global_rank);
    mscc_say(&text, "%s", mscc_last_error());
    self->verdict->peer = peer ? peer->rank : -1;
    self->has_failed = true;
}

/* Polls meanwhile, since a provider may acknowledge a peer's put only then. */
static mscc_status await_peer(path_test *self, rail_peer *peer) {
    mscc_message message;
    for (const int64_t since = mscc_now(); !mscc_oob_take(self->comm, MSCC_OOB_PAYLOAD, peer->rank,
                                                          MSCC_OOB_PATH_TEST, &message, NULL);) {
        MSCC_TRY(
            mscc_oob_await(self->comm, MSCC_SETTING_UP, MSCC_ONLY(peer->rank), since, MSCC_MS));
        mscc_unlock();
        mscc_trial_poll(&self->trial, 0);
        mscc_lock();
    }
    memcpy(&peer->said, message.oob_payload.bytes, sizeof peer->said);
    return MSCC_OK;
}

static mscc_status meet_peers(path_test *self) {
    mscc_lock();
    for (const rail_peer *peer = self->peers; peer < self->peers + self->count; peer++) {
        const step_message own = {self->has_failed, (uint32_t)(peer - self->peers),
                                  peer->pair.out_handle, peer->pair.in_handle};
        mscc_oob_post(self->comm, peer->rank, MSCC_OOB_PATH_TEST, &own, sizeof own, -1);
    }
    mscc_status status = MSCC_OK;
    for (int i = 0; i < self->count && status == MSCC_OK; i++) {
        status = await_peer(self, &self->peers[i]);
        self->has_failed |= self->peers[i].said.has_failed != 0;
    }
    mscc_unlock();
    return status;
}

static mscc_status connect_pair(const path_test *self, rail_peer *peer) {
    MSCC_TRY(self->trial.net->connect(&peer->pair.in, &peer->said.sending));
    MSCC_TRY(self->trial.net->connect(&peer->pair.out, &peer->said.receiving));
    mscc_trial_send(&peer->pair, 0, peer->said.slot);
    return MSCC_OK;
}

/* Ranks that have voted already must not time out meanwhile. */
static mscc_status send_and_check(path_test *self) {
    const int64_t since = mscc_now();
    const int64_t deadline =
        mscc_deadline_in(MSCC_MIN_OF(mscc_timeout_of(self->comm, 0) / 3, MOST_MS));
    for (int done = 0; !self->has_failed && done < self->count;) {
        mscc_trial_poll(&self->trial, 1);
        done = 0;
        for (int i = 0; i < self->count; i++) {
            rail_peer *peer = &self->peers[i];
            bool is_done = false;
            note(self, peer,
                 mscc_trial_advance(&self->trial, &peer->pair, (uint32_t)i, deadline, &is_done));
            done += is_done;
        }
        mscc_lock();
        const mscc_status status =
            mscc_oob_may_wait(self->comm, MSCC_SETTING_UP, MSCC_ONLY(self->peers->rank), since);
        mscc_unlock();
        MSCC_TRY(status);
    }
    return MSCC_OK;
}

/* No rank sends before its peers can receive, or closes before they have finished. */
static mscc_status run(path_test *self, const mscc_net *net, const mscc_nic *nic) {
    note(self, NULL, mscc_trial_open(&self->trial, net, nic, (uint32_t)self->count));
    const mscc_region *region = &self->trial.region;
    for (int i = 0; i < self->count && !self->has_failed; i++)
        note(self, NULL, mscc_trial_open_pair(&self->trial, region, region, &self->peers[i].pair));
    MSCC_TRY(meet_peers(self));
    for (int i = 0; i < self->count && !self->has_failed; i++)
        note(self, &self->peers[i], connect_pair(self, &self->peers[i]));
    MSCC_TRY(meet_peers(self));
    MSCC_TRY(send_and_check(self));
    return meet_peers(self);
}

mscc_status mscc_test_paths(mscc_comm *comm, const mscc_net *net, const mscc_nic *nic,
                            mscc_path_verdict *verdict) {
    int ranks[MSCC_MOST_RAIL_PEERS];
    const int count = mscc_list_rail_peers(&comm->internode->nodes, ranks);
    *verdict = (mscc_path_verdict){.peer = -1};
    if (count == 0) return MSCC_OK;
    path_test *self = calloc(1, sizeof *self + (size_t)count * sizeof *self->peers);
    if (!self) return mscc_fail_errno("test the network");
    *self = (path_test){.comm = comm, .verdict = verdict, .count = count};
    for (int i = 0; i < count; i++) self->peers[i].rank = ranks[i];
    mscc_unlock();
    const mscc_status status = run(self, net, nic);
    for (int i = 0; i < count; i++) mscc_trial_close_pair(&self->trial, &self->peers[i].pair);
    mscc_trial_close(&self->trial);
    free(self);
    mscc_lock();
    return status;
}
