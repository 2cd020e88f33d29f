/* A meeting is where the ranks of a new communicator swap cards. The service thread of whichever
 * process opened it is the host: it compares the cards, and sorts the ranks into nodes. If there
 * are several, ranks then look up their partners, and the meeting ends when all have said which net
 * they can use. Everything here is under the service lock. */
#pragma once

#include "control/service.h"

/* Opens a meeting under a new random id. */
mscc_status mscc_bootstrap_open(uint64_t *id);

/* A JOIN, a LOOK_UP or a READY. */
void mscc_bootstrap_on_message(mscc_link *link, const mscc_message *message);
/* False if this process does not host that meeting. */
bool mscc_bootstrap_on_cancel(const mscc_message *message);
void mscc_bootstrap_on_lost_link(const mscc_link *link);
void mscc_bootstrap_tick(void);
void mscc_bootstrap_on_fork(void);
