/* An mscc_repacking, as each of its teams runs it. */
#pragma once

#include "kernels/args/internode.h"
#include "kernels/prims/arithmetic.h"
#include "kernels/prims/primitives.h"

enum { MSCC_REPACK_TILE = 32 << 10 };

/* Each half of an integer adds up in 64 bits, for up to 2^31 ranks. */
typedef struct mscc_halves {
    int64_t high, low;
} mscc_halves;

/* Not by memcpy, where nvcc 13.0 turns the store of a half's low byte into a conversion. */
MSCC_FN void mscc_read_element(void *element, const char *at, uint32_t size) {
    const uint64_t words[2] = {mscc_read_word(at, size, false),
                               size > 8 ? mscc_read_word(at + 8, size - 8, false) : 0};
    memcpy(element, words, size);
}

MSCC_FN void mscc_write_element(char *at, const void *element, uint32_t size) {
    uint64_t words[2] = {0, 0};
    memcpy(words, element, size);
    mscc_write_word(at, words[0], size, false);
    if (size > 8) mscc_write_word(at + 8, words[1], size - 8, false);
}

#define MSCC_EACH_ELEMENT(from_type, to_type, ...)                                \
    MSCC_FOR_LANES (i, count) {                                                   \
        from_type given;                                                          \
        mscc_read_element(&given, from + (size_t)i * sizeof given, sizeof given); \
        const to_type made = __VA_ARGS__;                                         \
        mscc_write_element(to + (size_t)i * sizeof made, &made, sizeof made);     \
    }

#define MSCC_CONVERT_LOGICAL(name, stored, wide)
#define MSCC_CONVERT_INTEGER(name, stored, wide)                                                \
    if (conversion == MSCC_WIDEN) {                                                             \
        MSCC_EACH_ELEMENT(stored, mscc_halves,                                                  \
                          {(int64_t)((__int128_t)given >> 32), (int64_t)(uint32_t)given})       \
    } else if (conversion == MSCC_DIVIDE) {                                                     \
        MSCC_EACH_ELEMENT(stored, stored, (stored)((__int128_t)given / ranks))                  \
    } else {                                                                                    \
        MSCC_EACH_ELEMENT(mscc_halves, stored,                                                  \
                          (stored)(((__int128_t)given.high * (1LL << 32) + given.low) / ranks)) \
    }
#define MSCC_CONVERT_COMPLEX MSCC_CONVERT_REAL
#define MSCC_CONVERT_REAL(name, stored, wide)                                                    \
    if (conversion == MSCC_WIDEN) {                                                              \
        MSCC_EACH_ELEMENT(stored, wide, mscc_widen_##name(given))                                \
    } else if (conversion == MSCC_DIVIDE_WIDE) {                                                 \
        MSCC_EACH_ELEMENT(wide, stored, mscc_narrow_##name(mscc_mean_##name(given, ranks)))      \
    } else {                                                                                     \
        MSCC_EACH_ELEMENT(stored, stored,                                                        \
                          mscc_narrow_##name(mscc_mean_##name(mscc_widen_##name(given), ranks))) \
    }

#define MSCC_DTYPE(name, text, class, stored, wide, nan)                                  \
    MSCC_OUTLINED void mscc_convert_##name(uint32_t conversion, uint32_t ranks, char *to, \
                                           const char *from, uint32_t count) {            \
        (void)conversion, (void)ranks, (void)to, (void)from, (void)count;                 \
        MSCC_CONVERT_##class(name, stored, wide)                                          \
    }
#include "base/dtypes.def"
#undef MSCC_DTYPE

MSCC_FN void mscc_convert(const mscc_repacking *step, char *to, const char *from, uint32_t count) {
    const mscc_warp_group all = {0, mscc_lane(), mscc_lanes(), 0};
    if (step->conversion == MSCC_KEEP) {
        return mscc_copy(all, to, from, count * step->to_size, MSCC_UNSTAGED);
    }
#define MSCC_DTYPE(name, ...)       \
    if (step->dtype == MSCC_##name) \
        return mscc_convert_##name(step->conversion, step->ranks, to, from, count);
#include "base/dtypes.def"
#undef MSCC_DTYPE
}

/* The tiles of all ranges are dealt out to the teams in turn. */
MSCC_FN void mscc_run_repacking(const mscc_repacking *step, uint32_t team) {
    const bool failed = mscc_any(mscc_load_relaxed(&step->state->failed) != 0);
    const uint32_t tile = MSCC_REPACK_TILE / step->to_size;
    uint32_t next = team;
    for (uint32_t i = 0; i < step->stretches; i++) {
        const mscc_stretch *stretch = &step->stretch[i];
        const uint32_t tiles = (stretch->count + tile - 1) / tile;
        for (; next < tiles * stretch->times; next += step->teams) {
            const int64_t time = next / tiles, at = (int64_t)(next % tiles) * tile;
            const uint32_t count = mscc_clip(stretch->count, (uint64_t)at, tile);
            char *to = stretch->to + time * stretch->to_step + at * step->to_size;
            if (!failed) {
                mscc_convert(step, to,
                             stretch->from + time * stretch->from_step + at * step->from_size,
                             count);
            } else if (step->nan != 0) {
                mscc_fill(to, step->nan, count * step->to_size);
            }
        }
        next -= tiles * stretch->times;
    }
}
