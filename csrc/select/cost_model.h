/* A small cost model of the topology, from which come each call's algorithm and the size of grids.
 * A call's time is its trips between ranks plus its bytes over the rate of what they cross. All its
 * inputs are agreed between the ranks, so all get the same answer. */
#pragma once

#include "select/algorithm_table.h"

/* What carries the bytes from rank to rank. */
typedef enum mscc_fabric {
    MSCC_CPU_CACHES,
    MSCC_ONE_GPU, /* its second-level cache */
    MSCC_NVLINK,
    MSCC_PCIE,
} mscc_fabric;

const char *mscc_fabric_name(mscc_fabric fabric);

typedef struct mscc_topology {
    mscc_fabric fabric;
    int world;
    int ranks_per_gpu; /* the most ranks of the job on any one GPU; 0 counts as 1 */
    bool time_sliced;  /* some of them share it without MPS */
} mscc_topology;

typedef struct mscc_algo_choice {
    mscc_algo algo;
    mscc_pattern pattern;
} mscc_algo_choice;

static inline bool mscc_is_ll(mscc_algo_choice choice) {
    return mscc_algos[choice.algo].protocol == MSCC_LL;
}

/* The bytes that cross between ranks, flags included: in all, and one way on the busiest link. */
typedef struct mscc_traffic {
    double total, busiest;
} mscc_traffic;

/* These two are for an even operation on blocks of `bytes`. */
mscc_traffic mscc_model_traffic(int world, mscc_operation operation, mscc_algo_choice choice,
                                double bytes);
double mscc_model_nanoseconds(const mscc_topology *topology, mscc_operation operation,
                              mscc_algo_choice choice, double bytes, double kernels);

/* How many blocks keep a GPU's link busy. The rest of it is for the user's kernels. */
uint32_t mscc_model_blocks(mscc_fabric fabric);
