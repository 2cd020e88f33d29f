/* Accesses through a multicast address, which stands for a buffer on each of several ranks:
 * mscc_multimem_sum, _store, _store_packet and _fence. */
#pragma once

#include "kernels/prims/basics.h"

typedef struct mscc_vector {
    uint32_t word[4];
} mscc_vector;

#ifdef __CUDACC__
#include "kernels/prims/cuda/multimem.cuh"
#else
#include "kernels/prims/host/multimem.h"
#endif
