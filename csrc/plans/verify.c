#include "plans/verify.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "plans/error_text.h"
#include "plans/verify_memory.h"

/* ---- Which signal a wait takes --------------------------------------------------------------- */

static mscc_step *step_of(const mscc_schedule *schedule, int thread, int number) {
    return &schedule->steps[schedule->threads[thread].first + number];
}

/* The signal or wait at the other end of peer `i`, or NULL. */
static const mscc_step *counterpart_of(const mscc_schedule *schedule, const mscc_step *step,
                                       int i) {
    const int peer = mscc_peer_thread(schedule, step, i);
    const int verb = step->verb == MSCC_DO_SIGNAL ? MSCC_DO_WAIT : MSCC_DO_SIGNAL;
    for (int number = 0; number < schedule->threads[peer].count; number++) {
        const mscc_step *other = step_of(schedule, peer, number);
        if (other->verb != verb || other->peer_team != step->team) continue;
        for (const mscc_chunk *end = other->chunks; end < other->chunks + other->sources; end++) {
            if (end->rank == step->rank && end->index == step->chunks[i].index) return other;
        }
    }
    return NULL;
}

static void number_all(mscc_schedule *schedule, mscc_verb verb) {
    memset(schedule->signals, 0, (size_t)mscc_threads(schedule) * (size_t)mscc_threads(schedule));
    for (mscc_step *step = schedule->steps; step < schedule->steps + schedule->step_count; step++) {
        for (int i = 0; step->verb == verb && i < step->sources; i++)
            step->chunks[i].index = ++*mscc_signals_of(schedule, step, i);
    }
}

static mscc_status pair_signals(mscc_schedule *schedule) {
    schedule->signals = malloc((size_t)mscc_threads(schedule) * (size_t)mscc_threads(schedule));
    if (!schedule->signals) return mscc_fail_errno("prove a plan");
    number_all(schedule, MSCC_DO_WAIT);
    number_all(schedule, MSCC_DO_SIGNAL);
    for (mscc_step *step = schedule->steps; step < schedule->steps + schedule->step_count; step++) {
        for (int i = 0; step->verb >= MSCC_DO_SIGNAL && i < step->sources; i++) {
            const mscc_chunk peer = step->chunks[i];
            if (counterpart_of(schedule, step, i)) continue;
            return mscc_reject(
                schedule, step, "%s number %d %s rank %d, which %s",
                step->verb == MSCC_DO_WAIT ? "waits for signal" : "is signal", peer.index,
                step->verb == MSCC_DO_WAIT ? "from" : "to", peer.rank,
                step->verb == MSCC_DO_WAIT ? "never sends it" : "never waits for it");
        }
    }
    return MSCC_OK;
}

/* ---- The run --------------------------------------------------------------------------------- */

typedef struct run {
    mscc_schedule *schedule;
    mscc_accesses accesses;
    int next[MSCC_PLAN_THREADS]; /* the number of each thread's step in this pass */
    mscc_tick *clocks;           /* by thread */
    mscc_tick *signalled;        /* by step: the clock that a signal had in this pass */
} run;

static mscc_tick *clock_in(const run *self, mscc_tick *clocks, ptrdiff_t row) {
    return clocks + row * mscc_threads(self->schedule);
}

static bool is_done(const run *self, const mscc_step *step) {
    return self->next[mscc_thread(self->schedule, step->rank, step->team)] > step->number;
}

/* The position among its chunks of what it has to wait for, or -1. */
static int blocking_chunk(const run *self, const mscc_step *step) {
    for (int i = 0; step->verb != MSCC_DO_SIGNAL && i < step->sources; i++) {
        const bool waits = step->verb == MSCC_DO_WAIT
                               ? !is_done(self, counterpart_of(self->schedule, step, i))
                               : step->chunks[i].buffer == MSCC_PACKETS &&
                                     !mscc_record_of(&self->accesses, step->chunks[i])->write.step;
        if (waits) return i;
    }
    return -1;
}

/* A put to another node is over once its team's next signal to that rank has been taken. */
static mscc_status find_end(const run *self, const mscc_step *put, int rank, mscc_access *end) {
    const mscc_schedule *schedule = self->schedule;
    const int thread = mscc_thread(schedule, put->rank, put->team);
    for (int number = put->number + 1; number < schedule->threads[thread].count; number++) {
        const mscc_step *signal = step_of(schedule, thread, number);
        for (int i = 0; signal->verb == MSCC_DO_SIGNAL && i < signal->sources; i++) {
            if (signal->chunks[i].rank != rank) continue;
            const int waiter = mscc_peer_thread(schedule, signal, i), pass = self->accesses.pass;
            const int tick = pass * schedule->threads[waiter].count +
                             counterpart_of(schedule, signal, i)->number + 1;
            *end = (mscc_access){put, (uint16_t)waiter, (mscc_tick)tick, (uint8_t)pass};
            return MSCC_OK;
        }
    }
    return mscc_reject(schedule, put,
                       "goes to rank %d on another node, so a signal to it must follow", rank);
}

static mscc_status take(run *self, int thread, mscc_step *step) {
    const mscc_schedule *schedule = self->schedule;
    const int threads = mscc_threads(schedule);
    mscc_tick *clock = clock_in(self, self->clocks, thread);
    mscc_access ends[MSCC_MAX_RANKS];
    clock[thread]++;
    if (step->verb == MSCC_DO_SIGNAL) {
        memcpy(clock_in(self, self->signalled, step - schedule->steps), clock,
               threads * sizeof *clock);
        return MSCC_OK;
    }
    for (int i = 0; step->verb == MSCC_DO_WAIT && i < step->sources; i++) {
        const mscc_tick *received =
            clock_in(self, self->signalled, counterpart_of(schedule, step, i) - schedule->steps);
        for (int other = 0; other < threads; other++)
            clock[other] = MSCC_MAX_OF(clock[other], received[other]);
    }
    for (int i = 0; i < step->targets; i++) {
        const int rank = step->chunks[step->sources + i].rank;
        if (mscc_is_remote(schedule, step->rank, rank))
            MSCC_TRY(find_end(self, step, rank, &ends[i]));
    }
    return step->targets == 0 ? MSCC_OK : mscc_accesses_enter(&self->accesses, step, clock, ends);
}

/* Follows the threads that wait for each other far enough to be within their cycle. */
static mscc_status explain_deadlock(const run *self, int thread) {
    const mscc_schedule *schedule = self->schedule;
    for (int hops = 0;; hops++) {
        const mscc_step *step = step_of(schedule, thread, self->next[thread]);
        const int i = blocking_chunk(self, step);
        const mscc_step *needed = step->verb == MSCC_DO_WAIT
                                      ? counterpart_of(schedule, step, i)
                                      : mscc_writer_of(schedule, step->chunks[i]);
        if (!needed) {
            return mscc_reject(schedule, step, "would wait for ever for %s, which no step writes",
                               mscc_say_chunk(MSCC_PHRASE, step->chunks[i]));
        }
        thread = mscc_thread(schedule, needed->rank, needed->team);
        if (hops < mscc_threads(schedule)) continue;
        return mscc_reject(
            schedule, step, "is in a deadlock: it needs %s, which is held up by %s",
            mscc_say_step(MSCC_PHRASE, schedule, needed),
            mscc_say_step(MSCC_PHRASE, schedule, step_of(schedule, thread, self->next[thread])));
    }
}

/* Threads take a step each in turn. A single team that runs all of a rank's keeps this order. */
static mscc_status run_pass(run *self, const mscc_json *root) {
    mscc_schedule *schedule = self->schedule;
    memset(self->next, 0, sizeof self->next);
    for (int taken = 0; taken < schedule->step_count;) {
        const int before = taken;
        int stuck = 0;
        for (int thread = 0; thread < mscc_threads(schedule); thread++) {
            if (self->next[thread] == schedule->threads[thread].count) continue;
            mscc_step *step = step_of(schedule, thread, self->next[thread]);
            if (blocking_chunk(self, step) >= 0) {
                stuck = thread;
                continue;
            }
            MSCC_TRY(take(self, thread, step));
            self->next[thread]++;
            schedule->order[taken++] = (int)(step - schedule->steps);
        }
        if (taken == before) return explain_deadlock(self, stuck);
    }
    return mscc_accesses_check(&self->accesses, root);
}

static mscc_status prove(mscc_schedule *schedule, const mscc_json *root, bool in_place) {
    const size_t threads = (size_t)mscc_threads(schedule);
    run self = {.schedule = schedule,
                .clocks = calloc(threads * threads, sizeof(mscc_tick)),
                .signalled = calloc((size_t)schedule->step_count * threads, sizeof(mscc_tick))};
    mscc_status status = mscc_accesses_open(&self.accesses, schedule, in_place);
    if (!self.clocks || !self.signalled) status = mscc_fail_errno("prove a plan");
    for (int pass = 0; status == MSCC_OK && pass < self.accesses.passes; pass++) {
        self.accesses.pass = pass;
        status = run_pass(&self, root);
    }
    mscc_accesses_close(&self.accesses);
    free(self.clocks);
    free(self.signalled);
    return status;
}

mscc_status mscc_schedule_prove(mscc_schedule *schedule, const mscc_json *root) {
    schedule->order = calloc((size_t)schedule->step_count, sizeof *schedule->order);
    if (!schedule->order) return mscc_fail_errno("prove a plan");
    MSCC_TRY(pair_signals(schedule));
    MSCC_TRY(prove(schedule, root, false));
    MSCC_TRY(prove(schedule, root, true));
    schedule->reduces_at_once = true;
    for (const mscc_step *step = schedule->steps; step < schedule->steps + schedule->step_count;
         step++)
        schedule->reduces_at_once &=
            step->verb != MSCC_DO_REDUCE || step->sources == schedule->sizes.ranks;
    return MSCC_OK;
}
