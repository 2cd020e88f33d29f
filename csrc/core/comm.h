/* A communicator, as the core sees it. */
#pragma once

#include <stdatomic.h>

#include "core/service.h"

enum { MSCC_ENGINES = 2 };

/* What we know of a peer. */
typedef enum mscc_presence {
    MSCC_IS_HERE,
    MSCC_HAS_LEFT,
    MSCC_HAS_ABORTED,
    MSCC_HAS_DIED,
} mscc_presence;

/* The service thread's watch over the waits that report to one beacon. */
typedef struct mscc_watch {
    struct mscc_watch *next;
    mscc_beacon *beacon;
    mscc_gate *gate; /* if the stream waits at one */
    mscc_engine engine;
    _Atomic int64_t timeout_ms; /* of the call that is running, if it has one of its own */
    uint64_t stalled_call;      /* 1 + its number, or 0 */
    int64_t stalled_since;
    int64_t sighted[MSCC_MAX_RANKS]; /* when a team last said that it was waiting for a rank */
} mscc_watch;

struct mscc_comm {
    /* Fixed once it has been created. */
    uint64_t id; /* random, and another on each rank */
    uint64_t ids[MSCC_MAX_RANKS];
    int rank, world;
    char name[MSCC_NAME_BYTES];
    int job_ranks[MSCC_MAX_RANKS]; /* what messages call the ranks */
    bool is_part;                  /* of a larger job: job_ranks were given */
    bool high_priority;
    bool inherited; /* this process is a fork of the one that made it */
    mscc_settings settings;
    mscc_link *links[MSCC_MAX_RANKS]; /* NULL for this rank */
    struct mscc_host_engine *host;
    struct mscc_host_transfers *transfers;

    _Atomic(struct mscc_cuda_engine *) cuda; /* from the first use of a GPU on */
    _Atomic int64_t timeout_ms;
    _Atomic uint32_t gone;         /* the ranks that are not MSCC_IS_HERE */
    _Atomic mscc_status status;    /* set once, after the verdict */
    _Atomic(mscc_watch *) watches; /* only ever grows at its head, under the lock */

    /* Under the service lock. */
    mscc_comm *next;
    mscc_presence presence[MSCC_MAX_RANKS];
    char verdict[MSCC_MESSAGE_BYTES];
    int64_t failed_at, suspect_since;
    uint32_t lost;        /* the ranks that have died or aborted */
    bool interrupted;     /* the verdict is that this rank or another was */
    bool transfer_failed; /* a send or receive on the host was pending when it came */
    bool collected;       /* the program has been told the verdict */
    struct mscc_letter *mailbox;
    struct mscc_board *board; /* while it is being created */
    struct mscc_cache_view *cache;
};

/* All of this process's communicators, and the one with this id. Under the lock. */
extern mscc_comm *mscc_comms;
mscc_comm *mscc_comm_find(uint64_t id);

/* Addresses a message to `peer` and sends it. Under the lock. */
void mscc_comm_send(mscc_comm *comm, int peer, mscc_message *message, int descriptor);
void mscc_comm_send_to_all(mscc_comm *comm, mscc_message *message, int descriptor);

/* The link to `peer`. Before there is one, that of another communicator of the job, or NULL. Under
 * the lock. */
const mscc_link *mscc_comm_link_to(const mscc_comm *comm, int peer);

/* Writes a call in this process's journal. `number` counts from 1, or is 0; `peer` is the root, or
 * the other end of a transfer. */
void mscc_comm_note_call(const mscc_comm *comm, mscc_engine engine, mscc_signature signature,
                         uint64_t number, int peer, bool captured);

/* The size of the largest communicator of this process: the job's ranks on this node. */
int mscc_job_size(void);
