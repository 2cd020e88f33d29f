/* From what the user asked for to what the teams run. The family and the tiles are a pure function
 * of what all ranks agree on, and never of an address. */
#pragma once

#include "core/signature.h"

/* MSCC_ALGORITHM, in the order of settings.def. */
typedef enum mscc_algorithm {
    MSCC_USE_AUTO,
    MSCC_USE_ONE_SHOT,
    MSCC_USE_TWO_SHOT,
    MSCC_USE_DIRECT,
    MSCC_USE_STAGED,
} mscc_algorithm;

typedef struct mscc_range {
    char *at;
    uint64_t bytes;
} mscc_range;

/* A collective whose arguments have been checked. */
typedef struct mscc_request {
    mscc_operation operation;
    mscc_dtype dtype;
    mscc_reduction reduction;
    int root;
    bool uneven;
    uint64_t count; /* of a block, unless uneven */
    double factor;
    const void *factor_at;
    /* What goes to each rank, and where what comes from it lands. Empty if nothing does. */
    mscc_range send[MSCC_MAX_RANKS], recv[MSCC_MAX_RANKS];
} mscc_request;

mscc_signature mscc_request_signature(const mscc_request *request);

/* One engine of one communicator, as far as planning goes. */
typedef struct mscc_site {
    mscc_engine engine;
    mscc_algorithm algorithm;
    int rank, world;
    uint32_t max_teams;
    bool may_map;
    mscc_layout layout;
    mscc_state *state;
    mscc_control *control;
    char *arena[MSCC_MAX_RANKS];
} mscc_site;

/* Fills in the layout, given the world and max_teams, and returns the size of an arena. Each
 * argument is what one rank's inbox or staging may hold in all. */
size_t mscc_plan_layout(mscc_site *site, size_t inbox_bytes, size_t staging_bytes);

/* For an even operation on blocks of `bytes`. Reads only the engine, algorithm and world. */
mscc_family mscc_choose_family(const mscc_site *site, mscc_operation operation, uint64_t bytes);

/* The calls that carry out a request. There is one, unless packets are forced on a message that
 * does not fit an inbox. */
typedef struct mscc_plan {
    const mscc_site *site;
    const mscc_request *request;
    mscc_family family;
    mscc_pattern pattern;
    uint64_t bytes, piece, done; /* of a block */
    bool started;
    /* For the engine to copy first: a relay does not write to its root. */
    mscc_range copy_to;
    const char *copy_from;
} mscc_plan;

mscc_plan mscc_plan_begin(const mscc_site *site, const mscc_request *request);

/* Fills in the next call, apart from its refs. False if there is none. */
bool mscc_plan_next(mscc_plan *plan, mscc_call *call);
