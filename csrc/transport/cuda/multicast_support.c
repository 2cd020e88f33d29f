#include "transport/cuda/multicast_support.h"

#include "transport/cuda/driver.h"

enum { MULTICAST_SUPPORTED = 132 }; /* a device attribute that CUDA has from 12.1 on */

mscc_status mscc_gpu_check_multicast(int device) {
    MSCC_TRY_GUARD(guard, device);
    mscc_multicast_properties properties = {
        .devices = 2, .bytes = 1, .handle_types = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    CUmemGenericAllocationHandle trial = 0;
    size_t granule = 0;
    int supported = 0;
    if (!mscc_cu.MulticastCreate)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "the CUDA driver is older than 12.1");
    mscc_cu.DeviceGetAttribute(&supported, MULTICAST_SUPPORTED, guard.gpu->device);
    if (supported && mscc_cu.MulticastGetGranularity(&granule, &properties, 0) == CUDA_SUCCESS) {
        properties.bytes = granule;
        if (mscc_cu.MulticastCreate(&trial, &properties) == CUDA_SUCCESS)
            return MSCC_CU(MemRelease, trial);
    }
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "cuda:%d has no multicast, which takes sm_90 or later, an NVLink switch and "
                     "its fabric manager",
                     device);
}
