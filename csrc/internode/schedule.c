#include "internode/schedule.h"

#include "base/dtypes.h"
#include "base/system.h"

enum {
    LEAST_TILE = 32 << 10, /* of all that a team reads for a chunk */
    TEAMS_WITH_POLLER = 4, /* from here on, team 0 does nothing but the exchanges */
};

/* A schedule that is being made. */
typedef struct planner {
    const mscc_chunking *chunking;
    const mscc_nodes *nodes;
    const mscc_request *request;
    mscc_engine_traits engine;
    mscc_pipeline_schedule *schedule;
    uint32_t share_bytes, widest_share; /* this rank's rail's, and any rail's */
    bool swaps;        /* the last level is of pairs, which swap all their data in one exchange */
    uint32_t inbox_at; /* of the next level */
    uint32_t wanted_teams[MSCC_MOST_STAGES];
} planner;

/* Its teams read `ranges` ranges as long as `part`. */
static mscc_pipeline_stage *add_stage(planner *self, mscc_stage_kind kind, mscc_extent part,
                                      uint32_t ranges) {
    const uint8_t index = self->schedule->stages++;
    if (ranges == 0) part.bytes = 0;
    self->wanted_teams[index] =
        (uint32_t)MSCC_MAX_OF(mscc_divide_up((uint64_t)part.bytes * ranges, LEAST_TILE), 1u);
    self->schedule->stage[index] = (mscc_pipeline_stage){.kind = (uint8_t)kind, .part = part};
    return &self->schedule->stage[index];
}

/* ---- Between nodes --------------------------------------------------------------------------- */

/* Whether the members of a level send each other all that they have, and need no way back. */
static bool is_swapped(const planner *self, const mscc_level *level) {
    return level->span != 0 && (self->chunking->small || (self->swaps && level->span == 1));
}

/* The part that `member` owns after going down. At the fold level (span 0), member 0 owns all. */
static mscc_extent part_of(const planner *self, const mscc_level *level, int member) {
    const mscc_nodes *nodes = self->nodes;
    if (level->span == 0)
        return member == 0 ? mscc_part_for_nodes(self->chunking, 0, nodes->count)
                           : (mscc_extent){0};
    const bool whole = is_swapped(self, level);
    const int unit = level->first_unit + (whole ? 0 : member * level->span);
    const int end = unit + (whole ? level->count : level->span);
    return mscc_part_for_nodes(self->chunking, mscc_node_of_unit(nodes, unit),
                               mscc_node_of_unit(nodes, end));
}

/* The room of the terms that a rank gets from one member, which is the same on all ranks. */
static uint32_t room_for_part(const planner *self, const mscc_level *level) {
    if (self->chunking->small) return self->chunking->unit;
    const int units = is_swapped(self, level) ? level->count : level->span;
    return self->chunking->unit * (uint32_t)(level->span == 0 ? self->nodes->units : units);
}

/* The member that has a broadcast's or a scatter's data before the others, or -1. */
static int holder_of(const planner *self, const mscc_level *level) {
    const mscc_nodes *nodes = self->nodes;
    const mscc_operation operation = self->request->operation;
    if (operation != MSCC_OP_BROADCAST && operation != MSCC_OP_SCATTER) return -1;
    const int node = nodes->node_of[self->request->root], unit = mscc_unit_of_node(nodes, node);
    if (level->span == 0) return unit == nodes->unit ? node - mscc_node_of_unit(nodes, unit) : -1;
    return unit % level->span == nodes->unit % level->span ? unit / level->span % level->count : -1;
}

/* The folded node's own blocks, if this rank is the fold's member `sender`. */
static mscc_extent folded_blocks(const planner *self, const mscc_level *fold, int sender) {
    const int folded = mscc_node_of_unit(self->nodes, self->nodes->unit) + 1;
    return fold->own == sender ? mscc_part_for_nodes(self->chunking, folded, folded + 1)
                               : (mscc_extent){0};
}

static mscc_extent sent_down(const planner *self, const mscc_level *level, int member) {
    if (self->chunking->gathers) return folded_blocks(self, level, 1);
    const bool has_data = self->chunking->reduces || holder_of(self, level) == level->own;
    return has_data ? part_of(self, level, member) : (mscc_extent){0};
}

static mscc_extent sent_up(const planner *self, const mscc_level *level, int member) {
    if (self->chunking->scatters) return folded_blocks(self, level, 0);
    return member == holder_of(self, level) ? (mscc_extent){0} : part_of(self, level, level->own);
}

static mscc_pipeline_stage *add_level_stage(planner *self, mscc_stage_kind kind,
                                            const mscc_level *level, mscc_extent part) {
    mscc_pipeline_stage *stage = add_stage(self, kind, part, (uint32_t)level->count);
    stage->first_peer = (uint8_t)level->first_peer;
    stage->peers = (uint8_t)(level->count - 1);
    stage->own = (uint8_t)level->own;
    return stage;
}

/* Terms go to the receiver's inbox, and all else straight to its place in the share. */
static mscc_pipeline_stage *add_exchange(planner *self, const mscc_level *level, bool up) {
    mscc_pipeline_stage *stage = add_level_stage(self, MSCC_EXCHANGE, level, (mscc_extent){0});
    stage->up = up;
    for (int distance = 1; distance < level->count; distance++) {
        const int member = (level->own + distance) % level->count;
        const mscc_extent sent = (up ? sent_up : sent_down)(self, level, member);
        const uint32_t in_inbox =
            self->inbox_at + (uint32_t)(level->count - distance - 1) * sent.bytes;
        self->schedule->message[up][level->first_peer + distance - 1] = (mscc_rail_message){
            sent.at, self->chunking->reduces && !up ? in_inbox : sent.at, sent.bytes};
        self->schedule->longest_message = MSCC_MAX_OF(self->schedule->longest_message, sent.bytes);
    }
    return stage;
}

static void go_down(planner *self, const mscc_level *level) {
    if (level->own >= 0 && (!self->chunking->gathers || level->span == 0)) {
        mscc_pipeline_stage *exchange = add_exchange(self, level, false);
        exchange->headers = exchange->peers;
        exchange->overwrites = self->chunking->reduces && is_swapped(self, level);
        const mscc_extent part = part_of(self, level, level->own);
        if (self->chunking->reduces && part.bytes != 0) {
            mscc_pipeline_stage *stage = add_level_stage(self, MSCC_REDUCE_PART, level, part);
            stage->inbox_at = self->inbox_at;
            stage->divides = level->span == 1 && self->schedule->mean != MSCC_SUM;
        }
    }
    self->inbox_at += (uint32_t)(level->count - 1) * room_for_part(self, level);
}

static void go_up(planner *self, const mscc_level *level) {
    const mscc_chunking *chunking = self->chunking;
    const mscc_level *top = self->nodes->level;
    const bool is_complete = is_swapped(self, level) || (chunking->scatters && level->span != 0);
    if (level->own < 0 || is_complete) return;
    mscc_pipeline_stage *stage = add_exchange(self, level, true);
    if (chunking->gathers && level->span == 1)
        stage->headers = (uint8_t)(self->nodes->rail_peers - (top->span == 0));
}

/* ---- Within the node ------------------------------------------------------------------------- */

/* The root's local rank, or -1 if it is on another node. */
static int local_root(const planner *self) {
    const mscc_nodes *nodes = self->nodes;
    const int root = self->request->root;
    return nodes->node_of[root] == nodes->node ? mscc_local_rank_of(nodes, root) : -1;
}

static bool carries_data(const planner *self, mscc_side side, int source, int target) {
    const mscc_chunking *chunking = self->chunking;
    const int rails = self->nodes->rails;
    if (self->widest_share == 0 || (side == MSCC_INPUT_SIDE ? target : source) >= rails)
        return false;
    if (side == MSCC_INPUT_SIDE) {
        return chunking->gathers ? source % rails == target
                                 : chunking->reduces || source == local_root(self);
    }
    const bool is_for_root = mscc_operation_of(self->request->operation)->rooted &&
                             (chunking->reduces || chunking->gathers);
    if (is_for_root && target != local_root(self)) return false;
    return (!chunking->scatters && !chunking->small) || target % rails == source;
}

/* Whether a rank's data for itself goes through its scratch too. Terms must lie in one range, and
 * a share that is read across a bus for the other ranks should not be read again. */
static bool pushes_to_itself(const planner *self, mscc_side side, uint32_t other_targets) {
    const mscc_chunking *chunking = self->chunking;
    if (side == MSCC_INPUT_SIDE)
        return chunking->reduces && (chunking->scatters || chunking->widening != 0);
    return self->engine.is_across_bus && !self->schedule->result_in_sums && !chunking->scatters &&
           other_targets != 0;
}

/* A rank off the rails learns only from its rail rank's signal that all nodes have agreed. */
static mscc_node_exchange plan_node_exchange(const planner *self, mscc_side side) {
    const int own = self->nodes->local_rank, rails = self->nodes->rails;
    const bool agrees = side == MSCC_OUTPUT_SIDE;
    mscc_node_exchange exchange = {0};
    for (int peer = 0; peer < mscc_ranks_on(self->nodes, self->nodes->node); peer++) {
        if (peer == own) continue;
        const bool sends = carries_data(self, side, own, peer);
        const bool receives = carries_data(self, side, peer, own);
        exchange.data_targets |= (uint16_t)(sends << peer);
        exchange.data_sources |= (uint16_t)(receives << peer);
        exchange.targets |= (uint16_t)((sends || (agrees && peer % rails == own)) << peer);
        exchange.sources |= (uint16_t)((receives || (agrees && own % rails == peer)) << peer);
    }
    if (!carries_data(self, side, own, own)) return exchange;
    const uint16_t itself = (uint16_t)(1 << own);
    exchange.data_sources |= itself;
    if (!pushes_to_itself(self, side, exchange.data_targets)) return exchange;
    exchange.data_targets |= itself;
    exchange.targets |= itself;
    exchange.sources |= itself;
    return exchange;
}

/* `ranks` is a mask of those that it has data for, or from. */
static void add_node_stage(planner *self, mscc_stage_kind kind, uint32_t ranks) {
    const mscc_side side = kind <= MSCC_TAKE_INPUT ? MSCC_INPUT_SIDE : MSCC_OUTPUT_SIDE;
    const bool is_own_share = kind == MSCC_TAKE_INPUT || kind == MSCC_PUSH_RESULT;
    const uint32_t bytes = self->schedule->buffer[side].is_own_block ? self->chunking->piece
                           : is_own_share                            ? self->share_bytes
                                                                     : self->widest_share;
    add_stage(self, kind, (mscc_extent){0, bytes}, (uint32_t)__builtin_popcount(ranks));
}

static mscc_cut_buffer cut_buffer(const planner *self, bool is_own_block) {
    const mscc_chunking *chunking = self->chunking;
    const bool is_vector = !chunking->gathers && !chunking->scatters;
    const uint32_t piece = is_vector      ? self->share_bytes
                           : is_own_block ? self->schedule->own_piece[self->nodes->local_rank].bytes
                                          : chunking->piece;
    const uint32_t user_piece = piece >> chunking->widening;
    const bool is_split = is_vector && !chunking->small;
    return (mscc_cut_buffer){.user.has_blocks = !is_vector && !is_own_block,
                             .piece = MSCC_MAX_OF(piece, (uint32_t)MSCC_LEAST_PIECE),
                             .rail_step = is_split ? user_piece : 0,
                             .step = (uint64_t)user_piece * (is_split ? self->nodes->rails : 1),
                             .is_own_block = is_own_block};
}

static void cut_buffers(planner *self) {
    const mscc_chunking *chunking = self->chunking;
    const mscc_nodes *nodes = self->nodes;
    const int own_rail = nodes->local_rank % nodes->rails;
    self->share_bytes = mscc_share_bytes(chunking, own_rail);
    for (int rail = 0; rail < nodes->rails; rail++)
        self->widest_share = MSCC_MAX_OF(self->widest_share, mscc_share_bytes(chunking, rail));
    for (int local_rank = own_rail; (chunking->gathers || chunking->scatters) &&
                                    local_rank < mscc_ranks_on(nodes, nodes->node);
         local_rank += nodes->rails) {
        self->schedule->own_piece[local_rank] = mscc_piece_of_rank(chunking, local_rank);
    }
    self->schedule->buffer[MSCC_INPUT_SIDE] = cut_buffer(self, chunking->gathers);
    self->schedule->buffer[MSCC_OUTPUT_SIDE] = cut_buffer(self, chunking->scatters);
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* A sum goes to the share if it is yet to be sent, and to the sums if a team reads it next. */
static void route_sums(mscc_pipeline_schedule *schedule) {
    bool is_sent = false, is_reduced = false;
    for (mscc_pipeline_stage *stage = schedule->stage + schedule->stages;
         stage-- > schedule->stage;) {
        stage->to_share = is_sent;
        stage->to_sums = is_reduced || !is_sent;
        schedule->result_in_sums |= stage->kind == MSCC_REDUCE_PART && !is_sent;
        is_sent |= stage->kind == MSCC_EXCHANGE;
        is_reduced |= stage->kind == MSCC_REDUCE_PART;
    }
}

_Static_assert(MSCC_MOST_STAGES <= 64, "stages fit a mask");

/* The stages in a mask take up to `most` teams from `first` on in turn, and the one that wants most
 * gets all. Returns the end of those teams. */
static uint32_t share_teams(const planner *self, uint64_t stages, uint32_t first, uint32_t most) {
    uint32_t next = first, end = first;
    for (uint64_t rest = stages; rest != 0; rest &= rest - 1) {
        const int i = __builtin_ctzll(rest);
        self->schedule->stage[i].teams = (uint8_t)MSCC_MIN_OF(self->wanted_teams[i], most);
        end = MSCC_MAX_OF(end, first + self->schedule->stage[i].teams);
    }
    for (uint64_t rest = stages; rest != 0; rest &= rest - 1) {
        mscc_pipeline_stage *stage = &self->schedule->stage[__builtin_ctzll(rest)];
        if (next + stage->teams > end) next = first;
        stage->first_team = (uint8_t)next;
        next += stage->teams;
    }
    return end;
}

/* Exchanges have team 0. Where there are too few teams, pushes get half of them for themselves, or
 * all would wait for the node's link together while the network runs dry. */
static void deal_out_teams(const planner *self) {
    mscc_pipeline_schedule *schedule = self->schedule;
    uint32_t wanted = 1;
    uint64_t working = 0, pushing = 0;
    for (int i = 0; i < schedule->stages; i++) {
        mscc_pipeline_stage *stage = &schedule->stage[i];
        wanted = MSCC_MAX_OF(wanted, self->wanted_teams[i]);
        stage->teams = 1;
        if (stage->part.bytes == 0) continue;
        working |= 1ull << i;
        pushing |= (uint64_t)mscc_pushes(stage) << i;
    }
    const uint32_t most = self->engine.most_teams;
    const bool is_on_rail = self->nodes->local_rank < self->nodes->rails;
    uint32_t teams = is_on_rail && wanted > 1 && most >= TEAMS_WITH_POLLER;
    if (teams == 0 || wanted < most) pushing = 0;
    teams = share_teams(self, pushing, teams, most / 2);
    teams = share_teams(self, working & ~pushing, teams, most - teams);
    schedule->teams = (uint8_t)MSCC_MAX_OF(teams, 1u);
}

void mscc_make_schedule(const mscc_chunking *chunking, const mscc_request *request,
                        mscc_engine_traits engine, mscc_pipeline_schedule *schedule) {
    const mscc_nodes *nodes = chunking->nodes;
    const bool is_vector = !chunking->gathers && !chunking->scatters;
    const bool divides = mscc_is_mean(request->reduction) && chunking->widening == 0;
    planner self = {chunking,
                    nodes,
                    request,
                    engine,
                    schedule,
                    .swaps = is_vector && nodes->level[nodes->levels - 1].count == 2,
                    .inbox_at = chunking->unit * (chunking->small ? 1 : (uint32_t)nodes->units)};
    *schedule =
        (mscc_pipeline_schedule){.chunks = chunking->chunks,
                                 .widening = (uint8_t)chunking->widening,
                                 .user_dtype = (uint8_t)request->dtype,
                                 .mean = (uint8_t)(divides ? request->reduction : MSCC_SUM)};
    cut_buffers(&self);

    const mscc_node_exchange in = plan_node_exchange(&self, MSCC_INPUT_SIDE);
    if (in.targets != 0) add_node_stage(&self, MSCC_PUSH_INPUT, in.data_targets);
    if (nodes->local_rank < nodes->rails) add_node_stage(&self, MSCC_TAKE_INPUT, in.data_sources);
    for (int level = 0; level < nodes->levels; level++) go_down(&self, &nodes->level[level]);
    for (int level = nodes->levels; level-- > 0;) go_up(&self, &nodes->level[level]);
    route_sums(schedule);

    const mscc_node_exchange out = plan_node_exchange(&self, MSCC_OUTPUT_SIDE);
    if (out.targets != 0) add_node_stage(&self, MSCC_PUSH_RESULT, out.data_targets);
    add_node_stage(&self, MSCC_TAKE_RESULT, out.data_sources);
    schedule->exchange[MSCC_INPUT_SIDE] = in;
    schedule->exchange[MSCC_OUTPUT_SIDE] = out;
    deal_out_teams(&self);
}
