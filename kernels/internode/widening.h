/* A mean over several nodes is a sum and one division. A sum that could overflow is taken in a
 * wider form: of an integer's two halves, or of a short float as float32. */
#pragma once

#include "kernels/prims/arithmetic.h"
#include "kernels/prims/primitives.h"

enum { MSCC_WIDEN = 0 }; /* as the `ranks` of mscc_convert, for the other direction */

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

#define MSCC_EACH_ELEMENT(from_type, to_type, user_type, ...)                             \
    for (uint32_t i = group.lane; i < user_bytes / sizeof(user_type); i += group.lanes) { \
        from_type given;                                                                  \
        mscc_read_element(&given, from + (size_t)i * sizeof given, sizeof given);         \
        const to_type made = __VA_ARGS__;                                                 \
        mscc_write_element(to + (size_t)i * sizeof made, &made, sizeof made);             \
    }

#define MSCC_CONVERT_LOGICAL(name, stored, wide)
#define MSCC_CONVERT_INTEGER(name, stored, wide)                                                \
    if (ranks == MSCC_WIDEN) {                                                                  \
        MSCC_EACH_ELEMENT(stored, mscc_halves, stored,                                          \
                          {(int64_t)((__int128_t)given >> 32), (int64_t)(uint32_t)given})       \
    } else {                                                                                    \
        MSCC_EACH_ELEMENT(mscc_halves, stored, stored,                                          \
                          (stored)(((__int128_t)given.high * (1LL << 32) + given.low) / ranks)) \
    }
#define MSCC_CONVERT_COMPLEX MSCC_CONVERT_REAL
#define MSCC_CONVERT_REAL(name, stored, wide)                                 \
    if (ranks == MSCC_WIDEN) {                                                \
        MSCC_EACH_ELEMENT(stored, wide, stored, mscc_widen_##name(given))     \
    } else {                                                                  \
        MSCC_EACH_ELEMENT(wide, stored, stored,                               \
                          mscc_narrow_##name(mscc_mean_##name(given, ranks))) \
    }

#define MSCC_DTYPE(name, text, class, stored, wide, nan)                                    \
    MSCC_OUTLINED void mscc_convert_##name(mscc_warp_group group, uint32_t ranks, char *to, \
                                           const char *from, uint32_t user_bytes) {         \
        (void)group, (void)ranks, (void)to, (void)from, (void)user_bytes;                   \
        MSCC_CONVERT_##class(name, stored, wide)                                            \
    }
#include "base/dtypes.def"
#undef MSCC_DTYPE

/* Divides wide sums by `ranks`, and narrows them to `dtype`. */
MSCC_OUTLINED void mscc_convert(mscc_warp_group group, uint32_t dtype, uint32_t ranks, char *to,
                                const char *from, uint32_t user_bytes) {
#define MSCC_DTYPE(name, ...) \
    if (dtype == MSCC_##name) return mscc_convert_##name(group, ranks, to, from, user_bytes);
#include "base/dtypes.def"
#undef MSCC_DTYPE
}
