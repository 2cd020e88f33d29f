/* The steps of a plan that have packets. Such a plan has a single pass in a call. A lane has the
 * same words of every operand, so one of these steps follows another without a barrier. The
 * operands of a fan or of a sum hold the same chunk of the message, and so have the same size.
 *
 * A short call's time goes into its instructions, so a step's own word says which of its operands
 * are packets, and no lane looks at their kinds. */
#pragma once

#include "kernels/plan/operands.h"
#include "kernels/protocol/ll.h"

#define MSCC_FOR_WORDS_OF(at, bytes) \
    MSCC_ROLLED                      \
    for (uint32_t at = mscc_lane() * 8; (at) < (bytes); (at) += mscc_lanes() * 8)

MSCC_FN mscc_packet *mscc_packets_at(const mscc_team *team, const mscc_operand *operand,
                                     uint32_t at) {
    return (mscc_packet *)(operand->at + (team->ll_buffer_at + 2 * at));
}

MSCC_FN uint64_t mscc_read_operand(const mscc_team *team, const mscc_operand *source, uint32_t at) {
    return mscc_word_at(team, (const char *)source->at, source->bytes, at);
}

MSCC_FN void mscc_write_operand(const mscc_team *team, const mscc_operand *target, uint32_t at,
                                uint64_t word) {
    mscc_set_word(team, (char *)target->at, target->bytes, at, word);
}

/* Waits for the word at `at` of each LL slot that is among `wanted`, a mask of the first `width`.
 * The other words are 0, and all are worthless if the lane has given up. */
MSCC_FN mscc_words mscc_await_words(mscc_team *team, const mscc_operand *from, uint32_t wanted,
                                    uint32_t width, uint32_t at) {
    mscc_words words = mscc_repeat(0);
    mscc_ll16 packets[MSCC_WIDEST_BATCH];
    MSCC_POLL_PACKETS(team, packets, i, width, 0, wanted & 1u << i,
                      mscc_packets_at(team, &from[i], at), 1u << MSCC_HIGH_OF(from[i].word));
    MSCC_UNROLLED
    for (uint32_t i = 0; i < width; i++) words.of[i] = mscc_ll16_data(packets[i]);
    return words;
}

/* Puts the word at `at` to each outbox that is among `wanted`. */
MSCC_FN void mscc_send_words(const mscc_team *team, const mscc_operand *to, uint32_t wanted,
                             uint32_t at, mscc_words words) {
    MSCC_FOR_BATCH (i, team) {
        mscc_ll16_store_if(wanted & 1u << i, mscc_packets_at(team, &to[i], at),
                           mscc_ll16_of(words.of[i], team->flag));
    }
}

/* To all targets of a fan or of a sum. */
MSCC_FN void mscc_deliver(const mscc_team *team, uint32_t step_word, const mscc_operand *to,
                          uint32_t at, uint64_t word) {
    const uint32_t keeps = (step_word & MSCC_KEEPS) != 0;
    const uint32_t outboxes = (1u << MSCC_BYTE_OF(step_word, 3)) - 1 - keeps;
    if (outboxes != 0) mscc_send_words(team, to, outboxes, at, mscc_repeat(word));
    if (keeps) mscc_write_operand(team, to, at, word);
}

/* This lane's first word of a fan's source, if it has been read early. */
typedef struct mscc_early_word {
    bool is_read;
    uint64_t word;
} mscc_early_word;

MSCC_FN void mscc_fan_words(mscc_team *team, const mscc_operand *step, mscc_early_word ahead) {
    const mscc_operand *from = step + 1;
    MSCC_FOR_WORDS_OF (at, from->bytes) {
        const uint64_t word = ahead.is_read && at < mscc_lanes() * 8 ? ahead.word
                              : MSCC_PLAIN_SOURCE_OF(step->word) != 0
                                  ? mscc_read_operand(team, from, at)
                                  : mscc_await_words(team, from, 1, 1, at).of[0];
        if (team->failed) return;
        mscc_deliver(team, step->word, from + 1, at, word);
    }
}

/* Only in a kernel that is built for a dtype. */
MSCC_FN void mscc_add_words(mscc_team *team, const mscc_operand *step) {
    const uint32_t sources = MSCC_BYTE_OF(step->word, 2), plain = MSCC_PLAIN_SOURCE_OF(step->word);
    const uint32_t ll_slots = (1u << sources) - 1 - (1u << plain >> 1);
    MSCC_FOR_WORDS_OF (at, step[1].bytes) {
        const uint64_t own = plain != 0 ? mscc_read_operand(team, &step[plain], at) : 0;
        mscc_words words = mscc_await_words(team, step + 1, ll_slots, mscc_batch_width(team), at);
        if (team->failed) return;
        MSCC_FOR_BATCH (i, team) words.of[i] = ll_slots >> i & 1 ? words.of[i] : own;
        const float scale = step->word & MSCC_COMPLETES ? team->call->scale : 1;
        mscc_deliver(team, step->word, step + 1 + sources, at,
                     mscc_sum_some(team, words, sources, scale));
    }
}

/* Those of `count` operands that have a word at `at`. */
MSCC_FN uint32_t mscc_operands_reaching(const mscc_team *team, const mscc_operand *operands,
                                        uint32_t count, uint32_t at) {
    uint32_t reaching = 0;
    MSCC_FOR_BATCH (i, team) reaching |= (uint32_t)(i < count && at < operands[i].bytes) << i;
    return reaching;
}

MSCC_FN void mscc_scatter_words(mscc_team *team, const mscc_operand *from, uint32_t count) {
    MSCC_FOR_WORDS_OF (at, team->call->tile) {
        const uint32_t reaching = mscc_operands_reaching(team, from, count, at);
        mscc_words words = mscc_repeat(0);
        MSCC_FOR_BATCH (i, team) {
            if (reaching >> i & 1) words.of[i] = mscc_read_operand(team, &from[i], at);
        }
        mscc_send_words(team, from + count, reaching, at, words);
    }
}

MSCC_FN void mscc_collect_words(mscc_team *team, const mscc_operand *from, uint32_t count) {
    MSCC_FOR_WORDS_OF (at, team->call->tile) {
        const uint32_t reaching = mscc_operands_reaching(team, from, count, at);
        const mscc_words words = mscc_await_words(team, from, reaching, mscc_batch_width(team), at);
        if (team->failed) return;
        MSCC_FOR_BATCH (i, team) {
            if (reaching >> i & 1) mscc_write_operand(team, &from[count + i], at, words.of[i]);
        }
    }
}
