#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "kernels/prims/team.h"
#include "plans/error_text.h"

enum {
    ROOMS = MSCC_BUFFER_KINDS, /* a buffer that only lowering uses: see MSCC_A_ROOM */
    NARROW = 4,                /* the batch of a kernel that is for any plan */
    MOST_USES = 64,
};

/* A chunk in one step of the bytecode. */
typedef struct operand {
    uint32_t word;
    mscc_chunk chunk;
} operand;

typedef struct use {
    mscc_chunk chunk;
    bool writes, by_words;
} use;

typedef struct lowering {
    const mscc_schedule *schedule;
    mscc_role *role;
    mscc_bytecode *bytecode;
    int rank;
    bool sums_words, has_headers, has_too_many_partners;
    bool sums_plain_words; /* more of them than a step can have */
    uint32_t length;       /* which may be more than the bytecode holds */

    /* The step that is being put together. */
    mscc_action action;
    uint32_t flags;
    int sources, targets;
    operand from[MSCC_MAX_RANKS], to[MSCC_MAX_RANKS];

    /* Since the latest barrier. Those of that step are the last ones. */
    use uses[MOST_USES];
    int use_count, first_open_use;
    bool owes_sync;
} lowering;

uint32_t mscc_schedule_needs(const mscc_schedule *schedule) {
    const int *counts = schedule->counts;
    const bool has_port = schedule->sizes.nodes > 1;
    const bool has_ranges =
        has_port || schedule->has_signals || counts[MSCC_SCRATCH] != 0 || counts[MSCC_PACKETS] == 0;
    return (counts[MSCC_PACKETS] != 0 ? MSCC_HAS_WORDS : 0) | (has_ranges ? MSCC_HAS_RANGES : 0) |
           (has_port ? MSCC_HAS_PORT : 0);
}

/* ---- Steps of the bytecode ------------------------------------------------------------------- */

static void append(lowering *self, uint32_t word) {
    if (self->length < MSCC_BYTECODE_WORDS) self->bytecode->code[self->length] = word;
    self->length++;
}

static bool is_on_words(mscc_action action) {
    return action >= MSCC_FANS_WORDS && action <= MSCC_SUMS_WORDS;
}

static bool is_plain(operand given) {
    return given.chunk.buffer != MSCC_PACKETS;
}

static int count_plain(const operand *operands, int count) {
    int plain = 0;
    for (int i = 0; i < count; i++) plain += is_plain(operands[i]);
    return plain;
}

/* Says in a fan's or a sum's flags which operands are not packets. */
static void flag_plain_operands(lowering *self) {
    self->sums_plain_words |=
        count_plain(self->from, self->sources) > 1 || count_plain(self->to, self->targets) > 1;
    uint32_t source = 0;
    for (int i = 0; i < self->sources; i++) {
        if (is_plain(self->from[i])) source = (uint32_t)i + 1;
    }
    self->flags |= source << MSCC_PLAIN_SOURCE_AT;
    for (int i = 0; i < self->targets; i++) {
        const operand kept = self->to[i];
        if (!is_plain(kept)) continue;
        self->to[i] = self->to[0];
        self->to[0] = kept;
        self->flags |= MSCC_KEEPS;
    }
}

static void close_step(lowering *self) {
    if (self->sources == 0) return;
    if (self->action == MSCC_FANS_WORDS || self->action == MSCC_SUMS_WORDS)
        flag_plain_operands(self);
    append(self,
           MSCC_WORD(MSCC_A_STEP, self->action, self->sources, self->targets, 0) | self->flags);
    for (int i = 0; i < self->sources; i++) append(self, self->from[i].word);
    for (int i = 0; i < self->targets; i++) append(self, self->to[i].word);
    const uint8_t width = (uint8_t)MSCC_MAX_OF(self->sources, self->targets);
    self->bytecode->width = MSCC_MAX_OF(self->bytecode->width, width);
    self->sources = self->targets = 0;
    self->first_open_use = self->use_count;
}

/* Packets order themselves, and lanes keep their words from one step on words to the next. */
static bool clashes(const lowering *self, int first_use, use next, bool across_steps) {
    for (const use *made = self->uses + first_use; made < self->uses + self->use_count; made++) {
        const bool is_same = memcmp(&made->chunk, &next.chunk, sizeof next.chunk) == 0;
        if (!is_same || !(made->writes || next.writes)) continue;
        if (!across_steps) return true;
        if (next.chunk.buffer != MSCC_PACKETS && !(made->by_words && next.by_words)) return true;
    }
    return false;
}

static void open_step(lowering *self, mscc_action action, bool syncs) {
    close_step(self);
    self->action = action;
    self->flags = syncs || self->owes_sync ? MSCC_AFTER_SYNC : 0;
    if (self->flags != 0) self->use_count = self->first_open_use = 0;
    self->owes_sync = false;
}

/* The step on words that could make this move beside others like it. A fan, if there is none. */
static mscc_action batch_for(operand from, operand to) {
    if (is_plain(from) == is_plain(to)) return MSCC_FANS_WORDS;
    return is_plain(from) ? MSCC_SCATTERS_WORDS : MSCC_COLLECTS_WORDS;
}

/* Whether a move can run beside those of the open step. One that waits for packets never holds up
 * one that does not need them. */
static bool can_join(const lowering *self, mscc_action action, operand from, operand to) {
    const int batch = self->sums_words ? MSCC_WIDEST_BATCH : NARROW;
    if (self->sources == 0 || self->targets == (is_on_words(action) ? batch : MSCC_MAX_RANKS))
        return false;
    if (!is_on_words(action)) return action == self->action;
    if (self->action != MSCC_FANS_WORDS) return self->action == batch_for(from, to);
    if (from.word == self->from[0].word)
        return !is_plain(to) || count_plain(self->to, self->targets) == 0;
    return self->targets == 1 && batch_for(from, to) != MSCC_FANS_WORDS &&
           batch_for(from, to) == batch_for(self->from[0], self->to[0]);
}

/* Opens a step for these operands, unless they `may_join` the open one and do not depend on it. */
static void make_way(lowering *self, mscc_action action, bool may_join, const operand *from,
                     int sources, const operand *to, int targets) {
    use next[2 * MSCC_MAX_RANKS];
    const int count = sources + targets;
    bool syncs = self->use_count + count > MOST_USES || (action == MSCC_POSTS_PUTS && !may_join);
    for (int i = 0; i < count; i++) {
        const mscc_chunk chunk = i < sources ? from[i].chunk : to[i - sources].chunk;
        next[i] = (use){mscc_alias_of(self->schedule, chunk), i >= sources, is_on_words(action)};
        syncs |= clashes(self, 0, next[i], true);
        may_join &= !clashes(self, self->first_open_use, next[i], false);
    }
    if (syncs || !may_join) open_step(self, action, syncs || action == MSCC_POSTS_PUTS);
    memcpy(self->uses + self->use_count, next, (size_t)count * sizeof *next);
    self->use_count += count;
}

static void wait_for_headers(lowering *self) {
    if (self->has_headers) return;
    close_step(self);
    append(self, MSCC_WORD(MSCC_A_STEP, MSCC_WAITS_HEADERS, 0, 0, 0));
    self->has_headers = true;
}

static void add_move(lowering *self, operand from, operand to) {
    const bool on_words = self->sums_words || !is_plain(from) || !is_plain(to);
    const mscc_action action = MSCC_KIND_OF(to.word) == MSCC_A_NET_PORT ? MSCC_POSTS_PUTS
                               : on_words                               ? MSCC_FANS_WORDS
                                                                        : MSCC_MOVES_RANGES;
    if (!is_plain(from)) wait_for_headers(self);
    make_way(self, action, can_join(self, action, from, to), &from, 1, &to, 1);
    const bool fans = self->action == MSCC_FANS_WORDS && self->sources == 1;
    if (fans && from.word != self->from[0].word) self->action = batch_for(from, to);
    if (self->sources == 0 || self->action != MSCC_FANS_WORDS) self->from[self->sources++] = from;
    self->to[self->targets++] = to;
}

static void add_reduction(lowering *self, const mscc_step *step, const operand *from,
                          const operand *to, int targets) {
    make_way(self, self->sums_words ? MSCC_SUMS_WORDS : MSCC_COMBINES_RANGES, false, from,
             step->sources, to, targets);
    memcpy(self->from, from, step->sources * sizeof *from);
    memcpy(self->to, to, (size_t)targets * sizeof *to);
    self->sources = step->sources;
    self->targets = targets;
    self->flags |= step->completes ? MSCC_COMPLETES : 0;
    close_step(self);
}

/* ---- Steps of a plan ------------------------------------------------------------------------- */

/* A local peer's local rank, or a remote rank's index in `role->partner`. */
static uint32_t peer_for(lowering *self, int rank) {
    mscc_role *role = self->role;
    if (!mscc_is_remote(self->schedule, self->rank, rank))
        return self->schedule->local_rank_of[rank];
    for (int i = 0; i < role->partners; i++) {
        if (role->partner[i] == rank) return (uint32_t)i;
    }
    self->has_too_many_partners |= role->partners == MSCC_MAX_RANKS;
    if (self->has_too_many_partners) return 0;
    role->partner[role->partners] = (uint8_t)rank;
    return (uint32_t)role->partners++;
}

static operand operand_for(lowering *self, const mscc_step *step, mscc_chunk chunk, bool writes) {
    const mscc_schedule *schedule = self->schedule;
    mscc_word_kind kind = MSCC_A_ROOM;
    int peer = chunk.rank, index = chunk.index;
    switch (chunk.buffer) {
        case MSCC_INPUT:
        case MSCC_OUTPUT:
            kind = chunk.buffer == MSCC_INPUT ? MSCC_AN_INPUT : MSCC_AN_OUTPUT;
            index /= schedule->chunks;
            break;
        case MSCC_SCRATCH: kind = MSCC_A_SCRATCH; break;
        case MSCC_PORT: kind = peer == self->rank ? MSCC_A_PORT : MSCC_A_NET_PORT; break;
        case MSCC_PACKETS:
            kind = writes ? MSCC_A_PEER_LL_SLOT : MSCC_AN_LL_SLOT;
            if (!writes) peer = mscc_writer_of(schedule, chunk)->rank;
            break;
        default: break;
    }
    return (operand){MSCC_WORD(kind, peer_for(self, peer), index, step->position, 0), chunk};
}

static operand room_for(lowering *self, const mscc_step *step, int index) {
    return operand_for(self, step, (mscc_chunk){ROOMS, (uint8_t)self->rank, (uint16_t)index},
                       false);
}

/* The typed loops work on ranges, so packets come and go through rooms: one for each chunk of them,
 * and then one for each team. */
static void add_unpacked_reduction(lowering *self, const mscc_step *step, operand *from,
                                   const operand *to) {
    operand plain[MSCC_MAX_RANKS];
    int count = 0;
    for (int i = 0; i < step->sources; i++) {
        if (is_plain(from[i])) continue;
        const operand room = room_for(self, step, from[i].chunk.index);
        add_move(self, from[i], room);
        from[i] = room;
    }
    for (int i = 0; i < step->targets; i++) {
        if (is_plain(to[i])) plain[count++] = to[i];
    }
    const operand result = room_for(self, step, self->schedule->counts[MSCC_PACKETS] + step->team);
    if (count < step->targets) plain[count++] = result;
    add_reduction(self, step, from, plain, count);
    for (int i = 0; i < step->targets; i++) {
        if (!is_plain(to[i])) add_move(self, result, to[i]);
    }
}

static void add_data_step(lowering *self, const mscc_step *step) {
    operand all[2 * MSCC_MAX_RANKS] = {0}, *to = all + step->sources;
    for (int i = 0; i < step->sources + step->targets; i++)
        all[i] = operand_for(self, step, step->chunks[i], i >= step->sources);
    if (step->verb != MSCC_DO_REDUCE) {
        for (int i = 0; i < step->targets; i++) add_move(self, all[0], to[i]);
    } else if (self->sums_words) {
        wait_for_headers(self);
        add_reduction(self, step, all, to, step->targets);
    } else {
        add_unpacked_reduction(self, step, all, to);
    }
}

static void add_signal_step(lowering *self, const mscc_step *step, bool alone) {
    const bool sends = step->verb == MSCC_DO_SIGNAL;
    const mscc_action action = sends ? MSCC_SIGNALS : MSCC_WAITS;
    const int pair = sends ? step->peer_team * self->schedule->teams + step->team
                           : step->team * self->schedule->teams + step->peer_team;
    for (int i = 0; i < step->sources; i++) {
        const mscc_chunk peer = step->chunks[i];
        const bool net = mscc_is_remote(self->schedule, self->rank, peer.rank);
        const mscc_word_kind kind = (net ? MSCC_A_NET_SIGNAL : MSCC_A_SIGNAL) + !sends;
        const uint32_t word = MSCC_WORD(kind, peer_for(self, peer.rank), pair, peer.index,
                                        *mscc_signals_of(self->schedule, step, i));
        if (alone && peer.rank == self->rank) continue;
        /* Two lanes must not race to store the same count. */
        bool joins = self->sources != 0 && self->sources < MSCC_MAX_RANKS && self->action == action;
        for (int j = 0; j < self->sources; j++)
            joins &= (uint16_t)self->from[j].word != (uint16_t)word;
        if (!joins) open_step(self, action, sends);
        self->from[self->sources++].word = word;
        self->owes_sync |= !sends;
    }
}

/* `team` is -1 for all of the rank's. */
static void add_team(lowering *self, int team) {
    const mscc_schedule *schedule = self->schedule;
    self->use_count = self->first_open_use = 0;
    self->has_headers = false;
    self->owes_sync = (mscc_schedule_needs(schedule) & MSCC_HAS_RANGES) != 0;
    if (self->owes_sync) wait_for_headers(self);
    for (int i = 0; i < schedule->step_count; i++) {
        const mscc_step *step = &schedule->steps[schedule->order[i]];
        if (step->rank != self->rank || (team >= 0 && step->team != team)) continue;
        if (step->verb >= MSCC_DO_SIGNAL) {
            add_signal_step(self, step, team < 0);
        } else {
            add_data_step(self, step);
        }
    }
    close_step(self);
    wait_for_headers(self);
}

static mscc_status lower_bytecode(const mscc_schedule *schedule, int rank, mscc_casting casting) {
    mscc_role *role = &schedule->roles[rank];
    mscc_bytecode *bytecode = &role->bytecodes[casting];
    lowering self = {.schedule = schedule,
                     .role = role,
                     .bytecode = bytecode,
                     .rank = rank,
                     .sums_words = casting == MSCC_IN_WORDS};
    bytecode->teams = (uint8_t)(casting == MSCC_ALONE ? 1 : schedule->teams);
    for (int team = 0; team < bytecode->teams; team++) {
        add_team(&self, casting == MSCC_ALONE ? -1 : team);
        bytecode->start[team + 1] = (uint16_t)self.length;
    }
    if (self.sums_words) {
        if (self.length > MSCC_SHORT_BYTECODE_WORDS || bytecode->width > MSCC_WIDEST_BATCH ||
            self.sums_plain_words) {
            bytecode->teams = 0;
        }
        return MSCC_OK;
    }
    const mscc_step *step = schedule->steps;
    while (step->rank != rank) step++; /* it has one, which writes its output */
    if (self.has_too_many_partners) {
        return mscc_json_fail(step->origin, "rank %d deals with more than %d ranks of other nodes",
                              rank, MSCC_MAX_RANKS);
    }
    if (self.length <= MSCC_BYTECODE_WORDS) return MSCC_OK;
    return mscc_json_fail(step->origin,
                          "rank %d has %u steps and operands in all; a kernel can take %d", rank,
                          self.length, MSCC_BYTECODE_WORDS);
}

mscc_status mscc_schedule_lower(mscc_schedule *schedule) {
    const bool only_words = mscc_schedule_needs(schedule) == MSCC_HAS_WORDS;
    schedule->roles = calloc((size_t)schedule->sizes.ranks, sizeof *schedule->roles);
    if (!schedule->roles) return mscc_fail_errno("load a plan");
    for (int rank = 0; rank < schedule->sizes.ranks; rank++) {
        for (int casting = 0; casting < MSCC_IN_WORDS + only_words; casting++)
            MSCC_TRY(lower_bytecode(schedule, rank, (mscc_casting)casting));
    }
    return MSCC_OK;
}
