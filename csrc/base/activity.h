/* When a thread last called the library. One that still does is not blocked, so the transfers that
 * it has left pending do not time out. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef struct mscc_activity {
    _Alignas(64) _Atomic int64_t at;
} mscc_activity;

/* This thread's. Any thread may read it, also after this one has ended. */
const mscc_activity *mscc_own_activity(void);

void mscc_note_activity(int64_t now);
