/* The primitives of whichever engine this is compiled for. */
#pragma once

#ifdef __CUDACC__
#include "kernels/prims/cuda/primitives.cuh"
#else
#include "kernels/prims/host/primitives.h"
#endif
