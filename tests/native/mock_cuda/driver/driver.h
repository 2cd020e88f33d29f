/* What the parts of the stand-in driver share. A "device" is an ordinal among the visible GPUs, and
 * a "GPU" is a number in the whole machine. */
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mock_cuda/stand_in.h"

#define REQUIRE(rule)                                                                      \
    do {                                                                                   \
        if (!(rule)) {                                                                     \
            fprintf(stderr, "%s:%d: the driver requires %s\n", __FILE__, __LINE__, #rule); \
            _Exit(1);                                                                      \
        }                                                                                  \
    } while (0)

/* Defines an exported function. It may leave out trailing parameters that it has no use for, so its
 * name in C is not the one that cuda.h declares. */
#define EXPORT(symbol, ...)                                           \
    STAND_IN_API int stand_in_##symbol(__VA_ARGS__) __asm__(#symbol); \
    int stand_in_##symbol(__VA_ARGS__)

#define MAY_FAIL \
    if (is_due(__func__ + strlen("stand_in_"))) return quirks.result ?: CUDA_ERROR_UNKNOWN

enum { GRANULE = 2 << 20 };

/* ---- machine.c ------------------------------------------------------------------------------- */

typedef enum pair_kind { NO_ACCESS, DROPS_DATA, PCIE, NVLINK } pair_kind;

int gpus_of_machine(void);
pair_kind pair_of(int gpu, int other);
bool has_switch(void);
bool has_virtual_memory(void);
int socket_of_gpu(int gpu);
int socket_of_host_memory(const void *pages); /* -1 unless it has been placed */
void write_bus_id(char *text, size_t capacity, int gpu);

/* ---- devices.c ------------------------------------------------------------------------------- */

int gpu_of(int device);
int own_device(void);
bool is_due(const char *function);

/* A GPU on PCIe has at most eight peers. */
CUresult connect_peers(int gpu, int other);

/* As cuCtxEnablePeerAccess. Each call needs one of the second to undo it. */
CUresult enable_access(int gpu, int other);
void disable_access(int gpu, int other);
bool is_enabled(int gpu, int other);

/* ---- memory.c -------------------------------------------------------------------------------- */

/* A handle is a descriptor. */
int new_handle(int gpu, size_t bytes);

/* Checks that a kernel on `gpu` may touch the memory. Memory that the driver does not know counts
 * as the GPU's own. */
void check_access(int gpu, const void *at, size_t bytes);
void count_access(int gpu, const void *at, size_t bytes, bool writes, bool is_flag);

/* ---- multicast.c ----------------------------------------------------------------------------- */

void require_all_bound(const void *multicast);

/* ---- streams.c ------------------------------------------------------------------------------- */

/* Has the stream call `run` with a copy of the argument, or adds that to its capture. */
void enqueue(CUstream stream, void (*run)(void *argument), const void *argument, size_t bytes);

/* ---- kernels.c ------------------------------------------------------------------------------- */

bool is_running_kernel(int gpu);

/* Under quirks.waits_for_kernels. -1 stands for all GPUs. */
void may_wait_for_kernels(int gpu);
