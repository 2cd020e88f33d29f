/* The node of each rank, as the root sends it. It goes to every rank, so its length must not grow
 * with the group: ranks that a launcher deals out in blocks, or in turn, fit one page. */
#pragma once

#include "control/message.h"

/* Describes ranks from `*rank` on, and moves that past them. */
mscc_node_page mscc_node_page_pack(const uint16_t *node_of, int size, int *rank);

/* The reverse. False if the page has no ranks, or too many. */
bool mscc_node_page_unpack(const mscc_node_page *page, uint16_t *node_of, int size, int *rank);
