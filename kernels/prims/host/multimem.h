/* The host has no switch, so its multicast address is that of a list of the ranks' buffers. */
#pragma once

#include "kernels/prims/floats.h"

typedef struct mscc_host_multicast {
    uint32_t ranks;
    char *of[MSCC_MAX_RANKS];
} mscc_host_multicast;

MSCC_FN float mscc_multimem_element(const char *vector, uint32_t index, int dtype) {
    if (dtype == MSCC_FLOAT32)
        return mscc_float_of((uint32_t)mscc_read_word(vector + 4 * index, 4, false));
    const uint16_t pattern = (uint16_t)mscc_read_word(vector + 2 * index, 2, false);
    return dtype == MSCC_FLOAT16 ? mscc_widen_FLOAT16(pattern) : mscc_widen_BFLOAT16(pattern);
}

MSCC_FN mscc_vector mscc_multimem_sum(const char *multicast, uint64_t offset, int dtype) {
    const mscc_host_multicast *all = (const mscc_host_multicast *)multicast;
    const uint32_t size = dtype == MSCC_FLOAT32 ? 4 : 2;
    mscc_vector result = {{0}};
    for (uint32_t i = 0; i < sizeof result / size; i++) {
        float sum = mscc_multimem_element(all->of[0] + offset, i, dtype);
        for (uint32_t rank = 1; rank < all->ranks; rank++) {
            sum += mscc_multimem_element(all->of[rank] + offset, i, dtype);
        }
        const uint32_t bits = dtype == MSCC_FLOAT32   ? mscc_bits_of(sum)
                              : dtype == MSCC_FLOAT16 ? mscc_narrow_FLOAT16(sum)
                                                      : mscc_narrow_BFLOAT16(sum);
        mscc_write_word((char *)&result + i * size, bits, size, false);
    }
    return result;
}

MSCC_FN void mscc_multimem_store(char *multicast, uint64_t offset, mscc_vector vector) {
    const mscc_host_multicast *all = (const mscc_host_multicast *)multicast;
    for (uint32_t rank = 0; rank < all->ranks; rank++) {
        memcpy(all->of[rank] + offset, &vector, sizeof vector);
    }
}

MSCC_FN void mscc_multimem_store_packet(char *multicast, uint64_t offset, mscc_packet packet) {
    const mscc_host_multicast *all = (const mscc_host_multicast *)multicast;
    for (uint32_t rank = 0; rank < all->ranks; rank++) {
        mscc_store_relaxed((mscc_packet *)(all->of[rank] + offset), packet);
    }
}

MSCC_FN void mscc_multimem_fence(void) {}
