/* A communicator, as the core sees it. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "base/activity.h"
#include "base/counters.h"
#include "base/system.h"
#include "comm/polls.h"
#include "control/service.h"

/* Calls of one class wait for nothing but the peer's calls of one class: on each engine, sends for
 * receives, receives for sends, and collectives for collectives. */
enum { MSCC_COLLECTIVES = MSCC_RECV + 1, MSCC_CALL_CLASSES = 3 * MSCC_ENGINES };

/* `kind` is an mscc_direction, or MSCC_COLLECTIVES. */
static inline int mscc_class_of(mscc_engine engine, int kind) {
    return 3 * (int)engine + kind;
}

static inline int mscc_matching_class(mscc_engine engine, int kind) {
    return mscc_class_of(engine, kind == MSCC_COLLECTIVES ? kind : 1 - kind);
}

/* One rank of the group. Under the service lock, but for what is fixed or atomic. */
typedef struct mscc_member {
    int global_rank; /* its number in error messages */
    int origin_rank; /* its rank before any shrinking */
    /* By call class: 0 while more may come, then the value of mscc_comm.gone when that ended. */
    _Atomic int gone_as[MSCC_CALL_CLASSES];
    _Atomic int64_t heard_at; /* when data last came from it, if it is on another node */
    int local_rank; /* in this node, or -1; fixed once the communicator has been created */
    _Atomic mscc_presence presence; /* changes once, under the service lock */
    int64_t lost_at;                /* when we learnt that it had died or aborted, or 0 */
    mscc_presence departure_kind;   /* how it left the job, even if only other ranks have told us */
    bool is_lost;                   /* see mscc_comm_lost_ranks */
    uint32_t finished;              /* the classes that it has said it is done with */
    int64_t finished_at;
    uint32_t told_finished;          /* the classes that we have told it we are done with */
    int net_connections;             /* users' net connections to it that may still deliver data */
    uint64_t id;                     /* of its communicator */
    struct mscc_peer_status *status; /* made when we first ask it: see remote_status.h */
    int64_t waited;                  /* nanoseconds, in transfers and users' channels */
    mscc_link *link; /* to every other rank of this node, and to those of others as needed */
} mscc_member;

/* The watchdog's state for the waits that report to one status block. */
typedef struct mscc_watchdog_entry {
    struct mscc_watchdog_entry *next;
    mscc_status_block *status_block;
    mscc_stream_barrier *stream_barrier; /* if the stream waits at one */
    mscc_engine engine;
    int kind;                   /* of its calls: an mscc_direction, or MSCC_COLLECTIVES */
    int local_ranks;            /* how many of the status block's entries are in use */
    bool has_partners;          /* kernels say which remote rank each entry is for */
    bool for_channels;          /* it watches users' channels */
    _Atomic int64_t timeout_ms; /* of the call that is running, if it has one of its own */
    uint64_t stalled_call;      /* 1 + the number of the stalled call, or 0 */
    int64_t stalled_since, progressed_at;
    int64_t sighted[MSCC_MAX_RANKS]; /* when a team last said that it was waiting for a rank */

    /* Of transfers. */
    _Atomic(const mscc_activity *) thread; /* that made or awaited the latest one */
    _Atomic uint64_t in_use;               /* the latest ticket whose output is in use */
    _Atomic uint64_t first_failed;         /* the first ticket that failed, or 0 */
    mscc_polls polls;
    atomic_bool cancelled; /* we are closing, and have given a receive up */
} mscc_watchdog_entry;

/* The start of each rank's host scratch, which all ranks of the node map. */
typedef struct mscc_shm_header {
    _Alignas(64) uint32_t collectives_doorbell;
    _Alignas(64) uint32_t transfers_doorbell;
    /* Whether the p2p link from each sender to this rank has been made, or is being made. */
    _Alignas(64) atomic_bool claimed[MSCC_ENGINES][MSCC_MAX_RANKS];
} mscc_shm_header;

_Static_assert(sizeof(mscc_shm_header) <= MSCC_DOORBELL_BYTES, "it lies before the LL buffers");

/* What a communicator has only while it is being created. */
typedef struct mscc_creation {
    struct mscc_store_errors *errors;
    const mscc_comm_options *options;
    bool all_prepare; /* every rank of this node has been given a device to prepare */
} mscc_creation;

/* How a communicator's ranks relate to those of this process's job. */
typedef enum mscc_scope {
    MSCC_WHOLE_JOB,   /* made through a store, with no job_ranks */
    MSCC_PART_OF_JOB, /* job_ranks were given */
    MSCC_UNKNOWN_JOB, /* made from an id or an address */
    MSCC_BEYOND_JOB,  /* its global ranks are unrelated to other communicators' */
} mscc_scope;

typedef struct mscc_timeouts {
    _Atomic int64_t base_ms;
    _Atomic int64_t extra_ms;  /* is added to every timeout */
    atomic_bool has_ephemeral; /* part of extra_ms is ephemeral */
    struct {
        int64_t new_ms, used_ms; /* not yet used by a call; in use */
        bool by_transfer;
    } ephemeral; /* under the service lock */
} mscc_timeouts;

struct mscc_comm {
    /* Its identity, which is fixed once it has been created. */
    uint64_t id;   /* random, and different on each rank */
    uint64_t hash; /* random, and the same on all ranks */
    /* If it has replaced its parent, the hash of the communicator before any shrinking. Or 0. */
    uint64_t origin_hash;
    char name[MSCC_NAME_BYTES];
    int rank, size;
    mscc_member *members;
    int local_rank, local_size;        /* rank and size within this node */
    int local_to_rank[MSCC_MAX_RANKS]; /* the group rank of each local rank */
    mscc_address local_addresses[MSCC_MAX_RANKS];
    int machine_ranks; /* on this machine, which may hold several nodes */
    mscc_scope scope;
    bool high_priority;
    bool inherited; /* this process is a fork of the one that made it */
    mscc_settings settings;

    /* The whole name, and what the user calls it, or "". Under the service lock. */
    char *full_name, *description;

    /* Each module's own state, which only that module can look into. */
    struct mscc_fault_state *faults;
    struct mscc_remote *remote; /* these two are NULL if all ranks are on this node */
    struct mscc_internode *internode;
    struct mscc_tuning *tuning; /* NULL without a table or plans */
    struct mscc_host_engine *host;
    struct mscc_host_transfers *transfers;
    _Atomic(struct mscc_cuda_engine *) cuda; /* from the first use of a GPU on */
    struct mscc_cache_view *cache;           /* under the service lock */
    struct mscc_channel_state *state;
    mscc_shm_header *shm_headers[MSCC_MAX_RANKS];
    mscc_flight_recorder *recorder; /* this process's */
    struct {
        mscc_selector function;
        void *context;
        atomic_int running; /* how many users' algorithms are running */
    } selector;
    struct {
        struct mscc_switch_binding *first;
        uint64_t made;
    } nvls_bindings; /* under the service lock */

    /* What any thread may read at any time. */
    _Atomic mscc_status status;    /* set once, after the error's text */
    _Atomic int gone;              /* counts the changes to members' gone_as */
    atomic_bool has_unseen_work;   /* graphs, or users' kernels */
    atomic_int draining;           /* threads that wait for all calls, and will return a failure */
    _Atomic int64_t closing_since; /* or 0 */
    atomic_bool suspended, in_host_call;
    mscc_timeouts timeouts;
    _Atomic uint64_t calls, bytes; /* but for barriers and graphs */
    /* By engine, or NULL: what its teams have counted. A GPU's are copies in host memory. The
     * second is as mscc_net_access.waited. */
    _Atomic(const mscc_tallies *) tallies[MSCC_ENGINES];
    _Atomic(const uint64_t *) net_waited[MSCC_ENGINES];

    /* Its lifetime. */
    atomic_int refcount; /* its creator, and objects of mscc_channels.h */
    void (*destroy)(mscc_comm *comm);
    mscc_creation *creation; /* these two are under the service lock */
    mscc_comm *next;
};

/* Drops a reference. The last one destroys it. Accepts NULL. */
void mscc_comm_release(mscc_comm *comm);

static inline mscc_member *mscc_local_member(const mscc_comm *comm, int local_rank) {
    return &comm->members[comm->local_to_rank[local_rank]];
}

static inline int mscc_own_global_rank(const mscc_comm *comm) {
    return comm->members[comm->rank].global_rank;
}

/* `own_ms`, or the communicator's timeout if that is 0, with all that lengthens it. */
static inline int64_t mscc_timeout_of(const mscc_comm *comm, int64_t own_ms) {
    return MSCC_MIN_OF(own_ms != 0 ? own_ms : comm->timeouts.base_ms, MSCC_LONGEST_MS) +
           comm->timeouts.extra_ms;
}

/* Before each call, if `has_ephemeral`. Takes the lock itself. */
void mscc_use_ephemeral_timeout(mscc_comm *comm, bool by_transfer);

/* All of this process's communicators, and the one with this id. Under the lock. */
extern mscc_comm *mscc_comms;
mscc_comm *mscc_comm_find(uint64_t id);

/* Addresses a message to a rank of the group and sends it, if there is a link. Under the lock. */
void mscc_comm_send(mscc_comm *comm, int peer, mscc_message *message, int descriptor);
void mscc_comm_send_to_all(mscc_comm *comm, mscc_message *message, int descriptor);

/* The link to `peer`. Before there is one, that of another communicator of the job, or NULL. Under
 * the lock. */
const mscc_link *mscc_comm_link_to(const mscc_comm *comm, int peer);

/* How `peer` has left the job, as this process's other communicators know. Under the lock. */
mscc_presence mscc_departure_of(const mscc_comm *comm, int peer);

/* How the process of `peer` has ended, or MSCC_IS_HERE. Under the lock. */
mscc_presence mscc_end_of(const mscc_comm *comm, int peer);

/* Writes a call in this process's flight recorder. `number` counts from 1, or is 0; `peer` is the
 * root, or the other end of a transfer. */
MSCC_FN void mscc_comm_note_call(const mscc_comm *comm, mscc_engine engine,
                                 mscc_signature signature, uint64_t number, int peer,
                                 bool captured) {
    mscc_entry entry = {.at = mscc_roughly_now(),
                        .number = number,
                        .count = signature.count,
                        .kind = signature.kind,
                        .rank = mscc_own_global_rank(comm),
                        .peer = peer == MSCC_ANY_RANK ? peer : comm->members[peer].global_rank,
                        .engine = (uint8_t)engine,
                        .captured = captured};
    memcpy(entry.group, comm->name, sizeof entry.group);
    mscc_flight_recorder_write(comm->recorder, entry);
    mscc_note_activity(entry.at);
}

/* Counts a call that is not being captured. */
static inline void mscc_comm_count_call(mscc_comm *comm, uint64_t bytes) {
    atomic_fetch_add_explicit(&comm->calls, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&comm->bytes, bytes, memory_order_relaxed);
}

/* Whether it numbers its ranks as this process's job does. */
static inline bool mscc_is_in_job(const mscc_comm *comm) {
    return comm->scope == MSCC_WHOLE_JOB || comm->scope == MSCC_PART_OF_JOB;
}

/* The newest communicator of the whole job that `comm` is part of, or NULL. Under the lock. */
mscc_comm *mscc_job_of(const mscc_comm *comm);

/* How to reach a rank's process, or NULL if that is not known yet. Under the lock. */
const mscc_address *mscc_service_address_of(const mscc_comm *comm, int rank);

/* The job's ranks on this machine: the most that any communicator of this process has there. */
int mscc_job_size(void);
