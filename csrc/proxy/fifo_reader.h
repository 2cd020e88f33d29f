/* The host's end of a FIFO that teams post requests to. */
#pragma once

#include "base/system.h"
#include "kernels/args/fifo.h"

#define MSCC_LONG_BACKOFF MSCC_MS

/* Request `number`, or NULL if it has not been posted yet. */
static inline const mscc_port_request *mscc_fifo_peek(const mscc_fifo *fifo, uint64_t number) {
    const uint64_t *stamp = &fifo->entries[number % MSCC_FIFO_ENTRIES].stamp;
    const bool is_there = __atomic_load_n(stamp, __ATOMIC_ACQUIRE) == number + 1;
    return is_there ? &fifo->entries[number % MSCC_FIFO_ENTRIES].request : NULL;
}

/* Nothing tells the host that a kernel has posted, so a GPU's FIFO is polled: continuously just
 * after a request, then with a short back-off, and finally with a long one. */
static inline int64_t mscc_fifo_backoff(int64_t idle_for) {
    return idle_for < 3 * MSCC_MS ? 0 : idle_for < 200 * MSCC_MS ? MSCC_MS / 20 : MSCC_LONG_BACKOFF;
}
