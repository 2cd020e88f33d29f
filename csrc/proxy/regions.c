/* The proxy's memory: FIFOs, docks, and the ends of channels. */
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "comm/remote_status.h"
#include "kernels/args/internode.h"
#include "proxy/proxy_state.h"
#include "proxy/ring_sizes.h"

static void release(const mscc_proxy *proxy, mscc_area *area) {
    if (!area) return;
    if (area->region.data) proxy->net->withdraw(&area->region);
    if (area->descriptor >= 0) close(area->descriptor);
    mscc_shm.release(&area->segment);
    free(area);
}

static mscc_status allocate(mscc_engine engine, size_t bytes, mscc_area **out) {
    mscc_area *area = calloc(1, sizeof *area);
    if (!area) return mscc_fail_errno("allocate a buffer for other nodes");
    const mscc_status status = mscc_shm.create(0, bytes, &area->segment, &area->descriptor);
    if (status != MSCC_OK) {
        free(area);
        return status;
    }
    if (engine == MSCC_HOST) {
        close(area->descriptor);
        area->descriptor = -1;
    }
    *out = area;
    return MSCC_OK;
}

/* `region` may leave its data to the area, which then has it behind the first `word_bytes`. */
static mscc_status make(mscc_proxy *proxy, mscc_engine engine, size_t word_bytes,
                        mscc_region region, mscc_area **out) {
    const size_t bytes = word_bytes + (region.on_gpu ? 0 : region.bytes);
    mscc_area *area = NULL;
    MSCC_TRY(allocate(engine, bytes, &area));
    if (!region.on_gpu) region.data = area->segment.base + word_bytes;
    region.words = (uint64_t *)area->segment.base;
    region.word_count = (word_bytes != 0 ? word_bytes : bytes) / sizeof(uint64_t);
    region.nic = proxy->nics[engine];
    area->region = region;
    const mscc_status status = proxy->net->enrol(&area->region);
    if (status == MSCC_OK) {
        *out = area;
    } else {
        release(proxy, area);
    }
    return status;
}

mscc_status mscc_contact_of(mscc_proxy *proxy, int peer, mscc_contact **contact) {
    if (!proxy->contacts[peer]) proxy->contacts[peer] = calloc(1, sizeof **contact);
    *contact = proxy->contacts[peer];
    return *contact ? MSCC_OK : mscc_fail_errno("allocate a connection");
}

mscc_status mscc_area_of(mscc_proxy *proxy, mscc_engine engine, mscc_region_kind kind, int peer,
                         mscc_area **area) {
    mscc_contact *contact = NULL;
    *area = proxy->docks[engine];
    if (kind == MSCC_DOCK_REGION) return MSCC_OK;
    MSCC_TRY(mscc_contact_of(proxy, peer, &contact));
    mscc_area **end = &contact->ends[engine][kind];
    const mscc_region rings = {
        .bytes = mscc_channel_bytes(proxy->comm, mscc_far_ring_shift(engine)), .dma_buf = -1};
    if (!*end) MSCC_TRY(make(proxy, engine, 0, rings, end));
    *area = *end;
    return MSCC_OK;
}

void mscc_areas_release(mscc_proxy *proxy) {
    for (int engine = 0; engine < MSCC_ENGINES; engine++) {
        release(proxy, proxy->fifos[engine]);
        release(proxy, proxy->docks[engine]);
        for (int peer = 0; peer < proxy->comm->size; peer++) {
            for (int end = 0; end < 2 && proxy->contacts[peer]; end++) {
                release(proxy, proxy->contacts[peer]->ends[engine][end]);
            }
        }
    }
    for (int peer = 0; peer < proxy->comm->size; peer++) free(proxy->contacts[peer]);
}

/* Ends what a function began by taking the lock. */
static mscc_status lend(mscc_proxy *proxy, mscc_status status, const mscc_area *area,
                        mscc_lent_memory *memory) {
    if (status == MSCC_OK && area)
        *memory = (mscc_lent_memory){area->segment.base, area->segment.bytes, area->descriptor};
    pthread_mutex_unlock(&proxy->lock);
    return status;
}

mscc_status mscc_proxy_fifo(mscc_proxy *proxy, mscc_engine engine, mscc_lent_memory *memory) {
    mscc_area **fifo = &proxy->fifos[engine];
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status = *fifo ? MSCC_OK : allocate(engine, sizeof(mscc_fifo), fifo);
    mscc_proxy_wake(proxy);
    return lend(proxy, status, *fifo, memory);
}

mscc_status mscc_proxy_make_docks(mscc_proxy *proxy, mscc_engine engine, size_t bytes,
                                  const mscc_region *in_gpu, mscc_lent_memory *memory) {
    const mscc_region region = in_gpu ? *in_gpu : (mscc_region){.bytes = bytes, .dma_buf = -1};
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status =
        make(proxy, engine, MSCC_DOCK_WORDS * sizeof(uint64_t), region, &proxy->docks[engine]);
    proxy->has_news = true; /* peers may be waiting to be let in */
    mscc_proxy_wake(proxy);
    return lend(proxy, status, proxy->docks[engine], memory);
}

mscc_status mscc_proxy_channel(mscc_proxy *proxy, mscc_engine engine, mscc_direction direction,
                               int peer, mscc_lent_memory *memory) {
    mscc_area *area = NULL;
    pthread_mutex_lock(&proxy->lock);
    const mscc_status status =
        mscc_area_of(proxy, engine, (mscc_region_kind)direction, peer, &area);
    return lend(proxy, status, area, memory);
}

mscc_status mscc_proxy_serve_gpu(mscc_proxy *proxy, const char *pci_address,
                                 const mscc_nic **chosen) {
    const mscc_comm *comm = proxy->comm;
    MSCC_TRY(proxy->net->choose_nic(mscc_nic_wish_of(comm, pci_address), chosen));
    const mscc_nic *nic = *chosen;
    pthread_mutex_lock(&proxy->lock);
    proxy->nics[MSCC_CUDA] = nic;
    pthread_mutex_unlock(&proxy->lock);
    mscc_thread_keep_near(proxy->thread, nic->numa_node);
    mscc_log(MSCC_LOG_INFO, "rank %d takes %s for the GPU at %s", mscc_own_job_rank(comm),
             nic->name, pci_address);
    return MSCC_OK;
}

mscc_nic_wish mscc_nic_wish_of(const mscc_comm *comm, const char *gpu) {
    const mscc_settings *settings = &comm->settings;
    return (mscc_nic_wish){gpu,
                           (uint32_t)comm->rank,
                           settings->ib_gid_index,
                           (uint8_t)settings->ib_traffic_class,
                           (uint8_t)settings->ib_service_level,
                           0};
}
