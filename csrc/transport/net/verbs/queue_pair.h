/* An RC queue pair: the handle that its ends exchange, and how they connect with it. */
#pragma once

#include "base/text.h"
#include "transport/net/verbs/port.h"

#ifdef MSCC_WITH_VERBS
/* A queue pair reaches only memory of its own protection domain. Each region has one to itself, so
 * no key lets a peer write to any but its connection's region. */
typedef struct mscc_verbs_mr {
    struct ibv_pd *domain;
    struct ibv_mr *data; /* NULL if the region has only words */
} mscc_verbs_mr;

static inline const mscc_verbs_mr *mscc_verbs_mr_of(const mscc_region *region) {
    return region->registration;
}

typedef enum mscc_role { MSCC_SENDER, MSCC_RECEIVER, MSCC_FLUSHER } mscc_role;

typedef struct mscc_verbs_handle { /* little-endian */
    uint32_t format;               /* byte 0 */
    uint32_t number, first_packet; /* bytes 4, 8: the queue pair's, 24 bits each */
    uint32_t largest_message;      /* byte 12 */
    uint8_t gid[16];               /* byte 16 */
    uint16_t lid;                  /* byte 32 */
    uint8_t role, gid_kind, mtu;   /* bytes 34 to 36: mscc_role, mscc_gid_kind, ibv_mtu */
    uint8_t needs_gid, unused[6];  /* bytes 37, 38 */
    uint32_t key;                  /* byte 44: of a receiver's data */
    uint64_t address;              /* byte 48: likewise */
} mscc_verbs_handle;
_Static_assert(sizeof(mscc_verbs_handle) == 56, "a new layout needs a new format");
_Static_assert(sizeof(mscc_verbs_handle) <= MSCC_CONN_HANDLE_BYTES,
               "it travels in a connection's handle");

typedef struct mscc_queue_pair {
    struct ibv_qp *queues;
    uint32_t most_inline;
    mscc_verbs_handle handle;
} mscc_queue_pair;

/* `depth` is that of the queue which the role uses. Receives may be posted from now on. */
mscc_status mscc_queue_pair_open(mscc_queue_pair *pair, const mscc_region *region, mscc_role role,
                                 struct ibv_cq *completions, uint32_t depth);

/* `theirs` may hold anything. A flusher connects to its own handle. */
mscc_status mscc_queue_pair_connect(mscc_queue_pair *pair, const mscc_ib_port *port,
                                    const mscc_verbs_handle *theirs);

/* Formats a GID, into a text of at least 48 bytes. */
const char *mscc_say_gid(mscc_text *text, const uint8_t gid[16]);
#endif
