// An all-reduce that is fused with a bias and a GELU, on float32 rows of `width`.
// The prologue gives it the channel cache, the checks between ranks, time-outs and graph capture.
#include <math.h>
#include <mscc_device.h>

MSCC_FN float gelu(float x) {
    return 0.5F * x * (1 + erff(x * 0.70710678F));
}

MSCC_GLOBAL bias_gelu(MSCC_CONSTANT mscc_collective_handle handle, const float *bias,
                      uint32_t width, float *output) {
    MSCC_SHARED mscc_collective_shared shared;
    mscc_tile tile = mscc_begin_collective(&handle, &shared);
    while (mscc_next_tile(&tile)) {
        // A tile has whole rows. Ranks are added in their order, so that all get the same bits.
        float *rows = output + tile.offset / sizeof(float);
        const uint32_t count = tile.bytes / sizeof(float);
        for (uint32_t i = mscc_block_thread(); i < count; i += mscc_block_threads()) {
            float sum = 0;
            for (uint32_t rank = 0; rank < tile.world_size; rank++) {
                sum += static_cast<const float *>(mscc_tile_input(&tile, rank))[i];
            }
            rows[i] = gelu(sum + bias[i % width]);
        }
    }
    mscc_end_collective(&tile);
}
