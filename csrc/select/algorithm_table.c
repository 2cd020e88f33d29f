#include "select/algorithm_table.h"

_Static_assert(MSCC_ALGOS <= 1 << (MSCC_KIND_ROOT_AT - MSCC_KIND_ALGO_AT),
               "a signature has room for each algorithm");

#define OP(operation) (1u << MSCC_OP_##operation)
#define EVERY_OP UINT32_MAX
#define SLICEABLE (OP(ALL_REDUCE) | OP(REDUCE) | OP(BROADCAST))

const mscc_algo_info mscc_algos[MSCC_ALGOS] = {
    [MSCC_ALGO_AUTO] = {.whole = EVERY_OP},
#define MSCC_ALGORITHM(id, name, suffix, protocol, whole, sliced, trips, traits, fallback, ...) \
    [MSCC_ALGO_##                                                                               \
        id] = {name, suffix, MSCC_##protocol, whole, sliced, trips, traits, MSCC_ALGO_##fallback},
#include "kernels/args/algorithms.def"
#undef MSCC_ALGORITHM
    [MSCC_ALGO_NVLS_PACKETS] = {NULL, "nvls_packet", MSCC_LL, OP(ALL_REDUCE), .trips = 1},
    [MSCC_ALGO_NVLS_COPY] = {NULL, "nvls_with_copy", MSCC_SIMPLE, OP(ALL_REDUCE), .trips = 3},
    [MSCC_ALGO_NVLS_IN_PLACE] = {NULL, "nvls_zero_copy", MSCC_SIMPLE, OP(ALL_REDUCE), .trips = 3},
    [MSCC_ALGO_PLAN] = {"plan", .protocol = MSCC_SIMPLE, .trips = 3},
};

const char *mscc_algo_suffix(unsigned algo) {
    return algo < MSCC_ALGOS && mscc_algos[algo].suffix ? mscc_algos[algo].suffix : "unknown";
}
