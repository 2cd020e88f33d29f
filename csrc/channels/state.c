/* What a communicator keeps for users' channels. */
#include <stdlib.h>
#include <unistd.h>

#include "channels/registration.h"
#include "comm/watchdog.h"
#include "internode/internode.h"

typedef struct mscc_status_entry {
    struct mscc_status_entry *next;
    int peer, device;
    const mscc_transport *transport;
    mscc_segment segment;
    mscc_watchdog_entry watchdog;
} mscc_status_entry;

mscc_status mscc_check_device(int device) {
    if (device >= MSCC_CPU) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "device is %d; it must be a CUDA ordinal or MSCC_CPU",
                     device);
}

mscc_status mscc_transport_for(int device, bool on_host, const mscc_transport **transport) {
    *transport = &mscc_shm;
    MSCC_TRY(mscc_check_device(device));
    return device == MSCC_CPU ? MSCC_OK : mscc_gpu_transport(on_host, transport);
}

mscc_status mscc_make_segment(int device, bool on_host, size_t bytes,
                              const mscc_transport **transport, mscc_segment *segment) {
    int descriptor = -1;
    MSCC_TRY(mscc_transport_for(device, on_host, transport));
    MSCC_TRY((*transport)->create(device, bytes, segment, &descriptor));
    close(descriptor);
    return MSCC_OK;
}

static mscc_status add_status(mscc_comm *comm, int peer, int device, mscc_status_entry **out) {
    mscc_status_entry *entry = calloc(1, sizeof *entry);
    if (!entry) return mscc_fail_errno("allocate a semaphore");
    const mscc_status status = mscc_make_segment(device, true, sizeof(mscc_channel_status),
                                                 &entry->transport, &entry->segment);
    if (status != MSCC_OK) {
        free(entry);
        return status;
    }
    entry->peer = peer;
    entry->device = device;
    mscc_channel_status *channel_status = entry->segment.host_base;
    mscc_watchdog_watch_channels(comm, &entry->watchdog, &channel_status->status_block,
                                 device == MSCC_CPU ? MSCC_HOST : MSCC_CUDA, peer);
    entry->next = comm->state->statuses;
    comm->state->statuses = *out = entry;
    return MSCC_OK;
}

mscc_status mscc_channel_status_for(mscc_comm *comm, int peer, int device,
                                    mscc_channel_status **channel_status) {
    pthread_mutex_lock(&comm->state->statuses_lock);
    mscc_status_entry *entry = comm->state->statuses;
    while (entry && (entry->peer != peer || entry->device != device)) entry = entry->next;
    const mscc_status status = entry ? MSCC_OK : add_status(comm, peer, device, &entry);
    pthread_mutex_unlock(&comm->state->statuses_lock);
    if (status == MSCC_OK) *channel_status = (mscc_channel_status *)entry->segment.base;
    return status;
}

static mscc_status start_proxy(mscc_comm *comm) {
    mscc_proxy *proxy = NULL;
    const mscc_nic *nic = NULL;
    MSCC_TRY(mscc_tcp.choose_nic(mscc_nic_hints_of(comm, NULL), &nic));
    mscc_status status = mscc_proxy_create(comm, &proxy);
    if (status == MSCC_OK) status = mscc_proxy_start(proxy, &mscc_tcp, nic);
    if (status == MSCC_OK) {
        comm->state->proxy = proxy;
    } else {
        mscc_proxy_destroy(proxy);
    }
    return status;
}

mscc_status mscc_proxy_for_channels(mscc_comm *comm, mscc_proxy **proxy) {
    pthread_mutex_lock(&comm->state->adapters_lock);
    const mscc_status status = comm->internode || comm->state->proxy ? MSCC_OK : start_proxy(comm);
    *proxy = comm->internode ? comm->internode->proxy : comm->state->proxy;
    pthread_mutex_unlock(&comm->state->adapters_lock);
    return status;
}

mscc_channel_state *mscc_channel_state_create(void) {
    mscc_channel_state *state = calloc(1, sizeof *state);
    if (!state) return NULL;
    pthread_rwlock_init(&state->memories_lock, NULL);
    pthread_mutex_init(&state->statuses_lock, NULL);
    pthread_mutex_init(&state->adapters_lock, NULL);
    return state;
}

void mscc_channel_state_release(mscc_channel_state *state) {
    if (!state) return;
    for (mscc_status_entry *entry; (entry = state->statuses); free(entry)) {
        state->statuses = entry->next;
        entry->transport->release(&entry->segment);
    }
    mscc_proxy_stop(state->proxy);
    mscc_gpu_paths_release(state);
    mscc_proxy_destroy(state->proxy);
    pthread_mutex_destroy(&state->adapters_lock);
    pthread_mutex_destroy(&state->statuses_lock);
    pthread_rwlock_destroy(&state->memories_lock);
    free(state);
}
