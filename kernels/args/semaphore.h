/* The memory behind the handles of mscc_channels.h. */
#pragma once

#include "kernels/args/call.h"

/* One end of a semaphore. The peer writes only to the first half. */
typedef struct mscc_semaphore_state {
    uint64_t received;
    uint32_t doorbell; /* set while a thread of the host sleeps */
    uint32_t padding[13];
    uint64_t sent, taken;
    uint64_t more_padding[6];
} mscc_semaphore_state;

/* Where the waits of one engine for one peer report to. In host memory, pinned for a GPU. */
typedef struct mscc_channel_status {
    mscc_status_block status_block;
    uint64_t failed;
} mscc_channel_status;

/* In place of a signature's kind. */
enum { MSCC_AWAITS_SIGNAL = 32, MSCC_AWAITS_PACKET, MSCC_AWAITS_PROXY };
