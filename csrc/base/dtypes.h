/* What the library knows about each dtype and reduction. */
#pragma once

#include <stdbool.h>

#include "mscc.h"

typedef struct mscc_half_pair {
    uint16_t re, im;
} mscc_half_pair;
typedef struct mscc_float_pair {
    float re, im;
} mscc_float_pair;
typedef struct mscc_double_pair {
    double re, im;
} mscc_double_pair;

/* The reductions that have a meaning for each class of dtypes.def, as masks. */
enum {
    MSCC_ORDERING = 1 << MSCC_MIN | 1 << MSCC_MAX,
    MSCC_BITWISE = 1 << MSCC_BAND | 1 << MSCC_BOR | 1 << MSCC_BXOR,
    MSCC_MEANS_LOGICAL = 1 << MSCC_SUM | 1 << MSCC_PRODUCT | MSCC_ORDERING | MSCC_BITWISE,
    MSCC_MEANS_INTEGER =
        MSCC_MEANS_LOGICAL | 1 << MSCC_AVG | 1 << MSCC_WRAPPING_AVG | 1 << MSCC_PREMUL_SUM,
    MSCC_MEANS_COMPLEX = 1 << MSCC_SUM | 1 << MSCC_AVG | 1 << MSCC_PRODUCT | 1 << MSCC_PREMUL_SUM,
    MSCC_MEANS_REAL = MSCC_MEANS_COMPLEX | MSCC_ORDERING,
};

static inline bool mscc_is_mean(unsigned reduction) {
    return reduction == MSCC_AVG || reduction == MSCC_WRAPPING_AVG;
}

typedef struct mscc_dtype_info {
    const char *name;
    uint32_t size;
    uint32_t reductions;
    uint8_t nan; /* 0 if it has none */
} mscc_dtype_info;

/* Both accept any number, a peer's too. An unknown dtype has size 0. */
const mscc_dtype_info *mscc_dtype_of(unsigned dtype);
const char *mscc_reduction_name(unsigned reduction);

/* float16, bfloat16 or float32. */
static inline bool mscc_is_plain_float(mscc_dtype dtype) {
    return dtype >= MSCC_FLOAT16 && dtype <= MSCC_FLOAT32;
}

static inline size_t mscc_bytes_of_transfer(const mscc_transfer *transfer) {
    return transfer->block.count * mscc_dtype_of(transfer->dtype)->size;
}
