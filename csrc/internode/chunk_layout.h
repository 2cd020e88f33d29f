/* Where the data of one collective lies at each step: see hierarchical.h. Lengths and offsets are
 * in elements, unless they are called bytes. */
#pragma once

#include "internode/steps.h"

typedef struct mscc_chunk_layout {
    mscc_internode_op *net_op;
    const mscc_nodes *nodes;
    const mscc_request *request;
    const mscc_range *send, *recv; /* by rank of the group */
    bool reduces, gathers;
    bool in_blocks; /* the vector is a piece of each rank's block, sorted by rail and node */
    bool small;
    bool swaps;     /* the last level is of pairs, which swap all their data in one exchange */
    bool is_source; /* a broadcast's root: its shares lie in its input, which is only read */
    bool in_output; /* shares lie in the user's output, and need no scratch */
    mscc_conversion first, last;
    uint32_t size, user_size; /* of an element */
    uint64_t piece;           /* what a chunk takes of the vector, or of each block */
    uint64_t chunks;
    uint64_t share_bytes, shares; /* the scratch for the chunks in flight */
    char *whole;                  /* and for all of one chunk */
} mscc_chunk_layout;

void mscc_chunk_layout_init(mscc_chunk_layout *layout, mscc_internode_op *net_op,
                            const mscc_request *request);

/* The parts of the nodes from `first` up to `end` in this rank's share; a small vector whole. */
mscc_range mscc_parts_of(const mscc_chunk_layout *layout, uint64_t chunk, int first, int end);

mscc_status mscc_chunk_layout_pack(const mscc_chunk_layout *layout, uint64_t chunk);
mscc_status mscc_chunk_layout_unpack(const mscc_chunk_layout *layout, uint64_t chunk);
