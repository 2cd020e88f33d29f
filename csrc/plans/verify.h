/* Proves a plan by running it on symbols, once with separate buffers and once in place.
 *
 * Each thread has a vector clock, which only a wait advances for other threads: packets carry their
 * own data, and order nothing else. The nth wait takes the nth signal, so every execution has the
 * same order of events, and one run finds any deadlock and any race.
 *
 * The run has one pass more than there are sets of scratch, so that a set is used again. All passes
 * are alike, so that covers any number of them, and calls that follow each other with no
 * barrier. */
#pragma once

#include "plans/plan.h"

/* `root` is the location for an error that belongs to no step. */
mscc_status mscc_schedule_prove(mscc_schedule *schedule, const mscc_json *root);
