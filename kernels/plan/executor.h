/* A plan, as each of its teams runs it on either engine. It enters, sends the header and finishes
 * as any collective does, and in between runs its bytecode once for each of its tiles.
 *
 * Bytecode that uses scratch waits for the headers first, so peers have finished their previous
 * call before it touches any. Packets use the two LL buffers. The passes of one call have been
 * proved not to race with each other (plans/verify.h). */
#pragma once

#include "kernels/plan/ll_steps.h"
#include "kernels/plan/signal_steps.h"
#include "kernels/protocol/finish.h"

MSCC_FN void mscc_move_ranges(const mscc_run_of_plan *run, const mscc_operand *from,
                              uint32_t count) {
    MSCC_FOR_WARP_GROUPS (group, (1u << count) - 1) {
        const mscc_operand *source = &from[group.peer], *target = &from[count + group.peer];
        const mscc_cache_hint hint =
            MSCC_KIND_OF(target->word) == MSCC_A_SCRATCH   ? MSCC_INTO_STAGING
            : MSCC_KIND_OF(source->word) == MSCC_A_SCRATCH ? MSCC_OUT_OF_STAGING
                                                           : MSCC_UNSTAGED;
        mscc_copy(group, mscc_range_at(run, target), mscc_range_at(run, source),
                  mscc_range_bytes(run, target), hint);
    }
}

MSCC_FN void mscc_combine_ranges(const mscc_team *team, const mscc_run_of_plan *run,
                                 const mscc_operand *step, uint32_t sources, uint32_t targets) {
    const mscc_operand *from = step + 1, *to = from + sources;
    mscc_list spare, *list = mscc_open_list(&spare);
    MSCC_FOR_ENTRIES (i, sources + targets) {
        char *at = mscc_range_at(run, &from[i]);
        if (i < sources) {
            list->from[i] = at;
        } else {
            list->to[i - sources] = at;
        }
    }
    const mscc_listed listed = {sources, targets,
                                step->word & MSCC_COMPLETES ? run->plan->ranks : 1u,
                                MSCC_KIND_OF(to->word) == MSCC_AN_OUTPUT};
    mscc_combine_list(team, list, listed, mscc_range_bytes(run, to));
}

MSCC_FN void mscc_take_word_step(mscc_team *team, const mscc_operand *step, mscc_early_word ahead) {
    const uint32_t action = MSCC_HIGH_OF(step->word), sources = MSCC_BYTE_OF(step->word, 2);
    if (action == MSCC_FANS_WORDS) {
        mscc_fan_words(team, step, ahead);
    } else if (action == MSCC_SUMS_WORDS && team->spec.work != MSCC_ANY_WORK) {
        mscc_add_words(team, step);
    } else if (action == MSCC_SCATTERS_WORDS) {
        mscc_scatter_words(team, step + 1, sources);
    } else {
        mscc_collect_words(team, step + 1, sources);
    }
    mscc_notify(team->call, mscc_everyone(team->call));
}

MSCC_FN void mscc_take_range_step(mscc_team *team, const mscc_run_of_plan *run,
                                  const mscc_operand *step, bool reaches_net) {
    const uint32_t action = MSCC_HIGH_OF(step->word), sources = MSCC_BYTE_OF(step->word, 2);
    if (action == MSCC_MOVES_RANGES) return mscc_move_ranges(run, step + 1, sources);
    if (action == MSCC_COMBINES_RANGES)
        return mscc_combine_ranges(team, run, step, sources, MSCC_BYTE_OF(step->word, 3));
    if (!mscc_in_control_warp()) return;
    if (action == MSCC_SIGNALS) return mscc_send_signals(team, run, step + 1, sources, reaches_net);
    if (action == MSCC_WAITS) return mscc_await_signals(team, run, step + 1, sources, reaches_net);
    if (reaches_net) mscc_post_puts(run, step + 1, sources);
}

/* A lane that has given up leaves out the steps on words, and tells the others at the next sync. */
MSCC_FN void mscc_run_pass(mscc_team *team, const mscc_run_of_plan *run, uint32_t has,
                           mscc_early_word ahead) {
    const mscc_header_extras plain = {false, false, false};
    MSCC_ROLLED
    for (uint32_t next = 0; next < run->length;) {
        const mscc_operand *step = &run->table[next];
        const uint32_t word = step->word, action = MSCC_HIGH_OF(word);
        if ((has & MSCC_HAS_RANGES) && (word & MSCC_AFTER_SYNC) && !mscc_sync(team)) return;
        if (action == MSCC_WAITS_HEADERS) {
            if (has == MSCC_HAS_WORDS) {
                mscc_wait_headers_and_launch(team, plain);
            } else if (run->pass == 0) {
                mscc_wait_headers(team, plain);
            }
        } else if ((has & MSCC_HAS_WORDS) && (has == MSCC_HAS_WORDS || action <= MSCC_SUMS_WORDS)) {
            if (!team->failed) mscc_take_word_step(team, step, ahead);
        } else {
            mscc_take_range_step(team, run, step,
                                 (has & MSCC_HAS_PORT) && run->plan->net.access.state);
        }
        ahead.is_read = false;
        next += 1 + MSCC_BYTE_OF(word, 2) + MSCC_BYTE_OF(word, 3);
    }
}

MSCC_COLD void mscc_fill_nan_plan(const mscc_plan_call *plan, uint32_t copy) {
    const uint32_t blocks = plan->output_block != 0 ? plan->ranks : 1;
    for (uint32_t i = 0; plan->nan != 0 && i < blocks * plan->chunks; i++) {
        const uint32_t position = i % plan->chunks;
        const uint64_t chunk = i / plan->chunks * plan->output_block + position * plan->chunk;
        for (uint64_t at = (uint64_t)copy * plan->call.tile;
             mscc_tile_bytes(plan, position, at) != 0; at += plan->call.stride) {
            mscc_fill(plan->output + chunk + at, plan->nan, mscc_tile_bytes(plan, position, at));
        }
    }
}

/* Follows mscc_lay_out_bytecode. */
MSCC_FN void mscc_run_plan(mscc_team *team, mscc_run_of_plan run, uint32_t has) {
    const mscc_plan_call *plan = run.plan;
    const mscc_header_extras plain = {false, false, false};
    const bool pre_entered = has != MSCC_HAS_WORDS && plan->call.pre_entered;
    const mscc_epoch epoch = mscc_claim_epoch(team, pre_entered);
    const uint32_t first = (uint32_t)run.at + mscc_lane() * 8;
    mscc_early_word ahead = {has == MSCC_HAS_WORDS && plan->ahead, 0};
    if (ahead.is_read && first < plan->ahead_bytes)
        ahead.word = mscc_word_at(team, plan->ahead, 0, first);
    if (mscc_enter(team, epoch)) {
        if (mscc_sends_header(team) && !pre_entered) mscc_send_header(team, plain, true);
        if (has == MSCC_HAS_WORDS) mscc_announce_start(team);
        do {
            mscc_run_pass(team, &run, has, ahead);
            run.pass++;
            run.at += plan->call.stride;
        } while (has != MSCC_HAS_WORDS && run.at < plan->chunk && mscc_sync(team));
        if ((has & MSCC_HAS_PORT) && plan->net.access.state) mscc_close_port(team, &run);
    }
    mscc_finish(team, MSCC_ALGO_PLAN);
    if (MSCC_RARELY(team->failed)) mscc_fill_nan_plan(plan, run.copy);
}
