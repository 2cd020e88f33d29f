/* Collectives, sends and receives, and the reductions that a program makes for them. */
#include <string.h>

#include "nccl/group.h"

static const struct {
    mscc_dtype dtype;
    size_t bytes;
} dtypes[] = {
    {MSCC_INT8, 1},    {MSCC_UINT8, 1},    {MSCC_INT32, 4},         {MSCC_UINT32, 4},
    {MSCC_INT64, 8},   {MSCC_UINT64, 8},   {MSCC_FLOAT16, 2},       {MSCC_FLOAT32, 4},
    {MSCC_FLOAT64, 8}, {MSCC_BFLOAT16, 2}, {MSCC_FLOAT8_E4M3FN, 1}, {MSCC_FLOAT8_E5M2, 1},
};

static ncclResult_t check_dtype(ncclDataType_t dtype, const char *function) {
    if ((size_t)dtype < sizeof dtypes / sizeof *dtypes) return ncclSuccess;
    return nccl_fail(ncclInvalidArgument, "%s: datatype is %d, which is no ncclDataType_t",
                     function, dtype);
}

/* ---- Reductions ------------------------------------------------------------------------------ */

NCCL_API ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t dtype,
                                               int residence, ncclComm_t handle) {
    NCCL_HOLD(comm, handle, __func__);
    NCCL_TRY(check_dtype(dtype, __func__));
    if (!op || !scalar) return nccl_fail_null("op or scalar");
    nccl_item item = {.dtype = dtype};
    if (residence == NCCL_SCALAR_ON_DEVICE) {
        item.at = scalar;
    } else if (residence == NCCL_SCALAR_ON_HOST) {
        memcpy(item.factor, scalar, dtypes[dtype].bytes);
    } else {
        return nccl_fail(ncclInvalidArgument, "%s: residence is %d; it must be 0 or 1", __func__,
                         residence);
    }
    return nccl_item_add(comm, NCCL_REDUCTION, item, op);
}
NCCL_ALIAS(ncclRedOpCreatePreMulSum);

NCCL_API ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t handle) {
    NCCL_HOLD(comm, handle, __func__);
    if (nccl_item_find(comm, NCCL_REDUCTION, op, true, &(nccl_item){0})) return ncclSuccess;
    return nccl_fail(ncclInvalidArgument, "%s: op is %d, which this communicator has not made",
                     __func__, op);
}
NCCL_ALIAS(ncclRedOpDestroy);

/* The call gets a copy of the factor, so the program may destroy `op` before its group ends. */
static ncclResult_t read_op(nccl_call *call, ncclDataType_t dtype, ncclRedOp_t op,
                            const char *function) {
    static const mscc_reduction built_in[NCCL_BUILT_IN_OPS] = {MSCC_SUM, MSCC_PRODUCT, MSCC_MAX,
                                                               MSCC_MIN, MSCC_AVG};
    const bool is_built_in = op >= 0 && op < NCCL_BUILT_IN_OPS;
    call->reduction = is_built_in ? built_in[op] : MSCC_PREMUL_SUM;
    if (call->reduction == MSCC_AVG && call->dtype <= MSCC_INT64)
        call->reduction = MSCC_WRAPPING_AVG;
    if (is_built_in) return ncclSuccess;
    if (!nccl_item_find(call->comm, NCCL_REDUCTION, op, false, &call->factor)) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: op is %d, which is neither built in nor one of this communicator's",
                         function, op);
    }
    if (call->factor.dtype == dtype) return ncclSuccess;
    return nccl_fail(ncclInvalidArgument, "%s: op was made for datatype %d, not for %d", function,
                     call->factor.dtype, dtype);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* All of it is tuning, which is ignored, except for two requirements that we must refuse. */
static ncclResult_t check_config(const ncclCollConfig_t *given, const char *function) {
    ncclCollConfig_t config = {0};
    NCCL_TRY(nccl_read_stamped(&config, sizeof config, given));
    if (config.launch_event)
        return nccl_fail(ncclInvalidUsage, "%s: libmscc records no launchCompletionEvent",
                         function);
    if (!config.algorithms || !*config.algorithms || !config.insists_on_algorithms)
        return ncclSuccess;
    return nccl_fail(ncclInvalidUsage,
                     "%s: libmscc has none of NCCL's algorithms; set forceAlgSelection to 0",
                     function);
}

static ncclResult_t start(const char *function, nccl_call call, ncclDataType_t dtype,
                          ncclRedOp_t op, ncclComm_t handle, const ncclCollConfig_t *config) {
    NCCL_HOLD(comm, handle, function);
    NCCL_TRY(nccl_comm_check_open(comm, function));
    NCCL_TRY(check_dtype(dtype, function));
    NCCL_TRY(check_config(config, function));
    call.comm = comm;
    call.dtype = dtypes[dtype].dtype;
    NCCL_TRY(read_op(&call, dtype, op, function));
    /* NCCL drops an empty collective, so a rank that has nothing to add need not make it. */
    const bool is_dropped = call.count == 0 && !nccl_is_transfer(&call);
    return is_dropped ? nccl_check(&call) : nccl_start_call(&call);
}

#define START(kind, input, output, op, rank, config)                                            \
    nccl_in_group(start(__func__,                                                               \
                        (nccl_call){NCCL_##kind, input, output, count, rank, .stream = stream}, \
                        dtype, op, comm, config))

/* A collective, and its form with a config. The rest are its parameters after the count. */
#define COLLECTIVE(name, kind, op, root, ...)                                                      \
    NCCL_API ncclResult_t name(const void *input, void *output, size_t count, __VA_ARGS__,         \
                               ncclComm_t comm, void *stream) {                                    \
        return START(kind, input, output, op, root, NULL);                                         \
    }                                                                                              \
    NCCL_API ncclResult_t name##Config(const void *input, void *output, size_t count, __VA_ARGS__, \
                                       ncclComm_t comm, void *stream,                              \
                                       const ncclCollConfig_t *config) {                           \
        return START(kind, input, output, op, root, config);                                       \
    }                                                                                              \
    NCCL_ALIAS(name);                                                                              \
    NCCL_ALIAS(name##Config)

COLLECTIVE(ncclAllReduce, ALL_REDUCE, op, 0, ncclDataType_t dtype, ncclRedOp_t op);
COLLECTIVE(ncclReduce, REDUCE, op, root, ncclDataType_t dtype, ncclRedOp_t op, int root);
COLLECTIVE(ncclReduceScatter, REDUCE_SCATTER, op, 0, ncclDataType_t dtype, ncclRedOp_t op);
COLLECTIVE(ncclBroadcast, BROADCAST, 0, root, ncclDataType_t dtype, int root);
COLLECTIVE(ncclAllGather, ALL_GATHER, 0, 0, ncclDataType_t dtype);
COLLECTIVE(ncclAlltoAll, ALL_TO_ALL, 0, 0, ncclDataType_t dtype);
COLLECTIVE(ncclGather, GATHER, 0, root, ncclDataType_t dtype, int root);
COLLECTIVE(ncclScatter, SCATTER, 0, root, ncclDataType_t dtype, int root);

NCCL_API ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t dtype, int root,
                                ncclComm_t comm, void *stream) {
    return START(BROADCAST, data, data, 0, root, NULL);
}
NCCL_ALIAS(ncclBcast);

NCCL_API ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t dtype, int peer,
                               ncclComm_t comm, void *stream) {
    return START(SEND, input, NULL, 0, peer, NULL);
}
NCCL_ALIAS(ncclSend);

NCCL_API ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t dtype, int peer,
                               ncclComm_t comm, void *stream) {
    return START(RECV, NULL, output, 0, peer, NULL);
}
NCCL_ALIAS(ncclRecv);
