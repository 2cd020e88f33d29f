/* Where peers find this rank's buffers, which its header tells them. Each lane of
 * MSCC_FOR_PEERS deals with one peer. */
#pragma once

#include "kernels/prims/basics.h"

/* The peer's pointer to `address`, from the mappings that the service thread has confirmed. 0 if it
 * has confirmed none for `ref`. */
MSCC_COLD uint64_t mscc_learn_peer_ptr(const mscc_call *call, uint32_t peer, uint32_t ref,
                                       uint64_t address) {
    mscc_mappings *table = ref == 0 ? NULL : call->control->mappings;
    if (!table) return 0;
    const mscc_mapping *confirmed = &(*table)[ref % MSCC_CACHE_SLOTS][peer];
    mscc_mapping *known = &(*call->mappings)[ref % MSCC_CACHE_SLOTS][peer];
    if (mscc_load_acquire(&confirmed->ref) != ref) return 0;
    const uint64_t shift = mscc_load_relaxed(&confirmed->shift);
    mscc_store_relaxed(&known->shift, shift);
    mscc_store_relaxed(&known->ref, ref);
    mscc_fence(); /* the next call may read them before this one is over */
    return address + shift;
}

MSCC_FN mscc_mapping mscc_recall_mapping(const mscc_call *call, uint32_t peer, uint32_t ref) {
    const mscc_ll16 words = mscc_ll16_load(&(*call->mappings)[ref % MSCC_CACHE_SLOTS][peer].ref);
    const mscc_mapping mapping = {words.low, words.high};
    return mapping;
}

/* Records the addresses at which `peer` finds the ranges that it needs of us. False if it has not
 * mapped one of them. */
MSCC_FN bool mscc_prepare_peer_ptr(mscc_team *team, uint32_t peer) {
    const mscc_call *call = team->call;
    const mscc_route *route = &call->route[peer];
    const uint32_t refs[2] = {route->send_ref, route->recv_ref};
    const mscc_mapping known[2] = {mscc_recall_mapping(call, peer, refs[0]),
                                   mscc_recall_mapping(call, peer, refs[1])};
    const uint32_t others = ~mscc_self(call);
    const uint32_t needed[2] = {call->simple_sends & others,
                                call->pattern == MSCC_RSAG ? call->simple_recvs & others : 0};
    const uint64_t addresses[2] = {(uint64_t)route->send, (uint64_t)route->recv};
    bool mapped = true;
    MSCC_UNROLLED
    for (uint32_t side = 0; side < 2; side++) {
        const bool is_needed = needed[side] >> peer & 1;
        uint64_t peer_ptr = addresses[side] + (is_needed ? known[side].shift : 0);
        if (MSCC_RARELY(is_needed & ((known[side].ref != refs[side]) | (refs[side] == 0)))) {
            peer_ptr = mscc_learn_peer_ptr(call, peer, refs[side], addresses[side]);
            mapped &= peer_ptr != 0;
        }
        team->shared->peer_ptr[side][peer] = peer_ptr;
    }
    return mapped;
}

/* For the control warp of team 0. True if all peers have mapped what they need. */
MSCC_FN bool mscc_prepare_peer_ptrs(mscc_team *team) {
    uint32_t unmapped = 0;
    MSCC_FOR_PEERS (peer, team) unmapped += !mscc_prepare_peer_ptr(team, peer);
    return mscc_sum_over_peers(unmapped) == 0;
}
