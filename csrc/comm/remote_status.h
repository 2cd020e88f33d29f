/* What a rank knows of its peers by asking them. Under the service lock, but for what is atomic. */
#pragma once

#include "comm/comm.h"

/* A peer's latest status reply, and the timing of our queries. */
typedef struct mscc_peer_status {
    int64_t asked_at, heard_at;
    int64_t unanswered_since; /* or 0 */
    int64_t doubted_at;       /* or 0 */
    mscc_status_reply status_reply;
} mscc_peer_status;

/* For a communicator that spans nodes. */
typedef struct mscc_remote {
    mscc_rank_address *addresses; /* by rank; at first only those of rail peers */
    atomic_bool has_all_addresses;
    atomic_bool *has_sent; /* by rank: it has opened a p2p link to us on the host */
    bool has_doubts;

    /* As in mscc_status_reply: graphs make collectives that the host cannot count. */
    _Atomic uint64_t entered[MSCC_ENGINES];

    /* A rank that has left has gone only once all that it sent has been delivered. This tells the
     * proxy, which answers with mscc_watchdog_on_gone. It is NULL before there is one. */
    void (*on_departure)(void *proxy);
    void *proxy;
} mscc_remote;

/* Makes sure that we hear when `peer` leaves, dies or fails. */
void mscc_remote_watch(mscc_comm *comm, int peer);

/* The same, and sends it a status query now and then. For a long wait, within a node too. */
void mscc_remote_ask(mscc_comm *comm, int peer);

/* Tries to see to it that `peer` counts as lost when it ends, even if it has left by then. */
void mscc_remote_watch_process(mscc_comm *comm, int peer);

/* A connection with it has ended. If it is still there, a later tick fails the communicator. */
void mscc_remote_doubt(mscc_comm *comm, int peer);
void mscc_remote_tick(mscc_comm *comm);

/* Its latest status reply, or NULL if that is old or the next one is overdue. */
const mscc_status_reply *mscc_remote_status_reply(const mscc_comm *comm, int peer);

/* Whether it has been asked a while ago, and has not answered. */
bool mscc_remote_is_silent(const mscc_comm *comm, int peer);

/* An ASK or a STATUS_REPLY. `comm` is NULL if it has been destroyed. */
void mscc_remote_on_message(mscc_link *link, mscc_comm *comm, const mscc_message *message);
