#include "internode/steps.h"

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"

_Static_assert(sizeof(mscc_exchange) <= 4096 && sizeof(mscc_repacking) <= 4096,
               "a kernel's arguments are limited");

enum {
    SLOTS = MSCC_PHASES * MSCC_NET_STAGING_SLOTS, /* of a staging buffer */
    PAIRS_BYTES = 4 << 20,
    WORK_BYTES = 8 << 20,
    LEAST_TILE = 16 << 10,
};

static size_t add_row(struct mscc_net_staging_row *row, size_t at, int net_buffers, size_t bytes) {
    *row = (struct mscc_net_staging_row){(uint32_t)at, (uint32_t)(MSCC_SLOT_HEADER + bytes)};
    return at + (size_t)net_buffers * SLOTS * row->slot_bytes;
}

mscc_net_staging_layout mscc_lay_out_net_buffers(const mscc_nodes *nodes, mscc_engine engine) {
    /* Host messages should stay in cache; a GPU's must be large enough to be worth a launch. */
    const size_t for_levels = engine == MSCC_HOST ? 2 << 20 : 8 << 20;
    const size_t units = (size_t)nodes->units;
    const size_t served = units - 1 + (nodes->units < nodes->count ? units : 0);
    const size_t unit = for_levels / SLOTS / served / MSCC_GRAIN * MSCC_GRAIN;
    mscc_net_staging_layout layout = {
        .unit_bytes = (uint32_t)MSCC_MAX_OF(unit, (size_t)MSCC_LEAST_UNIT),
        .pair_net_buffers = MSCC_MIN_OF(nodes->size, MSCC_PAIR_NET_BUFFERS)};
    size_t at = 0;
    for (int i = 0; i < nodes->levels; i++) {
        const mscc_level *level = &nodes->level[i];
        const size_t bytes = (level->span == 0 ? units : (size_t)level->span) * layout.unit_bytes;
        at = add_row(&layout.level[i], at, level->count - 1,
                     MSCC_MAX_OF(bytes, (size_t)MSCC_SMALL_BYTES));
    }
    layout.plans =
        (struct mscc_net_staging_row){(uint32_t)at, engine == MSCC_HOST ? 1 << 20 : 2 << 20};
    layout.slots_bytes =
        add_row(&layout.pairs, at + layout.plans.slot_bytes, layout.pair_net_buffers,
                PAIRS_BYTES / SLOTS / (size_t)layout.pair_net_buffers / MSCC_GRAIN * MSCC_GRAIN);
    const size_t least = (size_t)(2 * nodes->levels + 1 + nodes->rails) * units * MSCC_LEAST_UNIT;
    layout.work_bytes = MSCC_MAX_OF((size_t)WORK_BYTES, least);
    return layout;
}

/* ---- Within a node --------------------------------------------------------------------------- */

static bool is_even(const mscc_range ranges[], int world) {
    for (int local_rank = 1; local_rank < world; local_rank++) {
        if (ranges[local_rank].bytes != ranges[0].bytes) return false;
    }
    return true;
}

mscc_status mscc_step_within(mscc_internode_op *net_op, mscc_request *request) {
    const mscc_step_ops *ops = net_op->ops;
    const int world = mscc_ranks_on(ops->nodes, ops->nodes->node);
    const mscc_operation operation = request->operation;
    const mscc_range *blocks = operation == MSCC_OP_REDUCE_SCATTER ? request->send : request->recv;
    if (world == 1 && request->reduction != MSCC_PREMUL_SUM &&
        (request->recv[0].bytes == 0 || request->recv[0].at == request->send[0].at)) {
        return MSCC_OK;
    }
    request->dtype = net_op->dtype;
    request->uneven = operation == MSCC_OP_ALL_TO_ALL ||
                      (!mscc_operation_of(operation)->rooted && !is_even(blocks, world));
    request->count =
        request->uneven ? 0 : blocks[request->root].bytes / mscc_dtype_of(net_op->dtype)->size;
    request->part_of = &net_op->signature;
    request->spares_output = net_op->nan == 0;
    /* An uneven step does not show the signature's count, so it cannot be the first. */
    if (request->uneven && !net_op->headers_sent) {
        MSCC_TRY(mscc_step_within(net_op, &(mscc_request){.operation = MSCC_OP_BARRIER}));
    }
    net_op->headers_sent = true;
    return ops->within(ops->engine, request);
}

/* ---- Between nodes --------------------------------------------------------------------------- */

void mscc_exchange_begin(const mscc_internode_op *net_op, struct mscc_net_staging_row row,
                         int count, int own, mscc_exchange *exchange) {
    const mscc_step_ops *ops = net_op->ops;
    *exchange = (mscc_exchange){.call = {.state = ops->node_state,
                                         .signature = net_op->signature,
                                         .rank = (uint8_t)own,
                                         .world = (uint8_t)count,
                                         .pattern = MSCC_MOVE,
                                         .dtype = (uint8_t)net_op->dtype,
                                         .reduction = (uint8_t)net_op->reduction,
                                         .nan = net_op->nan},
                                .port = ops->port,
                                .state = ops->state,
                                .status_block = ops->status_block,
                                .slots = ops->slots,
                                .words = ops->words,
                                .waited = ops->waited,
                                .slot_bytes = row.slot_bytes};
}

void mscc_exchange_add(mscc_exchange *exchange, int member, int rank,
                       struct mscc_net_staging_row row, int first, int buffer, int their_buffer) {
    exchange->partner[member] =
        (mscc_net_peer){.rank = (uint32_t)rank,
                        .staging = (uint16_t)(first + buffer),
                        .their_net_staging = (uint16_t)(first + their_buffer),
                        .at = row.at + (uint32_t)buffer * SLOTS * row.slot_bytes,
                        .their_at = row.at + (uint32_t)their_buffer * SLOTS * row.slot_bytes,
                        .says = exchange->call.signature.count,
                        .expects = exchange->call.signature.count};
}

void mscc_exchange_begin_level(const mscc_internode_op *net_op, int level,
                               mscc_exchange *exchange) {
    const mscc_level *group = &net_op->ops->nodes->level[level];
    const struct mscc_net_staging_row row = net_op->ops->layout.level[level];
    mscc_exchange_begin(net_op, row, group->count, group->own, exchange);
    for (int distance = 1; distance < group->count; distance++) {
        const int member = (group->own + distance) % group->count;
        mscc_exchange_add(exchange, member, group->members[member], row, group->first_net_staging,
                          distance - 1, group->count - distance - 1);
    }
}

static uint8_t teams_for(const mscc_internode_op *net_op, uint64_t bytes) {
    const uint64_t useful = MSCC_MAX_OF(mscc_divide_up(bytes, LEAST_TILE), 1u);
    return (uint8_t)MSCC_MIN_OF(useful, net_op->ops->most_teams);
}

mscc_status mscc_step_between(const mscc_internode_op *net_op, mscc_exchange *exchange, bool posts,
                              bool takes) {
    mscc_call *call = &exchange->call;
    for (const mscc_route *route = call->route; route < call->route + call->world; route++) {
        call->longest =
            MSCC_MAX_OF(call->longest, MSCC_MAX_OF(route->send_bytes, route->recv_bytes));
    }
    call->teams = teams_for(net_op, call->longest);
    call->tile = (uint32_t)mscc_round_up(mscc_divide_up(call->longest, call->teams), MSCC_GRAIN);
    call->reduces = call->pattern == MSCC_REDUCE;
    call->own = call->route[call->rank];
    exchange->does[MSCC_POSTS] = posts;
    exchange->does[MSCC_TAKES] = takes;
    return net_op->ops->between(net_op->ops->engine, exchange);
}

/* ---- Within a rank --------------------------------------------------------------------------- */

static bool is_integer(mscc_dtype dtype) {
    return mscc_dtype_of(dtype)->reductions == MSCC_MEANS_INTEGER;
}

/* bfloat16 has the range of float32, and is what training sends most of. */
mscc_dtype mscc_wide_dtype(mscc_dtype dtype) {
    if (is_integer(dtype)) return MSCC_INT64;
    if (dtype == MSCC_COMPLEX32) return MSCC_COMPLEX64;
    return mscc_dtype_of(dtype)->size < 4 && dtype != MSCC_BFLOAT16 ? MSCC_FLOAT32 : dtype;
}

uint32_t mscc_wide_size(mscc_dtype dtype) {
    return mscc_dtype_of(mscc_wide_dtype(dtype))->size * (is_integer(dtype) ? 2 : 1);
}

bool mscc_is_widened(mscc_dtype dtype) {
    return mscc_wide_size(dtype) != mscc_dtype_of(dtype)->size;
}

void mscc_repacking_begin(const mscc_internode_op *net_op, mscc_dtype dtype,
                          mscc_conversion conversion, mscc_repacking *repacking) {
    const uint32_t size = mscc_dtype_of(dtype)->size;
    repacking->state = net_op->ops->node_state;
    repacking->ranks = (uint32_t)net_op->ops->nodes->size;
    repacking->conversion = (uint8_t)conversion;
    repacking->dtype = (uint8_t)dtype;
    repacking->to_size = (uint8_t)(conversion == MSCC_WIDEN ? mscc_wide_size(dtype) : size);
    repacking->from_size = (uint8_t)(conversion == MSCC_DIVIDE_WIDE ? mscc_wide_size(dtype) : size);
    repacking->nan = net_op->nan;
    repacking->stretches = 0;
}

static bool extend(mscc_stretch *stretch, const char *to, const char *from, uint64_t count) {
    const int64_t to_gap = (intptr_t)to - (intptr_t)stretch->to;
    const int64_t from_gap = (intptr_t)from - (intptr_t)stretch->from;
    if (count != stretch->count) return false;
    if (stretch->times == 1) {
        stretch->to_step = to_gap;
        stretch->from_step = from_gap;
    }
    const bool regular = to_gap == stretch->to_step * stretch->times &&
                         from_gap == stretch->from_step * stretch->times;
    stretch->times += regular;
    return regular;
}

mscc_status mscc_repacking_add(const mscc_internode_op *net_op, mscc_repacking *repacking, char *to,
                               const char *from, uint64_t count) {
    if (count == 0 || (repacking->stretches != 0 &&
                       extend(&repacking->stretch[repacking->stretches - 1], to, from, count))) {
        return MSCC_OK;
    }
    if (repacking->stretches == MSCC_STRETCHES) MSCC_TRY(mscc_step_repack(net_op, repacking));
    mscc_stretch *added = &repacking->stretch[repacking->stretches++];
    *added = (mscc_stretch){.from = from, .count = (uint32_t)count, .times = 1};
    added->to = to;
    return MSCC_OK;
}

mscc_status mscc_step_repack(const mscc_internode_op *net_op, mscc_repacking *repacking) {
    uint64_t work = 0;
    for (int i = 0; i < repacking->stretches; i++) {
        const uint64_t bytes = (uint64_t)repacking->stretch[i].count * repacking->to_size;
        work += repacking->stretch[i].times * mscc_round_up(bytes, LEAST_TILE);
    }
    if (work == 0) return MSCC_OK;
    repacking->teams = teams_for(net_op, work);
    const mscc_status status = net_op->ops->repack(net_op->ops->engine, repacking);
    repacking->stretches = 0;
    return status;
}
