/* What lengthens or ends a wait: a thread that still calls the library is not blocked, so its
 * pending transfers do not time out; and mscc_interrupt ends the waits that are under way. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct mscc_activity {
    _Alignas(64) _Atomic int64_t at;
} mscc_activity;

/* This thread's. Any thread may read it, also after this one has ended. */
mscc_activity *mscc_own_activity(void);

void mscc_note_activity(int64_t now);

/* Whether a wait that began at `since`, as mscc_now counts, should give up now. */
bool mscc_is_interrupted(int64_t since);
