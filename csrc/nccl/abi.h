/* The types of NCCL's interface, with the layouts and values that its programs were compiled with.
 * tests/native/nccl_calls.h holds them to NVIDIA's header. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define NCCL_API __attribute__((visibility("default")))

/* Profilers call every function by a second name. */
#define NCCL_ALIAS(name) NCCL_API extern __typeof__(name) p##name __attribute__((alias(#name)))

enum { NCCL_RELEASE = 23200 }; /* whose interface this is */

typedef struct nccl_handle *ncclComm_t;

typedef struct ncclUniqueId {
    char bytes[128];
} ncclUniqueId;

/* Later releases have a result for time-outs, which earlier callers could not look up. */
typedef enum ncclResult_t {
    ncclSuccess,
    ncclUnhandledCudaError,
    ncclSystemError,
    ncclInternalError,
    ncclInvalidArgument,
    ncclInvalidUsage,
    ncclRemoteError,
    ncclInProgress,
} ncclResult_t;

typedef int ncclDataType_t; /* see calls.c */
typedef int ncclRedOp_t;

enum { NCCL_BUILT_IN_OPS = 5, NCCL_NO_COLOR = -1, NCCL_UNSET = INT_MIN };
enum { NCCL_SHRINK_ABORTS = 1, NCCL_SUSPENDS_MEMORY = 1 };
enum { NCCL_STAT_SUSPENDABLE, NCCL_STAT_SUSPENDED, NCCL_STAT_PERSISTENT, NCCL_STAT_TOTAL };
enum { NCCL_SCALAR_ON_DEVICE, NCCL_SCALAR_ON_HOST };

/* The first fields of every struct that can grow. */
typedef struct nccl_stamp {
    size_t size;
    unsigned magic, version;
} nccl_stamp;

#define NCCL_MAGIC 0xcafebeefu

/* Only the leading fields; the rest are tuning. */
typedef struct ncclConfig_t {
    nccl_stamp stamp;
    int blocking;
    int cluster_size, fewest_blocks, most_blocks;
    const char *net;
    int shares_with_splits;
    int traffic_class;
    const char *name;
} ncclConfig_t;

typedef struct ncclCollConfig_t {
    nccl_stamp stamp;
    void *extensions;
    int fewest_blocks, most_blocks, switch_blocks, cluster_size;
    const char *algorithms;
    int insists_on_algorithms, block_policy;
    unsigned long long profiler_tag;
    void *launch_event;
} ncclCollConfig_t;

/* Only the leading fields; the rest are capabilities. */
typedef struct ncclCommProperties_t {
    nccl_stamp stamp;
    int rank, size, device, nvml_device;
    bool has_device_api, has_multimem;
    int gin_type, local_teams;
    bool has_host_rma;
    int railed_gin_type;
    unsigned long long hash;
} ncclCommProperties_t;

typedef struct ncclTeam_t {
    int size, rank, stride;
} ncclTeam_t;
