/* The entry points of mscc_moe.h check their arguments. csrc/moe/ does the rest. */
#include "moe/moe.h"

#include "api/calls.h"
#include "base/dtypes.h"
#include "base/system.h"
#include "comm/arguments.h"
#include "comm/overlaps.h"

static mscc_status read_job(const mscc_moe_rows *rows, const mscc_moe_routing *routing,
                            bool combines, mscc_moe_job *job) {
    *job = (mscc_moe_job){.kind = combines  ? MSCC_COMBINE
                                  : routing ? MSCC_DISPATCH
                                            : MSCC_DISPATCH_AGAIN};
    if (!rows) return mscc_fail_null("rows");
    MSCC_TRY(mscc_read_struct(&job->rows, sizeof job->rows, rows, "mscc_moe_rows"));
    MSCC_TRY(mscc_check_dtype(job->rows.dtype));
    if (!routing) return MSCC_OK;
    return mscc_read_struct(&job->routing, sizeof job->routing, routing, "mscc_moe_routing");
}

static mscc_status check_size(const char *call, const char *name, size_t size, size_t least,
                              size_t most) {
    if (size >= least && size <= most) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s is %zu; it must be from %zu to %zu", call, name,
                     size, least, most);
}

static mscc_status check_rows(const mscc_comm *comm, const mscc_moe_job *job, const char *call) {
    /* So that pieces, and the words of all routes, can be counted in 32 bits. */
    const size_t most = (1 << MSCC_MOE_SIZE_BITS) - 1, most_block_bytes = 1ull << 38;
    const mscc_moe_rows *rows = &job->rows;
    MSCC_TRY(check_size(call, "hidden", rows->hidden, 1, most));
    const size_t row_bytes = rows->hidden * mscc_dtype_of(rows->dtype)->size;
    MSCC_TRY(check_size(call, "max_tokens", rows->max_tokens, 1,
                        MSCC_MIN_OF(most, most_block_bytes / row_bytes)));
    MSCC_TRY(check_size(call, "contents", rows->contents, 0, MSCC_MOE_SCALE_GRADIENTS));
    if (rows->token_count > rows->max_tokens)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: rank %d has %zu tokens, but max_tokens is %zu",
                         call, mscc_own_global_rank(comm), rows->token_count, rows->max_tokens);
    if (job->kind != MSCC_COMBINE || mscc_is_plain_float(rows->dtype)) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: dtype is %s; it must be float16, bfloat16 or float32",
                     call, mscc_dtype_of(rows->dtype)->name);
}

static mscc_status check_routing(const mscc_comm *comm, const mscc_moe_routing *routing,
                                 const char *call) {
    MSCC_TRY(check_size(call, "experts", routing->experts, 1, (1 << MSCC_EXPERTS_BITS) - 1));
    MSCC_TRY(check_size(call, "top_k", routing->top_k, 1, (1 << MSCC_TOP_K_BITS) - 1));
    MSCC_TRY(check_size(call, "the size of a token's scales, in bytes,", routing->scale_bytes, 0,
                        MSCC_MOST_SCALE_BYTES));
    MSCC_TRY(mscc_check_dtype(routing->scale_dtype));
    if (routing->experts % (size_t)comm->size != 0)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %zu experts do not divide among %d ranks", call,
                         routing->experts, comm->size);
    if (routing->id_dtype == MSCC_INT32 || routing->id_dtype == MSCC_INT64) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: id_dtype must be MSCC_INT32 or MSCC_INT64", call);
}

static size_t workspace_bytes(const mscc_comm *comm, const mscc_moe_job *job) {
    return comm->internode ? mscc_moe_workspace_for((uint64_t)comm->size, job) : 0;
}

typedef struct buffer {
    const char *name;
    const void *at;
    uint64_t bytes;
    size_t alignment;
    bool is_written;
} buffer;

static mscc_status check_buffers(const mscc_comm *comm, const mscc_moe_job *job, const char *call) {
    const mscc_moe_rows *rows = &job->rows;
    const mscc_moe_routing *routing = &job->routing;
    const bool combines = job->kind == MSCC_COMBINE, routes = job->kind == MSCC_DISPATCH;
    const uint64_t own = rows->token_count, all = (uint64_t)comm->size * rows->max_tokens;
    const uint64_t row = rows->hidden * mscc_dtype_of(rows->dtype)->size;
    const size_t id = mscc_dtype_of(routing->id_dtype)->size, top_k = routing->top_k;
    const buffer buffers[] = {
        {"input", rows->input, (combines ? all : own) * row, 1, false},
        {"output", rows->output, (combines ? own : all) * row, 1, true},
        {"routes", rows->routes, mscc_moe_routes_bytes(comm, rows->max_tokens), 8, routes},
        {"workspace", rows->workspace, workspace_bytes(comm, job), 8, true},
        {"expert_ids", routing->expert_ids, own * top_k * id, id, false},
        {"weights", routing->weights, own * top_k * sizeof(float), sizeof(float), false},
        {"scales", routing->scales, own * routing->scale_bytes, 1, false},
        {"got_expert_ids", routing->got_expert_ids, all * top_k * id, id, true},
        {"got_weights", routing->got_weights, all * top_k * sizeof(float), sizeof(float), true},
        {"got_scales", routing->got_scales, all * routing->scale_bytes, 1, true},
        {"got_counts", routing->got_counts, routes ? (uint64_t)comm->size * sizeof(int32_t) : 0,
         sizeof(int32_t), true},
    };
    for (const buffer *one = buffers; one < buffers + MSCC_COUNT(buffers); one++) {
        if (one->bytes == 0) continue;
        if (!one->at) return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s is NULL", call, one->name);
        if ((uintptr_t)one->at % one->alignment != 0)
            return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s does not start at a multiple of %zu bytes",
                             call, one->name, one->alignment);
        for (const buffer *other = buffers; other < one; other++) {
            if ((one->is_written || other->is_written) &&
                mscc_overlap((mscc_range){(char *)one->at, one->bytes},
                             (mscc_range){(char *)other->at, other->bytes})) {
                return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s overlaps %s", call, other->name,
                                 one->name);
            }
        }
    }
    return MSCC_OK;
}

static mscc_status submit(mscc_comm *comm, mscc_operation operation, const mscc_moe_rows *rows,
                          const mscc_moe_routing *routing, const mscc_call_options *given) {
    const char *call = mscc_operation_of(operation)->name;
    mscc_call_options options;
    mscc_moe_job job;
    MSCC_TRY(mscc_begin_call(comm, given, &options));
    if (options.algorithm)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s cannot be given an algorithm", call);
    MSCC_TRY(read_job(rows, routing, operation == MSCC_OP_COMBINE, &job));
    MSCC_TRY(check_rows(comm, &job, call));
    if (routing) MSCC_TRY(check_routing(comm, &job.routing, call));
    MSCC_TRY(check_buffers(comm, &job, call));
    const mscc_moe_sizes sizes = {job.rows.max_tokens,
                                  job.rows.hidden,
                                  job.routing.experts,
                                  job.routing.top_k,
                                  job.routing.scale_bytes,
                                  job.routing.scale_bytes != 0 ? job.routing.scale_dtype : 0,
                                  job.kind == MSCC_COMBINE ? job.rows.contents : 0};
    const mscc_request request = {
        .operation = operation,
        .dtype = job.rows.dtype,
        .steps = comm->internode ? mscc_moe_over_nodes : mscc_moe_within_node,
        .payload = &job,
        .payload_bytes = sizeof job,
        .fused = mscc_moe_signature(operation, job.rows.dtype, sizes)};
    return mscc_enqueue(comm, &request, &options);
}

size_t mscc_moe_routes_bytes(const mscc_comm *comm, size_t max_tokens) {
    return comm ? 2 * (size_t)comm->size * mscc_route_words(max_tokens) * sizeof(mscc_route_word)
                : 0;
}

size_t mscc_moe_workspace_bytes(const mscc_comm *comm, const mscc_moe_rows *rows,
                                const mscc_moe_routing *routing) {
    mscc_moe_job job;
    return comm && read_job(rows, routing, false, &job) == MSCC_OK ? workspace_bytes(comm, &job)
                                                                   : 0;
}

mscc_status mscc_moe_dispatch(mscc_comm *comm, const mscc_moe_rows *rows,
                              const mscc_moe_routing *routing, const mscc_call_options *options) {
    return submit(comm, MSCC_OP_DISPATCH, rows, routing, options);
}

mscc_status mscc_moe_combine(mscc_comm *comm, const mscc_moe_rows *rows,
                             const mscc_call_options *options) {
    return submit(comm, MSCC_OP_COMBINE, rows, NULL, options);
}
