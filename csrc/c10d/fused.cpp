// The operators of torch_mscc.ops, and users' collective kernels.
#include "backend.hpp"

namespace mscc {
namespace {

constexpr size_t kNormAlignment = 16;

void *inputOrNull(Operation &op, const at::Tensor &tensor, const char *argument) {
    return tensor.defined() ? op.tensors.input(tensor, argument).block.data : nullptr;
}

bool isSameRange(const at::Tensor &one, const at::Tensor &other) {
    return one.const_data_ptr() == other.const_data_ptr() && one.nbytes() == other.nbytes() &&
           one.dtype() == other.dtype();
}

}  // namespace

void Backend::allReduceInto(const at::Tensor &output, const at::Tensor &input) {
    Operation op("all_reduce", c10d::OpType::ALLREDUCE, Blocking{});
    const mscc_reduction how = op.reduceWith(c10d::ReduceOp::SUM, input);
    const Buffer from = op.tensors.input(input, "input"), to = op.tensors.output(output, "out");
    op.steps.emplace_back([=](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_all_reduce(comm, from.block.data, to.block.data, from.block.count, from.dtype,
                               how, options);
    });
    submitUnrecorded(std::move(op));
}

void Backend::rmsNorm(const NormTensors &given, mscc_norm_sharding sharding, float eps,
                      float weightBias) {
    Operation op(sharding == MSCC_ALL_ROWS ? "all_reduce_rms_norm" : "reduce_scatter_rms_norm",
                 c10d::OpType::ALLREDUCE, Blocking{});
    op.require(!overlap(given.output, given.residualOutput), "out and residual_out overlap");
    const auto outputOf = [&](const at::Tensor &tensor, const char *argument) {
        const auto clashes = [&](const at::Tensor &read) {
            return overlap(tensor, read) && !isSameRange(tensor, read);
        };
        const bool isApart = !clashes(given.input) && !clashes(given.residual) &&
                             !overlap(tensor, given.weight) && !overlap(tensor, given.scale);
        return (isApart ? op.tensors.output(tensor, argument)
                        : op.tensors.outputThroughCopy(tensor, argument))
            .block.data;
    };
    mscc_rms_norm norm{};
    norm.struct_size = sizeof norm;
    norm.sharding = sharding;
    norm.dtype = travelsAs(given.input);
    norm.weight_dtype = travelsAs(given.weight);
    norm.width = given.weight.numel();
    norm.rows = norm.width == 0 ? 0 : given.input.numel() / norm.width;
    norm.eps = eps;
    norm.weight_bias = weightBias;
    op.tensors.alignTo(kNormAlignment);
    norm.input = inputOrNull(op, given.input, "input");
    norm.residual = inputOrNull(op, given.residual, "residual");
    norm.weight = inputOrNull(op, given.weight, "weight");
    op.tensors.alignTo(sizeof(float));
    norm.scale = static_cast<const float *>(inputOrNull(op, given.scale, "scale"));
    op.tensors.alignTo(kNormAlignment);
    norm.output = outputOf(given.output, "out");
    norm.residual_output = outputOf(given.residualOutput, "residual_out");
    if (given.scales.defined())
        norm.scales = static_cast<float *>(outputOf(given.scales, "scales"));
    op.steps.emplace_back([norm](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_all_reduce_rms_norm(comm, &norm, options);
    });
    submitUnrecorded(std::move(op));
}

void Backend::launchCollective(const at::Tensor &input, mscc_collective_kernel kernel, int blocks) {
    Operation op("collective_kernel", c10d::OpType::UNKNOWN, Blocking{});
    op.require(outputAsItIs(input).has_value(),
               "input must be a contiguous tensor on the CPU or a CUDA device");
    const Buffer from = op.tensors.input(input, "input");
    kernel.dtype = from.dtype;
    kernel.input = from.block.data;
    kernel.count = from.block.count;
    op.steps.emplace_back([=](mscc_comm *comm, const mscc_call_options *given) {
        mscc_call_options options = *given;
        options.blocks = blocks;
        return mscc_launch_collective(comm, &kernel, &options);
    });
    submitUnrecorded(std::move(op));
}

}  // namespace mscc
