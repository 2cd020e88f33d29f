/* Collectives and channels, as kernels use them. nvcc compiles this for a GPU (sm_80 or later,
 * C++17). A C or C++ compiler compiles it for the host, where a kernel is a function and has one
 * thread; link with -lmscc.
 *
 * A function that returns false has failed the communicator, and the host has the message: return
 * from the kernel. Offsets and sizes are in bytes.
 *
 * Public are the names that this file defines, and those of the next paragraph. The installed
 * headers give every other name the prefix mscc_detail_ or MSCC_DETAIL_.
 *
 * Also public: MSCC_FN, which begins a function that kernels call; MSCC_BLOCK_THREADS;
 * mscc_await_stream; mscc_collective_handle; mscc_vector. */
#ifndef MSCC_DEVICE_H
#define MSCC_DEVICE_H

#include "kernels/fused/prologue.h"
#include "kernels/prims/multimem.h"
#include "kernels/protocol/channel_wait.h"
#include "kernels/protocol/port.h"

/* ---- Kernels for both engines ---------------------------------------------------------------- */

/* MSCC_GLOBAL begins a kernel. Its threads are numbered across the grid. From sm_90 on,
 * mscc_await_stream() before its first access to memory lets it be launched with `overlap`. */
#ifdef __CUDACC__
#define MSCC_GLOBAL extern "C" __global__ void
#define mscc_thread() (blockIdx.x * blockDim.x + threadIdx.x)
#define mscc_threads() (gridDim.x * blockDim.x)
#define mscc_sync_block() __syncthreads()
#define mscc_block_index() blockIdx.x
#define mscc_block_thread() threadIdx.x
#define mscc_block_threads() blockDim.x
#define MSCC_SHARED __shared__
#define MSCC_CONSTANT const __grid_constant__
#else
#define MSCC_GLOBAL __attribute__((visibility("default"))) void
#define mscc_thread() 0u
#define mscc_threads() 1u
#define mscc_sync_block() ((void)0)
#define mscc_block_index() 0u
#define mscc_block_thread() 0u
#define mscc_block_threads() 1u
#define MSCC_SHARED
#define MSCC_CONSTANT const
#endif

/* ---- Collective kernels ---------------------------------------------------------------------- */

/* mscc_launch_collective runs such a kernel like one of the library's: in turn with the other
 * collectives, checked against the peers' calls, and capturable. A block has MSCC_BLOCK_THREADS
 * threads, which all call these functions together:
 *
 *   MSCC_GLOBAL kernel(MSCC_CONSTANT mscc_collective_handle handle, ...) {
 *       MSCC_SHARED mscc_collective_shared shared;
 *       mscc_tile tile = mscc_begin_collective(&handle, &shared);
 *       while (mscc_next_tile(&tile)) { ... mscc_tile_input(&tile, rank) ... }
 *       mscc_end_collective(&tile);
 *   }
 *
 * The kernel may start before the one ahead of it has ended, so it touches no other memory before
 * mscc_begin_collective. After a fault there are no more tiles, and it just goes on to the end. */

typedef struct mscc_collective_shared {
    mscc_team_shared team;
} mscc_collective_shared;

typedef struct mscc_tile {
    uint32_t rank, world_size;
    uint64_t offset; /* in the input */
    uint32_t bytes;

    /* Private. */
    mscc_team team;
    mscc_tile_reader reader;
} mscc_tile;

MSCC_FN mscc_tile mscc_begin_collective(const mscc_collective_handle *handle,
                                        mscc_collective_shared *shared) {
    mscc_tile tile = {0,
                      0,
                      0,
                      0,
                      {NULL, &shared->team, MSCC_ANY_SPEC, mscc_block_index(), 0, 0, 1},
                      {0, 0, 0, false, false}};
    if (!mscc_has_layout(handle->layout, handle->status_block)) return tile;
    tile.rank = handle->call.rank;
    tile.world_size = handle->call.world;
    tile.team.call = &handle->call;
    tile.team.failed = 0;
    tile.reader = mscc_open_tiles(&tile.team);
    return tile;
}

/* Goes on to this block's next tile. Every byte of the input is in one tile of one block. */
MSCC_FN bool mscc_next_tile(mscc_tile *tile) {
    if (!tile->team.call || !mscc_advance_tile(&tile->team, &tile->reader)) return false;
    tile->offset = tile->reader.at;
    tile->bytes = tile->reader.bytes;
    return true;
}

/* That rank's tile: in its own tensor, or in a copy where that is not mapped. It is good until the
 * next tile or mscc_release_tile. It is aligned to 16 bytes if the inputs and the rows are. */
MSCC_FN const void *mscc_tile_input(const mscc_tile *tile, uint32_t rank) {
    return mscc_pointer_of(mscc_tile_inputs(&tile->team, &tile->reader), rank, tile->rank);
}

/* For a kernel that works in place, once in a tile, after its reads. If it returns true, all ranks
 * have read this rank's tile, and the block may overwrite it. */
MSCC_FN bool mscc_release_tile(mscc_tile *tile) {
    if (mscc_release_inputs(&tile->team, &tile->reader, true))
        mscc_await_readers(&tile->team, &tile->reader);
    return mscc_sync(&tile->team);
}

MSCC_FN void mscc_end_collective(mscc_tile *tile) {
    if (!tile->team.call) return;
    while (mscc_next_tile(tile)) continue;
    const mscc_algo algo = mscc_close_tiles(&tile->team, &tile->reader);
    mscc_finish(&tile->team, algo);
}

/* ---- Semaphores: one thread at a time signals, and one waits --------------------------------- */

/* Publishes what this thread has written, and what the others of its block had before an
 * mscc_sync_block. Only for MSCC_KERNEL_TO_KERNEL. */
MSCC_FN bool mscc_signal(const mscc_semaphore_handle *semaphore) {
    if (!mscc_is_usable(semaphore)) return false;
    if (!semaphore->peer)
        return mscc_refuse(semaphore->channel_status, MSCC_FAULT_NOT_OURS, 0, 0, 0);
    mscc_store_release(&semaphore->peer->received, ++semaphore->own->sent);
    mscc_wake(&semaphore->peer->doorbell);
    return true;
}

/* Takes a signal if one has come. */
MSCC_FN bool mscc_poll(const mscc_semaphore_handle *semaphore) {
    mscc_semaphore_state *own = semaphore->own;
    if (!mscc_is_usable(semaphore) || mscc_load_acquire(&own->received) == own->taken) return false;
    own->taken++;
    return true;
}

/* Others of the block see the peer's writes after the next mscc_sync_block. */
MSCC_FN bool mscc_wait(const mscc_semaphore_handle *semaphore) {
    if (!mscc_is_usable(semaphore)) return false;
    mscc_spin spin = mscc_new_spin();
    while (!mscc_poll(semaphore)) {
        if (!mscc_wait_on(semaphore, MSCC_AWAITS_SIGNAL, &semaphore->own->doorbell, &spin))
            return false;
    }
    return true;
}

/* ---- Memory channels ------------------------------------------------------------------------- */

/* A range is the work of `lanes` threads, which pass the same arguments but for their `lane`. Whole
 * warps are fastest, and so are two addresses with the same remainder by 16. */

/* From `local` to `remote`. */
MSCC_FN bool mscc_channel_put(const mscc_memory_channel *channel, uint64_t to, uint64_t from,
                              uint64_t bytes, uint32_t lane, uint32_t lanes) {
    if (!mscc_fits(&channel->semaphore, channel->remote, to, bytes) ||
        !mscc_fits(&channel->semaphore, channel->local, from, bytes)) {
        return false;
    }
    mscc_copy_by(lane, lanes, channel->remote.data + to, channel->local.data + from, bytes);
    return true;
}

/* From `remote` to `local`. */
MSCC_FN bool mscc_channel_get(const mscc_memory_channel *channel, uint64_t to, uint64_t from,
                              uint64_t bytes, uint32_t lane, uint32_t lanes) {
    if (!mscc_fits(&channel->semaphore, channel->local, to, bytes) ||
        !mscc_fits(&channel->semaphore, channel->remote, from, bytes)) {
        return false;
    }
    mscc_copy_by(lane, lanes, channel->local.data + to, channel->remote.data + from, bytes);
    return true;
}

/* A packet is eight bytes: four of data, and a flag that says they have come, so it needs no
 * signal. Use a flag that the place does not hold yet, and write there again only once the peer is
 * known to have read it. `index` counts packets, from the start of `remote` for the sender and of
 * `scratch` for the receiver. */
MSCC_FN bool mscc_channel_put_packet(const mscc_memory_channel *channel, uint64_t index,
                                     uint32_t data, uint32_t flag) {
    if (!mscc_has_packet(&channel->semaphore, channel->remote, index)) return false;
    mscc_store_relaxed((mscc_packet *)channel->remote.data + index, mscc_pack(data, flag));
    mscc_wake(&channel->semaphore.peer->doorbell);
    return true;
}

MSCC_FN bool mscc_channel_await_packet(const mscc_memory_channel *channel, uint64_t index,
                                       uint32_t flag, uint32_t *data) {
    const mscc_semaphore_handle *semaphore = &channel->semaphore;
    if (!mscc_has_packet(semaphore, channel->scratch, index)) return false;
    mscc_spin spin = mscc_new_spin();
    for (;;) {
        const mscc_packet packet = mscc_load_relaxed((mscc_packet *)channel->scratch.data + index);
        *data = (uint32_t)packet;
        if (mscc_flag_of(packet) == flag) return true;
        if (!mscc_wait_on(semaphore, MSCC_AWAITS_PACKET, &semaphore->own->doorbell, &spin))
            return false;
    }
}

/* A range of `local` as packets, from number `first` on. */
MSCC_FN bool mscc_channel_put_packets(const mscc_memory_channel *channel, uint64_t first,
                                      uint64_t from, uint64_t bytes, uint32_t flag, uint32_t lane,
                                      uint32_t lanes) {
    if (!mscc_fits(&channel->semaphore, channel->local, from, bytes)) return false;
    for (uint64_t at = 4 * (uint64_t)lane; at < bytes; at += 4 * (uint64_t)lanes) {
        const uint64_t data =
            mscc_read_word(channel->local.data + from + at, mscc_clip(bytes, at, 4), false);
        if (!mscc_channel_put_packet(channel, first + at / 4, (uint32_t)data, flag)) return false;
    }
    return true;
}

/* Waits for those, and writes their data to `local`. */
MSCC_FN bool mscc_channel_unpack_packets(const mscc_memory_channel *channel, uint64_t to,
                                         uint64_t first, uint64_t bytes, uint32_t flag,
                                         uint32_t lane, uint32_t lanes) {
    if (!mscc_fits(&channel->semaphore, channel->local, to, bytes)) return false;
    for (uint64_t at = 4 * (uint64_t)lane; at < bytes; at += 4 * (uint64_t)lanes) {
        uint32_t data = 0;
        if (!mscc_channel_await_packet(channel, first + at / 4, flag, &data)) return false;
        mscc_write_word(channel->local.data + to + at, data, mscc_clip(bytes, at, 4), false);
    }
    return true;
}

MSCC_FN bool mscc_channel_signal(const mscc_memory_channel *channel) {
    return mscc_signal(&channel->semaphore);
}

MSCC_FN bool mscc_channel_wait(const mscc_memory_channel *channel) {
    return mscc_wait(&channel->semaphore);
}

/* ---- Port channels --------------------------------------------------------------------------- */

/* Each call is one thread's, and many may ask at once. A put takes what its thread has written, and
 * what the block had before an mscc_sync_block. The source must stay as it is until a flush, or
 * until the peer has answered a signal that followed. */

MSCC_FN bool mscc_port_put(const mscc_port_channel *channel, uint64_t to, uint64_t from,
                           uint64_t bytes) {
    return mscc_port_ask(channel, to, from, bytes, false, false);
}

/* Arrives after the channel's earlier puts. */
MSCC_FN bool mscc_port_signal(const mscc_port_channel *channel) {
    return mscc_port_ask(channel, 0, 0, 0, true, false);
}

MSCC_FN bool mscc_port_put_with_signal(const mscc_port_channel *channel, uint64_t to, uint64_t from,
                                       uint64_t bytes) {
    return mscc_port_ask(channel, to, from, bytes, true, false);
}

/* Waits until the channel's earlier puts have arrived. */
MSCC_FN bool mscc_port_flush(const mscc_port_channel *channel) {
    return mscc_port_ask(channel, 0, 0, 0, false, true);
}

MSCC_FN bool mscc_port_wait(const mscc_port_channel *channel) {
    return mscc_wait(&channel->semaphore);
}

/* ---- Switch channels ------------------------------------------------------------------------- */

/* `offset` is a multiple of 16 within the binding, which these do not check. Between an access here
 * and one through `local` to the same bytes there must be an mscc_switch_fence, beside whatever
 * orders the two threads. */

/* The sum of all GPUs' 16 bytes, as MSCC_FLOAT16, MSCC_BFLOAT16 or MSCC_FLOAT32. An mscc_vector has
 * `uint32_t word[4]`. */
MSCC_FN mscc_vector mscc_switch_sum(const mscc_switch_channel *channel, uint64_t offset,
                                    mscc_dtype dtype) {
    return mscc_multimem_sum(channel->multicast, offset, dtype);
}

/* To all GPUs. */
MSCC_FN void mscc_switch_store(const mscc_switch_channel *channel, uint64_t offset,
                               mscc_vector vector) {
    mscc_multimem_store(channel->multicast, offset, vector);
}

MSCC_FN void mscc_switch_fence(void) {
    mscc_multimem_fence();
}

#endif
