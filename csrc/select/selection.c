#include "select/selection.h"

#include <math.h>

#include "base/dtypes.h"
#include "base/system.h"

static mscc_pattern plain_pattern(mscc_operation operation) {
    return mscc_operation_of(operation)->reduces ? MSCC_REDUCE : MSCC_MOVE;
}

uint64_t mscc_slice_owners(const mscc_select_context *context, mscc_operation operation,
                           mscc_algo algo) {
    const uint64_t world = (uint64_t)context->topology.world;
    return mscc_algos[algo].traits & MSCC_IN_HALVES ? world / 2
                                                    : world - (operation == MSCC_OP_BROADCAST);
}

uint64_t mscc_capacity_of(const mscc_select_context *context, mscc_operation operation,
                          mscc_algo_choice choice) {
    if (!mscc_is_ll(choice)) return UINT64_MAX;
    const uint64_t slots =
        choice.pattern == MSCC_RSAG ? mscc_slice_owners(context, operation, choice.algo) : 2;
    return slots * context->layout.packet_slot;
}

/* A direct all-reduce is safe in place only as RSAG. RSAG also spares a root's link, and shares its
 * work among all ranks' blocks. In an all-gather it reads each block once, and not once a rank. */
static bool gpu_slices(const mscc_topology *topology, mscc_operation operation) {
    if (operation == MSCC_OP_ALL_GATHER) return topology->world > 1;
    return operation != MSCC_OP_BROADCAST || topology->world > 2;
}

static bool can_serve(const mscc_select_context *context, mscc_operation operation,
                      mscc_algo_choice choice) {
    const mscc_algo_info *row = &mscc_algos[choice.algo];
    const mscc_topology *topology = &context->topology;
    const int world = topology->world;
    const bool rsag = choice.pattern == MSCC_RSAG, has_slices = row->sliced >> operation & 1;
    if (!(rsag ? has_slices : row->whole >> operation & 1)) return false;
    if (mscc_is_ll(choice)) return !rsag || world > 1;
    if (row->traits & MSCC_IN_HALVES) return world >= 4 && world % 2 == 0;
    if (row->traits & MSCC_READS_PEERS && topology->mixed) return false;
    /* Nothing is direct in host memory, and all ranks can read what one has written once. */
    if (topology->fabric == MSCC_CPU_CACHES || mscc_is_all_via_host(topology))
        return !rsag || mscc_operation_of(operation)->reduces;
    return rsag == (has_slices && gpu_slices(topology, operation));
}

/* The one that has been asked for, or its fallback. */
static mscc_algo forced_for(const mscc_select_context *context, mscc_operation operation) {
    mscc_algo algo = context->algorithm;
    while (algo != MSCC_ALGO_AUTO &&
           !can_serve(context, operation, (mscc_algo_choice){algo, plain_pattern(operation)}) &&
           !can_serve(context, operation, (mscc_algo_choice){algo, MSCC_RSAG})) {
        algo = mscc_algos[algo].fallback;
    }
    return algo;
}

static mscc_algo_choice unless_unmappable(const mscc_select_context *context,
                                          mscc_algo_choice choice) {
    const mscc_algo_info *row = &mscc_algos[choice.algo];
    if (row->traits & MSCC_MAPS_TENSORS && !context->may_map) choice.algo = row->fallback;
    return choice;
}

double mscc_time_of(const mscc_select_context *context, mscc_operation operation,
                    mscc_algo_choice choice, uint64_t bytes) {
    const uint64_t capacity = mscc_capacity_of(context, operation, choice);
    const uint64_t kernels = bytes <= capacity ? 1 : mscc_divide_up(bytes, capacity);
    return mscc_model_nanoseconds(&context->topology, operation, choice, (double)bytes,
                                  (double)kernels);
}

mscc_algo_choice mscc_select(const mscc_select_context *context, mscc_operation operation,
                             uint64_t bytes) {
    const mscc_pattern patterns[] = {plain_pattern(operation), MSCC_RSAG};
    const mscc_algo forced = forced_for(context, operation);
    mscc_algo_choice best = {MSCC_ALGO_ONE_SHOT, patterns[0]};
    double least = INFINITY;
    MSCC_FOR_ALGORITHMS (algo) {
        if (bytes == 0 || (forced != MSCC_ALGO_AUTO && algo != forced)) continue;
        for (size_t i = 0; i < MSCC_COUNT(patterns); i++) {
            if (!can_serve(context, operation, (mscc_algo_choice){algo, patterns[i]})) continue;
            const mscc_algo_choice choice =
                unless_unmappable(context, (mscc_algo_choice){algo, patterns[i]});
            const double time = mscc_time_of(context, operation, choice, bytes);
            if (time >= least) continue;
            least = time;
            best = choice;
        }
    }
    return best;
}

static bool forces_simple(const mscc_select_context *context) {
    return context->algorithm != MSCC_ALGO_AUTO &&
           mscc_algos[context->algorithm].protocol == MSCC_SIMPLE;
}

mscc_algo_choice mscc_select_uneven(const mscc_select_context *context, mscc_operation operation) {
    mscc_algo algo = context->topology.fabric >= MSCC_PCIE ? MSCC_ALGO_PUSH : MSCC_ALGO_DIRECT;
    if (forces_simple(context)) algo = forced_for(context, operation);
    if (mscc_algos[algo].traits & MSCC_IN_HALVES) algo = mscc_algos[algo].fallback;
    return unless_unmappable(context, (mscc_algo_choice){algo, plain_pattern(operation)});
}

bool mscc_switch_is_faster(const mscc_select_context *context, uint64_t bytes) {
    const mscc_algo_choice choice = mscc_select(context, MSCC_OP_ALL_REDUCE, bytes);
    return mscc_model_switch_nanoseconds(&context->topology, (double)bytes) <
           mscc_time_of(context, MSCC_OP_ALL_REDUCE, choice, bytes);
}

bool mscc_selects_switch(const mscc_select_context *context, mscc_operation operation,
                         mscc_dtype dtype, uint64_t bytes) {
    return context->may_choose_switch && operation == MSCC_OP_ALL_REDUCE &&
           mscc_is_plain_float(dtype) && mscc_switch_is_faster(context, bytes);
}

/* Both times are linear in the size up to an LL slot's capacity, so they cross once. */
uint64_t mscc_uneven_packet_limit(const mscc_select_context *context, mscc_operation operation) {
    if (plain_pattern(operation) != MSCC_MOVE || forces_simple(context)) return 0;
    const mscc_algo_choice packets = {MSCC_ALGO_ONE_SHOT, MSCC_MOVE},
                           simple = mscc_select_uneven(context, operation);
    const uint64_t most = mscc_capacity_of(context, operation, packets);
    const double lead =
        mscc_time_of(context, operation, simple, 0) - mscc_time_of(context, operation, packets, 0);
    const double lag = mscc_time_of(context, operation, packets, most) -
                       mscc_time_of(context, operation, simple, most);
    if (context->algorithm != MSCC_ALGO_AUTO || lag <= 0) return most;
    return (uint64_t)((double)most * lead / (lead + lag));
}

/* A wider grid saves about a tenth of a call's time, and needs a pre-barrier kernel: a kernel and a
 * trip more.
 */
uint32_t mscc_simple_teams(const mscc_select_context *context, mscc_operation operation,
                           mscc_algo_choice choice, uint64_t bytes) {
    if (context->has_given_grid || context->grid.waiting == context->grid.most)
        return context->grid.most;
    const double pre_barrier =
        mscc_time_of(context, operation, (mscc_algo_choice){MSCC_ALGO_ONE_SHOT, MSCC_MOVE}, 0);
    return mscc_time_of(context, operation, choice, bytes) / 10 > pre_barrier
               ? context->grid.most
               : context->grid.waiting;
}
