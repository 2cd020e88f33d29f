/* A rank that closes its communicator first finishes its calls. Some can never finish, as when two
 * ranks both exit with a send pending. So a closing rank tells each peer which classes of calls it
 * is done with, and for those the peer treats it as gone. All of this is under the service lock. */
#pragma once

#include "core/comm.h"

/* How long a closing rank waits for a message that nobody is going to use. */
#define MSCC_RECEIVE_GRACE (1000 * MSCC_MS)

void mscc_closing_on_message(mscc_comm *comm, int peer, uint64_t finished);
void mscc_closing_tick(void);
