/* A rank that closes its communicator first finishes its calls. Some can never finish, as when two
 * ranks both exit with a send pending. So a closing rank tells each peer which classes of calls it
 * is done with, and for those the peer treats it as gone. All of this is under the service lock. */
#pragma once

#include "comm/comm.h"

/* How long a closing rank waits for a message that nobody is going to use. */
#define MSCC_RECEIVE_GRACE (1000 * MSCC_MS)

enum { MSCC_ALL_CLASSES = (1 << MSCC_CALL_CLASSES) - 1 };

/* For the closing rank's own thread, which calls these two without the lock. */
void mscc_closing_tell(mscc_comm *comm, int peer, uint32_t finished);
void mscc_closing_note_receives(mscc_comm *comm, bool alone_are_left);

void mscc_closing_on_message(mscc_comm *comm, int peer, uint64_t finished);
void mscc_closing_tick(void);
