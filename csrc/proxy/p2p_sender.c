/* The sending end of a link between nodes: see p2p_pool.h. */
#include <stdlib.h>

#include "proxy/proxy_state.h"

/* NULL before the link's first put. */
static const mscc_proxy_conn *conn_of(const mscc_net_link *link) {
    return link->pool->proxy->peers[link->peer]->conns[1][link->pool->engine][MSCC_SENDING_END];
}

/* For a word that only the proxy writes. */
static void count_up(uint64_t *word) {
    __atomic_store_n(word, __atomic_load_n(word, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
}

mscc_status mscc_sender_on_filled(mscc_net_link *link, uint32_t ring, uint64_t page,
                                  uint64_t position) {
    mscc_link_sender *sender = &link->sender;
    mscc_p2p_packet *packet = malloc(sizeof *packet);
    if (!packet) return mscc_fail_errno("queue a message");
    *packet = (mscc_p2p_packet){.ring = ring,
                                .bytes = (uint32_t)(position - sender->position[ring]),
                                .page = (uint32_t)page};
    sender->position[ring] = position;
    sender->filled++;
    TAILQ_INSERT_TAIL(&sender->waiting, packet, in_order);
    return MSCC_OK;
}

mscc_status mscc_sender_on_grant(mscc_net_link *link, uint64_t page) {
    mscc_link_sender *sender = &link->sender;
    if (sender->granted - sender->sent == MSCC_MOST_GRANTS ||
        page - link->pool->sizes.sending_pages >= MSCC_RECEIVING_PAGES) {
        return mscc_net_link_fail_damaged();
    }
    sender->pages[sender->granted++ % MSCC_MOST_GRANTS] = (uint8_t)page;
    return MSCC_OK;
}

mscc_status mscc_sender_on_taken(mscc_net_link *link, uint32_t ring, uint64_t position) {
    uint64_t *theirs = &link->rings[ring].end[MSCC_SEND].theirs;
    if (position < __atomic_load_n(theirs, __ATOMIC_RELAXED) ||
        position > link->sender.position[ring] || position % MSCC_RING_UNIT != 0) {
        return mscc_net_link_fail_damaged();
    }
    __atomic_store_n(theirs, position, __ATOMIC_RELAXED);
    return MSCC_OK;
}

/* A connection that has failed drops its puts, and those have not left. */
void mscc_sender_retire(mscc_net_link *link) {
    const mscc_proxy_conn *conn = link ? conn_of(link) : NULL;
    if (!conn || !conn->was_open) return;
    mscc_p2p_packets *leaving = &link->sender.leaving;
    for (mscc_p2p_packet *packet = TAILQ_FIRST(leaving), *next;
         packet && packet->put < conn->net.finished; packet = next) {
        next = TAILQ_NEXT(packet, in_order);
        TAILQ_REMOVE(leaving, packet, in_order);
        count_up(&((uint64_t *)link->pool->base)[packet->page]);
        count_up(&link->rings[packet->ring].end[MSCC_SEND].flushed);
        free(packet);
    }
}

void mscc_sender_advance(mscc_net_link *link, bool *moved) {
    mscc_link_sender *sender = &link->sender;
    const uint64_t page_bytes = link->pool->sizes.page_bytes;
    for (mscc_p2p_packet *packet;
         sender->sent < sender->granted && (packet = TAILQ_FIRST(&sender->waiting));) {
        const uint8_t their_page = sender->pages[sender->sent++ % MSCC_MOST_GRANTS];
        packet->put = conn_of(link) ? conn_of(link)->net.queued : 0;
        TAILQ_REMOVE(&sender->waiting, packet, in_order);
        TAILQ_INSERT_TAIL(&sender->leaving, packet, in_order);
        mscc_net_link_tell(link, MSCC_PACKET_SENT, packet->ring, packet->bytes,
                           (mscc_put){.from = packet->page * page_bytes,
                                      .to = their_page * page_bytes,
                                      .bytes = packet->bytes});
        *moved = true;
    }
    if (sender->filled <= sender->granted || sender->filled == sender->wanted) return;
    sender->wanted = sender->filled;
    mscc_net_link_tell(link, MSCC_PAGES_WANTED, 0, sender->wanted, (mscc_put){0});
    *moved = true;
}
