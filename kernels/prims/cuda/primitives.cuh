/* The primitives in CUDA form: a team is a thread block. kernels/prims/team.h lists them. */
#pragma once

#include "kernels/prims/cuda/lists.cuh"

template <int kDtype>
MSCC_FN uint64_t sum_words(const mscc_team *team, const mscc_words &words, uint32_t count,
                           float scale) {
    using Sum = Total<kDtype, uint64_t>;
    Sum total = Sum::of(words.of[0]);
#pragma unroll
    for (uint32_t i = 1; i < MSCC_WIDEST_BATCH; i++) {
        if (i < team->spec.ranks) total.add_if(i < count, Sum::of(words.of[i]));
    }
    total.times(scale);
    return total.bits();
}

/* The sum of the first `count` words times `scale`, in the dtype that the kernel is built for. */
MSCC_FN uint64_t mscc_sum_some(const mscc_team *team, const mscc_words &words, uint32_t count,
                               float scale) {
    const int work = team->spec.work;
    if (work == MSCC_BFLOAT16) return sum_words<MSCC_BFLOAT16>(team, words, count, scale);
    if (work == MSCC_FLOAT16) return sum_words<MSCC_FLOAT16>(team, words, count, scale);
    return sum_words<MSCC_FLOAT32>(team, words, count, scale);
}
