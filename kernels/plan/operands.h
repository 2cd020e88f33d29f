/* Where the bytecode's operands lie. A team works that out once, with a lane for each, before it
 * knows anything that the kernel ahead of it could change. */
#pragma once

#include <stddef.h>

#include "kernels/args/plan.h"
#include "kernels/protocol/barrier.h"

/* A word of the bytecode, with its address and size in the first pass. */
typedef struct __attribute__((aligned(16))) mscc_operand {
    uint64_t at; /* without ll_buffer_at; between nodes, an offset or the number of a word */
    uint32_t bytes, word;
} mscc_operand;

/* The entries of the operand table. A step on words looks at a whole batch, wanted or not. */
#define MSCC_TABLE_FOR(words) ((words) + MSCC_WIDEST_BATCH)

/* A team's position in a plan. Each lane has its own copy. */
typedef struct mscc_run_of_plan {
    const mscc_plan_call *plan;
    const mscc_operand *table;
    uint32_t length, copy, pass;
    uint64_t at; /* of this pass's tile within a chunk */
} mscc_run_of_plan;

/* Of the tile at `at` of chunk number `position`. */
MSCC_FN uint32_t mscc_tile_bytes(const mscc_plan_call *plan, uint32_t position, uint64_t at) {
    return mscc_clip(plan->bytes, position * plan->chunk + at,
                     mscc_clip(plan->chunk, at, plan->call.tile));
}

/* Of the signal from rank `sender` of the plan, or of the flush for rank `sender`. */
MSCC_FN uint64_t mscc_net_word(const mscc_plan_call *plan, uint32_t row, uint32_t sender) {
    return MSCC_PLAN_WORDS_AT + (uint64_t)row * plan->ranks + sender;
}

MSCC_FN uint64_t mscc_address_of(const mscc_plan_call *plan, uint32_t copy, uint32_t word) {
    const mscc_call *call = &plan->call;
    const uint32_t peer = MSCC_HIGH_OF(word), index = MSCC_BYTE_OF(word, 2);
    const uint32_t row = copy * plan->pairs + index;
    const uint64_t own = (uint64_t)call->own.scratch, theirs = (uint64_t)call->route[peer].scratch;
    const uint64_t tile = (uint64_t)copy * call->tile;
    const uint64_t packet = (uint64_t)index * plan->packet_slot + tile;
    const uint64_t signals =
        offsetof(mscc_ll_buffer, signal) + row * sizeof(mscc_packet[MSCC_MAX_RANKS]);
    const uint64_t block = plan->bytecode.block_of[index % MSCC_PLAN_RANKS];
    const uint64_t within = MSCC_BYTE_OF(word, 3) * plan->chunk + tile;
    switch (MSCC_KIND_OF(word)) {
        case MSCC_AN_INPUT: return (uint64_t)plan->input + block * plan->input_block + within;
        case MSCC_AN_OUTPUT: return (uint64_t)plan->output + block * plan->output_block + within;
        case MSCC_A_SCRATCH:
            return theirs + call->layout.staging_at +
                   (uint64_t)(copy * plan->sets * plan->scratches + index) * plan->slot;
        case MSCC_A_ROOM: return own + call->layout.unpacked_at + packet;
        case MSCC_AN_LL_SLOT: return own + sizeof(mscc_ll_buffer) + 2 * packet;
        case MSCC_A_PEER_LL_SLOT: return theirs + sizeof(mscc_ll_buffer) + 2 * packet;
        case MSCC_A_SIGNAL: return theirs + signals + call->rank * sizeof(mscc_packet);
        case MSCC_A_WAIT: return own + signals + peer * sizeof(mscc_packet);
        default: return 0;
    }
}

MSCC_FN uint64_t mscc_net_address_of(const mscc_plan_call *plan, uint32_t copy, uint32_t word) {
    const mscc_plan_port *net = &plan->net;
    const uint32_t index = MSCC_BYTE_OF(word, 2);
    const uint64_t slot = net->at + (uint64_t)(copy * plan->sets * net->chunks + index) * net->slot;
    switch (MSCC_KIND_OF(word)) {
        case MSCC_A_PORT: return (uint64_t)net->access.slots + slot;
        case MSCC_A_NET_PORT: return slot;
        case MSCC_A_NET_SIGNAL:
        case MSCC_A_NET_WAIT:
            return mscc_net_word(plan, copy * plan->pairs + index,
                                 net->number_of[MSCC_HIGH_OF(word)]);
        default: return mscc_address_of(plan, copy, word);
    }
}

/* A warp reads arguments one address at a time, so neighbouring words of bytecode go to different
 * warps; but none to the last two, which claim the epoch and send the header. */
enum { MSCC_BYTECODE_WARPS = MSCC_BLOCK_WARPS - 2 };

#define MSCC_FOR_BYTECODE(i, length)                                             \
    MSCC_ROLLED                                                                  \
    for (uint32_t i = mscc_lane() % 32 * MSCC_BYTECODE_WARPS + mscc_lane() / 32; \
         (i) < (length) && mscc_lane() / 32 < MSCC_BYTECODE_WARPS;               \
         (i) += mscc_lanes() == 1 ? 1 : 32 * MSCC_BYTECODE_WARPS)

/* The table is complete after the next mscc_sync. */
MSCC_FN mscc_run_of_plan mscc_lay_out_bytecode(const mscc_plan_call *plan, uint32_t team,
                                               bool reaches_net, mscc_operand *table) {
    const mscc_bytecode *bytecode = &plan->bytecode;
    const uint32_t copy = team / bytecode->teams, role = team - copy * bytecode->teams;
    const uint32_t start = bytecode->start[role], length = bytecode->start[role + 1] - start;
    const mscc_run_of_plan run = {plan, table, length, copy, 0, (uint64_t)copy * plan->call.tile};
    MSCC_FOR_BYTECODE (i, length) {
        const uint32_t word = bytecode->code[start + i];
        const mscc_operand operand = {
            reaches_net ? mscc_net_address_of(plan, copy, word) : mscc_address_of(plan, copy, word),
            mscc_tile_bytes(plan, MSCC_BYTE_OF(word, 3), run.at), word};
        table[i] = operand;
    }
    return run;
}

/* A range's address in this pass. */
MSCC_FN char *mscc_range_at(const mscc_run_of_plan *run, const mscc_operand *operand) {
    const mscc_plan_call *plan = run->plan;
    const uint32_t kind = MSCC_KIND_OF(operand->word), set = run->pass & (plan->sets - 1u);
    const uint64_t shift = kind <= MSCC_AN_OUTPUT   ? run->pass * plan->call.stride
                           : kind == MSCC_A_SCRATCH ? (uint64_t)set * plan->scratches * plan->slot
                           : kind == MSCC_A_ROOM
                               ? 0
                               : (uint64_t)set * plan->net.chunks * plan->net.slot;
    return (char *)(operand->at + shift);
}

MSCC_FN uint32_t mscc_range_bytes(const mscc_run_of_plan *run, const mscc_operand *operand) {
    return mscc_tile_bytes(run->plan, MSCC_BYTE_OF(operand->word, 3), run->at);
}
