/* A token's record: its ids with their weights, and its scales, in entries of eight bytes. Records
 * are small, so every rank gets those of all `max_tokens` tokens, and keeps what is for itself. */
#pragma once

#include "kernels/moe/routes.h"

/* `index` counts the entries of all tokens. */
MSCC_FN uint64_t mscc_read_entry(const mscc_moe *moe, uint32_t index) {
    const uint32_t token = index / moe->entries, k = index % moe->entries;
    if (token >= moe->token_count) return 0;
    if (k < moe->top_k) {
        const uint32_t at = token * moe->top_k + k;
        return (uint64_t)mscc_bits_of(moe->weights[at]) << 32 |
               (uint32_t)mscc_read_id(moe, moe->has_wide_ids, at);
    }
    const uint32_t at = 8 * (k - moe->top_k);
    return mscc_read_word(moe->scales + (uint64_t)token * moe->scale_bytes + at,
                          mscc_clip(moe->scale_bytes, at, 8), false);
}

/* `word` is that of the entry's token, in the route from `sender`. */
MSCC_FN void mscc_write_entry(const mscc_moe *moe, uint32_t sender, mscc_route_word word,
                              uint32_t index, uint64_t entry) {
    const uint32_t token = index / moe->entries, k = index % moe->entries;
    const uint64_t row = mscc_row_from(moe, sender, word, token);
    const bool has_come = mscc_travels(word, token);
    if (k >= moe->top_k) {
        const uint32_t at = 8 * (k - moe->top_k);
        return mscc_write_word(moe->got_scales + row * moe->scale_bytes + at, has_come ? entry : 0,
                               mscc_clip(moe->scale_bytes, at, 8), false);
    }
    const bool is_ours =
        has_come && (uint32_t)entry - moe->rank * moe->rank_experts < moe->rank_experts;
    const int32_t id = is_ours ? (int32_t)entry : -1;
    const uint64_t at = row * moe->top_k + k;
    if (moe->has_wide_ids) {
        ((int64_t *)moe->got_ids)[at] = id;
    } else {
        ((int32_t *)moe->got_ids)[at] = id;
    }
    moe->got_weights[at] = is_ours ? mscc_float_of((uint32_t)(entry >> 32)) : 0;
}

/* After a fault: makes the blocks from `first` on, at every `every`, empty. */
MSCC_COLD void mscc_withhold_records(const mscc_moe *moe, uint32_t first, uint32_t every) {
    const mscc_route_word none = {0, 0};
    for (uint32_t rank = first; moe->kind == MSCC_DISPATCH && rank < moe->ranks; rank += every) {
        MSCC_FOR_LANES (i, moe->max_tokens * moe->entries) mscc_write_entry(moe, rank, none, i, 0);
        MSCC_FOR_LANES (i, moe->words) mscc_keep_received(moe, rank, i, none);
    }
}
