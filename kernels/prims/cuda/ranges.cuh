/* Moving bytes in CUDA form, at any alignment and never past the end of a range. */
#pragma once

#include "kernels/prims/cuda/words.cuh"

/* `once`: the line may be the first to leave the cache. */
template <class T>
MSCC_FN T mscc_load_global(const char *at, bool once = false) {
    __builtin_assume(__isGlobal(at));
    return once ? __ldcs(reinterpret_cast<const T *>(at)) : *reinterpret_cast<const T *>(at);
}

template <class T>
MSCC_FN void mscc_store_global(char *at, T value, bool once = false) {
    __builtin_assume(__isGlobal(at));
    if (once) return __stcs(reinterpret_cast<T *>(at), value);
    *reinterpret_cast<T *>(at) = value;
}

/* A relaxed load, predicated by hand, since the compiler would move a plain one down to its use. */
MSCC_FN ulonglong2 mscc_load_if(bool wanted, const char *at, bool once = false) {
    ulonglong2 vector = {};
#define MSCC_LOAD_IF(hint)                                                             \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global" hint \
                 ".v2.b64 {%0, %1}, [%3]; }"                                           \
                 : "+l"(vector.x), "+l"(vector.y)                                      \
                 : "r"((uint32_t)wanted), "l"(at)                                      \
                 : "memory")
    if (once) {
        MSCC_LOAD_IF(".L1::evict_first");
    } else {
        MSCC_LOAD_IF("");
    }
#undef MSCC_LOAD_IF
    return vector;
}

template <class T>
MSCC_FN bool mscc_is_aligned(const char *at) {
    return reinterpret_cast<uintptr_t>(at) % sizeof(T) == 0;
}

template <class Piece>
MSCC_FN uint64_t mscc_read_pieces(const char *at, uint32_t bytes) {
    uint64_t word = 0;
#pragma unroll
    for (uint32_t i = 0; i < sizeof word; i += sizeof(Piece)) {
        if (i < bytes) word |= (uint64_t)mscc_load_global<Piece>(at + i) << 8 * i;
    }
    return word;
}

template <class Piece>
MSCC_FN void mscc_write_pieces(char *at, uint64_t word, uint32_t bytes) {
#pragma unroll
    for (uint32_t i = 0; i < sizeof word; i += sizeof(Piece)) {
        if (i < bytes) mscc_store_global(at + i, (Piece)(word >> 8 * i));
    }
}

MSCC_COLD uint64_t mscc_read_ragged_word(const char *at, uint32_t bytes) {
    const uintptr_t odd = reinterpret_cast<uintptr_t>(at) | min(bytes, 8U);
    if (odd % 4 == 0) return mscc_read_pieces<uint32_t>(at, bytes);
    return odd % 2 == 0 ? mscc_read_pieces<uint16_t>(at, bytes)
                        : mscc_read_pieces<uint8_t>(at, bytes);
}

MSCC_COLD void mscc_write_ragged_word(char *at, uint64_t word, uint32_t bytes) {
    const uintptr_t odd = reinterpret_cast<uintptr_t>(at) | min(bytes, 8U);
    if (odd % 4 == 0) return mscc_write_pieces<uint32_t>(at, word, bytes);
    if (odd % 2 == 0) return mscc_write_pieces<uint16_t>(at, word, bytes);
    mscc_write_pieces<uint8_t>(at, word, bytes);
}

/* The first `bytes` bytes at `at`, or the first eight. */
MSCC_FN uint64_t mscc_read_word(const char *at, uint32_t bytes, bool whole) {
    if (whole || (bytes >= 8 && mscc_is_aligned<uint64_t>(at)))
        return mscc_load_global<uint64_t>(at);
    return mscc_read_ragged_word(at, bytes);
}

MSCC_FN void mscc_write_word(char *at, uint64_t word, uint32_t bytes, bool whole) {
    if (whole || (bytes >= 8 && mscc_is_aligned<uint64_t>(at))) return mscc_store_global(at, word);
    mscc_write_ragged_word(at, word, bytes);
}

/* The first `bytes` bytes at `at`, or the first sixteen. */
MSCC_FN ulonglong2 mscc_read_vector(const char *at, uint32_t bytes) {
    if (bytes >= 16 && mscc_is_aligned<ulonglong2>(at)) return mscc_load_global<ulonglong2>(at);
    return {mscc_read_ragged_word(at, bytes),
            bytes > 8 ? mscc_read_ragged_word(at + 8, bytes - 8) : 0};
}

MSCC_FN void mscc_write_vector(char *at, ulonglong2 vector, uint32_t bytes) {
    if (bytes >= 16 && mscc_is_aligned<ulonglong2>(at)) return mscc_store_global(at, vector);
    mscc_write_ragged_word(at, vector.x, bytes);
    if (bytes > 8) mscc_write_ragged_word(at + 8, vector.y, bytes - 8);
}

/* Copies in units of T, with all of a lane's loads in flight before its first store. A warp takes
 * them from one run of memory, so that one address and constant offsets serve for all. The two
 * addresses leave the same remainder by sizeof(T). */
template <class T, mscc_cache_hint kHint = MSCC_UNSTAGED>
MSCC_FN void mscc_copy_as(uint32_t lane, uint32_t lanes, char *to, const char *from,
                          uint32_t bytes) {
    constexpr uint32_t kInFlight = 8, kSize = sizeof(T), kHop = MSCC_WARP * kSize;
    const uint32_t head = min(bytes, (uint32_t)(0 - reinterpret_cast<uintptr_t>(to)) % kSize);
    const uint32_t end = bytes - (bytes - head) % kSize;
    if (MSCC_RARELY(lane < head)) to[lane] = from[lane];
    if (MSCC_RARELY(lane < bytes - end)) to[end + lane] = from[end + lane];
    const uint32_t first = head + lane / MSCC_WARP * kInFlight * kHop + lane % MSCC_WARP * kSize;
#pragma unroll 1
    for (uint32_t at = first; at < end; at += lanes * kInFlight * kSize) {
        T units[kInFlight] = {};
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
            if (i * kHop < end - at)
                units[i] = mscc_load_global<T>(from + at + i * kHop, kHint != MSCC_UNSTAGED);
        }
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
            if (i * kHop < end - at)
                mscc_store_global(to + at + i * kHop, units[i], kHint == MSCC_OUT_OF_STAGING);
        }
    }
}

template <mscc_cache_hint kHint>
static __device__ __noinline__ void mscc_copy_range(uint32_t lane, uint32_t lanes, char *to,
                                                    const char *from, uint32_t bytes) {
    const uintptr_t skew = reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from);
    if (skew % 16 == 0) return mscc_copy_as<ulonglong2, kHint>(lane, lanes, to, from, bytes);
    if (skew % 4 == 0) return mscc_copy_as<uint32_t>(lane, lanes, to, from, bytes);
    if (skew % 2 == 0) return mscc_copy_as<uint16_t>(lane, lanes, to, from, bytes);
    mscc_copy_as<uint8_t>(lane, lanes, to, from, bytes);
}

MSCC_FN void mscc_copy(mscc_warp_group group, char *to, const char *from, uint32_t bytes,
                       mscc_cache_hint hint) {
    if (to == from) return;
    switch (hint) {
        case MSCC_UNSTAGED:
            return mscc_copy_range<MSCC_UNSTAGED>(group.lane, group.lanes, to, from, bytes);
        case MSCC_INTO_STAGING:
            return mscc_copy_range<MSCC_INTO_STAGING>(group.lane, group.lanes, to, from, bytes);
        default:
            return mscc_copy_range<MSCC_OUT_OF_STAGING>(group.lane, group.lanes, to, from, bytes);
    }
}

/* Two copies, of which the first reads over a link and the second writes over it. PCIe lets no read
 * pass a write, so a burst of writes would leave the other direction idle. Here each write waits
 * for a read. */
static __device__ __noinline__ void mscc_copy_both_ways(mscc_warp_group group, mscc_copying in,
                                                        mscc_copying out) {
    constexpr uint32_t kInFlight = 4, kHop = MSCC_WARP * MSCC_VECTOR;
    const bool aligned =
        mscc_is_aligned<ulonglong2>(in.to) && mscc_is_aligned<ulonglong2>(out.from);
    const uint32_t end = aligned ? min(in.bytes, out.bytes) / MSCC_VECTOR * MSCC_VECTOR : 0;
    const uint32_t first =
        group.lane / MSCC_WARP * kInFlight * kHop + group.lane % MSCC_WARP * MSCC_VECTOR;
#pragma unroll 1
    for (uint32_t at = first; at < end; at += group.lanes * kInFlight * MSCC_VECTOR) {
        ulonglong2 coming[kInFlight], going[kInFlight];
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
            coming[i] = mscc_load_if(at + i * kHop < end, in.from + at + i * kHop, true);
            going[i] = mscc_load_if(at + i * kHop < end, out.from + at + i * kHop, true);
        }
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; i++) {
            if (at + i * kHop >= end) break;
            mscc_store_global(in.to + at + i * kHop, coming[i], true);
            asm volatile("" ::: "memory");
            mscc_store_global(out.to + at + i * kHop, going[i]);
        }
    }
    if (end < in.bytes)
        mscc_copy(group, in.to + end, in.from + end, in.bytes - end, MSCC_OUT_OF_STAGING);
    if (end < out.bytes)
        mscc_copy(group, out.to + end, out.from + end, out.bytes - end, MSCC_INTO_STAGING);
}

/* Warp groups already copy in parallel, so a copy batch defers nothing. */
struct mscc_copy_batch {};

MSCC_FN void mscc_open_copy_batch(mscc_copy_batch *) {}

MSCC_FN void mscc_collect(mscc_copy_batch *, mscc_warp_group group, char *to, const char *from,
                          uint32_t bytes) {
    mscc_copy(group, to, from, bytes, MSCC_OUT_OF_STAGING);
}

MSCC_FN void mscc_close_copy_batch(mscc_copy_batch *) {}

/* For any group of threads, and any size. */
MSCC_FN void mscc_copy_by(uint32_t lane, uint32_t lanes, char *to, const char *from,
                          uint64_t bytes) {
    constexpr uint32_t kPiece = 1U << 30, kMostLanes = 1U << 20;
    if (lanes < MSCC_WARP) {
        for (uint64_t at = 16 * lane; at < bytes; at += 16 * lanes) {
            const uint32_t size = mscc_clip(bytes, at, 16);
            mscc_write_vector(to + at, mscc_read_vector(from + at, size), size);
        }
        return;
    }
    lanes = min(lanes / MSCC_WARP * MSCC_WARP, kMostLanes);
    for (uint64_t at = 0; at < bytes && lane < lanes; at += kPiece) {
        mscc_copy_range<MSCC_UNSTAGED>(lane, lanes, to + at, from + at,
                                       mscc_clip(bytes, at, kPiece));
    }
}

MSCC_FN void mscc_fill(char *to, uint8_t byte, uint32_t bytes) {
    MSCC_FOR_LANES (i, bytes) {
        to[i] = (char)byte;
    }
}
