/* A child that replaces its parent. If a rank dies while it is being created, some survivors may
 * get the child while others keep the parent, and no last exchange could rule that out. So the next
 * attempt is the same from either one, and leaving either one is no loss. */
#pragma once

#include "comm/comm.h"

/* Gives a new communicator its origin. */
void mscc_set_origin(mscc_comm *comm, const mscc_comm_options *options);

/* What a child's bootstrap id follows from. */
uint64_t mscc_hash_for_child(const mscc_comm_options *options);

/* Ends the creation of `child`, if it replaces its parent. Takes the lock itself. */
void mscc_end_shrinking(const mscc_comm *child, const mscc_comm_options *options, bool has_failed);

/* All who had a link to a rank may have died with it. So the root opens its own to the ranks of
 * `child` that have yet to join. Under the lock. */
void mscc_watch_absent(const mscc_comm *child, mscc_ranks absent);

/* A rank that has kept the parent hears of no later death in the child. So the root and a rank
 * whose attempt differs from its own tell each other their parents' lost ranks. `child` is being
 * created, or else nothing happens, and `to` is the other's id. Under the lock. */
void mscc_exchange_losses(const mscc_comm *child, mscc_link *link, uint64_t to);
void mscc_on_losses(mscc_link *link, const mscc_comm *child, const mscc_losses *losses);

/* Whether the communicator with this id, which may be gone, is such a parent, or such a child that
 * could not be created. Under the lock. */
bool mscc_is_left_by_shrinking(uint64_t id);
