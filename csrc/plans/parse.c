#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "plans/error_text.h"

mscc_status mscc_read_node_sizes(const mscc_json *object, mscc_node_sizes *sizes) {
    const mscc_json *list = NULL;
    MSCC_TRY(mscc_json_list(object, "nodes", MSCC_PLAN_RANKS, &list));
    *sizes = (mscc_node_sizes){0};
    MSCC_FOR_ITEMS (item, list) {
        int size = 0;
        MSCC_TRY(mscc_json_whole(item, NULL, 1, MSCC_MAX_RANKS, &size));
        sizes->of[sizes->nodes++] = (uint8_t)size;
        sizes->ranks += size;
    }
    if (sizes->ranks <= MSCC_PLAN_RANKS) return MSCC_OK;
    return mscc_json_fail(list, "these are %d ranks; there may be at most %d", sizes->ranks,
                          MSCC_PLAN_RANKS);
}

mscc_status mscc_read_collective(const mscc_json *object, mscc_collective *collective) {
    static const mscc_collective all[] = {MSCC_ALL_REDUCE, MSCC_ALL_GATHER, MSCC_REDUCE_SCATTER,
                                          MSCC_BROADCAST};
    int position = 0;
    MSCC_TRY(mscc_json_choice(object, "collective", "allreduce|allgather|reducescatter|broadcast",
                              &position));
    *collective = all[position];
    return MSCC_OK;
}

mscc_chunk mscc_alias_of(const mscc_schedule *schedule, mscc_chunk chunk) {
    const bool input_is_longer = schedule->counts[MSCC_INPUT] > schedule->counts[MSCC_OUTPUT];
    const mscc_buffer longer = input_is_longer ? MSCC_INPUT : MSCC_OUTPUT;
    if (chunk.buffer > MSCC_OUTPUT || chunk.buffer == longer) return chunk;
    const int block = schedule->counts[longer] > schedule->chunks ? chunk.rank : 0;
    return (mscc_chunk){longer, chunk.rank, (uint16_t)(block * schedule->chunks + chunk.index)};
}

const mscc_step *mscc_writer_of(const mscc_schedule *schedule, mscc_chunk chunk) {
    for (const mscc_step *step = schedule->steps; step < schedule->steps + schedule->step_count;
         step++) {
        for (int i = step->sources; i < step->sources + step->targets; i++) {
            if (memcmp(&step->chunks[i], &chunk, sizeof chunk) == 0) return step;
        }
    }
    return NULL;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static bool takes_number(const char **text, char before, int *number) {
    *text += strspn(*text, " ");
    if (**text != before) return false;
    *text += 1 + strspn(*text + 1, " ");
    const size_t digits = strspn(*text, "0123456789");
    if (digits == 0 || digits > 5) return false;
    *number = (int)strtol(*text, NULL, 10);
    *text += digits + strspn(*text + digits, " ");
    return true;
}

/* "scratch[2]", or "scratch[2]@1" for that of rank 1. */
static mscc_status read_chunk(mscc_schedule *schedule, const mscc_step *step, const mscc_json *item,
                              mscc_chunk *chunk) {
    char name[16];
    const char *text = NULL;
    int buffer = 0, index = 0, rank = step->rank;
    MSCC_TRY(mscc_json_string(item, NULL, &text));
    const size_t length = strcspn(text, " [");
    snprintf(name, sizeof name, "%.*s", (int)MSCC_MIN_OF(length, sizeof name - 1), text);
    mscc_json word = *item;
    word.text = name;
    word.key = "a chunk's buffer";
    MSCC_TRY(mscc_json_choice(&word, NULL, MSCC_BUFFERS, &buffer));
    text += length;
    const bool has_index = takes_number(&text, '[', &index) && *text == ']';
    text += has_index;
    if (!has_index || (*text && (!takes_number(&text, '@', &rank) || *text))) {
        return mscc_json_fail(item, "a chunk is written as \"scratch[2]\", or \"scratch[2]@1\"");
    }
    const int count = buffer <= MSCC_OUTPUT ? schedule->counts[buffer] : MSCC_PLAN_SPARES;
    if (index >= count || rank >= schedule->sizes.ranks) {
        return mscc_reject(schedule, step,
                           "names %.64s, but there are %d ranks, and a rank's %s ends at %d",
                           item->text, schedule->sizes.ranks, name, count - 1);
    }
    *chunk = (mscc_chunk){(uint8_t)buffer, (uint8_t)rank, (uint16_t)index};
    schedule->counts[buffer] = MSCC_MAX_OF(schedule->counts[buffer], index + 1);
    return MSCC_OK;
}

static mscc_status read_chunks(mscc_schedule *schedule, mscc_step *step, const char *key,
                               uint8_t *count) {
    const mscc_json *list = NULL;
    if (mscc_json_list(step->origin, key, MSCC_MAX_RANKS, &list) != MSCC_OK) {
        return mscc_reject(schedule, step, "must have 1 to %d %s (\"%s\")", MSCC_MAX_RANKS,
                           count == &step->sources ? "sources" : "targets", key);
    }
    MSCC_FOR_ITEMS (item, list) {
        MSCC_TRY(read_chunk(schedule, step, item, &step->chunks[step->sources + step->targets]));
        ++*count;
    }
    return MSCC_OK;
}

/* Why a step cannot have that chunk, or NULL. */
static const char *objection_to(const mscc_schedule *schedule, const mscc_step *step,
                                mscc_chunk chunk, bool writes) {
    const bool own = chunk.rank == step->rank,
               net = mscc_is_remote(schedule, step->rank, chunk.rank);
    const bool reaches_out = step->verb == (writes ? MSCC_DO_PUT : MSCC_DO_GET);
    if (chunk.buffer == MSCC_PORT && schedule->sizes.nodes == 1) return "one node has no ports";
    if (writes && chunk.buffer == MSCC_INPUT) return "an input is only read";
    if (own) return reaches_out ? "that is this rank's own, so it takes a copy" : NULL;
    if (chunk.buffer <= MSCC_OUTPUT) return "only its own rank reaches an input or an output";
    if (!reaches_out && step->verb != MSCC_DO_REDUCE) return "that takes a put or a get";
    if (net && step->verb != MSCC_DO_PUT) return "only a put reaches another node";
    if (net && (chunk.buffer != MSCC_PORT || step->chunks[0].buffer != MSCC_PORT))
        return "a put to another node goes from a port to a port";
    if (!net && chunk.buffer == MSCC_PORT)
        return "what comes from another node is for its rank alone: copy it to scratch first";
    return !writes && chunk.buffer == MSCC_PACKETS ? "packets are read by the rank that has them"
                                                   : NULL;
}

static mscc_status read_data_step(mscc_schedule *schedule, mscc_step *step) {
    MSCC_TRY(mscc_json_expect_keys(step->origin, "do|to|from|at"));
    MSCC_TRY(read_chunks(schedule, step, "from", &step->sources));
    MSCC_TRY(read_chunks(schedule, step, "to", &step->targets));
    const bool reduces = step->verb == MSCC_DO_REDUCE;
    if (reduces != (step->sources > 1))
        return mscc_reject(schedule, step, "needs %s",
                           reduces ? "two sources or more" : "one source");
    if (reduces && schedule->algorithm.collective == MSCC_ALL_GATHER)
        return mscc_reject(schedule, step, "has no place in an allgather");
    for (int i = 0; i < step->sources + step->targets; i++) {
        const bool writes = i >= step->sources;
        const char *objection = objection_to(schedule, step, step->chunks[i], writes);
        if (!objection) continue;
        return mscc_reject(schedule, step, "cannot %s %s: %s", writes ? "write" : "read",
                           mscc_say_chunk(MSCC_PHRASE, step->chunks[i]), objection);
    }
    return MSCC_OK;
}

static mscc_status read_signal_step(mscc_schedule *schedule, mscc_step *step) {
    const mscc_json *peers = NULL;
    int team = 0, rank = 0;
    uint64_t seen = 0;
    MSCC_TRY(mscc_json_expect_keys(step->origin, "do|peers|team|at"));
    MSCC_TRY(mscc_json_list(step->origin, "peers", MSCC_MAX_RANKS, &peers));
    if (mscc_json_member(step->origin, "team"))
        MSCC_TRY(mscc_json_whole(step->origin, "team", 0, schedule->teams - 1, &team));
    step->peer_team = (uint8_t)team;
    schedule->has_signals = true;
    MSCC_FOR_ITEMS (peer, peers) {
        MSCC_TRY(mscc_json_whole(peer, NULL, 0, schedule->sizes.ranks - 1, &rank));
        if (rank == step->rank && team == step->team)
            return mscc_reject(schedule, step, "has its own team as a peer");
        if (seen >> rank & 1) return mscc_reject(schedule, step, "has rank %d twice", rank);
        seen |= 1ull << rank;
        step->chunks[step->sources++].rank = (uint8_t)rank;
    }
    return MSCC_OK;
}

/* ---- The whole ------------------------------------------------------------------------------- */

static mscc_status read_program(mscc_schedule *schedule, const mscc_json *program,
                                int steps_of[MSCC_PLAN_RANKS]) {
    const mscc_json *steps = NULL;
    int rank = 0, team = 0, verb = 0;
    MSCC_TRY(mscc_json_whole(program, "rank", 0, schedule->sizes.ranks - 1, &rank));
    MSCC_TRY(mscc_json_whole(program, "team", 0, schedule->teams - 1, &team));
    MSCC_TRY(mscc_json_list(program, "steps", MSCC_ANY_LENGTH, &steps));
    __typeof__(schedule->threads[0]) *thread =
        &schedule->threads[mscc_thread(schedule, rank, team)];
    if (thread->count != 0)
        return mscc_json_fail(program, "team %d of rank %d has two programs", team, rank);
    if ((steps_of[rank] += (int)steps->count) > MSCC_PLAN_STEPS)
        return mscc_json_fail(steps, "rank %d has more than %d steps", rank, MSCC_PLAN_STEPS);
    thread->first = schedule->step_count;
    MSCC_FOR_ITEMS (item, steps) {
        MSCC_TRY(mscc_json_choice(item, "do", MSCC_VERBS, &verb));
        mscc_step *step = &schedule->steps[schedule->step_count++];
        *step = (mscc_step){.origin = item,
                            .verb = (uint8_t)verb,
                            .rank = (uint8_t)rank,
                            .team = (uint8_t)team,
                            .number = (uint8_t)thread->count++};
        MSCC_TRY((verb >= MSCC_DO_SIGNAL ? read_signal_step : read_data_step)(schedule, step));
    }
    return MSCC_OK;
}

static mscc_status read_programs(mscc_schedule *schedule, const mscc_json *root) {
    const mscc_json *programs = NULL;
    int steps_of[MSCC_PLAN_RANKS] = {0};
    size_t steps = 1;
    MSCC_TRY(mscc_json_list(root, "programs", MSCC_PLAN_THREADS, &programs));
    MSCC_FOR_ITEMS (program, programs) {
        MSCC_TRY(mscc_json_expect_keys(program, "rank|team|steps"));
        const mscc_json *own = mscc_json_member(program, "steps");
        steps += own ? MSCC_MIN_OF(own->count, (uint32_t)MSCC_PLAN_STEPS) : 0;
    }
    schedule->steps = calloc(steps, sizeof(mscc_step));
    if (!schedule->steps) return mscc_fail_errno("read a plan");
    MSCC_FOR_ITEMS (program, programs) MSCC_TRY(read_program(schedule, program, steps_of));
    return MSCC_OK;
}

static mscc_status read_heading(mscc_schedule *schedule, const mscc_json *root) {
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    mscc_collective *collective = &schedule->algorithm.collective;
    const char *name = NULL;
    MSCC_TRY(mscc_json_expect_keys(
        root, "format|version|name|collective|nodes|teams|chunks|sets|programs"));
    MSCC_TRY(mscc_json_string(root, "name", &name));
    if (!*name || strlen(name) >= sizeof schedule->name || name[strspn(name, letters)]) {
        return mscc_json_fail(mscc_json_member(root, "name"),
                              "a plan's name has 1 to %zu letters, digits, and any of _-.",
                              sizeof schedule->name - 1);
    }
    memcpy(schedule->name, name, strlen(name));
    MSCC_TRY(mscc_read_collective(root, collective));
    if (*collective == MSCC_BROADCAST)
        return mscc_json_fail(mscc_json_member(root, "collective"),
                              "a plan has no root to broadcast from");
    MSCC_TRY(mscc_read_node_sizes(root, &schedule->sizes));
    MSCC_TRY(mscc_json_whole(root, "teams", 1, MSCC_PLAN_TEAMS, &schedule->teams));
    MSCC_TRY(mscc_json_whole(root, "chunks", 1, MSCC_PLAN_CHUNKS, &schedule->chunks));
    MSCC_TRY(mscc_json_whole(root, "sets", 1, 2, &schedule->sets));
    const int ranks = schedule->sizes.ranks;
    schedule->counts[MSCC_INPUT] =
        schedule->chunks * (*collective == MSCC_REDUCE_SCATTER ? ranks : 1);
    schedule->counts[MSCC_OUTPUT] = schedule->chunks * (*collective == MSCC_ALL_GATHER ? ranks : 1);
    for (int node = 0, rank = 0; node < schedule->sizes.nodes; node++) {
        for (int local_rank = 0; local_rank < schedule->sizes.of[node]; local_rank++, rank++) {
            schedule->node_of[rank] = (uint8_t)node;
            schedule->local_rank_of[rank] = (uint8_t)local_rank;
        }
    }
    return MSCC_OK;
}

static uint64_t fingerprint_of(const mscc_schedule *schedule) {
    const int heading[] = {schedule->algorithm.collective, schedule->teams, schedule->chunks,
                           schedule->sets};
    uint64_t hash = mscc_hash_more(0, heading, sizeof heading);
    hash = mscc_hash_more(hash, schedule->sizes.of, sizeof schedule->sizes.of);
    for (int thread = 0; thread < mscc_threads(schedule); thread++) {
        const mscc_step *step = &schedule->steps[schedule->threads[thread].first];
        for (int i = 0; i < schedule->threads[thread].count; i++, step++) {
            const uint8_t deed[] = {step->verb,    step->rank,    step->team,
                                    step->sources, step->targets, step->peer_team};
            hash = mscc_hash_more(hash, deed, sizeof deed);
            hash = mscc_hash_more(hash, step->chunks, sizeof step->chunks);
        }
    }
    return hash;
}

mscc_status mscc_schedule_read(const mscc_json *root, mscc_schedule *schedule) {
    *schedule = (mscc_schedule){0};
    MSCC_TRY(read_heading(schedule, root));
    MSCC_TRY(read_programs(schedule, root));
    schedule->fingerprint = fingerprint_of(schedule);
    return MSCC_OK;
}

void mscc_schedule_free(mscc_schedule *schedule) {
    free(schedule->steps);
    free(schedule->signals);
    free(schedule->order);
    free(schedule->roles);
}
