/* Two shot, for RSAG: one shot leaves each rank with its slice of the result, and a second one
 * passes the slices on, each word as soon as it is known.
 *
 * Cost: two trips over the link. An all-reduce of B bytes on N ranks sends 4B / N to each peer. */
#pragma once

#include "kernels/algorithms/one_shot.h"

/* Follows mscc_one_shot_send. A reduction in one shot is the same, with no rank to pass it to. */
MSCC_FN void mscc_finish_slices(mscc_team *team) {
    const mscc_call *call = team->call;
    const bool passes_on = (call->targets & ~mscc_self(call)) != 0;
    const uint32_t targets = mscc_by_ll_slot(team, call->targets);
    if (team->spec.work == MSCC_ANY_WORK && call->reduces) {
        mscc_unpack_and_combine(team);
        if (!passes_on || team->failed) return;
    }
    MSCC_FOR_WORDS (at, team, (uint32_t)call->slice) {
        const uint64_t word = mscc_word_of_slice(team, at);
        if (team->failed) return;
        if (!passes_on || !mscc_loops_back(team))
            mscc_set_word(team, call->own.recv, call->slice, at, word);
        if (!passes_on) continue;
        MSCC_FOR_BATCHES (first, team) {
            mscc_put_words(team, 1, first, targets, at, mscc_repeat(word));
        }
    }
    if (!passes_on) return;
    mscc_notify(call, targets);
    mscc_collect_packets(team, 1);
}
