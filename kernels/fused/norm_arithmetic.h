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

#define MSCC_LARGEST_FP8 448.0F
#define MSCC_LEAST_SCALE (1 / (MSCC_LARGEST_FP8 * 512)) /* as in vLLM; a row of zeros gets it */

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

/* Turns a sum into r. */
MSCC_FN void mscc_add_residual(int dtype, const mscc_norm *norm, mscc_unit *sum,
                               const mscc_unit *residual) {
    if (!norm->residual) return;
    mscc_elements total;
    mscc_widen_unit(dtype, &total, sum);
    mscc_add_unit(dtype, &total, residual);
    mscc_narrow_unit(dtype, sum, &total);
}

/* A lane's unit of a row, and what its kernel is built for. */
typedef struct mscc_place {
    uint64_t row, column; /* the second in bytes */
    uint64_t at;          /* in the tensor */
    uint32_t bytes;       /* 0 beyond the row's end */
    bool whole;           /* as for mscc_load_unit */
    bool may_quantize;
} mscc_place;

MSCC_FN void mscc_load_residual(const mscc_norm *norm, mscc_unit *unit, mscc_place place) {
    mscc_load_unit(unit, (const char *)((uint64_t)norm->residual + place.at),
                   norm->residual ? place.bytes : 0, place.whole);
}

/* Those of a unit, as they are stored. */
typedef struct mscc_weights {
    mscc_unit low, high;
} mscc_weights;

MSCC_FN bool mscc_has_wider_weight(int dtype, const mscc_norm *norm) {
    return dtype != MSCC_FLOAT32 && norm->has_float_weight;
}

MSCC_FN void mscc_load_weights(int dtype, const mscc_norm *norm, mscc_weights *weights,
                               mscc_place place) {
    const uint32_t times = mscc_has_wider_weight(dtype, norm) ? 2 : 1, bytes = times * place.bytes;
    const char *first = norm->weight + times * place.column;
    mscc_load_cached_unit(&weights->low, first, mscc_clip(bytes, 0, MSCC_UNIT), place.whole);
    mscc_load_cached_unit(&weights->high, first + MSCC_UNIT, mscc_clip(bytes, MSCC_UNIT, MSCC_UNIT),
                          place.whole);
}

/* r * (weight_bias + weight) */
MSCC_FN void mscc_weigh(int dtype, const mscc_norm *norm, mscc_elements *values, const mscc_unit *r,
                        const mscc_weights *weights) {
    mscc_elements by;
    if (mscc_has_wider_weight(dtype, norm)) {
        mscc_widen_words(MSCC_FLOAT32, by.of, weights->low.word, MSCC_UNIT_WORDS);
        mscc_widen_words(MSCC_FLOAT32, by.of + MSCC_UNIT_WORDS, weights->high.word,
                         MSCC_UNIT_WORDS);
    } else {
        mscc_widen_unit(dtype, &by, &weights->low);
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

MSCC_OUTLINED uint32_t mscc_peak_of_run(const mscc_norm *norm, mscc_unit r, uint64_t column,
                                        uint32_t bytes) {
    const mscc_place place = {0, column, 0, bytes, false, true};
    mscc_weights weights;
    mscc_elements values;
    uint32_t peak = 0;
    mscc_load_weights(norm->dtype, norm, &weights, place);
#define MSCC_FIND_PEAK(type)                                                                     \
    if (norm->dtype == (type)) {                                                                 \
        mscc_weigh(type, norm, &values, &r, &weights);                                           \
        MSCC_FOR_ELEMENTS (i, type) peak = mscc_larger(peak, mscc_bits_of(fabsf(values.of[i]))); \
    }
    MSCC_FIND_PEAK(MSCC_BFLOAT16)
    MSCC_FIND_PEAK(MSCC_FLOAT16)
    MSCC_FIND_PEAK(MSCC_FLOAT32)
#undef MSCC_FIND_PEAK
    return mscc_warp_max(peak);
}

/* These two are for all lanes of a warp. */
MSCC_FN mscc_row_stats mscc_stats_of_run(int dtype, const mscc_norm *norm, const mscc_unit *r,
                                         mscc_place place) {
    mscc_elements values;
    mscc_widen_unit(dtype, &values, r);
    MSCC_FOR_ELEMENTS (i, dtype) values.of[i] *= values.of[i];
    const mscc_row_stats stats = {
        mscc_warp_sum(mscc_sum_pairwise(values.of, mscc_floats_in(dtype, MSCC_UNIT_WORDS))),
        place.may_quantize && norm->scales ? mscc_peak_of_run(norm, *r, place.column, place.bytes)
                                           : 0};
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

/* What a team's lanes share: two sets, so that a round takes one barrier. */
typedef struct mscc_norm_shared {
    mscc_row_stats of_run[2][MSCC_ROUND_RUNS];
} mscc_norm_shared;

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

MSCC_FN void mscc_quantize(int dtype, const mscc_norm *norm, const mscc_unit *normed, float peak,
                           mscc_place place) {
    float scale = norm->scale ? *norm->scale : 0;
    if (norm->scales) {
        float values[2] = {peak, peak};
        uint32_t rounded;
        mscc_narrow_words(dtype, &rounded, values, 1);
        mscc_widen_words(dtype, values, &rounded, 1);
        scale = values[0] / MSCC_LARGEST_FP8;
        if (scale < MSCC_LEAST_SCALE) scale = MSCC_LEAST_SCALE;
        if (place.column == 0) norm->scales[place.row] = scale;
    }
    mscc_elements values;
    mscc_unit packed = {{0}};
    mscc_widen_unit(dtype, &values, normed);
    MSCC_FOR_ELEMENTS (i, dtype) {
        const float scaled = values.of[i] / scale;
        const float held =
            fabsf(scaled) > MSCC_LARGEST_FP8 ? copysignf(MSCC_LARGEST_FP8, scaled) : scaled;
        packed.word[i / 4] |= (uint32_t)mscc_narrow_FLOAT8_E4M3FN(held) << i % 4 * 8;
    }
    const uint32_t size = mscc_float_bytes(dtype);
    mscc_store_unit(norm->output + place.at / size, &packed, place.bytes / size, false);
}

MSCC_OUTLINED void mscc_store_quantized(const mscc_norm *norm, mscc_unit normed, float peak,
                                        mscc_place place) {
    if (norm->dtype == MSCC_BFLOAT16)
        return mscc_quantize(MSCC_BFLOAT16, norm, &normed, peak, place);
    if (norm->dtype == MSCC_FLOAT16) return mscc_quantize(MSCC_FLOAT16, norm, &normed, peak, place);
    mscc_quantize(MSCC_FLOAT32, norm, &normed, peak, place);
}

MSCC_FN void mscc_store_normed(int dtype, const mscc_norm *norm, const mscc_unit *r,
                               const mscc_weights *weights, mscc_row_stats stats,
                               mscc_place place) {
    const float inverse = 1 / sqrtf(stats.squares * norm->inverse_width + norm->eps);
    mscc_elements values;
    mscc_unit normed;
    mscc_weigh(dtype, norm, &values, r, weights);
    MSCC_FOR_ELEMENTS (i, dtype) values.of[i] *= inverse;
    mscc_narrow_unit(dtype, &normed, &values);
    if (!place.may_quantize || !mscc_is_quantized(norm))
        return mscc_store_unit(norm->output + place.at, &normed, place.bytes, place.whole);
    mscc_store_quantized(norm, normed, mscc_float_of(stats.peak) * inverse, place);
}

/* For a team that has given up: NaN, in `bytes` bytes of both outputs. */
MSCC_COLD void mscc_fill_norm_outputs(const mscc_norm *norm, uint64_t at, uint32_t bytes) {
    const uint32_t narrower = mscc_is_quantized(norm) ? mscc_float_bytes(norm->dtype) : 1;
    mscc_fill(norm->residual_output + at, 0xff, bytes);
    mscc_fill(norm->output + at / narrower, 0xff, bytes / narrower);
}

/* This lane's unit of run number `run`, counted from the row that starts at `first`. */
MSCC_FN mscc_place mscc_place_of(const mscc_team *team, const mscc_norm *norm, uint64_t first,
                                 uint64_t first_row, uint32_t run) {
    const uint32_t row = (uint32_t)((uint64_t)run * norm->rows_per_run >> MSCC_RUNS_SHIFT);
    const uint32_t column = (run - row * norm->row_runs) * MSCC_RUN + mscc_warp_lane() * MSCC_UNIT;
    const mscc_place place = {first_row + row,
                              column,
                              first + (row * norm->row_bytes + column),
                              mscc_clip(norm->row_bytes, column, MSCC_UNIT),
                              true,
                              !mscc_is_full(team)};
    return place;
}
