/* Sends and receives on host memory. The caller moves what it can at once; the rest is the work of
 * a thread that starts when first needed, and is apart from the one that runs collectives. */
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "core/arguments.h"
#include "core/cluster/cluster.h"
#include "core/health.h"
#include "core/matcher.h"

#define RECEIVE_GRACE (1000 * MSCC_MS) /* at destroy, for a message that is on its way */

typedef struct batch {
    struct batch *next;
    size_t pending;
    mscc_status status;
    void (*done)(void *context, mscc_status status); /* NULL: its caller waits, and frees it */
    void *context;
    bool over;
    mscc_posting postings[]; /* and then the copies of sends that are at risk */
} batch;

typedef struct mscc_host_transfers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    mscc_matcher matcher;
    batch *completed; /* and not yet reported */
    size_t open;      /* batches with postings in the matcher */
    size_t unreported;
    bool has_worker, stopping;
    pthread_t worker;
} mscc_host_transfers;

static void take_finished(mscc_host_transfers *self, mscc_status status) {
    for (mscc_posting *posting; (posting = mscc_queue_pop(&self->matcher.finished));) {
        batch *owner = posting->owner;
        if (status != MSCC_OK) owner->status = status;
        if (--owner->pending != 0) continue;
        self->open--;
        owner->next = self->completed;
        self->completed = owner;
    }
}

/* Takes stock after the matcher has run. `status` is what it returned. */
static void settle(mscc_host_transfers *self, mscc_status status) {
    mscc_comm *comm = self->matcher.comm;
    take_finished(self, MSCC_OK);
    if (status == MSCC_OK && (comm->status == MSCC_OK || self->open == 0)) return;
    mscc_lock();
    if (status != MSCC_OK) mscc_health_fail(comm, status);
    comm->transfer_failed = true;
    mscc_unlock();
    mscc_matcher_abandon(&self->matcher, true);
    take_finished(self, comm->status);
}

static mscc_status outcome_of(mscc_comm *comm, const batch *ended, bool collect) {
    if (ended->status == MSCC_OK) return MSCC_OK;
    if (comm->status != MSCC_OK) return mscc_health_explain(comm, collect);
    return mscc_fail(ended->status, "rank %d destroyed its group while this receive was pending",
                     mscc_own_job_rank(comm));
}

/* Lets go of the lock meanwhile. */
static void report(mscc_host_transfers *self) {
    for (batch *ended; (ended = self->completed);) {
        self->completed = ended->next;
        ended->over = true;
        if (ended->done) {
            pthread_mutex_unlock(&self->lock);
            ended->done(ended->context, outcome_of(self->matcher.comm, ended, false));
            free(ended);
            pthread_mutex_lock(&self->lock);
        }
        self->unreported--;
        pthread_cond_broadcast(&self->changed);
    }
}

static uint32_t *doorbell_of(const mscc_host_transfers *self) {
    return &mscc_doorway_of(self->matcher.comm, self->matcher.comm->rank)->transfers_doorbell;
}

static void *work(void *argument) {
    mscc_host_transfers *self = argument;
    mscc_patience patience = {0};
    bool look = false;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (self->open == 0) {
            pthread_cond_wait(&self->changed, &self->lock);
            patience = (mscc_patience){0};
            continue;
        }
        bool moved = self->matcher.reaches_far &&
                     mscc_proxy_help(self->matcher.comm->cluster->proxy, patience.armed);
        const int gone = self->matcher.comm->gone;
        mscc_status status = mscc_matcher_advance(&self->matcher, &moved);
        if (status == MSCC_OK && !moved && look)
            status = mscc_matcher_look_for_faults(&self->matcher, gone);
        settle(self, status);
        report(self);
        if (moved) patience = (mscc_patience){0};
        pthread_mutex_unlock(&self->lock);
        look = !moved && mscc_host_pause(doorbell_of(self), &patience);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static mscc_status post_all(mscc_host_transfers *self, batch *added) {
    mscc_status outcome = MSCC_OK;
    const size_t count = added->pending;
    self->open++;
    self->unreported++;
    for (size_t i = 0; i < count; i++) {
        const mscc_status status = mscc_matcher_post(&self->matcher, &added->postings[i]);
        if (status != MSCC_OK) outcome = status;
    }
    bool moved = false;
    return outcome == MSCC_OK ? mscc_matcher_advance(&self->matcher, &moved) : outcome;
}

static mscc_status hand_to_worker(mscc_host_transfers *self) {
    if (!self->has_worker) MSCC_TRY(mscc_thread_start(&self->worker, "mscc-transfers", work, self));
    self->has_worker = true;
    pthread_cond_broadcast(&self->changed);
    mscc_host_ring(doorbell_of(self));
    return MSCC_OK;
}

mscc_status mscc_host_transfers_submit(mscc_comm *comm, const mscc_transfer *transfers,
                                       size_t count, const mscc_call_options *options) {
    mscc_host_transfers *self = comm->transfers;
    if (count == 0) {
        if (options->done) options->done(options->context, MSCC_OK);
        return MSCC_OK;
    }
    batch *added = malloc(sizeof *added + count * sizeof added->postings[0] +
                          mscc_room_for_copies(transfers, count));
    if (!added) return mscc_health_fail_here(comm, mscc_fail_errno("queue a transfer"));
    *added = (batch){.pending = count, .done = options->done, .context = options->context};
    const int64_t timeout_ms = options->timeout_ms != 0 ? options->timeout_ms : comm->timeout_ms;
    const int64_t now = mscc_now();
    char *copy = (char *)(added->postings + count);
    for (size_t i = 0; i < count; i++) {
        added->postings[i] = (mscc_posting){
            .transfer = transfers[i], .posted_at = now, .timeout_ms = timeout_ms, .owner = added};
        const size_t at_risk = mscc_bytes_at_risk(transfers, count, i);
        if (at_risk != 0)
            added->postings[i].transfer.block.data = memcpy(copy, transfers[i].block.data, at_risk);
        copy += at_risk;
        mscc_comm_note_call(comm, MSCC_HOST, mscc_transfer_signature(&transfers[i]), 0,
                            transfers[i].peer, false);
    }

    pthread_mutex_lock(&self->lock);
    settle(self, post_all(self, added));
    if (self->open != 0) settle(self, hand_to_worker(self));
    report(self);
    while (!options->done && !added->over) pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    if (options->done) return MSCC_OK;
    const mscc_status status = outcome_of(comm, added, true);
    free(added);
    return status;
}

mscc_status mscc_host_transfers_create(mscc_comm *comm) {
    mscc_host_transfers *self = calloc(1, sizeof *self + (size_t)comm->size * sizeof(mscc_pairing));
    if (!self) return mscc_fail_errno("allocate a communicator");
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    self->matcher.comm = comm;
    self->matcher.pairs = (mscc_pairing *)(self + 1);
    comm->transfers = self;
    return MSCC_OK;
}

bool mscc_host_transfers_drain(mscc_comm *comm, int64_t deadline) {
    mscc_host_transfers *self = comm->transfers;
    pthread_mutex_lock(&self->lock);
    while (self->unreported != 0 && mscc_now() < deadline)
        mscc_wait_until(&self->changed, &self->lock, deadline);
    const bool idle = self->unreported == 0;
    pthread_mutex_unlock(&self->lock);
    return idle;
}

void mscc_host_transfers_destroy(mscc_comm *comm) {
    mscc_host_transfers *self = comm->transfers;
    if (!self) return;
    pthread_mutex_lock(&self->lock);
    while (mscc_matcher_has_sends(&self->matcher))
        mscc_wait_until(&self->changed, &self->lock, INT64_MAX);
    pthread_mutex_unlock(&self->lock);
    mscc_host_transfers_drain(comm, mscc_now() + RECEIVE_GRACE);

    pthread_mutex_lock(&self->lock);
    mscc_matcher_abandon(&self->matcher, false);
    take_finished(self, MSCC_ERR_ABORTED);
    report(self);
    self->stopping = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->has_worker) {
        mscc_host_ring(doorbell_of(self));
        pthread_join(self->worker, NULL);
    }

    mscc_matcher_release(&self->matcher);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
    comm->transfers = NULL;
}
