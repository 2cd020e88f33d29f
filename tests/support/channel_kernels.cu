// The kernels of the tests of channels. Each is one block.
#include <mscc_device.h>

#define LANES mscc_thread(), mscc_threads()

MSCC_FN void meet(const mscc_memory_channel *channel) {
    mscc_sync_block();
    if (mscc_thread() == 0 && mscc_channel_signal(channel)) mscc_channel_wait(channel);
    mscc_sync_block();
}

enum { PUT, GET, PACKETS };

MSCC_GLOBAL use_memory(mscc_memory_channel channel, int how, uint64_t to, uint64_t from,
                       uint64_t bytes, uint32_t flag) {
    meet(&channel);
    if (how == PUT) mscc_channel_put(&channel, to, from, bytes, LANES);
    if (how == GET) mscc_channel_get(&channel, to, from, bytes, LANES);
    if (how == PACKETS && mscc_channel_put_packets(&channel, 3, from, bytes, flag, LANES))
        mscc_channel_unpack_packets(&channel, to, 3, bytes, flag, LANES);
    meet(&channel);
}

// Many threads put `pieces` pieces each way. Ids of -1 leave the channel's own.
MSCC_GLOBAL use_port(mscc_port_channel channel, int remote_id, int local_id, uint64_t to,
                     uint64_t from, uint64_t bytes, uint32_t pieces) {
    if (remote_id >= 0) channel.remote_id = remote_id, channel.local_id = local_id;
    if (mscc_thread() == 0 && mscc_port_signal(&channel)) mscc_port_wait(&channel);
    mscc_sync_block();
    for (uint64_t i = 1 + mscc_thread(); i < pieces; i += mscc_threads()) {
        const uint64_t start = bytes * i / pieces, end = bytes * (i + 1) / pieces;
        mscc_port_put(&channel, to + start, from + start, end - start);
    }
    mscc_sync_block();
    if (mscc_thread() == 0 && mscc_port_put_with_signal(&channel, to, from, bytes / pieces) &&
        mscc_port_flush(&channel)) {
        mscc_port_wait(&channel);
    }
}

MSCC_GLOBAL flood_port(mscc_port_channel channel, int signals) {
    while (mscc_thread() == 0 && signals-- > 0 && mscc_port_signal(&channel)) continue;
}

// Then stores whether another signal is there.
MSCC_GLOBAL use_semaphore(mscc_semaphore_handle semaphore, int signals, int waits, int *more) {
    if (mscc_thread() != 0) return;
    while (signals-- > 0 && mscc_signal(&semaphore)) continue;
    while (waits-- > 0 && mscc_wait(&semaphore)) continue;
    if (more) *more = mscc_poll(&semaphore);
}

struct Pair {
    int16_t of[2];
};

MSCC_GLOBAL echo(double *out, int8_t a, uint64_t b, float c, double d, Pair e) {
    if (mscc_thread() != 0) return;
    out[0] = a, out[1] = (double)b, out[2] = c, out[3] = d, out[4] = e.of[0], out[5] = e.of[1];
}

// Stands for a stranger that is launched with `overlap`.
MSCC_GLOBAL copy_in_turn(const uint16_t *from, uint16_t *to, uint64_t count) {
    mscc_await_stream();
    for (uint64_t i = mscc_thread(); i < count; i += mscc_threads()) to[i] = from[i];
}
