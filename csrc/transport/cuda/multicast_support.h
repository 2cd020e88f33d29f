/* Whether a GPU can take part in a multicast object. If not, the message says why. */
#pragma once

#include "mscc.h"

mscc_status mscc_gpu_check_multicast(int device);
