/* What the algorithms call in a stress test: random delays, and the specs of the special
 * kernels. */
#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "base/system.h"
#include "check.h"
#include "select/kernel_table.h"

static _Thread_local uint64_t jitter_state;
static atomic_ulong fits[MSCC_FULL + 1];

void mscc_test_jitter(void) {
    const uint32_t draw = below(&jitter_state, 2000);
    if (draw == 0) mscc_sleep(MSCC_MS); /* long enough for the others to go to sleep */
    if (draw < 150) sched_yield();
}

/* The spec of the kernel that a GPU would take if uint32 were float32. The counts are relaxed,
 * since an ordered one would hide races. */
mscc_kernel_spec mscc_test_spec(const mscc_call *call) {
    mscc_call like = *call;
    if (like.dtype == MSCC_UINT32) like.dtype = MSCC_FLOAT32;
    const mscc_kernel_spec spec = mscc_kernels[mscc_kernel_for(&like)].spec;
    atomic_fetch_add_explicit(&fits[MSCC_MIN_OF(spec.level, MSCC_FULL)], 1, memory_order_relaxed);
    return spec;
}
