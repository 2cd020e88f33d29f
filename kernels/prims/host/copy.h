/* The host's loops over whole cache lines, which are written for lines that other cores hold. */
#pragma once

#include <stddef.h>

#include "kernels/args/call.h"

/* The loader picks the version that the processor has. Sanitizers start too late for that. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#define MSCC_ASKS_PROCESSOR
#define MSCC_FOR_EACH_SIMD __attribute__((target_clones("avx2", "default")))
#else
#define MSCC_FOR_EACH_SIMD
#endif

/* The ranges of one mscc_combine. */
typedef struct mscc_ranges {
    const char *from[MSCC_MAX_RANKS];
    char *to[MSCC_MAX_RANKS + 1];
    const uint64_t *factors;
    uint32_t sources, targets, reduction;
    uint32_t slots; /* a bit for each target that is a staging slot */
    uint32_t ranks; /* what a mean divides by */
} mscc_ranges;

/* The common sums go once over memory, with all sources' misses in flight together. Returns how
 * many of the first bytes it has done: none, for other dtypes. */
size_t mscc_sum_lines(const mscc_ranges *ranges, uint32_t dtype, size_t bytes);

/* To or from a staging slot. */
void mscc_copy_lines(char *to, const char *from, size_t bytes, bool into_slot);

typedef struct mscc_load {
    char *to;
    const char *from;
    size_t bytes;
} mscc_load;

typedef struct mscc_copy_batch {
    uint32_t count;
    mscc_load of[MSCC_MAX_RANKS];
} mscc_copy_batch;

/* Copies out of several slots side by side. One other core hands over its lines more slowly than
 * this one can take them. */
void mscc_batch_lines(const mscc_copy_batch *copies);
