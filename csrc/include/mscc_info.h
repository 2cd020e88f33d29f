/* The part of mscc.h that tells what this process has done, and how it is set up. */
#ifndef MSCC_INFO_H
#define MSCC_INFO_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Counters -------------------------------------------------------------------------------- */

/* Collectives that have finished, by the path that they took when they ran. */
typedef struct mscc_path_counts {
    uint64_t one_shot, two_shot, direct, staged, plan;
} mscc_path_counts;

/* Calls `visit` for each of this process's counters, with a name such as "calls.cuda.direct". Later
 * releases may have more. The name is valid during the call. */
typedef void (*mscc_counter_visitor)(void *context, const char *name, uint64_t value);
MSCC_API mscc_status mscc_counters_visit(mscc_counter_visitor visit, void *context);

/* The most used of those counters. */
typedef struct mscc_stats {
    uint32_t struct_size;
    uint32_t mapped_allocations; /* our allocations that peers map, or have yet to unmap */
    uint64_t mapped_bytes;       /* how much of them: this is what MSCC_CACHE_BYTES limits */
    uint64_t hits;               /* allocations that all peers had mapped when a call was made */
    uint64_t misses;             /* and those that they had not */
    uint64_t scratch_bytes[2];   /* held by live communicators, by mscc_engine */
    mscc_path_counts calls[2];   /* by mscc_engine */
    uint64_t connections;        /* made to other nodes, for data */
    uint64_t tcp_bytes, verbs_bytes; /* sent on them */
} mscc_stats;

MSCC_API mscc_status mscc_stats_get(mscc_stats *stats);

/* ---- Settings -------------------------------------------------------------------------------- */

typedef struct mscc_setting {
    const char *name; /* of the environment variable */
    const char *accepts;
    const char *default_value;
    const char *help;
} mscc_setting;

/* The setting numbered `index`, from 0, or NULL past the last. */
MSCC_API const mscc_setting *mscc_setting_at(size_t index);

/* The value that the environment gives a setting now: bytes, milliseconds, 0 or 1 for a switch, the
 * position of a choice, or minus the hundredths of a percentage. */
MSCC_API mscc_status mscc_setting_value(const char *name, int64_t *value);

/* Sets `*path` to the name of the path that an all-reduce of `bytes` would take under the present
 * settings, once its buffers are mapped, if each rank had a GPU and NVLink joined them. Needs no
 * communicator and no GPU. */
MSCC_API mscc_status mscc_all_reduce_path(mscc_engine engine, int world_size, size_t bytes,
                                          const char **path);

/* Writes, cut to `capacity`, what this process would reach other nodes through under the present
 * settings: with `net` "tcp" an interface and its address, with any other an adapter. A failure
 * says why there is none. */
MSCC_API mscc_status mscc_net_path(const char *net, char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
