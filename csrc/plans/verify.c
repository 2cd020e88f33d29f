#include "plans/verify.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "plans/error_text.h"
#include "plans/verify_memory.h"

/* ---- Which signal a wait takes --------------------------------------------------------------- */

static mscc_step *step_of(const mscc_schedule *schedule, int strand, int number) {
    return &schedule->steps[schedule->strands[strand].first + number];
}

/* The signal or wait at the other end of peer `i`, or NULL. */
static const mscc_step *counterpart_of(const mscc_schedule *schedule, const mscc_step *step,
                                       int i) {
    const int peer = mscc_peer_strand(schedule, step, i);
    const int verb = step->verb == MSCC_DO_SIGNAL ? MSCC_DO_WAIT : MSCC_DO_SIGNAL;
    for (int number = 0; number < schedule->strands[peer].count; number++) {
        const mscc_step *other = step_of(schedule, peer, number);
        if (other->verb != verb || other->peer_team != step->team) continue;
        for (const mscc_chunk *end = other->chunks; end < other->chunks + other->sources; end++) {
            if (end->rank == step->rank && end->index == step->chunks[i].index) return other;
        }
    }
    return NULL;
}

static void number_all(mscc_schedule *schedule, mscc_verb verb) {
    memset(schedule->signals, 0, (size_t)mscc_strands(schedule) * (size_t)mscc_strands(schedule));
    for (mscc_step *step = schedule->steps; step < schedule->steps + schedule->step_count; step++) {
        for (int i = 0; step->verb == verb && i < step->sources; i++)
            step->chunks[i].index = ++*mscc_signals_of(schedule, step, i);
    }
}

static mscc_status pair_signals(mscc_schedule *schedule) {
    schedule->signals = malloc((size_t)mscc_strands(schedule) * (size_t)mscc_strands(schedule));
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
    mscc_ledger ledger;
    int next[MSCC_PLAN_STRANDS]; /* the number of each strand's step in this pass */
    mscc_tick *clocks;           /* by strand */
    mscc_tick *signalled;        /* by step: the clock that a signal had in this pass */
    int taken;
} run;

static mscc_tick *clock_in(const run *self, mscc_tick *clocks, ptrdiff_t row) {
    return clocks + row * mscc_strands(self->schedule);
}

static bool is_done(const run *self, const mscc_step *step) {
    return self->next[mscc_strand(self->schedule, step->rank, step->team)] > step->number;
}

/* The position among its chunks of what it has to wait for, or -1. */
static int obstacle_to(const run *self, const mscc_step *step) {
    for (int i = 0; step->verb != MSCC_DO_SIGNAL && i < step->sources; i++) {
        const bool waits = step->verb == MSCC_DO_WAIT
                               ? !is_done(self, counterpart_of(self->schedule, step, i))
                               : step->chunks[i].buffer == MSCC_PACKETS &&
                                     !mscc_record_of(&self->ledger, step->chunks[i])->write.step;
        if (waits) return i;
    }
    return -1;
}

/* A put to another node is over once its team's next signal to that rank has been taken. */
static mscc_status find_end(const run *self, const mscc_step *put, int rank, mscc_access *end) {
    const mscc_schedule *schedule = self->schedule;
    const int strand = mscc_strand(schedule, put->rank, put->team);
    for (int number = put->number + 1; number < schedule->strands[strand].count; number++) {
        const mscc_step *signal = step_of(schedule, strand, number);
        for (int i = 0; signal->verb == MSCC_DO_SIGNAL && i < signal->sources; i++) {
            if (signal->chunks[i].rank != rank) continue;
            const int waiter = mscc_peer_strand(schedule, signal, i), pass = self->ledger.pass;
            const int tick = pass * schedule->strands[waiter].count +
                             counterpart_of(schedule, signal, i)->number + 1;
            *end = (mscc_access){put, (uint16_t)waiter, (mscc_tick)tick, (uint8_t)pass};
            return MSCC_OK;
        }
    }
    return mscc_reject(schedule, put,
                       "goes to rank %d on another node, so a signal to it must follow", rank);
}

static mscc_status take(run *self, int strand, mscc_step *step) {
    const mscc_schedule *schedule = self->schedule;
    const int strands = mscc_strands(schedule);
    mscc_tick *clock = clock_in(self, self->clocks, strand);
    mscc_access ends[MSCC_MAX_RANKS];
    clock[strand]++;
    if (step->verb == MSCC_DO_SIGNAL) {
        memcpy(clock_in(self, self->signalled, step - schedule->steps), clock,
               strands * sizeof *clock);
        return MSCC_OK;
    }
    for (int i = 0; step->verb == MSCC_DO_WAIT && i < step->sources; i++) {
        const mscc_tick *heard =
            clock_in(self, self->signalled, counterpart_of(schedule, step, i) - schedule->steps);
        for (int other = 0; other < strands; other++)
            clock[other] = MSCC_MAX_OF(clock[other], heard[other]);
    }
    for (int i = 0; i < step->targets; i++) {
        const int rank = step->chunks[step->sources + i].rank;
        if (mscc_is_far(schedule, step->rank, rank)) MSCC_TRY(find_end(self, step, rank, &ends[i]));
    }
    return step->targets == 0 ? MSCC_OK : mscc_ledger_enter(&self->ledger, step, clock, ends);
}

/* Follows the strands that wait for each other far enough to be within their circle. */
static mscc_status explain_deadlock(const run *self, int strand) {
    const mscc_schedule *schedule = self->schedule;
    for (int hops = 0;; hops++) {
        const mscc_step *step = step_of(schedule, strand, self->next[strand]);
        const int i = obstacle_to(self, step);
        const mscc_step *needed = step->verb == MSCC_DO_WAIT
                                      ? counterpart_of(schedule, step, i)
                                      : mscc_writer_of(schedule, step->chunks[i]);
        if (!needed) {
            return mscc_reject(schedule, step, "would wait for ever for %s, which no step writes",
                               mscc_say_chunk(MSCC_PHRASE, step->chunks[i]));
        }
        strand = mscc_strand(schedule, needed->rank, needed->team);
        if (hops < mscc_strands(schedule)) continue;
        return mscc_reject(
            schedule, step, "is in a deadlock: it needs %s, which is held up by %s",
            mscc_say_step(MSCC_PHRASE, schedule, needed),
            mscc_say_step(MSCC_PHRASE, schedule, step_of(schedule, strand, self->next[strand])));
    }
}

/* Strands take a step each in turn. A team that stands in for all of its rank's keeps this order.
 */
static mscc_status run_pass(run *self) {
    mscc_schedule *schedule = self->schedule;
    memset(self->next, 0, sizeof self->next);
    for (self->taken = 0; self->taken < schedule->step_count;) {
        const int before = self->taken;
        int stuck = 0;
        for (int strand = 0; strand < mscc_strands(schedule); strand++) {
            if (self->next[strand] == schedule->strands[strand].count) continue;
            mscc_step *step = step_of(schedule, strand, self->next[strand]);
            if (obstacle_to(self, step) >= 0) {
                stuck = strand;
                continue;
            }
            MSCC_TRY(take(self, strand, step));
            self->next[strand]++;
            schedule->order[self->taken++] = (int)(step - schedule->steps);
        }
        if (self->taken == before) return explain_deadlock(self, stuck);
    }
    return MSCC_OK;
}

static mscc_status run_passes(run *self, const mscc_json *root) {
    for (self->ledger.pass = 0; self->ledger.pass < self->ledger.passes; self->ledger.pass++) {
        MSCC_TRY(run_pass(self));
        MSCC_TRY(mscc_ledger_audit(&self->ledger, root));
    }
    return MSCC_OK;
}

static mscc_status prove(mscc_schedule *schedule, const mscc_json *root, bool in_place) {
    const size_t strands = (size_t)mscc_strands(schedule);
    run self = {.schedule = schedule,
                .clocks = calloc(strands * strands, sizeof(mscc_tick)),
                .signalled = calloc((size_t)schedule->step_count * strands, sizeof(mscc_tick))};
    mscc_status status = mscc_ledger_open(&self.ledger, schedule, in_place);
    if (!self.clocks || !self.signalled) status = mscc_fail_errno("prove a plan");
    if (status == MSCC_OK) status = run_passes(&self, root);
    mscc_ledger_close(&self.ledger);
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
