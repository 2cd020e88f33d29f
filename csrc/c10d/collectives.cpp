// Each collective checks what only torch knows (lists, shapes, dtypes) and names its calls. libmscc
// checks the rest.
#include <ATen/ATen.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "allocator.hpp"
#include "backend.hpp"

namespace mscc {
namespace {

using Blocks = std::vector<mscc_block>;
using Side = Buffer (Tensors::*)(const at::Tensor &, const char *);

template <class Item>
const Item &only(const Operation &op, const std::vector<Item> &items, const char *argument) {
    op.require(items.size() == 1, argument, " has ", items.size(),
               " entries; a rank gives exactly one");
    return items[0];
}

void requireSameDtype(const Operation &op, const at::Tensor &tensor, const char *argument,
                      const at::Tensor &model) {
    op.require(tensor.scalar_type() == model.scalar_type(), argument, " has dtype ",
               tensor.scalar_type(), ", but the call's other tensor has ", model.scalar_type());
}

// One block for each rank.
Blocks blocksOf(Operation &op, Side side, const TensorList &list, const char *argument,
                const at::Tensor &model, int world) {
    op.require(list.size() == static_cast<size_t>(world), argument, " has ", list.size(),
               " tensors, but the group has ", world, " ranks");
    Blocks blocks;
    for (const at::Tensor &tensor : list) {
        requireSameDtype(op, tensor, argument, model);
        blocks.push_back((op.tensors.*side)(tensor, argument).block);
    }
    return blocks;
}

// The list of a gather or scatter, which only the root has.
Blocks rootBlocks(Operation &op, Side side, const TensorLists &lists, const char *argument,
                  const at::Tensor &model, bool isRoot, int world) {
    if (isRoot) return blocksOf(op, side, only(op, lists, argument), argument, model, world);
    op.require(lists.empty() || (lists.size() == 1 && lists[0].empty()), argument,
               " must be empty except on the root");
    return {};
}

int rootOf(const Operation &op, int64_t root, int world) {
    op.require(root >= 0 && root < world, "root is ", root, ", but the group's ranks are 0 to ",
               world - 1);
    return static_cast<int>(root);
}

// `whole` holds one `part` for each rank. Shapes do not matter.
void requireParts(const Operation &op, const at::Tensor &whole, const char *wholeName,
                  const at::Tensor &part, const char *partName, int world) {
    requireSameDtype(op, whole, wholeName, part);
    op.require(whole.numel() == part.numel() * world, wholeName, " has ", whole.numel(),
               " elements; with ", world, " ranks and ", part.numel(), " in ", partName,
               " it needs ", part.numel() * world);
}

void requirePairs(const Operation &op, const TensorList &outputs, const TensorList &inputs) {
    op.require(outputs.size() == inputs.size(), "outputs has ", outputs.size(),
               " tensors, but inputs has ", inputs.size());
}

template <class Argument>
auto forLibmscc(const Argument &argument) {
    if constexpr (std::is_same_v<Argument, Blocks>)
        return argument.data();
    else
        return argument;
}

// Adds the step `call(comm, arguments..., options)`, which keeps copies of the arguments.
template <class Call, class... Arguments>
void addCall(Operation &op, Call call, const Arguments &...arguments) {
    op.steps.emplace_back([=](mscc_comm *comm, const mscc_call_options *options) {
        return call(comm, forLibmscc(arguments)..., options);
    });
}

mscc_grouped_call inPlace(mscc_collective collective, Buffer both, mscc_reduction how,
                          int root = 0) {
    return {collective, both.block.data, both.block.data, both.block.count, both.dtype, how, root};
}

void addAllReduce(Operation &op, Buffer both, mscc_reduction how) {
    addCall(op, mscc_all_reduce, both.block.data, both.block.data, both.block.count, both.dtype,
            how);
}

mscc_grouped_call allGatherOf(Operation &op, const at::Tensor &output, const at::Tensor &input,
                              int world) {
    requireParts(op, output, "output", input, "input", world);
    const Buffer from = op.tensors.input(input, "input"), to = op.tensors.output(output, "output");
    return {
        MSCC_ALL_GATHER, from.block.data, to.block.data, from.block.count, from.dtype, MSCC_SUM, 0};
}

void addAllGather(Operation &op, const TensorList &outputs, const at::Tensor &input, int world) {
    const Buffer from = op.tensors.input(input, "tensor");
    const Blocks to = blocksOf(op, &Tensors::output, outputs, "tensor_list", input, world);
    addCall(op, mscc_all_gather_blocks, from.block, to, from.dtype);
}

mscc_grouped_call reduceScatterOf(Operation &op, const at::Tensor &output, const at::Tensor &input,
                                  mscc_reduction how, int world) {
    requireParts(op, input, "input", output, "output", world);
    const Buffer from = op.tensors.input(input, "input"), to = op.tensors.output(output, "output");
    return {MSCC_REDUCE_SCATTER, from.block.data, to.block.data, to.block.count, to.dtype, how, 0};
}

void addAllToAll(Operation &op, const Blocks &to, const Blocks &from, mscc_dtype dtype) {
    addCall(op, mscc_all_to_all_blocks, from, to, dtype);
}

// The tensors of a coalesced reduction share one op. A factor has only one dtype.
mscc_reduction reduceAllWith(Operation &op, const c10d::ReduceOp &reduceOp,
                             const TensorList &tensors) {
    op.require(!tensors.empty(), "the list of tensors is empty");
    const bool anyDtype = reduceOp.op_ != c10d::ReduceOp::PREMUL_SUM;
    for (const at::Tensor &tensor : tensors) {
        reductionOf(reduceOp, tensor, op.tensors.operation());
        if (!anyDtype) requireSameDtype(op, tensor, "one of the tensors", tensors[0]);
    }
    return op.reduceWith(reduceOp, tensors[0]);
}

// Splits count rows of dimension 0. None means equal parts.
Blocks splitRows(const Operation &op, const at::Tensor &tensor, mscc_block whole,
                 std::vector<int64_t> splits, const char *argument, int world) {
    op.require(tensor.dim() > 0, "a tensor with no dimensions cannot be split");
    const int64_t rows = tensor.size(0);
    if (splits.empty()) {
        op.require(rows % world == 0, argument, " is not given, and ", rows,
                   " rows do not divide among ", world, " ranks");
        splits.assign(world, rows / world);
    }
    op.require(splits.size() == static_cast<size_t>(world), argument, " has ", splits.size(),
               " entries, but the group has ", world, " ranks");
    for (const int64_t split : splits)
        op.require(split >= 0 && split <= rows, argument, " holds ", split, ", but the tensor has ",
                   rows, " rows");
    const int64_t total = std::accumulate(splits.begin(), splits.end(), int64_t{0});
    op.require(total == rows, argument, " adds up to ", total, ", but the tensor has ", rows,
               " rows");

    const size_t rowCount = rows == 0 ? 0 : whole.count / rows,
                 rowBytes = rows == 0 ? 0 : tensor.nbytes() / rows;
    Blocks blocks;
    char *at = static_cast<char *>(whole.data);
    for (const int64_t split : splits) {
        blocks.push_back({at, split * rowCount});
        at += split * rowBytes;
    }
    return blocks;
}

// As with gloo, several tensors in one all_reduce count as so many more ranks.
at::Tensor reduceLocally(Operation &op, const TensorList &tensors, mscc_reduction how) {
    op.require(how != MSCC_AVG && how != MSCC_PREMUL_SUM,
               "this op takes only one tensor from each rank");
    TensorList terms;
    for (const at::Tensor &next : tensors) {
        requireSameDtype(op, next, "one of the tensors", tensors[0]);
        op.require(next.sizes() == tensors[0].sizes(), "the tensors differ in shape");
        terms.push_back(op.tensors.view(next, "tensors"));
    }
    at::Tensor total = at::empty(tensors[0].sizes(), tensors[0].options());
    op.tensors.beforehand([total, terms, how]() mutable {
        total.copy_(terms[0]);
        for (const at::Tensor &next : c10::ArrayRef(terms).slice(1)) {
            switch (how) {
                case MSCC_SUM: total.add_(next); break;
                case MSCC_PRODUCT: total.mul_(next); break;
                case MSCC_MIN: at::minimum_out(total, total, next); break;
                case MSCC_MAX: at::maximum_out(total, total, next); break;
                case MSCC_BAND: total.bitwise_and_(next); break;
                case MSCC_BOR: total.bitwise_or_(next); break;
                default: total.bitwise_xor_(next);
            }
        }
    });
    return total;
}

}  // namespace

WorkPtr Backend::broadcast(TensorList &tensors, const c10d::BroadcastOptions &opts) {
    Operation op("broadcast", c10d::OpType::BROADCAST, opts);
    const int root = rootOf(op, opts.rootRank, size_);
    const at::Tensor &tensor = only(op, tensors, "tensors");
    const auto grouped = [&](Tensors &owner) {
        return inPlace(MSCC_BROADCAST, owner.inTurn(tensor, "tensor", rank_ != root), MSCC_SUM,
                       root);
    };
    if (const auto work = putOff(op, tensor, grouped)) return *work;
    const bool onlyRead = rank_ == root && !tensor.is_contiguous();  // it may be an expanded view
    const Side side = onlyRead        ? &Tensors::input
                      : rank_ == root ? &Tensors::update
                                      : &Tensors::output;
    const Buffer both = (op.tensors.*side)(tensor, "tensor");
    if (onlyRead) op.tensors.mirror(tensor, {});
    addCall(op, mscc_broadcast, both.block.data, both.block.data, both.block.count, both.dtype,
            root);
    return submit(std::move(op));
}

// Most all-reduces need nothing copied, held or recorded, and an Operation would be a thirtieth of
// a small one's time. False, with nothing done, for all others.
bool Backend::allreduceAtOnce(const at::Tensor &tensor, const c10d::AllreduceOptions &opts) {
    if (opts.asyncOp || opts.reduceOp.op_ == c10d::ReduceOp::PREMUL_SUM || at::hasCallbacks() ||
        openBrackets_ != 0 || c10d::allow_inflight_collective_as_graph_input())
        return false;
    const std::optional<Buffer> both = outputAsItIs(tensor);
    if (!both || !mayUse(tensor.device())) return false;
    const mscc_reduction how = reductionOf(opts.reduceOp, tensor, "all_reduce").kind;
    mscc_call_options options = callOptions(tensor.device(), opts.timeout);
    const auto block = tensor.is_cuda() ? watchedBlockOf(tensor.storage()) : std::nullopt;
    options.storages = block ? &*block : nullptr;
    options.storage_count = block ? 1 : 0;
    const c10::Storage kept = tensor.is_cpu() ? tensor.storage() : c10::Storage();
    ++sequence_;
    const auto comm = handle_->get();
    const Reading reading(handle_->readers, tensor.is_cuda() ? comm.get() : nullptr);
    raiseUnlessOk(mscc_all_reduce(comm.get(), both->block.data, both->block.data, both->block.count,
                                  both->dtype, how, &options));
    noteUse(tensor.device(), true);
    return true;
}

WorkPtr Backend::allreduce(TensorList &tensors, const c10d::AllreduceOptions &opts) {
    if (tensors.size() == 1 && !isRecorded_ && allreduceAtOnce(tensors[0], opts)) return nullptr;
    if (!tensors.empty() && tensors[0].is_sparse()) return allreduce_sparse(tensors, opts);
    Operation op("all_reduce", c10d::OpType::ALLREDUCE, opts);
    op.require(!tensors.empty(), "the list of tensors is empty");
    const mscc_reduction how = op.reduceWith(opts.reduceOp, tensors[0]);
    if (tensors.size() == 1) {
        addAllReduce(op, op.tensors.update(tensors[0], "tensor"), how);
    } else {
        const at::Tensor total = reduceLocally(op, tensors, how);
        addAllReduce(op, op.tensors.input(total, "tensors"), how);
        for (const at::Tensor &tensor : tensors) op.tensors.mirror(tensor, total);
    }
    return submit(std::move(op));
}

WorkPtr Backend::allreduce_coalesced(TensorList &tensors,
                                     const c10d::AllreduceCoalescedOptions &opts) {
    Operation op("all_reduce_coalesced", c10d::OpType::ALLREDUCE_COALESCED, opts);
    const mscc_reduction how = reduceAllWith(op, opts.reduceOp, tensors);
    for (const at::Tensor &tensor : tensors)
        op.group.push_back(inPlace(MSCC_ALL_REDUCE, op.tensors.update(tensor, "tensors"), how));
    return submit(std::move(op));
}

WorkPtr Backend::reduce(TensorList &tensors, const c10d::ReduceOptions &opts) {
    Operation op("reduce", c10d::OpType::REDUCE, opts);
    const int root = rootOf(op, opts.rootRank, size_);
    const at::Tensor &tensor = only(op, tensors, "tensors");
    const mscc_reduction how = op.reduceWith(opts.reduceOp, tensor);
    const auto grouped = [&](Tensors &owner) {
        return inPlace(MSCC_REDUCE_TO_ROOT, owner.inTurn(tensor, "tensor", true), how, root);
    };
    if (const auto work = how == MSCC_PREMUL_SUM ? std::nullopt : putOff(op, tensor, grouped))
        return *work;
    const Buffer both = op.tensors.update(tensor, "tensor");
    addCall(op, mscc_reduce, both.block.data, both.block.data, both.block.count, both.dtype, how,
            root);
    return submit(std::move(op));
}

WorkPtr Backend::allgather(TensorLists &outputs, TensorList &inputs,
                           const c10d::AllgatherOptions &opts) {
    Operation op("all_gather", c10d::OpType::ALLGATHER, opts);
    addAllGather(op, only(op, outputs, "the list of tensor_lists"), only(op, inputs, "tensors"),
                 size_);
    return submit(std::move(op));
}

WorkPtr Backend::allgather_coalesced(TensorLists &outputs, TensorList &inputs,
                                     const c10d::AllgatherOptions &opts) {
    Operation op("all_gather_coalesced", c10d::OpType::ALLGATHER_COALESCED, opts);
    for (const TensorList &ofRank : outputs) requirePairs(op, ofRank, inputs);
    for (size_t i = 0; i < inputs.size(); i++) {
        TensorList column;
        for (const TensorList &ofRank : outputs) column.push_back(ofRank[i]);
        addAllGather(op, column, inputs[i], size_);
    }
    return submit(std::move(op));
}

WorkPtr Backend::_allgather_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::AllgatherOptions &opts) {
    Operation op("all_gather_into_tensor", c10d::OpType::_ALLGATHER_BASE, opts);
    const mscc_grouped_call call = allGatherOf(op, output, input, size_);
    addCall(op, mscc_all_gather, call.input, call.output, call.count, call.dtype);
    return submit(std::move(op));
}

WorkPtr Backend::allgather_into_tensor_coalesced(TensorList &outputs, TensorList &inputs,
                                                 const c10d::AllgatherOptions &opts) {
    Operation op("all_gather_into_tensor_coalesced", c10d::OpType::COALESCED, opts);
    requirePairs(op, outputs, inputs);
    for (size_t i = 0; i < inputs.size(); i++)
        op.group.push_back(allGatherOf(op, outputs[i], inputs[i], size_));
    return submit(std::move(op));
}

WorkPtr Backend::reduce_scatter(TensorList &outputs, TensorLists &inputs,
                                const c10d::ReduceScatterOptions &opts) {
    Operation op("reduce_scatter", c10d::OpType::REDUCE_SCATTER, opts);
    const at::Tensor &output = only(op, outputs, "outputs");
    const mscc_reduction how = op.reduceWith(opts.reduceOp, output);
    const Blocks from = blocksOf(op, &Tensors::input, only(op, inputs, "the list of input_lists"),
                                 "input_list", output, size_);
    const Buffer to = op.tensors.output(output, "output");
    addCall(op, mscc_reduce_scatter_blocks, from, to.block, to.dtype, how);
    return submit(std::move(op));
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                      const c10d::ReduceScatterOptions &opts) {
    Operation op("reduce_scatter_tensor", c10d::OpType::_REDUCE_SCATTER_BASE, opts);
    const mscc_grouped_call call =
        reduceScatterOf(op, output, input, op.reduceWith(opts.reduceOp, input), size_);
    addCall(op, mscc_reduce_scatter, call.input, call.output, call.count, call.dtype,
            call.reduction);
    return submit(std::move(op));
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(TensorList &outputs, TensorList &inputs,
                                                 const c10d::ReduceScatterOptions &opts) {
    Operation op("reduce_scatter_tensor_coalesced", c10d::OpType::COALESCED, opts);
    requirePairs(op, outputs, inputs);
    const mscc_reduction how = reduceAllWith(op, opts.reduceOp, inputs);
    for (size_t i = 0; i < inputs.size(); i++)
        op.group.push_back(reduceScatterOf(op, outputs[i], inputs[i], how, size_));
    return submit(std::move(op));
}

WorkPtr Backend::gather(TensorLists &outputs, TensorList &inputs, const c10d::GatherOptions &opts) {
    Operation op("gather", c10d::OpType::GATHER, opts);
    const int root = rootOf(op, opts.rootRank, size_);
    const Buffer from = op.tensors.input(only(op, inputs, "tensors"), "tensor");
    const Blocks to =
        rootBlocks(op, &Tensors::output, outputs, "gather_list", inputs[0], rank_ == root, size_);
    addCall(op, mscc_gather_blocks, from.block, to, from.dtype, root);
    return submit(std::move(op));
}

#if MSCC_TORCH_AT_LEAST(14)
WorkPtr Backend::gather_single(at::Tensor &output, at::Tensor &input,
                               const c10d::GatherOptions &opts) {
    Operation op("gather_single", c10d::OpType::GATHER, opts);
    const int root = rootOf(op, opts.rootRank, size_);
    if (rank_ == root) requireParts(op, output, "output", input, "input", size_);
    const Buffer from = op.tensors.input(input, "input");
    const Buffer to = rank_ == root ? op.tensors.output(output, "output") : Buffer{};
    addCall(op, mscc_gather, from.block.data, to.block.data, from.block.count, from.dtype, root);
    return submit(std::move(op));
}
#endif

WorkPtr Backend::scatter(TensorList &outputs, TensorLists &inputs,
                         const c10d::ScatterOptions &opts) {
    Operation op("scatter", c10d::OpType::SCATTER, opts);
    const int root = rootOf(op, opts.rootRank, size_);
    const at::Tensor &output = only(op, outputs, "tensors");
    const Blocks from =
        rootBlocks(op, &Tensors::input, inputs, "scatter_list", output, rank_ == root, size_);
    const Buffer to = op.tensors.output(output, "tensor");
    addCall(op, mscc_scatter_blocks, from, to.block, to.dtype, root);
    return submit(std::move(op));
}

WorkPtr Backend::alltoall(TensorList &outputs, TensorList &inputs,
                          const c10d::AllToAllOptions &opts) {
    Operation op("all_to_all", c10d::OpType::ALLTOALL, opts);
    op.require(!inputs.empty(), "input_tensor_list is empty");
    const Blocks from =
        blocksOf(op, &Tensors::input, inputs, "input_tensor_list", inputs[0], size_);
    const Blocks to =
        blocksOf(op, &Tensors::output, outputs, "output_tensor_list", inputs[0], size_);
    addAllToAll(op, to, from, travelsAs(inputs[0]));
    return submit(std::move(op));
}

WorkPtr Backend::alltoall_base(at::Tensor &output, at::Tensor &input,
                               std::vector<int64_t> &outputSplits,
                               std::vector<int64_t> &inputSplits,
                               const c10d::AllToAllOptions &opts) {
    Operation op("all_to_all_single", c10d::OpType::ALLTOALL_BASE, opts);
    requireSameDtype(op, output, "output", input);
    const Buffer from = op.tensors.input(input, "input"), to = op.tensors.output(output, "output");
    addAllToAll(op, splitRows(op, output, to.block, outputSplits, "output_split_sizes", size_),
                splitRows(op, input, from.block, inputSplits, "input_split_sizes", size_),
                from.dtype);
    op.inputSplits = inputSplits;
    op.outputSplits = outputSplits;
    return submit(std::move(op));
}

// The barrier runs on the host, where all ranks can join it. A rank that has used a GPU first waits
// for its current stream and for the group's, as NCCL's barrier does. Under capture the host cannot
// wait, so the barrier is a kernel.
WorkPtr Backend::barrier(const c10d::BarrierOptions &opts) {
    launchPutOff();
    Operation op("barrier", c10d::OpType::BARRIER, opts);
    op.steps.emplace_back(mscc_barrier);
    int gpu = usedGpu_;
    if (gpu < 0 && bound_device_id_) gpu = static_cast<uint8_t>(bound_device_id_->index());
    if (gpu < 0 && !opts.device_ids.empty() && at::hasCUDA())
        gpu = static_cast<int>(opts.device_ids[0]);
    if (gpu < 0) return submit(std::move(op));

    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
    const c10::Stream current = currentStream(device);
    if (isCapturing(current)) {
        op.tensors.runOn(device);
        return submit(std::move(op));
    }
    current.synchronize();
    if (usedGpu_ < 0) return submit(std::move(op));

    mscc_call_options onGpu = callOptions(device, opts.timeout);
    raiseUnlessOk(mscc_comm_stream(handle_->get().get(), gpu, &onGpu.stream));
    const c10::Stream own = wrapStream(device, onGpu.stream);
    own.synchronize();
    // A second barrier, on the GPU, detects a peer that makes a CUDA collective instead.
    if (hasGpuCollectives_) {
        const auto comm = handle_->get();
        const Reading reading(handle_->readers, comm.get());
        raiseUnlessOk(mscc_barrier(comm.get(), &onGpu));
    }
    WorkPtr work = submit(std::move(op));
    if (!opts.asyncOp) {
        own.synchronize();
        handle_->check();
    }
    return work;
}

// Any barrier that times out names all the absent ranks, on every rank that came.
void Backend::monitoredBarrier(const c10d::BarrierOptions &opts, bool /*waitAllRanks*/) {
    Operation op("monitored_barrier", c10d::OpType::BARRIER, opts);
    op.asynchronous = false;
    op.steps.emplace_back(mscc_barrier);
    submit(std::move(op));
}

}  // namespace mscc
