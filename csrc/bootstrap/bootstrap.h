/* How a new communicator finds its peers. */
#pragma once

#include "comm/comm.h"

#define MSCC_ROOT_ADDRESS_KEY "mscc/invitation" /* in a store */

/* Continues a bootstrap whose ranks are on several nodes. Under the service lock. */
typedef mscc_status mscc_nodes_step(mscc_comm *comm, mscc_link *root, uint64_t bootstrap_id,
                                    int64_t since);

/* Joins the bootstrap that `options->id` names, or that rank 0 opens, and posts in any store. The
 * root checks that the ranks agree. Then links to each local peer. Takes the lock itself. */
mscc_status mscc_bootstrap(mscc_comm *comm, const mscc_comm_options *options, const char *interface,
                           mscc_nodes_step *for_nodes);

/* A store for ranks that know only an address. Rank 0 listens there while the communicator is being
 * created, and gives the root address to whoever has the token. It holds no other key. */
typedef struct mscc_rendezvous mscc_rendezvous;

/* Sets the store and rendezvous host of `options`, and `*interface` to the address's, or NULL. */
mscc_status mscc_rendezvous_open(mscc_comm_options *options, const char **interface,
                                 mscc_rendezvous **out);

/* Returns `outcome`, the status of the creation, adding detail to a failure. Accepts NULL. */
mscc_status mscc_rendezvous_close(mscc_rendezvous *self, mscc_status outcome);
