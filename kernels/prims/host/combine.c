/* The host's typed loops. The compiler turns them into SIMD code, for whatever it compiles for.
 * They work on a strip that stays in the first-level cache, one source at a time. */
#include "kernels/prims/arithmetic.h"
#include "kernels/prims/host/copy.h"
#include "kernels/prims/host/primitives.h"

enum { STRIP_BYTES = 2048 };

/* `reduction` is a constant in every use of fold, so its branches fall away. */
#define MSCC_DTYPE(name, text, class, stored, wide, nan)                                           \
    MSCC_FN wide read_##name(const mscc_ranges *work, uint32_t reduction, uint32_t source,         \
                             const char *at, size_t i) {                                           \
        stored element;                                                                            \
        memcpy(&element, at + i * sizeof element, sizeof element);                                 \
        const wide value = mscc_widen_##name(element);                                             \
        if (reduction != MSCC_PREMUL_SUM) return value;                                            \
        return mscc_scale_##name(value, work->factors[source]);                                    \
    }                                                                                              \
    MSCC_FN void fold_##name(const mscc_ranges *work, uint32_t reduction, size_t at, size_t count, \
                             wide total[restrict]) {                                               \
        const char *first = work->from[0] + at;                                                    \
        for (size_t i = 0; i < count; i++) total[i] = read_##name(work, reduction, 0, first, i);   \
        for (uint32_t source = 1; source < work->sources; source++) {                              \
            const char *next = work->from[source] + at;                                            \
            for (size_t i = 0; i < count; i++) {                                                   \
                const wide value = read_##name(work, reduction, source, next, i);                  \
                total[i] = mscc_merge_##name(reduction, total[i], value);                          \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
    MSCC_FOR_EACH_SIMD static void strip_##name(const mscc_ranges *work, size_t at,                \
                                                size_t bytes) {                                    \
        const uint32_t means = MSCC_MEANS_##class;                                                 \
        const size_t count = bytes / sizeof(stored);                                               \
        wide total[STRIP_BYTES / sizeof(stored)];                                                  \
        FOLD_IF(name, MSCC_PRODUCT)                                                                \
        FOLD_IF(name, MSCC_MIN)                                                                    \
        FOLD_IF(name, MSCC_MAX)                                                                    \
        FOLD_IF(name, MSCC_PREMUL_SUM)                                                             \
        FOLD_IF(name, MSCC_BAND)                                                                   \
        FOLD_IF(name, MSCC_BOR)                                                                    \
        FOLD_IF(name, MSCC_BXOR)                                                                   \
        fold_##name(work, MSCC_SUM, at, count, total);                                             \
        if ((means >> MSCC_WRAPPING_AVG & 1) && work->reduction == MSCC_WRAPPING_AVG) {            \
            for (size_t i = 0; i < count; i++)                                                     \
                total[i] = mscc_widen_##name(mscc_narrow_##name(total[i]));                        \
        }                                                                                          \
        if (mscc_is_mean(work->reduction)) {                                                       \
            for (size_t i = 0; i < count; i++) total[i] = mscc_mean_##name(total[i], work->ranks); \
        }                                                                                          \
        char *to = work->to[0] + at;                                                               \
        for (size_t i = 0; i < count; i++) {                                                       \
            const stored element = mscc_narrow_##name(total[i]);                                   \
            memcpy(to + i * sizeof element, &element, sizeof element);                             \
        }                                                                                          \
    }

#define FOLD_IF(name, which)                                    \
    if ((means >> (which) & 1) && work->reduction == (which)) { \
        fold_##name(work, which, at, count, total);             \
    } else

#include "base/dtypes.def"
#undef MSCC_DTYPE

static void (*const strips[])(const mscc_ranges *, size_t, size_t) = {
#define MSCC_DTYPE(name, ...) [MSCC_##name] = strip_##name,
#include "base/dtypes.def"
#undef MSCC_DTYPE
};

static void pass_on(const mscc_ranges *work, size_t at, size_t length) {
    for (uint32_t i = 1; i < work->targets; i++) memcpy(work->to[i] + at, work->to[0] + at, length);
}

void mscc_host_reduce(const mscc_ranges *work, uint32_t dtype, uint32_t bytes) {
    const bool sums = work->reduction == MSCC_SUM;
    for (size_t at = sums ? mscc_sum_lines(work, dtype, bytes) : 0; at < bytes; at += STRIP_BYTES) {
        const size_t length = mscc_clip(bytes, at, STRIP_BYTES);
        strips[dtype](work, at, length);
        pass_on(work, at, length);
    }
}

void mscc_host_combine(const mscc_team *team, mscc_pointer_set to, char *also,
                       mscc_pointer_set from, uint32_t bytes) {
    const mscc_call *call = team->call;
    mscc_ranges work = {.factors = team->shared->peer_header[MSCC_HDR_FACTOR],
                        .reduction = call->reduction};
    MSCC_FOR_RANKS (rank, from.ranks) {
        work.from[work.sources++] = mscc_pointer_of(from, rank, call->rank);
    }
    MSCC_FOR_RANKS (rank, to.ranks) {
        if (to.staged && rank != call->rank) work.slots |= 1u << work.targets;
        work.to[work.targets++] = mscc_pointer_of(to, rank, call->rank);
    }
    if (also) {
        work.slots |= 1u << work.targets;
        work.to[work.targets++] = also;
    }
    if (work.sources == 0 || work.targets == 0) return;
    work.ranks = work.sources;
    if (call->reduces) return mscc_host_reduce(&work, call->dtype, bytes);
    for (size_t at = 0; at < bytes; at += STRIP_BYTES) {
        const size_t length = mscc_clip(bytes, at, STRIP_BYTES);
        memcpy(work.to[0] + at, work.from[0] + at, length);
        pass_on(&work, at, length);
    }
}
