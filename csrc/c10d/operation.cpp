#include "operation.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace mscc {
namespace {

template <void (Tensors::*kCopy)() const>
Operation::Step inTurn(Tensors &tensors) {
    const auto copy = [](void *context) noexcept {
        try {
            (static_cast<const Tensors *>(context)->*kCopy)();
            return MSCC_OK;
        } catch (const std::exception &error) {
            mscc_set_last_error(c10::GetExceptionString(error).c_str());
            return MSCC_ERR_SYSTEM;
        }
    };
    return [copy, &tensors](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_run_in_turn(comm, copy, &tensors, options);
    };
}

// Earlier collectives may still be writing what we copy, and later ones read what we write back.
// Transfers are ordered with nothing.
void addCopies(Operation &operation, Tensors &tensors) {
    auto &steps = operation.steps;
    if (!operation.transfers.empty()) return tensors.prepare();
    if (tensors.needsPreparing()) steps.insert(steps.begin(), inTurn<&Tensors::prepare>(tensors));
    if (tensors.needsWritingBack()) steps.push_back(inTurn<&Tensors::writeBack>(tensors));
}

void runSteps(Operation &operation, mscc_comm *comm, const mscc_call_options &options) {
    addCopies(operation, operation.tensors);
    for (const Operation::Step &step : operation.steps) raiseUnlessOk(step(comm, &options));
    if (!operation.transfers.empty()) operation.tensors.writeBack();
}

WorkPtr startOnHost(Operation operation, const std::shared_ptr<Handle> &handle, mscc_comm *comm,
                    const mscc_call_options &options, uint64_t sequence) {
    auto work = c10::make_intrusive<HostWork>(handle, operation.type, sequence,
                                              std::move(operation.tensors), operation.span);
    if (!operation.transfers.empty()) work->setTransfers(operation.sender);
    addCopies(operation, work->tensors());
    for (const Operation::Step &step : operation.steps) {
        raiseUnlessOk(
            work->attach(options, [&](const mscc_call_options *own) { return step(comm, own); }));
    }
    work->seal();
    return work;
}

WorkPtr startOnGpu(Operation operation, const std::shared_ptr<Handle> &handle, mscc_comm *comm,
                   mscc_call_options options, uint64_t sequence) {
    const c10::Device device = operation.tensors.device();
    const mscc_transfer *first = operation.transfers.empty() ? nullptr : operation.transfers.data();
    raiseUnlessOk(first ? mscc_comm_transfer_stream(comm, device.index(), first->peer,
                                                    first->direction, &options.stream)
                        : mscc_comm_stream(comm, device.index(), &options.stream));
    const c10::Stream callers = currentStream(device), own = wrapStream(device, options.stream);
    c10::Event event = handle->takeEvent();
    event.record(callers);
    event.block(own);
    handle->returnEvent(std::move(event));
    const c10::StreamGuard guard(own);
    auto events = std::make_shared<CudaEvents>(handle, own, operation.isTimed);
    uint64_t ticket = 0;
    options.ticket = &ticket;
    try {
        runSteps(operation, comm, options);
    } catch (...) {
        operation.tensors.storages.recordOn(own);  // some steps may have been enqueued
        throw;
    }
    auto work = c10::make_intrusive<CudaWork>(
        handle, operation.type, sequence, std::move(operation.tensors), std::move(events), callers);
    if (first) work->setTransfers(operation.sender, std::move(operation.transfers), ticket);
    return work;
}

// Under allow_inflight_collective_as_graph_input, torch keeps even a blocking call's Work, and may
// wait for it.
WorkPtr workOfFinished(Operation operation, const std::shared_ptr<Handle> &handle,
                       uint64_t sequence) {
    if (!c10d::allow_inflight_collective_as_graph_input()) return nullptr;
    if (const c10::Device device = operation.tensors.device(); device.is_cuda()) {
        const c10::Stream stream = currentStream(device);
        return c10::make_intrusive<CudaWork>(
            handle, operation.type, sequence, std::move(operation.tensors),
            std::make_shared<CudaEvents>(handle, stream, false), stream);
    }
    auto work = c10::make_intrusive<HostWork>(handle, operation.type, sequence,
                                              std::move(operation.tensors));
    work->seal();
    return work;
}

}  // namespace

c10::Stream currentStream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
}

c10::Stream wrapStream(c10::Device device, void *stream) {
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(stream));
}

mscc_call_options callOptions(c10::Device device, std::chrono::milliseconds timeout) {
    mscc_call_options options{};
    options.struct_size = sizeof options;
    options.timeout_ms = std::max<int64_t>(timeout.count(), 0);
    options.engine = device.is_cuda() ? MSCC_CUDA : MSCC_HOST;
    options.device = device.is_cuda() ? device.index() : 0;
    if (device.is_cuda()) options.stream = currentStream(device).native_handle();
    return options;
}

mscc_reduction Operation::reduceWith(const c10d::ReduceOp &op, const at::Tensor &tensor) {
    const Reduction reduction = reductionOf(op, tensor, tensors.operation());
    factor = reduction.factor;
    if (reduction.factorTensor.defined())
        factorAt = tensors.input(reduction.factorTensor, "the op's factor").block.data;
    return reduction.kind;
}

WorkPtr Operation::run(const std::shared_ptr<Handle> &handle, uint64_t sequence) && {
    const auto comm = handle->get();
    if (!group.empty()) {
        steps.emplace_back([calls = std::move(group)](mscc_comm *of, const mscc_call_options *how) {
            return mscc_group(of, calls.data(), calls.size(), how);
        });
    }
    const c10::Device device = tensors.device();
    mscc_call_options options = callOptions(device, timeout);
    options.factor = factor;
    options.factor_at = factorAt;
    const auto blocks = std::move(tensors.watchedBlocks);  // the tensors may move to a Work
    options.storages = blocks.data();
    options.storage_count = blocks.size();
    if (steps.size() > 1 || tensors.needsPreparing() || (asynchronous && device.is_cuda())) {
        // Bad input must not leave half of the calls made, or our stream forked from a capture.
        options.check_only = 1;
        for (const Step &step : steps) raiseUnlessOk(step(comm.get(), &options));
        options.check_only = 0;
    }
    if (!device.is_cuda() && asynchronous)
        return startOnHost(std::move(*this), handle, comm.get(), options, sequence);
    const Reading reading(handle->readers,
                          device.is_cuda() && transfers.empty() ? comm.get() : nullptr);
    if (asynchronous) return startOnGpu(std::move(*this), handle, comm.get(), options, sequence);
    runSteps(*this, comm.get(), options);
    return workOfFinished(std::move(*this), handle, sequence);
}

}  // namespace mscc
