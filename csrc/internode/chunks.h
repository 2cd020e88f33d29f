/* How a collective over several nodes is cut into chunks, and what a rail's share of one holds.
 *
 * Of a vector, a chunk is a run of it, and a share has one piece for each unit. Of blocks, a chunk
 * has a piece of each, and a share those of the ranks on its rail, by node. */
#pragma once

#include "internode/layout.h"
#include "select/tiling.h"

typedef struct mscc_chunking {
    const mscc_nodes *nodes;
    bool reduces;
    bool gathers, scatters; /* blocks; or else there is a vector */
    bool small;             /* a vector that every rail has whole */
    mscc_dtype dtype;       /* of what travels */
    uint32_t widening;
    uint32_t chunks;
    uint32_t piece; /* in bytes of what travels; of blocks that differ, the longest */
    uint32_t unit;  /* the most that a share has for one unit */
    /* Where blocks were listed: all of them, in the order in which they travel. */
    const mscc_listed_block *list;
} mscc_chunking;

/* `list` has room for a block of each rank. It is filled if the request lists blocks that this rank
 * needs. */
mscc_chunking mscc_cut_into_chunks(const mscc_nodes *nodes, const mscc_net_layout *layout,
                                   const mscc_request *request, mscc_listed_block list[]);

/* The bytes of a rail's share. */
uint32_t mscc_share_bytes(const mscc_chunking *chunking, int rail);

/* What this rank's share has of the nodes from `first` up to `end`; a small vector whole. */
mscc_extent mscc_part_for_nodes(const mscc_chunking *chunking, int first, int end);

/* The piece of a local rank's block in its rail's share. That rail must be this rank's. */
mscc_extent mscc_piece_of_rank(const mscc_chunking *chunking, int local_rank);

/* Whether a mean of `dtype` is summed in a wider form. */
bool mscc_is_widened(mscc_dtype dtype);
