/* The arithmetic of the residual add and RMSNorm, on units:
 *
 *   r       = round(round(sum of the ranks) + residual)
 *   inverse = 1 / sqrt(sum of r * r over the row * (1 / width) + eps)
 *   output  = round(r * (weight_bias + weight) * inverse)
 *
 * Every operation is float32 and rounds to nearest. The squares are summed pairwise, as a complete
 * binary tree over the row's elements in their order, padded with zeros. A unit, a run and a round
 * are subtrees of it, so the bits do not depend on who holds which part of the row.
 *
 * Multiplying by `inverse` comes last. That keeps the order of magnitudes, so a row's largest
 * output follows from its largest r * (weight_bias + weight), which is found beside the sum. */
#pragma once

#include <math.h>

#include "kernels/prims/units.h"

#define MSCC_LEAST_SCALE (1 / (MSCC_LARGEST_E4M3 * 512)) /* as in vLLM; a row of zeros gets it */

typedef struct mscc_elements {
    float of[2 * MSCC_UNIT_WORDS];
} mscc_elements;

#define MSCC_FOR_ELEMENTS(i, dtype) \
    MSCC_UNROLLED                   \
    for (uint32_t i = 0; (i) < mscc_floats_in(dtype, MSCC_UNIT_WORDS); (i)++)

MSCC_FN uint32_t mscc_float_bytes(int dtype) {
    return dtype == MSCC_FLOAT32 ? 4 : 2;
}

MSCC_FN void mscc_widen_unit(int dtype, mscc_elements *values, const mscc_unit *unit) {
    mscc_widen_words(dtype, values->of, unit->word, MSCC_UNIT_WORDS);
}

MSCC_FN void mscc_narrow_unit(int dtype, mscc_unit *unit, const mscc_elements *values) {
    mscc_narrow_words(dtype, unit->word, values->of, MSCC_UNIT_WORDS);
}

MSCC_FN void mscc_add_unit(int dtype, mscc_elements *total, const mscc_unit *unit) {
    mscc_elements next;
    mscc_widen_unit(dtype, &next, unit);
    MSCC_FOR_ELEMENTS (i, dtype) total->of[i] += next.of[i];
}

/* Adds `other` to `sum`, and rounds. */
MSCC_FN void mscc_add_rounded(int dtype, mscc_unit *sum, const mscc_unit *other) {
    MSCC_UNROLLED
    for (uint32_t i = 0; i < MSCC_UNIT_WORDS; i++) {
        const uint32_t a = sum->word[i], b = other->word[i];
        sum->word[i] = dtype == MSCC_FLOAT32 ? mscc_bits_of(mscc_float_of(a) + mscc_float_of(b))
                                             : mscc_add_two(dtype, a, b);
    }
}

/* Turns a sum into r. */
MSCC_FN void mscc_add_residual(int dtype, const mscc_norm *norm, mscc_unit *sum,
                               const mscc_unit *residual) {
    if (norm->residual) mscc_add_rounded(dtype, sum, residual);
}

/* A lane's unit of a row, and what its kernel is built for. */
typedef struct mscc_place {
    uint64_t column, at; /* its offsets in the row and in the tensor */
    uint32_t bytes;      /* 0 beyond the row's end */
    bool whole;          /* as for mscc_load_unit */
    bool may_quantize;
} mscc_place;

MSCC_FN void mscc_load_residual(const mscc_norm *norm, mscc_unit *unit, mscc_place place) {
    mscc_load_unit(unit, (const char *)((uint64_t)norm->residual + place.at),
                   norm->residual ? place.bytes : 0, place.whole);
}

MSCC_FN bool mscc_has_wider_weight(int dtype, const mscc_norm *norm) {
    return dtype != MSCC_FLOAT32 && norm->has_float_weight;
}

/* A unit's weights, or one `half` of them if they are wider than its elements. */
MSCC_FN void mscc_load_weights(int dtype, const mscc_norm *norm, mscc_unit *weights,
                               mscc_place place, uint32_t half) {
    const uint32_t times = mscc_has_wider_weight(dtype, norm) ? 2 : 1, at = half * MSCC_UNIT;
    const uint32_t bytes = place.whole && mscc_lanes() > 1
                               ? place.bytes
                               : mscc_clip((uint64_t)times * place.bytes, at, MSCC_UNIT);
    mscc_load_cached_unit(weights, norm->weight + times * place.column + at, bytes, place.whole);
}

/* r * (weight_bias + weight), given the weights' first half. */
MSCC_FN void mscc_weigh(int dtype, const mscc_norm *norm, mscc_elements *values, const mscc_unit *r,
                        const mscc_unit *weights, mscc_place place) {
    mscc_elements by;
    if (MSCC_RARELY(mscc_has_wider_weight(dtype, norm))) {
        mscc_unit rest;
        mscc_load_weights(dtype, norm, &rest, place, 1);
        mscc_widen_words(MSCC_FLOAT32, by.of, weights->word, MSCC_UNIT_WORDS);
        mscc_widen_words(MSCC_FLOAT32, by.of + MSCC_UNIT_WORDS, rest.word, MSCC_UNIT_WORDS);
    } else {
        mscc_widen_unit(dtype, &by, weights);
    }
    mscc_widen_unit(dtype, values, r);
    MSCC_FOR_ELEMENTS (i, dtype) values->of[i] *= norm->weight_bias + by.of[i];
}

/* ---- What is found of a run, and then of its row --------------------------------------------- */

typedef struct __attribute__((aligned(8))) mscc_row_stats {
    float squares;
    uint32_t peak; /* the bits of the largest magnitude of mscc_weigh, if there are `scales` */
} mscc_row_stats;

/* `count` is a power of two. Overwrites the values. */
MSCC_FN float mscc_sum_pairwise(float *values, uint32_t count) {
    MSCC_UNROLLED
    for (uint32_t level = 1; level <= 8; level++) {
        MSCC_UNROLLED
        for (size_t i = 0; i < count >> level; i++) values[i] = values[2 * i] + values[2 * i + 1];
    }
    return values[0];
}

MSCC_FN uint32_t mscc_larger(uint32_t one, uint32_t other) {
    return one > other ? one : other;
}

/* These are for all lanes of a warp. */
MSCC_FN uint32_t mscc_peak_of_run(int dtype, const mscc_norm *norm, const mscc_unit *r,
                                  mscc_place place) {
    mscc_unit weights;
    mscc_elements values;
    uint32_t peak = 0;
    mscc_load_weights(dtype, norm, &weights, place, 0);
    mscc_weigh(dtype, norm, &values, r, &weights, place);
    MSCC_FOR_ELEMENTS (i, dtype) peak = mscc_larger(peak, mscc_bits_of(fabsf(values.of[i])));
    return mscc_warp_max(peak);
}

MSCC_FN mscc_row_stats mscc_stats_of_run(int dtype, const mscc_norm *norm, const mscc_unit *r,
                                         mscc_place place) {
    mscc_elements values;
    mscc_widen_unit(dtype, &values, r);
    MSCC_FOR_ELEMENTS (i, dtype) values.of[i] *= values.of[i];
    const mscc_row_stats stats = {
        mscc_warp_sum(mscc_sum_pairwise(values.of, mscc_floats_in(dtype, MSCC_UNIT_WORDS))),
        place.may_quantize && norm->scales ? mscc_peak_of_run(dtype, norm, r, place) : 0};
    return stats;
}

/* Of up to MSCC_ROUND_RUNS runs, each lane has a few consecutive ones. The rest are zeros. */
enum { MSCC_LANE_STATS = MSCC_ROUND_RUNS / MSCC_WARP_LANES };

#define MSCC_FOR_LANE_STATS(i) \
    MSCC_UNROLLED              \
    for (uint32_t i = 0; (i) < MSCC_LANE_STATS; (i)++)

MSCC_FN uint32_t mscc_run_of_stats(uint32_t i) {
    return mscc_warp_lane() * MSCC_LANE_STATS + i;
}

MSCC_FN mscc_row_stats mscc_merge_stats(const mscc_row_stats own[MSCC_LANE_STATS]) {
    float squares[MSCC_LANE_STATS];
    uint32_t peak = 0;
    MSCC_FOR_LANE_STATS (i) {
        squares[i] = own[i].squares;
        peak = mscc_larger(peak, own[i].peak);
    }
    const mscc_row_stats stats = {mscc_warp_sum(mscc_sum_pairwise(squares, MSCC_LANE_STATS)),
                                  mscc_warp_max(peak)};
    return stats;
}

MSCC_FN mscc_row_stats mscc_merge_runs(const mscc_row_stats *first, uint32_t count) {
    const mscc_row_stats none = {0, 0};
    mscc_row_stats own[MSCC_LANE_STATS];
    MSCC_FOR_LANE_STATS (i)
        own[i] = mscc_run_of_stats(i) < count ? first[mscc_run_of_stats(i)] : none;
    return mscc_merge_stats(own);
}

/* ---- The output ------------------------------------------------------------------------------ */

MSCC_FN bool mscc_is_quantized(const mscc_norm *norm) {
    return norm->scale || norm->scales;
}

/* What a row's r * (weight_bias + weight) is multiplied by, and for fp8 then divided by. */
typedef struct __attribute__((aligned(8))) mscc_row_factors {
    float inverse, scale;
} mscc_row_factors;

MSCC_FN mscc_row_factors mscc_factors_of(int dtype, const mscc_norm *norm, mscc_row_stats stats,
                                         bool may_quantize) {
    mscc_row_factors factors = {1 / sqrtf(stats.squares * norm->inverse_width + norm->eps), 1};
    if (may_quantize && norm->scale) factors.scale = *norm->scale;
    if (may_quantize && norm->scales) {
        float peak[2] = {mscc_float_of(stats.peak) * factors.inverse, 0};
        uint32_t rounded;
        mscc_narrow_words(dtype, &rounded, peak, 1);
        mscc_widen_words(dtype, peak, &rounded, 1);
        factors.scale = peak[0] / MSCC_LARGEST_E4M3;
        if (factors.scale < MSCC_LEAST_SCALE) factors.scale = MSCC_LEAST_SCALE;
    }
    return factors;
}

/* For one lane of a row. */
MSCC_FN void mscc_store_scale(const mscc_norm *norm, uint64_t row, mscc_row_factors factors) {
    if (norm->scales) norm->scales[row] = factors.scale;
}

MSCC_FN void mscc_store_quantized(int dtype, const mscc_norm *norm, const mscc_unit *normed,
                                  float scale, mscc_place place) {
    const uint32_t size = mscc_float_bytes(dtype), bytes = place.bytes / size;
    char *to = norm->output + place.at / size;
    mscc_elements values;
    mscc_unit packed = {{0}};
    mscc_widen_unit(dtype, &values, normed);
    MSCC_FOR_ELEMENTS (i, dtype) values.of[i] /= scale;
    MSCC_UNROLLED
    for (size_t i = 0; i < MSCC_UNIT / size / 4; i++) {
        const float *four = &values.of[4 * i];
        packed.word[i] = mscc_saturate_two(four[0], four[1]) | mscc_saturate_two(four[2], four[3])
                                                                   << 16;
    }
    if (mscc_lanes() == 1) return mscc_store_unit(to, &packed, bytes, false);
    if (bytes != 0)
        mscc_write_word(to, (uint64_t)packed.word[1] << 32 | packed.word[0], bytes,
                        place.whole && size == 2);
}

MSCC_FN void mscc_store_normed(int dtype, const mscc_norm *norm, const mscc_unit *r,
                               const mscc_unit *weights, mscc_row_factors factors,
                               mscc_place place) {
    mscc_elements values;
    mscc_unit normed;
    mscc_weigh(dtype, norm, &values, r, weights, place);
    MSCC_FOR_ELEMENTS (i, dtype) values.of[i] *= factors.inverse;
    mscc_narrow_unit(dtype, &normed, &values);
    if (place.may_quantize && mscc_is_quantized(norm))
        return mscc_store_quantized(dtype, norm, &normed, factors.scale, place);
    mscc_store_unit(norm->output + place.at, &normed, place.bytes, place.whole);
}

/* For a team that has given up: NaN, in `bytes` bytes of both outputs. */
MSCC_COLD void mscc_fill_norm_outputs(const mscc_norm *norm, uint64_t at, uint32_t bytes) {
    const uint32_t narrower = mscc_is_quantized(norm) ? mscc_float_bytes(norm->dtype) : 1;
    mscc_fill(norm->residual_output + at, 0xff, bytes);
    mscc_fill(norm->output + at / narrower, 0xff, bytes / narrower);
}

MSCC_FN uint32_t mscc_row_of_run(const mscc_norm *norm, uint32_t run) {
    return (uint32_t)((uint64_t)run * norm->rows_per_run >> MSCC_RUNS_SHIFT);
}

/* This lane's unit of run number `run`, in a fused kernel. */
MSCC_FN mscc_place mscc_place_of(const mscc_team *team, const mscc_norm *norm, uint32_t run) {
    const uint32_t row = mscc_row_of_run(norm, run);
    const uint32_t column = (run - row * norm->row_runs) * MSCC_RUN + mscc_warp_lane() * MSCC_UNIT;
    const mscc_place place = {column, row * norm->row_bytes + column,
                              mscc_clip(norm->row_bytes, column, MSCC_UNIT), true,
                              !mscc_is_full(team)};
    return place;
}

/* What a team's lanes share. */
typedef struct mscc_norm_shared {
    mscc_row_stats stats[MSCC_ROUND_RUNS];
    mscc_row_factors factors[MSCC_ROUND_RUNS]; /* by run, too */
} mscc_norm_shared;
