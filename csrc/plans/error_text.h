/* How messages name the parts of a plan. */
#pragma once

#include "base/text.h"
#include "plans/plan.h"

#define MSCC_PHRASE MSCC_TEXT(400)

/* "step 3 of rank 1 (a wait, at ring.py:12)", "scratch[2] of rank 0" and "2+2". */
const char *mscc_say_step(mscc_text *text, const mscc_schedule *schedule, const mscc_step *step);
const char *mscc_say_chunk(mscc_text *text, mscc_chunk chunk);
const char *mscc_say_node_sizes(mscc_text *text, const mscc_node_sizes *sizes);

/* The message goes on from the step's name. */
#define mscc_reject(schedule, step, format, ...)                                             \
    mscc_json_fail((step)->origin, "%s " format, mscc_say_step(MSCC_PHRASE, schedule, step), \
                   ##__VA_ARGS__)
