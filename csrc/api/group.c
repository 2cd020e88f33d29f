/* mscc_group: cuts a list of collectives into launches. */
#include <stdlib.h>
#include <string.h>

#include "api/calls.h"
#include "engine/engine.h"
#include "fused/fused.h"

static mscc_status make_one(mscc_comm *comm, const mscc_grouped_call *call,
                            const mscc_call_options *options) {
    const void *in = call->input;
    void *out = call->output;
    switch (call->collective) {
        case MSCC_ALL_REDUCE:
            return mscc_all_reduce(comm, in, out, call->count, call->dtype, call->reduction,
                                   options);
        case MSCC_REDUCE_TO_ROOT:
            return mscc_reduce(comm, in, out, call->count, call->dtype, call->reduction, call->root,
                               options);
        case MSCC_BROADCAST:
            return mscc_broadcast(comm, in, out, call->count, call->dtype, call->root, options);
        case MSCC_REDUCE_SCATTER:
            return mscc_reduce_scatter(comm, in, out, call->count, call->dtype, call->reduction,
                                       options);
        case MSCC_ALL_GATHER:
            return mscc_all_gather(comm, in, out, call->count, call->dtype, options);
    }
    return mscc_fail(MSCC_ERR_ARGUMENT, "collective is %d, which is no mscc_collective",
                     (int)call->collective);
}

/* How many calls from the first on differ only in their buffers, counts and roots, and have no root
 * twice. */
static size_t with_other_roots(const mscc_grouped_call *calls, size_t count) {
    size_t length = 1;
    for (; mscc_operation_of(calls->collective)->rooted && length < count; length++) {
        const mscc_grouped_call *next = &calls[length];
        if (next->collective != calls->collective || next->dtype != calls->dtype ||
            next->reduction != calls->reduction)
            break;
        for (const mscc_grouped_call *earlier = calls; earlier < next; earlier++) {
            if (earlier->root == next->root) return length;
        }
    }
    return length;
}

/* How many calls from the first on go into one group kernel. Calls with other roots stay together.
 * `context` is NULL where there is no such kernel. */
static size_t small_ones(const mscc_select_context *context, const mscc_grouped_call *calls,
                         size_t count) {
    size_t taken = 0;
    for (uint64_t room = 0; context && taken < count;) {
        const size_t end = taken + with_other_roots(calls + taken, count - taken);
        for (size_t i = taken; i < end; i++) {
            room += mscc_room_of_member(&calls[i]);
            if (!mscc_is_small_member(context, &calls[i]) || i >= MSCC_MOST_MEMBERS ||
                room > mscc_room_for_members(context))
                return taken;
        }
        taken = end;
    }
    return taken;
}

/* Merged, they would run at the same time. Inputs that overlap count too, since then ranks that
 * pass the same buffers all come to the same answer. Any others get a mismatch, and no wrong
 * result. */
static bool share_memory(const mscc_comm *comm, const mscc_grouped_call *calls, size_t count) {
    for (const mscc_grouped_call *one = calls; one < calls + count; one++) {
        for (const mscc_grouped_call *other = calls; other < one; other++) {
            if (mscc_are_dependent(comm, one, other) ||
                mscc_overlap(mscc_input_of(comm, one), mscc_input_of(comm, other)))
                return true;
        }
    }
    return false;
}

static mscc_status launch_roots(mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                                const mscc_call_options *earlier, const mscc_call_options *last) {
    if (count > 1 && !comm->selector.function && !share_memory(comm, calls, count))
        return mscc_merge_roots(comm, calls, count, last);
    for (size_t i = 0; i + 1 < count; i++) MSCC_TRY(make_one(comm, &calls[i], earlier));
    return make_one(comm, &calls[count - 1], last);
}

static void ignore(void *context, mscc_status status) {
    (void)context, (void)status;
}

/* A failure is final, so the last launch reports any. */
static mscc_status launch_all(mscc_comm *comm, const mscc_select_context *context,
                              const mscc_grouped_call *calls, size_t count,
                              const mscc_call_options *last) {
    mscc_call_options earlier = *last;
    earlier.done = last->done ? ignore : NULL;
    for (size_t length; count != 0; calls += length, count -= length) {
        const size_t small = small_ones(context, calls, count);
        length = small > 1 ? small : with_other_roots(calls, count);
        const mscc_call_options *options = length == count ? last : &earlier;
        if (small > 1) {
            mscc_group_table table;
            const mscc_request request = mscc_merge_members(comm, calls, length, &table);
            MSCC_TRY(mscc_enqueue(comm, &request, options));
        } else {
            MSCC_TRY(launch_roots(comm, calls, length, &earlier, options));
        }
    }
    return MSCC_OK;
}

/* A selector is asked in each call, so with one nothing is merged. */
static mscc_status run(mscc_comm *comm, mscc_grouped_call *calls, size_t count,
                       const mscc_call_options *options) {
    mscc_call_options checking = *options;
    checking.check_only = 1;
    for (mscc_grouped_call *call = calls; call < calls + count; call++) {
        const mscc_operation_info *operation = mscc_operation_of(call->collective);
        if (!operation->reduces) call->reduction = MSCC_SUM;
        if (!operation->rooted) call->root = 0;
        MSCC_TRY(make_one(comm, call, &checking));
    }
    if (options->check_only) return MSCC_OK;
    const mscc_select_context *context = NULL;
    if (!comm->internode && !comm->selector.function)
        MSCC_TRY(mscc_context_of(comm, mscc_device_of(options), &context));
    return launch_all(comm, context, calls, count, options);
}

mscc_status mscc_group(mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                       const mscc_call_options *given) {
    mscc_call_options options;
    MSCC_TRY(mscc_begin_call(comm, given, &options));
    if (options.algorithm)
        return mscc_fail(MSCC_ERR_ARGUMENT, "a group cannot be given an algorithm");
    if (count == 0) {
        if (options.done && !options.check_only) options.done(options.context, MSCC_OK);
        return MSCC_OK;
    }
    if (!calls) return mscc_fail_null("calls");
    mscc_grouped_call *copy = calloc(count, sizeof *copy);
    if (!copy) return mscc_fail_errno("queue a group");
    const mscc_status status =
        run(comm, memcpy(copy, calls, count * sizeof *copy), count, &options);
    free(copy);
    return status;
}
