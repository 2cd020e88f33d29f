/* The kernels that keep ranks on one GPU from blocking each other (docs/shared-gpus.md).
 *
 * Without MPS the ranks are time-sliced, and a spinning kernel keeps its slice for
 * milliseconds, whereas a stream memory-op wait yields it. So before each call a kernel that waits
 * for nothing closes this rank's stream barrier, the stream waits on it, and the last rank to
 * arrive opens every rank's barrier.
 *
 * No result depends on a stream barrier. The service thread opens it on every tick, after which the
 * call's kernel waits as usual, under the watchdog. */
#pragma once

#include "kernels/entry/dispatch.h"

/* For one lane. The fences make sure that of two ranks that arrive at once, one sees the other, and
 * that whoever sees an arrival opens that rank's barrier after it was closed. The same goes for an
 * abort. */
MSCC_FN void mscc_arrive_at_barrier(const mscc_call *call, const mscc_stream_barriers *barriers) {
    if (mscc_load_relaxed(&call->state->failed) != 0) return;
    const uint64_t arrived = mscc_load_relaxed(&call->state->left) / MSCC_EPOCH_UNIT + 1;
    mscc_stream_barrier *own = barriers->of[call->rank];
    mscc_store_relaxed(&own->open, 0);
    mscc_store_release(&own->arrived, arrived);
    mscc_fence();
    bool last = true;
    for (uint32_t peer = 0; peer < call->world; peer++) {
        last &= mscc_load_acquire(&barriers->of[peer]->arrived) >= arrived;
    }
    if (mscc_load_relaxed(&call->control->status_block.abort) != 0)
        mscc_store_relaxed(&own->open, 1);
    for (uint32_t peer = 0; last && peer < call->world; peer++) {
        mscc_store_relaxed(&barriers->of[peer]->open, 1);
    }
}

/* The kernel that runs before a stream barrier. */
MSCC_FN void mscc_run_arrival(mscc_team *team, const mscc_stream_barriers *barriers) {
    mscc_await_stream();
    if (team->call->pre_entered && !mscc_post_packets(team))
        mscc_report_refusal(team->call, team->shared->epoch);
    mscc_sync(team);
    if (team->index == 0 && mscc_lane() == 0) mscc_arrive_at_barrier(team->call, barriers);
}

/* Runs before a SIMPLE call that has more teams than may wait for a late peer (see select/grid.h),
 * and waits in their place. It gets a copy of the call that has one team. */
MSCC_FN void mscc_run_pre_barrier(mscc_team *team) {
    if (mscc_open_simple(team, mscc_enter_simple(team, false)))
        mscc_wait_headers(team, mscc_simple_extras(team));
    if (team->failed) mscc_report_refusal(team->call, team->shared->epoch);
}
