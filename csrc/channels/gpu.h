/* What users' channels need of CUDA: channels/cuda/gpu.c, or else api/cuda_stub.c. */
#pragma once

#include "transport/mem/transport.h"
#include "transport/net/net.h"

/* For memory of a GPU, or for host memory that it can reach. */
mscc_status mscc_gpu_transport(bool pinned, const mscc_transport **transport);

/* The GPU that holds `data`, and how many bytes of its allocation lie from there on; or MSCC_CPU.
 * Starts no driver. */
int mscc_gpu_holding(const void *data, size_t *room);

/* Lets the other GPUs of this process use a segment, where they have peer access. */
void mscc_gpu_share_in_process(const mscc_segment *segment);

/* Waits for all its work. Accepts MSCC_CPU. */
void mscc_gpu_drain(int device);

/* As mscc_make_gpudirect_region, for the least memory that can be tested. */
mscc_status mscc_gpu_try_adapter(int device, const mscc_net *net, const mscc_nic *nic,
                                 const mscc_settings *settings, mscc_segment *segment,
                                 mscc_region *region);

/* Describes a user's GPU memory for `reg_mr`. The caller closes any `dma_buf`. */
mscc_region mscc_gpu_region_of(int device, char *data, size_t bytes);

/* Copies on a stream of its own. One thread at a time uses it. */
typedef struct mscc_copier {
    int device;
    void *stream;
    bool busy;
} mscc_copier;

mscc_status mscc_copier_open(mscc_copier *copier, int device);
mscc_status mscc_copier_start(mscc_copier *copier, void *to, const void *from, size_t bytes);
/* These two accept a zeroed one. */
mscc_status mscc_copier_finish(mscc_copier *copier);
void mscc_copier_close(mscc_copier *copier);
