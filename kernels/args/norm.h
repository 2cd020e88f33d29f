/* The arguments of a kernel that adds a residual to a sum and normalises its rows. */
#pragma once

#include "kernels/args/call.h"

enum {
    MSCC_RUN = 512, /* the bytes of a row that one warp holds. A row's last run may be short */
    MSCC_ROUND_RUNS = 64, /* a team holds this many at once, and a fused kernel's row has no more */
    MSCC_RUNS_SHIFT = 20,
};

/* Of the fused kernels: see kernels/fused/norm_ll.h and norm_simple.h. */
typedef enum mscc_norm_form { MSCC_NORM_PACKETS, MSCC_NORM_WHOLE, MSCC_NORM_SLICED } mscc_norm_form;

typedef struct mscc_norm {
    const char *residual, *weight; /* the first may be NULL */
    char *output, *residual_output;
    const float *scale; /* with either of these two, the output is float8_e4m3fn */
    float *scales;
    float eps, weight_bias, inverse_width;
    bool has_float_weight;
    uint8_t dtype;

    /* For the fused kernels. */
    bool in_place; /* an output is the input */
    uint8_t form;
    uint32_t row_bytes, row_runs;
    uint32_t slice_runs;                   /* of a row, for each rank */
    uint32_t rows_per_run, slices_per_run; /* times 2 ** MSCC_RUNS_SHIFT, rounded up */
    uint32_t round_bytes;                  /* whole rows */
    uint32_t runs, team_runs;              /* LL: in all, and for each team */
} mscc_norm;

/* For the kernel that follows a plain collective. It takes any width and alignment. */
typedef struct mscc_local_norm {
    mscc_norm norm;
    const char *sums;
    uint64_t rows, row_bytes;
    uint32_t teams;
} mscc_local_norm;
