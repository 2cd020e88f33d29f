/* Which waits mscc_interrupt ends. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether a wait that began at `since`, as mscc_now counts, should give up now. */
bool mscc_is_interrupted(int64_t since);
