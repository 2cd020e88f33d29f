/* Hands calls to the library. */
#pragma once

#include "nccl/group.h"

/* Checks its arguments and does nothing more. */
ncclResult_t nccl_check(const nccl_call *call);

/* As one operation: each communicator's calls in their order, except that its transfers go as one
 * batch after its last call. Ranks may have listed the two kinds in different orders. */
ncclResult_t nccl_launch(const nccl_call *calls, size_t count);
