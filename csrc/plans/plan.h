/* A plan, as its file describes it (docs/plans.md). It is read, proved, and then lowered to
 * bytecode. Its ranks are numbered node by node. */
#pragma once

#include "base/json.h"
#include "kernels/args/plan.h"

#define MSCC_PLAN_FORMAT "mscc plan"

enum {
    MSCC_PLAN_VERSION = 1,
    MSCC_PLAN_CHUNKS = 64,  /* of a block */
    MSCC_PLAN_SPARES = 120, /* a rank's chunks of scratch; as many of ports, and of packets */
    MSCC_PLAN_STEPS = 250,  /* of a rank */
    MSCC_PLAN_THREADS = MSCC_PLAN_RANKS * MSCC_PLAN_TEAMS,
};

#define MSCC_BUFFERS "input|output|scratch|port|packets"
typedef enum mscc_buffer {
    MSCC_INPUT,
    MSCC_OUTPUT,
    MSCC_SCRATCH,
    MSCC_PORT,
    MSCC_PACKETS,
    MSCC_BUFFER_KINDS,
} mscc_buffer;

#define MSCC_VERBS "copy|reduce|put|get|signal|wait"
typedef enum mscc_verb {
    MSCC_DO_COPY,
    MSCC_DO_REDUCE,
    MSCC_DO_PUT,
    MSCC_DO_GET,
    MSCC_DO_SIGNAL,
    MSCC_DO_WAIT,
} mscc_verb;

/* A signal or wait has one for each peer, whose `index` is the signal's number in a pass, from 1.
 */
typedef struct mscc_chunk {
    uint8_t buffer, rank;
    uint16_t index;
} mscc_chunk;

typedef struct mscc_step {
    const mscc_json *origin; /* until the plan has been lowered */
    uint8_t verb, rank, team, number;
    uint8_t sources, targets, peer_team;
    uint8_t position; /* these two from the prover: which chunk of a block it works on, */
    bool completes;   /* and whether it is a reduction's last step */
    mscc_chunk chunks[2 * MSCC_MAX_RANKS]; /* the sources, and then the targets */
} mscc_step;

/* How many ranks each node has. */
typedef struct mscc_node_sizes {
    int ranks, nodes;
    uint8_t of[MSCC_PLAN_RANKS];
} mscc_node_sizes;

/* A rank's bytecodes: with the plan's teams, with one in their place, and with sums of words. */
typedef enum mscc_casting { MSCC_TEAMED, MSCC_ALONE, MSCC_IN_WORDS, MSCC_CASTINGS } mscc_casting;

typedef struct mscc_role {
    mscc_bytecode bytecodes[MSCC_CASTINGS]; /* the last has no teams if no kernel can run it */
    int partners;
    uint8_t partner[MSCC_MAX_RANKS]; /* the ranks of other nodes that it deals with */
} mscc_role;

typedef struct mscc_schedule {
    mscc_algorithm algorithm;
    struct mscc_schedule *next;
    char name[48];
    uint64_t fingerprint; /* of all but names, notes and source locations */
    mscc_node_sizes sizes;
    uint8_t node_of[MSCC_PLAN_RANKS], local_rank_of[MSCC_PLAN_RANKS];
    int teams, chunks, sets;
    int counts[MSCC_BUFFER_KINDS]; /* of a rank's chunks */

    /* A thread is one team of one rank: see mscc_thread. */
    mscc_step *steps;
    int step_count;
    struct {
        int first, count;
    } threads[MSCC_PLAN_THREADS];
    uint8_t *signals; /* in a pass, by sending thread and then by waiting one */
    bool has_signals;

    int *order;           /* from the prover: an order of all steps in which none has to wait */
    bool reduces_at_once; /* and whether every reduction has all ranks */
    mscc_role *roles;
} mscc_schedule;

static inline int mscc_thread(const mscc_schedule *schedule, int rank, int team) {
    return rank * schedule->teams + team;
}

static inline int mscc_threads(const mscc_schedule *schedule) {
    return schedule->sizes.ranks * schedule->teams;
}

static inline bool mscc_is_remote(const mscc_schedule *schedule, int rank, int peer) {
    return schedule->node_of[rank] != schedule->node_of[peer];
}

/* The thread at the other end of a signal or wait. */
static inline int mscc_peer_thread(const mscc_schedule *schedule, const mscc_step *step, int i) {
    return mscc_thread(schedule, step->chunks[i].rank, step->peer_team);
}

/* How many signals a pass has between the thread of a signal or wait and that of its peer `i`. */
static inline uint8_t *mscc_signals_of(const mscc_schedule *schedule, const mscc_step *step,
                                       int i) {
    const int own = mscc_thread(schedule, step->rank, step->team);
    const int peer = mscc_peer_thread(schedule, step, i), threads = mscc_threads(schedule);
    return &schedule->signals[step->verb == MSCC_DO_SIGNAL ? own * threads + peer
                                                           : peer * threads + own];
}

/* The first step that writes a chunk, or NULL. */
const mscc_step *mscc_writer_of(const mscc_schedule *schedule, mscc_chunk chunk);

/* One name for the chunks of the input and the output that a call in place has in common. */
mscc_chunk mscc_alias_of(const mscc_schedule *schedule, mscc_chunk chunk);

/* Checks all that each step shows by itself. The result must be freed even after a failure. */
mscc_status mscc_schedule_read(const mscc_json *root, mscc_schedule *schedule);
void mscc_schedule_free(mscc_schedule *schedule);

/* Turns a proved plan into each rank's bytecode. It merges neighbouring steps that can run side by
 * side, and puts a barrier only before a step that needs what other lanes have done. */
mscc_status mscc_schedule_lower(mscc_schedule *schedule);

/* What a kernel needs the code for: a mask of MSCC_HAS_WORDS and the like. */
uint32_t mscc_schedule_needs(const mscc_schedule *schedule);

/* These two also serve tuning tables. */
mscc_status mscc_read_node_sizes(const mscc_json *object, mscc_node_sizes *sizes);
mscc_status mscc_read_collective(const mscc_json *object, mscc_collective *collective);
