/* Which of the special kernels can serve a call. */
#pragma once

#include "kernels/call.h"

/* Whether a kernel that is built for `shape`, and has the call's family, can. */
bool mscc_shape_serves(mscc_shape shape, const mscc_call *call);

/* The work that a special kernel for `call` would be built for; MSCC_ANY_WORK if there is none. */
int mscc_work_of(const mscc_call *call);
