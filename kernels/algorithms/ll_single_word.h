/* A sum in one shot or two in which a lane has a single word. Such a call's time goes into its
 * instructions, so this is one straight line, with none of the general form's loops and tests. */
#pragma once

#include "kernels/protocol/ll.h"

/* The ranks whose words go through an LL slot: all, or of two ranks the other. */
MSCC_FN uint32_t mscc_other_rank(const mscc_team *team, uint32_t i) {
    return mscc_loops_back(team) ? i : team->call->rank ^ 1u;
}

#define MSCC_FOR_OTHERS(i, team) \
    MSCC_UNROLLED                \
    for (uint32_t i = 0; (i) < (mscc_loops_back(team) ? (team)->spec.ranks : 1); (i)++)

/* What goes to each peer. With two ranks, this one's own term follows. */
MSCC_FN mscc_words mscc_read_terms(const mscc_team *team, uint32_t at) {
    const mscc_call *call = team->call;
    mscc_words words = mscc_repeat(0);
    MSCC_FOR_OTHERS (i, team) {
        words.of[i] = mscc_read_word(call->route[mscc_other_rank(team, i)].send + at, 8, true);
    }
    if (!mscc_loops_back(team)) words.of[1] = mscc_read_word(call->own.send + at, 8, true);
    return words;
}

/* How often a lane polls before it falls back to a general wait, which is out of line. */
enum { MSCC_SINGLE_WORD_POLLS = 16 };

/* False if the lane gives up. */
MSCC_COLD bool mscc_await_others(mscc_team team, uint32_t shot, uint32_t at) {
    mscc_get_words(&team, shot, 0, mscc_by_ll_slot(&team, mscc_everyone(team.call)), at, 0);
    return !team.failed;
}

/* Sends a word to each peer, and replaces it by that peer's, unless the lane gives up. */
MSCC_FN mscc_words mscc_exchange_words(mscc_team *team, uint32_t shot, uint32_t at,
                                       mscc_words words) {
    MSCC_FOR_OTHERS (i, team) {
        mscc_ll16_store(mscc_outbox(team, mscc_other_rank(team, i), shot, at),
                        mscc_ll16_of(words.of[i], team->flag));
    }
    MSCC_ROLLED
    for (uint32_t looks = 1;; looks++) {
        mscc_ll16 packets[MSCC_WIDEST_BATCH];
        uint32_t lacks = 0;
        MSCC_FOR_OTHERS (i, team)
            packets[i] = mscc_ll16_load(mscc_ll_slot(team, mscc_other_rank(team, i), shot, at));
        MSCC_FOR_OTHERS (i, team) lacks |= mscc_ll16_lacks(packets[i], team->flag);
        if ((lacks == 0) | team->failed) {
            MSCC_FOR_OTHERS (i, team) words.of[i] = mscc_ll16_data(packets[i]);
            return words;
        }
        if (MSCC_RARELY(looks == MSCC_SINGLE_WORD_POLLS))
            team->failed = !mscc_await_others(*team, shot, at);
    }
}

MSCC_FN void mscc_sum_single_word(mscc_team *team, uint32_t at, mscc_words terms) {
    const mscc_call *call = team->call;
    const uint64_t sum = mscc_sum_words(team, mscc_exchange_words(team, 0, at, terms));
    const bool rsag = call->pattern == MSCC_RSAG;
    if (team->failed) return;
    if (!rsag || !mscc_loops_back(team)) mscc_write_word(call->own.recv + at, sum, 8, true);
    if (!rsag) return;
    const mscc_words sums = mscc_exchange_words(team, 1, at, mscc_repeat(sum));
    if (team->failed) return;
    MSCC_FOR_OTHERS (i, team) {
        mscc_write_word(call->route[mscc_other_rank(team, i)].recv + at, sums.of[i], 8, true);
    }
}

/* Gives the peer flags, with `failed` in place of MSCC_UNMAPPED. */
MSCC_COLD uint32_t mscc_wait_headers_slow(mscc_team team) {
    const mscc_header_extras plain = {false, false, false};
    return mscc_wait_peer_flags(&team, plain, true) / MSCC_UNSTARTED * MSCC_UNSTARTED + team.failed;
}

/* For the control warp, which delays the team if it takes longer than the data. It polls a few
 * times for exactly the headers that it expects, and leaves all else to mscc_wait_headers_slow. A
 * lone team finishes before an early launch of dependents could help. */
MSCC_FN void mscc_single_word_headers(mscc_team *team) {
    const mscc_call *call = team->call;
    const mscc_header_extras plain = {false, false, false};
    const bool uses_pdl = call->teams > 1, awaits_starts = uses_pdl & call->announces;
    const uint64_t own_kind = call->signature.kind | MSCC_ALL_MAPPED;
    if (mscc_sends_header(team)) mscc_send_header(team, plain, true);
    if (uses_pdl) mscc_announce_start(team);
    uint32_t peer_flags = 0;
    MSCC_FOR_PEERS (peer, team) {
        mscc_ll16 start = mscc_ll16_of(0, team->flag);
        MSCC_ROLLED
        for (uint32_t looks = 1;; looks++) {
            const mscc_ll16 kind = mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_KIND));
            const mscc_ll16 count = mscc_ll16_load(mscc_field(team, peer, MSCC_HDR_COUNT));
            mscc_ll16_load_if(awaits_starts, mscc_field(team, peer, MSCC_HDR_STARTED), &start);
            const uint64_t differs = (mscc_ll16_data(kind) ^ own_kind) |
                                     (mscc_ll16_data(count) ^ call->signature.count) |
                                     mscc_ll16_lacks(kind, team->flag) |
                                     mscc_ll16_lacks(count, team->flag) |
                                     (mscc_flag_of(start.low) ^ team->flag);
            if (differs == 0) break;
            if (MSCC_USUALLY(looks < MSCC_SINGLE_WORD_POLLS)) continue;
            peer_flags = mscc_wait_headers_slow(*team);
            team->failed = peer_flags % MSCC_UNSTARTED;
            break;
        }
    }
    if (uses_pdl) mscc_allow_dependents(team, peer_flags);
}
