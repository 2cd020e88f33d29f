#include "channels/registration.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "channels/net_connection.h"

typedef struct mscc_registration {
    struct mscc_registration *next;
    const mscc_gpu_path *path;
    bool works;
    mscc_region region;
} mscc_registration;

/* Closes the region's descriptor. */
static mscc_status register_region(const mscc_gpu_path *path, mscc_cq *cq, mscc_region *region) {
    region->cq = cq;
    pthread_mutex_lock(mscc_proxy_lock(path->proxy));
    const mscc_status status = path->net->reg_mr(region);
    pthread_mutex_unlock(mscc_proxy_lock(path->proxy));
    if (region->dma_buf >= 0) close(region->dma_buf);
    return status;
}

static void deregister_region(const mscc_gpu_path *path, mscc_region *region) {
    pthread_mutex_lock(mscc_proxy_lock(path->proxy));
    path->net->dereg_mr(region);
    pthread_mutex_unlock(mscc_proxy_lock(path->proxy));
}

static bool works(const mscc_comm *comm, mscc_status status) {
    if (status == MSCC_OK) return true;
    mscc_log(mscc_level_of_fallback(status),
             "a channel of rank %d goes through host memory, without GPUDirect: %s",
             mscc_own_global_rank(comm), mscc_last_error());
    return false;
}

const mscc_gpu_path *mscc_gpu_path_of(mscc_comm *comm, mscc_proxy *proxy, const mscc_net *net,
                                      mscc_cq *cq, int device) {
    mscc_channel_state *state = comm->state;
    if (device == MSCC_CPU || net->uses_sockets || !comm->settings.gpudirect) return NULL;
    pthread_mutex_lock(&state->adapters_lock);
    mscc_gpu_path *path = state->gpu_paths;
    while (path && (path->region.cq != cq || path->region.device != device)) path = path->next;
    if (!path && (path = malloc(sizeof *path))) {
        *path = (mscc_gpu_path){.next = state->gpu_paths, .proxy = proxy, .net = net};
        mscc_status status = mscc_gpu_try_adapter(device, net, cq->nic, &comm->settings,
                                                  &path->segment, &path->region);
        if (status == MSCC_OK) status = register_region(path, cq, &path->region);
        path->works = works(comm, status);
        path->region.cq = cq;
        path->region.device = device;
        state->gpu_paths = path;
    }
    pthread_mutex_unlock(&state->adapters_lock);
    return path && path->works ? path : NULL;
}

const mscc_region *mscc_region_on_path(mscc_memory *memory, const mscc_gpu_path *path) {
    mscc_channel_state *state = memory->comm->state;
    if (!path || memory->device != path->region.device) return NULL;
    pthread_mutex_lock(&state->adapters_lock);
    mscc_registration *known = memory->registrations;
    while (known && known->path != path) known = known->next;
    if (!known && (known = malloc(sizeof *known))) {
        *known = (mscc_registration){.next = memory->registrations, .path = path};
        known->region = mscc_gpu_region_of(memory->device, memory->data, memory->bytes);
        known->works = works(memory->comm, register_region(path, path->region.cq, &known->region));
        memory->registrations = known;
    }
    pthread_mutex_unlock(&state->adapters_lock);
    return known && known->works ? &known->region : NULL;
}

void mscc_deregister_from_adapters(mscc_memory *memory) {
    for (mscc_registration *known; (known = memory->registrations); free(known)) {
        memory->registrations = known->next;
        mscc_net_connections_release_source(memory->comm, known->path->proxy, &known->region);
        deregister_region(known->path, &known->region);
    }
}

void mscc_gpu_paths_release(mscc_channel_state *state) {
    for (mscc_gpu_path *path; (path = state->gpu_paths); free(path)) {
        const mscc_transport *transport = NULL;
        state->gpu_paths = path->next;
        deregister_region(path, &path->region);
        if (mscc_gpu_transport(false, &transport) == MSCC_OK) transport->release(&path->segment);
    }
}
