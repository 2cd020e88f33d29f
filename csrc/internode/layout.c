#include "internode/layout.h"

#include "base/system.h"
#include "select/context.h"

enum { PAGE = 4096 };

/* A GPU has enough in flight to keep 400 Gb/s busy (docs/nodes.md), which takes a chunk more for
 * each level. The host's slots should stay in its caches. */
enum { IN_FLIGHT_WITHOUT_LEVELS = 3 };
static const struct {
    uint32_t most_in_flight, slot_bytes, plans_bytes, node_bytes;
} sizes[] = {
    [MSCC_HOST] = {3, 512 << 10, 1 << 20, 4 << 20}, [MSCC_CUDA] = {6, 2 << 20, 2 << 20, 0}};

mscc_net_layout mscc_lay_out_net(const mscc_nodes *nodes, mscc_engine engine,
                                 size_t staging_bytes) {
    const size_t node_slots = (size_t)MSCC_SIDES * MSCC_NODE_SLOTS;
    const size_t shares_in_slot = nodes->units < nodes->count ? 3 : 2;
    const size_t for_node = engine == MSCC_HOST ? sizes[engine].node_bytes : staging_bytes;
    const size_t least = MSCC_MAX_OF(
        (size_t)nodes->units * (size_t)nodes->fullest * MSCC_LEAST_PIECE, (size_t)MSCC_SMALL_BYTES);
    const uint32_t in_flight = MSCC_MIN_OF(IN_FLIGHT_WITHOUT_LEVELS + (uint32_t)nodes->levels,
                                           sizes[engine].most_in_flight);
    const size_t sums = engine == MSCC_HOST ? 0 : in_flight;
    const size_t most = MSCC_MIN_OF(sizes[engine].slot_bytes / shares_in_slot,
                                    for_node / (node_slots * (size_t)nodes->widest + sums));
    const size_t share = MSCC_MAX_OF(most / PAGE * PAGE, mscc_round_up(least, PAGE));
    const size_t small_slot = (size_t)(nodes->rail_peers + 1) * MSCC_SMALL_BYTES;
    mscc_net_layout layout = {
        .in_flight = in_flight,
        .share_bytes = (uint32_t)share,
        .slots_at = (uint32_t)mscc_round_up(sizeof(mscc_rail_headers), PAGE),
        .slot_bytes = (uint32_t)MSCC_MAX_OF(shares_in_slot * share, small_slot),
        .plans_bytes = sizes[engine].plans_bytes,
        .words =
            mscc_round_up(MSCC_TURN_WORDS_AT + (size_t)nodes->size + 1, PAGE / sizeof(uint64_t)),
        .sums_at = (uint32_t)(node_slots * (size_t)mscc_ranks_on(nodes, nodes->node) * share)};
    layout.plans_at = layout.slots_at + 2 * layout.in_flight * layout.slot_bytes;
    layout.bytes = (size_t)layout.plans_at + layout.plans_bytes;
    layout.node_bytes = layout.sums_at + sums * share;
    return layout;
}
