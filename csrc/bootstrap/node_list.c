#include "bootstrap/node_list.h"

/* How many ranks from `rank` on are on `node`. */
static int ranks_on(int node, const uint16_t *node_of, int size, int rank) {
    int end = rank;
    while (end < size && node_of[end] == node) end++;
    return end - rank;
}

mscc_node_page mscc_node_page_pack(const uint16_t *node_of, int size, int *rank) {
    mscc_node_page page = {0};
    while (*rank < size && page.count < MSCC_NODE_RUNS_A_PAGE) {
        mscc_node_run *run = &page.runs[page.count++];
        run->first_node = node_of[*rank];
        run->ranks_each = (uint8_t)ranks_on(run->first_node, node_of, size, *rank);
        do {
            run->nodes++;
            *rank += run->ranks_each;
        } while (run->nodes < UINT8_MAX &&
                 ranks_on(run->first_node + run->nodes, node_of, size, *rank) == run->ranks_each);
    }
    return page;
}

bool mscc_node_page_unpack(const mscc_node_page *page, uint16_t *node_of, int size, int *rank) {
    const int first = *rank;
    for (const mscc_node_run *run = page->runs; run < page->runs + page->count; run++) {
        const int ranks = run->nodes * run->ranks_each;
        if (ranks > size - *rank) return false;
        for (int i = 0; i < ranks; i++)
            node_of[(*rank)++] = (uint16_t)(run->first_node + i / run->ranks_each);
    }
    return *rank > first;
}
