/* Conversions between float and the 8- and 16-bit formats. All round to nearest, ties to even, and
 * keep subnormals, so that both engines get the same bits. */
#pragma once

#include <string.h>

#include "kernels/args/call.h"

#define MSCC_BIT_CAST(name, from, to)       \
    MSCC_FN to name(from value) {           \
        to same;                            \
        memcpy(&same, &value, sizeof same); \
        return same;                        \
    }

MSCC_BIT_CAST(mscc_bits_of, float, uint32_t)
MSCC_BIT_CAST(mscc_float_of, uint32_t, float)
MSCC_BIT_CAST(mscc_bits_of_double, double, uint64_t)
MSCC_BIT_CAST(mscc_double_of, uint64_t, double)

/* A format with fewer exponent bits than float. Patterns are magnitudes, without the sign. */
typedef struct mscc_format {
    uint32_t bits, mantissa, bias;
    uint32_t largest;  /* the pattern of the largest finite value */
    uint32_t overflow; /* what anything larger becomes: infinity if there is one, or else NaN */
    uint32_t nan;      /* the sign bit itself in a format whose only NaN takes the place of -0 */
} mscc_format;

enum { MSCC_FLOAT_INFINITY = 0x7f800000, MSCC_FLOAT_NAN = 0x7fc00000 };

/* `when ? yes : no` with no branch, which would keep the host compiler from vectorising a loop. */
MSCC_FN uint32_t mscc_pick(bool when, uint32_t yes, uint32_t no) {
    const uint32_t mask = 0u - when;
    return (yes & mask) | (no & ~mask);
}

MSCC_FN float mscc_decode(uint32_t pattern, mscc_format format) {
    const uint32_t sign_bit = 1u << (format.bits - 1), magnitude = pattern & (sign_bit - 1);
    const uint32_t normal = (magnitude << (23 - format.mantissa)) + ((127 - format.bias) << 23);
    const float least = mscc_float_of((128 - format.bias - format.mantissa) << 23);
    uint32_t bits = mscc_pick(magnitude >> format.mantissa == 0,
                              mscc_bits_of((float)(int32_t)magnitude * least), normal);
    bits = mscc_pick((magnitude > format.largest) | (pattern == format.nan), MSCC_FLOAT_NAN, bits);
    bits = mscc_pick((magnitude == format.overflow) & (format.overflow != format.nan),
                     MSCC_FLOAT_INFINITY, bits);
    return mscc_float_of(bits | (pattern & sign_bit) << (32 - format.bits));
}

MSCC_FN uint32_t mscc_encode(float value, mscc_format format) {
    const uint32_t sign_bit = 1u << (format.bits - 1), dropped = 23 - format.mantissa;
    const uint32_t bits = mscc_bits_of(value), magnitude = bits & 0x7fffffff;
    const uint32_t rounded = magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    const uint32_t normal = (rounded - ((127 - format.bias) << 23)) >> dropped;
    /* Adding a number whose last place is the least subnormal lets the adder do the rounding. */
    const uint32_t anchor = (128 - format.bias + dropped) << 23;
    const uint32_t small = mscc_bits_of(mscc_float_of(magnitude) + mscc_float_of(anchor)) - anchor;
    uint32_t pattern = mscc_pick(magnitude < (128 - format.bias) << 23, small, normal);
    pattern = mscc_pick(pattern > format.largest, format.overflow, pattern);
    pattern = mscc_pick(magnitude > MSCC_FLOAT_INFINITY, format.nan, pattern);
    const bool has_sign = (pattern != 0) | (format.nan != sign_bit);
    return pattern | mscc_pick(has_sign, bits >> (32 - format.bits) & sign_bit, 0);
}

#define MSCC_FORMAT(name, stored, ...)                \
    MSCC_FN float mscc_widen_##name(stored pattern) { \
        const mscc_format format = {__VA_ARGS__};     \
        return mscc_decode(pattern, format);          \
    }                                                 \
    MSCC_FN stored mscc_narrow_##name(float value) {  \
        const mscc_format format = {__VA_ARGS__};     \
        return (stored)mscc_encode(value, format);    \
    }

MSCC_FORMAT(FLOAT8_E4M3FN, uint8_t, 8, 3, 7, 0x7e, 0x7f, 0x7f)
MSCC_FORMAT(FLOAT8_E5M2, uint8_t, 8, 2, 15, 0x7b, 0x7c, 0x7f)
MSCC_FORMAT(FLOAT8_E4M3FNUZ, uint8_t, 8, 3, 8, 0x7f, 0x80, 0x80)
MSCC_FORMAT(FLOAT8_E5M2FNUZ, uint8_t, 8, 2, 16, 0x7f, 0x80, 0x80)

MSCC_FN float mscc_widen_BFLOAT16(uint16_t pattern) {
    return mscc_float_of((uint32_t)pattern << 16);
}

#ifdef __CUDACC__

MSCC_FN float mscc_widen_FLOAT16(uint16_t pattern) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(pattern));
    return value;
}

MSCC_FN uint16_t mscc_narrow_FLOAT16(float value) {
    uint16_t pattern;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(pattern) : "f"(value));
    return pattern;
}

MSCC_FN uint16_t mscc_narrow_BFLOAT16(float value) {
    uint16_t pattern;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(pattern) : "f"(value));
    return pattern;
}

/* The same bits as two of those, in one instruction. */
MSCC_FN uint32_t mscc_narrow_two(int dtype, float low, float high) {
    uint32_t both;
    if (dtype == MSCC_BFLOAT16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    }
    return both;
}

/* Adds two pairs. Float32 has more than twice their bits, so rounding to it first, as the host
 * does, changes nothing. */
MSCC_FN uint32_t mscc_add_two(int dtype, uint32_t one, uint32_t other) {
    uint32_t both;
    if (dtype == MSCC_BFLOAT16) {
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(both) : "r"(one), "r"(0x3f803f80), "r"(other));
    } else {
        asm("add.rn.f16x2 %0, %1, %2;" : "=r"(both) : "r"(one), "r"(other));
    }
    return both;
}

#else

MSCC_FORMAT(FLOAT16, uint16_t, 16, 10, 15, 0x7bff, 0x7c00, 0x7e00)

MSCC_FN uint16_t mscc_narrow_BFLOAT16(float value) {
    const uint32_t bits = mscc_bits_of(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)(mscc_pick(value != value, MSCC_FLOAT_NAN, rounded) >> 16);
}

MSCC_FN uint32_t mscc_narrow_two(int dtype, float low, float high) {
    if (dtype == MSCC_BFLOAT16)
        return mscc_narrow_BFLOAT16(low) | (uint32_t)mscc_narrow_BFLOAT16(high) << 16;
    return mscc_narrow_FLOAT16(low) | (uint32_t)mscc_narrow_FLOAT16(high) << 16;
}

MSCC_FN uint32_t mscc_add_two(int dtype, uint32_t one, uint32_t other) {
    float sums[2];
    for (uint32_t i = 0; i < 2; i++) {
        const uint16_t a = (uint16_t)(one >> 16 * i), b = (uint16_t)(other >> 16 * i);
        sums[i] = dtype == MSCC_BFLOAT16 ? mscc_widen_BFLOAT16(a) + mscc_widen_BFLOAT16(b)
                                         : mscc_widen_FLOAT16(a) + mscc_widen_FLOAT16(b);
    }
    return mscc_narrow_two(dtype, sums[0], sums[1]);
}

#endif

#define MSCC_LARGEST_E4M3 448.0F

/* To two of float8_e4m3fn. What is too large becomes the largest value, and not NaN. */
MSCC_FN uint32_t mscc_saturate_two(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    return both;
#else
    const float most = MSCC_LARGEST_E4M3;
    low = low > most ? most : low < -most ? -most : low;
    high = high > most ? most : high < -most ? -most : high;
    return mscc_narrow_FLOAT8_E4M3FN(low) | (uint32_t)mscc_narrow_FLOAT8_E4M3FN(high) << 8;
#endif
}

/* These three are for float16, bfloat16 and float32, packed in `count` 32-bit words. */
MSCC_FN uint32_t mscc_floats_in(int dtype, uint32_t count) {
    return dtype == MSCC_FLOAT32 ? count : 2 * count;
}

MSCC_FN void mscc_widen_words(int dtype, float *values, const uint32_t *words, uint32_t count) {
    MSCC_UNROLLED
    for (size_t i = 0; i < count; i++) {
        if (dtype == MSCC_FLOAT32) {
            values[i] = mscc_float_of(words[i]);
        } else if (dtype == MSCC_BFLOAT16) {
            values[2 * i] = mscc_float_of(words[i] << 16);
            values[2 * i + 1] = mscc_float_of(words[i] & 0xffff0000);
        } else {
            values[2 * i] = mscc_widen_FLOAT16((uint16_t)words[i]);
            values[2 * i + 1] = mscc_widen_FLOAT16((uint16_t)(words[i] >> 16));
        }
    }
}

MSCC_FN void mscc_narrow_words(int dtype, uint32_t *words, const float *values, uint32_t count) {
    MSCC_UNROLLED
    for (size_t i = 0; i < count; i++) {
        words[i] = dtype == MSCC_FLOAT32 ? mscc_bits_of(values[i])
                                         : mscc_narrow_two(dtype, values[2 * i], values[2 * i + 1]);
    }
}
