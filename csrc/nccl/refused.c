/* The rest of NCCL's interface. Programs must find these symbols too, or they would not load. None
 * looks at its arguments, so none declares them. */
#include "nccl/group.h"

static ncclResult_t refuse(const char *function, const char *reason) {
    return nccl_in_group(
        nccl_fail(ncclInvalidUsage, "libmscc does not offer %s: %s", function, reason));
}

#define REFUSE(name, reason)           \
    NCCL_API ncclResult_t name(void) { \
        return refuse(#name, reason);  \
    }                                  \
    NCCL_ALIAS(name)

REFUSE(ncclSetEncryption, "nothing between nodes is encrypted");

#define NO_WINDOWS "windows are only hints here; mscc_channels.h has one-sided communication"
REFUSE(ncclPutSignal, NO_WINDOWS);
REFUSE(ncclSignal, NO_WINDOWS);
REFUSE(ncclWaitSignal, NO_WINDOWS);
REFUSE(ncclGetPeerDevicePointer, NO_WINDOWS);
REFUSE(ncclGetLsaDevicePointer, NO_WINDOWS);
REFUSE(ncclGetLsaMultimemDevicePointer, NO_WINDOWS);
REFUSE(ncclGetMultimemDevicePointer, NO_WINDOWS);
REFUSE(ncclGetPeerDeviceLeInfo, NO_WINDOWS);
REFUSE(ncclGetCftDeviceLeInfo, NO_WINDOWS);
REFUSE(ncclGetMultimemDeviceLeInfo, NO_WINDOWS);

#define NO_DEVICE_API "NCCL's device API needs NCCL; mscc_device.h has channels for kernels"
REFUSE(ncclDevCommCreate, NO_DEVICE_API);
REFUSE(ncclDevCommDestroy, NO_DEVICE_API);
REFUSE(ncclLsaBarrierCreateRequirement, NO_DEVICE_API);
REFUSE(ncclGinBarrierCreateRequirement, NO_DEVICE_API);
REFUSE(ncclGinOutboxCreateRequirement, NO_DEVICE_API);
REFUSE(ncclGinInboxA2ACreateRequirement, NO_DEVICE_API);
REFUSE(ncclLLA2ACreateRequirement, NO_DEVICE_API);

#define NO_PARAMETERS "it has none of NCCL's parameters; mscc_setting_at lists its own"
REFUSE(ncclParamBind, NO_PARAMETERS);
REFUSE(ncclParamGet, NO_PARAMETERS);
REFUSE(ncclParamGetStr, NO_PARAMETERS);
REFUSE(ncclParamGetI8, NO_PARAMETERS);
REFUSE(ncclParamGetI16, NO_PARAMETERS);
REFUSE(ncclParamGetI32, NO_PARAMETERS);
REFUSE(ncclParamGetI64, NO_PARAMETERS);
REFUSE(ncclParamGetU8, NO_PARAMETERS);
REFUSE(ncclParamGetU16, NO_PARAMETERS);
REFUSE(ncclParamGetU32, NO_PARAMETERS);
REFUSE(ncclParamGetU64, NO_PARAMETERS);
REFUSE(ncclParamGetParameter, NO_PARAMETERS);
REFUSE(ncclParamGetAllParameterKeys, NO_PARAMETERS);
REFUSE(ncclParamDumpAll, NO_PARAMETERS);
REFUSE(ncclResetDebugInit, "NCCL_DEBUG is read whenever a communicator is created");

/* These have no result to fail with. They say why, and return what no real one would. */
#define REFUSE_WITH(name, type, ...)  \
    NCCL_API type name(void) {        \
        refuse(#name, NO_DEVICE_API); \
        return (type){__VA_ARGS__};   \
    }                                 \
    NCCL_ALIAS(name)

REFUSE_WITH(ncclTeamWorld, ncclTeam_t, 0, -1, 0);
REFUSE_WITH(ncclTeamLsa, ncclTeam_t, 0, -1, 0);
REFUSE_WITH(ncclTeamRail, ncclTeam_t, 0, -1, 0);
REFUSE_WITH(ncclTeamCft, ncclTeam_t, 0, -1, 0);
REFUSE_WITH(ncclTeamCftMultimem, ncclTeam_t, 0, -1, 0);
REFUSE_WITH(ncclTeamRankToWorld, int, -1);
REFUSE_WITH(ncclTeamRankToLsa, int, -1);
REFUSE_WITH(ncclLLA2ACalcSlots, int, -1);

/* It ends the group, as it does in NCCL, and nothing of that is started. */
NCCL_API ncclResult_t ncclGroupSimulateEnd(void) {
    return nccl_fail_group(refuse(__func__, "it makes no estimate of a group's time"));
}
NCCL_ALIAS(ncclGroupSimulateEnd);
