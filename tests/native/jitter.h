/* The random delays that the host primitives call in a build with MSCC_TEST_JITTER. */
#pragma once

#include <sched.h>

#include "base/system.h"
#include "check.h"

static _Thread_local uint64_t jitter_state;

void mscc_test_jitter(void) {
    const uint32_t draw = below(&jitter_state, 2000);
    if (draw == 0) mscc_sleep(MSCC_MS); /* long enough for the others to go to sleep */
    if (draw < 150) sched_yield();
}
