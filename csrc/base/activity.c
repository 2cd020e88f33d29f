#include "base/activity.h"

#include "base/system.h"

/* Threads take the entries in turn. Two that share one only put each other's timeouts off. */
mscc_activity *mscc_own_activity(void) {
    static mscc_activity table[1024];
    static atomic_uint taken;
    static _Thread_local mscc_activity *own;
    if (!own) own = &table[taken++ % MSCC_COUNT(table)];
    return own;
}

void mscc_note_activity(int64_t now) {
    atomic_store_explicit(&mscc_own_activity()->at, now, memory_order_relaxed);
}

void mscc_note_progress(void) {
    mscc_note_activity(mscc_roughly_now());
}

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
