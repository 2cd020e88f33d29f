#include "fused/runner.h"

#include "base/dtypes.h"
#include "base/system.h"

mscc_request mscc_sum_request(const mscc_comm *comm, const mscc_request *whole, bool scatters,
                              const void *input, void *output, uint64_t count,
                              mscc_range *all_ranges) {
    const uint64_t bytes = count * mscc_dtype_of(whole->dtype)->size;
    mscc_request sum = {.operation = scatters ? MSCC_OP_REDUCE_SCATTER : MSCC_OP_ALL_REDUCE,
                        .dtype = whole->dtype,
                        .count = count,
                        .all_ranges = all_ranges,
                        .fused = whole->fused};
    mscc_range *send = all_ranges ? all_ranges : sum.send,
               *recv = all_ranges ? all_ranges + comm->size : sum.recv;
    for (int peer = 0; peer < comm->size; peer++) {
        send[peer] = (mscc_range){
            (char *)((uintptr_t)input + (scatters ? (uint64_t)peer * bytes : 0)), bytes};
        recv[peer] = (mscc_range){output, bytes};
    }
    return sum;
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
