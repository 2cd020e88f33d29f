/* The primitives in CUDA form: a team is a thread block. kernels/team.h lists them. */
#pragma once

#include "kernels/cuda/combine.cuh"

MSCC_FN bool mscc_keep_waiting(mscc_team *team, mscc_patience *patience, uint32_t missing);

/* A thread polls the same pair of `kBatch` senders at once, and adds them when all are there. Only
 * batches of 4 repeat: beside a batch of 8 there are no registers for a running total. */
template <int kDtype, uint32_t kBatch>
MSCC_FN void sum_packets(mscc_team *team, char *to, const mscc_packet *from, uint32_t bytes) {
    using Sum = Total<kDtype, uint64_t>;
    const uint32_t world = team->call->world, slot = team->call->layout.packet_slot / 4;
    for (uint32_t at = threadIdx.x * 8; at < bytes; at += MSCC_BLOCK_THREADS * 8) {
        Sum total = {};
#pragma unroll 1
        for (uint32_t first = 0; first < (kBatch == 4 ? world : 1); first += kBatch) {
            mscc_pair pairs[kBatch];
            mscc_patience patience = {};
            for (;;) {
                /* Hidden from the compiler, which would hold all addresses in registers, and spill
                 * what the rest of the kernel needs. */
                const mscc_packet *next = from + (first * slot + at / 4);
                asm volatile("" : "+l"(next));
#pragma unroll
                for (uint32_t i = 0; i < kBatch; i++) {
                    pairs[i] = mscc_pair_load(next);
                    if (first + i + 1 < world) next += slot;
                }
                uint32_t missing = 0;
#pragma unroll
                for (uint32_t i = 0; i < kBatch; i++) {
                    missing |= (uint32_t)!mscc_pair_has(pairs[i], team->flag) << i;
                }
                if (missing == 0) break;
                mscc_keep_waiting(team, &patience, missing << first & mscc_everyone(team->call));
                if (team->failed) return;
            }
#pragma unroll
            for (uint32_t i = 0; i < kBatch; i++) {
                const Sum next = Sum::of(mscc_pair_data(pairs[i]));
                if (i == 0 && first == 0) {
                    total = next;
                } else if (first + i < world) {
                    total.merge(MSCC_SUM, next);
                }
            }
        }
        mscc_write_word(to + at, total.bits(), bytes - at);
    }
}

template <int kDtype>
MSCC_FN void sum_packets(mscc_team *team, char *to, const mscc_packet *from, uint32_t bytes) {
    if (team->call->world <= 2) return sum_packets<kDtype, 2>(team, to, from, bytes);
    if (team->call->world > 4 && team->call->world <= 8)
        return sum_packets<kDtype, 8>(team, to, from, bytes);
    sum_packets<kDtype, 4>(team, to, from, bytes);
}

/* Sums `bytes` bytes of every sender's packets, the first sender's being at `from`, into `to`.
 * False, having done nothing, unless the kernel is built for this sum. */
MSCC_FN bool mscc_sum_packets(mscc_team *team, char *to, const mscc_packet *from, uint32_t bytes) {
    if (team->summing == MSCC_BFLOAT16) sum_packets<MSCC_BFLOAT16>(team, to, from, bytes);
    if (team->summing == MSCC_FLOAT16) sum_packets<MSCC_FLOAT16>(team, to, from, bytes);
    if (team->summing == MSCC_FLOAT32) sum_packets<MSCC_FLOAT32>(team, to, from, bytes);
    return team->summing >= 0;
}
