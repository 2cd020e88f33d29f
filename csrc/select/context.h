/* One engine of one communicator, as far as selection and tiling go. */
#pragma once

#include "select/cost_model.h"

enum {
    MSCC_GRAIN = 128, /* slots, slices and tiles are whole cache lines, and so whole elements */
    MSCC_ROUND = 32 << 10, /* of a block's copy and sum loops */
    MSCC_HOST_LL_SLOT_BYTES = 32 << 10,
    MSCC_GPU_LL_SLOT_BYTES = 1 << 20,
};

/* The most teams of a call, and the most that may wait for a late peer. Both are at least 1. */
typedef struct mscc_grid {
    uint32_t most, waiting;
} mscc_grid;

typedef struct mscc_select_context {
    mscc_topology topology;
    mscc_algo algorithm;
    int rank;
    mscc_grid grid;
    bool has_given_grid; /* SIMPLE calls use all of it, whatever the model says */
    bool may_map;
    bool may_choose_switch; /* under MSCC_NVLS */
    mscc_layout layout;
    mscc_state *state;
    mscc_control *control;
    mscc_mappings *mappings;
    char *scratch[MSCC_MAX_RANKS];      /* the one that this rank writes to */
    char *host_scratch[MSCC_MAX_RANKS]; /* in a mixed group, which all ranks reach */
    uint16_t via_host;                  /* the peers that write to this rank's */
    struct {
        mscc_operation operation;
        uint64_t bytes; /* 0: none yet */
        mscc_algo_choice choice;
    } latest; /* the last selection, cached */
} mscc_select_context;

/* Fills in the layout, given the topology and the grid, and returns the size of a scratch. The
 * arguments are what one rank may receive in one of two shots, and what its staging may hold. */
size_t mscc_lay_out_scratch(mscc_select_context *context, size_t ll_slot_bytes,
                            size_t staging_bytes);
