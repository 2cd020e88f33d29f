/* The arithmetic of one element, for both engines. For each dtype NAME of dtypes.def:
 *
 *   mscc_widen_NAME(stored)             the value, in the type that it is combined in
 *   mscc_scale_NAME(wide, factor)       for MSCC_PREMUL_SUM; see mscc_read_factor
 *   mscc_merge_NAME(reduction, a, b)    one step of a reduction
 *   mscc_mean_NAME(wide, ranks)         for MSCC_AVG
 *   mscc_narrow_NAME(wide)              the only rounding to the stored type
 *
 * Both compilers are told not to fuse a multiplication with an addition. */
#pragma once

#include "base/dtypes.h"
#include "kernels/prims/floats.h"

#define MSCC_PLAIN(name, stored, wide)              \
    MSCC_FN wide mscc_widen_##name(stored value) {  \
        return (wide)value;                         \
    }                                               \
    MSCC_FN stored mscc_narrow_##name(wide value) { \
        return (stored)value;                       \
    }

MSCC_PLAIN(FLOAT32, float, float)
MSCC_PLAIN(FLOAT64, double, double)
MSCC_PLAIN(COMPLEX64, mscc_float_pair, mscc_float_pair)
MSCC_PLAIN(COMPLEX128, mscc_double_pair, mscc_double_pair)

MSCC_FN mscc_float_pair mscc_widen_COMPLEX32(mscc_half_pair value) {
    const mscc_float_pair wide = {mscc_widen_FLOAT16(value.re), mscc_widen_FLOAT16(value.im)};
    return wide;
}

MSCC_FN mscc_half_pair mscc_narrow_COMPLEX32(mscc_float_pair value) {
    const mscc_half_pair stored = {mscc_narrow_FLOAT16(value.re), mscc_narrow_FLOAT16(value.im)};
    return stored;
}

#define MSCC_DIVIDES(name, wide)                              \
    MSCC_FN wide mscc_mean_##name(wide sum, uint32_t ranks) { \
        return (wide)(sum / (wide)ranks);                     \
    }

/* The wide type holds any sum exactly. A product wraps, as unsigned numbers do. */
#define MSCC_CLASS_INTEGER(name, stored, wide)                                           \
    MSCC_PLAIN(name, stored, wide)                                                       \
    MSCC_FN wide mscc_scale_##name(wide value, uint64_t factor) {                        \
        return (wide)(stored)((uint64_t)value * factor);                                 \
    }                                                                                    \
    MSCC_DIVIDES(name, wide)                                                             \
    MSCC_FN wide mscc_merge_##name(uint32_t reduction, wide a, wide b) {                 \
        if (reduction == MSCC_PRODUCT) return (wide)(stored)((uint64_t)a * (uint64_t)b); \
        if (reduction == MSCC_MIN) return a < b ? a : b;                                 \
        if (reduction == MSCC_MAX) return a > b ? a : b;                                 \
        if (reduction == MSCC_BAND) return a & b;                                        \
        if (reduction == MSCC_BOR) return a | b;                                         \
        if (reduction == MSCC_BXOR) return a ^ b;                                        \
        return a + b;                                                                    \
    }

/* The core refuses reductions that have no meaning, so a step that one class lacks does nothing. */
#define MSCC_CLASS_LOGICAL(name, stored, wide)                                \
    MSCC_FN wide mscc_widen_##name(stored value) {                            \
        return value != 0;                                                    \
    }                                                                         \
    MSCC_FN stored mscc_narrow_##name(wide value) {                           \
        return value;                                                         \
    }                                                                         \
    MSCC_FN wide mscc_scale_##name(wide value, uint64_t factor) {             \
        (void)factor;                                                         \
        return value;                                                         \
    }                                                                         \
    MSCC_DIVIDES(name, wide)                                                  \
    MSCC_FN wide mscc_merge_##name(uint32_t reduction, wide a, wide b) {      \
        if (reduction == MSCC_BXOR) return a ^ b;                             \
        if (reduction == MSCC_PRODUCT || reduction == MSCC_MIN) return a & b; \
        return reduction == MSCC_BAND ? a & b : a | b;                        \
    }

#define MSCC_CLASS_REAL(name, stored, wide)                              \
    MSCC_DIVIDES(name, wide)                                             \
    MSCC_FN wide mscc_scale_##name(wide value, uint64_t factor) {        \
        return value * (wide)mscc_double_of(factor);                     \
    }                                                                    \
    MSCC_FN wide mscc_merge_##name(uint32_t reduction, wide a, wide b) { \
        if (reduction == MSCC_PRODUCT) return a * b;                     \
        if (reduction == MSCC_MIN) return (a < b) | (a != a) ? a : b;    \
        if (reduction == MSCC_MAX) return (a > b) | (a != a) ? a : b;    \
        return a + b;                                                    \
    }

#define MSCC_CLASS_COMPLEX(name, stored, wide)                                        \
    MSCC_FN wide mscc_scale_##name(wide value, uint64_t factor) {                     \
        const __typeof__(value.re) by = (__typeof__(value.re))mscc_double_of(factor); \
        const wide scaled = {value.re * by, value.im * by};                           \
        return scaled;                                                                \
    }                                                                                 \
    MSCC_FN wide mscc_mean_##name(wide sum, uint32_t ranks) {                         \
        const __typeof__(sum.re) by = (__typeof__(sum.re))ranks;                      \
        const wide mean = {sum.re / by, sum.im / by};                                 \
        return mean;                                                                  \
    }                                                                                 \
    MSCC_FN wide mscc_merge_##name(uint32_t reduction, wide a, wide b) {              \
        const wide sum = {a.re + b.re, a.im + b.im};                                  \
        const wide product = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};  \
        return reduction == MSCC_PRODUCT ? product : sum;                             \
    }

#define MSCC_DTYPE(name, text, class, stored, wide, nan) MSCC_CLASS_##class(name, stored, wide)
#include "base/dtypes.def"
#undef MSCC_DTYPE

/* The real element at `at`, for a call of this dtype that scales its inputs. It travels as the
 * integer that it is, or else as the bits of a double. */
MSCC_COLD uint64_t mscc_read_factor(uint32_t dtype, const void *at) {
#define MSCC_FACTOR_INTEGER(name, stored) \
    if (dtype == MSCC_##name) {           \
        stored value;                     \
        memcpy(&value, at, sizeof value); \
        return (uint64_t)value;           \
    }
#define MSCC_FACTOR_LOGICAL(name, stored)
#define MSCC_FACTOR_COMPLEX(name, stored)
#define MSCC_FACTOR_REAL(name, stored)                                \
    if (dtype == MSCC_##name) {                                       \
        stored value;                                                 \
        memcpy(&value, at, sizeof value);                             \
        return mscc_bits_of_double((double)mscc_widen_##name(value)); \
    }
    if (dtype == MSCC_COMPLEX32) dtype = MSCC_FLOAT16;
    if (dtype == MSCC_COMPLEX64) dtype = MSCC_FLOAT32;
    if (dtype == MSCC_COMPLEX128) dtype = MSCC_FLOAT64;
#define MSCC_DTYPE(name, text, class, stored, wide, nan) MSCC_FACTOR_##class(name, stored)
#include "base/dtypes.def"
#undef MSCC_DTYPE
    return 1;
}
