/* Within a node, dispatch and combine are one kernel (kernels/moe/node.h) for each span of tokens.
 * Spans, teams and tiles follow from `max_tokens`, which all ranks agree on. */
#include "base/status.h"
#include "base/system.h"
#include "moe/moe.h"
#include "select/selection.h"

enum { MOST_ENTRIES = (1 << MSCC_TOP_K_BITS) + MSCC_MOST_SCALE_BYTES / 8 };
_Static_assert(8 * (MSCC_SPAN_WORDS + MOST_ENTRIES) <= 2 * MSCC_HOST_LL_SLOT_BYTES / MSCC_MAX_RANKS,
               "every LL slot has room for a token's record");

/* A span's routes and records must fit in an LL slot. */
static uint32_t tokens_of_span(const mscc_select_context *context, const mscc_moe *moe) {
    if (moe->entries == 0) return MSCC_SPAN_TOKENS;
    const uint32_t room = (2 * context->layout.packet_slot / 8 - MSCC_SPAN_WORDS) / moe->entries;
    if (room < MSCC_WORD_TOKENS) return room;
    return MSCC_MIN_OF(room / MSCC_WORD_TOKENS * MSCC_WORD_TOKENS, (uint32_t)MSCC_SPAN_TOKENS);
}

/* Peers read this rank's tokens, or their own blocks of its results. */
static void describe_call(const mscc_select_context *context, const mscc_request *request,
                          const mscc_moe *moe, mscc_call *call) {
    const bool combines = moe->kind == MSCC_COMBINE;
    const uint64_t bytes =
        (uint64_t)(combines ? moe->max_tokens : moe->token_count) * moe->row_bytes;
    mscc_describe_call(context, request, mscc_select_uneven(context, MSCC_OP_ALL_TO_ALL), call);
    for (uint32_t peer = 0; peer < moe->ranks; peer++) {
        call->route[peer] = (mscc_route){.scratch = context->scratch[peer],
                                         .send = combines ? moe->input + peer * bytes : moe->input,
                                         .send_bytes = bytes};
    }
    call->own = call->route[moe->rank];
    call->simple_sends = bytes == 0 ? 0 : (uint16_t)((1u << moe->ranks) - 1);
    call->same_send = !combines;
    call->early = false;
    call->reduces = true; /* so the next kernel may start early: no output is a weight */
}

/* Only the kernel finds out whether the call is direct or staged, so it gets a tile for each. */
static void cut_span(const mscc_select_context *context, mscc_moe *moe, mscc_call *call) {
    const uint64_t pieces = (uint64_t)moe->span.tokens * moe->pieces;
    const uint64_t warps_of_piece = moe->kind == MSCC_COMBINE ? 1 : moe->ranks;
    const uint32_t most = mscc_simple_teams(context, MSCC_OP_ALL_TO_ALL,
                                            (mscc_algo_choice){(mscc_algo)call->algo, MSCC_MOVE},
                                            (uint64_t)moe->span.tokens * moe->row_bytes);
    const uint64_t wanted = mscc_divide_up(pieces * warps_of_piece, MSCC_BLOCK_WARPS / 4);
    const uint64_t each = mscc_divide_up(pieces, MSCC_MIN_OF(wanted, (uint64_t)most));
    call->teams = (uint8_t)mscc_divide_up(pieces, each);
    call->tile = (uint32_t)MSCC_MIN_OF(each, context->layout.staging_slot / moe->piece_bytes);
    call->stride = (uint64_t)call->teams * call->tile;
    call->longest = pieces;
    moe->direct_tile = (uint32_t)MSCC_MIN_OF(each, (uint64_t)MSCC_BLOCK_WARPS);
}

mscc_status mscc_moe_within_node(const mscc_runner *runner, const mscc_request *request) {
    const mscc_select_context *context = runner->context;
    mscc_moe moe = mscc_describe_moe(runner, request->payload, context->layout.staging_slot);
    const int work = moe.kind == MSCC_COMBINE ? moe.dtype : MSCC_MOVES;
    const uint32_t most = tokens_of_span(context, &moe);
    for (uint32_t first = 0; first < moe.max_tokens; first += most) {
        mscc_call call;
        moe.span = (mscc_token_span){first, MSCC_MIN_OF(moe.max_tokens - first, most)};
        describe_call(context, request, &moe, &call);
        call.counted = first == 0;
        cut_span(context, &moe, &call);
        MSCC_TRY(runner->launch(runner->engine, mscc_moe_kernel_for(&call, work), &call, &moe));
    }
    return MSCC_OK;
}
