/* Reductions of any list of ranges, which is what the steps of plans have. */
#pragma once

#include "kernels/prims/cuda/combine.cuh"

using mscc_list = Ranges;

/* Each warp has a list of its own, which its lanes fill. */
MSCC_FN uint32_t mscc_entry_lane() {
    return threadIdx.x % MSCC_WARP;
}

MSCC_FN uint32_t mscc_entry_lanes() {
    return MSCC_WARP;
}

MSCC_FN mscc_list *mscc_open_list(mscc_list *) {
    __syncwarp();
    return &warp_ranges[threadIdx.x / MSCC_WARP];
}

/* As sum_vectors. */
template <int kDtype, uint32_t kWidth>
MSCC_FN void sum_list(mscc_listed listed, float scale, uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    constexpr uint32_t kRows = 8 / kWidth;
    const volatile Ranges &ranges = my_ranges();
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kVector;;) {
        ulonglong2 loaded[kRows][kWidth];
#pragma unroll
        for (uint32_t i = 0; i < kWidth; i++) {
            const char *source = ranges.from[i] + at;
#pragma unroll
            for (uint32_t row = 0; row < kRows; row++) {
                const bool wanted = i < listed.sources && at + row * kRow < end;
                loaded[row][i] = mscc_load_if(wanted, source + row * kRow, true);
            }
        }
#pragma unroll
        for (uint32_t row = 0; row < kRows; row++, at += kRow) {
            if (at >= end) return;
            Sum total = Sum::of(loaded[row][0]);
#pragma unroll
            for (uint32_t i = 1; i < kWidth; i++)
                total.add_if(i < listed.sources, Sum::of(loaded[row][i]));
            total.times(scale);
            const ulonglong2 bits = total.bits();
            if (listed.leaves) mscc_store_global(ranges.to[0] + at, bits, true);
#pragma unroll 1
            for (uint32_t i = listed.leaves; i < listed.targets; i++)
                mscc_store_global(ranges.to[i] + at, bits);
        }
    }
}

template <int kDtype>
MSCC_FN void sum_any_list(mscc_listed listed, uint32_t reduction, float scale, uint32_t bytes) {
    const uint32_t lane = mscc_entry_lane();
    const char *own = lane < listed.sources ? my_ranges().from[lane]
                      : lane < listed.sources + listed.targets
                          ? my_ranges().to[lane - listed.sources]
                          : nullptr;
    const bool fast = __all_sync(~0U, mscc_is_aligned<ulonglong2>(own)) && listed.sources <= 8;
    const uint32_t end = fast ? bytes - bytes % kVector : 0;
    if (listed.sources <= 2) {
        sum_list<kDtype, 2>(listed, scale, end);
    } else if (listed.sources <= 4) {
        sum_list<kDtype, 4>(listed, scale, end);
    } else {
        sum_list<kDtype, 8>(listed, scale, end);
    }
    if (MSCC_USUALLY(end == bytes)) return;
    reduce_any<kDtype>(listed.sources, listed.targets, reduction, listed.ranks, end, bytes);
}

/* Reduces the list's sources in their order into each of its targets. One may be a source. */
MSCC_FN void mscc_combine_list(const mscc_team *team, mscc_list *, mscc_listed listed,
                               uint32_t bytes) {
    const mscc_call *call = team->call;
    const float scale = listed.ranks > 1 ? call->scale : 1;
    __syncwarp();
    switch (team->spec.work) {
        case MSCC_BFLOAT16:
            return sum_any_list<MSCC_BFLOAT16>(listed, call->reduction, scale, bytes);
        case MSCC_FLOAT16: return sum_any_list<MSCC_FLOAT16>(listed, call->reduction, scale, bytes);
        case MSCC_FLOAT32: return sum_any_list<MSCC_FLOAT32>(listed, call->reduction, scale, bytes);
        default:
            reduce_as(call->dtype, listed.sources, listed.targets, call->reduction, listed.ranks,
                      bytes);
    }
}

template <int kDtype>
static __device__ __noinline__ void sum_list_apart(mscc_listed listed, uint32_t bytes) {
    sum_any_list<kDtype>(listed, MSCC_SUM, 1, bytes);
}

/* The same with any reduction, in a kernel for any work. */
MSCC_FN void mscc_reduce_list(const mscc_team *team, mscc_list *, mscc_listed listed,
                              uint32_t reduction, uint32_t bytes) {
    const uint32_t dtype = team->call->dtype;
    __syncwarp();
    switch (reduction == MSCC_SUM ? (int)dtype : MSCC_ANY_WORK) {
        case MSCC_BFLOAT16: return sum_list_apart<MSCC_BFLOAT16>(listed, bytes);
        case MSCC_FLOAT16: return sum_list_apart<MSCC_FLOAT16>(listed, bytes);
        case MSCC_FLOAT32: return sum_list_apart<MSCC_FLOAT32>(listed, bytes);
        default: reduce_as(dtype, listed.sources, listed.targets, reduction, listed.ranks, bytes);
    }
}

/* Copies the list's only source to its `targets` targets. All are aligned slots. */
static __device__ __noinline__ void mscc_copy_list(const mscc_list *, uint32_t targets,
                                                   uint32_t bytes) {
    __syncwarp();
    fan_out(targets, true, bytes);
}
