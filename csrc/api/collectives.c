/* The collectives of mscc.h: each checks its arguments, and says what goes to and from whom. */
#include <stdlib.h>
#include <string.h>

#include "api/calls.h"
#include "base/dtypes.h"
#include "comm/arguments.h"
#include "comm/overlaps.h"
#include "comm/watchdog.h"
#include "engine/engine.h"
#include "tuning/algorithms.h"

/* A call whose request is still being built. */
typedef struct draft {
    mscc_comm *comm;
    mscc_call_options options;
    mscc_request request;
    mscc_range *send, *recv; /* by rank of the group, unless the request `is_whole` */
} draft;

static void discard(draft *call) {
    if (call->request.all_ranges) free(call->request.all_ranges);
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyser does not see the clean-up */
#define DRAFT(name) __attribute__((cleanup(discard))) draft name

mscc_status mscc_begin_call(mscc_comm *comm, const mscc_call_options *given,
                            mscc_call_options *options) {
    MSCC_TRY(mscc_comm_check(comm));
    if (comm->selector.running != 0) MSCC_TRY(mscc_check_not_in_algorithm(comm));
    return mscc_read_call_options(given, options);
}

static mscc_status begin(draft *call, mscc_comm *comm, const mscc_call_options *options,
                         mscc_operation operation, mscc_dtype dtype, mscc_reduction reduction,
                         int root) {
    /* Clearing the ranges of all possible ranks would be a tenth of a small call on the host. */
    mscc_request *request = memset(&call->request, 0, offsetof(mscc_request, invocation));
    MSCC_TRY(mscc_begin_call(comm, options, &call->options));
    MSCC_TRY(mscc_check_dtype(dtype));
    MSCC_TRY(mscc_check_reduction(dtype, reduction));
    MSCC_TRY(mscc_check_rank(comm, root, "root"));
    call->comm = comm;
    request->operation = operation;
    request->dtype = dtype;
    request->reduction = reduction;
    request->root = root;
    request->factor_at = call->options.factor_at;
    if (reduction == MSCC_PREMUL_SUM && !request->factor_at)
        MSCC_TRY(mscc_check_factor(&call->options, dtype, &request->factor));
    request->spares_output = operation == MSCC_OP_BROADCAST && root == comm->rank;
    request->is_whole = comm->internode != NULL;
    call->send = request->send;
    call->recv = request->recv;
    for (int rank = 0; rank < mscc_ranges_in(request, comm->size); rank++)
        call->send[rank] = call->recv[rank] = (mscc_range){0};
    return MSCC_OK;
}

/* Follows `begin`, for a call that lists its blocks. */
static mscc_status make_room_for_lists(draft *call) {
    mscc_comm *comm = call->comm;
    mscc_request *request = &call->request;
    if (!request->is_whole) return MSCC_OK;
    request->is_whole = false;
    request->all_ranges = calloc(2 * (size_t)comm->size, sizeof(mscc_range));
    if (!request->all_ranges) return mscc_watchdog_fail_here(comm, mscc_fail_errno("queue a call"));
    call->send = request->all_ranges;
    call->recv = request->all_ranges + comm->size;
    return MSCC_OK;
}

/* Makes `block` the range for one rank, or for all if `rank` is EVERY_RANK. */
enum { EVERY_RANK = -1 };

static mscc_status put(draft *call, mscc_range ranges[], int rank, mscc_block block,
                       const char *name) {
    mscc_range range;
    MSCC_TRY(mscc_check_block(block, call->request.dtype, name, &range));
    for (int peer = 0; peer < mscc_ranges_in(&call->request, call->comm->size); peer++) {
        if (rank == EVERY_RANK || rank == peer || call->request.is_whole) ranges[peer] = range;
    }
    return MSCC_OK;
}

static mscc_block block_of(const void *data, size_t count) {
    return (mscc_block){(void *)data, count};
}

/* A block for each rank: those of a list, or else `first` and the ones that follow it in memory. */
typedef struct blocks {
    bool listed;
    const mscc_block *list;
    mscc_block first;
} blocks;

static blocks listed(const mscc_block *list) {
    return (blocks){.listed = true, .list = list};
}

static blocks flat(const void *data, size_t count) {
    return (blocks){.first = block_of(data, count)};
}

static mscc_status put_each(draft *call, mscc_range ranges[], blocks given, const char *name) {
    if (given.listed && !given.list) return mscc_fail(MSCC_ERR_ARGUMENT, "%s is NULL", name);
    if (call->request.is_whole) { /* one block first, so that the product cannot overflow */
        MSCC_TRY(mscc_check_block(given.first, call->request.dtype, name, ranges));
        given.first.count *= (size_t)call->comm->size;
        return mscc_check_block(given.first, call->request.dtype, name, ranges);
    }
    for (int peer = 0; peer < call->comm->size; peer++) {
        MSCC_TRY(mscc_check_block(given.listed ? given.list[peer] : given.first,
                                  call->request.dtype, name, &ranges[peer]));
        call->request.uneven |= ranges[peer].bytes != ranges[0].bytes;
        given.first.data = (void *)((uintptr_t)given.first.data + ranges[peer].bytes);
    }
    return MSCC_OK;
}

mscc_status mscc_enqueue(mscc_comm *comm, const mscc_request *request,
                         const mscc_call_options *options) {
    if (options->check_only) return MSCC_OK;
    if (MSCC_RARELY(comm->timeouts.has_ephemeral) && !request->function)
        mscc_use_ephemeral_timeout(comm, false);
    return options->engine == MSCC_CUDA ? mscc_cuda_engine_submit(comm, request, options)
                                        : mscc_host_engine_submit(comm, request, options);
}

static mscc_status submit(draft *call, size_t count) {
    if (call->options.algorithm)
        return mscc_fail(MSCC_ERR_ARGUMENT, "only an mscc_collective can be given an algorithm");
    MSCC_TRY(mscc_check_overlaps(&call->request, call->comm->rank, call->comm->size));
    call->request.count = call->request.uneven ? 0 : count;
    return mscc_enqueue(call->comm, &call->request, &call->options);
}

/* For the functions whose algorithm can be chosen. */
static mscc_status choose_and_submit(draft *call, const void *input, void *output, size_t count) {
    call->request.is_flat = true;
    call->request.invocation.input = input;
    call->request.invocation.output = output;
    call->request.invocation.count = count;
    if (call->options.algorithm || call->comm->selector.function) {
        MSCC_TRY(mscc_choose_algorithm(call->comm, &call->options, &call->request));
        call->options.algorithm = NULL;
    }
    return submit(call, count);
}

static mscc_status check_own_count(const draft *call, const mscc_range *own,
                                   const mscc_range ranges[], const char *name, const char *list) {
    const int rank = call->comm->rank;
    const uint64_t size = mscc_dtype_of(call->request.dtype)->size;
    if (call->request.is_whole || own[rank].bytes == ranges[rank].bytes) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: the %s has %zu elements, but %s[%d] has %zu",
                     mscc_operation_of(call->request.operation)->name, name,
                     (size_t)(own[rank].bytes / size), list, rank,
                     (size_t)(ranges[rank].bytes / size));
}

static mscc_status check_even(const draft *call, const char *list) {
    if (!call->request.uneven) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: all %s must have the same number of elements",
                     mscc_operation_of(call->request.operation)->name, list);
}

mscc_status mscc_barrier(mscc_comm *comm, const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_BARRIER, MSCC_UINT8, MSCC_SUM, 0));
    MSCC_TRY(submit(&call, 0));
    /* A blocking barrier is a good time to free what destroyed groups left behind. */
    if (call.options.engine == MSCC_HOST && !call.options.done && !call.options.check_only)
        mscc_cuda_settle();
    return MSCC_OK;
}

mscc_status mscc_run_in_turn(mscc_comm *comm, mscc_status (*function)(void *context), void *context,
                             const mscc_call_options *given) {
    mscc_call_options options;
    MSCC_TRY(mscc_begin_call(comm, given, &options));
    if (!function) return mscc_fail(MSCC_ERR_ARGUMENT, "function is NULL");
    return mscc_enqueue(comm, &(mscc_request){.function = function, .context = context}, &options);
}

mscc_status mscc_all_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                            mscc_dtype dtype, mscc_reduction reduction,
                            const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_REDUCE, dtype, reduction, 0));
    MSCC_TRY(put(&call, call.send, EVERY_RANK, block_of(input, count), "input"));
    MSCC_TRY(put(&call, call.recv, EVERY_RANK, block_of(output, count), "output"));
    return choose_and_submit(&call, input, output, count);
}

mscc_status mscc_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                        mscc_dtype dtype, mscc_reduction reduction, int root,
                        const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_REDUCE, dtype, reduction, root));
    MSCC_TRY(put(&call, call.send, root, block_of(input, count), "input"));
    if (comm->rank == root) {
        MSCC_TRY(put(&call, call.recv, EVERY_RANK, block_of(output, count), "output"));
    }
    return submit(&call, count);
}

mscc_status mscc_broadcast(mscc_comm *comm, const void *input, void *output, size_t count,
                           mscc_dtype dtype, int root, const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_BROADCAST, dtype, MSCC_SUM, root));
    if (comm->rank == root) {
        MSCC_TRY(put(&call, call.send, EVERY_RANK, block_of(input, count), "input"));
    }
    MSCC_TRY(put(&call, call.recv, root, block_of(output, count), "output"));
    return choose_and_submit(&call, input, output, count);
}

static mscc_status reduce_scatter(mscc_comm *comm, blocks inputs, mscc_block output,
                                  mscc_dtype dtype, mscc_reduction reduction,
                                  const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_REDUCE_SCATTER, dtype, reduction, 0));
    if (inputs.listed) MSCC_TRY(make_room_for_lists(&call));
    MSCC_TRY(put_each(&call, call.send, inputs, "inputs"));
    MSCC_TRY(put(&call, call.recv, EVERY_RANK, output, "output"));
    MSCC_TRY(check_own_count(&call, call.recv, call.send, "output", "inputs"));
    if (inputs.listed) return submit(&call, output.count);
    return choose_and_submit(&call, inputs.first.data, output.data, output.count);
}

static mscc_status all_gather(mscc_comm *comm, mscc_block input, blocks outputs, mscc_dtype dtype,
                              const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_GATHER, dtype, MSCC_SUM, 0));
    if (outputs.listed) MSCC_TRY(make_room_for_lists(&call));
    MSCC_TRY(put(&call, call.send, EVERY_RANK, input, "input"));
    MSCC_TRY(put_each(&call, call.recv, outputs, "outputs"));
    MSCC_TRY(check_own_count(&call, call.send, call.recv, "input", "outputs"));
    if (outputs.listed) return submit(&call, input.count);
    return choose_and_submit(&call, input.data, outputs.first.data, input.count);
}

static mscc_status gather(mscc_comm *comm, mscc_block input, blocks outputs, mscc_dtype dtype,
                          int root, const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_GATHER, dtype, MSCC_SUM, root));
    if (outputs.listed) MSCC_TRY(make_room_for_lists(&call));
    MSCC_TRY(put(&call, call.send, root, input, "input"));
    if (comm->rank == root) {
        MSCC_TRY(put_each(&call, call.recv, outputs, "outputs"));
        MSCC_TRY(check_even(&call, "outputs"));
        MSCC_TRY(check_own_count(&call, call.send, call.recv, "input", "outputs"));
    }
    return submit(&call, input.count);
}

static mscc_status scatter(mscc_comm *comm, blocks inputs, mscc_block output, mscc_dtype dtype,
                           int root, const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_SCATTER, dtype, MSCC_SUM, root));
    if (inputs.listed) MSCC_TRY(make_room_for_lists(&call));
    MSCC_TRY(put(&call, call.recv, root, output, "output"));
    if (comm->rank == root) {
        MSCC_TRY(put_each(&call, call.send, inputs, "inputs"));
        MSCC_TRY(check_even(&call, "inputs"));
        MSCC_TRY(check_own_count(&call, call.recv, call.send, "output", "inputs"));
    }
    return submit(&call, output.count);
}

static mscc_status all_to_all(mscc_comm *comm, blocks inputs, blocks outputs, mscc_dtype dtype,
                              const mscc_call_options *options) {
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, MSCC_OP_ALL_TO_ALL, dtype, MSCC_SUM, 0));
    if (inputs.listed) MSCC_TRY(make_room_for_lists(&call));
    MSCC_TRY(put_each(&call, call.send, inputs, "inputs"));
    MSCC_TRY(put_each(&call, call.recv, outputs, "outputs"));
    MSCC_TRY(check_own_count(&call, call.send, call.recv, "input for this rank", "outputs"));
    call.request.uneven = true; /* other ranks' blocks may differ in size */
    return submit(&call, 0);
}

mscc_status mscc_reduce_scatter(mscc_comm *comm, const void *inputs, void *output, size_t count,
                                mscc_dtype dtype, mscc_reduction reduction,
                                const mscc_call_options *options) {
    return reduce_scatter(comm, flat(inputs, count), block_of(output, count), dtype, reduction,
                          options);
}

mscc_status mscc_all_gather(mscc_comm *comm, const void *input, void *outputs, size_t count,
                            mscc_dtype dtype, const mscc_call_options *options) {
    return all_gather(comm, block_of(input, count), flat(outputs, count), dtype, options);
}

mscc_status mscc_gather(mscc_comm *comm, const void *input, void *outputs, size_t count,
                        mscc_dtype dtype, int root, const mscc_call_options *options) {
    return gather(comm, block_of(input, count), flat(outputs, count), dtype, root, options);
}

mscc_status mscc_scatter(mscc_comm *comm, const void *inputs, void *output, size_t count,
                         mscc_dtype dtype, int root, const mscc_call_options *options) {
    return scatter(comm, flat(inputs, count), block_of(output, count), dtype, root, options);
}

mscc_status mscc_all_to_all(mscc_comm *comm, const void *inputs, void *outputs, size_t count,
                            mscc_dtype dtype, const mscc_call_options *options) {
    return all_to_all(comm, flat(inputs, count), flat(outputs, count), dtype, options);
}

mscc_status mscc_reduce_scatter_blocks(mscc_comm *comm, const mscc_block *inputs, mscc_block output,
                                       mscc_dtype dtype, mscc_reduction reduction,
                                       const mscc_call_options *options) {
    return reduce_scatter(comm, listed(inputs), output, dtype, reduction, options);
}

mscc_status mscc_all_gather_blocks(mscc_comm *comm, mscc_block input, const mscc_block *outputs,
                                   mscc_dtype dtype, const mscc_call_options *options) {
    return all_gather(comm, input, listed(outputs), dtype, options);
}

mscc_status mscc_gather_blocks(mscc_comm *comm, mscc_block input, const mscc_block *outputs,
                               mscc_dtype dtype, int root, const mscc_call_options *options) {
    return gather(comm, input, listed(outputs), dtype, root, options);
}

mscc_status mscc_scatter_blocks(mscc_comm *comm, const mscc_block *inputs, mscc_block output,
                                mscc_dtype dtype, int root, const mscc_call_options *options) {
    return scatter(comm, listed(inputs), output, dtype, root, options);
}

mscc_status mscc_all_to_all_blocks(mscc_comm *comm, const mscc_block *inputs,
                                   const mscc_block *outputs, mscc_dtype dtype,
                                   const mscc_call_options *options) {
    return all_to_all(comm, listed(inputs), listed(outputs), dtype, options);
}

/* Broadcasts are an uneven all-gather, and reduces an uneven reduce-scatter. */
mscc_status mscc_merge_roots(mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                             const mscc_call_options *options) {
    const bool gathers = calls->collective == MSCC_BROADCAST;
    DRAFT(call);
    MSCC_TRY(begin(&call, comm, options, gathers ? MSCC_OP_ALL_GATHER : MSCC_OP_REDUCE_SCATTER,
                   calls->dtype, calls->reduction, 0));
    MSCC_TRY(make_room_for_lists(&call));
    for (const mscc_grouped_call *one = calls; one < calls + count; one++) {
        const mscc_block input = block_of(one->input, one->count),
                         output = block_of(one->output, one->count);
        MSCC_TRY(put(&call, gathers ? call.recv : call.send, one->root, gathers ? output : input,
                     "a buffer"));
        if (one->root != comm->rank) continue;
        call.request.spares_output = gathers;
        MSCC_TRY(put(&call, gathers ? call.send : call.recv, EVERY_RANK, gathers ? input : output,
                     "a buffer"));
    }
    const mscc_range *by_root = gathers ? call.recv : call.send;
    for (int root = 0; root < comm->size; root++)
        call.request.uneven |= by_root[root].bytes != by_root[0].bytes;
    return submit(&call, calls->count);
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */
