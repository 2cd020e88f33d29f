#include "base/interrupt.h"

#include "base/system.h"

/* A healthy job is nearly always in some short wait, and its groups should survive. */
#define GRACE (100 * MSCC_MS)

/* The first of a burst: a key that is held down must not put the end off. */
static _Atomic int64_t interrupted_at;

void mscc_interrupt(void) {
    const int64_t now = mscc_now();
    if (now - interrupted_at > 3 * GRACE) interrupted_at = now;
}

bool mscc_is_interrupted(int64_t since) {
    const int64_t at = interrupted_at;
    return since < at && mscc_now() - at >= GRACE;
}
