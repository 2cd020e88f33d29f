#include "plans/verify_memory.h"

#include <stdlib.h>

#include "base/system.h"
#include "plans/error_text.h"

#define CHUNK(chunk) mscc_say_chunk(MSCC_PHRASE, chunk)

static uint64_t all_ranks(const mscc_schedule *schedule) {
    return ~0ull >> (64 - schedule->sizes.ranks);
}

/* Each pass has its own records for tensors and packets. */
mscc_chunk_record *mscc_record_of(const mscc_accesses *accesses, mscc_chunk chunk) {
    const mscc_schedule *schedule = accesses->schedule;
    if (accesses->in_place) chunk = mscc_alias_of(schedule, chunk);
    const bool in_sets = chunk.buffer == MSCC_SCRATCH || chunk.buffer == MSCC_PORT;
    const int layer = in_sets ? accesses->pass % schedule->sets : accesses->pass;
    return &accesses->records[(layer * schedule->sizes.ranks + chunk.rank) *
                                  accesses->starts[MSCC_BUFFER_KINDS] +
                              accesses->starts[chunk.buffer] + chunk.index];
}

mscc_status mscc_accesses_open(mscc_accesses *accesses, const mscc_schedule *schedule,
                               bool in_place) {
    *accesses =
        (mscc_accesses){.schedule = schedule, .in_place = in_place, .passes = schedule->sets + 1};
    size_t operands = 1;
    for (int i = 0; i < schedule->step_count; i++)
        operands += schedule->steps[i].sources + schedule->steps[i].targets;
    for (int buffer = 0; buffer < MSCC_BUFFER_KINDS; buffer++)
        accesses->starts[buffer + 1] = accesses->starts[buffer] + schedule->counts[buffer];
    const size_t layers = (size_t)accesses->passes * (size_t)schedule->sizes.ranks;
    accesses->records =
        calloc(layers * (size_t)accesses->starts[MSCC_BUFFER_KINDS], sizeof *accesses->records);
    accesses->reads = calloc((size_t)accesses->passes * operands, sizeof *accesses->reads);
    if (!accesses->records || !accesses->reads) return mscc_fail_errno("prove a plan");
    for (accesses->pass = accesses->passes; accesses->pass-- > 0;) {
        for (int rank = 0; rank < schedule->sizes.ranks; rank++) {
            for (int i = 0; i < schedule->counts[MSCC_INPUT]; i++) {
                const mscc_chunk input = {MSCC_INPUT, (uint8_t)rank, (uint16_t)i};
                mscc_record_of(accesses, input)->value =
                    (mscc_value){1ull << rank, (uint64_t)rank, i};
            }
        }
    }
    return MSCC_OK;
}

void mscc_accesses_close(mscc_accesses *accesses) {
    free(accesses->records);
    free(accesses->reads);
}

static const char *circumstance(const mscc_accesses *accesses) {
    return accesses->in_place ? " (in a call that is in place)" : "";
}

/* ---- Races ----------------------------------------------------------------------------------- */

static mscc_status follow(const mscc_accesses *accesses, const mscc_step *step,
                          const mscc_tick *clock, mscc_chunk chunk, const char *deed,
                          mscc_access earlier, const char *their_deed) {
    if (!earlier.step || clock[earlier.thread] >= earlier.tick) return MSCC_OK;
    if (earlier.step == step && earlier.pass == accesses->pass) return MSCC_OK;
    return mscc_reject(accesses->schedule, step,
                       "%s %s in a race with %s, which %s it%s%s; a signal and a wait must lie "
                       "between them",
                       deed, CHUNK(chunk),
                       mscc_say_step(MSCC_PHRASE, accesses->schedule, earlier.step), their_deed,
                       earlier.pass == accesses->pass ? "" : " in an earlier pass or call",
                       circumstance(accesses));
}

static mscc_status read_chunk(mscc_accesses *accesses, const mscc_tick *clock, mscc_chunk chunk,
                              mscc_access access, mscc_value *value) {
    mscc_chunk_record *record = mscc_record_of(accesses, chunk);
    const bool is_stale = record->write.step && record->write.pass != accesses->pass;
    if (record->value.ranks == 0 || is_stale) {
        return mscc_reject(accesses->schedule, access.step,
                           "can read %s before anything has been written there; is a step or a "
                           "wait missing?",
                           CHUNK(chunk));
    }
    if (chunk.buffer != MSCC_PACKETS)
        MSCC_TRY(follow(accesses, access.step, clock, chunk, "reads", record->write, "writes"));
    accesses->reads[accesses->read_count++] = (struct mscc_read){access, record->reads};
    record->reads = accesses->read_count;
    *value = record->value;
    return MSCC_OK;
}

static mscc_status write_chunk(mscc_accesses *accesses, const mscc_tick *clock, mscc_chunk chunk,
                               mscc_access access, mscc_value value) {
    const mscc_schedule *schedule = accesses->schedule;
    const mscc_step *step = access.step;
    mscc_chunk_record *record = mscc_record_of(accesses, chunk);
    if (chunk.buffer == MSCC_PACKETS && record->write.step) {
        return mscc_reject(schedule, step, "writes %s, as does %s; packets are written once",
                           CHUNK(chunk), mscc_say_step(MSCC_PHRASE, schedule, record->write.step));
    }
    /* Chunks differ in size, so each has room only for its own place in a block. */
    if (chunk.buffer == MSCC_OUTPUT && chunk.index % schedule->chunks != step->position) {
        return mscc_reject(schedule, step, "writes chunk %d of a block to %s, which is chunk %d",
                           step->position, CHUNK(chunk), chunk.index % schedule->chunks);
    }
    MSCC_TRY(follow(accesses, step, clock, chunk, "writes", record->write, "writes"));
    for (int read = record->reads; read != 0; read = accesses->reads[read - 1].earlier)
        MSCC_TRY(follow(accesses, step, clock, chunk, "writes", accesses->reads[read - 1].access,
                        "reads"));
    *record = (mscc_chunk_record){value, access, 0};
    return MSCC_OK;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static mscc_status add(const mscc_accesses *accesses, const mscc_step *step, int source,
                       mscc_value next, mscc_value *total) {
    if (next.element != total->element) {
        return mscc_reject(accesses->schedule, step,
                           "mixes input[%d] with input[%d], which is in %s%s", total->element,
                           next.element, CHUNK(step->chunks[source]), circumstance(accesses));
    }
    if (next.ranks & total->ranks) {
        return mscc_reject(accesses->schedule, step, "counts the input of rank %d twice%s",
                           __builtin_ctzll(next.ranks & total->ranks), circumstance(accesses));
    }
    /* Each step rounds, so a step within a step is another formula. Not even two terms commute:
     * the MAX of two zeros has the sign of one of them. */
    const uint64_t terms[] = {total->formula, next.formula, (uint64_t)source};
    total->formula = mscc_hash_more(0, terms, sizeof terms);
    total->ranks |= next.ranks;
    return MSCC_OK;
}

mscc_status mscc_accesses_enter(mscc_accesses *accesses, mscc_step *step, const mscc_tick *clock,
                                const mscc_access *ends) {
    const mscc_schedule *schedule = accesses->schedule;
    const int thread = mscc_thread(schedule, step->rank, step->team);
    const mscc_access own = {step, (uint16_t)thread, clock[thread], (uint8_t)accesses->pass};
    mscc_value total = {0}, next = {0};
    for (int i = 0; i < step->sources; i++) {
        MSCC_TRY(read_chunk(accesses, clock, step->chunks[i], own, i == 0 ? &total : &next));
        if (i != 0) MSCC_TRY(add(accesses, step, i, next, &total));
    }
    const uint8_t position = (uint8_t)(total.element % schedule->chunks);
    const bool completes = step->verb == MSCC_DO_REDUCE && total.ranks == all_ranks(schedule);
    if (accesses->in_place && (position != step->position || completes != step->completes))
        return mscc_reject(schedule, step, "reads an input that has been overwritten%s",
                           circumstance(accesses));
    step->position = position;
    step->completes = completes;
    for (int i = 0; i < step->targets; i++) {
        const mscc_chunk target = step->chunks[step->sources + i];
        const bool net = mscc_is_remote(schedule, step->rank, target.rank);
        if (net) MSCC_TRY(read_chunk(accesses, clock, step->chunks[0], ends[i], &next));
        MSCC_TRY(write_chunk(accesses, clock, target, net ? ends[i] : own, total));
    }
    return MSCC_OK;
}

/* ---- Results --------------------------------------------------------------------------------- */

static mscc_value required_of(const mscc_schedule *schedule, mscc_chunk output) {
    const int chunks = schedule->chunks;
    switch (schedule->algorithm.collective) {
        case MSCC_ALL_GATHER:
            return (mscc_value){1ull << output.index / chunks, 0, output.index % chunks};
        case MSCC_REDUCE_SCATTER:
            return (mscc_value){all_ranks(schedule), 0, output.rank * chunks + output.index};
        default: return (mscc_value){all_ranks(schedule), 0, output.index};
    }
}

static mscc_status audit_output(const mscc_accesses *accesses, const mscc_json *root,
                                mscc_chunk chunk) {
    const mscc_schedule *schedule = accesses->schedule;
    const mscc_chunk_record *record = mscc_record_of(accesses, chunk);
    const mscc_value has = record->value, needs = required_of(schedule, chunk);
    const mscc_step *step = record->write.step;
    if (!step) {
        const int thread = mscc_thread(schedule, chunk.rank, 0),
                  count = schedule->threads[thread].count;
        if (count == 0) return mscc_json_fail(root, "no step writes %s", CHUNK(chunk));
        return mscc_reject(schedule, &schedule->steps[schedule->threads[thread].first + count - 1],
                           "is its last, but no step writes %s", CHUNK(chunk));
    }
    if (has.element != needs.element || (has.ranks & ~needs.ranks)) {
        return mscc_reject(
            schedule, step, "leaves input[%d] of rank %d in %s, where it does not belong%s",
            has.element,
            __builtin_ctzll(has.element != needs.element ? has.ranks : has.ranks & ~needs.ranks),
            CHUNK(chunk), circumstance(accesses));
    }
    if (has.ranks != needs.ranks) {
        return mscc_reject(schedule, step, "leaves %s without the input of rank %d%s", CHUNK(chunk),
                           __builtin_ctzll(needs.ranks & ~has.ranks), circumstance(accesses));
    }
    const mscc_chunk of_first = {MSCC_OUTPUT, 0, chunk.index};
    if (schedule->algorithm.collective != MSCC_ALL_REDUCE ||
        has.formula == mscc_record_of(accesses, of_first)->value.formula) {
        return MSCC_OK;
    }
    return mscc_reject(schedule, step,
                       "leaves a sum in %s that was taken in another order than that of rank 0, so "
                       "their floating-point results would differ",
                       CHUNK(chunk));
}

mscc_status mscc_accesses_check(const mscc_accesses *accesses, const mscc_json *root) {
    const mscc_schedule *schedule = accesses->schedule;
    for (int rank = 0; rank < schedule->sizes.ranks; rank++) {
        for (int index = 0; index < schedule->counts[MSCC_OUTPUT]; index++) {
            const mscc_chunk chunk = {MSCC_OUTPUT, (uint8_t)rank, (uint16_t)index};
            MSCC_TRY(audit_output(accesses, root, chunk));
        }
        /* They could land after the call, when their LL buffer is being zeroed. */
        for (int index = 0; index < schedule->counts[MSCC_PACKETS]; index++) {
            const mscc_chunk chunk = {MSCC_PACKETS, (uint8_t)rank, (uint16_t)index};
            const mscc_chunk_record *record = mscc_record_of(accesses, chunk);
            if (record->write.step && record->reads == 0)
                return mscc_reject(schedule, record->write.step, "writes %s, which no step reads",
                                   CHUNK(chunk));
        }
    }
    return MSCC_OK;
}
