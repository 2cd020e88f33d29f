#include "select/tiling.h"

#include <stddef.h>
#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "kernels/prims/team.h"
#include "plans/plan.h"
#include "select/selection.h"

enum {
    LEAST_TILE = 4 << 10,    /* less is not worth another team's barriers */
    UNEVEN_STEP = 128 << 10, /* with no agreed size, tiles cannot depend on one */
    HOST_STEP = 128 << 10,   /* of all peers' own slots, so that they stay in a core's cache */
};

uint64_t mscc_plan_variant(const mscc_request *request) {
    const uint64_t fingerprint = request->schedule->fingerprint;
    return mscc_hash_more(fingerprint, &request->blocks, sizeof request->blocks) >> 40;
}

/* Programs repeat their calls, and the model costs as much as a short sum on the host. */
static mscc_algo_choice choice_for(mscc_select_context *context, mscc_operation operation,
                                   uint64_t bytes) {
    if (bytes == 0 || context->latest.bytes != bytes || context->latest.operation != operation) {
        context->latest.operation = operation;
        context->latest.bytes = bytes;
        context->latest.choice = mscc_select(context, operation, bytes);
    }
    return context->latest.choice;
}

static bool is_float_sum(const mscc_request *request, int ranks) {
    return mscc_is_plain_float(request->dtype) && mscc_scale_of(request->reduction, ranks) != 0;
}

mscc_tiler mscc_tiler_begin(mscc_select_context *context, const mscc_request *request) {
    mscc_tiler tiler = {.context = context, .request = request};
    const mscc_range *own_send = &request->send[context->rank],
                     *own_recv = &request->recv[context->rank];
    tiler.bytes = request->count * mscc_dtype_of(request->dtype)->size;
    const bool alone = context->topology.world == 1;
    if (alone && own_send->at == own_recv->at && request->reduction != MSCC_PREMUL_SUM)
        tiler.bytes = 0;
    if (mscc_uses_switch(context->algorithm)) {
        tiler.choice = (mscc_algo_choice){context->algorithm, MSCC_REDUCE};
    } else if (request->uneven) {
        tiler.choice = mscc_select_uneven(context, request->operation);
    } else {
        tiler.choice = choice_for(context, request->operation, tiler.bytes);
    }
    const mscc_algo_info *row = &mscc_algos[tiler.choice.algo];
    if (row->traits & MSCC_IN_HALVES && tiler.choice.pattern == MSCC_RSAG &&
        !is_float_sum(request, context->topology.world)) {
        tiler.choice.algo = row->fallback;
    }
    tiler.piece = mscc_capacity_of(context, request->operation, tiler.choice);
    if (tiler.choice.pattern == MSCC_RSAG && request->operation == MSCC_OP_BROADCAST) {
        tiler.copy_to = *own_recv;
        tiler.copy_from = own_send->at;
    }
    return tiler;
}

/* ---- Routes ---------------------------------------------------------------------------------- */

/* The `most` bytes from `offset` on, of a range that may be empty. */
static mscc_range part_of(mscc_range range, uint64_t offset, uint64_t most) {
    if (offset >= range.bytes) return (mscc_range){range.at, 0};
    return (mscc_range){range.at + offset, MSCC_MIN_OF(range.bytes - offset, most)};
}

static mscc_route route_of(char *scratch, mscc_range send, mscc_range recv) {
    return (mscc_route){.scratch = scratch,
                        .send = send.at,
                        .send_bytes = send.bytes,
                        .recv = recv.at,
                        .recv_bytes = recv.bytes};
}

static void route_whole(const mscc_tiler *tiler, uint64_t bytes, mscc_call *call) {
    const mscc_request *request = tiler->request;
    for (int peer = 0; peer < call->world; peer++) {
        call->route[peer] = route_of(tiler->context->scratch[peer],
                                     part_of(request->send[peer], tiler->done, bytes),
                                     part_of(request->recv[peer], tiler->done, bytes));
    }
    call->slice = call->route[call->rank].recv_bytes;
}

/* As RSAG, an all-gather's slices are its blocks, and each rank is the root of its own. */
static void route_gathered(const mscc_tiler *tiler, uint64_t bytes, mscc_call *call) {
    route_whole(tiler, bytes, call);
    const mscc_route *own = &call->route[call->rank];
    for (int peer = 0; peer < call->world; peer++) {
        if (peer != call->rank) call->route[peer].send_bytes = 0;
    }
    call->root = call->rank;
    call->gathers = true;
    call->targets =
        (uint16_t)(mscc_everyone(call) & ~(own->send == own->recv ? mscc_self(call) : 0));
}

static void route_slices(const mscc_tiler *tiler, uint64_t bytes, mscc_call *call) {
    const mscc_request *request = tiler->request;
    const bool broadcast = request->operation == MSCC_OP_BROADCAST;
    const bool is_root = call->rank == call->root;
    const uint64_t owners = mscc_slice_owners(tiler->context, request->operation, call->algo);
    const uint64_t slice = mscc_round_up(mscc_divide_up(bytes, owners), MSCC_GRAIN);
    const mscc_range none = {0};
    const mscc_range input = part_of(request->send[call->root], tiler->done, bytes);
    const mscc_range output =
        broadcast && is_root ? none : part_of(request->recv[call->root], tiler->done, bytes);
    uint64_t at = 0;
    for (int peer = 0; peer < call->world; peer++) {
        if (!broadcast && (uint64_t)peer == owners) at = 0; /* each half has all slices */
        const uint64_t size = broadcast && peer == call->root ? 0 : MSCC_MIN_OF(slice, bytes - at);
        call->route[peer] = route_of(tiler->context->scratch[peer], part_of(input, at, size),
                                     part_of(output, at, size));
        if (peer == call->rank) call->slice = size;
        at += size;
    }
    const uint32_t everyone = mscc_everyone(call), root = 1u << call->root;
    call->targets = (uint16_t)(request->operation == MSCC_OP_REDUCE ? root
                               : broadcast                          ? everyone & ~root
                                                                    : everyone);
    call->longest = MSCC_MIN_OF(slice, bytes);
}

static uint32_t weight_of(int sender, int receiver, uint64_t bytes) {
    uint64_t mixed = bytes * 0x9e3779b97f4a7c15 + (uint64_t)(sender * MSCC_MAX_RANKS + receiver);
    for (int round = 0; round < 2; round++) mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    return (uint32_t)(mixed >> 32);
}

static uint32_t balance_of(const mscc_call *call) {
    uint32_t balance = 0;
    for (int peer = 0; peer < call->world; peer++) {
        balance += weight_of(call->rank, peer, call->route[peer].send_bytes) -
                   weight_of(peer, call->rank, call->route[peer].recv_bytes);
    }
    return balance;
}

/* Sorts the routes into LL and SIMPLE. */
static void sort_routes(uint64_t packet_limit, mscc_call *call) {
    const mscc_route *own = &call->route[call->rank];
    const bool moves_in_place = call->pattern == MSCC_MOVE && own->send == own->recv;
    call->regular = true;
    for (int peer = 0; peer < call->world; peer++) {
        const mscc_route *route = &call->route[peer];
        if (moves_in_place && peer == call->rank) continue;
        for (int side = 0; side < 2; side++) {
            const uint64_t bytes = side == 0 ? route->send_bytes : route->recv_bytes;
            const uint64_t address = side == 0 ? (uint64_t)route->send : (uint64_t)route->recv;
            const uint16_t bit = (uint16_t)(1 << peer);
            if (bytes > packet_limit) {
                *(side == 0 ? &call->simple_sends : &call->simple_recvs) |= bit;
                call->longest = MSCC_MAX_OF(call->longest, bytes);
            } else if (bytes != 0) {
                *(side == 0 ? &call->packet_sends : &call->packet_recvs) |= bit;
                call->regular &= (address | bytes) % sizeof(uint64_t) == 0 &&
                                 (call->packet_bytes == 0 || call->packet_bytes == bytes);
                call->packet_bytes = MSCC_MAX_OF(call->packet_bytes, (uint32_t)bytes);
            }
        }
    }
}

/* ---- Teams and tiles ------------------------------------------------------------------------- */

static uint64_t teams_for(uint64_t bytes, uint64_t each, uint64_t most) {
    const uint64_t teams = mscc_divide_up(bytes, each);
    return teams < 1 ? 1 : MSCC_MIN_OF(teams, most);
}

/* Both ends of a SIMPLE route must cut it alike. Returns how many teams this rank needs. */
static uint64_t cut_simple(const mscc_tiler *tiler, mscc_call *call) {
    const mscc_select_context *context = tiler->context;
    uint64_t teams = context->grid.most, tile = context->layout.staging_slot;
    if (mscc_algos[call->algo].traits & MSCC_PIPELINED && call->pattern == MSCC_RSAG) tile /= 2;
    if (call->early) teams = 1;
    if (teams > 1 && tiler->request->uneven) {
        /* Between GPUs, a tile must be long enough to hide the link's latency. */
        const uint64_t least =
            context->topology.fabric > MSCC_ONE_GPU ? 2 * MSCC_ROUND : LEAST_TILE;
        tile = MSCC_MIN_OF(tile, mscc_round_up(UNEVEN_STEP / call->world, least));
    } else if (teams > 1 && call->longest != 0) {
        teams = teams_for(
            call->longest, LEAST_TILE,
            mscc_simple_teams(context, tiler->request->operation, tiler->choice, tiler->bytes));
        const uint64_t rounds = mscc_divide_up(call->longest, teams * tile);
        const uint64_t even = mscc_divide_up(call->longest, teams * rounds);
        /* One round is spread evenly. Many stream from memory a sixth faster in whole rows. */
        tile = MSCC_MIN_OF(tile, mscc_round_up(even, rounds > 1 ? MSCC_ROW : MSCC_GRAIN));
    } else if (context->topology.fabric == MSCC_CPU_CACHES && call->world > 1 && !call->same_send) {
        tile = MSCC_MIN_OF(tile, HOST_STEP / (call->world - 1u) / LEAST_TILE * LEAST_TILE);
    }
    call->tile = (uint32_t)tile;
    call->stride = teams * tile;
    const uint64_t own = call->pattern == MSCC_MOVE ? call->longest : call->slice;
    if (call->may_map && own > call->stride)
        call->scheduled_tiles = (uint32_t)mscc_divide_up(own, tile);
    call->one_round = call->may_map && call->scheduled_tiles == 0 && own % MSCC_VECTOR == 0;
    return teams_for(call->longest, tile, teams);
}

/* Packets carry their own flags, so each rank may cut them as it likes. A thread has more to do for
 * each word when there are more ranks, so then a team gets fewer words. Further teams would get in
 * each other's way on headers in host memory. */
void mscc_cut_packets(const mscc_select_context *context, uint64_t teams, mscc_call *call) {
    uint64_t tile = MSCC_MAX_OF(call->packet_bytes, 1u);
    if (call->via_host) {
        tile = mscc_divide_up(tile, teams);
    } else if (context->grid.most > 1) {
        const uint64_t for_one_team = MSCC_SINGLE_WORD_TILE / (call->world > 4 ? 2u : 1u);
        teams = MSCC_MAX_OF(teams, teams_for(tile, for_one_team, context->grid.waiting));
        tile = mscc_divide_up(tile, teams);
    }
    call->teams = (uint8_t)teams;
    call->packet_tile = (uint32_t)mscc_round_up(tile, MSCC_GRAIN);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

float mscc_scale_of(mscc_reduction reduction, int ranks) {
    if (reduction == MSCC_SUM) return 1;
    return reduction == MSCC_AVG && (ranks & (ranks - 1)) == 0 ? 1 / (float)ranks : 0;
}

static bool starts_early(const mscc_select_context *context, const mscc_request *request,
                         mscc_algo_choice choice) {
    if (context->topology.fabric == MSCC_CPU_CACHES) {
        return choice.algo == MSCC_ALGO_STAGED && context->grid.most == 1 &&
               !context->has_given_grid;
    }
    const uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size;
    return !request->uneven && mscc_starts_early(&context->topology, choice, (double)bytes);
}

void mscc_describe_call(const mscc_select_context *context, const mscc_request *request,
                        mscc_algo_choice choice, mscc_call *call) {
    const mscc_dtype_info *dtype = mscc_dtype_of(request->dtype);
    const mscc_operation operation = request->operation;
    const bool whole_sum = operation == MSCC_OP_ALL_REDUCE && choice.pattern == MSCC_REDUCE;

    static const mscc_call blank;
    memcpy(call, &blank, offsetof(mscc_call, own));
    call->state = context->state;
    call->control = context->control;
    call->mappings = context->mappings;
    call->signature = request->part_of ? *request->part_of : mscc_request_signature(request);
    call->layout = context->layout;
    call->rank = (uint8_t)context->rank;
    call->world = (uint8_t)context->topology.world;
    call->algo = (uint8_t)choice.algo;
    call->protocol = (uint8_t)mscc_algos[choice.algo].protocol;
    call->pattern = (uint8_t)choice.pattern;
    call->dtype = (uint8_t)request->dtype;
    call->reduction = (uint8_t)request->reduction;
    call->root = (uint8_t)request->root;
    call->reduces = mscc_operation_of(operation)->reduces;
    call->same_send =
        whole_sum || (choice.pattern == MSCC_MOVE &&
                      (operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_BROADCAST));
    call->may_map = mscc_algos[choice.algo].traits & MSCC_MAPS_TENSORS;
    call->early = starts_early(context, request, choice);
    call->via_host = context->topology.fabric == MSCC_HOST_MEMORY;
    call->all_via_host = mscc_is_all_via_host(&context->topology);
    call->announces = context->topology.ranks_per_gpu > 1 && !call->via_host;
    call->in_other = context->via_host;
    call->other_scratch = context->host_scratch[context->rank];
    call->counted = operation != MSCC_OP_BARRIER;
    call->per_pair = request->uneven;
    call->element_shift = (uint8_t)__builtin_ctz(dtype->size);
    call->nan = request->spares_output ? 0 : dtype->nan;
    call->scale = mscc_scale_of(request->reduction, call->world);
    call->factor = request->factor;
    call->factor_at = request->factor_at;
}

bool mscc_tiler_next(mscc_tiler *tiler, mscc_call *call) {
    const mscc_request *request = tiler->request;
    if (tiler->started && tiler->done >= tiler->bytes) return false;
    mscc_describe_call(tiler->context, request, tiler->choice, call);
    call->counted &= !tiler->started;
    const uint64_t bytes = MSCC_MIN_OF(tiler->bytes - tiler->done, tiler->piece);
    if (call->pattern != MSCC_RSAG) {
        route_whole(tiler, request->uneven ? UINT64_MAX : bytes, call);
    } else if (request->operation == MSCC_OP_ALL_GATHER) {
        route_gathered(tiler, bytes, call);
    } else {
        route_slices(tiler, bytes, call);
    }
    if (request->uneven) {
        call->balance = balance_of(call);
        sort_routes(mscc_uneven_packet_limit(tiler->context, request->operation), call);
        if (call->longest == 0) {
            call->algo = MSCC_ALGO_ONE_SHOT;
            call->protocol = MSCC_LL;
        }
    } else {
        sort_routes(call->protocol == MSCC_SIMPLE ? 0 : UINT64_MAX, call);
    }
    mscc_cut_packets(tiler->context, call->protocol == MSCC_SIMPLE ? cut_simple(tiler, call) : 1,
                     call);
    call->own = call->route[call->rank];
    tiler->started = true;
    tiler->done += bytes;
    return true;
}

/* A range that is the same for all ranks counts once. */
static uint64_t distinct_bytes(const mscc_range ranges[], int size) {
    uint64_t bytes = ranges[0].bytes;
    for (int rank = 1; rank < size; rank++) {
        if (ranges[rank].at != ranges[rank - 1].at || ranges[rank - 1].bytes == 0)
            bytes += ranges[rank].bytes;
    }
    return bytes;
}

uint64_t mscc_request_bytes(const mscc_request *request, int size) {
    if (MSCC_RARELY(request->fused.kind != 0)) return mscc_fused_bytes(request->fused);
    const mscc_range *all = request->all_ranges;
    size = mscc_ranges_in(request, size);
    const uint64_t sent = distinct_bytes(all ? all : request->send, size);
    const uint64_t received = distinct_bytes(all ? all + size : request->recv, size);
    return MSCC_MAX_OF(sent, received);
}
