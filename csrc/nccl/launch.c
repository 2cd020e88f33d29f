#include "nccl/launch.h"

#include <stdlib.h>

static bool is_transfer(const nccl_call *call) {
    return call->operation == NCCL_SEND || call->operation == NCCL_RECV;
}

static mscc_call_options options_for(const nccl_call *call, void *stream) {
    return (mscc_call_options){.struct_size = sizeof(mscc_call_options),
                               .engine = MSCC_CUDA,
                               .stream = stream,
                               .device = call->comm->device,
                               .factor_at = call->factor.at,
                               .factor_on_host = call->factor.factor};
}

/* The library's all-to-all cannot work in place, but a batch can. */
static mscc_status swap_in_place(const nccl_call *call, const mscc_call_options *options) {
    const size_t count = 2 * (size_t)call->comm->size;
    mscc_transfer *batch = malloc(count * sizeof *batch);
    if (!batch) {
        mscc_set_last_error("cannot allocate memory; free some");
        return MSCC_ERR_SYSTEM;
    }
    for (size_t i = 0; i < count; i++) {
        char *block = (char *)call->output + i / 2 * call->count * call->element_bytes;
        batch[i] = (mscc_transfer){.block = {block, call->count},
                                   .dtype = call->dtype,
                                   .direction = i % 2 ? MSCC_SEND : MSCC_RECV,
                                   .peer = (int)(i / 2)};
    }
    const mscc_status status = mscc_batch(call->comm->core, batch, count, options);
    free(batch);
    return status;
}

static mscc_status submit(const nccl_call *call, const mscc_call_options *options) {
    mscc_comm *core = call->comm->core;
    const void *in = call->input;
    void *out = call->output;
    const size_t count = call->count;
    const mscc_dtype dtype = call->dtype;
    switch (call->operation) {
        case NCCL_ALL_REDUCE:
            return mscc_all_reduce(core, in, out, count, dtype, call->reduction, options);
        case NCCL_REDUCE:
            return mscc_reduce(core, in, out, count, dtype, call->reduction, call->rank, options);
        case NCCL_REDUCE_SCATTER:
            return mscc_reduce_scatter(core, in, out, count, dtype, call->reduction, options);
        case NCCL_BROADCAST:
            return mscc_broadcast(core, in, out, count, dtype, call->rank, options);
        case NCCL_ALL_GATHER: return mscc_all_gather(core, in, out, count, dtype, options);
        case NCCL_ALL_TO_ALL:
            if (in == out && count != 0) return swap_in_place(call, options);
            return mscc_all_to_all(core, in, out, count, dtype, options);
        case NCCL_GATHER: return mscc_gather(core, in, out, count, dtype, call->rank, options);
        case NCCL_SCATTER: return mscc_scatter(core, in, out, count, dtype, call->rank, options);
        case NCCL_SEND: return mscc_send(core, in, count, dtype, call->rank, options);
        default: return mscc_recv(core, out, count, dtype, call->rank, options);
    }
}

ncclResult_t nccl_check(const nccl_call *call) {
    mscc_call_options options = options_for(call, call->stream);
    options.check_only = 1;
    return nccl_comm_result(call->comm, submit(call, &options));
}

static ncclResult_t launch_one(const nccl_call *call, void *stream) {
    const mscc_call_options options = options_for(call, stream);
    return nccl_comm_result(call->comm, submit(call, &options));
}

/* A communicator's calls all go to the stream of its first. */
static const nccl_call *leader_of(const nccl_call *calls, const nccl_call *call) {
    while (calls->comm != call->comm) calls++;
    return calls;
}

/* Its other streams come `before` them, or else wait for them. */
static ncclResult_t tie_streams(const nccl_call *calls, size_t count, bool before) {
    for (const nccl_call *call = calls; call < calls + count; call++) {
        const nccl_call *leader = leader_of(calls, call), *first = leader;
        while (first->comm != call->comm || first->stream != call->stream) first++;
        if (first != call || call == leader) continue;
        NCCL_TRY(nccl_result_of(mscc_stream_wait(call->comm->device,
                                                 before ? leader->stream : call->stream,
                                                 before ? call->stream : leader->stream)));
    }
    return ncclSuccess;
}

static ncclResult_t launch_batch(const nccl_call *leader, const nccl_call *end,
                                 mscc_transfer *batch, bool check_only) {
    size_t count = 0;
    for (const nccl_call *call = leader; call < end; call++) {
        if (call->comm != leader->comm || !is_transfer(call)) continue;
        const bool sends = call->operation == NCCL_SEND;
        batch[count++] =
            (mscc_transfer){.block = {sends ? (void *)call->input : call->output, call->count},
                            .dtype = call->dtype,
                            .direction = sends ? MSCC_SEND : MSCC_RECV,
                            .peer = call->rank};
    }
    if (count == 0) return ncclSuccess;
    mscc_call_options options = options_for(leader, leader->stream);
    options.check_only = check_only;
    return nccl_comm_result(leader->comm, mscc_batch(leader->comm->core, batch, count, &options));
}

static bool is_last_of_comm(const nccl_call *call, const nccl_call *end) {
    const nccl_call *later = call + 1;
    while (later < end && later->comm != call->comm) later++;
    return later == end;
}

/* A call's place among those for its GPU. */
typedef struct turn {
    size_t number;
    const nccl_call *call;
} turn;

static int compare_turns(const void *first, const void *second) {
    const turn *one = first, *other = second;
    if (one->number != other->number) return one->number < other->number ? -1 : 1;
    return (one->call > other->call) - (one->call < other->call);
}

/* GPUs take turns. Otherwise one's kernels could fill its queue, and block this thread, while they
 * wait for those that it has yet to launch on another. */
static void deal_turns(const nccl_call *calls, size_t count, turn *turns) {
    for (size_t i = 0; i < count; i++) {
        size_t earlier = i;
        while (earlier > 0 && calls[earlier - 1].comm->device != calls[i].comm->device) earlier--;
        turns[i] = (turn){earlier == 0 ? 0 : turns[earlier - 1].number + 1, &calls[i]};
    }
    qsort(turns, count, sizeof *turns, compare_turns);
}

static ncclResult_t launch_all(const nccl_call *calls, size_t count, mscc_transfer *batch,
                               turn *turns) {
    const nccl_call *end = calls + count;
    for (const nccl_call *call = calls; call < end; call++) { /* outputs may overlap each other */
        if (call == leader_of(calls, call)) NCCL_TRY(launch_batch(call, end, batch, true));
    }
    NCCL_TRY(tie_streams(calls, count, true));
    deal_turns(calls, count, turns);
    for (size_t i = 0; i < count; i++) {
        const nccl_call *call = turns[i].call, *leader = leader_of(calls, call);
        if (!is_transfer(call)) NCCL_TRY(launch_one(call, leader->stream));
        if (is_last_of_comm(call, end)) NCCL_TRY(launch_batch(leader, end, batch, false));
    }
    return tie_streams(calls, count, false);
}

ncclResult_t nccl_launch(const nccl_call *calls, size_t count) {
    if (count <= 1) return count == 0 ? ncclSuccess : launch_one(calls, calls->stream);
    mscc_transfer *batch = malloc(count * sizeof *batch);
    turn *turns = malloc(count * sizeof *turns);
    const ncclResult_t result =
        batch && turns ? launch_all(calls, count, batch, turns) : nccl_fail_memory();
    free(batch);
    free(turns);
    return result;
}
