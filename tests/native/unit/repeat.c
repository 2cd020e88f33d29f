/* The loop of check_cost.py, so that Python is no part of what it times. */
#include "mscc.h"

int repeat(__typeof__(mscc_all_reduce) *all_reduce, mscc_comm *comm, const void *input,
           void *output, size_t count, mscc_dtype dtype, const mscc_call_options *options,
           int times) {
    mscc_status status = MSCC_OK;
    while (times-- > 0 && status == MSCC_OK) {
        status = all_reduce(comm, input, output, count, dtype, MSCC_SUM, options);
    }
    return status;
}
