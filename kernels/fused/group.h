/* Several small collectives in one shot. Their blocks lie one after another in the LL slots, and a
 * lane takes words of whichever member they fall in. A rank sends to itself through its slot too,
 * so all of a member's input has been read before any of its output is written.
 *
 * Packets carry their own flags, so a rank whose members depend on each other can run them one by
 * one while its peers run them all at once. */
#pragma once

#include "kernels/args/group.h"
#include "kernels/protocol/finish.h"
#include "kernels/protocol/ll.h"

/* The member in whose place byte `at` of a slot lies. */
MSCC_FN const mscc_group_member *mscc_member_at(const mscc_group_table *table, uint32_t at) {
    uint32_t index = 0;
    MSCC_UNROLLED
    for (uint32_t leap = MSCC_MOST_MEMBERS / 2; leap != 0; leap /= 2) {
        if (table->member[index + leap].start <= at) index += leap;
    }
    return &table->member[index];
}

MSCC_FN void mscc_send_member(const mscc_team *team, const mscc_group_member *member, uint32_t at) {
    const uint32_t bytes = member->bytes, offset = at - member->start,
                   receivers = member->receivers;
    if (offset >= bytes || receivers == 0) return;
    mscc_words words = mscc_repeat(mscc_word_at(team, member->input, bytes, offset));
    if (member->scatters) {
        MSCC_FOR_BATCH (i, team) {
            if (receivers >> i & 1)
                words.of[i] = mscc_word_at(team, member->input + (size_t)i * bytes, bytes, offset);
        }
    }
    mscc_put_words(team, 0, 0, receivers, at, words);
}

MSCC_FN uint64_t mscc_sum_as(const mscc_team *team, int dtype, const mscc_words *words,
                             float scale) {
    float total[4] = {0}, next[4] = {0};
    uint32_t halves[2];
    MSCC_FOR_BATCH (i, team) {
        if (i >= team->call->world) break;
        memcpy(halves, &words->of[i], sizeof halves);
        mscc_widen_words(dtype, next, halves, 2);
        MSCC_UNROLLED
        for (uint32_t j = 0; j < 4; j++) total[j] = i == 0 ? next[j] : total[j] + next[j];
    }
    MSCC_UNROLLED
    for (uint32_t j = 0; j < 4; j++) total[j] *= scale;
    mscc_narrow_words(dtype, halves, total, 2);
    return (uint64_t)halves[1] << 32 | halves[0];
}

MSCC_FN void mscc_receive_member(mscc_team *team, const mscc_group_member *member, uint32_t at) {
    const uint32_t bytes = member->bytes, offset = at - member->start, senders = member->senders;
    if (offset >= bytes || senders == 0 || team->failed) return;
    const mscc_words words = mscc_get_words(team, 0, 0, senders, at, 0);
    uint64_t result = 0;
    if (member->gathers) {
        MSCC_FOR_BATCH (i, team) {
            if (senders >> i & 1)
                mscc_set_word(team, member->output + (size_t)i * bytes, bytes, offset, words.of[i]);
        }
        return;
    }
    if (member->sums) {
        const float scale = member->is_mean ? team->call->scale : 1;
        result = member->dtype == MSCC_BFLOAT16  ? mscc_sum_as(team, MSCC_BFLOAT16, &words, scale)
                 : member->dtype == MSCC_FLOAT16 ? mscc_sum_as(team, MSCC_FLOAT16, &words, scale)
                                                 : mscc_sum_as(team, MSCC_FLOAT32, &words, scale);
    } else {
        MSCC_FOR_BATCH (i, team) result |= words.of[i];
    }
    mscc_set_word(team, member->output, bytes, offset, result);
}

MSCC_COLD void mscc_fill_members(mscc_team team, const mscc_group_table *table) {
    MSCC_FOR_WORDS (at, &team, team.call->packet_bytes) {
        const mscc_group_member *member = mscc_member_at(table, at);
        const uint32_t bytes = member->bytes, offset = at - member->start;
        if (offset >= bytes || member->senders == 0 || member->nan == 0) continue;
        for (size_t i = 0; i < (member->gathers ? team.call->world : 1u); i++)
            mscc_set_word(&team, member->output + i * bytes, bytes, offset,
                          member->nan * 0x0101010101010101u);
    }
}

MSCC_COLD bool mscc_run_members_in_turn(mscc_team team, const mscc_group_table *table) {
    for (uint32_t index = 0; index < table->count && mscc_sync(&team); index++) {
        const mscc_group_member *member = &table->member[index];
        const uint32_t words = (member->bytes + 7) / 8;
        MSCC_FOR_LANES (i, words) mscc_send_member(&team, member, member->start + 8 * i);
        mscc_notify(team.call, member->receivers);
        mscc_sync(&team);
        MSCC_FOR_LANES (i, words) mscc_receive_member(&team, member, member->start + 8 * i);
    }
    return !team.failed;
}

MSCC_FN void mscc_run_group(mscc_team *team, const mscc_group_table *table) {
    const mscc_header_extras plain = {false, false, false};
    const uint32_t bytes = table->in_turn ? 0 : team->call->packet_bytes,
                   first = mscc_first_word(team);
    const mscc_group_member *of_first = mscc_member_at(table, first);
    mscc_await_stream();
    if (mscc_enter(team, mscc_claim_epoch(team, false))) {
        if (mscc_sends_header(team)) mscc_send_header(team, plain, true);
        mscc_announce_start(team);
        MSCC_FOR_WORDS (at, team, bytes)
            mscc_send_member(team, at == first ? of_first : mscc_member_at(table, at), at);
        mscc_wait_headers_and_launch(team, plain);
        MSCC_FOR_WORDS (at, team, bytes)
            mscc_receive_member(team, at == first ? of_first : mscc_member_at(table, at), at);
        if (MSCC_RARELY(table->in_turn)) team->failed = !mscc_run_members_in_turn(*team, table);
    }
    MSCC_FINISH_OR_FILL(team, MSCC_ALGO_ONE_SHOT, mscc_fill_members(*team, table));
}
