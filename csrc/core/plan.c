#include "core/plan.h"

#include <stddef.h>
#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "kernels/team.h"

enum {
    GRAIN = 128,            /* slices and tiles are whole cache lines, and so whole elements */
    LEAST_TILE = 4 << 10,   /* less is not worth another team's meetings */
    UNEVEN_TILE = 32 << 10, /* with no agreed size, the tile cannot depend on one */
    PACKET_ROUND = MSCC_BLOCK_THREADS * 8, /* what a block's threads put with one store each */
};

/* Where each family stops being the fastest, in bytes that one rank sends in all. */
static const struct {
    uint64_t one_shot;        /* for operations whose only packet form it is */
    uint64_t one_shot_relays; /* for those that two shots make cheaper */
    uint64_t two_shot;
} limits[] = {
    [MSCC_HOST] = {.one_shot = 512, .one_shot_relays = 1 << 10, .two_shot = 0},
    [MSCC_CUDA] = {.one_shot = 512 << 10, .one_shot_relays = 256 << 10, .two_shot = 256 << 10},
};

mscc_signature mscc_request_signature(const mscc_request *request) {
    return (mscc_signature){request->count,
                            mscc_pack_kind(request->operation, request->dtype, request->reduction,
                                           request->root, request->uneven)};
}

size_t mscc_plan_layout(mscc_site *site, size_t inbox_bytes, size_t staging_bytes) {
    const size_t world = (size_t)site->world, slots = (size_t)site->max_teams * 2 * world;
    const size_t packet_slot = inbox_bytes / world / GRAIN * GRAIN;
    const size_t half = sizeof(mscc_half) + 2 * world * packet_slot * 2;
    const size_t unpacked_at = MSCC_DOORBELL_BYTES + 2 * half;
    const size_t staging_at = mscc_round_up(unpacked_at + world * packet_slot, 4096);
    /* Whole rounds of the copy loops, if there is room for them. */
    const size_t room = staging_bytes / slots, unit = room >= 32 << 10 ? 16 << 10 : GRAIN;
    const size_t staging_slot = MSCC_MAX_OF(room / unit * unit, (size_t)GRAIN);
    site->layout = (mscc_layout){.half_bytes = (uint32_t)half,
                                 .packet_slot = (uint32_t)packet_slot,
                                 .unpacked_at = (uint32_t)unpacked_at,
                                 .staging_at = (uint32_t)staging_at,
                                 .staging_slot = (uint32_t)staging_slot};
    return staging_at + slots * staging_slot;
}

/* ---- Selection ------------------------------------------------------------------------------- */

static bool has_two_shots(const mscc_site *site, mscc_operation operation) {
    return site->world > 1 && (operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_BROADCAST);
}

mscc_family mscc_choose_family(const mscc_site *site, mscc_operation operation, uint64_t bytes) {
    const bool two_shots = has_two_shots(site, operation);
    if (bytes == 0 || site->algorithm == MSCC_USE_ONE_SHOT) return MSCC_ONE_SHOT;
    if (site->algorithm == MSCC_USE_TWO_SHOT) return two_shots ? MSCC_TWO_SHOT : MSCC_ONE_SHOT;
    if (site->algorithm != MSCC_USE_AUTO) return MSCC_BULK;
    const uint64_t one_shot =
        two_shots ? limits[site->engine].one_shot_relays : limits[site->engine].one_shot;
    if (bytes <= one_shot / (uint64_t)site->world) return MSCC_ONE_SHOT;
    return two_shots && bytes <= limits[site->engine].two_shot ? MSCC_TWO_SHOT : MSCC_BULK;
}

static mscc_pattern choose_pattern(const mscc_site *site, mscc_operation operation,
                                   mscc_family family) {
    const mscc_pattern plain = mscc_operation_of(operation)->reduces ? MSCC_REDUCE : MSCC_MOVE;
    if (family != MSCC_BULK) return family == MSCC_TWO_SHOT ? MSCC_RELAY : plain;
    if (operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_REDUCE) return MSCC_RELAY;
    /* A relay spares the root's link from carrying a copy for every peer. Hosts have no links. */
    const bool spares_root = site->engine == MSCC_CUDA && site->world > 2;
    return operation == MSCC_OP_BROADCAST && spares_root ? MSCC_RELAY : plain;
}

/* The longest route of an uneven call that goes as packets. */
static uint64_t uneven_packet_limit(const mscc_site *site, mscc_pattern pattern) {
    if (pattern != MSCC_MOVE || site->algorithm >= MSCC_USE_DIRECT) return 0;
    if (site->algorithm != MSCC_USE_AUTO) return site->layout.packet_slot;
    return MSCC_MIN_OF(limits[site->engine].one_shot / (uint64_t)site->world,
                       site->layout.packet_slot);
}

/* A broadcast's root has no slice: it has all of the data to serve. */
static uint64_t slice_owners(const mscc_plan *plan) {
    return (uint64_t)plan->site->world - (plan->request->operation == MSCC_OP_BROADCAST);
}

mscc_plan mscc_plan_begin(const mscc_site *site, const mscc_request *request) {
    mscc_plan plan = {.site = site, .request = request};
    const mscc_range *own_send = &request->send[site->rank], *own_recv = &request->recv[site->rank];
    plan.bytes = request->count * mscc_dtype_of(request->dtype)->size;
    if (site->world == 1 && own_send->at == own_recv->at && request->reduction != MSCC_PREMUL_SUM) {
        plan.bytes = 0;
    }
    plan.family =
        request->uneven ? MSCC_BULK : mscc_choose_family(site, request->operation, plan.bytes);
    plan.pattern = choose_pattern(site, request->operation, plan.family);
    plan.piece = plan.family == MSCC_BULK ? UINT64_MAX : site->layout.packet_slot;
    if (plan.family == MSCC_TWO_SHOT) plan.piece *= slice_owners(&plan);
    if (plan.pattern == MSCC_RELAY && request->operation == MSCC_OP_BROADCAST) {
        plan.copy_to = *own_recv;
        plan.copy_from = own_send->at;
    }
    return plan;
}

/* ---- Routes ---------------------------------------------------------------------------------- */

/* The `most` bytes from `offset` on, of a range that may be empty. */
static mscc_range part_of(mscc_range range, uint64_t offset, uint64_t most) {
    if (offset >= range.bytes) return (mscc_range){range.at, 0};
    return (mscc_range){range.at + offset, MSCC_MIN_OF(range.bytes - offset, most)};
}

static mscc_route route_of(char *arena, mscc_range send, mscc_range recv) {
    return (mscc_route){.arena = arena,
                        .send = send.at,
                        .send_bytes = send.bytes,
                        .recv = recv.at,
                        .recv_bytes = recv.bytes};
}

static void route_whole(const mscc_plan *plan, uint64_t bytes, mscc_call *call) {
    const mscc_request *request = plan->request;
    for (int peer = 0; peer < call->world; peer++) {
        call->route[peer] =
            route_of(plan->site->arena[peer], part_of(request->send[peer], plan->done, bytes),
                     part_of(request->recv[peer], plan->done, bytes));
    }
    call->slice = call->route[call->rank].recv_bytes;
}

static void route_slices(const mscc_plan *plan, uint64_t bytes, mscc_call *call) {
    const mscc_request *request = plan->request;
    const bool broadcast = request->operation == MSCC_OP_BROADCAST;
    const bool is_root = call->rank == call->root;
    const uint64_t slice = mscc_round_up(mscc_divide_up(bytes, slice_owners(plan)), GRAIN);
    const mscc_range none = {0};
    const mscc_range input = part_of(request->send[call->root], plan->done, bytes);
    const mscc_range output =
        broadcast && is_root ? none : part_of(request->recv[call->root], plan->done, bytes);
    uint64_t at = 0;
    for (int peer = 0; peer < call->world; peer++) {
        const uint64_t size = broadcast && peer == call->root ? 0 : MSCC_MIN_OF(slice, bytes - at);
        call->route[peer] =
            route_of(plan->site->arena[peer], part_of(input, at, size), part_of(output, at, size));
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

/* Sorts the routes into packets and bulk. Returns the bytes of the longest packet route. */
static uint64_t sort_routes(uint64_t packet_limit, mscc_call *call) {
    uint64_t longest_packets = 0;
    const bool moves_in_place =
        call->pattern == MSCC_MOVE && call->route[call->rank].send == call->route[call->rank].recv;
    for (int peer = 0; peer < call->world; peer++) {
        const mscc_route *route = &call->route[peer];
        if (moves_in_place && peer == call->rank) continue;
        for (int side = 0; side < 2; side++) {
            const uint64_t bytes = side == 0 ? route->send_bytes : route->recv_bytes;
            const uint16_t bit = (uint16_t)((bytes != 0) << peer);
            if (bytes <= packet_limit) {
                *(side == 0 ? &call->packet_sends : &call->packet_recvs) |= bit;
                longest_packets = MSCC_MAX_OF(longest_packets, bytes);
            } else {
                *(side == 0 ? &call->bulk_sends : &call->bulk_recvs) |= bit;
                call->longest = MSCC_MAX_OF(call->longest, bytes);
            }
        }
    }
    return longest_packets;
}

/* ---- Teams and tiles ------------------------------------------------------------------------- */

static uint64_t teams_for(const mscc_site *site, uint64_t bytes, uint64_t each) {
    const uint64_t teams = mscc_divide_up(bytes, each);
    return teams < 1 ? 1 : MSCC_MIN_OF(teams, site->max_teams);
}

/* Both ends of a bulk route must cut it alike. Returns how many teams this rank needs. */
static uint64_t cut_bulk(const mscc_plan *plan, mscc_call *call) {
    const mscc_site *site = plan->site;
    const uint64_t slot = site->layout.staging_slot;
    uint64_t teams = site->max_teams, tile = MSCC_MIN_OF(slot, (uint64_t)UNEVEN_TILE);
    if (site->max_teams == 1) {
        tile = slot;
    } else if (!plan->request->uneven && call->longest != 0) {
        teams = teams_for(site, call->longest, LEAST_TILE);
        const uint64_t rounds = mscc_divide_up(call->longest, teams * slot);
        tile = mscc_round_up(mscc_divide_up(call->longest, teams * rounds), GRAIN);
    }
    call->tile = (uint32_t)tile;
    call->stride = teams * tile;
    return MSCC_MIN_OF(teams, teams_for(site, call->longest, tile));
}

bool mscc_plan_next(mscc_plan *plan, mscc_call *call) {
    const mscc_site *site = plan->site;
    const mscc_request *request = plan->request;
    if (plan->started && plan->done >= plan->bytes) return false;
    const mscc_dtype_info *dtype = mscc_dtype_of(request->dtype);
    const mscc_operation operation = request->operation;

    memset(call, 0, offsetof(mscc_call, route));
    call->state = site->state;
    call->control = site->control;
    call->signature = mscc_request_signature(request);
    call->layout = site->layout;
    call->rank = (uint8_t)site->rank;
    call->world = (uint8_t)site->world;
    call->family = (uint8_t)plan->family;
    call->pattern = (uint8_t)plan->pattern;
    call->dtype = (uint8_t)request->dtype;
    call->reduction = (uint8_t)request->reduction;
    call->root = (uint8_t)request->root;
    call->reduces = mscc_operation_of(operation)->reduces;
    call->same_send = plan->pattern == MSCC_MOVE &&
                      (operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_BROADCAST);
    call->may_map =
        plan->family == MSCC_BULK && site->may_map && site->algorithm != MSCC_USE_STAGED;
    call->counted = !plan->started && operation != MSCC_OP_BARRIER;
    call->nan = dtype->nan;
    call->per_pair = request->uneven ? (uint8_t)dtype->size : 0;
    call->factor = request->factor;
    call->factor_at = request->factor_at;

    const uint64_t bytes = MSCC_MIN_OF(plan->bytes - plan->done, plan->piece);
    if (plan->pattern == MSCC_RELAY) {
        route_slices(plan, bytes, call);
    } else {
        route_whole(plan, request->uneven ? UINT64_MAX : bytes, call);
    }
    if (request->uneven) call->balance = balance_of(call);
    if (operation == MSCC_OP_BROADCAST && site->rank == request->root) call->nan = 0;

    const uint64_t packet_limit = plan->family != MSCC_BULK ? UINT64_MAX
                                  : request->uneven ? uneven_packet_limit(site, plan->pattern)
                                                    : 0;
    const uint64_t packet_bytes = sort_routes(packet_limit, call);
    const uint64_t bulk_teams = plan->family == MSCC_BULK ? cut_bulk(plan, call) : 1;
    /* Packets carry their own flags, so each rank may cut them as it likes. */
    const uint64_t for_one_team = mscc_round_up(2 * PACKET_ROUND / (uint64_t)site->world, GRAIN);
    const uint64_t teams = MSCC_MAX_OF(bulk_teams, teams_for(site, packet_bytes, for_one_team));
    call->teams = (uint8_t)teams;
    call->packet_tile =
        (uint32_t)mscc_round_up(mscc_divide_up(packet_bytes + !packet_bytes, teams), GRAIN);

    plan->started = true;
    plan->done += bytes;
    return true;
}
