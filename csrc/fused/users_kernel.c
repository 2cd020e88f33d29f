/* Launches a user's kernel that begins with the prologue of kernels/fused/prologue.h. */
#include "base/dtypes.h"
#include "base/system.h"
#include "fused/fused.h"
#include "select/selection.h"

mscc_status mscc_users_kernel_steps(const mscc_runner *runner, const mscc_request *request) {
    enum { LEAST_TILE = 4 << 10, MOST_ARGUMENT_BYTES = 4096 };
    const mscc_collective_kernel *kernel = request->payload;
    const mscc_select_context *context = runner->context;
    const uint64_t row_bytes = kernel->row_count * mscc_dtype_of(kernel->dtype)->size;
    const mscc_request sum =
        mscc_step_request(runner->comm, request, MSCC_OP_ALL_REDUCE, request->dtype, kernel->input,
                          (void *)kernel->input, kernel->count);

    /* A kernel of another layout may take a longer handle. */
    union {
        mscc_collective_handle handle;
        char room[MOST_ARGUMENT_BYTES];
    } first = {{.layout = MSCC_LAYOUT_VERSION, .status_block = &context->control->status_block}};
    mscc_call *call = &first.handle.call;
    mscc_describe_reading(context, &sum, mscc_select_uneven(context, MSCC_OP_ALL_TO_ALL).algo,
                          call);
    /* Its blocks may be large, so none waits for room behind a pre-barrier kernel. */
    uint64_t teams = MSCC_MIN_OF((uint64_t)context->grid.waiting, call->longest / LEAST_TILE + 1);
    if (request->blocks != 0) teams = MSCC_MIN_OF(teams, (uint64_t)request->blocks);
    mscc_cut_rows(row_bytes, context->layout.staging_slot / row_bytes, (uint32_t)teams, call);

    void *arguments[1 + MSCC_MOST_ARGUMENTS] = {&first};
    for (uint32_t i = 0; i < kernel->argument_count; i++) arguments[1 + i] = kernel->arguments[i];
    return runner->launch_users(runner->engine, kernel, &first.handle, arguments);
}
