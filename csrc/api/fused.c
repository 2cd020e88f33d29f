/* The entry points of the fused operators check their arguments. csrc/fused/ does the rest. */
#include <math.h>
#include <string.h>

#include "api/calls.h"
#include "base/dtypes.h"
#include "base/system.h"
#include "comm/arguments.h"
#include "comm/overlaps.h"
#include "fused/fused.h"
#include "kernels/prims/floats.h"
#include "kernels/prims/team.h"

static mscc_status begin(mscc_comm *comm, const mscc_call_options *given,
                         mscc_call_options *options) {
    MSCC_TRY(mscc_begin_call(comm, given, options));
    if (!options->algorithm) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "a fused operator cannot be given an algorithm");
}

/* ---- The norm -------------------------------------------------------------------------------- */

static mscc_status check_numbers(const mscc_comm *comm, const mscc_rms_norm *norm,
                                 const char *name) {
    if ((unsigned)norm->sharding > MSCC_GATHERED_ROWS)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: sharding is %d, which is no mscc_norm_sharding",
                         name, (int)norm->sharding);
    if (!mscc_is_plain_float(norm->dtype))
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s: input has dtype %s; it must be float16, bfloat16 or float32", name,
                         mscc_dtype_of(norm->dtype)->name);
    if (norm->weight_dtype != norm->dtype && norm->weight_dtype != MSCC_FLOAT32)
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s: weight has dtype %s; it must have the input's, or float32", name,
                         mscc_dtype_of(norm->weight_dtype)->name);
    if (norm->width == 0 || norm->width > MSCC_LARGEST_COUNT / MSCC_MAX_OF(norm->rows, (size_t)1))
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s: input has %zu rows of width %zu, which is out of range", name,
                         norm->rows, norm->width);
    if (norm->sharding != MSCC_ALL_ROWS && norm->rows % (size_t)comm->size != 0)
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s: input has %zu rows, which do not divide among %d ranks", name,
                         norm->rows, comm->size);
    if (!(norm->eps >= 0) || !isfinite(norm->eps))
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: eps is %g; it must be finite, and not negative",
                         name, (double)norm->eps);
    if (!isfinite(norm->weight_bias))
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: weight_bias is not finite", name);
    if (norm->scale && norm->scales)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s: give scale or scales, not both", name);
    return MSCC_OK;
}

typedef struct buffer {
    const char *name;
    const void *at;
    uint64_t row_bytes, rows;
    uint64_t own_row; /* the first of this rank's */
    bool is_optional, may_be_output;
    size_t alignment;
} buffer;

static mscc_range range_of(const buffer *one) {
    return (mscc_range){(char *)one->at, one->at ? one->rows * one->row_bytes : 0};
}

/* Then a lane writes just what it has read. */
static bool is_in_place(const buffer *output, const buffer *input) {
    return input->may_be_output && output->alignment == input->alignment &&
           output->row_bytes == input->row_bytes &&
           (uintptr_t)output->at + output->own_row * output->row_bytes ==
               (uintptr_t)input->at + input->own_row * input->row_bytes;
}

static mscc_status check_buffers(const mscc_comm *comm, const mscc_rms_norm *norm,
                                 const char *name) {
    enum { OUTPUTS = 3, VECTOR = MSCC_VECTOR };
    const bool scatters = norm->sharding != MSCC_ALL_ROWS,
               gathers = norm->sharding == MSCC_GATHERED_ROWS;
    const uint64_t rows = norm->rows / (scatters ? (uint64_t)comm->size : 1),
                   own = scatters ? rows * (uint64_t)comm->rank : 0;
    const uint64_t row = norm->width * mscc_dtype_of(norm->dtype)->size;
    const uint64_t output_rows = gathers ? norm->rows : rows, own_output = gathers ? own : 0;
    const buffer buffers[] = {
        {"output", norm->output, norm->scale || norm->scales ? norm->width : row, output_rows,
         own_output, .alignment = VECTOR},
        {"residual_output", norm->residual_output, row, rows, 0, .alignment = VECTOR},
        {"scales", norm->scales, sizeof(float), output_rows, own_output, .alignment = sizeof(float),
         .is_optional = true},
        {"input", norm->input, row, norm->rows, own, .alignment = VECTOR, .may_be_output = true},
        {"residual", norm->residual, row, rows, 0, .alignment = VECTOR, .is_optional = true,
         .may_be_output = true},
        {"weight", norm->weight, norm->width * mscc_dtype_of(norm->weight_dtype)->size, 1, 0,
         .alignment = VECTOR},
        {"scale", norm->scale, sizeof(float), 1, 0, .alignment = sizeof(float),
         .is_optional = true},
    };
    for (const buffer *one = buffers; one < buffers + MSCC_COUNT(buffers) && norm->rows != 0;
         one++) {
        if (!one->at && !one->is_optional)
            return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s is NULL", name, one->name);
        if ((uintptr_t)one->at % one->alignment != 0)
            return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s does not start at a multiple of %zu bytes",
                             name, one->name, one->alignment);
        for (const buffer *output = buffers; output < one && output < buffers + OUTPUTS; output++) {
            if (!mscc_overlap(range_of(output), range_of(one)) || is_in_place(output, one))
                continue;
            return mscc_fail(MSCC_ERR_ARGUMENT, "%s: %s overlaps %s%s", name, output->name,
                             one->name, one->may_be_output ? ", and is not in place" : "");
        }
    }
    return MSCC_OK;
}

mscc_status mscc_all_reduce_rms_norm(mscc_comm *comm, const mscc_rms_norm *given_norm,
                                     const mscc_call_options *given) {
    mscc_call_options options;
    mscc_rms_norm norm;
    MSCC_TRY(begin(comm, given, &options));
    if (!given_norm) return mscc_fail_null("norm");
    MSCC_TRY(mscc_read_struct(&norm, sizeof norm, given_norm, "mscc_rms_norm"));
    const mscc_operation operation =
        norm.sharding == MSCC_ALL_ROWS ? MSCC_OP_ALL_REDUCE_NORM : MSCC_OP_REDUCE_SCATTER_NORM;
    MSCC_TRY(check_numbers(comm, &norm, mscc_operation_of(operation)->name));
    MSCC_TRY(check_buffers(comm, &norm, mscc_operation_of(operation)->name));
    /* An empty tensor's address may be NULL. */
    const uint64_t present =
        norm.rows == 0 ? 0
                       : (norm.residual ? 1u : 0) | (norm.scale ? 2u : 0) | (norm.scales ? 4u : 0);
    const uint64_t rest[] = {norm.width, norm.sharding, mscc_bits_of(norm.eps),
                             mscc_bits_of(norm.weight_bias), present};
    const mscc_request request = {
        .operation = operation,
        .dtype = norm.dtype,
        .steps = mscc_norm_steps,
        .payload = &norm,
        .payload_bytes = sizeof norm,
        .fused = mscc_fused_signature(operation, norm.dtype, norm.rows * norm.width, norm.width,
                                      mscc_hash_more(0, rest, sizeof rest))};
    return mscc_enqueue(comm, &request, &options);
}

/* ---- Users' kernels -------------------------------------------------------------------------- */

static mscc_status check_kernel(mscc_comm *comm, const mscc_call_options *options,
                                mscc_collective_kernel *kernel) {
    mscc_range input;
    MSCC_TRY(mscc_check_dtype(kernel->dtype));
    MSCC_TRY(mscc_check_block((mscc_block){(void *)kernel->input, kernel->count}, kernel->dtype,
                              "input", &input));
    if (!kernel->kernel || !kernel->name || (kernel->argument_count != 0 && !kernel->arguments))
        return mscc_fail_null("kernel, name or arguments");
    if (kernel->argument_count > MSCC_MOST_ARGUMENTS)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s has %u arguments, and %d is the most", kernel->name,
                         kernel->argument_count, MSCC_MOST_ARGUMENTS);
    if (kernel->row_count != 0 && kernel->count % kernel->row_count != 0)
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s: input has %zu elements, which are not whole rows of %zu",
                         kernel->name, kernel->count, kernel->row_count);
    if (comm->internode)
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "%s reads its peers' memory, so its ranks must share a node",
                         kernel->name);
    const uint32_t size = mscc_dtype_of(kernel->dtype)->size;
    if (kernel->row_count == 0) kernel->row_count = MSCC_VECTOR / size;
    if (options->check_only) return MSCC_OK;
    const mscc_select_context *context = NULL;
    MSCC_TRY(mscc_context_of(comm, mscc_device_of(options), &context));
    if (kernel->row_count <= context->layout.staging_slot / size) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s: a row has %zu elements, but a tile holds at most %u",
                     kernel->name, kernel->row_count, context->layout.staging_slot / size);
}

mscc_status mscc_launch_collective(mscc_comm *comm, const mscc_collective_kernel *given_kernel,
                                   const mscc_call_options *given) {
    mscc_call_options options;
    mscc_collective_kernel kernel;
    MSCC_TRY(begin(comm, given, &options));
    if (!given_kernel) return mscc_fail_null("kernel");
    MSCC_TRY(mscc_read_struct(&kernel, sizeof kernel, given_kernel, "mscc_collective_kernel"));
    MSCC_TRY(check_kernel(comm, &options, &kernel));
    const uint64_t checksum =
        mscc_hash_more(kernel.row_count * (MSCC_MAX_TEAMS + 1) + (uint64_t)options.blocks,
                       kernel.name, strlen(kernel.name));
    const mscc_request request = {
        .operation = MSCC_OP_USERS_KERNEL,
        .dtype = kernel.dtype,
        .blocks = (uint32_t)options.blocks,
        .steps = mscc_users_kernel_steps,
        .payload = &kernel,
        .payload_bytes = sizeof kernel,
        .fused = mscc_fused_signature(MSCC_OP_USERS_KERNEL, kernel.dtype, kernel.count,
                                      kernel.row_count, checksum)};
    return mscc_enqueue(comm, &request, &options);
}
