/* A store for ranks that know only an address. Rank 0 listens there while the communicator is
 * being created, and gives its invitation to whoever has the token. It holds no other key. */
#pragma once

#include "mscc.h"

typedef struct mscc_rendezvous mscc_rendezvous;

/* Puts its store and the host in `options`, and sets `*interface` to NULL unless it has one. */
mscc_status mscc_rendezvous_open(mscc_comm_options *options, const char **interface,
                                 mscc_rendezvous **out);

/* Returns the outcome of the creation, with what it knows of a failure. Accepts NULL. */
mscc_status mscc_rendezvous_close(mscc_rendezvous *self, mscc_status outcome);
