#include "select/selection.h"

#include <math.h>

#include "base/system.h"

static mscc_pattern plain_pattern(mscc_operation operation) {
    return mscc_operation_of(operation)->reduces ? MSCC_REDUCE : MSCC_MOVE;
}

uint64_t mscc_slice_owners(const mscc_site *site, mscc_operation operation) {
    return (uint64_t)site->topology.world - (operation == MSCC_OP_BROADCAST);
}

uint64_t mscc_capacity_of(const mscc_site *site, mscc_operation operation, mscc_method method) {
    if (!mscc_is_ll(method)) return UINT64_MAX;
    const uint64_t slots = method.pattern == MSCC_RELAY ? mscc_slice_owners(site, operation) : 2;
    return slots * site->layout.packet_slot;
}

static bool can_serve(const mscc_site *site, mscc_operation operation, mscc_method method) {
    const mscc_algo_info *row = &mscc_algos[method.algo];
    const int world = site->topology.world;
    const bool relay = method.pattern == MSCC_RELAY;
    if (!((relay ? row->sliced : row->whole) >> operation & 1)) return false;
    if (mscc_is_ll(method)) return !relay || world > 1;
    const bool has_slices = operation == MSCC_OP_ALL_REDUCE || operation == MSCC_OP_REDUCE;
    if (site->topology.fabric == MSCC_CPU_CACHES) return !relay || has_slices;
    /* A direct all-reduce is safe in place only as a relay. Relays also spare a root's link, and
     * share its work among all ranks' blocks. */
    return relay == (has_slices || (operation == MSCC_OP_BROADCAST && world > 2));
}

/* The one that has been asked for, or its fallback. */
static mscc_algo forced_for(const mscc_site *site, mscc_operation operation) {
    const mscc_algo algo = site->algorithm;
    const bool serves = can_serve(site, operation, (mscc_method){algo, plain_pattern(operation)}) ||
                        can_serve(site, operation, (mscc_method){algo, MSCC_RELAY});
    return serves ? algo : mscc_algos[algo].fallback;
}

static mscc_method unless_unmappable(const mscc_site *site, mscc_method method) {
    const mscc_algo_info *row = &mscc_algos[method.algo];
    if (row->traits & MSCC_MAPS_TENSORS && !site->may_map) method.algo = row->fallback;
    return method;
}

double mscc_time_of(const mscc_site *site, mscc_operation operation, mscc_method method,
                    uint64_t bytes) {
    const uint64_t capacity = mscc_capacity_of(site, operation, method);
    const uint64_t kernels = bytes <= capacity ? 1 : mscc_divide_up(bytes, capacity);
    return mscc_model_nanoseconds(&site->topology, operation, method, (double)bytes,
                                  (double)kernels);
}

mscc_method mscc_select(const mscc_site *site, mscc_operation operation, uint64_t bytes) {
    const mscc_pattern patterns[] = {plain_pattern(operation), MSCC_RELAY};
    const mscc_algo forced = forced_for(site, operation);
    mscc_method best = {MSCC_ALGO_ONE_SHOT, patterns[0]};
    double least = INFINITY;
    MSCC_FOR_ALGORITHMS (algo) {
        if (bytes == 0 || (forced != MSCC_ALGO_AUTO && algo != forced)) continue;
        for (size_t i = 0; i < MSCC_COUNT(patterns); i++) {
            const mscc_method method = {algo, patterns[i]};
            if (!can_serve(site, operation, method)) continue;
            const double time = mscc_time_of(site, operation, method, bytes);
            if (time >= least) continue;
            least = time;
            best = method;
        }
    }
    return unless_unmappable(site, best);
}

static bool forces_bulk(const mscc_site *site) {
    return site->algorithm != MSCC_ALGO_AUTO && mscc_algos[site->algorithm].protocol == MSCC_BULK;
}

mscc_method mscc_select_uneven(const mscc_site *site, mscc_operation operation) {
    const mscc_algo algo = forces_bulk(site) ? forced_for(site, operation) : MSCC_ALGO_DIRECT;
    return unless_unmappable(site, (mscc_method){algo, plain_pattern(operation)});
}

/* Both times are linear in the size up to an inbox's capacity, so they cross once. */
uint64_t mscc_uneven_packet_limit(const mscc_site *site, mscc_operation operation) {
    if (plain_pattern(operation) != MSCC_MOVE || forces_bulk(site)) return 0;
    const mscc_method packets = {MSCC_ALGO_ONE_SHOT, MSCC_MOVE},
                      bulk = {MSCC_ALGO_DIRECT, MSCC_MOVE};
    const uint64_t most = mscc_capacity_of(site, operation, packets);
    const double lead =
        mscc_time_of(site, operation, bulk, 0) - mscc_time_of(site, operation, packets, 0);
    const double lag =
        mscc_time_of(site, operation, packets, most) - mscc_time_of(site, operation, bulk, most);
    if (site->algorithm != MSCC_ALGO_AUTO || lag <= 0) return most;
    return (uint64_t)((double)most * lead / (lead + lag));
}

/* A wider grid saves about a tenth of a call's time, and needs a scout: a kernel and a trip more.
 */
uint32_t mscc_bulk_teams(const mscc_site *site, mscc_operation operation, mscc_method method,
                         uint64_t bytes) {
    if (site->has_given_grid || site->grid.waiting == site->grid.most) return site->grid.most;
    const double scout =
        mscc_time_of(site, operation, (mscc_method){MSCC_ALGO_ONE_SHOT, MSCC_MOVE}, 0);
    return mscc_time_of(site, operation, method, bytes) / 10 > scout ? site->grid.most
                                                                     : site->grid.waiting;
}
