/* The GPU's typed loops. Every dtype has a general one, which is not inlined. The sums that
 * training spends its time in have kernels of their own, whose threads keep eight loads in flight.
 */
#pragma once

#include "kernels/prims/arithmetic.h"
#include "kernels/prims/cuda/ranges.cuh"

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
        MSCC_FN Wide scale(Wide value, uint64_t by) {          \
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

    __device__ __forceinline__ void scale(uint64_t factor) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) value[i] = E::scale(value[i], factor);
    }

    __device__ __forceinline__ void merge(uint32_t reduction, const Total &next) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++)
            value[i] = E::merge(reduction, value[i], next.value[i]);
    }

    /* These two are for the dtypes that widen to float. */
    __device__ __forceinline__ void add_if(bool wanted, const Total &next) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++)
            value[i] = wanted ? value[i] + next.value[i] : value[i];
    }

    __device__ __forceinline__ void times(float scale) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) value[i] *= scale;
    }

    __device__ __forceinline__ void mean(uint32_t ranks) {
#pragma unroll
        for (uint32_t i = 0; i < kCount; i++) value[i] = E::mean(value[i], ranks);
    }

    __device__ __forceinline__ Bits bits() const {
        typename E::Stored stored[kCount];
        if constexpr (kDtype == MSCC_BFLOAT16 || kDtype == MSCC_FLOAT16) {
#pragma unroll
            for (uint32_t i = 0; i < kCount; i += 2) {
                const uint32_t both = mscc_narrow_two(kDtype, value[i], value[i + 1]);
                memcpy(&stored[i], &both, sizeof both);
            }
        } else {
#pragma unroll
            for (uint32_t i = 0; i < kCount; i++) stored[i] = E::narrow(value[i]);
        }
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
static __shared__ Ranges warp_ranges[MSCC_BLOCK_WARPS];
static __shared__ mscc_team_shared block_shared;

MSCC_FN const Ranges &my_ranges() {
    return warp_ranges[threadIdx.x / MSCC_WARP];
}

MSCC_FN uint64_t factor_of(uint32_t source) {
    return block_shared.peer_header[MSCC_HDR_FACTOR][source];
}

constexpr uint32_t kVector = MSCC_VECTOR, kRow = MSCC_ROW;

constexpr uint32_t kAnyInFlight = 4;

/* The vectors at `at` of the sources from `first` on, so that several links are busy at once. */
MSCC_FN void load_sources(ulonglong2 (&loaded)[kAnyInFlight], uint32_t first, uint32_t sources,
                          uint32_t at, uint32_t end) {
    const Ranges &ranges = my_ranges();
    uint32_t ragged = 0;
#pragma unroll
    for (uint32_t i = 0; i < kAnyInFlight; i++) {
        const char *from = ranges.from[first + i] + at;
        const bool wanted = first + i < sources;
        const bool whole = end - at >= kVector && mscc_is_aligned<ulonglong2>(from);
        loaded[i] = mscc_load_if(wanted && whole, from);
        ragged |= (uint32_t)(wanted && !whole) << i;
    }
    if (MSCC_USUALLY(ragged == 0)) return;
#pragma unroll
    for (uint32_t i = 0; i < kAnyInFlight; i++) {
        if (ragged >> i & 1) loaded[i] = mscc_read_vector(ranges.from[first + i] + at, end - at);
    }
}

/* Bytes `start` to `end`, for any reduction and alignment. A mean divides by `ranks`. */
template <int kDtype>
static __device__ __noinline__ void reduce_any(uint32_t sources, uint32_t targets,
                                               uint32_t reduction, uint32_t ranks, uint32_t start,
                                               uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    __builtin_assume(Element<kDtype>::kMeans >> reduction & 1);
    const Ranges &ranges = my_ranges();
    for (uint32_t at = start + threadIdx.x * kVector; at < end; at += kRow) {
        Sum total = {};
        ulonglong2 loaded[kAnyInFlight] = {};
#pragma unroll 1
        for (uint32_t source = 0; source < sources; source++) {
            if (source % kAnyInFlight == 0) load_sources(loaded, source, sources, at, end);
            Sum next = Sum::of(loaded[0]);
#pragma unroll
            for (uint32_t i = 1; i < kAnyInFlight; i++) loaded[i - 1] = loaded[i];
            if (reduction == MSCC_PREMUL_SUM) next.scale(factor_of(source));
            if (source == 0) {
                total = next;
            } else {
                total.merge(reduction, next);
            }
        }
        const bool wraps =
            (Element<kDtype>::kMeans >> MSCC_WRAPPING_AVG & 1) && reduction == MSCC_WRAPPING_AVG;
        if (wraps) total = Sum::of(total.bits());
        if (reduction == MSCC_AVG || wraps) total.mean(ranks);
        const ulonglong2 bits = total.bits();
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++) mscc_write_vector(ranges.to[i] + at, bits, end - at);
    }
}

/* Reads a shared address anew each time, or those of all ranks would crowd the loads out of the
 * registers. */
MSCC_FN char *address_of(const mscc_team *team, mscc_pointer_set pointers, uint32_t rank) {
    const uint64_t base = static_cast<const volatile uint64_t *>(pointers.base)[rank];
    return pointers.staged && rank == team->call->rank
               ? const_cast<char *>(pointers.own)
               : reinterpret_cast<char *>(base + pointers.offset);
}

/* A staged pointer set has no target but its own range. */
template <uint32_t kRanks>
MSCC_FN void store_result(const mscc_team *team, mscc_pointer_set to, char *also, uint32_t at,
                          ulonglong2 bits) {
    if (also != nullptr) mscc_store_global(also + at, bits);
    if (to.staged) {
        if (to.ranks != 0) mscc_store_global(const_cast<char *>(to.own) + at, bits, true);
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < kRanks; i++) {
        char *target = address_of(team, to, i) + at;
        if (to.ranks >> i & 1) mscc_store_global(target, bits);
    }
}

/* Sums aligned vectors from at most `kRanks` ranks. The loop tests whole warps, so that a lane's
 * own test can stand between the loads and the sums. The compiler would otherwise mix those to save
 * registers, and so wait for loads one by one. */
template <int kDtype, uint32_t kRanks>
MSCC_FN void sum_vectors(const mscc_team *team, mscc_pointer_set to, char *also,
                         mscc_pointer_set from, uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    constexpr uint32_t kRun = MSCC_WARP * kVector;
    constexpr uint32_t kRows = 8 / kRanks; /* as many as make eight vectors */
    ulonglong2 loaded[kRows][kRanks];
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kVector; at / kRun * kRun < end;) {
#pragma unroll
        for (uint32_t i = 0; i < kRanks; i++) {
            const char *source = address_of(team, from, i) + at;
#pragma unroll
            for (uint32_t row = 0; row < kRows; row++) {
                const bool wanted = i < mscc_world(team) && at + row * kRow < end;
                loaded[row][i] = mscc_load_if(wanted, source + row * kRow, from.staged);
            }
        }
#pragma unroll
        for (uint32_t row = 0; row < kRows; row++, at += kRow) {
            if (at >= end) return;
            Sum total = Sum::of(loaded[row][0]);
#pragma unroll
            for (uint32_t i = 1; i < kRanks; i++)
                total.add_if(i < mscc_world(team), Sum::of(loaded[row][i]));
            total.times(team->call->scale);
            store_result<kRanks>(team, to, also, at, total.bits());
        }
    }
}

/* The same for any number of sources, four at a time, and any mean or pre-multiplied sum. */
template <int kDtype>
static __device__ __noinline__ void sum_in_batches(uint32_t sources, uint32_t targets,
                                                   uint32_t reduction, uint32_t end) {
    using Sum = Total<kDtype, ulonglong2>;
    constexpr uint32_t kBatch = 4;
    const Ranges &ranges = my_ranges();
    for (uint32_t at = threadIdx.x * kVector; at < end; at += kRow) {
        Sum total = {};
#pragma unroll 1
        for (uint32_t first = 0; first < sources; first += kBatch) {
            ulonglong2 loaded[kBatch];
#pragma unroll
            for (uint32_t i = 0; i < kBatch; i++) {
                loaded[i] = mscc_load_if(first + i < sources, ranges.from[first + i] + at);
            }
#pragma unroll
            for (uint32_t i = 0; i < kBatch; i++) {
                Sum next = Sum::of(loaded[i]);
                if (reduction == MSCC_PREMUL_SUM) next.scale(factor_of(first + i));
                if (first + i == 0) {
                    total = next;
                } else {
                    total.add_if(first + i < sources, next);
                }
            }
        }
        if (reduction == MSCC_AVG) total.mean(sources);
        const ulonglong2 bits = total.bits();
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++) mscc_store_global(ranges.to[i] + at, bits);
    }
}

/* Copies the only source to every target, from byte `start` on, at any alignment. */
static __device__ __noinline__ void fan_out_any(uint32_t targets, uint32_t start, uint32_t end) {
    const Ranges &ranges = my_ranges();
    for (uint32_t at = start + threadIdx.x * kVector; at < end; at += kRow) {
        const ulonglong2 loaded = mscc_read_vector(ranges.from[0] + at, end - at);
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++)
            mscc_write_vector(ranges.to[i] + at, loaded, end - at);
    }
}

MSCC_FN void fan_out(uint32_t targets, bool aligned, uint32_t bytes) {
    constexpr uint32_t kRows = 4;
    const Ranges &ranges = my_ranges();
    const uint32_t end = aligned ? bytes - bytes % kVector : 0;
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kVector; at < end; at += kRows * kRow) {
        ulonglong2 loaded[kRows];
#pragma unroll
        for (uint32_t row = 0; row < kRows; row++) {
            loaded[row] = mscc_load_if(at + row * kRow < end, ranges.from[0] + at + row * kRow);
        }
#pragma unroll 1
        for (uint32_t i = 0; i < targets; i++) {
            char *to = ranges.to[i] + at;
#pragma unroll
            for (uint32_t row = 0; row < kRows; row++) {
                if (at + row * kRow < end) mscc_store_global(to + row * kRow, loaded[row]);
            }
        }
    }
    if (MSCC_RARELY(end < bytes)) fan_out_any(targets, end, bytes);
}

/* Fills in this warp's list. True if all its ranges are aligned for vectors. */
MSCC_FN bool list_ranges(uint32_t own_rank, mscc_pointer_set to, char *also,
                         mscc_pointer_set from) {
    static_assert(MSCC_WARP == 2 * MSCC_MAX_RANKS,
                  "half a warp lists sources and half lists targets");
    Ranges &ranges = warp_ranges[threadIdx.x / MSCC_WARP];
    const uint32_t rank = threadIdx.x % MSCC_MAX_RANKS, below = (1U << rank) - 1;
    const char *address = nullptr;
    __syncwarp();
    if (threadIdx.x % MSCC_WARP < MSCC_MAX_RANKS) {
        if (from.ranks >> rank & 1) {
            address = ranges.from[__popc(from.ranks & below)] =
                mscc_pointer_of(from, rank, own_rank);
        }
    } else if (to.ranks >> rank & 1) {
        address = ranges.to[__popc(to.ranks & below)] = mscc_pointer_of(to, rank, own_rank);
    }
    if (threadIdx.x % MSCC_WARP == 0) ranges.to[__popc(to.ranks)] = also;
    __syncwarp();
    return __all_sync(
               ~0U, mscc_is_aligned<ulonglong2>(address) && mscc_is_aligned<ulonglong2>(also)) != 0;
}

static __device__ __noinline__ void reduce_as(uint32_t dtype, uint32_t sources, uint32_t targets,
                                              uint32_t reduction, uint32_t ranks, uint32_t bytes) {
    switch (dtype) {
#define MSCC_DTYPE(name, ...) \
    case MSCC_##name: return reduce_any<MSCC_##name>(sources, targets, reduction, ranks, 0, bytes);
#include "base/dtypes.def"
#undef MSCC_DTYPE
    }
}

/* What the fastest loop leaves: bytes `start` to `end`. */
template <int kDtype>
static __device__ __noinline__ void sum_rest(const mscc_call *call, mscc_pointer_set to, char *also,
                                             mscc_pointer_set from, uint32_t start, uint32_t end) {
    const uint32_t targets = __popc(to.ranks) + (also != nullptr);
    if (list_ranges(call->rank, to, also, from) && start == 0) {
        start = end - end % kVector;
        sum_in_batches<kDtype>(call->world, targets, call->reduction, start);
    }
    if (start < end)
        reduce_any<kDtype>(call->world, targets, call->reduction, call->world, start, end);
}

template <int kDtype>
MSCC_FN void sum_ranges(const mscc_team *team, mscc_pointer_set to, char *also,
                        mscc_pointer_set from, uint32_t bytes) {
    const uint32_t world = mscc_world(team);
    const bool aligned = to.aligned && from.aligned && mscc_is_aligned<ulonglong2>(to.own) &&
                         mscc_is_aligned<ulonglong2>(from.own) && mscc_is_aligned<ulonglong2>(also);
    const bool plain = mscc_is_full(team) || (team->call->scale != 0 && world <= 8);
    /* What address_of and store_result assume. The compiler usually knows the answer. */
    const bool usual = to.staged == (to.own != nullptr) && from.staged == (from.own != nullptr) &&
                       (!to.staged || (to.ranks & ~mscc_self(team->call)) == 0);
    const uint32_t end = aligned && plain && usual ? bytes - bytes % kVector : 0;
    if (mscc_is_full(team) && world == 2) {
        sum_vectors<kDtype, 2>(team, to, also, from, end);
    } else if (world <= 4) {
        sum_vectors<kDtype, 4>(team, to, also, from, end);
    } else {
        sum_vectors<kDtype, 8>(team, to, also, from, end);
    }
    if (MSCC_RARELY(end < bytes)) sum_rest<kDtype>(team->call, to, also, from, end, bytes);
}

/* Reduces the ranges of `from` in rank order, or takes its only one, and writes the result to each
 * range of `to`, and to `also` if that is set. A target may be one of the sources. */
MSCC_FN void mscc_combine(const mscc_team *team, mscc_pointer_set to, char *also,
                          mscc_pointer_set from, uint32_t bytes) {
    switch (team->spec.work) {
        case MSCC_BFLOAT16: return sum_ranges<MSCC_BFLOAT16>(team, to, also, from, bytes);
        case MSCC_FLOAT16: return sum_ranges<MSCC_FLOAT16>(team, to, also, from, bytes);
        case MSCC_FLOAT32: return sum_ranges<MSCC_FLOAT32>(team, to, also, from, bytes);
        default: break;
    }
    const mscc_call *call = team->call;
    const uint32_t targets = __popc(to.ranks) + (also != nullptr);
    const bool aligned = list_ranges(call->rank, to, also, from);
    if (!mscc_reduces(team)) return fan_out(targets, aligned, bytes);
    reduce_as(call->dtype, call->world, targets, call->reduction, call->world, bytes);
}
