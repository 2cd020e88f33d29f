#include "comm/arguments.h"

#include "base/dtypes.h"
#include "kernels/prims/arithmetic.h"

mscc_status mscc_read_call_options(const mscc_call_options *given, mscc_call_options *options) {
    *options = (mscc_call_options){0};
    if (given) MSCC_TRY(mscc_read_struct(options, sizeof *options, given, "mscc_call_options"));
    if (options->engine != MSCC_HOST && options->engine != MSCC_CUDA) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "engine is %d; it must be MSCC_HOST or MSCC_CUDA",
                         (int)options->engine);
    }
    if (options->engine == MSCC_CUDA && options->done) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "done is for host calls; a CUDA call ends on its stream");
    }
    if (options->blocks < 0 || options->blocks > MSCC_MAX_TEAMS) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "blocks is %lld; it must be from 0 to %d",
                         (long long)options->blocks, MSCC_MAX_TEAMS);
    }
    if (options->timeout_ms < 0) return mscc_fail(MSCC_ERR_ARGUMENT, "timeout_ms is negative");
    return MSCC_OK;
}

mscc_status mscc_check_dtype(mscc_dtype dtype) {
    if (mscc_dtype_of(dtype)->size != 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "dtype is %d, which is no mscc_dtype", (int)dtype);
}

mscc_status mscc_check_reduction(mscc_dtype dtype, mscc_reduction reduction) {
    const mscc_dtype_info *info = mscc_dtype_of(dtype);
    if ((unsigned)reduction < 32 && (info->reductions >> reduction & 1)) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the reduction op %s has no meaning for dtype %s",
                     mscc_reduction_name(reduction), info->name);
}

mscc_status mscc_check_factor(const mscc_call_options *options, mscc_dtype dtype,
                              uint64_t *factor) {
    if (!options->factor_on_host && mscc_dtype_of(dtype)->reductions == MSCC_MEANS_INTEGER) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "the reduction op PREMUL_SUM has no meaning for dtype %s with a "
                         "floating-point factor",
                         mscc_dtype_of(dtype)->name);
    }
    *factor = options->factor_on_host ? mscc_read_factor(dtype, options->factor_on_host)
                                      : mscc_bits_of_double(options->factor);
    return MSCC_OK;
}

mscc_status mscc_check_rank(const mscc_comm *comm, int rank, const char *name) {
    if (rank >= 0 && rank < comm->size) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is %d, but the group's ranks are 0 to %d", name, rank,
                     comm->size - 1);
}

mscc_status mscc_check_block(mscc_block block, mscc_dtype dtype, const char *name,
                             mscc_range *range) {
    if (block.count > MSCC_LARGEST_COUNT) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the count of %s is %zu, which no memory holds", name,
                         block.count);
    }
    if (!block.data && block.count != 0) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s is NULL, but its count is %zu", name, block.count);
    }
    *range = (mscc_range){block.data, block.count * mscc_dtype_of(dtype)->size};
    return MSCC_OK;
}

mscc_status mscc_check_transfer_peer(const mscc_comm *comm, mscc_direction direction, int peer,
                                     mscc_engine engine) {
    if (direction != MSCC_SEND && direction != MSCC_RECV) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "direction is %d; it must be MSCC_SEND or MSCC_RECV",
                         (int)direction);
    }
    if (direction == MSCC_SEND) return mscc_check_rank(comm, peer, "the peer (dst)");
    if (peer != MSCC_ANY_RANK) return mscc_check_rank(comm, peer, "the peer (src)");
    if (engine == MSCC_HOST) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT,
                     "a receive on a GPU must name its peer (src); only CPU tensors "
                     "can be received from any rank");
}

mscc_status mscc_check_not_suspended(const mscc_comm *comm) {
    if (!comm->suspended) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "group %s is suspended; resume it before a call on a GPU",
                     comm->name);
}
