/* A collective over several nodes, as each of its teams runs it.
 *
 * Chunks pass the stages in order. Each stage has some of the teams, which cut its work into tiles,
 * and the last of them to finish a chunk passes it on. A team polls its stages in turn and never
 * waits at one, so any number of teams can run any schedule, and ranks need not agree on a grid.
 * All of a rank's teams must be resident.
 *
 * The node's headers come first. They show that its ranks agree, and have finished their earlier
 * calls, so that their scratch is free. */
#pragma once

#include "kernels/internode/stage_signals.h"
#include "kernels/protocol/finish.h"

/* What all lanes of a team share. */
typedef struct mscc_pipeline_shared {
    uint64_t first_number;           /* of the call's chunks */
    uint32_t next[MSCC_MOST_STAGES]; /* the chunk that this team is at, in each of its stages */
} mscc_pipeline_shared;

/* The oldest chunk that a team has found waiting for peers. Only the control warp knows it. */
typedef struct mscc_blocked {
    uint32_t stage, chunk, missing;
} mscc_blocked;

MSCC_FN bool mscc_serves(const mscc_team *team, const mscc_pipeline_stage *stage) {
    return team->index - stage->first_team < stage->teams;
}

MSCC_FN mscc_pipeline_step mscc_next_step(const mscc_pipeline *pipeline,
                                          const mscc_pipeline_shared *shared, uint32_t index) {
    const mscc_pipeline_step step = {pipeline, &pipeline->schedule.stage[index],
                                     shared->next[index],
                                     shared->first_number + shared->next[index]};
    return step;
}

/* The chunks that have passed a stage. */
MSCC_FN uint32_t mscc_passed(const mscc_pipeline *pipeline, const mscc_pipeline_shared *shared,
                             uint32_t index) {
    if (pipeline->call.teams == 1) return shared->next[index];
    return (uint32_t)mscc_load_acquire(&pipeline->net.state->done[index]);
}

MSCC_FN uint32_t mscc_retired(const mscc_pipeline *pipeline, const mscc_pipeline_shared *shared) {
    return mscc_passed(pipeline, shared, pipeline->schedule.stages - 1u);
}

/* Whether this rank has done all that comes before the team's next step at a stage. */
MSCC_FN bool mscc_is_due(const mscc_pipeline *pipeline, const mscc_pipeline_shared *shared,
                         uint32_t index) {
    const uint32_t chunk = shared->next[index], in_flight = pipeline->geometry.in_flight;
    if (index != 0 && mscc_passed(pipeline, shared, index - 1) <= chunk) return false;
    return pipeline->schedule.stage[index].kind != MSCC_TAKE_INPUT || chunk < in_flight ||
           mscc_retired(pipeline, shared) > chunk - in_flight;
}

/* True, on all lanes, if the team can take its next step at a stage. */
MSCC_FN bool mscc_can_step(mscc_team *team, const mscc_pipeline *pipeline,
                           const mscc_pipeline_shared *shared, uint32_t index,
                           mscc_blocked *blocked) {
    const mscc_pipeline_step step = mscc_next_step(pipeline, shared, index);
    if (index != 0 && mscc_serves(team, step.stage - 1) && shared->next[index - 1] <= step.chunk)
        return false;
    bool waits = false;
    if (mscc_in_control_warp()) {
        const bool is_due = mscc_is_due(pipeline, shared, index);
        const uint32_t missing = mscc_sum_over_peers(is_due ? mscc_poll_step(team, step) : 0);
        const mscc_blocked now = {index, step.chunk, missing};
        if (missing != 0 && (blocked->missing == 0 || step.chunk < blocked->chunk)) *blocked = now;
        waits = !is_due || missing != 0;
    }
    return !mscc_any(waits || team->failed);
}

/* For one lane. Every team has a stage, and all stages are over, so no team reads any of this. */
MSCC_FN void mscc_close_pipeline(const mscc_pipeline *pipeline, uint64_t next_number) {
    mscc_net_state *state = pipeline->net.state;
    mscc_store_relaxed(&state->chunks, next_number);
    for (uint32_t i = 0; pipeline->call.teams > 1 && i < pipeline->schedule.stages; i++)
        mscc_store_relaxed(&state->done[i], 0);
    mscc_release_list(state);
}

/* Follows a team's work on a step. Each team takes a stage's chunks in order, and the last through
 * one chunk has its own tile of the next still to do, so they are passed on in order too. */
MSCC_FN void mscc_end_step(const mscc_team *team, mscc_pipeline_shared *shared, uint32_t index,
                           mscc_pipeline_step step) {
    const mscc_pipeline *pipeline = step.pipeline;
    mscc_net_state *state = pipeline->net.state;
    if (mscc_lane() == 0) shared->next[index] = step.chunk + 1;
    if (!mscc_is_last_through(&state->through[index][step.chunk % MSCC_MOST_IN_FLIGHT],
                              step.stage->teams)) {
        return;
    }
    mscc_signal_step(team, step);
    if (step.stage->kind == MSCC_TAKE_RESULT && step.chunk + 1 == pipeline->schedule.chunks) {
        if (mscc_lane() == 0) mscc_close_pipeline(pipeline, step.number + 1);
    } else if (pipeline->call.teams > 1) {
        mscc_any(false); /* another team's next posts must follow ours */
        if (mscc_lane() != 0) return;
        mscc_add_ordered(&state->done[index], 1);
        mscc_notify(team->call, mscc_self(team->call));
    }
}

/* For one lane of the control warp, when none of the team's stages could go on. Only the wait of
 * the rank's oldest chunk is reported: it is at one stage, and no later chunk holds it up. */
MSCC_FN void mscc_idle_in_pipeline(mscc_team *team, const mscc_pipeline *pipeline,
                                   const mscc_pipeline_shared *shared, mscc_blocked blocked,
                                   mscc_idle *idle) {
    const mscc_pipeline_stage *stage = &pipeline->schedule.stage[blocked.stage];
    const bool looks = mscc_port_pause(&pipeline->net.port, team->call->own.scratch, &idle->spin);
    const uint64_t waited = mscc_time_idle(idle);
    if (!looks && waited == 0) return;
    const uint32_t missing = blocked.chunk == mscc_retired(pipeline, shared) ? blocked.missing : 0;
    if (missing == 0 || stage->kind != MSCC_EXCHANGE) {
        if (team->index == stage->first_team) mscc_time_wait(team->call, missing, (int64_t)waited);
        if (looks) mscc_may_wait_on(team, &idle->spin, missing);
        return;
    }
    const mscc_partners members = mscc_members_of(pipeline, stage);
    mscc_time_partners(members, missing, waited);
    if (!looks) return;
    idle->partners_gone =
        mscc_look_for_partners(members, mscc_number(team), missing, idle->partners_gone);
    team->failed |= idle->partners_gone == MSCC_GIVE_UP;
}

MSCC_FN void mscc_run_stages(mscc_team *team, const mscc_pipeline *pipeline,
                             mscc_pipeline_shared *shared) {
    const mscc_pipeline_schedule *schedule = &pipeline->schedule;
    mscc_idle idle = mscc_new_idle();
    for (bool is_over = false; mscc_sync(team) && !is_over;) {
        mscc_blocked blocked = {0, 0, 0};
        bool moved = false;
        is_over = true;
        MSCC_ROLLED
        for (uint32_t index = 0; index < schedule->stages; index++) {
            const mscc_pipeline_step step = mscc_next_step(pipeline, shared, index);
            if (!mscc_serves(team, step.stage) || step.chunk == schedule->chunks) continue;
            const bool steps = mscc_can_step(team, pipeline, shared, index, &blocked);
            is_over &= step.chunk + steps == schedule->chunks;
            if (!steps) continue;
            mscc_work_on_step(team, step);
            mscc_end_step(team, shared, index, step);
            moved = true;
        }
        if (moved) {
            idle = mscc_new_idle();
        } else if (mscc_lane() == mscc_lanes() - 1) {
            mscc_idle_in_pipeline(team, pipeline, shared, blocked, &idle);
        }
    }
}

/* Any team may write to any part of the output until it ends, so one waits for the rest. */
MSCC_COLD void mscc_fill_nan_pipeline(mscc_team team, const mscc_pipeline *pipeline) {
    if (!mscc_any_apart(mscc_lane() == 0 && mscc_outwait_teams(&team))) return;
    if (pipeline->call.nan != 0) {
        mscc_fill_buffer(&pipeline->schedule.buffer[MSCC_OUTPUT_SIDE].user, pipeline->net.state,
                         pipeline->geometry.ranks, pipeline->call.nan);
    }
    mscc_any_apart(false);
    if (mscc_lane() == 0) mscc_release_list(pipeline->net.state);
}

MSCC_FN void mscc_begin_stages(const mscc_pipeline *pipeline, mscc_pipeline_shared *shared) {
    MSCC_FOR_LANES (index, MSCC_MOST_STAGES) shared->next[index] = 0;
    if (mscc_lane() == 0) shared->first_number = mscc_load_relaxed(&pipeline->net.state->chunks);
}

MSCC_FN void mscc_run_pipeline(mscc_team *team, const mscc_pipeline *pipeline,
                               mscc_pipeline_shared *shared) {
    const mscc_header_extras extras = {false, false, team->call->reduction == MSCC_PREMUL_SUM};
    const mscc_epoch epoch = mscc_claim_epoch(team, false);
    mscc_begin_stages(pipeline, shared);
    if (mscc_enter(team, epoch)) {
        if (mscc_sends_header(team)) mscc_send_header(team, extras, false);
        mscc_wait_headers(team, extras);
        mscc_run_stages(team, pipeline, shared);
    }
    MSCC_FINISH_OR_FILL(team, MSCC_ALGO_STAGED, mscc_fill_nan_pipeline(*team, pipeline));
}
