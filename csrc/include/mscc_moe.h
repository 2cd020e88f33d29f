/* The part of mscc.h for a mixture of experts (docs/moe.md): two collectives, dispatch and combine.
 *
 * Experts are dealt to the ranks in equal, consecutive runs. A rank has up to `max_tokens` tokens,
 * and a token travels once to each rank that has any of its experts. What a rank gets is
 * [ranks][max_tokens] rows: each sender's tokens in their order, and then empty rows. How many
 * there are stays in the engine's memory, so one graph serves any routing.
 *
 * Buffers are in the engine's memory, and no output overlaps another buffer. Rows may have any
 * alignment, and are fastest in multiples of 16 bytes. */
#ifndef MSCC_MOE_H
#define MSCC_MOE_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a combine sums: the experts' results, or the gradient of something that was dispatched. */
typedef enum mscc_moe_contents {
    MSCC_MOE_RESULTS = 0,
    MSCC_MOE_TOKEN_GRADIENTS = 1,
    MSCC_MOE_WEIGHT_GRADIENTS = 2,
    MSCC_MOE_SCALE_GRADIENTS = 3,
} mscc_moe_contents;

/* Ranks must agree on `dtype`, `hidden`, `max_tokens` and `contents`. */
typedef struct mscc_moe_rows {
    uint32_t struct_size;
    mscc_dtype dtype;
    size_t hidden, max_tokens; /* each below 2^20 */
    size_t token_count;        /* this rank's */

    /* Dispatch takes [token_count][hidden] to [ranks][max_tokens][hidden], and combine back. */
    const void *input;
    void *output;

    /* Which tokens went where. A dispatch writes it, and later calls of its tokens read it. Its
     * size and the workspace's come from the functions below. Both start at multiples of 8. */
    void *routes;
    void *workspace; /* the call's until it is over */

    int leaves_empty_rows;      /* of a dispatch's `output`, which otherwise get zeros */
    mscc_moe_contents contents; /* of a combine; only compared */
} mscc_moe_rows;

/* Ranks must agree on `experts`, `top_k`, `scale_bytes` and `scale_dtype`. */
typedef struct mscc_moe_routing {
    uint32_t struct_size;
    mscc_dtype id_dtype;    /* MSCC_INT32 or MSCC_INT64 */
    size_t experts;         /* a multiple of the ranks, below 2^16 */
    size_t top_k;           /* below 2^8 */
    size_t scale_bytes;     /* what else travels with each token: at most 1,024, and perhaps 0 */
    mscc_dtype scale_dtype; /* only compared */

    /* [token_count][top_k], or [token_count][scale_bytes]. An id of -1 is skipped. Any other that
     * is no expert's fails the communicator. */
    const void *expert_ids;
    const float *weights;
    const void *scales;

    /* The same for [ranks][max_tokens]. Other ranks' experts and empty rows have the id -1 and the
     * weight 0, and empty rows have scales of 0. */
    void *got_expert_ids;
    float *got_weights;
    void *got_scales;
    int32_t *got_counts; /* [ranks] */
} mscc_moe_routing;

MSCC_API size_t mscc_moe_routes_bytes(const mscc_comm *comm, size_t max_tokens);

/* 0 within one node. `routing` is that of a dispatch, or else NULL. */
MSCC_API size_t mscc_moe_workspace_bytes(const mscc_comm *comm, const mscc_moe_rows *rows,
                                         const mscc_moe_routing *routing);

/* Without a `routing`, the rows follow the `routes` of an earlier dispatch. That is the gradient of
 * a combine. */
MSCC_API mscc_status mscc_moe_dispatch(mscc_comm *comm, const mscc_moe_rows *rows,
                                       const mscc_moe_routing *routing,
                                       const mscc_call_options *options);

/* Each token gets the sum of its rows on all ranks: in rank order, in float32, and rounded once.
 * `dtype` is MSCC_FLOAT16, MSCC_BFLOAT16 or MSCC_FLOAT32. It and `hidden` need not be the
 * dispatch's. Ranks whose `routes` do not fit together fail the communicator. */
MSCC_API mscc_status mscc_moe_combine(mscc_comm *comm, const mscc_moe_rows *rows,
                                      const mscc_call_options *options);

#ifdef __cplusplus
}
#endif

#endif
