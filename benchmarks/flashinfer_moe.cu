// Launches FlashInfer's one-sided all-to-all, unchanged, on a workspace of our own layout: a
// dispatch, the marking of empty rows, and a combine of the rows that have come.
#include <cstddef>
#include <exception>
#include <string>

#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h"

using namespace tensorrt_llm::kernels::moe_comm;

// The same as in moe.py.
constexpr int kExperts = 256, kTopK = 8, kHidden = 7168, kMostRows = 256;

struct Workspace {
    alignas(256) __nv_bfloat16 tokens[kMostRows][kHidden];
    alignas(256) int32_t ids[kMostRows][kTopK];
    alignas(256) float weights[kMostRows][kTopK];
    alignas(256) int target_ranks[kMostRows][kTopK], target_indices[kMostRows][kTopK];
    alignas(256) int sent[kMaxRanks], received[2 * kMaxRanks];
    alignas(256) uint32_t dispatched[kMaxRanks], combined[kMaxRanks];
    alignas(256) uint32_t round;
    alignas(256) int finished_tokens;
};

struct Call {
    Workspace **workspaces;
    void *tokens, *ids, *weights, *output;
    cudaStream_t stream;
    int rank, ranks, token_count, overlaps;
};

template <class Parameters>
static Parameters common_to_both(const Call &call) {
    Workspace *own = call.workspaces[call.rank];
    Parameters parameters{};
    parameters.ep_size = call.ranks;
    parameters.ep_rank = call.rank;
    parameters.local_num_tokens = parameters.max_tokens_per_rank = call.token_count;
    parameters.top_k = kTopK;
    parameters.flag_val = &own->round;
    parameters.topk_target_ranks = own->target_ranks[0];
    parameters.topk_target_indices = own->target_indices[0];
    parameters.timeout_cycles = 5 * kAssumedClockHz;
    parameters.enable_pdl = call.overlaps != 0;
    parameters.stream = call.stream;
    return parameters;
}

static void dispatch(const Call &call) {
    Workspace *own = call.workspaces[call.rank];
    auto parameters = common_to_both<MoeA2ADispatchParams>(call);
    parameters.num_experts = kExperts;
    parameters.token_selected_experts = static_cast<const int32_t *>(call.ids);
    parameters.num_payloads = 3;
    parameters.payloads[0] = {call.tokens, sizeof(__nv_bfloat16), kHidden};
    parameters.payloads[1] = {call.ids, sizeof(int32_t), kTopK};
    parameters.payloads[2] = {call.weights, sizeof(float), kTopK};
    parameters.local_token_counter = &own->finished_tokens;
    parameters.send_counters = own->sent;
    for (int rank = 0; rank < call.ranks; rank++) {
        Workspace *peer = call.workspaces[rank];
        parameters.recv_counters[rank] = peer->received;
        parameters.completion_flags[rank] = peer->dispatched;
        parameters.recv_buffers[rank][0] = peer->tokens;
        parameters.recv_buffers[rank][1] = peer->ids;
        parameters.recv_buffers[rank][2] = peer->weights;
    }
    moe_a2a_prepare_dispatch_launch(parameters);
    moe_a2a_dispatch_launch(parameters);
    moe_a2a_sanitize_expert_ids_launch(own->ids[0], own->received, &own->round, -1, call.ranks,
                                       call.token_count, kTopK, call.stream, call.overlaps != 0);
}

static void combine(const Call &call) {
    Workspace *own = call.workspaces[call.rank];
    auto parameters = common_to_both<MoeA2ACombineParams>(call);
    parameters.source_payload = own->tokens;
    parameters.source_stride_per_token = parameters.workspace_stride_per_token =
        parameters.wire_bytes_per_token = parameters.reduce_stride_per_token =
            sizeof own->tokens[0];
    parameters.output_data = call.output;
    parameters.elements_per_token = kHidden;
    parameters.dtype = tensorrt_llm::DataType::kBF16;
    parameters.recv_counters = own->received;
    for (int rank = 0; rank < call.ranks; rank++) {
        Workspace *peer = call.workspaces[rank];
        parameters.completion_flags[rank] = peer->combined;
        parameters.combine_input_buffers[rank] = reinterpret_cast<uint8_t *>(peer->tokens);
    }
    moe_a2a_prepare_combine_launch(parameters);
    moe_a2a_combine_launch(parameters);
}

extern "C" int flashinfer_workspace_bytes() {
    return sizeof(Workspace);
}

// Returns NULL, or what went wrong.
extern "C" const char *flashinfer_dispatch_and_combine(const Call *call) {
    static std::string complaint;
    try {
        dispatch(*call);
        combine(*call);
        return nullptr;
    } catch (const std::exception &error) {
        return (complaint = error.what()).c_str();
    }
}
