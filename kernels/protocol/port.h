/* A team's side of a port channel. Each function is for one lane; many may post at once. */
#pragma once

#include "kernels/args/fifo.h"
#include "kernels/protocol/channel_wait.h"

/* Back-pressure. The proxy never waits for a peer, so room comes unless the proxy has stopped. */
MSCC_COLD bool mscc_port_await_room(mscc_proxy_port port, uint64_t number) {
    mscc_spin spin = mscc_new_spin();
    for (;;) {
        const uint64_t taken = mscc_load_acquire(&port.fifo->taken);
        mscc_store_release(&port.state->taken, taken);
        if (number - taken < MSCC_FIFO_ENTRIES) return true;
        if (mscc_port_pause(&port, &port.fifo->doorbell, &spin) &&
            mscc_load_relaxed(&port.fifo->closed))
            return false;
    }
}

/* Publishes what the lane has written, or has seen written, before the proxy reads it. */
MSCC_FN void mscc_port_write(mscc_fifo *fifo, uint64_t number, mscc_port_request request) {
    fifo->entries[number % MSCC_FIFO_ENTRIES].request = request;
    mscc_store_release(&fifo->entries[number % MSCC_FIFO_ENTRIES].stamp, number + 1);
}

MSCC_FN bool mscc_port_has_room(const mscc_proxy_port *port, uint64_t number) {
    return number - mscc_load_acquire(&port->state->taken) < MSCC_FIFO_ENTRIES ||
           mscc_port_await_room(*port, number);
}

/* To the proxy of a communicator. */
MSCC_FN void mscc_port_post(const mscc_proxy_port *port, mscc_port_request request) {
    const uint64_t number = mscc_add(&port->state->posted, 1);
    if (mscc_port_has_room(port, number)) mscc_port_write(port->fifo, number, request);
}

/* The proxy finds these two together, and so can send them in one packet. */
MSCC_FN void mscc_port_post_both(const mscc_proxy_port *port, mscc_port_request first,
                                 mscc_port_request second) {
    const uint64_t number = mscc_add(&port->state->posted, 2);
    if (!mscc_port_has_room(port, number + 1)) return;
    mscc_port_write(port->fifo, number + 1, second);
    mscc_port_write(port->fifo, number, first);
}

/* A user's proxy service may not be running at all, so this wait can time out. */
MSCC_FN bool mscc_port_await_taken(const mscc_port_channel *channel, uint64_t count) {
    mscc_spin spin = mscc_new_spin();
    uint64_t taken;
    while ((taken = mscc_load_acquire(&channel->fifo->taken)) < count) {
        if (!mscc_wait_on(&channel->semaphore, MSCC_AWAITS_PROXY, &channel->fifo->doorbell,
                          &spin)) {
            return false;
        }
    }
    mscc_store_release(&channel->state->taken, taken);
    return true;
}

/* To a proxy service, which counts a request as taken once it has carried it out. There `peer` is a
 * semaphore's id, `region` holds those of two memories, and `signal` and `flush` are booleans. */
MSCC_FN bool mscc_port_ask(const mscc_port_channel *channel, uint64_t to, uint64_t from,
                           uint64_t bytes, bool signal, bool flush) {
    if (!mscc_is_usable(&channel->semaphore)) return false;
    const uint64_t number = mscc_add(&channel->state->posted, 1);
    if (number >= mscc_load_acquire(&channel->state->taken) + MSCC_FIFO_ENTRIES &&
        !mscc_port_await_taken(channel, number + 1 - MSCC_FIFO_ENTRIES)) {
        mscc_store_relaxed(&channel->fifo->has_gap, 1);
        return false;
    }
    const uint64_t memories = (uint64_t)channel->remote_id << 32 | channel->local_id;
    const mscc_port_request request = {
        channel->semaphore_id, memories, from, to, bytes, signal, flush, 0};
    mscc_port_write(channel->fifo, number, request);
    mscc_wake(&channel->fifo->proxy_doorbell);
    return !flush ||
           (mscc_port_await_taken(channel, number + 1) &&
            mscc_load_relaxed(&channel->semaphore.channel_status->status_block.abort) == 0);
}
