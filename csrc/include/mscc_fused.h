/* The part of mscc.h for collectives that compute as they communicate (docs/fused.md). */
#ifndef MSCC_FUSED_H
#define MSCC_FUSED_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mscc_norm_sharding {
    MSCC_ALL_ROWS = 0,      /* an all-reduce: every rank gets all rows */
    MSCC_OWN_ROWS = 1,      /* a reduce-scatter: all buffers but `input` have this rank's rows */
    MSCC_GATHERED_ROWS = 2, /* the same, and then an all-gather of `output` and `scales` */
} mscc_norm_sharding;

/* The ranks' inputs are summed and rounded. Adding `residual` and rounding gives `residual_output`,
 * and that, divided by its root mean square and times weight_bias + weight, gives `output`. A row's
 * bits depend on that row alone (docs/fused.md).
 *
 * Buffers start at multiples of 16 bytes. An output may be the very same range as `residual`, or as
 * this rank's rows of `input`, and overlaps nothing otherwise. */
typedef struct mscc_rms_norm {
    uint32_t struct_size;
    mscc_norm_sharding sharding;
    mscc_dtype dtype;        /* MSCC_FLOAT16, MSCC_BFLOAT16 or MSCC_FLOAT32 */
    mscc_dtype weight_dtype; /* the same, or MSCC_FLOAT32 */
    size_t rows, width;      /* of `input`. For sharding, the ranks must divide its rows */
    const void *input, *residual, *weight; /* `residual` may be NULL */
    void *output, *residual_output;
    float eps, weight_bias;

    /* With one of these, `output` is divided by a scale, and is MSCC_FLOAT8_E4M3FN. `scale` is read
     * when the call runs. `scales` gets one for each row. They need only a float's alignment. */
    const float *scale;
    float *scales;
} mscc_rms_norm;

MSCC_API mscc_status mscc_all_reduce_rms_norm(mscc_comm *comm, const mscc_rms_norm *norm,
                                              const mscc_call_options *options);

/* A kernel of the user's that begins with mscc_begin_collective (mscc_device.h). */
typedef struct mscc_collective_kernel {
    uint32_t struct_size;
    mscc_dtype dtype;
    const void *input; /* what all ranks' kernels read */
    size_t count;
    size_t row_count; /* a tile has whole rows of this many elements; default: 16 bytes */
    const char *name; /* ranks must agree on it, and on the three above but `input` */

    /* On a GPU, from mscc_kernel_load. On the host, a `void (*)(void **arguments)`. */
    void *kernel;
    /* A pointer to each argument after the handle. On the host they must stay valid until the call
     * is over. */
    void *const *arguments;
    uint32_t argument_count, shared_bytes;
} mscc_collective_kernel;

/* Launches it as a collective, with a grid of the library's choice, or at most `options->blocks`.
 * MSCC_ERR_UNSUPPORTED over several nodes. */
MSCC_API mscc_status mscc_launch_collective(mscc_comm *comm, const mscc_collective_kernel *kernel,
                                            const mscc_call_options *options);

#ifdef __cplusplus
}
#endif

#endif
