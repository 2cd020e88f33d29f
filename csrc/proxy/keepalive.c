/* Keepalives over TCP. Within milliseconds of a connection's last packet, the kernel's path for it
 * has left the caches at both ends, and a small call then takes over twice its usual time. So while
 * a GPU's call waits behind other work, its last connection carries empty puts. */
#include "base/system.h"
#include "proxy/proxy_state.h"

#define KEEPALIVE_EVERY (MSCC_MS / 5)

static uint64_t word_of(const mscc_proxy_conn *conn) {
    return conn->net.region->word_count - 1;
}

void mscc_proxy_put_off_keepalive(mscc_proxy *proxy, int peer) {
    const mscc_peer_conns *peer_conns = proxy->peers[peer];
    if (!proxy->net->uses_sockets || !peer_conns) return;
    proxy->kept_alive = peer_conns->conns[1][MSCC_CUDA][MSCC_FOR_COLLECTIVES];
    proxy->keepalive_at = mscc_now() + KEEPALIVE_EVERY;
}

void mscc_proxy_keep_alive(mscc_proxy *proxy, int64_t now) {
    const mscc_proxy_conn *conn = proxy->kept_alive;
    if (!conn || now < proxy->keepalive_at || conn->state != MSCC_PROXY_CONN_OPEN ||
        conn->net.finished != conn->net.queued) {
        return;
    }
    proxy->keepalive_at = now + KEEPALIVE_EVERY;
    mscc_proxy_put(
        proxy, MSCC_CUDA, MSCC_FOR_COLLECTIVES, conn->peer,
        (mscc_put){.word = word_of(conn), .value = (uint64_t)now, .flush_word = MSCC_NO_WORD});
}

bool mscc_take_keepalive(const mscc_proxy_conn *conn) {
    if (conn->kind != MSCC_FOR_COLLECTIVES || conn->engine != MSCC_CUDA) return false;
    return __atomic_exchange_n(&conn->net.region->words[word_of(conn)], 0, __ATOMIC_RELAXED) != 0;
}
