#include "fused/runner.h"

#include "base/dtypes.h"
#include "base/system.h"

mscc_request mscc_step_request(const mscc_comm *comm, const mscc_request *whole,
                               mscc_operation operation, mscc_dtype dtype, const void *input,
                               void *output, uint64_t count) {
    const uint64_t bytes = count * mscc_dtype_of(dtype)->size;
    const bool exchanges = operation == MSCC_OP_ALL_TO_ALL;
    const uint64_t input_step = exchanges || operation == MSCC_OP_REDUCE_SCATTER ? bytes : 0;
    const uint64_t output_step = exchanges || operation == MSCC_OP_ALL_GATHER ? bytes : 0;
    mscc_request step = {.operation = operation,
                         .dtype = dtype,
                         .count = count,
                         .is_whole = comm->internode != NULL,
                         .fused = whole->fused};
    const uint64_t more = step.is_whole ? (uint64_t)comm->size - 1 : 0; /* blocks in a range */
    for (uint64_t peer = 0; peer < (uint64_t)mscc_ranges_in(&step, comm->size); peer++) {
        step.send[peer] =
            (mscc_range){(char *)((uintptr_t)input + peer * input_step), bytes + more * input_step};
        step.recv[peer] = (mscc_range){(char *)((uintptr_t)output + peer * output_step),
                                       bytes + more * output_step};
    }
    return step;
}

void mscc_describe_reading(const mscc_select_context *context, const mscc_request *sum,
                           mscc_algo algo, mscc_call *call) {
    mscc_tiler tiler = {.context = context,
                        .request = sum,
                        .choice = {algo, MSCC_REDUCE},
                        .bytes = sum->send[0].bytes,
                        .piece = UINT64_MAX};
    mscc_tiler_next(&tiler, call);
    call->early = call->one_round = false;
    call->scheduled_tiles = 0;
    call->nan = 0;
}

void mscc_cut_rows(uint64_t row_bytes, uint64_t most_rows, uint32_t most_teams, mscc_call *call) {
    const uint64_t rows = MSCC_MAX_OF(mscc_divide_up(call->longest, row_bytes), (uint64_t)1);
    const uint64_t rounds = mscc_divide_up(rows, most_teams * most_rows);
    const uint64_t tile_rows = mscc_divide_up(rows, most_teams * rounds);
    call->teams = (uint8_t)MSCC_MIN_OF(mscc_divide_up(rows, tile_rows), (uint64_t)most_teams);
    call->tile = (uint32_t)(tile_rows * row_bytes);
    call->stride = (uint64_t)call->teams * call->tile;
}
