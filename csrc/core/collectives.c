/* The collectives of mscc.h: each checks its arguments and says what goes to and comes from whom.
 */
#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "core/arguments.h"
#include "core/cache.h"
#include "core/engine.h"

/* A call while it is being put together. */
typedef struct draft {
    mscc_comm *comm;
    mscc_call_options options;
    mscc_request request;
} draft;

static mscc_status begin(draft *call, mscc_comm *comm, const mscc_call_options *options,
                         mscc_operation operation, mscc_dtype dtype, mscc_reduction reduction,
                         int root) {
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_read_call_options(options, &call->options));
    MSCC_TRY(mscc_check_dtype(dtype));
    MSCC_TRY(mscc_check_reduction(dtype, reduction));
    MSCC_TRY(mscc_check_rank(comm, root, "root"));
    call->comm = comm;
    /* Clearing the ranges of all possible ranks would be a tenth of a small call on the host. */
    mscc_request *request = &call->request;
    request->operation = operation;
    request->dtype = dtype;
    request->reduction = reduction;
    request->root = root;
    request->uneven = false;
    request->factor = call->options.factor;
    request->factor_at = call->options.factor_at;
    for (int rank = 0; rank < comm->world; rank++) {
        request->send[rank] = request->recv[rank] = (mscc_range){0};
    }
    return MSCC_OK;
}

/* Makes `block` the range for one rank, or for all if `rank` is EVERY_RANK. */
enum { EVERY_RANK = -1 };

static mscc_status put(draft *call, mscc_range ranges[], int rank, mscc_block block,
                       const char *name) {
    mscc_range range;
    MSCC_TRY(mscc_check_block(block, call->request.dtype, name, &range));
    for (int peer = 0; peer < call->comm->world; peer++) {
        if (rank == EVERY_RANK || rank == peer) ranges[peer] = range;
    }
    return MSCC_OK;
}

static mscc_status put_each(draft *call, mscc_range ranges[], const mscc_block *blocks,
                            const char *name) {
    if (!blocks) return mscc_fail(MSCC_ERR_ARGUMENT, "%s is NULL", name);
    for (int peer = 0; peer < call->comm->world; peer++) {
        MSCC_TRY(mscc_check_block(blocks[peer], call->request.dtype, name, &ranges[peer]));
        call->request.uneven |= blocks[peer].count != blocks[0].count;
    }
    return MSCC_OK;
}

/* An output may overlap nothing, except that this rank's own block may stay where it is. */
static mscc_status check_overlaps(const draft *call) {
    const mscc_request *request = &call->request;
    const int rank = call->comm->rank, world = call->comm->world;
    const bool one_output = mscc_operation_of(request->operation)->reduces;
    const bool one_input = request->operation != MSCC_OP_REDUCE_SCATTER &&
                           request->operation != MSCC_OP_SCATTER &&
                           request->operation != MSCC_OP_ALL_TO_ALL;
    const bool in_place = mscc_same_range(request->send[rank], request->recv[rank]);
    for (int out = one_output ? rank : 0; out < (one_output ? rank + 1 : world); out++) {
        for (int other = 0; other < world; other++) {
            const bool stays = in_place && out == rank && (other == rank || one_input);
            if (!stays && mscc_overlap(request->recv[out], request->send[other])) {
                return mscc_fail(MSCC_ERR_ARGUMENT,
                                 "%s: the output overlaps the input, and is not in place",
                                 mscc_operation_of(request->operation)->name);
            }
            if (!one_output && other < out &&
                mscc_overlap(request->recv[out], request->recv[other])) {
                return mscc_fail(MSCC_ERR_ARGUMENT,
                                 "%s: the outputs for rank %d and rank %d overlap",
                                 mscc_operation_of(request->operation)->name, other, out);
            }
        }
    }
    return MSCC_OK;
}

static mscc_status submit(draft *call, size_t count) {
    MSCC_TRY(check_overlaps(call));
    if (call->options.check_only) return MSCC_OK;
    call->request.count = call->request.uneven ? 0 : count;
    if (call->options.engine == MSCC_CUDA) {
        return mscc_cuda_engine_submit(call->comm, &call->request, &call->options);
    }
    return mscc_host_engine_submit(call->comm, &call->request, &call->options);
}

static mscc_status check_own_count(const draft *call, mscc_block own, const mscc_block *blocks,
                                   const char *name, const char *list) {
    const int rank = call->comm->rank;
    if (own.count == blocks[rank].count) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: the %s has %zu elements, but %s[%d] has %zu",
                     mscc_operation_of(call->request.operation)->name, name, own.count, list, rank,
                     blocks[rank].count);
}

static mscc_status check_even(const draft *call, const char *list) {
    if (!call->request.uneven) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: all %s must have the same number of elements",
                     mscc_operation_of(call->request.operation)->name, list);
}

static mscc_block block_of(const void *data, size_t count) {
    return (mscc_block){(void *)data, count};
}

/* The blocks of a flat buffer. Bad arguments are left for the call itself to name. */
typedef struct blocks {
    mscc_block of[MSCC_MAX_RANKS];
} blocks;

static blocks cut(const void *data, size_t count, mscc_dtype dtype) {
    blocks list;
    const uintptr_t bytes = data ? count * mscc_dtype_of(dtype)->size : 0;
    for (uintptr_t rank = 0; rank < MSCC_MAX_RANKS; rank++) {
        list.of[rank] = block_of((void *)((uintptr_t)data + rank * bytes), count);
    }
    return list;
}

mscc_status mscc_barrier(mscc_comm *comm, const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_BARRIER, MSCC_UINT8, MSCC_SUM, 0));
    /* A caller who is prepared to wait has time for the cache's housekeeping. */
    const bool blocks_caller =
        call.options.engine == MSCC_HOST && !call.options.done && !call.options.check_only;
    if (blocks_caller) mscc_cache_sweep();
    MSCC_TRY(submit(&call, 0));
    if (!blocks_caller) return MSCC_OK;
    /* The caller may have put a barrier on the GPU beside this one, which is about to end too. */
    if (mscc_cache_is_untidy()) mscc_cuda_engine_drain(comm, mscc_now() + 50 * MSCC_MS);
    mscc_cache_tidy();
    return MSCC_OK;
}

mscc_status mscc_all_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                            mscc_dtype dtype, mscc_reduction reduction,
                            const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_REDUCE, dtype, reduction, 0));
    MSCC_TRY(put(&call, call.request.send, EVERY_RANK, block_of(input, count), "input"));
    MSCC_TRY(put(&call, call.request.recv, EVERY_RANK, block_of(output, count), "output"));
    return submit(&call, count);
}

mscc_status mscc_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                        mscc_dtype dtype, mscc_reduction reduction, int root,
                        const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_REDUCE, dtype, reduction, root));
    MSCC_TRY(put(&call, call.request.send, root, block_of(input, count), "input"));
    if (comm->rank == root) {
        MSCC_TRY(put(&call, call.request.recv, EVERY_RANK, block_of(output, count), "output"));
    }
    return submit(&call, count);
}

mscc_status mscc_broadcast(mscc_comm *comm, const void *input, void *output, size_t count,
                           mscc_dtype dtype, int root, const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_BROADCAST, dtype, MSCC_SUM, root));
    if (comm->rank == root) {
        MSCC_TRY(put(&call, call.request.send, EVERY_RANK, block_of(input, count), "input"));
    }
    MSCC_TRY(put(&call, call.request.recv, root, block_of(output, count), "output"));
    return submit(&call, count);
}

mscc_status mscc_reduce_scatter_blocks(mscc_comm *comm, const mscc_block *inputs, mscc_block output,
                                       mscc_dtype dtype, mscc_reduction reduction,
                                       const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_REDUCE_SCATTER, dtype, reduction, 0));
    MSCC_TRY(put_each(&call, call.request.send, inputs, "inputs"));
    MSCC_TRY(put(&call, call.request.recv, EVERY_RANK, output, "output"));
    MSCC_TRY(check_own_count(&call, output, inputs, "output", "inputs"));
    return submit(&call, output.count);
}

mscc_status mscc_all_gather_blocks(mscc_comm *comm, mscc_block input, const mscc_block *outputs,
                                   mscc_dtype dtype, const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_GATHER, dtype, MSCC_SUM, 0));
    MSCC_TRY(put(&call, call.request.send, EVERY_RANK, input, "input"));
    MSCC_TRY(put_each(&call, call.request.recv, outputs, "outputs"));
    MSCC_TRY(check_own_count(&call, input, outputs, "input", "outputs"));
    return submit(&call, input.count);
}

mscc_status mscc_gather_blocks(mscc_comm *comm, mscc_block input, const mscc_block *outputs,
                               mscc_dtype dtype, int root, const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_GATHER, dtype, MSCC_SUM, root));
    MSCC_TRY(put(&call, call.request.send, root, input, "input"));
    if (comm->rank == root) {
        MSCC_TRY(put_each(&call, call.request.recv, outputs, "outputs"));
        MSCC_TRY(check_even(&call, "outputs"));
        MSCC_TRY(check_own_count(&call, input, outputs, "input", "outputs"));
    }
    return submit(&call, input.count);
}

mscc_status mscc_scatter_blocks(mscc_comm *comm, const mscc_block *inputs, mscc_block output,
                                mscc_dtype dtype, int root, const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_SCATTER, dtype, MSCC_SUM, root));
    MSCC_TRY(put(&call, call.request.recv, root, output, "output"));
    if (comm->rank == root) {
        MSCC_TRY(put_each(&call, call.request.send, inputs, "inputs"));
        MSCC_TRY(check_even(&call, "inputs"));
        MSCC_TRY(check_own_count(&call, output, inputs, "output", "inputs"));
    }
    return submit(&call, output.count);
}

mscc_status mscc_all_to_all_blocks(mscc_comm *comm, const mscc_block *inputs,
                                   const mscc_block *outputs, mscc_dtype dtype,
                                   const mscc_call_options *options) {
    draft call;
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_TO_ALL, dtype, MSCC_SUM, 0));
    MSCC_TRY(put_each(&call, call.request.send, inputs, "inputs"));
    MSCC_TRY(put_each(&call, call.request.recv, outputs, "outputs"));
    MSCC_TRY(check_own_count(&call, inputs[comm->rank], outputs, "input for this rank", "outputs"));
    call.request.uneven = true; /* even blocks here say nothing about other pairs' */
    return submit(&call, 0);
}

mscc_status mscc_reduce_scatter(mscc_comm *comm, const void *inputs, void *output, size_t count,
                                mscc_dtype dtype, mscc_reduction reduction,
                                const mscc_call_options *options) {
    return mscc_reduce_scatter_blocks(comm, cut(inputs, count, dtype).of, block_of(output, count),
                                      dtype, reduction, options);
}

mscc_status mscc_all_gather(mscc_comm *comm, const void *input, void *outputs, size_t count,
                            mscc_dtype dtype, const mscc_call_options *options) {
    return mscc_all_gather_blocks(comm, block_of(input, count), cut(outputs, count, dtype).of,
                                  dtype, options);
}

mscc_status mscc_gather(mscc_comm *comm, const void *input, void *outputs, size_t count,
                        mscc_dtype dtype, int root, const mscc_call_options *options) {
    return mscc_gather_blocks(comm, block_of(input, count), cut(outputs, count, dtype).of, dtype,
                              root, options);
}

mscc_status mscc_scatter(mscc_comm *comm, const void *inputs, void *output, size_t count,
                         mscc_dtype dtype, int root, const mscc_call_options *options) {
    return mscc_scatter_blocks(comm, cut(inputs, count, dtype).of, block_of(output, count), dtype,
                               root, options);
}

mscc_status mscc_all_to_all(mscc_comm *comm, const void *inputs, void *outputs, size_t count,
                            mscc_dtype dtype, const mscc_call_options *options) {
    return mscc_all_to_all_blocks(comm, cut(inputs, count, dtype).of, cut(outputs, count, dtype).of,
                                  dtype, options);
}
