/* A path of the verbs net is an RC queue pair: the handle that its ends exchange, and how they
 * connect with it. */
#pragma once

#include <pthread.h>

#include "transport/net/verbs/port.h"

#ifdef MSCC_WITH_VERBS
/* What all queue pairs of an mscc_port_queue share. They reach only memory of this domain. */
typedef struct mscc_verbs_queue {
    struct ibv_pd *domain;
    struct ibv_comp_channel *events;
    struct ibv_cq *completions;
    struct ibv_srq *receives;
    struct ibv_mr *messages;
    mscc_ib_fault fault;
} mscc_verbs_queue;

typedef struct mscc_verbs_handle { /* little-endian */
    uint32_t format;               /* byte 0 */
    uint32_t number, first_packet; /* bytes 4, 8: the queue pair's, 24 bits each */
    uint32_t largest_message;      /* byte 12 */
    uint8_t gid[16];               /* byte 16 */
    uint16_t lid;                  /* byte 32 */
    uint8_t gid_kind, mtu;         /* bytes 34, 35: mscc_gid_kind, ibv_mtu */
    uint8_t needs_gid, unused[7];  /* bytes 36, 37 */
    mscc_ece ece;                  /* byte 44: its vendor is 0 if it offers none */
} mscc_verbs_handle;
_Static_assert(sizeof(mscc_verbs_handle) == sizeof(mscc_path_handle),
               "a new layout needs a new format");

typedef struct mscc_queue_pair {
    struct ibv_qp *queues;
    const mscc_ib_port *port;
    uint32_t most_inline;
    mscc_verbs_handle own, theirs;

    /* Where the first try finds no path, a thread goes on trying. */
    pthread_t thread;
    bool has_thread;
    atomic_bool is_stopping;
    atomic_int outcome; /* 0 once it can send, EINPROGRESS, or why it never will */
} mscc_queue_pair;

/* As in mscc_rdma_provider. */
mscc_status mscc_queue_pair_open(mscc_path *path, mscc_path_handle *own);
mscc_status mscc_queue_pair_connect(mscc_path *path, const mscc_path_handle *theirs);
bool mscc_queue_pair_stop(mscc_path *path);
void mscc_queue_pair_close(mscc_path *path);

/* Says whether it can send yet, or fails if it never will. */
mscc_status mscc_queue_pair_check(const mscc_queue_pair *pair, bool *is_ready);

/* Formats a GID, into a text of at least 48 bytes. */
const char *mscc_say_gid(mscc_text *text, const uint8_t gid[16]);
#endif
