/* The proxy's memory: FIFOs, staging buffers and pools for sends. */
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "proxy/proxy_state.h"

_Atomic uint64_t mscc_bytes_of_pools;

static void deregister(const mscc_proxy *proxy, mscc_proxy_region *proxy_region) {
    if (proxy_region && proxy_region->region.data) proxy->net->dereg_mr(&proxy_region->region);
}

static void release(const mscc_proxy *proxy, mscc_proxy_region *proxy_region) {
    if (!proxy_region) return;
    deregister(proxy, proxy_region);
    if (proxy_region->descriptor >= 0) close(proxy_region->descriptor);
    mscc_shm.release(&proxy_region->segment);
    free(proxy_region);
}

static mscc_status allocate(mscc_engine engine, size_t bytes, mscc_proxy_region **out) {
    mscc_proxy_region *proxy_region = calloc(1, sizeof *proxy_region);
    if (!proxy_region) return mscc_fail_errno("allocate a buffer for other nodes");
    const mscc_status status =
        mscc_shm.create(0, bytes, &proxy_region->segment, &proxy_region->descriptor);
    if (status != MSCC_OK) {
        free(proxy_region);
        return status;
    }
    if (engine == MSCC_HOST) {
        close(proxy_region->descriptor);
        proxy_region->descriptor = -1;
    }
    *out = proxy_region;
    return MSCC_OK;
}

/* Unless `region` is on a GPU, its data lies in the new segment, after the first `word_bytes`. */
static mscc_status make(mscc_proxy *proxy, mscc_engine engine, size_t word_bytes,
                        mscc_region region, mscc_proxy_region **out) {
    const size_t bytes = word_bytes + (region.on_gpu ? 0 : region.bytes);
    mscc_proxy_region *proxy_region = NULL;
    MSCC_TRY(allocate(engine, bytes, &proxy_region));
    if (!region.on_gpu) region.data = proxy_region->segment.base + word_bytes;
    region.words = (uint64_t *)proxy_region->segment.base;
    region.word_count = word_bytes / sizeof(uint64_t);
    region.cq = proxy->cq_of[engine];
    proxy_region->region = region;
    const mscc_status status = proxy->net->reg_mr(&proxy_region->region);
    if (status == MSCC_OK) {
        *out = proxy_region;
    } else {
        release(proxy, proxy_region);
    }
    return status;
}

mscc_status mscc_peer_conns_of(mscc_proxy *proxy, int peer, mscc_peer_conns **peer_conns) {
    if (!proxy->peers[peer]) proxy->peers[peer] = calloc(1, sizeof **peer_conns);
    *peer_conns = proxy->peers[peer];
    return *peer_conns ? MSCC_OK : mscc_fail_errno("allocate a connection");
}

static mscc_status make_pool(mscc_proxy *proxy, mscc_engine engine) {
    const mscc_pool_sizes sizes = mscc_pool_sizes_of(proxy->comm, engine);
    mscc_proxy_region **pool = &proxy->pool_regions[engine];
    if (*pool) return MSCC_OK;
    MSCC_TRY(make(proxy, engine, sizes.pages_at,
                  (mscc_region){.bytes = sizes.pages_bytes, .dma_buf = -1}, pool));
    mscc_pool_init(&proxy->pools[engine], proxy, engine, (*pool)->segment.base);
    mscc_bytes_of_pools += (*pool)->segment.bytes;
    return MSCC_OK;
}

mscc_status mscc_proxy_region_of(mscc_proxy *proxy, mscc_engine engine, mscc_conn_kind kind,
                                 mscc_proxy_region **proxy_region) {
    if (kind != MSCC_FOR_COLLECTIVES) MSCC_TRY(make_pool(proxy, engine));
    *proxy_region = (kind == MSCC_FOR_COLLECTIVES ? proxy->staging : proxy->pool_regions)[engine];
    return MSCC_OK;
}

static void for_each_region(const mscc_proxy *proxy,
                            void (*action)(const mscc_proxy *, mscc_proxy_region *)) {
    for (int engine = 0; engine < MSCC_ENGINES; engine++) {
        action(proxy, proxy->fifos[engine]);
        action(proxy, proxy->staging[engine]);
        action(proxy, proxy->pool_regions[engine]);
    }
}

void mscc_proxy_regions_release(mscc_proxy *proxy) {
    for_each_region(proxy, deregister);
    mscc_proxy_close_cqs(proxy);
    for (int engine = 0; engine < MSCC_ENGINES; engine++) {
        const mscc_proxy_region *pool = proxy->pool_regions[engine];
        mscc_bytes_of_pools -= pool ? pool->segment.bytes : 0;
    }
    for_each_region(proxy, release);
    for (int peer = 0; peer < proxy->comm->size; peer++) {
        for (int engine = 0; proxy->peers[peer] && engine < MSCC_ENGINES; engine++)
            mscc_net_link_release(proxy->peers[peer]->links[engine]);
        free(proxy->peers[peer]);
    }
}

/* Fills in `memory`, and releases the lock that the caller took. */
static mscc_status unlock_and_describe(mscc_proxy *proxy, mscc_status status,
                                       const mscc_proxy_region *proxy_region,
                                       mscc_proxy_memory *memory) {
    if (status == MSCC_OK && proxy_region)
        *memory = (mscc_proxy_memory){proxy_region->segment.base, proxy_region->segment.bytes,
                                      proxy_region->descriptor};
    pthread_mutex_unlock(&proxy->lock);
    return status;
}

mscc_status mscc_proxy_fifo(mscc_proxy *proxy, mscc_engine engine, mscc_proxy_memory *memory) {
    mscc_proxy_region **fifo = &proxy->fifos[engine];
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status = *fifo ? MSCC_OK : allocate(engine, sizeof(mscc_fifo), fifo);
    mscc_proxy_wake(proxy);
    return unlock_and_describe(proxy, status, *fifo, memory);
}

mscc_status mscc_proxy_make_staging(mscc_proxy *proxy, mscc_engine engine, size_t words,
                                    mscc_region like, mscc_proxy_memory *memory) {
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status =
        make(proxy, engine, words * sizeof(uint64_t), like, &proxy->staging[engine]);
    proxy->has_news = true; /* peers may be waiting to be let in */
    mscc_proxy_wake(proxy);
    return unlock_and_describe(proxy, status, proxy->staging[engine], memory);
}

mscc_status mscc_proxy_pool(mscc_proxy *proxy, mscc_engine engine, mscc_proxy_memory *memory) {
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status = make_pool(proxy, engine);
    return unlock_and_describe(proxy, status, proxy->pool_regions[engine], memory);
}

mscc_status mscc_proxy_serve_gpu(mscc_proxy *proxy, const char *pci_address,
                                 const mscc_nic **chosen) {
    const mscc_comm *comm = proxy->comm;
    MSCC_TRY(proxy->net->choose_nic(mscc_nic_hints_of(comm, pci_address), chosen));
    const mscc_nic *nic = *chosen;
    pthread_mutex_lock(&proxy->lock);
    mscc_cq *cq = NULL;
    const mscc_status status = mscc_proxy_cq(proxy, proxy->net, nic, &cq);
    if (status == MSCC_OK) proxy->cq_of[MSCC_CUDA] = cq;
    pthread_mutex_unlock(&proxy->lock);
    MSCC_TRY(status);
    mscc_thread_keep_near(proxy->thread, nic->numa_node);
    mscc_log(MSCC_LOG_INFO, "rank %d takes %s for the GPU at %s", mscc_own_global_rank(comm),
             nic->name, pci_address);
    return MSCC_OK;
}

/* Many groups have one rank on each node, so the position in the job says more. */
mscc_nic_hints mscc_nic_hints_of(const mscc_comm *comm, const char *gpu) {
    return (mscc_nic_hints){.gpu = gpu,
                            .local_rank = (uint32_t)mscc_launched_local_rank(comm->local_rank),
                            .interface = mscc_service_net_interface()->interface,
                            .settings = &comm->settings};
}
