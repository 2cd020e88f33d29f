/* What each part of the library adds to when the counters are read. */
#pragma once

#include "kernels/args/call.h"

enum {
#define MSCC_NET(name) MSCC_NET_##name,
#include "base/nets.def"
#undef MSCC_NET
    MSCC_NETS
};

typedef struct mscc_counters {
#define MSCC_COUNTER(field, name) uint64_t field;
#include "base/counters.def"
#undef MSCC_COUNTER
    uint64_t calls[MSCC_CUDA + 1][MSCC_ALGOS]; /* by mscc_engine */
    uint64_t bytes_sent[MSCC_NETS];
} mscc_counters;

static inline void mscc_add_calls(uint64_t total[MSCC_ALGOS], const uint64_t calls[MSCC_ALGOS]) {
    for (int algo = 0; algo < MSCC_ALGOS; algo++)
        total[algo] += __atomic_load_n(&calls[algo], __ATOMIC_RELAXED);
}
