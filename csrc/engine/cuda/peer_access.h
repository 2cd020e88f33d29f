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

/* A word of one rank's cudaMalloc memory, by which others enable and test their access to that. */
typedef struct mscc_access_offer {
    mscc_handle handle; /* its base is 0 if there is none */
    uint64_t process, stamp;
} mscc_access_offer;

typedef struct mscc_access {
    mscc_access_offer offers[MSCC_MAX_RANKS];
    uint32_t waiting; /* the peers that it has yet to be enabled for */
} mscc_access;

/* Until it has been enabled, the channel cache opens no such memory. */
mscc_status mscc_exchange_offers(mscc_comm *comm, const mscc_module *module,
                                 const mscc_links *links, mscc_access *access);

/* Not collective. It leaves peers `waiting` if the GPU has a call pending until `deadline`. */
void mscc_enable_peer_access(const mscc_comm *comm, const mscc_module *module,
                             const mscc_links *links, mscc_access *access, int64_t deadline);
