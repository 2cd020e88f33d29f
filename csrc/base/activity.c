#include "base/activity.h"

#include "base/system.h"

/* Threads take the entries in turn. Two that share one only put each other's timeouts off. */
static mscc_activity *own_entry(void) {
    static mscc_activity table[1024];
    static atomic_uint taken;
    static _Thread_local mscc_activity *own;
    if (!own) own = &table[taken++ % MSCC_COUNT(table)];
    return own;
}

const mscc_activity *mscc_own_activity(void) {
    return own_entry();
}

void mscc_note_activity(int64_t now) {
    atomic_store_explicit(&own_entry()->at, now, memory_order_relaxed);
}

void mscc_note_progress(void) {
    mscc_note_activity(mscc_roughly_now());
}
