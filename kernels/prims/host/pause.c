/* How a host thread waits for a peer: briefly at full speed, then without holding a core. */
#include <sched.h>

#include "base/system.h"
#include "kernels/prims/host/primitives.h"

enum { SPINS = 64 };
#define YIELD_FOR (MSCC_MS / 2)
#define SLEEP_FOR (20 * MSCC_MS)

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

bool mscc_host_pause(uint32_t *doorbell, mscc_spin *spin) {
    if (spin->spins < SPINS) {
        spin->spins++;
        relax();
        return false;
    }
    const int64_t now = mscc_now();
    if (spin->since == 0) spin->since = now;
    if (now - spin->since < YIELD_FOR) {
        sched_yield();
        return false;
    }
    /* Set the doorbell, let the caller poll once more, then sleep. The sender stores, fences and
     * then reads the doorbell, so either that poll sees the news or the sender sees the doorbell.
     */
    spin->armed = !spin->armed;
    if (spin->armed) {
        __atomic_store_n(doorbell, 1, __ATOMIC_RELAXED);
        mscc_fence();
        return true;
    }
    mscc_futex_wait(doorbell, 1, SLEEP_FOR);
    return false;
}

int64_t mscc_host_time_since(int64_t moment) {
    return mscc_now() - moment;
}

void mscc_host_ring(uint32_t *doorbell) {
    if (__atomic_load_n(doorbell, __ATOMIC_RELAXED) == 0) return;
    __atomic_store_n(doorbell, 0, __ATOMIC_RELAXED);
    mscc_futex_wake(doorbell);
}
