/* From a checked call to what all kernels of kernels/moe/ are given. */
#include "base/dtypes.h"
#include "base/system.h"
#include "kernels/prims/team.h"
#include "moe/moe.h"

uint64_t mscc_route_words(uint64_t max_tokens) {
    return mscc_divide_up(max_tokens, MSCC_WORD_TOKENS) + 1;
}

uint64_t mscc_record_entries(const mscc_moe_routing *routing) {
    return routing->top_k + mscc_divide_up(routing->scale_bytes, sizeof(uint64_t));
}

/* On a GPU, what a warp has in flight in a copy. In a sum the ranks share that (mscc_sum_tiles), so
 * a piece takes several rounds, and is shorter where warps would otherwise be idle. */
static uint32_t runs_of_piece(const mscc_runner *runner, const mscc_moe *moe) {
    enum { ON_HOST = 32 };
    if (runner->context->topology.fabric == MSCC_CPU_CACHES) return ON_HOST;
    if (moe->kind != MSCC_COMBINE) return MSCC_RUNS_IN_FLIGHT;
    const uint64_t warps = (uint64_t)runner->context->grid.waiting * MSCC_BLOCK_WARPS;
    const uint64_t runs = moe->max_tokens * mscc_divide_up(moe->row_bytes, MSCC_RUN);
    const uint64_t round = MSCC_RUNS_IN_FLIGHT / (moe->ranks <= 2   ? 2
                                                  : moe->ranks <= 4 ? 4
                                                                    : MSCC_RUNS_IN_FLIGHT);
    return (uint32_t)MSCC_MIN_OF(mscc_round_up(mscc_divide_up(runs, warps), round),
                                 (uint64_t)MSCC_RUNS_IN_FLIGHT);
}

static void cut_rows(uint32_t most_bytes, mscc_moe *moe) {
    const uint64_t even =
        mscc_divide_up(moe->row_bytes, mscc_divide_up(moe->row_bytes, most_bytes));
    moe->piece_bytes = (uint32_t)mscc_round_up(even, even < MSCC_GRAIN ? MSCC_VECTOR : MSCC_GRAIN);
    moe->pieces = (uint32_t)mscc_divide_up(moe->row_bytes, moe->piece_bytes);
}

static void describe_routing(const mscc_moe_routing *routing, mscc_moe *moe) {
    moe->has_wide_ids = routing->id_dtype == MSCC_INT64;
    moe->experts = (uint32_t)routing->experts;
    moe->rank_experts = moe->experts / moe->ranks;
    moe->ranks_per_expert = mscc_divide_up(1ull << 32, moe->rank_experts);
    moe->top_k = (uint32_t)routing->top_k;
    moe->scale_bytes = (uint32_t)routing->scale_bytes;
    moe->entries = (uint32_t)mscc_record_entries(routing);
    moe->ids = routing->expert_ids;
    moe->weights = routing->weights;
    moe->scales = routing->scales;
    moe->got_ids = routing->got_expert_ids;
    moe->got_weights = routing->got_weights;
    moe->got_scales = routing->got_scales;
    moe->got_counts = routing->got_counts;
}

mscc_moe mscc_describe_moe(const mscc_runner *runner, const mscc_moe_job *job,
                           uint32_t most_piece_bytes) {
    const mscc_moe_rows *rows = &job->rows;
    const mscc_dtype_info *dtype = mscc_dtype_of(rows->dtype);
    mscc_moe moe = {.input = rows->input,
                    .output = rows->output,
                    .sent = rows->routes,
                    .rank = (uint32_t)runner->comm->rank,
                    .ranks = (uint32_t)runner->comm->size,
                    .token_count = (uint32_t)rows->token_count,
                    .max_tokens = (uint32_t)rows->max_tokens,
                    .words = (uint32_t)mscc_route_words(rows->max_tokens),
                    .row_bytes = (uint32_t)(rows->hidden * dtype->size),
                    .kind = (uint8_t)job->kind,
                    .dtype = (uint8_t)rows->dtype,
                    .nan = dtype->nan,
                    .zeroes = job->kind != MSCC_COMBINE && !rows->leaves_empty_rows};
    moe.received = moe.sent + (uint64_t)moe.ranks * moe.words;
    const uintptr_t addresses =
        (uintptr_t)rows->input | (uintptr_t)rows->output | (uintptr_t)rows->workspace;
    moe.is_aligned = (addresses | moe.row_bytes) % MSCC_VECTOR == 0;
    cut_rows(MSCC_MIN_OF(runs_of_piece(runner, &moe) * MSCC_RUN, most_piece_bytes), &moe);
    if (job->kind == MSCC_DISPATCH) describe_routing(&job->routing, &moe);
    return moe;
}
