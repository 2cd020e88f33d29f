/* Takes the place of the CUDA engine in a build without CUDA. */
#include "channels/gpu.h"
#include "engine/engine.h"
#include "transport/cuda/multicast_support.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

static mscc_status refuse(void) {
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "this libmscc was built without nvcc, or by make on a machine with no GPU, so "
                     "it handles only CPU tensors; put nvcc on PATH or set CUDA_HOME, and build it "
                     "again here");
}

mscc_status mscc_cuda_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options) {
    return refuse();
}

mscc_status mscc_comm_stream(mscc_comm *comm, int device, void **stream) {
    return refuse();
}

mscc_status mscc_cuda_transfers_submit(mscc_comm *comm, const mscc_checked_batch *batch,
                                       const mscc_call_options *options) {
    return refuse();
}

int mscc_await_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                         uint64_t ticket) {
    return 0;
}

int mscc_transfers_have_failed(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                               uint64_t ticket) {
    return 0;
}

mscc_status mscc_relax_capture_mode(int device) {
    return refuse();
}

int mscc_poll_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                        uint64_t ticket) {
    return 0;
}

mscc_status mscc_comm_transfer_stream(mscc_comm *comm, int device, int peer,
                                      mscc_direction direction, void **stream) {
    return refuse();
}

mscc_status mscc_comm_connect(mscc_comm *comm, int device, int peer, mscc_direction direction) {
    return refuse();
}

const mscc_select_context *mscc_cuda_context(const mscc_comm *comm) {
    return NULL;
}

const mscc_links *mscc_cuda_describe_gpu(const mscc_comm *comm, mscc_text *text) {
    return NULL;
}

mscc_status mscc_comm_prepare(mscc_comm *comm, int device) {
    return refuse();
}

mscc_status mscc_cuda_copy_tallies(bool wait) {
    return MSCC_OK;
}

mscc_status mscc_cuda_suspend(mscc_comm *comm) {
    return MSCC_OK;
}

mscc_status mscc_cuda_resume(mscc_comm *comm) {
    return MSCC_OK;
}

mscc_gpu_memory mscc_cuda_memory(const mscc_comm *comm) {
    return (mscc_gpu_memory){0};
}

mscc_status mscc_current_device(int *device) {
    return refuse();
}

mscc_status mscc_stream_wait(int device, void *stream, void *other) {
    return refuse();
}

mscc_status mscc_stream_is_capturing(int device, void *stream, int *capturing) {
    return refuse();
}

bool mscc_cuda_engine_drain(mscc_comm *comm, int64_t deadline) {
    return true;
}

bool mscc_cuda_is_idle(const mscc_comm *comm) {
    return true;
}

bool mscc_cuda_has_pending(const mscc_comm *comm, int kind, int peer) {
    return false;
}

void mscc_cuda_engine_destroy(mscc_comm *comm, bool was_idle) {}

mscc_status mscc_cuda_engine_count(mscc_counters *counters) {
    return MSCC_OK;
}

mscc_hardware mscc_cuda_hardware(const mscc_comm *comm, uint32_t *blocks) {
    *blocks = 0;
    return mscc_hardware_of(comm, NULL, NULL);
}

void mscc_cuda_settle(void) {}

int mscc_has_cuda(void) {
    return 0;
}

/* ---- For users' channels --------------------------------------------------------------------- */

mscc_status mscc_gpu_transport(bool pinned, const mscc_transport **transport) {
    return refuse();
}

int mscc_gpu_holding(const void *data, size_t *room) {
    return MSCC_CPU;
}

void mscc_gpu_share_in_process(const mscc_segment *segment) {}

void mscc_gpu_drain(int device) {}

mscc_status mscc_gpu_try_adapter(int device, const mscc_net *net, const mscc_nic *nic,
                                 const mscc_settings *settings, mscc_segment *segment,
                                 mscc_region *region) {
    return refuse();
}

mscc_region mscc_gpu_region_of(int device, char *data, size_t bytes) {
    return (mscc_region){.dma_buf = -1};
}

mscc_status mscc_copier_open(mscc_copier *copier, int device) {
    return refuse();
}

mscc_status mscc_copier_start(mscc_copier *copier, void *to, const void *from, size_t bytes) {
    return refuse();
}

mscc_status mscc_copier_finish(mscc_copier *copier) {
    return MSCC_OK;
}

void mscc_copier_close(mscc_copier *copier) {}

mscc_status mscc_gpu_check_multicast(int device) {
    return refuse();
}

mscc_status mscc_switch_check(mscc_comm *comm, const int *ranks, int count, int device) {
    return refuse();
}

mscc_status mscc_switch_bind(mscc_comm *comm, const int *ranks, int count, int device, void *data,
                             size_t bytes, mscc_switch_binding **binding,
                             mscc_switch_channel *channel) {
    return refuse();
}

void mscc_switch_unbind(mscc_switch_binding *binding) {}

mscc_status mscc_kernel_load(int device, const void *image, const char *name, void **kernel) {
    return refuse();
}

mscc_status mscc_kernel_launch(void *kernel, const mscc_launch_options *options, void **arguments) {
    return refuse();
}
/* NOLINTEND(misc-unused-parameters) */
