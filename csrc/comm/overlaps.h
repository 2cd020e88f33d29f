/* Buffers of one call that overlap. An input that an output would overwrite is copied first. */
#pragma once

#include "select/tiling.h"

bool mscc_overlap(mscc_range first, mscc_range second);

/* ---- Collectives ----------------------------------------------------------------------------- */

/* Refuses outputs that overlap each other, and sets `copies_inputs`. */
mscc_status mscc_check_overlaps(mscc_request *request, int rank, int size);

size_t mscc_room_for_inputs(const mscc_request *request, int size);

/* Has `copy` put the inputs in `room`, and makes them the request's. */
typedef mscc_status mscc_copy_function(void *to, const void *from, size_t bytes, void *context);
mscc_status mscc_move_inputs(mscc_request *request, int size, char *room, mscc_copy_function *copy,
                             void *context);

/* ---- Batches --------------------------------------------------------------------------------- */

typedef struct mscc_checked_batch {
    const mscc_transfer *transfers;
    size_t count;
    const mscc_transfer **outputs; /* the receives that are not empty, by address */
    size_t output_count;
} mscc_checked_batch;

/* Fills in the outputs, for which there must be room, and refuses those that overlap in part. */
mscc_status mscc_sort_outputs(mscc_checked_batch *batch);

/* The size of transfer `index` if it is a send that a receive overwrites, or 0; and the room for
 * copies of all such sends, each rounded up to MSCC_GRAIN. */
size_t mscc_bytes_at_risk(const mscc_checked_batch *batch, size_t index);
size_t mscc_room_for_copies(const mscc_checked_batch *batch);
