/* Sends and receives on host memory. The caller moves what it can at once; the rest is the work of
 * a thread that starts when first needed, and is apart from the one that runs collectives. */
#include <stdlib.h>
#include <string.h>

#include "base/dtypes.h"
#include "comm/overlaps.h"
#include "comm/watchdog.h"
#include "internode/internode.h"
#include "p2p/tag_match.h"

typedef struct batch {
    mscc_batch_terms terms; /* first, so that a posting's `batch` can be cast to this */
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
    batch *completed, *last_completed; /* and not yet reported, oldest first */
    uint64_t batches;
    int64_t moved_at; /* once the communicator is closing */
    size_t open;      /* batches with postings in the matcher */
    size_t unreported;
    bool has_worker, stopping, reporting;
    pthread_t worker;
} mscc_host_transfers;

static void take_finished(mscc_host_transfers *self, mscc_status status) {
    for (mscc_posting *posting; (posting = mscc_queue_pop(&self->matcher.finished));) {
        batch *owner = (batch *)posting->batch;
        if (status != MSCC_OK) owner->status = status;
        if (--owner->pending != 0) continue;
        self->open--;
        *(self->completed ? &self->last_completed->next : &self->completed) = owner;
        self->last_completed = owner;
    }
}

/* Collects the finished batches after the matcher has run. `status` is what it returned. */
static void settle(mscc_host_transfers *self, mscc_status status) {
    mscc_comm *comm = self->matcher.comm;
    take_finished(self, MSCC_OK);
    if (status == MSCC_OK && (comm->status == MSCC_OK || self->open == 0)) return;
    if (status != MSCC_OK) mscc_watchdog_report(comm, status);
    mscc_matcher_abandon(&self->matcher, true);
    take_finished(self, comm->status);
}

static mscc_status outcome_of(mscc_comm *comm, const batch *ended, bool collect) {
    if (ended->status == MSCC_OK) return MSCC_OK;
    if (comm->status != MSCC_OK) return mscc_watchdog_explain(comm, collect);
    return mscc_fail(ended->status, "rank %d destroyed its group while this receive was pending",
                     mscc_own_global_rank(comm));
}

/* Reports completed batches, releasing the lock meanwhile. One thread at a time, to keep order. */
static void report(mscc_host_transfers *self) {
    if (self->reporting) return;
    self->reporting = true;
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
    self->reporting = false;
}

static uint32_t *doorbell_of(const mscc_host_transfers *self) {
    return &self->matcher.comm->shm_headers[self->matcher.comm->local_rank]->transfers_doorbell;
}

static void *work(void *argument) {
    mscc_host_transfers *self = argument;
    mscc_spin spin = {0};
    bool look = false;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (self->open == 0) {
            pthread_cond_wait(&self->changed, &self->lock);
            spin = (mscc_spin){0};
            continue;
        }
        const bool proxy_moved = self->matcher.reaches_net &&
                                 mscc_proxy_help(self->matcher.comm->internode->proxy, spin.armed);
        const int gone = self->matcher.comm->gone;
        bool moved = false;
        mscc_status status = mscc_matcher_advance(&self->matcher, &moved);
        if (status == MSCC_OK && !moved && look) {
            status = mscc_matcher_look_for_faults(&self->matcher, gone);
            look = false;
        }
        settle(self, status);
        report(self);
        moved |= proxy_moved;
        if (moved && self->matcher.comm->closing_since != 0) self->moved_at = mscc_now();
        pthread_mutex_unlock(&self->lock);
        look |= moved ? mscc_restart_spin(&spin) : mscc_host_pause(doorbell_of(self), &spin);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static mscc_status post_all(mscc_host_transfers *self, batch *added) {
    mscc_status outcome = MSCC_OK;
    const size_t count = added->pending;
    added->terms.serial = ++self->batches;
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

static mscc_batch_terms terms_of(const mscc_call_options *options) {
    static mscc_interest blocking = MSCC_AWAITED, unknown = MSCC_MAYBE_AWAITED;
    return (mscc_batch_terms){.timeout_ms = options->timeout_ms,
                              .interest = !options->done      ? &blocking
                                          : options->interest ? options->interest
                                                              : &unknown,
                              .thread = mscc_own_activity(),
                              .unawaited_at = mscc_now()};
}

mscc_status mscc_host_transfers_submit(mscc_comm *comm, const mscc_checked_batch *checked,
                                       const mscc_call_options *options) {
    mscc_host_transfers *self = comm->transfers;
    const mscc_transfer *transfers = checked->transfers;
    const size_t count = checked->count;
    if (count == 0) {
        if (options->done) options->done(options->context, MSCC_OK);
        return MSCC_OK;
    }
    batch *added =
        malloc(sizeof *added + count * sizeof added->postings[0] + mscc_room_for_copies(checked));
    if (!added) return mscc_watchdog_fail_here(comm, mscc_fail_errno("queue a transfer"));
    *added = (batch){.terms = terms_of(options),
                     .pending = count,
                     .done = options->done,
                     .context = options->context};
    char *copy = (char *)(added->postings + count);
    for (size_t i = 0; i < count; i++) {
        added->postings[i] = (mscc_posting){.transfer = transfers[i], .batch = &added->terms};
        const size_t at_risk = mscc_bytes_at_risk(checked, i);
        if (at_risk != 0)
            added->postings[i].transfer.block.data = memcpy(copy, transfers[i].block.data, at_risk);
        copy += at_risk;
        mscc_comm_note_call(comm, MSCC_HOST, mscc_transfer_signature(&transfers[i]), 0,
                            transfers[i].peer, false);
        mscc_comm_count_call(comm, mscc_bytes_of_transfer(&transfers[i]));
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

bool mscc_host_transfers_are_pending(mscc_comm *comm, int peer, mscc_direction direction) {
    mscc_host_transfers *self = comm->transfers;
    pthread_mutex_lock(&self->lock);
    const bool pending = mscc_matcher_has_pending(&self->matcher, peer, direction);
    pthread_mutex_unlock(&self->lock);
    return pending;
}

int64_t mscc_host_transfers_moved_at(mscc_comm *comm) {
    mscc_host_transfers *self = comm->transfers;
    pthread_mutex_lock(&self->lock);
    const int64_t moved_at = self->moved_at;
    pthread_mutex_unlock(&self->lock);
    return moved_at;
}

void mscc_host_transfers_destroy(mscc_comm *comm) {
    mscc_host_transfers *self = comm->transfers;
    if (!self) return;
    pthread_mutex_lock(&self->lock);
    settle(self, MSCC_OK);
    mscc_matcher_abandon(&self->matcher, false);
    take_finished(self, MSCC_ERR_ABORTED);
    report(self);
    while (self->unreported != 0) pthread_cond_wait(&self->changed, &self->lock);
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
