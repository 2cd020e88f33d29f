/* The wait for LL packets. */
#pragma once

#include "kernels/protocol/wait.h"

/* Fills `packets[i]`, for each `i` below `count`: from `address` if it is `wanted`, and otherwise
 * with `filler`. All loads of a poll are in flight together. `sender` is the mask of the rank that
 * it comes from. The packets are worthless if the lane has given up.
 *
 * A macro, so that a GPU keeps the packets in registers and works out each address as it needs it.
 */
#define MSCC_POLL_PACKETS(team, packets, i, count, filler, wanted, address, sender)   \
    do {                                                                              \
        MSCC_UNROLLED                                                                 \
        for (uint32_t i = 0; (i) < (count); (i)++)                                    \
            (packets)[i] = mscc_ll16_of(filler, (team)->flag);                        \
        for (mscc_spin spin = mscc_new_spin();;) {                                    \
            uint32_t lacks = 0, missing = 0;                                          \
            MSCC_UNROLLED                                                             \
            for (uint32_t i = 0; (i) < (count); (i)++)                                \
                mscc_ll16_load_if(wanted, address, &(packets)[i]);                    \
            MSCC_UNROLLED                                                             \
            for (uint32_t i = 0; (i) < (count); (i)++)                                \
                lacks |= mscc_ll16_lacks((packets)[i], (team)->flag);                 \
            if (lacks == 0) break;                                                    \
            if (!MSCC_RARELY(mscc_pause((team)->call->own.scratch, &spin))) continue; \
            MSCC_UNROLLED                                                             \
            for (uint32_t i = 0; (i) < (count); (i)++)                                \
                missing |= mscc_ll16_has((packets)[i], (team)->flag) ? 0 : (sender);  \
            if (!mscc_may_wait_on(team, &spin, missing)) break;                       \
        }                                                                             \
    } while (false)
