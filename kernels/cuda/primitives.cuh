/* The primitives in CUDA form: a team is a thread block. kernels/team.h lists them. */
#pragma once

#include "kernels/cuda/combine.cuh"

template <int kDtype>
MSCC_FN uint64_t sum_words(const mscc_team *team, const mscc_words &words) {
    using Sum = Total<kDtype, uint64_t>;
    const uint32_t world = mscc_world(team);
    Sum total = Sum::of(words.of[0]);
#pragma unroll
    for (uint32_t i = 1; i < MSCC_WIDEST_BATCH; i++) {
        if (i < team->shape.ranks) total.add_if(i < world, Sum::of(words.of[i]));
    }
    total.times(team->call->scale);
    return total.bits();
}

/* The sum of all ranks' words times mscc_call.scale, in the dtype that the kernel is built for. */
MSCC_FN uint64_t mscc_sum_words(const mscc_team *team, const mscc_words &words) {
    if (team->shape.work == MSCC_BFLOAT16) return sum_words<MSCC_BFLOAT16>(team, words);
    if (team->shape.work == MSCC_FLOAT16) return sum_words<MSCC_FLOAT16>(team, words);
    return sum_words<MSCC_FLOAT32>(team, words);
}
