/* Units: how a team holds data in registers.
 *
 * A warp works on a run of MSCC_RUN bytes, of which each lane has a unit. On a GPU that is a
 * vector. The host's only lane has the whole run, so its loops over a unit become vector
 * instructions.
 *
 * A load gives zeros beyond `bytes`. `whole` promises aligned vectors. */
#pragma once

#include "kernels/args/norm.h"
#include "kernels/prims/basics.h"
#include "kernels/prims/floats.h"

#ifdef __CUDACC__
enum { MSCC_WARP_LANES = MSCC_WARP, MSCC_TEAM_WARPS = MSCC_BLOCK_WARPS };
#else
enum { MSCC_WARP_LANES = 1, MSCC_TEAM_WARPS = 1 };
#endif

enum { MSCC_UNIT = MSCC_RUN / MSCC_WARP_LANES, MSCC_UNIT_WORDS = MSCC_UNIT / 4 };

typedef struct mscc_unit {
    uint32_t word[MSCC_UNIT_WORDS];
} mscc_unit;

MSCC_FN uint32_t mscc_warp(void) {
    return mscc_lane() / MSCC_WARP_LANES;
}

MSCC_FN uint32_t mscc_warp_lane(void) {
    return mscc_lane() % MSCC_WARP_LANES;
}

#ifdef __CUDACC__

/* Has what follows from `value` worked out again here. The compiler would otherwise keep it in
 * registers across a loop, and spill the data. */
MSCC_FN uint32_t mscc_anew(uint32_t value) {
    asm volatile("" : "+r"(value));
    return value;
}

MSCC_FN void mscc_load_unit(mscc_unit *unit, const char *at, uint32_t bytes, bool whole) {
    const ulonglong2 vector = whole        ? mscc_load_if(bytes != 0, at, true)
                              : bytes != 0 ? mscc_read_vector(at, bytes)
                                           : ulonglong2{};
    memcpy(unit, &vector, sizeof vector);
}

/* For what is read again and again, and does not change meanwhile. */
MSCC_FN void mscc_load_cached_unit(mscc_unit *unit, const char *at, uint32_t bytes, bool whole) {
    if (!whole) return mscc_load_unit(unit, at, bytes, false);
    const ulonglong2 vector = bytes != 0 ? mscc_load_global<ulonglong2>(at) : ulonglong2{};
    memcpy(unit, &vector, sizeof vector);
}

MSCC_FN void mscc_store_unit(char *at, const mscc_unit *unit, uint32_t bytes, bool whole) {
    ulonglong2 vector;
    memcpy(&vector, unit, sizeof vector);
    if (bytes == 0) return;
    if (whole) return mscc_store_global(at, vector, true);
    mscc_write_vector(at, vector, bytes);
}

/* For what is about to be read again. It is `whole`. */
MSCC_FN void mscc_store_cached_unit(char *at, const mscc_unit *unit, uint32_t bytes) {
    ulonglong2 vector;
    memcpy(&vector, unit, sizeof vector);
    if (bytes != 0) mscc_store_global(at, vector);
}

/* For one lane: starts to bring aligned vectors from the GPU's memory into its second-level cache.
 */
MSCC_FN void mscc_prefetch(const char *at, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (bytes != 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes) : "memory");
#endif
}

/* The pairwise sum of the lanes' values, on every lane: neighbours first. */
MSCC_FN float mscc_warp_sum(float mine) {
#pragma unroll
    for (int apart = 1; apart < MSCC_WARP_LANES; apart *= 2)
        mine += __shfl_xor_sync(~0U, mine, apart);
    return mine;
}

MSCC_FN uint32_t mscc_warp_max(uint32_t mine) {
    return __reduce_max_sync(~0U, mine);
}

MSCC_FN uint32_t mscc_warp_or(uint32_t mine) {
    return __reduce_or_sync(~0U, mine);
}

/* The value of another lane, whose number is taken modulo the warp's size. */
MSCC_FN uint64_t mscc_warp_read(uint64_t mine, uint32_t lane) {
    return __shfl_sync(~0U, mine, (int)lane);
}

MSCC_FN uint32_t mscc_count_bits(uint32_t word) {
    return (uint32_t)__popc(word);
}

#else

MSCC_FN uint32_t mscc_anew(uint32_t value) {
    return value;
}

MSCC_FN void mscc_load_unit(mscc_unit *unit, const char *at, uint32_t bytes, bool whole) {
    (void)whole;
    mscc_test_traffic(at, bytes, false);
    if (bytes == sizeof *unit) {
        memcpy(unit, at, sizeof *unit);
        return;
    }
    memset(unit, 0, sizeof *unit);
    if (bytes != 0) memcpy(unit, at, bytes);
}

MSCC_FN void mscc_load_cached_unit(mscc_unit *unit, const char *at, uint32_t bytes, bool whole) {
    mscc_load_unit(unit, at, bytes, whole);
}

MSCC_FN void mscc_store_unit(char *at, const mscc_unit *unit, uint32_t bytes, bool whole) {
    (void)whole;
    mscc_test_traffic(at, bytes, true);
    if (bytes != 0) memcpy(at, unit, bytes);
}

MSCC_FN void mscc_store_cached_unit(char *at, const mscc_unit *unit, uint32_t bytes) {
    mscc_store_unit(at, unit, bytes, true);
}

MSCC_FN void mscc_prefetch(const char *at, uint32_t bytes) {
    (void)at, (void)bytes;
}

MSCC_FN float mscc_warp_sum(float mine) {
    return mine;
}

MSCC_FN uint32_t mscc_warp_max(uint32_t mine) {
    return mine;
}

MSCC_FN uint32_t mscc_warp_or(uint32_t mine) {
    return mine;
}

MSCC_FN uint64_t mscc_warp_read(uint64_t mine, uint32_t lane) {
    (void)lane;
    return mine;
}

MSCC_FN uint32_t mscc_count_bits(uint32_t word) {
    return (uint32_t)__builtin_popcount(word);
}

#endif
