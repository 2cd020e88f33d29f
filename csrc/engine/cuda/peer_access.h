/* Testing peer access with data, and enabling it for users' memory. A driver may grant access over
 * which nothing arrives. All of this is under a device guard. */
#pragma once

#include "engine/cuda/topology.h"

/* Copies a word with a kernel, as the algorithms would, and waits for that. */
mscc_status mscc_copy_word_on_gpu(const mscc_module *module, uint64_t *to, const uint64_t *from);

/* What each rank's memory needs for a test. */
typedef struct mscc_probe {
    uint64_t stamp, written_by[MSCC_MAX_RANKS], read_from[MSCC_MAX_RANKS];
} mscc_probe;

/* These are collective over the local ranks. */

/* Sets `*yes` to whether it was true on all. */
mscc_status mscc_all_say(mscc_comm *comm, bool *yes);

/* Writes to and reads from the probes of `peers`, each of which must have this rank among its own.
 * Sets `*failed` to those of them with which data did not arrive here. */
mscc_status mscc_test_access(mscc_comm *comm, const mscc_module *module, mscc_probe *const probes[],
                             uint32_t peers, uint32_t *failed);

/* Sets `*works` to whether all ranks can now map each other's cudaMalloc memory. */
mscc_status mscc_enable_peer_access(mscc_comm *comm, const mscc_module *module,
                                    const mscc_links *links, bool *works);
