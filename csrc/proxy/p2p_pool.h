/* Sends between nodes, as the proxies carry them out. kernels/p2p/net_ring.h has the teams' side.
 *
 * An engine has one pool of registered pages, however many peers it sends to. A packet goes from
 * one of the sender's pages to one that the receiver has granted. A sender asks for those, and a
 * receiver's first few senders also get some in advance, which saves them that round trip.
 *
 * A send that fits its ring's capacity must complete with no receiver, so a receiver never refuses
 * for long: when its pages run out, it moves packets that no team is about to read to the heap.
 * Under the proxy's lock. */
#pragma once

#include <sys/queue.h>

#include "proxy/proxy.h"
#include "proxy/ring_sizes.h"

enum { MSCC_MOST_GRANTS = 8 }; /* that a sender has yet to fill */

/* What the two proxies tell each other, as a signal whose word is this times MSCC_MOST_NET_RINGS
 * plus the ring. */
typedef enum mscc_p2p_signal {
    MSCC_PACKET_SENT,  /* its bytes; it is in the oldest granted page */
    MSCC_PAGES_WANTED, /* since the link was made */
    MSCC_TAGS_QUEUED,  /* see mscc_ring_end.queued */
    MSCC_PAGE_GRANTED, /* from the receiver, like the next */
    MSCC_BYTES_TAKEN,  /* its position */
} mscc_p2p_signal;

typedef struct mscc_p2p_packet {
    TAILQ_ENTRY(mscc_p2p_packet) in_order, in_pool;
    uint32_t ring, bytes;
    uint32_t page;
    uint64_t put;  /* the sender's: its number on the connection */
    uint64_t end;  /* the receiver's: its position in the ring, */
    char *spilled; /* and its data, while it has no page */
} mscc_p2p_packet;

typedef TAILQ_HEAD(mscc_p2p_packets, mscc_p2p_packet) mscc_p2p_packets;

/* Counts are since the link was made. */
typedef struct mscc_link_sender {
    mscc_p2p_packets waiting, leaving; /* for a granted page, and on the connection */
    uint64_t filled, sent, wanted, granted;
    uint8_t pages[MSCC_MOST_GRANTS];
    uint64_t position[MSCC_MOST_NET_RINGS];
} mscc_link_sender;

typedef struct mscc_arrived_ring {
    mscc_p2p_packets packets;
    mscc_p2p_packet *unshown, *searched; /* the first that teams cannot see; see header_at */
    uint64_t shown_packets, taken_packets;
    uint64_t arrived, awaited, taken, told; /* positions */
} mscc_arrived_ring;

typedef struct mscc_link_receiver {
    uint64_t wanted, granted, arrived;
    uint32_t in_advance;
    uint8_t pages[MSCC_MOST_GRANTS];
    mscc_arrived_ring rings[MSCC_MOST_NET_RINGS];
} mscc_link_receiver;

/* Both directions with one peer. */
typedef struct mscc_net_link {
    TAILQ_ENTRY(mscc_net_link) in_turn;
    bool is_due;
    int peer;
    struct mscc_p2p_pool *pool;
    mscc_ring *rings;
    mscc_link_sender sender;
    mscc_link_receiver receiver;
} mscc_net_link;

typedef struct mscc_p2p_pool {
    mscc_proxy *proxy;
    mscc_engine engine;
    mscc_pool_sizes sizes;
    char *base;
    TAILQ_HEAD(, mscc_net_link) due; /* the links that have something to do */
    uint32_t due_count;

    /* Of the pages for receiving. */
    uint8_t unused[MSCC_RECEIVING_PAGES];
    uint32_t unused_count, shown, granted, in_advance;
    mscc_p2p_packets unshown; /* those that have a page, oldest first */
} mscc_p2p_pool;

/* ---- p2p_pool.c. These report their own failures to the communicator. ------------------------ */

void mscc_pool_init(mscc_p2p_pool *pool, mscc_proxy *proxy, mscc_engine engine, char *base);
void mscc_pool_on_request(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request);

/* For mscc_net_conn.on_signal. What a peer says may be anything. */
void mscc_pool_on_signal(mscc_net_conn *conn, uint64_t word, uint64_t value);

/* Serves the links that are due. Returns whether it has posted or shown anything. */
bool mscc_pool_advance(mscc_p2p_pool *pool);

void mscc_net_link_release(mscc_net_link *link); /* accepts NULL */

/* For the next two files. `put` has only its offsets and its length. */
void mscc_net_link_make_due(mscc_net_link *link);
void mscc_net_link_tell(const mscc_net_link *link, mscc_p2p_signal signal, uint32_t ring,
                        uint64_t value, mscc_put put);
mscc_status mscc_net_link_fail_damaged(void);

/* ---- p2p_sender.c ---------------------------------------------------------------------------- */

mscc_status mscc_sender_on_filled(mscc_net_link *link, uint32_t ring, uint64_t page,
                                  uint64_t position);
mscc_status mscc_sender_on_grant(mscc_net_link *link, uint64_t page);
mscc_status mscc_sender_on_taken(mscc_net_link *link, uint32_t ring, uint64_t position);
void mscc_sender_advance(mscc_net_link *link, bool *moved);

/* Frees the pages of the packets that have left. Accepts NULL. */
void mscc_sender_retire(mscc_net_link *link);

/* ---- p2p_receiver.c -------------------------------------------------------------------------- */

void mscc_receiver_on_wanted(mscc_net_link *link, uint64_t pages);
mscc_status mscc_receiver_on_packet(mscc_net_link *link, uint32_t ring, uint64_t bytes);
void mscc_receiver_on_taken(mscc_net_link *link, uint32_t ring, uint64_t position);

/* Leaves the link due if it lacks a page. */
mscc_status mscc_receiver_advance(mscc_net_link *link, bool *moved);

/* Of the message that starts at `position`, or zeros. Positions that rise are found at once. */
mscc_p2p_header mscc_receiver_header_at(mscc_net_link *link, uint64_t position);
