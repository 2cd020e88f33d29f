/* The plans that this process has loaded. They stay for good, since a graph or a queued call may
 * outlive whatever loaded them; the same plan is kept once. */
#pragma once

#include "plans/plan.h"

/* Reads, proves and lowers. The result must be freed even after a failure. */
mscc_status mscc_schedule_compile(const mscc_json *root, mscc_schedule *schedule);

mscc_status mscc_schedule_load(const char *path, const mscc_schedule **schedule);

/* NULL unless the algorithm is a plan. */
const mscc_schedule *mscc_schedule_of(const mscc_algorithm *algorithm);
