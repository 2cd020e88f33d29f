/* A list of blocks may be too long for a kernel's arguments, so small kernels write it to the GPU's
 * memory first. It is the call's from the first of those until its last kernel ends. Two calls that
 * run at once, which is a fault, could mix their lists, so then neither is used. */
#pragma once

#include "kernels/args/internode.h"
#include "kernels/prims/primitives.h"
#include "kernels/protocol/status_block.h"

MSCC_COLD void mscc_lose_list(const mscc_list_upload *upload) {
    const mscc_fault fault = {MSCC_FAULT_OVERLAP, 0, upload->signature, upload->signature, 0, 0, 0,
                              MSCC_IN_USE};
    mscc_store_relaxed(&upload->state->list_is_lost, 1);
    if (mscc_atomic_exchange(&upload->node_state->failed, MSCC_FAILED) != MSCC_FAILED)
        mscc_write_fault(upload->status_block, fault);
}

MSCC_FN void mscc_upload_list(const mscc_list_upload *upload) {
    mscc_net_state *state = upload->state;
    if (mscc_lane() == 0 && upload->is_first && mscc_atomic_exchange(&state->list_is_taken, 1) != 0)
        mscc_lose_list(upload);
    if (mscc_any(mscc_lane() == 0 && mscc_load_relaxed(&state->list_is_lost) != 0)) return;
    MSCC_FOR_LANES (i, upload->count) upload->to[i] = upload->blocks[i];
}

/* For one lane, once no team reads the list any more. */
MSCC_FN void mscc_release_list(mscc_net_state *state) {
    mscc_store_relaxed(&state->list_is_taken, 0);
}

/* `index` is the block's place in the list, or else its rank. */
MSCC_FN mscc_listed_block mscc_block_at(const mscc_user_buffer *buffer, uint32_t index) {
    if (buffer->list) return buffer->list[index];
    const mscc_listed_block block = {(char *)((uint64_t)buffer->at + index * buffer->bytes),
                                     buffer->bytes, 0, 0};
    return block;
}

/* All of it, by one team. */
MSCC_COLD void mscc_fill_buffer(const mscc_user_buffer *buffer, const mscc_net_state *state,
                                uint32_t ranks, uint8_t byte) {
    enum { PIECE = 1 << 30 };
    if (buffer->list && mscc_load_relaxed(&state->list_is_lost) != 0) return;
    for (uint32_t i = 0; i < (buffer->has_blocks ? ranks : 1); i++) {
        const mscc_listed_block block = mscc_block_at(buffer, i);
        for (uint64_t at = 0; at < block.bytes; at += PIECE)
            mscc_fill(block.at + at, byte, mscc_clip(block.bytes, at, PIECE));
    }
}
