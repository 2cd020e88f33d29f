/* Takes the place of the CUDA engine in a build without nvcc. */
#include "core/engine.h"

static mscc_status refuse(void) {
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "this libmscc was built without nvcc, so it handles only CPU tensors; put the "
                     "CUDA toolkit's nvcc on PATH, or set CUDA_HOME, and install it again");
}

mscc_status mscc_cuda_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options) {
    (void)comm, (void)request, (void)options;
    return refuse();
}

mscc_status mscc_comm_stream(mscc_comm *comm, int device, void **stream) {
    (void)comm, (void)device, (void)stream;
    return refuse();
}

mscc_status mscc_cuda_transfers_submit(mscc_comm *comm, const mscc_transfer *transfers,
                                       size_t count, const mscc_call_options *options) {
    (void)comm, (void)transfers, (void)count, (void)options;
    return refuse();
}

mscc_status mscc_comm_transfer_stream(mscc_comm *comm, int device, int peer,
                                      mscc_direction direction, void **stream) {
    (void)comm, (void)device, (void)peer, (void)direction, (void)stream;
    return refuse();
}

mscc_status mscc_stream_is_capturing(int device, void *stream, int *capturing) {
    (void)device, (void)stream, (void)capturing;
    return refuse();
}

bool mscc_cuda_engine_drain(mscc_comm *comm, int64_t deadline) {
    (void)comm, (void)deadline;
    return true;
}

void mscc_cuda_engine_destroy(mscc_comm *comm) {
    (void)comm;
}

mscc_status mscc_cuda_engine_stats(mscc_stats *stats) {
    (void)stats;
    return MSCC_OK;
}

bool mscc_cuda_settle(void) {
    return true;
}

int mscc_has_cuda(void) {
    return 0;
}
