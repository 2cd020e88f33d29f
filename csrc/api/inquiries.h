/* Answers `python -m torch_mscc status`. Both are under the service lock. */
#pragma once

#include "control/message.h"

void mscc_on_inquiry(const mscc_message *message, int socket);
void mscc_inquiries_on_fork(void);
