#include "p2p/link.h"

#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "comm/oob.h"
#include "kernels/args/p2p.h"

static atomic_bool *claim_of(const mscc_comm *comm, const mscc_p2p_link_spec *spec) {
    const bool sends = spec->direction == MSCC_SEND;
    mscc_shm_header *receiver = comm->shm_headers[sends ? spec->peer : comm->local_rank];
    return &receiver->claimed[spec->engine][sends ? comm->local_rank : spec->peer];
}

static uint64_t oob_tag_of(const mscc_p2p_link_spec *spec, bool made_by_sender) {
    return MSCC_OOB_P2P_LINKS + 2 * (uint64_t)spec->engine + made_by_sender;
}

bool mscc_p2p_link_exists(const mscc_comm *comm, const mscc_p2p_link_spec *spec) {
    return *claim_of(comm, spec);
}

static mscc_status make(mscc_comm *comm, const mscc_p2p_link_spec *spec, mscc_segment *segment) {
    int descriptor = -1;
    MSCC_TRY(spec->transport->create(spec->device, mscc_p2p_link_bytes(comm, spec->ring_shift),
                                     segment, &descriptor));
    mscc_message message = {.kind = MSCC_OOB_PAYLOAD,
                            .oob_payload.oob_tag = oob_tag_of(spec, spec->direction == MSCC_SEND)};
    memcpy(message.oob_payload.bytes, &spec->ring_shift, sizeof spec->ring_shift);
    mscc_lock();
    mscc_comm_send(comm, comm->local_to_rank[spec->peer], &message, descriptor);
    mscc_unlock();
    close(descriptor);
    return MSCC_OK;
}

mscc_status mscc_p2p_link_open(mscc_comm *comm, const mscc_p2p_link_spec *spec,
                               uint32_t *ring_shift, mscc_segment *segment) {
    *ring_shift = spec->ring_shift;
    if (!atomic_exchange(claim_of(comm, spec), true)) return make(comm, spec, segment);
    uint32_t shifts[MSCC_MAX_RANKS] = {0};
    int descriptors[MSCC_MAX_RANKS];
    descriptors[spec->peer] = -1;
    MSCC_TRY(mscc_oob_collect(comm, oob_tag_of(spec, spec->direction != MSCC_SEND),
                              1u << spec->peer, shifts, sizeof shifts[0], descriptors));
    const uint32_t most = spec->engine == MSCC_HOST ? 0 : __builtin_ctz(MSCC_MOST_RINGS);
    *ring_shift = MSCC_MIN_OF(shifts[spec->peer], most);
    const mscc_status status = spec->transport->attach(
        spec->device, mscc_p2p_link_bytes(comm, *ring_shift), descriptors[spec->peer], segment);
    close(descriptors[spec->peer]);
    return status;
}
