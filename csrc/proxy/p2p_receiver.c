/* The receiving end of a link between nodes: see p2p_pool.h. */
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "proxy/proxy_state.h"

/* Some pages may stay in use for ever. Those shown to teams that have not asked for them get a
 * third of the pool, and so do those granted in advance. A sender may also stop before it fills its
 * grants, so once half of the pool is granted, a sender gets one page at a time. */
enum { THIRD = MSCC_RECEIVING_PAGES / 3, HALF = MSCC_RECEIVING_PAGES / 2, NO_PAGE = UINT8_MAX };

static char *data_of(const mscc_p2p_pool *pool, const mscc_p2p_packet *packet) {
    if (packet->spilled) return packet->spilled;
    return pool->base + pool->sizes.pages_at + (size_t)packet->page * pool->sizes.page_bytes;
}

/* The newest packet is the last that anybody will need. `*page` is NO_PAGE if there is none. */
static mscc_status take_page(mscc_p2p_pool *pool, uint32_t *page) {
    mscc_p2p_packet *newest = TAILQ_LAST(&pool->unshown, mscc_p2p_packets);
    *page = pool->unused_count != 0 ? pool->unused[--pool->unused_count] : NO_PAGE;
    if (*page != NO_PAGE || !newest) return MSCC_OK;
    char *copy = malloc(newest->bytes);
    if (!copy) return mscc_fail_errno("keep a message that came before its receive");
    newest->spilled = memcpy(copy, data_of(pool, newest), newest->bytes);
    TAILQ_REMOVE(&pool->unshown, newest, in_pool);
    *page = newest->page;
    return MSCC_OK;
}

/* Gives the packet a page that stays its own. Sets `*has_page` to false if there is none now. */
static mscc_status pin(mscc_p2p_pool *pool, mscc_p2p_packet *packet, bool *has_page) {
    char *spilled = packet->spilled;
    *has_page = true;
    if (!spilled) {
        TAILQ_REMOVE(&pool->unshown, packet, in_pool);
        return MSCC_OK;
    }
    MSCC_TRY(take_page(pool, &packet->page));
    *has_page = packet->page != NO_PAGE;
    if (!*has_page) return MSCC_OK;
    packet->spilled = NULL;
    memcpy(data_of(pool, packet), spilled, packet->bytes);
    free(spilled);
    return MSCC_OK;
}

static mscc_status show_packets(mscc_net_link *link, uint32_t index, bool *moved) {
    mscc_p2p_pool *pool = link->pool;
    mscc_arrived_ring *ring = &link->receiver.rings[index];
    mscc_ring_end *end = &link->rings[index].end[MSCC_RECV];
    for (mscc_p2p_packet *packet; (packet = ring->unshown) &&
                                  ring->shown_packets - ring->taken_packets < MSCC_SHOWN_PACKETS;) {
        const bool is_awaited = packet->end - packet->bytes < ring->awaited;
        if (!is_awaited && (packet->spilled || pool->shown >= THIRD)) break;
        bool has_page = false;
        MSCC_TRY(pin(pool, packet, &has_page));
        if (!has_page) {
            mscc_net_link_make_due(link);
            break;
        }
        const uint64_t number = ring->shown_packets++;
        const uint64_t shown = (number + 1) << MSCC_SHOWN_NUMBER_AT |
                               (uint64_t)packet->page << MSCC_SHOWN_PAGE_AT | packet->bytes;
        __atomic_store_n(&end->shown[number % MSCC_SHOWN_PACKETS], shown, __ATOMIC_RELEASE);
        ring->unshown = TAILQ_NEXT(packet, in_order);
        pool->shown++;
        *moved = true;
    }
    return MSCC_OK;
}

/* The first senders get most, since a pipeline's stage has only one or two. */
void mscc_receiver_on_wanted(mscc_net_link *link, uint64_t pages) {
    mscc_link_receiver *receiver = &link->receiver;
    const uint32_t left = THIRD - link->pool->in_advance;
    if (receiver->in_advance == 0) {
        receiver->in_advance = MSCC_MAX_OF(left / 4, left != 0 ? 1u : 0u);
        link->pool->in_advance += receiver->in_advance;
    }
    receiver->wanted = pages;
}

mscc_status mscc_receiver_on_packet(mscc_net_link *link, uint32_t index, uint64_t bytes) {
    mscc_p2p_pool *pool = link->pool;
    mscc_link_receiver *receiver = &link->receiver;
    mscc_arrived_ring *ring = &receiver->rings[index];
    if (receiver->arrived == receiver->granted || bytes == 0 || bytes > pool->sizes.page_bytes ||
        bytes % MSCC_RING_UNIT != 0 ||
        ring->arrived + bytes - ring->taken > pool->sizes.capacity + MSCC_RING_SPARE_BYTES) {
        return mscc_net_link_fail_damaged();
    }
    mscc_p2p_packet *packet = malloc(sizeof *packet);
    if (!packet) return mscc_fail_errno("keep a peer's message");
    *packet = (mscc_p2p_packet){.bytes = (uint32_t)bytes,
                                .page = receiver->pages[receiver->arrived++ % MSCC_MOST_GRANTS],
                                .end = ring->arrived += bytes};
    pool->granted--;
    TAILQ_INSERT_TAIL(&ring->packets, packet, in_order);
    TAILQ_INSERT_TAIL(&pool->unshown, packet, in_pool);
    if (!ring->unshown) ring->unshown = packet;
    MSCC_TRY(show_packets(link, index, &(bool){false}));
    __atomic_store_n(&link->rings[index].end[MSCC_RECV].theirs, ring->arrived, __ATOMIC_RELEASE);
    return MSCC_OK;
}

/* A team takes one packet at a time, of those that it has been shown. */
void mscc_receiver_on_taken(mscc_net_link *link, uint32_t index, uint64_t position) {
    mscc_p2p_pool *pool = link->pool;
    mscc_arrived_ring *ring = &link->receiver.rings[index];
    mscc_p2p_packet *packet = TAILQ_FIRST(&ring->packets);
    TAILQ_REMOVE(&ring->packets, packet, in_order);
    if (ring->searched == packet) ring->searched = NULL;
    ring->taken = position;
    ring->taken_packets++;
    pool->unused[pool->unused_count++] = (uint8_t)packet->page;
    pool->shown--;
    free(packet);
}

static mscc_status grant_pages(mscc_net_link *link, bool *moved) {
    mscc_link_receiver *receiver = &link->receiver;
    const uint64_t asked_for = MSCC_MAX_OF(receiver->wanted, receiver->arrived) - receiver->arrived;
    const uint64_t open = MSCC_MIN_OF(asked_for + receiver->in_advance, (uint64_t)MSCC_MOST_GRANTS);
    while (receiver->granted - receiver->arrived < open) {
        if (receiver->granted != receiver->arrived && link->pool->granted >= HALF) break;
        uint32_t page = NO_PAGE;
        MSCC_TRY(take_page(link->pool, &page));
        if (page == NO_PAGE) {
            mscc_net_link_make_due(link);
            break;
        }
        receiver->pages[receiver->granted++ % MSCC_MOST_GRANTS] = (uint8_t)page;
        link->pool->granted++;
        mscc_net_link_tell(link, MSCC_PAGE_GRANTED, 0, page, (mscc_put){0});
        *moved = true;
    }
    return MSCC_OK;
}

mscc_status mscc_receiver_advance(mscc_net_link *link, bool *moved) {
    for (uint32_t index = 0; index < 1u << link->pool->sizes.ring_shift; index++) {
        mscc_arrived_ring *ring = &link->receiver.rings[index];
        MSCC_TRY(show_packets(link, index, moved));
        if (ring->told == ring->taken) continue;
        mscc_net_link_tell(link, MSCC_BYTES_TAKEN, index, ring->told = ring->taken, (mscc_put){0});
        *moved = true;
    }
    return grant_pages(link, moved);
}

mscc_p2p_header mscc_receiver_header_at(mscc_net_link *link, uint64_t position) {
    mscc_arrived_ring *ring = &link->receiver.rings[0];
    mscc_p2p_header header = {0};
    mscc_p2p_packet *packet = ring->searched;
    if (!packet || packet->end - packet->bytes > position) packet = TAILQ_FIRST(&ring->packets);
    while (packet && packet->end <= position) packet = TAILQ_NEXT(packet, in_order);
    if (!packet) return header;
    if (packet != TAILQ_FIRST(&ring->packets)) ring->searched = packet;
    memcpy(&header, data_of(link->pool, packet), sizeof header);
    return header;
}
