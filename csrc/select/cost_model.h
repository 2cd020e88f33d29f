/* A small cost model of the topology, from which come each call's algorithm and the size of grids.
 * A call's time is its trips between ranks plus its bytes over the rate of what they cross. All its
 * inputs are agreed between the ranks, so all get the same answer. */
#pragma once

#include "select/algorithm_table.h"

/* What carries the bytes from rank to rank. Those between GPUs go from the fastest to the slowest.
 */
typedef enum mscc_fabric {
    MSCC_CPU_CACHES,
    MSCC_ONE_GPU, /* its second-level cache */
    MSCC_NVLINK_5,
    MSCC_NVLINK_4,
    MSCC_NVLINK_3,
    MSCC_PCIE, /* with peer access */
    MSCC_HOST_MEMORY,
    MSCC_FABRICS,
} mscc_fabric;

const char *mscc_fabric_name(mscc_fabric fabric);

static inline bool mscc_is_nvlink(mscc_fabric fabric) {
    return fabric >= MSCC_NVLINK_5 && fabric <= MSCC_NVLINK_3;
}

typedef struct mscc_topology {
    mscc_fabric fabric; /* of the slowest pair */
    int world;
    int ranks_per_gpu; /* the most ranks of the job on any one GPU; 0 counts as 1 */
    int near_peers;    /* if that is no NVLink, how many peers each rank has NVLink to, at least */
    int nvlinks;      /* that each GPU has for the others, at least; 0 means all that it can have */
    bool time_sliced; /* some ranks share a GPU without MPS */
    bool mixed;       /* some pairs go through host memory, and others do not */
    bool two_sockets; /* each half of the ranks is on a CPU socket of its own, with no NVLink across
                       */
} mscc_topology;

static inline bool mscc_is_all_via_host(const mscc_topology *topology) {
    return topology->fabric == MSCC_HOST_MEMORY && !topology->mixed;
}

typedef struct mscc_algo_choice {
    mscc_algo algo;
    mscc_pattern pattern;
} mscc_algo_choice;

static inline bool mscc_is_ll(mscc_algo_choice choice) {
    return mscc_algos[choice.algo].protocol == MSCC_LL;
}

/* The bytes that cross between ranks, flags included: in all, one way on the busiest link, and one
 * way between the two halves of the ranks. */
typedef struct mscc_traffic {
    double total, busiest, across;
} mscc_traffic;

/* These three are for an even operation on blocks of `bytes`. */
mscc_traffic mscc_model_traffic(int world, mscc_operation operation, mscc_algo_choice choice,
                                double bytes);
double mscc_model_nanoseconds(const mscc_topology *topology, mscc_operation operation,
                              mscc_algo_choice choice, double bytes, double kernels);

/* Whether a GPU's call has a single team that starts early: see kernels/algorithms/staged.h. */
bool mscc_starts_early(const mscc_topology *topology, mscc_algo_choice choice, double bytes);

/* For an all-reduce in which an NVLink switch does the adding. */
double mscc_model_switch_nanoseconds(const mscc_topology *topology, double bytes);

/* How many blocks keep a GPU's link busy. The rest of it is for the user's kernels. */
uint32_t mscc_model_blocks(mscc_fabric fabric);
