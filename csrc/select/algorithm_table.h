/* What kernels/args/algorithms.def says of each algorithm. */
#pragma once

#include "select/signature.h"

typedef struct mscc_algo_info {
    const char *name; /* NULL for one that has no counter of its own */
    const char *suffix;
    mscc_protocol protocol;
    uint32_t whole, sliced; /* masks of mscc_operation */
    double trips;
    unsigned traits;
    mscc_algo fallback;
} mscc_algo_info;

extern const mscc_algo_info mscc_algos[MSCC_ALGOS];

/* The rows of algorithms.def. */
#define MSCC_FOR_ALGORITHMS(algo) \
    for (mscc_algo algo = MSCC_ALGO_AUTO + 1; (algo) < MSCC_ALGO_NVLS_PACKETS; (algo)++)

static inline bool mscc_algo_has(mscc_algo algo, mscc_operation operation) {
    return (mscc_algos[algo].whole | mscc_algos[algo].sliced) >> operation & 1;
}

static inline bool mscc_uses_switch(mscc_algo algo) {
    return algo >= MSCC_ALGO_NVLS_PACKETS && algo <= MSCC_ALGO_NVLS_IN_PLACE;
}

/* Accepts any number, a peer's too. */
const char *mscc_algo_suffix(unsigned algo);
