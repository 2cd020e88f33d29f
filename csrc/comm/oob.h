/* Out-of-band (OOB) messages, for set-up. A communicator queues them until a thread takes them. */
#pragma once

#include "comm/error_text.h"

/* Set-ups that may run at the same time have separate tags. */
enum {
    MSCC_OOB_HOST = 1,
    MSCC_OOB_CUDA,
    MSCC_OOB_SUSPEND,
    MSCC_OOB_PATH_TEST,
    MSCC_OOB_P2P_LINKS /* and up */
};

/* Namespaces for callers' own tags. mscc_tagged keeps them apart from the fixed tags above. */
enum {
    MSCC_TAGS_OF_MEMORY = 1,
    MSCC_TAGS_OF_CONNECTIONS,
    MSCC_TAGS_OF_SWITCHES,
    MSCC_TAGS_OF_TUNING,
    MSCC_TAGS_OF_GPU_RINGS,
    MSCC_TAGS_OF_RESUMED_RINGS,
};
static inline uint64_t mscc_tagged(uint64_t tags, int tag) {
    return tags << 32 | (uint32_t)tag;
}

/* A payload to and from any rank of the group, this one too. Both take the lock themselves. Only
 * within a node does a descriptor travel; `descriptor` may be NULL. A failed wait is final. */
void mscc_oob_send(mscc_comm *comm, int peer, uint64_t oob_tag, const void *data, size_t bytes,
                   int descriptor);
mscc_status mscc_oob_recv(mscc_comm *comm, int peer, uint64_t oob_tag, void *data, size_t bytes,
                          int *descriptor);

/* mscc_oob_send, under the lock. */
void mscc_oob_post(mscc_comm *comm, int peer, uint64_t oob_tag, const void *data, size_t bytes,
                   int descriptor);

/* These four are under the lock. Delivering takes the descriptor and leaves -1. Taking removes the
 * oldest match, if there is one; only payloads have a tag, and the root sends as rank 0. */
void mscc_oob_deliver(mscc_comm *comm, const mscc_message *message, int *descriptor);
bool mscc_oob_take(mscc_comm *comm, mscc_kind kind, int from, uint64_t oob_tag,
                   mscc_message *message, int *descriptor);
void mscc_oob_discard(mscc_comm *comm);
bool mscc_oob_has_waited(const mscc_comm *comm, int from, uint64_t oob_tag, int64_t since);

/* One round of a set-up's wait, begun at `since`, for the ranks of `absent`: fails if they can no
 * longer come, and otherwise waits for an event, for at most `pause`. Under the lock, which it
 * releases meanwhile. */
mscc_status mscc_oob_await(mscc_comm *comm, mscc_stage stage, mscc_ranks absent, int64_t since,
                           int64_t pause);

/* Only its checks for the group's error, Ctrl-C and the timeout. */
mscc_status mscc_oob_may_wait(const mscc_comm *comm, mscc_stage stage, mscc_ranks absent,
                              int64_t since);

/* Waits in that way for the next message of `kind` from the bootstrap root. MSCC_ERR_ARGUMENT if
 * the root does not know the bootstrap id. */
mscc_status mscc_oob_await_root(mscc_comm *comm, const mscc_link *root, mscc_kind kind,
                                mscc_stage stage, int64_t since, mscc_message *message);

/* The rest is within the node, and uses local ranks.
 *
 * Waits for the next payload on `oob_tag` from each rank in `senders`, until the communicator's
 * time-out. Their contents go to `all` and `descriptors`, by rank; either may be NULL. The caller
 * closes the descriptors, even after a failure. */
mscc_status mscc_oob_collect(mscc_comm *comm, uint64_t oob_tag, uint32_t senders, void *all,
                             size_t bytes, int *descriptors);

/* An all-gather of at most MSCC_OOB_PAYLOAD_BYTES from each rank. */
mscc_status mscc_oob_allgather(mscc_comm *comm, uint64_t oob_tag, const void *mine, void *all,
                               size_t bytes);

/* Makes a segment of `bytes` for this rank and maps every peer's. With a mask of `peers` it maps
 * only those, and one that cannot be mapped is no failure, but is taken out of the mask. */
mscc_status mscc_oob_share_segments(mscc_comm *comm, uint64_t oob_tag,
                                    const mscc_transport *transport, int device, size_t bytes,
                                    mscc_segment segments[], uint32_t *peers);

/* The ranks that the bootstrap root is still waiting for, and whether it has named any. Under the
 * lock. */
void mscc_oob_on_absent(mscc_comm *comm, const mscc_ranks *absent);
bool mscc_oob_knows_absent(const mscc_comm *comm);
