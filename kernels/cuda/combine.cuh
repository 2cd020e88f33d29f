/* The GPU's typed loops. mscc_combine picks one for each range, and none is inlined, which keeps
 * the kernels small. Every dtype has a general loop; the sums that training spends its time in also
 * have loops with eight loads in flight for each thread. */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cuda/ranges.cuh"

template <int kDtype>
struct Element;

#define MSCC_DTYPE(name, text, class, stored, wide, nan)       \
    template <>                                                \
    struct Element<MSCC_##name> {                              \
        using Stored = stored;                                 \
        using Wide = wide;                                     \
        static constexpr uint32_t kMeans = MSCC_MEANS_##class; \
        MSCC_FN Wide widen(Stored value) {                     \
            return mscc_widen_##name(value);                   \
        }                                                      \
        MSCC_FN Wide scale(Wide value, double by) {            \
            return mscc_scale_##name(value, by);               \
        }                                                      \
        MSCC_FN Wide merge(uint32_t how, Wide a, Wide b) {     \
            return mscc_merge_##name(how, a, b);               \
        }                                                      \
        MSCC_FN Wide mean(Wide sum, uint32_t ranks) {          \
            return mscc_mean_##name(sum, ranks);               \
        }                                                      \
        MSCC_FN Stored narrow(Wide value) {                    \
            return mscc_narrow_##name(value);                  \
        }                                                      \
    };
#include "base/dtypes.def"
#undef MSCC_DTYPE

/* The elements of one `Bits`, widened. */
template <int kDtype, class Bits>
struct Total {
    using E = Element<kDtype>;
    static constexpr uint32_t kCount = sizeof(Bits) / sizeof(typename E::Stored);
    typename E::Wide value[kCount];

    MSCC_FN Total of(Bits bits) {
        typename E::Stored stored[kCount];
        memcpy(stored, &bits, sizeof bits);
        Total total;
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) total.value[i] = E::widen(stored[i]);
        return total;
    }

    __device__ __forceinline__ void scale(double factor) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) value[i] = E::scale(value[i], factor);
    }

    __device__ __forceinline__ void merge(uint32_t reduction, const Total &next) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++)
            value[i] = E::merge(reduction, value[i], next.value[i]);
    }

    __device__ __forceinline__ void mean(uint32_t ranks) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) value[i] = E::mean(value[i], ranks);
    }

    __device__ __forceinline__ Bits bits() const {
        typename E::Stored stored[kCount];
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) stored[i] = E::narrow(value[i]);
        Bits bits;
        memcpy(&bits, stored, sizeof bits);
        return bits;
    }
};

/* The ranges of one mscc_combine. Each warp writes a list of its own, which takes no barrier. */
struct Ranges {
    const char *from[MSCC_MAX_RANKS];
    char *to[MSCC_MAX_RANKS + 1];
};
static __shared__ Ranges warp_ranges[kWarps];
static __shared__ mscc_notes block_notes;

MSCC_FN const Ranges &my_ranges() {
    return warp_ranges[threadIdx.x / kWarp];
}

MSCC_FN double factor_of(uint32_t source) {
    return mscc_double_of(block_notes.heard[MSCC_SAYS_FACTOR][source]);
}

constexpr uint32_t kVector = sizeof(ulonglong2), kRow = MSCC_BLOCK_THREADS * kVector;

/* Bytes `start` to `end`, for any reduction and alignment. */
template <int kDtype>
static __device__ __noinline__ void reduce_any(uint32_t sources, uint32_t targets,
                                               uint32_t reduction, uint32_t start, uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    __builtin_assume(Element<kDtype>::kMeans >> reduction & 1);
    const Ranges &ranges = my_ranges();
    for (uint32_t at = start + threadIdx.x * kVector; at < end; at += kRow) {
        Sum total = {};
        ulonglong2 ahead = read_vector(ranges.from[0] + at, end - at);
#pragma unroll 1
        for (uint32_t source = 0; source < sources; source++) {
            const ulonglong2 bits = ahead;
            if (source + 1 < sources) ahead = read_vector(ranges.from[source + 1] + at, end - at);
            Sum next = Sum::of(bits);
            if (reduction == MSCC_PREMUL_SUM) next.scale(factor_of(source));
            if (source == 0) {
                total = next;
            } else {
                total.merge(reduction, next);
            }
        }
        if (reduction == MSCC_AVG) total.mean(sources);
        const ulonglong2 bits = total.bits();
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++) write_vector(ranges.to[i] + at, bits, end - at);
    }
}

/* Sums aligned vectors, `kRows` of them from each of `kBatch` sources at a time. More sources than
 * that take several batches, which only a single row leaves the registers for. */
template <int kDtype, uint32_t kBatch, uint32_t kRows>
static __device__ __noinline__ void sum_vectors(uint32_t sources, uint32_t targets,
                                                uint32_t reduction, uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    const Ranges &ranges = my_ranges();
    for (uint32_t at = threadIdx.x * kVector; at < end; at += kRows * kRow) {
        Sum total = {};
        uint32_t first = 0;
        do {
            ulonglong2 loaded[kRows][kBatch] = {};
#pragma unroll
            for (uint32_t i = 0; i < kBatch; i++) {
                const char *from = ranges.from[first + i] + at;
#pragma unroll
                for (uint32_t row = 0; row < kRows; row++) {
                    if (first + i >= sources || at + row * kRow >= end) continue;
                    loaded[row][i] = load_global<ulonglong2>(from + row * kRow);
                }
            }
#pragma unroll
            for (uint32_t row = 0; row < kRows; row++) {
#pragma unroll
                for (uint32_t i = 0; i < kBatch; i++) {
                    if (first + i >= sources) continue;
                    Sum next = Sum::of(loaded[row][i]);
                    if (reduction == MSCC_PREMUL_SUM) next.scale(factor_of(first + i));
                    if (i == 0 && first == 0) {
                        total = next;
                    } else {
                        total.merge(MSCC_SUM, next);
                    }
                }
                if (first + kBatch < sources || at + row * kRow >= end) continue;
                if (reduction == MSCC_AVG) total.mean(sources);
                const ulonglong2 bits = total.bits();
#pragma unroll 1
                for (uint32_t i = 0; i < targets; i++) {
                    store_global(ranges.to[i] + (at + row * kRow), bits);
                }
            }
            first += kBatch;
        } while (kRows == 1 && first < sources);
    }
}

template <int kDtype>
MSCC_FN void sum_aligned(uint32_t sources, uint32_t targets, uint32_t reduction, uint32_t end) {
    if (sources <= 2) return sum_vectors<kDtype, 2, 4>(sources, targets, reduction, end);
    if (sources <= 4) return sum_vectors<kDtype, 4, 2>(sources, targets, reduction, end);
    sum_vectors<kDtype, 8, 1>(sources, targets, reduction, end);
}

/* Copies the only source to every target. */
static __device__ __noinline__ void fan_out(uint32_t targets, uint32_t end) {
    constexpr uint32_t kRows = 4;
    const Ranges &ranges = my_ranges();
    for (uint32_t first = threadIdx.x * kVector; first < end; first += kRows * kRow) {
        ulonglong2 loaded[kRows] = {};
#pragma unroll
        for (uint32_t row = 0, at = first; row < kRows; row++, at += kRow) {
            if (at < end) loaded[row] = read_vector(ranges.from[0] + at, end - at);
        }
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++) {
#pragma unroll
            for (uint32_t row = 0, at = first; row < kRows; row++, at += kRow) {
                if (at < end) write_vector(ranges.to[i] + at, loaded[row], end - at);
            }
        }
    }
}

/* Fills in this warp's list. True if all its ranges are aligned for vectors. */
MSCC_FN bool list_ranges(uint32_t own_rank, mscc_spread to, char *also, mscc_spread from) {
    static_assert(kWarp == 2 * MSCC_MAX_RANKS, "half a warp lists sources and half lists targets");
    Ranges &ranges = warp_ranges[threadIdx.x / kWarp];
    const uint32_t rank = threadIdx.x % MSCC_MAX_RANKS, below = (1U << rank) - 1;
    const char *address = nullptr;
    __syncwarp();
    if (threadIdx.x % kWarp < MSCC_MAX_RANKS) {
        if (from.ranks >> rank & 1) {
            address = ranges.from[__popc(from.ranks & below)] =
                mscc_spread_at(from, rank, own_rank);
        }
    } else if (to.ranks >> rank & 1) {
        address = ranges.to[__popc(to.ranks & below)] = mscc_spread_at(to, rank, own_rank);
    }
    if (threadIdx.x % kWarp == 0) ranges.to[__popc(to.ranks)] = also;
    __syncwarp();
    return __all_sync(~0U, is_aligned<ulonglong2>(address) && is_aligned<ulonglong2>(also)) != 0;
}

static __device__ __noinline__ void reduce_as(uint32_t dtype, uint32_t sources, uint32_t targets,
                                              uint32_t reduction, uint32_t start, uint32_t end) {
    switch (dtype) {
#define MSCC_DTYPE(name, ...) \
    case MSCC_##name: return reduce_any<MSCC_##name>(sources, targets, reduction, start, end);
#include "base/dtypes.def"
#undef MSCC_DTYPE
    }
}

/* Reduces the ranges of `from` in rank order, or takes its only one, and writes the result to each
 * range of `to`, and to `also` if that is set. A target may be one of the sources. */
MSCC_FN void mscc_combine(const mscc_team *team, mscc_spread to, char *also, mscc_spread from,
                          uint32_t bytes) {
    const mscc_call *call = team->call;
    const uint32_t sources = __popc(from.ranks), targets = __popc(to.ranks) + (also != nullptr);
    const uint32_t dtype = call->dtype, reduction = call->reduction;
    const bool aligned = list_ranges(call->rank, to, also, from);
    if (!call->reduces) return fan_out(targets, bytes);

    const bool sums =
        reduction == MSCC_SUM || reduction == MSCC_AVG || reduction == MSCC_PREMUL_SUM;
    uint32_t done = aligned && sums ? bytes - bytes % kVector : 0;
    if (dtype == MSCC_BFLOAT16) {
        sum_aligned<MSCC_BFLOAT16>(sources, targets, reduction, done);
    } else if (dtype == MSCC_FLOAT16) {
        sum_aligned<MSCC_FLOAT16>(sources, targets, reduction, done);
    } else if (dtype == MSCC_FLOAT32) {
        sum_aligned<MSCC_FLOAT32>(sources, targets, reduction, done);
    } else {
        done = 0;
    }
    if (done < bytes) reduce_as(dtype, sources, targets, reduction, done, bytes);
}
