/* The primitives of whichever engine this is compiled for. */
#pragma once

#ifdef __CUDACC__
#include "kernels/cuda/primitives.cuh"
#else
#include "kernels/host/primitives.h"
#endif
