/* An all-reduce through an NVLink switch, as the core hands it to a kernel. */
#pragma once

#include "kernels/args/call.h"

typedef enum mscc_switch_form {
    MSCC_SWITCH_PACKETS,
    MSCC_SWITCH_COPY,
    MSCC_SWITCH_IN_PLACE,
} mscc_switch_form;

/* Each rank's scratch: two LL slots for each sender, used in turn, then a tile for each team. */
enum {
    MSCC_SWITCH_RANKS = 8,
    MSCC_SWITCH_TEAMS = 32,
    MSCC_SWITCH_PIECE = 64 << 10, /* the data of an LL slot */
    MSCC_SWITCH_TILE = 256 << 10,
    MSCC_SWITCH_TILES_AT = 2 * MSCC_SWITCH_RANKS * 2 * MSCC_SWITCH_PIECE,
    MSCC_SWITCH_SCRATCH = MSCC_SWITCH_TILES_AT + MSCC_SWITCH_TEAMS * MSCC_SWITCH_TILE,
};

typedef struct mscc_switch_call {
    mscc_call call;
    uint32_t form;
    /* Both are the scratch, or in place the bindings that hold the input and the output. */
    mscc_switch_channel from, to;
    uint64_t from_name, to_name; /* in place: which bindings, and where in them */
} mscc_switch_call;
