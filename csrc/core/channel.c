#include "core/channel.h"

#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "core/mail.h"
#include "kernels/batch.h"

enum { SPARE_UNITS = 512 }; /* for envelopes and padding, beside MSCC_PAIR_BYTES of data */

static uint32_t rings_of(mscc_engine engine) {
    return engine == MSCC_CUDA ? MSCC_GPU_RINGS : 1;
}

uint32_t mscc_channel_capacity(const mscc_comm *comm, mscc_engine engine) {
    const uint64_t share = mscc_divide_up((uint64_t)comm->settings.pair_bytes, rings_of(engine));
    return (uint32_t)(mscc_round_up(share, 4 * MSCC_RING_UNIT) + SPARE_UNITS * MSCC_RING_UNIT);
}

size_t mscc_channel_bytes(const mscc_comm *comm, mscc_engine engine) {
    return rings_of(engine) * (sizeof(mscc_ring) + mscc_channel_capacity(comm, engine));
}

static atomic_bool *claim_of(const mscc_comm *comm, const mscc_channel_spec *spec) {
    const bool sends = spec->direction == MSCC_SEND;
    mscc_doorway *receiver = mscc_doorway_of(comm, sends ? spec->peer : comm->rank);
    return &receiver->claimed[spec->engine][sends ? comm->rank : spec->peer];
}

static uint64_t topic_of(const mscc_channel_spec *spec, bool made_by_sender) {
    return MSCC_TOPIC_CHANNELS + 2 * (uint64_t)spec->engine + made_by_sender;
}

bool mscc_channel_exists(const mscc_comm *comm, const mscc_channel_spec *spec) {
    return *claim_of(comm, spec);
}

static mscc_status make(mscc_comm *comm, const mscc_channel_spec *spec, mscc_segment *segment) {
    int descriptor = -1;
    MSCC_TRY(spec->transports[spec->preferred]->create(
        spec->device, mscc_channel_bytes(comm, spec->engine), segment, &descriptor));
    mscc_message message = {.kind = MSCC_PARCEL,
                            .parcel.topic = topic_of(spec, spec->direction == MSCC_SEND)};
    memcpy(message.parcel.bytes, &spec->preferred, sizeof spec->preferred);
    mscc_lock();
    mscc_comm_send(comm, spec->peer, &message, descriptor);
    mscc_unlock();
    close(descriptor);
    return MSCC_OK;
}

mscc_status mscc_channel_open(mscc_comm *comm, const mscc_channel_spec *spec,
                              const mscc_transport **transport, mscc_segment *segment) {
    if (!atomic_exchange(claim_of(comm, spec), true)) {
        *transport = spec->transports[spec->preferred];
        return make(comm, spec, segment);
    }
    uint32_t choices[MSCC_MAX_RANKS] = {0};
    int descriptors[MSCC_MAX_RANKS];
    descriptors[spec->peer] = -1;
    MSCC_TRY(mscc_mail_collect(comm, topic_of(spec, spec->direction != MSCC_SEND), 1u << spec->peer,
                               choices, sizeof choices[0], descriptors));
    *transport = spec->transports[choices[spec->peer] % spec->transport_count];
    const mscc_status status = (*transport)
                                   ->attach(spec->device, mscc_channel_bytes(comm, spec->engine),
                                            descriptors[spec->peer], segment);
    close(descriptors[spec->peer]);
    return status;
}
