/* What the direct and staged families share: which routes a tile belongs to. */
#pragma once

#include "kernels/protocol.h"

/* The ranks that this one sends byte `at` to in bulk. */
MSCC_FN uint32_t mscc_sends_at(const mscc_call *call, uint64_t at) {
    uint32_t mask = 0;
    for (uint32_t peer = 0; peer < call->world; peer++) {
        mask |= (uint32_t)(at < call->route[peer].send_bytes) << peer;
    }
    return mask & call->bulk_sends;
}

/* The ranks that this one receives byte `at` from in bulk. */
MSCC_FN uint32_t mscc_recvs_at(const mscc_call *call, uint64_t at) {
    uint32_t mask = 0;
    for (uint32_t peer = 0; peer < call->world; peer++) {
        mask |= (uint32_t)(at < call->route[peer].recv_bytes) << peer;
    }
    return mask & call->bulk_recvs;
}

/* The ranks to meet over the tile at `at`. Each of them counts us among its own. */
MSCC_FN uint32_t mscc_partners_at(const mscc_call *call, uint64_t at) {
    if (call->pattern == MSCC_RELAY) return at < call->longest ? mscc_everyone(call) : 0;
    return mscc_sends_at(call, at) | mscc_recvs_at(call, at);
}

/* The ranks whose ranges make this rank's slice. */
MSCC_FN uint32_t mscc_sources(const mscc_call *call) {
    return call->reduces ? mscc_everyone(call) : 1u << call->root;
}
