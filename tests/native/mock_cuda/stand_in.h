/* A stand-in for the CUDA driver and for NVML, as tests see it. driver/ has its sources, which are
 * built as libcuda.so.1. Its GPUs' memory is the host's, and its streams are threads that run our
 * kernels in host form. It ends the process when a caller breaks one of CUDA's rules.
 *
 * STAND_IN_MACHINE names the machine (see driver/machine.c), and CUDA_VISIBLE_DEVICES works. */
#pragma once

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define STAND_IN_API __attribute__((visibility("default")))

enum { STAND_IN_GPUS = 10 };

/* What a test may set while no rank is in a call. */
typedef struct stand_in_quirks {
    const char *function; /* fails on `gpu`, on the `countdown`th call from now */
    int gpu, countdown;
    CUresult result;                    /* with which it fails; 0 is an unknown error */
    bool lacks_multicast, adds_wrongly; /* both only on `gpu` */
    bool is_one_gpu;
    int multiprocessors;           /* before the first use of a GPU; 0 is 4 */
    bool waits_for_kernels;        /* in enabling peer access, in IPC, and in pinning host memory */
    atomic_bool is_connector_slow; /* in its next memset */
} stand_in_quirks;

/* Of this process. */
typedef struct stand_in_counts {
    atomic_int handles, ranges, bindings, pins; /* that are live */
    atomic_int streams, switch_launches, pre_barriers;
    atomic_int enabled_beside_kernels; /* peer access, while a kernel was running */
    atomic_ulong copied_bytes;         /* by copy engines */
    atomic_uint latest_blocks;
    atomic_int slow_calls; /* that are under way */
} stand_in_counts;

typedef enum stand_in_link {
    STAND_IN_NVLINK,
    STAND_IN_PCIE, /* to a peer's memory */
    STAND_IN_HOST,
    STAND_IN_LINKS,
} stand_in_link;

/* The bytes that kernels have moved, in this process and in those that it forks. Flags and packets
 * are apart from all other data. */
typedef struct stand_in_traffic {
    atomic_ulong read[STAND_IN_LINKS], written[STAND_IN_LINKS];
    atomic_ulong flags_read[STAND_IN_LINKS], flags_written[STAND_IN_LINKS];
    atomic_ulong from_socket[2]; /* data that has gone to the other */
    atomic_ulong lost;           /* written where it never arrives */
} stand_in_traffic;

STAND_IN_API extern stand_in_quirks quirks;
STAND_IN_API extern stand_in_counts counts;
STAND_IN_API extern stand_in_traffic *traffic;

/* Whether a GPU of this process may use the memory at `address`, and whether an adapter may. */
STAND_IN_API bool stand_in_has_access(int device, const void *address);
STAND_IN_API bool stand_in_is_rdma_capable(const void *address);
