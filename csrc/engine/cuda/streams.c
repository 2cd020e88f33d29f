/* What callers without a CUDA runtime need to know and do about their streams. */
#include "transport/cuda/driver.h"

mscc_status mscc_stream_is_capturing(int device, void *stream, int *capturing) {
    if (!capturing) return mscc_fail(MSCC_ERR_ARGUMENT, "capturing is NULL");
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    mscc_device_guard guard;
    MSCC_TRY(mscc_gpu_enter(device, &guard));
    const mscc_status status =
        MSCC_CU(StreamGetCaptureInfo, stream, &capture, NULL, NULL, NULL, NULL);
    mscc_gpu_leave(&guard);
    *capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return status;
}

static mscc_status wait_for(CUstream stream, CUstream other) {
    CUevent event = NULL;
    MSCC_TRY(MSCC_CU(EventCreate, &event, CU_EVENT_DISABLE_TIMING));
    mscc_status status = MSCC_CU(EventRecord, event, other);
    if (status == MSCC_OK) status = MSCC_CU(StreamWaitEvent, stream, event, 0);
    mscc_cu.EventDestroy(event);
    return status;
}

mscc_status mscc_stream_wait(int device, void *stream, void *other) {
    MSCC_RETURN_ON_GPU(device, guard, wait_for(stream, other));
}
