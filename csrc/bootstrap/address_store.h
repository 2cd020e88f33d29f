/* A store for ranks that know only an address. Rank 0 listens there while the communicator is being
 * created, and gives the root address to whoever has the token. It holds no other key. */
#pragma once

#include "mscc.h"

typedef struct mscc_rendezvous mscc_rendezvous;

/* Sets the store and rendezvous host of `options`, and `*interface` to the address's, or NULL. */
mscc_status mscc_rendezvous_open(mscc_comm_options *options, const char **interface,
                                 mscc_rendezvous **out);

/* Returns `outcome`, the status of the creation, adding detail to a failure. Accepts NULL. */
mscc_status mscc_rendezvous_close(mscc_rendezvous *self, mscc_status outcome);
