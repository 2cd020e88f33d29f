#include "plans/verify_memory.h"

#include <stdlib.h>

#include "base/system.h"
#include "plans/error_text.h"

#define CHUNK(chunk) mscc_say_chunk(MSCC_PHRASE, chunk)

static uint64_t all_ranks(const mscc_schedule *schedule) {
    return ~0ull >> (64 - schedule->sizes.ranks);
}

/* Tensors and packets are others in each pass. */
mscc_cell_record *mscc_record_of(const mscc_ledger *ledger, mscc_chunk chunk) {
    const mscc_schedule *schedule = ledger->schedule;
    if (ledger->in_place) chunk = mscc_alias_of(schedule, chunk);
    const bool in_sets = chunk.buffer == MSCC_SCRATCH || chunk.buffer == MSCC_PORT;
    const int layer = in_sets ? ledger->pass % schedule->sets : ledger->pass;
    return &ledger->records[(layer * schedule->sizes.ranks + chunk.rank) *
                                ledger->starts[MSCC_BUFFER_KINDS] +
                            ledger->starts[chunk.buffer] + chunk.index];
}

mscc_status mscc_ledger_open(mscc_ledger *ledger, const mscc_schedule *schedule, bool in_place) {
    *ledger =
        (mscc_ledger){.schedule = schedule, .in_place = in_place, .passes = schedule->sets + 1};
    size_t operands = 1;
    for (int i = 0; i < schedule->step_count; i++)
        operands += schedule->steps[i].sources + schedule->steps[i].targets;
    for (int buffer = 0; buffer < MSCC_BUFFER_KINDS; buffer++)
        ledger->starts[buffer + 1] = ledger->starts[buffer] + schedule->counts[buffer];
    const size_t layers = (size_t)ledger->passes * (size_t)schedule->sizes.ranks;
    ledger->records =
        calloc(layers * (size_t)ledger->starts[MSCC_BUFFER_KINDS], sizeof *ledger->records);
    ledger->reads = calloc((size_t)ledger->passes * operands, sizeof *ledger->reads);
    if (!ledger->records || !ledger->reads) return mscc_fail_errno("prove a plan");
    for (ledger->pass = ledger->passes; ledger->pass-- > 0;) {
        for (int rank = 0; rank < schedule->sizes.ranks; rank++) {
            for (int i = 0; i < schedule->counts[MSCC_INPUT]; i++) {
                const mscc_chunk input = {MSCC_INPUT, (uint8_t)rank, (uint16_t)i};
                mscc_record_of(ledger, input)->value =
                    (mscc_value){1ull << rank, (uint64_t)rank, i};
            }
        }
    }
    return MSCC_OK;
}

void mscc_ledger_close(mscc_ledger *ledger) {
    free(ledger->records);
    free(ledger->reads);
}

static const char *circumstance(const mscc_ledger *ledger) {
    return ledger->in_place ? " (in a call that is in place)" : "";
}

/* ---- Races ----------------------------------------------------------------------------------- */

static mscc_status follow(const mscc_ledger *ledger, const mscc_step *step, const mscc_tick *clock,
                          mscc_chunk chunk, const char *deed, mscc_access earlier,
                          const char *their_deed) {
    if (!earlier.step || clock[earlier.strand] >= earlier.tick) return MSCC_OK;
    if (earlier.step == step && earlier.pass == ledger->pass) return MSCC_OK;
    return mscc_reject(
        ledger->schedule, step,
        "%s %s in a race with %s, which %s it%s%s; a signal and a wait must lie "
        "between them",
        deed, CHUNK(chunk), mscc_say_step(MSCC_PHRASE, ledger->schedule, earlier.step), their_deed,
        earlier.pass == ledger->pass ? "" : " in an earlier pass or call", circumstance(ledger));
}

static mscc_status read_chunk(mscc_ledger *ledger, const mscc_tick *clock, mscc_chunk chunk,
                              mscc_access access, mscc_value *value) {
    mscc_cell_record *record = mscc_record_of(ledger, chunk);
    const bool is_stale = record->write.step && record->write.pass != ledger->pass;
    if (record->value.ranks == 0 || is_stale) {
        return mscc_reject(ledger->schedule, access.step,
                           "can read %s before anything has been written there; is a step or a "
                           "wait missing?",
                           CHUNK(chunk));
    }
    if (chunk.buffer != MSCC_PACKETS)
        MSCC_TRY(follow(ledger, access.step, clock, chunk, "reads", record->write, "writes"));
    ledger->reads[ledger->read_count++] = (struct mscc_read){access, record->reads};
    record->reads = ledger->read_count;
    *value = record->value;
    return MSCC_OK;
}

static mscc_status write_chunk(mscc_ledger *ledger, const mscc_tick *clock, mscc_chunk chunk,
                               mscc_access access, mscc_value value) {
    const mscc_schedule *schedule = ledger->schedule;
    const mscc_step *step = access.step;
    mscc_cell_record *record = mscc_record_of(ledger, chunk);
    if (chunk.buffer == MSCC_PACKETS && record->write.step) {
        return mscc_reject(schedule, step, "writes %s, as does %s; packets are written once",
                           CHUNK(chunk), mscc_say_step(MSCC_PHRASE, schedule, record->write.step));
    }
    /* Chunks differ in size, so each has room only for its own place in a block. */
    if (chunk.buffer == MSCC_OUTPUT && chunk.index % schedule->chunks != step->position) {
        return mscc_reject(schedule, step, "writes chunk %d of a block to %s, which is chunk %d",
                           step->position, CHUNK(chunk), chunk.index % schedule->chunks);
    }
    MSCC_TRY(follow(ledger, step, clock, chunk, "writes", record->write, "writes"));
    for (int read = record->reads; read != 0; read = ledger->reads[read - 1].earlier)
        MSCC_TRY(
            follow(ledger, step, clock, chunk, "writes", ledger->reads[read - 1].access, "reads"));
    *record = (mscc_cell_record){value, access, 0};
    return MSCC_OK;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static mscc_status add(const mscc_ledger *ledger, const mscc_step *step, int source,
                       mscc_value next, mscc_value *total) {
    if (next.element != total->element) {
        return mscc_reject(ledger->schedule, step,
                           "mixes input[%d] with input[%d], which is in %s%s", total->element,
                           next.element, CHUNK(step->chunks[source]), circumstance(ledger));
    }
    if (next.ranks & total->ranks) {
        return mscc_reject(ledger->schedule, step, "counts the input of rank %d twice%s",
                           __builtin_ctzll(next.ranks & total->ranks), circumstance(ledger));
    }
    /* Each step rounds, so a step within a step is another formula. Not even two terms commute:
     * the MAX of two zeros has the sign of one of them. */
    const uint64_t terms[] = {total->formula, next.formula, (uint64_t)source};
    total->formula = mscc_hash_more(0, terms, sizeof terms);
    total->ranks |= next.ranks;
    return MSCC_OK;
}

mscc_status mscc_ledger_enter(mscc_ledger *ledger, mscc_step *step, const mscc_tick *clock,
                              const mscc_access *ends) {
    const mscc_schedule *schedule = ledger->schedule;
    const int strand = mscc_strand(schedule, step->rank, step->team);
    const mscc_access own = {step, (uint16_t)strand, clock[strand], (uint8_t)ledger->pass};
    mscc_value total = {0}, next = {0};
    for (int i = 0; i < step->sources; i++) {
        MSCC_TRY(read_chunk(ledger, clock, step->chunks[i], own, i == 0 ? &total : &next));
        if (i != 0) MSCC_TRY(add(ledger, step, i, next, &total));
    }
    const uint8_t position = (uint8_t)(total.element % schedule->chunks);
    const bool completes = step->verb == MSCC_DO_REDUCE && total.ranks == all_ranks(schedule);
    if (ledger->in_place && (position != step->position || completes != step->completes))
        return mscc_reject(schedule, step, "reads an input that has been overwritten%s",
                           circumstance(ledger));
    step->position = position;
    step->completes = completes;
    for (int i = 0; i < step->targets; i++) {
        const mscc_chunk target = step->chunks[step->sources + i];
        const bool far = mscc_is_far(schedule, step->rank, target.rank);
        if (far) MSCC_TRY(read_chunk(ledger, clock, step->chunks[0], ends[i], &next));
        MSCC_TRY(write_chunk(ledger, clock, target, far ? ends[i] : own, total));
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

static mscc_status audit_output(const mscc_ledger *ledger, const mscc_json *root,
                                mscc_chunk chunk) {
    const mscc_schedule *schedule = ledger->schedule;
    const mscc_cell_record *record = mscc_record_of(ledger, chunk);
    const mscc_value has = record->value, needs = required_of(schedule, chunk);
    const mscc_step *step = record->write.step;
    if (!step) {
        const int strand = mscc_strand(schedule, chunk.rank, 0),
                  count = schedule->strands[strand].count;
        if (count == 0) return mscc_json_fail(root, "no step writes %s", CHUNK(chunk));
        return mscc_reject(schedule, &schedule->steps[schedule->strands[strand].first + count - 1],
                           "is its last, but no step writes %s", CHUNK(chunk));
    }
    if (has.element != needs.element || (has.ranks & ~needs.ranks)) {
        return mscc_reject(
            schedule, step, "leaves input[%d] of rank %d in %s, where it does not belong%s",
            has.element,
            __builtin_ctzll(has.element != needs.element ? has.ranks : has.ranks & ~needs.ranks),
            CHUNK(chunk), circumstance(ledger));
    }
    if (has.ranks != needs.ranks) {
        return mscc_reject(schedule, step, "leaves %s without the input of rank %d%s", CHUNK(chunk),
                           __builtin_ctzll(needs.ranks & ~has.ranks), circumstance(ledger));
    }
    const mscc_chunk of_first = {MSCC_OUTPUT, 0, chunk.index};
    if (schedule->algorithm.collective != MSCC_ALL_REDUCE ||
        has.formula == mscc_record_of(ledger, of_first)->value.formula) {
        return MSCC_OK;
    }
    return mscc_reject(schedule, step,
                       "leaves a sum in %s that was taken in another order than that of rank 0, so "
                       "their floating-point results would differ",
                       CHUNK(chunk));
}

mscc_status mscc_ledger_audit(const mscc_ledger *ledger, const mscc_json *root) {
    const mscc_schedule *schedule = ledger->schedule;
    for (int rank = 0; rank < schedule->sizes.ranks; rank++) {
        for (int index = 0; index < schedule->counts[MSCC_OUTPUT]; index++) {
            const mscc_chunk chunk = {MSCC_OUTPUT, (uint8_t)rank, (uint16_t)index};
            MSCC_TRY(audit_output(ledger, root, chunk));
        }
        /* They could land after the call, when their half is being wiped. */
        for (int index = 0; index < schedule->counts[MSCC_PACKETS]; index++) {
            const mscc_chunk chunk = {MSCC_PACKETS, (uint8_t)rank, (uint16_t)index};
            const mscc_cell_record *record = mscc_record_of(ledger, chunk);
            if (record->write.step && record->reads == 0)
                return mscc_reject(schedule, record->write.step, "writes %s, which no step reads",
                                   CHUNK(chunk));
        }
    }
    return MSCC_OK;
}
