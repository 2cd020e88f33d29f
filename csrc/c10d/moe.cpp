// The calls of torch_mscc.moe.
#include <ATen/ops/empty.h>

#include "backend.hpp"
#include "mscc_moe.h"

namespace mscc {
namespace {

mscc_moe_rows rowsOf(Operation &op, const Backend::MoeRows &given, bool combines) {
    const at::Tensor &own = combines ? given.output : given.input;
    const at::Tensor &all = combines ? given.input : given.output;
    mscc_moe_rows rows{};
    rows.struct_size = sizeof rows;
    rows.dtype = travelsAs(own);
    rows.hidden = own.size(1);
    rows.max_tokens = all.size(1);
    rows.token_count = own.size(0);
    rows.input = op.tensors.input(given.input, combines ? "results" : "tokens").block.data;
    rows.output = op.tensors.output(given.output, "out").block.data;
    return rows;
}

// It comes from torch's allocator, and goes back to that after the call.
void addWorkspace(Operation &op, const mscc_comm *comm, mscc_moe_rows &rows,
                  const mscc_moe_routing *routing) {
    const auto bytes = static_cast<int64_t>(mscc_moe_workspace_bytes(comm, &rows, routing));
    if (bytes == 0) return;
    const at::Tensor room = at::empty({bytes}, at::dtype(at::kByte).device(op.tensors.device()));
    rows.workspace = op.tensors.output(room, "workspace").block.data;
}

}  // namespace

void Backend::dispatchTokens(const MoeRows &given, const MoeRouting &tensors, size_t experts,
                             bool zeroesEmptyRows) {
    Operation op("moe_dispatch", c10d::OpType::ALLTOALL, Blocking{});
    const auto input = [&](const at::Tensor &tensor, const char *argument) {
        return op.tensors.input(tensor, argument).block.data;
    };
    const auto output = [&](const at::Tensor &tensor) {
        return op.tensors.output(tensor, "out").block.data;
    };
    mscc_moe_rows rows = rowsOf(op, given, false);
    rows.routes = output(given.routes);
    rows.leaves_empty_rows = !zeroesEmptyRows;
    mscc_moe_routing routing{};
    routing.struct_size = sizeof routing;
    routing.id_dtype = travelsAs(tensors.expertIds);
    routing.experts = experts;
    routing.top_k = tensors.expertIds.size(1);
    routing.scale_bytes = tensors.scales.size(1) * tensors.scales.itemsize();
    routing.scale_dtype = travelsAs(tensors.scales);
    routing.expert_ids = input(tensors.expertIds, "expert_ids");
    routing.weights = static_cast<const float *>(input(tensors.weights, "weights"));
    routing.scales = input(tensors.scales, "scales");
    routing.got_expert_ids = output(tensors.gotExpertIds);
    routing.got_weights = static_cast<float *>(output(tensors.gotWeights));
    routing.got_scales = output(tensors.gotScales);
    routing.got_counts = static_cast<int32_t *>(output(tensors.gotCounts));
    addWorkspace(op, handle_->get().get(), rows, &routing);
    op.steps.emplace_back([rows, routing](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_moe_dispatch(comm, &rows, &routing, options);
    });
    submitUnrecorded(std::move(op));
}

void Backend::followRoutes(const MoeRows &given, bool combines, mscc_moe_contents contents) {
    Operation op(combines ? "moe_combine" : "moe_dispatch", c10d::OpType::ALLTOALL, Blocking{});
    mscc_moe_rows rows = rowsOf(op, given, combines);
    rows.contents = contents;
    const auto own = handle_->get();
    op.require(given.routes.nbytes() == mscc_moe_routes_bytes(own.get(), rows.max_tokens),
               "the routes are of another group, or another max_tokens");
    rows.routes = op.tensors.input(given.routes, "routes").block.data;
    addWorkspace(op, own.get(), rows, nullptr);
    op.steps.emplace_back([rows, combines](mscc_comm *comm, const mscc_call_options *options) {
        return combines ? mscc_moe_combine(comm, &rows, options)
                        : mscc_moe_dispatch(comm, &rows, nullptr, options);
    });
    submitUnrecorded(std::move(op));
}

}  // namespace mscc
