/* The arguments of the kernel that runs several small collectives as one call. */
#pragma once

#include "kernels/args/call.h"

enum { MSCC_MOST_MEMBERS = 32, MSCC_GROUP_RANKS = 8 };

/* This rank's part in one of them. */
typedef struct mscc_group_member {
    const char *input;
    char *output;
    uint32_t bytes;             /* of a block */
    uint32_t start;             /* of its place in an LL slot; UINT32_MAX past the last member */
    uint8_t receivers, senders; /* masks of ranks, this one included */
    bool scatters, gathers;     /* the input, or the output, has a block for each rank */
    bool sums, is_mean;         /* a mean is the sum times mscc_call.scale */
    uint8_t dtype, nan;
} mscc_group_member;

typedef struct mscc_group_table {
    uint32_t count;
    bool in_turn; /* this rank's buffers overlap, so one team runs the members one by one */
    mscc_group_member member[MSCC_MOST_MEMBERS];
} mscc_group_table;
