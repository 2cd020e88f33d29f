/* Turns a proved plan into each rank's bytecode. It merges neighbouring steps that can run side by
 * side, and puts a barrier only before a step that needs what other lanes have done. */
#pragma once

#include "plans/plan.h"

mscc_status mscc_schedule_lower(mscc_schedule *schedule);

/* What a kernel needs the code for: a mask of MSCC_HAS_WORDS and the like. */
uint32_t mscc_schedule_needs(const mscc_schedule *schedule);
