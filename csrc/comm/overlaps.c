#include "comm/overlaps.h"

#include <stdlib.h>

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"

static uintptr_t end_of(mscc_range range) {
    return (uintptr_t)range.at + range.bytes;
}

bool mscc_overlap(mscc_range first, mscc_range second) {
    return first.bytes != 0 && second.bytes != 0 && (uintptr_t)first.at < end_of(second) &&
           (uintptr_t)second.at < end_of(first);
}

static bool same_range(mscc_range first, mscc_range second) {
    return first.at == second.at && first.bytes == second.bytes;
}

/* ---- Collectives ----------------------------------------------------------------------------- */

/* From the start of the first range to the end of the last, if they follow each other. */
static bool find_hull(const mscc_range ranges[], int count, mscc_range *hull) {
    *hull = (mscc_range){0};
    for (const mscc_range *range = ranges; range < ranges + count; range++) {
        if (range->bytes == 0) continue;
        if (hull->bytes == 0) hull->at = range->at;
        if ((uintptr_t)range->at < end_of(*hull)) return false;
        hull->bytes = end_of(*range) - (uintptr_t)hull->at;
    }
    return true;
}

/* Whether a whole input and output overlap, other than in this rank's own block or exactly. */
static bool wholes_overlap(const mscc_request *request, int rank) {
    const mscc_range input = request->send[0], output = request->recv[0];
    const mscc_range smaller = input.bytes < output.bytes ? input : output;
    const mscc_range larger = input.bytes < output.bytes ? output : input;
    const uint64_t own_at = smaller.bytes == larger.bytes ? 0 : (uint64_t)rank * smaller.bytes;
    const bool in_place = request->operation != MSCC_OP_ALL_TO_ALL &&
                          (uintptr_t)smaller.at == (uintptr_t)larger.at + own_at;
    return !in_place && mscc_overlap(input, output);
}

/* This rank's own block may stay where it is. Outputs that lie in order, as most do, need not be
 * compared pair by pair. */
mscc_status mscc_check_overlaps(mscc_request *request, int rank, int size) {
    if (MSCC_RARELY(request->is_whole)) {
        request->copies_inputs = wholes_overlap(request, rank);
        return MSCC_OK;
    }
    const mscc_operation operation = request->operation;
    const mscc_range *send = request->all_ranges ? request->all_ranges : request->send;
    const mscc_range *recv = request->all_ranges ? request->all_ranges + size : request->recv;
    const bool one_output = mscc_operation_of(operation)->reduces;
    const bool one_input = operation != MSCC_OP_REDUCE_SCATTER && operation != MSCC_OP_SCATTER &&
                           operation != MSCC_OP_ALL_TO_ALL;
    const bool in_place = same_range(send[rank], recv[rank]);
    const int first = one_output ? rank : 0, end = one_output ? rank + 1 : size;
    mscc_range hull;
    const bool in_order = find_hull(recv + first, end - first, &hull);
    request->copies_inputs = false;
    for (int in = 0; in < size && !request->copies_inputs; in++) {
        if (in_order && !mscc_overlap(hull, send[in])) continue;
        if (in > 0 && one_input && same_range(send[in], send[in - 1])) continue;
        for (int out = first; out < end; out++) {
            const bool stays = in_place && out == rank && (in == rank || one_input);
            request->copies_inputs |= !stays && mscc_overlap(recv[out], send[in]);
        }
    }
    if (request->copies_inputs && mscc_uses_switch(request->algo))
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "NVLS: the output overlaps the input, and is not in place");
    for (int out = first; out < end && !in_order; out++) {
        for (int other = first; other < out; other++) {
            if (!mscc_overlap(recv[out], recv[other])) continue;
            return mscc_fail(MSCC_ERR_ARGUMENT, "%s: the outputs for rank %d and rank %d overlap",
                             mscc_operation_of(operation)->name, other, out);
        }
    }
    return MSCC_OK;
}

size_t mscc_room_for_inputs(const mscc_request *request, int size) {
    const mscc_range *send = request->all_ranges ? request->all_ranges : request->send;
    size_t room = 0;
    for (int peer = 0; peer < mscc_ranges_in(request, size); peer++)
        room += peer > 0 && same_range(send[peer], send[peer - 1]) ? 0 : send[peer].bytes;
    return room;
}

/* Identical or adjacent inputs stay so, and are moved by one copy. */
mscc_status mscc_move_inputs(mscc_request *request, int size, char *room, mscc_copy_function *copy,
                             void *context) {
    mscc_range *send = request->all_ranges ? request->all_ranges : request->send;
    mscc_range run = {0}, previous = {0};
    request->invocation.input = room;
    for (mscc_range *range = send; range < send + mscc_ranges_in(request, size); range++) {
        const bool again = range > send && same_range(*range, previous);
        previous = *range;
        if (again) *range = range[-1];
        if (again || range->bytes == 0) continue;
        if ((uintptr_t)range->at != end_of(run)) {
            if (run.bytes != 0) MSCC_TRY(copy(room, run.at, run.bytes, context));
            room += run.bytes;
            run = (mscc_range){range->at, 0};
        }
        range->at = room + run.bytes;
        run.bytes += range->bytes;
    }
    return run.bytes != 0 ? copy(room, run.at, run.bytes, context) : MSCC_OK;
}

/* ---- Batches --------------------------------------------------------------------------------- */

static mscc_range range_of(const mscc_transfer *transfer) {
    return (mscc_range){transfer->block.data, mscc_bytes_of_transfer(transfer)};
}

static int compare_addresses(const void *first, const void *second) {
    const uintptr_t one = (uintptr_t)(*(const mscc_transfer *const *)first)->block.data;
    const uintptr_t other = (uintptr_t)(*(const mscc_transfer *const *)second)->block.data;
    return (one > other) - (one < other);
}

mscc_status mscc_sort_outputs(mscc_checked_batch *batch) {
    const mscc_transfer **outputs = batch->outputs;
    batch->output_count = 0;
    for (const mscc_transfer *one = batch->transfers; one < batch->transfers + batch->count;
         one++) {
        if (one->direction == MSCC_RECV && one->block.count != 0)
            outputs[batch->output_count++] = one;
    }
    qsort((void *)outputs, batch->output_count, sizeof(const mscc_transfer *), compare_addresses);
    for (size_t i = 1; i < batch->output_count; i++) {
        const mscc_range before = range_of(outputs[i - 1]), range = range_of(outputs[i]);
        /* torch's pipelining receives all peers' first messages into one tensor. */
        if (!mscc_overlap(before, range) || same_range(before, range)) continue;
        return mscc_fail(MSCC_ERR_ARGUMENT, "the outputs of transfers %td and %td overlap",
                         MSCC_MIN_OF(outputs[i - 1], outputs[i]) - batch->transfers,
                         MSCC_MAX_OF(outputs[i - 1], outputs[i]) - batch->transfers);
    }
    return MSCC_OK;
}

static int compare_with_output(const void *range, const void *output) {
    const mscc_range sent = *(const mscc_range *)range;
    const mscc_range received = range_of(*(const mscc_transfer *const *)output);
    if (mscc_overlap(sent, received)) return 0;
    return (uintptr_t)sent.at < (uintptr_t)received.at ? -1 : 1;
}

size_t mscc_bytes_at_risk(const mscc_checked_batch *batch, size_t index) {
    const mscc_range sent = range_of(&batch->transfers[index]);
    const bool at_risk = batch->transfers[index].direction == MSCC_SEND &&
                         bsearch(&sent, (const void *)batch->outputs, batch->output_count,
                                 sizeof(const mscc_transfer *), compare_with_output);
    return at_risk ? sent.bytes : 0;
}

size_t mscc_room_for_copies(const mscc_checked_batch *batch) {
    size_t room = 0;
    for (size_t i = 0; i < batch->count; i++)
        room += mscc_round_up(mscc_bytes_at_risk(batch, i), MSCC_GRAIN);
    return room;
}
