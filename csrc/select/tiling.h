/* From what the user asked for to what the teams run. The tiles of SIMPLE routes, like the
 * algorithm choice, are a pure function of what all ranks agree on, and never of an address. */
#pragma once

#include "select/context.h"

typedef struct mscc_range {
    char *at;
    uint64_t bytes;
} mscc_range;

struct mscc_runner;

/* A collective whose arguments have been checked. */
typedef struct mscc_request {
    mscc_operation operation;
    mscc_dtype dtype;
    mscc_reduction reduction;
    int root;
    bool uneven;
    uint64_t count;  /* of a block, unless uneven */
    uint64_t factor; /* as in mscc_call */
    const void *factor_at;
    /* Over several nodes `send` and `recv` have too little room. If blocks were listed, this has
     * the sends for all ranks, and then the receives. If not, the call `is_whole`: the first send
     * is all of its input, and the first receive all of its output. */
    mscc_range *all_ranges;
    bool is_whole;
    /* For the part of such an all-to-all that is within a node. */
    const mscc_signature *part_of;
    /* For one that comes right after another, and has its counts from that: the rows of its input
     * and of its output that travel between nodes. Within a node whole blocks do. */
    const struct mscc_row_counts *row_counts;
    bool spares_output; /* on giving up, since it may hold a broadcast's only copy */
    bool copies_inputs; /* first, because an output overlaps them */
    /* In place of all else, with `context`: see mscc_run_in_turn. */
    mscc_status (*function)(void *context);
    /* Or this: see fused/runner.h. A queued request has a copy of the payload. */
    mscc_status (*steps)(const struct mscc_runner *runner, const struct mscc_request *request);
    const void *payload;
    size_t payload_bytes;
    mscc_signature fused; /* of such a call and its steps; or else zeros */

    /* An algorithm that was asked for: one of ours, a plan or, with `run`, the user's. */
    bool is_chosen; /* by the program */
    bool is_flat;   /* `invocation` has its buffers */
    mscc_algo algo;
    uint32_t blocks; /* at most, or 0 */
    const struct mscc_schedule *schedule;
    mscc_status (*run)(void *context, const mscc_invocation *call);
    void *context;

    /* These come last, since a new request clears only what it needs of them. */
    mscc_invocation invocation;
    /* What goes to each rank, and where what comes from it lands. Empty if nothing does. */
    mscc_range send[MSCC_MAX_RANKS], recv[MSCC_MAX_RANKS];
} mscc_request;

/* A hash of 24 bits: see MSCC_VARIANT_AT. */
uint64_t mscc_plan_variant(const mscc_request *request);

static inline mscc_signature mscc_request_signature(const mscc_request *request) {
    if (MSCC_RARELY(request->fused.kind != 0)) return request->fused;
    const bool planned = MSCC_RARELY(request->schedule);
    const uint64_t variant = planned ? mscc_plan_variant(request) : request->blocks;
    const int root = planned ? (int)(variant >> 16) : request->root;
    return (mscc_signature){request->count | variant << MSCC_VARIANT_AT,
                            mscc_pack_kind(request->operation, request->dtype, request->reduction,
                                           root, request->uneven) |
                                (uint32_t)request->algo << MSCC_KIND_ALGO_AT};
}

/* How many sends a request has, and as many receives, in a group of `size` ranks. */
static inline int mscc_ranges_in(const mscc_request *request, int size) {
    return MSCC_RARELY(request->is_whole) ? 1 : size;
}

/* The size of a request in a group of `size` ranks: of its inputs or its outputs, whichever are
 * larger. */
uint64_t mscc_request_bytes(const mscc_request *request, int size);

/* The calls that carry out a request. There is one, unless packets carry a message that does not
 * fit an LL slot. */
typedef struct mscc_tiler {
    const mscc_select_context *context;
    const mscc_request *request;
    mscc_algo_choice choice;
    uint64_t bytes, piece, done; /* of a block */
    bool started;
    /* For the engine to copy first: RSAG does not write to its root. */
    mscc_range copy_to;
    const char *copy_from;
} mscc_tiler;

/* `context`, or a `copy` of it that has the request's algo and blocks in place of its own. */
static inline mscc_select_context *mscc_select_context_for(mscc_select_context *context,
                                                           const mscc_request *request,
                                                           mscc_select_context *copy) {
    if (MSCC_USUALLY(request->algo == MSCC_ALGO_AUTO && request->blocks == 0)) return context;
    *copy = *context;
    if (request->algo != MSCC_ALGO_AUTO) copy->algorithm = request->algo;
    copy->has_given_grid = request->blocks != 0;
    if (copy->has_given_grid && request->blocks < context->grid.most)
        copy->grid.most = request->blocks;
    if (copy->grid.waiting > copy->grid.most) copy->grid.waiting = copy->grid.most;
    copy->latest.bytes = 0;
    return copy;
}

mscc_tiler mscc_tiler_begin(mscc_select_context *context, const mscc_request *request);

/* Fills in the next call, apart from its refs. False if there is none. */
bool mscc_tiler_next(mscc_tiler *tiler, mscc_call *call);

/* All of a first call that does not depend on its routes. */
void mscc_describe_call(const mscc_select_context *context, const mscc_request *request,
                        mscc_algo_choice choice, mscc_call *call);

/* For mscc_call.scale. */
float mscc_scale_of(mscc_reduction reduction, int ranks);

/* Sets `teams`, to at least that many, and `packet_tile`, from `packet_bytes`. */
void mscc_cut_packets(const mscc_select_context *context, uint64_t teams, mscc_call *call);
