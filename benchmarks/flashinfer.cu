// Launches FlashInfer's all-reduce kernels, unchanged, as vLLM configures them: bf16, sums in
// float32, and programmatic dependent launch. Its own launcher fills the GPU with blocks that wait
// for peers, which would hang ranks that share one.
#include <algorithm>
#include <array>

#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"

using namespace flashinfer::trtllm_allreduce_fusion;

// The same as in flashinfer.py.
struct Call {
    void *workspace, *input, *output;
    void *residual, *residual_output, *weight;  // all null for a plain all-reduce
    cudaStream_t stream;
    int rank, ranks, rows, row_elements, blocks_per_row, one_shot;
};

template <typename Kernel, typename... Arguments>
static cudaError_t launch(const Call &call, int rows, Kernel kernel, Arguments... arguments) {
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                         {cudaLaunchAttributeProgrammaticStreamSerialization}};
    attributes[0].val.clusterDim = {static_cast<unsigned>(call.blocks_per_row), 1, 1};
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    const int threads = call.row_elements / 8 / call.blocks_per_row;
    cudaLaunchConfig_t config = {
        dim3(call.blocks_per_row), dim3(threads), 0, call.stream, attributes, 2};
    int multiprocessors = 0, each = 0;
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, 0);
    int resident_rows = multiprocessors * each;
    if (call.blocks_per_row > 1) cudaOccupancyMaxActiveClusters(&resident_rows, kernel, &config);
    rows = std::min({rows, resident_rows / call.ranks, multiprocessors / call.blocks_per_row});
    config.gridDim = dim3(rows * call.blocks_per_row);
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <AllReduceFusionPattern kPattern, int kRanks>
static cudaError_t all_reduce(const Call &call) {
    AllReduceFusionParams<__nv_bfloat16> params{};
    params.nranks = kRanks;
    params.rank = call.rank;
    params.size = call.rows * call.row_elements;
    params.hidden_dim = call.row_elements;
    params.workspace = static_cast<void **>(call.workspace);
    params.allreduce_in = call.input;
    (call.weight ? params.norm_out : params.allreduce_out) = call.output;
    params.residual_in = call.residual;
    params.residual_out = call.residual_output;
    params.rms_gamma = call.weight;
    params.rms_eps = 1e-6F;
    if (call.one_shot) {
        return launch(
            call, call.rows,
            allreduce_fusion_kernel_oneshot_lamport<kPattern, __nv_bfloat16, kRanks, true>, params);
    }
    std::array<int, kRanks> first_row, rows;
    rows.fill(call.rows / kRanks);
    for (int rank = 0; rank < kRanks; rank++) first_row[rank] = rank * rows[rank];
    return launch(call, rows[0],
                  allreduce_fusion_kernel_twoshot_sync<kPattern, __nv_bfloat16, kRanks, true>,
                  params, first_row, rows);
}

template <int kRanks>
static cudaError_t all_reduce(const Call &call) {
    return call.weight ? all_reduce<AllReduceFusionPattern::kARResidualRMSNorm, kRanks>(call)
                       : all_reduce<AllReduceFusionPattern::kAllReduce, kRanks>(call);
}

// Returns NULL, or what went wrong.
extern "C" const char *flashinfer_all_reduce(const Call *call) {
    const cudaError_t status = call->ranks == 2   ? all_reduce<2>(*call)
                               : call->ranks == 4 ? all_reduce<4>(*call)
                               : call->ranks == 8 ? all_reduce<8>(*call)
                                                  : cudaErrorInvalidValue;
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
