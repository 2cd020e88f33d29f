/* Prints what the cost model expects of eight GPUs on NVLink, as the table of docs/performance.md.
 */
#include <stdio.h>

#include "base/system.h"
#include "select/selection.h"

enum { WORLD = 8 };

static void print_cell(const mscc_select_context *context, mscc_operation operation,
                       uint64_t whole_bytes) {
    const bool in_blocks = operation != MSCC_OP_ALL_REDUCE && operation != MSCC_OP_BROADCAST;
    const uint64_t bytes = in_blocks ? whole_bytes / WORLD : whole_bytes;
    const mscc_algo_choice choice = mscc_select(context, operation, bytes);
    const double microseconds = mscc_time_of(context, operation, choice, bytes) / 1000;
    printf(" %.*f, %s |", microseconds < 10, microseconds, mscc_algos[choice.algo].name);
}

int main(void) {
    static const mscc_operation operations[] = {MSCC_OP_ALL_REDUCE, MSCC_OP_ALL_GATHER,
                                                MSCC_OP_REDUCE_SCATTER, MSCC_OP_BROADCAST};
    static const unsigned kibibytes[] = {1, 16, 256, 1 << 10, 4 << 10, 32 << 10, 256 << 10};
    const uint32_t blocks = mscc_model_blocks(MSCC_NVLINK_4);
    mscc_select_context context = {.topology = {.fabric = MSCC_NVLINK_4, .world = WORLD},
                                   .grid = {blocks, blocks},
                                   .may_map = true};
    mscc_lay_out_scratch(&context, MSCC_GPU_LL_SLOT_BYTES, 0);
    printf("| Size |");
    for (size_t i = 0; i < MSCC_COUNT(operations); i++)
        printf(" %s (µs) |", mscc_operation_of(operations[i])->name);
    printf("\n|---|---|---|---|---|\n");
    for (const unsigned *size = kibibytes; size < kibibytes + MSCC_COUNT(kibibytes); size++) {
        printf("| %u %s |", *size < 1024 ? *size : *size / 1024, *size < 1024 ? "KiB" : "MiB");
        for (size_t i = 0; i < MSCC_COUNT(operations); i++)
            print_cell(&context, operations[i], (uint64_t)*size << 10);
        printf("\n");
    }
    return 0;
}
