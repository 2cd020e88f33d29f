#include "select/topology.h"

#include <stdlib.h>

#include "base/status.h"
#include "base/system.h"

/* Groups of four halve the trips of pairs for one more message each. */
static const int factors[] = {4, 2, 3, 5, 7, 11, 13};

static bool has_small_factors(int number) {
    for (size_t i = 0; i < MSCC_COUNT(factors); i++) {
        while (number % factors[i] == 0) number /= factors[i];
    }
    return number == 1;
}

/* The first nodes are the ones that pair up, so units keep the nodes' order. */
int mscc_node_of_unit(const mscc_nodes *nodes, int unit) {
    return unit + MSCC_MIN_OF(unit, nodes->count - nodes->units);
}

int mscc_unit_of_node(const mscc_nodes *nodes, int node) {
    return node - MSCC_MIN_OF((node + 1) / 2, nodes->count - nodes->units);
}

int mscc_local_rank_of(const mscc_nodes *nodes, int rank) {
    int local_rank = 0;
    while (mscc_rank_at(nodes, nodes->node_of[rank], local_rank) != rank) local_rank++;
    return local_rank;
}

static mscc_level *add_level(mscc_nodes *nodes, int count, int span) {
    mscc_level *level = &nodes->level[nodes->levels++];
    *level = (mscc_level){.count = count, .span = span, .first_peer = nodes->rail_peers, .own = -1};
    nodes->rail_peers += count - 1;
    return level;
}

static void add_levels(mscc_nodes *nodes) {
    const int head = mscc_node_of_unit(nodes, nodes->unit);
    const bool on_rail = nodes->local_rank < nodes->rails;
    if (nodes->units < nodes->count) {
        mscc_level *fold = add_level(nodes, 2, 0);
        if (on_rail && nodes->unit < nodes->count - nodes->units) fold->own = nodes->node - head;
        for (int i = 0; i < 2 && fold->own >= 0; i++) {
            fold->members[i] = mscc_rank_at(nodes, head + i, nodes->local_rank);
        }
    }
    int span = nodes->units;
    for (const int *factor = factors; span > 1; factor += span % *factor != 0) {
        if (span % *factor != 0) continue;
        const int first_unit = nodes->unit - nodes->unit % span;
        span /= *factor;
        mscc_level *level = add_level(nodes, *factor, span);
        if (!on_rail || nodes->node != head) continue;
        level->first_unit = first_unit;
        level->own = (nodes->unit - first_unit) / span;
        for (int i = 0; i < level->count; i++) {
            const int node = mscc_node_of_unit(nodes, first_unit + i * span + nodes->unit % span);
            level->members[i] = mscc_rank_at(nodes, node, nodes->local_rank);
        }
    }
}

static mscc_status sort_by_node(mscc_nodes *nodes) {
    for (int rank = 0; rank < nodes->size; rank++) nodes->first[nodes->node_of[rank]]++;
    nodes->rails = MSCC_MAX_RANKS;
    for (int node = 0, end = 0; node < nodes->count; node++) {
        if (nodes->first[node] == 0 || nodes->first[node] > MSCC_MAX_RANKS) {
            return mscc_fail(MSCC_ERR_PEER, "the group's list of nodes is damaged");
        }
        nodes->rails = MSCC_MIN_OF(nodes->rails, nodes->first[node]);
        nodes->widest = MSCC_MAX_OF(nodes->widest, nodes->first[node]);
        nodes->first[node] = end += nodes->first[node];
    }
    nodes->first[nodes->count] = nodes->size;
    for (int rank = nodes->size; rank-- > 0;) {
        nodes->ranks[--nodes->first[nodes->node_of[rank]]] = rank;
    }
    return MSCC_OK;
}

static void sort_by_rail(mscc_nodes *nodes) {
    int place = 0;
    for (int rail = 0; rail < nodes->rails; rail++) {
        for (int node = 0; node < nodes->count; node++) {
            for (int i = rail; i < mscc_ranks_on(nodes, node); i += nodes->rails)
                nodes->order[place++] = (uint16_t)mscc_rank_at(nodes, node, i);
            if (rail == nodes->local_rank % nodes->rails)
                nodes->on_rail_before[node + 1] = place - nodes->rail_first[rail];
        }
        nodes->rail_first[rail + 1] = (uint16_t)place;
    }
}

mscc_status mscc_nodes_create(mscc_nodes *nodes, const uint16_t *node_of, int size, int rank) {
    *nodes = (mscc_nodes){.size = size, .rank = rank, .node = node_of[rank], .node_of = node_of};
    for (int i = 0; i < size; i++) nodes->count = MSCC_MAX_OF(nodes->count, node_of[i] + 1);
    nodes->first = calloc(2 * ((size_t)nodes->count + 1 + (size_t)size), sizeof(int));
    if (!nodes->first) return mscc_fail_errno("allocate a communicator");
    nodes->ranks = nodes->first + nodes->count + 1;
    nodes->on_rail_before = nodes->ranks + size;
    nodes->order = (uint16_t *)(nodes->on_rail_before + nodes->count + 1);
    MSCC_TRY(sort_by_node(nodes));
    for (nodes->units = nodes->count; !has_small_factors(nodes->units);) nodes->units--;
    nodes->local_rank = mscc_local_rank_of(nodes, rank);
    nodes->unit = mscc_unit_of_node(nodes, nodes->node);
    for (int unit = 0, node = 0; unit < nodes->units; unit++) {
        int ranks = 0;
        for (; node < mscc_node_of_unit(nodes, unit + 1); node++) {
            ranks += (mscc_ranks_on(nodes, node) + nodes->rails - 1) / nodes->rails;
        }
        nodes->fullest = MSCC_MAX_OF(nodes->fullest, ranks);
    }
    sort_by_rail(nodes);
    add_levels(nodes);
    return MSCC_OK;
}

void mscc_nodes_destroy(mscc_nodes *nodes) {
    free(nodes->first);
}

int mscc_list_rail_peers(const mscc_nodes *nodes, int peers[]) {
    int count = 0;
    for (const mscc_level *level = nodes->level; level < nodes->level + nodes->levels; level++) {
        for (int member = 0; level->own >= 0 && member < level->count; member++) {
            if (member != level->own) peers[count++] = level->members[member];
        }
    }
    return count;
}
