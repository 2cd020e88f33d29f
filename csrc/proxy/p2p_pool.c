/* What the senders and the receivers of a pool share: their links, and who tells them what. */
#include <stdlib.h>

#include "base/system.h"
#include "proxy/proxy_state.h"

void mscc_pool_init(mscc_p2p_pool *pool, mscc_proxy *proxy, mscc_engine engine, char *base) {
    *pool = (mscc_p2p_pool){
        .proxy = proxy, .engine = engine, .sizes = mscc_pool_sizes_of(proxy->comm, engine)};
    pool->base = base;
    TAILQ_INIT(&pool->due);
    TAILQ_INIT(&pool->unshown);
    for (uint32_t i = MSCC_RECEIVING_PAGES; i-- > 0;)
        pool->unused[pool->unused_count++] = (uint8_t)(pool->sizes.sending_pages + i);
}

/* The engine's pool must have been made. */
static mscc_status link_of(mscc_proxy *proxy, mscc_engine engine, int peer, mscc_net_link **out) {
    mscc_peer_conns *peer_conns = NULL;
    MSCC_TRY(mscc_peer_conns_of(proxy, peer, &peer_conns));
    if ((*out = peer_conns->links[engine])) return MSCC_OK;
    mscc_net_link *link = calloc(1, sizeof *link);
    if (!link) return mscc_fail_errno("allocate a connection");
    link->peer = peer;
    link->pool = &proxy->pools[engine];
    link->rings = mscc_rings_in_pool(link->pool->base, &link->pool->sizes, peer);
    TAILQ_INIT(&link->sender.waiting);
    TAILQ_INIT(&link->sender.leaving);
    for (int i = 0; i < MSCC_MOST_NET_RINGS; i++) TAILQ_INIT(&link->receiver.rings[i].packets);
    *out = peer_conns->links[engine] = link;
    return MSCC_OK;
}

static void release_packets(const mscc_p2p_packets *packets) {
    for (mscc_p2p_packet *packet = TAILQ_FIRST(packets), *next; packet; packet = next) {
        next = TAILQ_NEXT(packet, in_order);
        free(packet->spilled);
        free(packet);
    }
}

void mscc_net_link_release(mscc_net_link *link) {
    if (!link) return;
    release_packets(&link->sender.waiting);
    release_packets(&link->sender.leaving);
    for (int i = 0; i < MSCC_MOST_NET_RINGS; i++) release_packets(&link->receiver.rings[i].packets);
    free(link);
}

void mscc_net_link_make_due(mscc_net_link *link) {
    if (link->is_due) return;
    link->is_due = true;
    link->pool->due_count++;
    TAILQ_INSERT_TAIL(&link->pool->due, link, in_turn);
}

void mscc_net_link_tell(const mscc_net_link *link, mscc_p2p_signal signal, uint32_t ring,
                        uint64_t value, mscc_put put) {
    put.word = (uint64_t)signal * MSCC_MOST_NET_RINGS + ring;
    put.value = value;
    put.flush_word = MSCC_NO_WORD;
    mscc_proxy_put(link->pool->proxy, link->pool->engine,
                   signal < MSCC_PAGE_GRANTED ? MSCC_SENDING_END : MSCC_RECEIVING_END, link->peer,
                   put);
}

mscc_status mscc_net_link_fail_damaged(void) {
    return mscc_fail(MSCC_ERR_SYSTEM,
                     "a packet is out of turn; check that all ranks run the same build");
}

/* ---- From teams and from peers --------------------------------------------------------------- */

static mscc_status on_request(mscc_net_link *link, const mscc_port_request *request) {
    const uint32_t ring = (uint32_t)request->to;
    mscc_net_link_make_due(link);
    switch ((mscc_p2p_news)request->signal) {
        case MSCC_HAS_FILLED:
            return mscc_sender_on_filled(link, ring, request->from, request->value);
        case MSCC_HAS_QUEUED:
            mscc_net_link_tell(link, MSCC_TAGS_QUEUED, ring, request->value, (mscc_put){0});
            break;
        case MSCC_AWAITS_BYTES: link->receiver.rings[ring].awaited = request->value; break;
        case MSCC_HAS_TAKEN: mscc_receiver_on_taken(link, ring, request->value); break;
    }
    return MSCC_OK;
}

void mscc_pool_on_request(mscc_proxy *proxy, mscc_engine engine, const mscc_port_request *request) {
    mscc_net_link *link = NULL;
    mscc_status status = link_of(proxy, engine, (int)request->peer, &link);
    if (status == MSCC_OK) status = on_request(link, request);
    if (status != MSCC_OK) mscc_proxy_conn_fail(proxy, status, (int)request->peer, true);
}

static mscc_status on_signal(mscc_net_link *link, uint64_t word, uint64_t value) {
    const uint32_t ring = (uint32_t)(word % MSCC_MOST_NET_RINGS);
    if (ring >> link->pool->sizes.ring_shift) return mscc_net_link_fail_damaged();
    mscc_net_link_make_due(link);
    switch (word / MSCC_MOST_NET_RINGS) {
        case MSCC_PACKET_SENT: return mscc_receiver_on_packet(link, ring, value);
        case MSCC_PAGES_WANTED: mscc_receiver_on_wanted(link, value); return MSCC_OK;
        case MSCC_TAGS_QUEUED:
            __atomic_store_n(&link->rings[ring].end[MSCC_RECV].queued, value, __ATOMIC_RELAXED);
            return MSCC_OK;
        case MSCC_PAGE_GRANTED: return mscc_sender_on_grant(link, value);
        case MSCC_BYTES_TAKEN: return mscc_sender_on_taken(link, ring, value);
        default: return mscc_net_link_fail_damaged();
    }
}

void mscc_pool_on_signal(mscc_net_conn *net_conn, uint64_t word, uint64_t value) {
    const mscc_proxy_conn *conn = net_conn->owner;
    mscc_proxy *proxy = net_conn->region->cq->owner;
    mscc_net_link *link = NULL;
    mscc_status status = link_of(proxy, conn->engine, conn->peer, &link);
    if (status == MSCC_OK) status = on_signal(link, word, value);
    if (status != MSCC_OK) mscc_proxy_conn_fail(proxy, status, conn->peer, false);
    if (conn->engine == MSCC_CUDA) proxy->gpu_busy_at = mscc_now();
}

/* A link that lacks a page goes to the end, ahead of those that become due later. */
bool mscc_pool_advance(mscc_p2p_pool *pool) {
    bool moved = false;
    for (uint32_t turns = pool->due_count; turns > 0; turns--) {
        mscc_net_link *link = TAILQ_FIRST(&pool->due);
        TAILQ_REMOVE(&pool->due, link, in_turn);
        pool->due_count--;
        link->is_due = false;
        mscc_sender_advance(link, &moved);
        const mscc_status status = mscc_receiver_advance(link, &moved);
        if (status != MSCC_OK) mscc_proxy_conn_fail(pool->proxy, status, link->peer, false);
    }
    return moved;
}

mscc_p2p_header mscc_proxy_header_at(mscc_proxy *proxy, int peer, uint64_t position) {
    pthread_mutex_lock(&proxy->lock);
    const mscc_p2p_header header =
        mscc_receiver_header_at(proxy->peers[peer]->links[MSCC_HOST], position);
    pthread_mutex_unlock(&proxy->lock);
    return header;
}
