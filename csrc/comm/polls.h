/* A program may poll a receive now and then as it works, for a message that need never come, or in
 * a loop because it needs it. That matters once the sender has left in good order. */
#pragma once

#include <stdatomic.h>

#include "control/flight_recorder.h"

typedef struct mscc_polls {
    _Atomic uint64_t in_a_row, calls; /* polls; this process's call count before the first */
} mscc_polls;

/* Counts a poll. True after so many with no call in between that they count as a wait. */
static inline bool mscc_polls_are_a_wait(mscc_polls *polls, const mscc_flight_recorder *recorder) {
    enum { MOST_IN_A_ROW = 25 };
    const uint64_t calls = __atomic_load_n(&recorder->written, __ATOMIC_RELAXED);
    if (atomic_exchange(&polls->calls, calls) != calls) polls->in_a_row = 0;
    return ++polls->in_a_row > MOST_IN_A_ROW;
}
