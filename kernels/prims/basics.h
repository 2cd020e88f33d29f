/* The primitives without the typed loops: all that users' kernels need. */
#pragma once

#ifdef __CUDACC__
#include "kernels/prims/cuda/ranges.cuh"
#else
#include "kernels/prims/host/primitives.h"
#endif

/* All lanes, as one warp group. */
MSCC_FN mscc_warp_group mscc_whole_team(void) {
    const mscc_warp_group all = {0, mscc_lane(), mscc_lanes(), 0};
    return all;
}
