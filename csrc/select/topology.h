/* Which ranks share a node, and whom a rank exchanges with on the others. It is a pure function of
 * each rank's node, so all ranks have the same picture.
 *
 * Rails. Every node has at least `rails` ranks. Those with the same local rank form a rail, and
 * carry that share of all data between nodes. Further ranks work through a rail rank.
 *
 * Levels. A rail's nodes exchange in small groups, one for each factor of their number. Nodes that
 * are left over from the largest number with small factors are folded into a neighbour first. A
 * unit is a node with the one that is folded into it, if any. */
#pragma once

#include "kernels/args/internode.h"

typedef struct mscc_level {
    int count;      /* of members */
    int span;       /* the units that each member answers for; 0 in the fold */
    int first_peer; /* among the rail peers of a rank that is a member at every level */
    /* This rank's group. */
    int own; /* its position there, or -1 if it has none */
    int first_unit;
    int members[MSCC_MAX_RANKS];
} mscc_level;

typedef struct mscc_nodes {
    int size, count, rails, units;
    int fullest; /* the most ranks that a unit has for one rail */
    int widest;  /* and that a node has */
    int rank, node, local_rank, unit;
    const uint16_t *node_of; /* by rank */
    int *first;              /* by node, and one more: where its ranks start in `ranks` */
    int *ranks;
    uint16_t *order;                         /* the ranks by rail, node and local rank */
    uint16_t rail_first[MSCC_MAX_RANKS + 1]; /* where each rail starts there */
    int *on_rail_before; /* by node, and one more: the ranks that earlier nodes have on this rank's
                            rail */
    int levels, rail_peers;
    mscc_level level[MSCC_MOST_LEVELS];
} mscc_nodes;

/* `node_of` must outlive the result. Fails unless nodes are numbered from 0 without a gap, and have
 * at most MSCC_MAX_RANKS ranks. */
mscc_status mscc_nodes_create(mscc_nodes *nodes, const uint16_t *node_of, int size, int rank);
void mscc_nodes_destroy(mscc_nodes *nodes);

/* The first node of a unit. One past the last unit gives the number of nodes. */
int mscc_node_of_unit(const mscc_nodes *nodes, int unit);
int mscc_unit_of_node(const mscc_nodes *nodes, int node);

static inline int mscc_ranks_on(const mscc_nodes *nodes, int node) {
    return nodes->first[node + 1] - nodes->first[node];
}

static inline int mscc_rank_at(const mscc_nodes *nodes, int node, int local_rank) {
    return nodes->ranks[nodes->first[node] + local_rank];
}

int mscc_local_rank_of(const mscc_nodes *nodes, int rank);

/* Returns their number, which is at most `nodes->rail_peers`. */
int mscc_list_rail_peers(const mscc_nodes *nodes, int peers[]);
