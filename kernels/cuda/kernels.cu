/* The CUDA engine's entries to the algorithms. The core loads them by name. */
#include "kernels/families.h"
#include "kernels/transfers.h"

/* Two blocks fit on a multiprocessor. */
#define KERNEL(name)                                                    \
    extern "C" __global__ void __launch_bounds__(MSCC_BLOCK_THREADS, 2) \
        name(const __grid_constant__ mscc_call call)

MSCC_FN mscc_team this_block(const mscc_call *call, int summing) {
    return {call, &block_notes, blockIdx.x, 0, 0, summing, false};
}

#define PACKET_KERNEL(name, summing)                 \
    KERNEL(name) {                                   \
        mscc_team team = this_block(&call, summing); \
        mscc_run_packets(&team);                     \
    }

PACKET_KERNEL(mscc_packets, -1)
PACKET_KERNEL(mscc_packets_sum_bfloat16, MSCC_BFLOAT16)
PACKET_KERNEL(mscc_packets_sum_float16, MSCC_FLOAT16)
PACKET_KERNEL(mscc_packets_sum_float32, MSCC_FLOAT32)

KERNEL(mscc_bulk) {
    mscc_team team = this_block(&call, -1);
    mscc_run_bulk(&team);
}

extern "C" __global__ void __launch_bounds__(MSCC_BLOCK_THREADS, 2)
    mscc_transfers(const __grid_constant__ mscc_batch_call batch) {
    __shared__ mscc_batch_notes notes;
    mscc_run_batch(&batch, &notes, blockIdx.x);
}

/* Set-up's test of peer access, which copies words to and from peers as the algorithms would. */
extern "C" __global__ void mscc_copy_word(uint64_t *to, const uint64_t *from) {
    mscc_store_release(to, mscc_load_acquire(from));
}
