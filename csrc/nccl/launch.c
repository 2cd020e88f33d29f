/* Hands calls to the library. */
#include <stdlib.h>

#include "nccl/group.h"

static mscc_call_options options_for(const nccl_call *call, void *stream) {
    return (mscc_call_options){.struct_size = sizeof(mscc_call_options),
                               .engine = MSCC_CUDA,
                               .stream = stream,
                               .device = call->comm->device,
                               .factor_at = call->factor.at,
                               .factor_on_host = call->factor.factor};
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
        case NCCL_ALL_TO_ALL: return mscc_all_to_all(core, in, out, count, dtype, options);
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

/* 0 for a call that mscc_group cannot take. That has one factor for all its calls. */
static mscc_collective grouped_as(const nccl_call *call) {
    static const mscc_collective collectives[NCCL_RECV + 1] = {
        [NCCL_ALL_REDUCE] = MSCC_ALL_REDUCE,
        [NCCL_REDUCE] = MSCC_REDUCE_TO_ROOT,
        [NCCL_REDUCE_SCATTER] = MSCC_REDUCE_SCATTER,
        [NCCL_BROADCAST] = MSCC_BROADCAST,
        [NCCL_ALL_GATHER] = MSCC_ALL_GATHER};
    return call->reduction == MSCC_PREMUL_SUM ? 0 : collectives[call->operation];
}

/* A call of a group, and its position in the launch order. */
typedef struct entry {
    const nccl_call *call;
    uint64_t hash;             /* of its communicator */
    size_t turn;               /* how many go to its GPU before it */
    const struct entry *first; /* its communicator's first call, whose stream all use */
    bool is_last;
    size_t
        in_run; /* its number, from 1, among neighbouring collectives that go as one mscc_group */
    bool ends_run;
} entry;

#define COMPARE(one, other) (((one) > (other)) - ((one) < (other)))

/* Ranks may list their communicators in any order, and one's kernel may hold up the next one's. So
 * all ranks launch them in the order of their hashes, as NCCL does. */
static int compare_comms(const void *first, const void *second) {
    const entry *one = first, *other = second;
    if (one->hash != other->hash) return COMPARE(one->hash, other->hash);
    const int by_rank = COMPARE(one->call->comm->rank, other->call->comm->rank);
    return by_rank != 0 ? by_rank : COMPARE(one->call, other->call);
}

/* Launches go round the GPUs. Otherwise one's kernels could fill its queue, and block this thread,
 * while they wait for those that it has yet to launch on another. */
static int compare_turns(const void *first, const void *second) {
    const entry *one = *(const entry *const *)first, *other = *(const entry *const *)second;
    return one->turn != other->turn ? COMPARE(one->turn, other->turn) : COMPARE(one, other);
}

/* The most calls of one mscc_group. A thread that drives several GPUs must not fill one's queue. */
enum { MOST_GROUPED = 128 };

static void find_runs(entry *entries, size_t count) {
    entry *latest = NULL;
    for (entry *one = entries; one < entries + count; one++) {
        if (nccl_is_transfer(one->call)) continue;
        const bool joins = grouped_as(one->call) != 0 && latest && latest->first == one->first &&
                           latest->in_run < MOST_GROUPED;
        if (joins) latest->ends_run = false;
        one->in_run = joins ? latest->in_run + 1 : 1;
        one->ends_run = true;
        latest = grouped_as(one->call) != 0 ? one : NULL;
    }
}

static void put_in_order(const nccl_call *calls, size_t count, entry *entries,
                         const entry **turns) {
    enum { GPUS = 64 };
    size_t taken[GPUS] = {0};
    for (size_t i = 0; i < count; i++)
        entries[i] = (entry){.call = &calls[i], .hash = mscc_comm_hash(calls[i].comm->core)};
    qsort(entries, count, sizeof *entries, compare_comms);
    for (entry *one = entries; one < entries + count; one++) {
        const nccl_comm *comm = one->call->comm;
        one->first = one > entries && one[-1].call->comm == comm ? one[-1].first : one;
        one->is_last = one + 1 == entries + count || one[1].call->comm != comm;
        one->turn = taken[comm->device % GPUS]++;
        turns[one - entries] = one;
    }
    find_runs(entries, count);
    qsort((void *)turns, count, sizeof(const entry *), compare_turns);
}

/* A communicator's other streams come `before` its calls, or else wait for them. */
static ncclResult_t tie_streams(const entry *entries, size_t count, bool before) {
    for (const entry *one = entries; one < entries + count; one++) {
        void *own = one->call->stream, *shared = one->first->call->stream;
        if (own == shared || own == one[-1].call->stream) continue;
        NCCL_TRY(nccl_result_of(mscc_stream_wait(one->call->comm->device, before ? shared : own,
                                                 before ? own : shared)));
    }
    return ncclSuccess;
}

/* All sends and receives of the communicator whose last call this is. */
static ncclResult_t launch_batch(const entry *last, mscc_transfer *batch, bool check_only) {
    const nccl_call *leader = last->first->call;
    size_t count = 0;
    for (const entry *one = last->first; one <= last; one++) {
        const nccl_call *call = one->call;
        const bool sends = call->operation == NCCL_SEND;
        if (!nccl_is_transfer(call)) continue;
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

/* Launches the collective of `one` together with those before it, or leaves it to a later one.
 * Transfers in between do not count, since ranks may have listed those differently. */
static ncclResult_t launch_collectives(const entry *one) {
    void *stream = one->first->call->stream;
    if (nccl_is_transfer(one->call)) return ncclSuccess;
    if (grouped_as(one->call) == 0) return launch_one(one->call, stream);
    if (!one->ends_run) return ncclSuccess;
    mscc_grouped_call calls[MOST_GROUPED];
    for (size_t left = one->in_run, back = 0; left != 0; back++) {
        const nccl_call *call = (one - back)->call;
        if (nccl_is_transfer(call)) continue;
        calls[--left] =
            (mscc_grouped_call){grouped_as(call), call->input,     call->output, call->count,
                                call->dtype,      call->reduction, call->rank};
    }
    const mscc_call_options options = options_for(one->call, stream);
    return nccl_comm_result(one->call->comm,
                            mscc_group(one->call->comm->core, calls, one->in_run, &options));
}

/* A kernel that has been launched on one GPU may wait for a transfer that is still to connect. */
static ncclResult_t connect_transfer(const nccl_call *call) {
    if (!nccl_is_transfer(call)) return ncclSuccess;
    const mscc_direction direction = call->operation == NCCL_SEND ? MSCC_SEND : MSCC_RECV;
    return nccl_comm_result(
        call->comm, mscc_comm_connect(call->comm->core, call->comm->device, call->rank, direction));
}

static ncclResult_t launch_all(const entry *entries, const entry **turns, size_t count,
                               mscc_transfer *batch) {
    for (const entry *one = entries; one < entries + count; one++) {
        if (one->is_last) NCCL_TRY(launch_batch(one, batch, true)); /* outputs may overlap */
    }
    for (const entry *one = entries; one < entries + count; one++)
        NCCL_TRY(connect_transfer(one->call));
    NCCL_TRY(tie_streams(entries, count, true));
    for (size_t i = 0; i < count; i++) {
        const entry *one = turns[i];
        NCCL_TRY(launch_collectives(one));
        if (one->is_last) NCCL_TRY(launch_batch(one, batch, false));
    }
    return tie_streams(entries, count, false);
}

ncclResult_t nccl_launch(const nccl_call *calls, size_t count) {
    if (count <= 1) return count == 0 ? ncclSuccess : launch_one(calls, calls->stream);
    mscc_transfer *batch = malloc(count * sizeof *batch);
    entry *entries = malloc(count * sizeof *entries);
    const entry **turns = (const entry **)malloc(count * sizeof(const entry *));
    const bool has_room = batch && entries && turns;
    if (has_room) put_in_order(calls, count, entries, turns);
    const ncclResult_t result =
        has_room ? launch_all(entries, turns, count, batch) : nccl_fail_memory();
    free(batch);
    free(entries);
    free((void *)turns);
    return result;
}
