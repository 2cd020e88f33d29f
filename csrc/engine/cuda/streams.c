/* What callers without a CUDA runtime need to know and do about their streams. */
#include "transport/cuda/driver.h"

mscc_status mscc_stream_is_capturing(int device, void *stream, int *capturing) {
    if (!capturing) return mscc_fail(MSCC_ERR_ARGUMENT, "capturing is NULL");
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    MSCC_TRY_GUARD(guard, device);
    const mscc_status status =
        MSCC_CU(StreamGetCaptureInfo, stream, &capture, NULL, NULL, NULL, NULL);
    *capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return status;
}

mscc_status mscc_stream_wait(int device, void *stream, void *other) {
    MSCC_TRY_GUARD(guard, device);
    CUevent event = NULL;
    MSCC_TRY(MSCC_CU(EventCreate, &event, CU_EVENT_DISABLE_TIMING));
    mscc_status status = MSCC_CU(EventRecord, event, other);
    if (status == MSCC_OK) status = MSCC_CU(StreamWaitEvent, stream, event, 0);
    mscc_cu.EventDestroy(event);
    return status;
}

mscc_status mscc_relax_capture_mode(int device) {
    const mscc_gpu *gpu = NULL;
    MSCC_TRY(mscc_gpu_open(device, &gpu));
    return MSCC_CU(ThreadExchangeStreamCaptureMode,
                   &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
}
