/* A sum in one shot or two in which a lane has a single word. Such a call's time goes into its
 * instructions, so this is one straight line, with none of the general form's loops and tests. */
#pragma once

#include "kernels/protocol/ll.h"

/* The ranks whose words go through an inbox: all, or of two ranks the other. */
MSCC_FN uint32_t mscc_trader(const mscc_team *team, uint32_t i) {
    return mscc_loops_back(team) ? i : team->call->rank ^ 1u;
}

#define MSCC_FOR_TRADERS(i, team) \
    MSCC_UNROLLED                 \
    for (uint32_t i = 0; (i) < (mscc_loops_back(team) ? (team)->shape.ranks : 1); (i)++)

/* What goes to each trader. Of two ranks, this one's own term follows. */
MSCC_FN mscc_words mscc_read_terms(const mscc_team *team, uint32_t at) {
    const mscc_call *call = team->call;
    mscc_words words = mscc_repeat(0);
    MSCC_FOR_TRADERS (i, team) {
        words.of[i] = mscc_read_word(call->route[mscc_trader(team, i)].send + at, 8, true);
    }
    if (!mscc_loops_back(team)) words.of[1] = mscc_read_word(call->own.send + at, 8, true);
    return words;
}

/* How often a lane looks before it turns to a general wait, which is out of line. */
enum { MSCC_BRIEF_LOOKS = 16 };

/* False if the lane gives up. */
MSCC_COLD bool mscc_await_traders(mscc_team team, uint32_t shot, uint32_t at) {
    mscc_patience patience = mscc_new_patience();
    uint32_t missing = mscc_by_inbox(&team, mscc_everyone(team.call));
    do {
        MSCC_FOR_RANKS (sender, missing) {
            if (mscc_pair_has(mscc_pair_load(mscc_inbox(&team, sender, shot, at)), team.flag))
                missing &= ~(1u << sender);
        }
    } while (missing != 0 && mscc_keep_waiting(&team, &patience, missing));
    return !team.failed;
}

/* Puts a word to each trader, and replaces it by that trader's, unless the lane gives up. */
MSCC_FN mscc_words mscc_trade_words(mscc_team *team, uint32_t shot, uint32_t at, mscc_words words) {
    MSCC_FOR_TRADERS (i, team) {
        mscc_pair_store(mscc_outbox(team, mscc_trader(team, i), shot, at),
                        mscc_pair_of(words.of[i], team->flag));
    }
    MSCC_ROLLED
    for (uint32_t looks = 1;; looks++) {
        mscc_pair pairs[MSCC_WIDEST_BATCH];
        uint32_t lacks = 0;
        MSCC_FOR_TRADERS (i, team)
            pairs[i] = mscc_pair_load(mscc_inbox(team, mscc_trader(team, i), shot, at));
        MSCC_FOR_TRADERS (i, team) lacks |= mscc_pair_lacks(pairs[i], team->flag);
        if ((lacks == 0) | team->failed) {
            MSCC_FOR_TRADERS (i, team) words.of[i] = mscc_pair_data(pairs[i]);
            return words;
        }
        if (MSCC_RARELY(looks == MSCC_BRIEF_LOOKS))
            team->failed = !mscc_await_traders(*team, shot, at);
    }
}

MSCC_FN void mscc_sum_briefly(mscc_team *team, uint32_t at, mscc_words terms) {
    const mscc_call *call = team->call;
    const uint64_t sum = mscc_sum_words(team, mscc_trade_words(team, 0, at, terms));
    const bool relay = call->pattern == MSCC_RELAY;
    if (team->failed) return;
    if (!relay || !mscc_loops_back(team)) mscc_write_word(call->own.recv + at, sum, 8, true);
    if (!relay) return;
    const mscc_words sums = mscc_trade_words(team, 1, at, mscc_repeat(sum));
    if (team->failed) return;
    MSCC_FOR_TRADERS (i, team) {
        mscc_write_word(call->route[mscc_trader(team, i)].recv + at, sums.of[i], 8, true);
    }
}

/* Gives the obstacles, with `failed` in place of MSCC_UNMAPPED. */
MSCC_COLD uint32_t mscc_hear_at_length(mscc_team team) {
    const mscc_form plain = {false, false, false};
    return mscc_hear_obstacles(&team, plain, true) / MSCC_UNSTARTED * MSCC_UNSTARTED + team.failed;
}

/* For the greeters, who hold up the team if they take longer than the data. They look a few times
 * for the very greetings that they expect, and leave all else to mscc_hear. A lone team is over
 * before an invitation could help. */
MSCC_FN void mscc_greet_briefly(mscc_team *team) {
    const mscc_call *call = team->call;
    const mscc_form plain = {false, false, false};
    const bool invites = call->teams > 1;
    const uint64_t own_kind = call->signature.kind | MSCC_OFFERS;
    if (mscc_greets(team)) mscc_greet(team, plain, true);
    if (invites) mscc_announce_start(team);
    uint32_t obstacles = 0;
    MSCC_FOR_PEERS (peer, team) {
        mscc_pair start = mscc_pair_of(0, team->flag);
        MSCC_ROLLED
        for (uint32_t looks = 1;; looks++) {
            const mscc_pair kind = mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_KIND));
            const mscc_pair count = mscc_pair_load(mscc_field(team, peer, MSCC_SAYS_COUNT));
            mscc_pair_load_if(invites, mscc_field(team, peer, MSCC_SAYS_STARTED), &start);
            const uint64_t differs = (mscc_pair_data(kind) ^ own_kind) |
                                     (mscc_pair_data(count) ^ call->signature.count) |
                                     mscc_pair_lacks(kind, team->flag) |
                                     mscc_pair_lacks(count, team->flag) |
                                     (mscc_flag_of(start.low) ^ team->flag);
            if (differs == 0) break;
            if (MSCC_USUALLY(looks < MSCC_BRIEF_LOOKS)) continue;
            obstacles = mscc_hear_at_length(*team);
            team->failed = obstacles % MSCC_UNSTARTED;
            break;
        }
    }
    if (invites) mscc_invite(team, obstacles);
}
