/* The prover's account of memory: what each chunk holds, and who has touched it. */
#pragma once

#include "plans/plan.h"

/* The steps that a thread has taken, as far as another knows. */
typedef uint16_t mscc_tick;

/* A step's use of a chunk. It is over once `thread` has got to `tick`: for a put to another node
 * that is the wait which follows it there. */
typedef struct mscc_access {
    const mscc_step *step;
    uint16_t thread;
    mscc_tick tick;
    uint8_t pass;
} mscc_access;

typedef struct mscc_value {
    uint64_t ranks;   /* whose inputs it has; 0 if it is nothing */
    uint64_t formula; /* a hash of the order of its reductions */
    int element;      /* the number of those inputs' chunk */
} mscc_value;

typedef struct mscc_chunk_record {
    mscc_value value;
    mscc_access write;
    int reads; /* 1 + the latest since that write, in mscc_accesses.reads, or 0 */
} mscc_chunk_record;

typedef struct mscc_accesses {
    const mscc_schedule *schedule;
    bool in_place;
    int pass, passes;
    int starts[MSCC_BUFFER_KINDS + 1]; /* of each buffer's records among those of a rank and pass */
    mscc_chunk_record *records;
    struct mscc_read {
        mscc_access access;
        int earlier;
    } *reads;
    int read_count;
} mscc_accesses;

mscc_status mscc_accesses_open(mscc_accesses *accesses, const mscc_schedule *schedule,
                               bool in_place);
void mscc_accesses_close(mscc_accesses *accesses);

/* In this pass. */
mscc_chunk_record *mscc_record_of(const mscc_accesses *accesses, mscc_chunk chunk);

/* Takes a step that moves or reduces, whose thread has `clock`, and notes what it works on. A put
 * to another node ends at `ends`, by target. */
mscc_status mscc_accesses_enter(mscc_accesses *accesses, mscc_step *step, const mscc_tick *clock,
                                const mscc_access *ends);

/* At the end of a pass. */
mscc_status mscc_accesses_check(const mscc_accesses *accesses, const mscc_json *root);
