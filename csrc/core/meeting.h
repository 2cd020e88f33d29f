/* A meeting is where the ranks of a new communicator swap cards. The service thread of whichever
 * process opened it is the host. Everything here is under the service lock. */
#pragma once

#include "core/service.h"

/* Opens a meeting under a new random id. */
mscc_status mscc_meeting_open(uint64_t *id);

void mscc_meeting_on_join(mscc_link *link, const mscc_message *message);
/* False if this process does not host that meeting. */
bool mscc_meeting_on_cancel(const mscc_message *message);
void mscc_meeting_on_lost_link(const mscc_link *link);
void mscc_meeting_on_fork(void);
