#include "kernels/prims/host/copy.h"

#include <string.h>

#include "kernels/prims/floats.h"

enum { LINE = 64, RUN = 2 * LINE };

/* Wider vectors would go through the stack on a processor that lacks them. */
#ifdef __x86_64__
enum { VECTOR = 32 };
#else
enum { VECTOR = 16 };
#endif
enum { VECTORS = RUN / VECTOR };
typedef uint32_t words __attribute__((vector_size(VECTOR), aligned(1), may_alias));
typedef float floats __attribute__((vector_size(VECTOR)));
typedef double doubles __attribute__((vector_size(VECTOR)));

#define FOR_VECTORS(i) _Pragma("GCC unroll 8") for (size_t i = 0; (i) < VECTORS; (i)++)

/* How far ahead to fetch in each of `streams` ranges, which share the core's room for misses.
 * Prefetches for writing go half as far. */
MSCC_FN size_t lead_for(uint32_t streams) {
    return streams <= 2 ? 16 * RUN : streams <= 4 ? 8 * RUN : 4 * RUN;
}

MSCC_FN void fetch(const char *range, size_t at, size_t bytes) {
    if (at + RUN > bytes) return;
    __builtin_prefetch(range + at);
    __builtin_prefetch(range + at + LINE);
}

/* Peers' caches still hold the lines of a staging slot. Stores would take them back one by one, so
 * this asks for them, for writing, some way ahead. */
MSCC_FN void claim(const char *slot, size_t at, size_t bytes) {
    for (size_t line = 0; line < RUN && at + RUN <= bytes; line += LINE) {
#ifdef __x86_64__ /* where the builtin only reads, unless compiled for a newer processor */
        __asm__("prefetchw %0" ::"m"(slot[at + line]));
#else
        __builtin_prefetch(slot + at + line, 1);
#endif
    }
}

/* Prefetches for the run at `at`; at the start, for all that lies before the usual distance too. */
MSCC_FN void claim_ahead(const char *slot, size_t at, size_t bytes, size_t lead) {
    for (size_t ahead = at == 0 ? 0 : lead / 2; ahead <= lead / 2; ahead += RUN)
        claim(slot, at + ahead, bytes);
}

MSCC_FN void look_ahead(const mscc_ranges *ranges, size_t at, size_t bytes) {
    const size_t lead = lead_for(ranges->sources);
    for (uint32_t rest = ranges->slots; rest != 0; rest &= rest - 1)
        claim_ahead(ranges->to[__builtin_ctz(rest)], at, bytes, lead);
    for (uint32_t source = 0; source < ranges->sources; source++)
        fetch(ranges->from[source], at + lead, bytes);
}

MSCC_FN void copy_run(char *to, const char *from) {
    words run[VECTORS];
    FOR_VECTORS (i) run[i] = ((const words *)from)[i];
    FOR_VECTORS (i) ((words *)to)[i] = run[i];
}

/* The C library would use string instructions, which some of AMD's processors run slowly when the
 * two addresses are nearly alike within a page, as those of slots and large tensors are. */
MSCC_FOR_EACH_SIMD
static void copy_lines(char *to, const char *from, size_t bytes, bool into_slot) {
    size_t at = 0;
    for (; at + RUN <= bytes; at += RUN) {
        if (into_slot) claim_ahead(to, at, bytes, lead_for(1));
        fetch(from, at + lead_for(1), bytes);
        copy_run(to + at, from + at);
    }
    memcpy(to + at, from + at, bytes - at);
}

void mscc_copy_lines(char *to, const char *from, size_t bytes, bool into_slot) {
#ifdef MSCC_ASKS_PROCESSOR
    /* Intel's string instruction writes whole lines without first fetching them from a peer. */
    enum { WORTH_A_STRING = 16 * RUN };
    if (into_slot && bytes >= WORTH_A_STRING && __builtin_cpu_is("intel")) {
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
        return;
    }
#endif
    copy_lines(to, from, bytes, into_slot);
}

/* The first `bytes` of each load, which are whole runs. */
MSCC_FOR_EACH_SIMD
static void copy_side_by_side(const mscc_load *loads, uint32_t count, size_t bytes) {
    const size_t lead = lead_for(count);
    for (size_t at = 0; at < bytes; at += RUN) {
        for (const mscc_load *load = loads; load < loads + count; load++) {
            fetch(load->from, at + lead, bytes);
            copy_run(load->to + at, load->from + at);
        }
    }
}

void mscc_batch_lines(const mscc_copy_batch *copies) {
    const mscc_load *end = copies->of + copies->count;
    size_t shared = copies->count > 1 ? SIZE_MAX : 0;
    for (const mscc_load *load = copies->of; load < end; load++) {
        if (load->bytes < shared) shared = load->bytes / RUN * RUN;
    }
    copy_side_by_side(copies->of, copies->count, shared);
    for (const mscc_load *load = copies->of; load < end; load++) {
        if (load->bytes > shared)
            copy_lines(load->to + shared, load->from + shared, load->bytes - shared, false);
    }
}

/* A vector of bfloat16 widens to two: its even elements and its odd ones. Narrowing gives the bits
 * of mscc_narrow_BFLOAT16, in each word's upper half. */
#define EVEN_BFLOAT16(bits) ((floats)((bits) << 16))
#define ODD_BFLOAT16(bits) ((floats)((bits) & 0xffff0000))
#define ROUNDED(value) ((words)(value) + 0x7fff + ((words)(value) >> 16 & 1))
#define IS_NAN(value) ((words)(((words)(value) & 0x7fffffff) > MSCC_FLOAT_INFINITY))
#define NARROWED(value) ((ROUNDED(value) & ~IS_NAN(value)) | (IS_NAN(value) & MSCC_FLOAT_NAN))
#define JOIN_BFLOAT16(even, odd) (NARROWED(even) >> 16 | (NARROWED(odd) & 0xffff0000))

#define WHOLE_FLOAT32(bits) ((floats)(bits))
#define WHOLE_FLOAT64(bits) ((doubles)(bits))
#define JOIN_WHOLE(even, odd) ((words)(even))

/* For a dtype that widens to one vector, `odd` is never used and costs nothing. */
#define SUM_OF(name, wide, even_of, odd_of, join)                                               \
    MSCC_FOR_EACH_SIMD                                                                          \
    static size_t sum_##name(const mscc_ranges *given, size_t bytes) {                          \
        const mscc_ranges ranges = *given; /* which no store can change */                      \
        size_t at = 0;                                                                          \
        for (; at + RUN <= bytes; at += RUN) {                                                  \
            look_ahead(&ranges, at, bytes);                                                     \
            wide even[VECTORS], odd[VECTORS];                                                   \
            const words *next = (const words *)(ranges.from[0] + at);                           \
            FOR_VECTORS (i) even[i] = even_of(next[i]), odd[i] = odd_of(next[i]);               \
            for (uint32_t source = 1; source < ranges.sources; source++) {                      \
                next = (const words *)(ranges.from[source] + at);                               \
                FOR_VECTORS (i) even[i] += even_of(next[i]), odd[i] += odd_of(next[i]);         \
            }                                                                                   \
            for (uint32_t target = 0; target < ranges.targets; target++) {                      \
                FOR_VECTORS (i) ((words *)(ranges.to[target] + at))[i] = join(even[i], odd[i]); \
            }                                                                                   \
        }                                                                                       \
        return at;                                                                              \
    }

SUM_OF(BFLOAT16, floats, EVEN_BFLOAT16, ODD_BFLOAT16, JOIN_BFLOAT16)
SUM_OF(FLOAT32, floats, WHOLE_FLOAT32, WHOLE_FLOAT32, JOIN_WHOLE)
SUM_OF(FLOAT64, doubles, WHOLE_FLOAT64, WHOLE_FLOAT64, JOIN_WHOLE)

size_t mscc_sum_lines(const mscc_ranges *ranges, uint32_t dtype, size_t bytes) {
    switch (dtype) {
        case MSCC_BFLOAT16: return sum_BFLOAT16(ranges, bytes);
        case MSCC_FLOAT32: return sum_FLOAT32(ranges, bytes);
        case MSCC_FLOAT64: return sum_FLOAT64(ranges, bytes);
        default: return 0;
    }
}
