/* What a communicator keeps for users' channels. */
#include <stdlib.h>
#include <unistd.h>

#include "channels/objects.h"
#include "comm/watchdog.h"

typedef struct mscc_post {
    struct mscc_post *next;
    int peer, device;
    const mscc_transport *transport;
    mscc_segment segment;
    mscc_watchdog_entry watch;
} mscc_post;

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

static mscc_status add_post(mscc_comm *comm, int peer, int device, mscc_post **out) {
    mscc_post *post = calloc(1, sizeof *post);
    if (!post) return mscc_fail_errno("allocate a semaphore");
    const mscc_status status = mscc_make_segment(device, true, sizeof(mscc_channel_status),
                                                 &post->transport, &post->segment);
    if (status != MSCC_OK) {
        free(post);
        return status;
    }
    post->peer = peer;
    post->device = device;
    mscc_channel_status *channel_status = post->segment.host_base;
    mscc_watchdog_watch_channels(comm, &post->watch, &channel_status->status_block,
                                 device == MSCC_CPU ? MSCC_HOST : MSCC_CUDA, peer);
    post->next = comm->channel_state->posts;
    comm->channel_state->posts = *out = post;
    return MSCC_OK;
}

mscc_status mscc_channel_status_for(mscc_comm *comm, int peer, int device,
                                    mscc_channel_status **channel_status) {
    pthread_mutex_lock(&comm->channel_state->posts_lock);
    mscc_post *post = comm->channel_state->posts;
    while (post && (post->peer != peer || post->device != device)) post = post->next;
    const mscc_status status = post ? MSCC_OK : add_post(comm, peer, device, &post);
    pthread_mutex_unlock(&comm->channel_state->posts_lock);
    if (status == MSCC_OK) *channel_status = (mscc_channel_status *)post->segment.base;
    return status;
}

mscc_channel_state *mscc_channel_state_create(void) {
    mscc_channel_state *channel_state = calloc(1, sizeof *channel_state);
    if (!channel_state) return NULL;
    pthread_rwlock_init(&channel_state->memories_lock, NULL);
    pthread_mutex_init(&channel_state->posts_lock, NULL);
    return channel_state;
}

void mscc_channel_state_release(mscc_channel_state *channel_state) {
    if (!channel_state) return;
    for (mscc_post *post; (post = channel_state->posts); free(post)) {
        channel_state->posts = post->next;
        post->transport->release(&post->segment);
    }
    pthread_mutex_destroy(&channel_state->posts_lock);
    pthread_rwlock_destroy(&channel_state->memories_lock);
    free(channel_state);
}
