/* NVTX ranges in the domain "mscc", around each call's enqueueing. They cost next to nothing unless
 * a profiler is attached. */
#pragma once

void mscc_nvtx_push(const char *name);
void mscc_nvtx_pop(void);
