/* The primitives without the typed loops: all that users' kernels need. */
#pragma once

#ifdef __CUDACC__
#include "kernels/prims/cuda/ranges.cuh"
#else
#include "kernels/prims/host/primitives.h"
#endif
