/* Two levels: push within each half of the ranks, and between each rank and its counterpart in the
 * other half. It is for two CPU sockets, whose one link all pairs would otherwise share.
 *
 * In an all-reduce each half has a slice for each of its ranks. The first half adds up its terms,
 * and sends those sums across in float32. The second goes on adding, in rank order, and sends the
 * result back. So the bits are those of every other algorithm.
 *
 * Steps and sets of slots are as in push.h. Rank i of a half writes two slots at each other rank of
 * that half and at its counterpart: 2i, and 2i + 1 for what it passes on.
 *
 * Cost: an all-reduce of B bytes of 16-bit floats sends 2B across, and B back. In an all-gather
 * each block crosses once. */
#pragma once

#include "kernels/algorithms/staged.h"

/* This rank's place. */
typedef struct mscc_half {
    uint32_t size, first; /* of its half */
    uint32_t ranks;       /* a mask of that */
    uint32_t counterpart;
} mscc_half;

MSCC_FN uint32_t mscc_counterpart_of(const mscc_call *call, uint32_t rank) {
    const uint32_t size = call->world / 2u;
    return rank < size ? rank + size : rank - size;
}

MSCC_FN mscc_half mscc_half_of(const mscc_call *call) {
    const uint32_t size = call->world / 2u, first = call->rank < size ? 0 : size;
    const mscc_half half = {size, first, ((1u << size) - 1) << first,
                            mscc_counterpart_of(call, call->rank)};
    return half;
}

MSCC_FN uint64_t mscc_half_slot(const mscc_team *team, uint32_t tile, uint32_t sender,
                                bool second) {
    const uint32_t size = team->call->world / 2u;
    return mscc_slot(team, tile, 2 * (sender < size ? sender : sender - size) + second);
}

MSCC_FN char *mscc_half_to(const mscc_team *team, uint32_t tile, uint32_t receiver, bool second) {
    const mscc_call *call = team->call;
    return call->route[receiver].scratch + mscc_half_slot(team, tile, call->rank, second);
}

MSCC_FN const char *mscc_half_from(const mscc_team *team, uint32_t tile, uint32_t sender,
                                   bool second) {
    return mscc_inbox(team, sender) + mscc_half_slot(team, tile, sender, second);
}

MSCC_FN void mscc_half_post(mscc_team *team, uint32_t tile, uint64_t at, uint32_t receivers) {
    const mscc_call *call = team->call;
    MSCC_FOR_WARP_GROUPS (group, receivers & ~mscc_self(call)) {
        const mscc_route *route = &call->route[group.peer];
        mscc_copy(group, mscc_half_to(team, tile, group.peer, false), route->send + at,
                  mscc_clip(route->send_bytes, at, call->tile), MSCC_INTO_STAGING);
    }
}

/* Copies `from`, a tile of the counterpart's route, to this rank's output and to its half. */
MSCC_FN void mscc_half_pass_on(mscc_team *team, mscc_half half, uint32_t tile, uint64_t at,
                               const char *from) {
    const mscc_call *call = team->call;
    const mscc_route *route = &call->route[half.counterpart];
    MSCC_FOR_WARP_GROUPS (group, half.ranks) {
        char *to = group.peer == call->rank ? route->recv + at
                                            : mscc_half_to(team, tile, group.peer, true);
        mscc_copy(group, to, from, mscc_clip(route->recv_bytes, at, call->tile), MSCC_UNSTAGED);
    }
}

/* Copies out what the ranks of this half have posted, or else what they have `passed_on`. */
MSCC_FN void mscc_half_collect(mscc_team *team, mscc_half half, uint32_t tile, uint64_t at,
                               bool passed_on) {
    const mscc_call *call = team->call;
    MSCC_FOR_WARP_GROUPS (group, half.ranks & ~(passed_on ? mscc_self(call) : 0)) {
        const uint32_t peer = group.peer;
        const mscc_route *route = &call->route[passed_on ? mscc_counterpart_of(call, peer) : peer];
        const char *from =
            peer == call->rank ? route->send + at : mscc_half_from(team, tile, peer, passed_on);
        mscc_copy(group, route->recv + at, from, mscc_clip(route->recv_bytes, at, call->tile),
                  MSCC_OUT_OF_STAGING);
    }
}

/* ---- Sums ------------------------------------------------------------------------------------ */

/* The elements of a word, as floats. A word of float32 has two. */
enum { MSCC_WORD_FLOATS = 4 };
typedef struct mscc_floats {
    float of[MSCC_WORD_FLOATS];
} mscc_floats;

#define MSCC_FOR_FLOATS(i, dtype) \
    MSCC_UNROLLED                 \
    for (uint32_t i = 0; (i) < ((dtype) == MSCC_FLOAT32 ? 2u : 4u); (i)++)

MSCC_FN mscc_floats mscc_widen_word(int dtype, uint64_t word) {
    mscc_floats floats = {{0}};
    MSCC_FOR_FLOATS (i, dtype) {
        const uint16_t narrow = (uint16_t)(word >> 16 * i);
        floats.of[i] = dtype == MSCC_FLOAT32   ? mscc_float_of((uint32_t)(word >> 32 * (i % 2)))
                       : dtype == MSCC_FLOAT16 ? mscc_widen_FLOAT16(narrow)
                                               : mscc_widen_BFLOAT16(narrow);
    }
    return floats;
}

MSCC_FN uint64_t mscc_pack_floats(float low, float high) {
    return (uint64_t)mscc_bits_of(high) << 32 | mscc_bits_of(low);
}

MSCC_FN uint64_t mscc_narrow_word(int dtype, mscc_floats floats) {
    if (dtype == MSCC_FLOAT32) return mscc_pack_floats(floats.of[0], floats.of[1]);
    uint64_t word = 0;
    MSCC_FOR_FLOATS (i, dtype) {
        const uint64_t narrow = dtype == MSCC_FLOAT16 ? mscc_narrow_FLOAT16(floats.of[i])
                                                      : mscc_narrow_BFLOAT16(floats.of[i]);
        word |= narrow << 16 * i;
    }
    return word;
}

/* The sums of a word of 16-bit floats fill a word in each of the two slots. */
MSCC_FN void mscc_send_partial(const mscc_team *team, mscc_half half, int dtype, uint32_t tile,
                               uint32_t word_at, mscc_floats sums) {
    for (uint32_t i = 0; i < (dtype == MSCC_FLOAT32 ? 1u : 2u); i++) {
        mscc_write_word(mscc_half_to(team, tile, half.counterpart, i) + word_at,
                        mscc_pack_floats(sums.of[2 * i], sums.of[2 * i + 1]), 8, true);
    }
}

MSCC_FN mscc_floats mscc_take_partial(const mscc_team *team, mscc_half half, int dtype,
                                      uint32_t tile, uint32_t word_at) {
    mscc_floats sums = {{0}};
    for (uint32_t i = 0; i < (dtype == MSCC_FLOAT32 ? 1u : 2u); i++) {
        const uint64_t word =
            mscc_read_word(mscc_half_from(team, tile, half.counterpart, i) + word_at, 8, true);
        sums.of[2 * i] = mscc_float_of((uint32_t)word);
        sums.of[2 * i + 1] = mscc_float_of((uint32_t)(word >> 32));
    }
    return sums;
}

/* Adds this half's terms of a tile of this rank's slice, and sends the outcome across. */
MSCC_FN void mscc_half_sum(mscc_team *team, mscc_half half, uint32_t tile, uint64_t at) {
    const mscc_call *call = team->call;
    const int dtype = team->spec.work == MSCC_ANY_WORK ? call->dtype : team->spec.work;
    const uint32_t bytes = mscc_clip(call->slice, at, call->tile);
    MSCC_ROLLED
    for (uint32_t word_at = mscc_lane() * 8; word_at < bytes; word_at += mscc_lanes() * 8) {
        mscc_floats sums = {{-0.0F, -0.0F, -0.0F, -0.0F}}; /* which changes no term, not even -0 */
        if (half.first != 0) sums = mscc_take_partial(team, half, dtype, tile, word_at);
        MSCC_ROLLED
        for (uint32_t peer = half.first; peer < half.first + half.size; peer++) {
            const char *terms =
                peer == call->rank ? call->own.send + at : mscc_half_from(team, tile, peer, false);
            const mscc_floats term =
                mscc_widen_word(dtype, mscc_read_word(terms + word_at, bytes - word_at, false));
            MSCC_FOR_FLOATS (i, dtype) sums.of[i] += term.of[i];
        }
        if (half.first == 0) {
            mscc_send_partial(team, half, dtype, tile, word_at, sums);
            continue;
        }
        MSCC_FOR_FLOATS (i, dtype) sums.of[i] *= call->scale;
        const uint64_t result = mscc_narrow_word(dtype, sums);
        mscc_write_word(call->own.recv + at + word_at, result, bytes - word_at, false);
        mscc_write_word(mscc_half_to(team, tile, half.counterpart, false) + word_at, result, 8,
                        true);
    }
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* The second half posts and sums a step after the first. */
MSCC_FN void mscc_two_level_stage(mscc_team *team, uint32_t stage, uint32_t last, uint32_t tile,
                                  uint64_t at) {
    const mscc_call *call = team->call;
    const mscc_half half = mscc_half_of(call);
    const bool reduces = mscc_reduces(team), is_late = reduces && half.first != 0;
    if (stage == last) {
        mscc_half_collect(team, half, tile, at, true);
    } else if (stage == last - 1) {
        if (!reduces) mscc_half_collect(team, half, tile, at, false);
        mscc_half_pass_on(
            team, half, tile, at,
            is_late ? call->own.recv + at : mscc_half_from(team, tile, half.counterpart, false));
    } else if (stage == is_late) {
        mscc_half_post(team, tile, at, half.ranks | (reduces ? 0 : 1u << half.counterpart));
    } else if (reduces && stage == is_late + 1u) {
        mscc_half_sum(team, half, tile, at);
    }
}

MSCC_FN bool mscc_two_level(mscc_team *team, uint32_t peer_flags) {
    (void)peer_flags;
    const mscc_call *call = team->call;
    /* A GPU has a kernel for each dtype that this adds up. */
    if (mscc_lanes() > 1 && team->spec.work == MSCC_ANY_WORK) return false;
    const mscc_half half = mscc_half_of(call);
    const uint32_t last = mscc_reduces(team) ? 4 : 2;
    if ((uint64_t)team->index * call->tile >= call->longest) return true;
    uint32_t step = 0;
    MSCC_FOR_TILES (newest, team, call->longest + last * call->stride) {
        if (step != 0) {
            mscc_peer_barrier(team, half.ranks | 1u << half.counterpart, step, true);
            if (!mscc_sync(team)) break;
        }
        MSCC_ROLLED
        for (uint32_t stage = 0; stage <= last && stage <= step; stage++) {
            const uint64_t at = newest - stage * call->stride;
            if (at < call->longest) mscc_two_level_stage(team, stage, last, step - stage, at);
        }
        step++;
    }
    return true;
}
