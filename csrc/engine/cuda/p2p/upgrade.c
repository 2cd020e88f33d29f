/* The connector threads of a link's two ends send each other four messages, once both ends are
 * open. Meanwhile, and for good if a step fails, the link works in host memory. No call waits.
 *
 *   OFFER     from the sender: its GPU, and its copies of the rings, where it polls for room
 *   ANSWER    from the receiver: its GPU and its rings. It has written a word to the sender
 *   WRITTEN   that word has arrived, and the sender has written one too
 *   READY     so has that one, and the receiver's kernels know the rings. Now the sender's may */
#include "engine/cuda/p2p/upgrade.h"

#include <unistd.h>

#include "base/log.h"
#include "comm/oob.h"
#include "engine/cuda/peer_access.h"
#include "engine/cuda/pool.h"
#include "proxy/ring_sizes.h"
#include "regcache/regcache.h"

enum { START = 1, OFFER, ANSWER, WRITTEN, READY };

typedef struct message {
    uint32_t obstacle; /* an mscc_obstacle, which ends the upgrade */
    mscc_gpu_info gpu;
} message;

_Static_assert(sizeof(message) <= MSCC_OOB_PAYLOAD_BYTES, "it is sent in one piece");

/* A step has copies of what it needs of the communicator, which may be destroyed meanwhile. */
typedef struct step {
    mscc_cuda_engine *engine;
    mscc_cuda_p2p_link *channel;
    uint64_t comm, stamp; /* the second is the word that both ends write */
    mscc_settings settings;
    int world, rank, peer; /* within the node */
    size_t ring_bytes;
    int kind; /* of what has come */
    message got, reply;
    int descriptor, reply_descriptor;
    bool is_publishing;
} step;

static bool sends(const step *self) {
    return self->channel->direction == MSCC_SEND;
}

/* The first ring of the sender's copy, or of the receiver's. */
static mscc_ring *rings_of(const step *self, mscc_direction end) {
    const mscc_link_upgrade *upgrade = &self->channel->upgrade;
    if (end == MSCC_RECV) return (mscc_ring *)upgrade->rings.base;
    mscc_ring *all = (mscc_ring *)(sends(self) ? &self->engine->credits : &upgrade->credits)->base;
    return all + (size_t)(sends(self) ? self->peer : self->rank) * MSCC_MOST_RINGS;
}

/* Unlike a refusal of peer access, a failure here is not how the machine is meant to work. */
static mscc_status make_memory(const step *self, size_t bytes, mscc_segment *segment,
                               int *descriptor) {
    const mscc_status status =
        mscc_cuda_ipc.create(self->engine->device, bytes, segment, descriptor);
    if (status == MSCC_OK) {
        self->channel->upgrade.own_bytes = segment->bytes;
    } else {
        mscc_log(MSCC_LOG_WARNING, "a pair's transfers stay in host memory: %s", mscc_last_error());
    }
    return status;
}

static mscc_status offer(step *self) {
    mscc_cuda_engine *engine = self->engine;
    if (!engine->credits.base)
        MSCC_TRY(
            make_memory(self, MSCC_CREDITS_BYTES, &engine->credits, &engine->credits_descriptor));
    self->reply_descriptor = engine->credits_descriptor;
    return MSCC_OK;
}

static mscc_status write_probe(const step *self) {
    const mscc_direction own = self->channel->direction;
    uint64_t *from = &rings_of(self, own)->end[own].probe;
    MSCC_TRY(mscc_gpu_copy(self->engine->module->gpu, from, &self->stamp, sizeof self->stamp));
    return mscc_copy_word_on_gpu(self->engine->module, &rings_of(self, 1 - own)->end[own].probe,
                                 from);
}

static mscc_status check_probe(step *self) {
    const mscc_direction own = self->channel->direction;
    uint64_t seen = 0;
    MSCC_TRY(mscc_gpu_copy(self->engine->module->gpu, &seen,
                           &rings_of(self, own)->end[1 - own].probe, sizeof seen));
    if (seen == self->stamp) return MSCC_OK;
    self->reply.obstacle = MSCC_DATA_LOST;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "%s", mscc_obstacle_text(MSCC_DATA_LOST));
}

static mscc_status answer(step *self) {
    mscc_link_upgrade *upgrade = &self->channel->upgrade;
    const int device = self->engine->device;
    MSCC_TRY(mscc_cuda_ipc.attach(device, MSCC_CREDITS_BYTES, self->descriptor, &upgrade->credits));
    MSCC_TRY(make_memory(self, self->ring_bytes, &upgrade->rings, &self->reply_descriptor));
    return write_probe(self);
}

static mscc_status take_answer(step *self) {
    MSCC_TRY(check_probe(self));
    MSCC_TRY(mscc_cuda_ipc.attach(self->engine->device, self->ring_bytes, self->descriptor,
                                  &self->channel->upgrade.rings));
    return write_probe(self);
}

/* A kernel that is running sees the two copies in this order. */
static mscc_status publish(step *self) {
    self->is_publishing = true;
    const mscc_gpu *gpu = self->engine->module->gpu;
    mscc_gpu_rings *rings =
        &self->engine->gpu_rings[mscc_gpu_rings_index(self->peer, self->channel->direction)];
    const uint64_t at[] = {(uint64_t)rings_of(self, MSCC_SEND),
                           (uint64_t)rings_of(self, MSCC_RECV)};
    MSCC_TRY(mscc_gpu_copy(gpu, rings->at, at, sizeof at));
    MSCC_TRY(mscc_gpu_copy(gpu, &rings->ready, &(uint64_t){1}, sizeof rings->ready));
    self->channel->upgrade.is_published = true;
    return MSCC_OK;
}

static mscc_status take_step(step *self) {
    const mscc_module *module = self->engine->module;
    mscc_gpu_info *own = &self->reply.gpu;
    MSCC_TRY_GUARD(guard, self->engine->device);
    MSCC_TRY(mscc_gpu_info_of(module, own));
    own->place = mscc_gpu_place_of(module->gpu);
    self->reply.obstacle = self->got.obstacle;
    if (self->reply.obstacle == MSCC_NO_OBSTACLE && self->kind <= ANSWER) {
        self->reply.obstacle = mscc_known_obstacle(&self->settings, self->world, own,
                                                   self->kind == START ? own : &self->got.gpu);
    }
    if (self->reply.obstacle != MSCC_NO_OBSTACLE)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "%s", mscc_obstacle_text(self->reply.obstacle));
    switch (self->kind) {
        case START: return offer(self);
        case OFFER: return answer(self);
        case ANSWER: return take_answer(self);
        case WRITTEN: MSCC_TRY(check_probe(self)); return publish(self);
        default: return publish(self);
    }
}

/* No kernel has been told of the rings, unless the failure came in doing so. */
static void give_up(step *self) {
    mscc_link_upgrade *upgrade = &self->channel->upgrade;
    if (self->reply.obstacle == MSCC_NO_OBSTACLE) self->reply.obstacle = MSCC_ACCESS_REFUSED;
    mscc_log(MSCC_LOG_INFO, "transfers from local rank %d to %d stay in host memory: %s",
             sends(self) ? self->rank : self->peer, sends(self) ? self->peer : self->rank,
             mscc_last_error());
    if (self->reply.obstacle == MSCC_DATA_LOST)
        mscc_note_lost_data(&self->reply.gpu, &self->got.gpu);
    if (self->is_publishing) return;
    if (!sends(self)) upgrade->own_bytes = 0;
    mscc_cuda_ipc.release(&upgrade->rings);
    mscc_cuda_ipc.release(&upgrade->credits);
}

/* ---- The thread: all below is under the service lock ----------------------------------------- */

static uint64_t tag_for(mscc_direction end) {
    return mscc_tagged(MSCC_TAGS_OF_GPU_RINGS, (int)end);
}

static bool find_step(mscc_comm *comm, mscc_cuda_p2p_link *channel, step *self) {
    const int kind = channel->upgrade.next_message;
    mscc_message came;
    int descriptor = -1;
    if (kind == 0 ||
        (kind != START && !mscc_oob_take(comm, MSCC_OOB_PAYLOAD, channel->peer,
                                         tag_for(channel->direction), &came, &descriptor))) {
        return false;
    }
    *self = (step){.engine = comm->cuda,
                   .channel = channel,
                   .comm = comm->id,
                   .stamp = comm->hash | 1,
                   .settings = comm->settings,
                   .world = comm->local_size,
                   .rank = comm->local_rank,
                   .peer = comm->members[channel->peer].local_rank,
                   .ring_bytes = mscc_p2p_link_bytes(comm, channel->ring_shift),
                   .kind = kind,
                   .descriptor = descriptor,
                   .reply_descriptor = -1};
    if (kind != START) memcpy(&self->got, came.oob_payload.bytes, sizeof self->got);
    self->got.obstacle = MSCC_MIN_OF(self->got.obstacle, (uint32_t)MSCC_DATA_LOST);
    return true;
}

static void run(step *self) {
    mscc_cuda_p2p_link *channel = self->channel;
    self->engine->is_upgrading = true;
    mscc_unlock();
    const bool works = take_step(self) == MSCC_OK;
    if (!works) give_up(self);
    if (self->descriptor >= 0) close(self->descriptor);
    mscc_lock();
    mscc_comm *comm = mscc_comm_find(self->comm);
    if (comm && self->kind != READY && self->got.obstacle == MSCC_NO_OBSTACLE) {
        mscc_oob_post(comm, channel->peer, tag_for(1 - channel->direction), &self->reply,
                      sizeof self->reply, self->reply_descriptor);
    }
    if (!sends(self) && self->reply_descriptor >= 0) close(self->reply_descriptor);
    channel->upgrade.next_message = works && self->kind + 2 <= READY ? self->kind + 2 : 0;
    self->engine->is_upgrading = false;
}

static bool serve_next(void) {
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        const mscc_cuda_engine *engine = comm->cuda;
        if (!engine || comm->inherited || comm->suspended || comm->status != MSCC_OK) continue;
        MSCC_FOR_P2P_LINKS (channel, engine) {
            step next;
            if (!find_step(comm, channel, &next)) continue;
            run(&next);
            return true;
        }
    }
    return false;
}

mscc_status mscc_begin_upgrade(mscc_comm *comm, mscc_cuda_engine *engine,
                               mscc_cuda_p2p_link *channel) {
    if (!engine->gpu_rings) {
        MSCC_TRY(mscc_pool_take_on_gpu(engine->module->gpu, sizeof(mscc_gpu_rings[MSCC_P2P_LINKS]),
                                       (void **)&engine->gpu_rings));
    }
    if (!comm->settings.peer_access) return MSCC_OK;
    mscc_lock();
    channel->upgrade.next_message = channel->direction == MSCC_SEND ? START : OFFER;
    const mscc_status status = mscc_start_connector(serve_next);
    mscc_announce_news();
    mscc_unlock();
    return status;
}

void mscc_forget_offers(mscc_comm *comm) {
    mscc_message unread;
    mscc_lock();
    for (int i = 0; i < 2 * comm->local_size; i++) {
        while (mscc_oob_take(comm, MSCC_OOB_PAYLOAD, comm->local_to_rank[i / 2],
                             tag_for((mscc_direction)(i % 2)), &unread, NULL))
            continue;
    }
    mscc_unlock();
}
