// One c10d operation on its way to libmscc: its tensors, and the calls that carry it out.
#pragma once

#include <functional>

#include "work.hpp"

namespace mscc {

// The options of an operation for which c10d has none.
struct Asynchronous {
    bool asyncOp = true;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

struct Blocking {
    bool asyncOp = false;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

struct Operation {
    using Step = std::function<mscc_status(mscc_comm *, const mscc_call_options *)>;

    template <class Options>
    Operation(const char *name, c10d::OpType type, const Options &options)
        : tensors(name, options.asyncOp),
          type(type),
          asynchronous(options.asyncOp),
          timeout(options.timeout) {}

    // Checks, with an error that names the operation.
    template <class... Words>
    void require(bool condition, const Words &...words) const {
        mscc::require(condition, tensors.operation(), ": ", words...);
    }

    // Returns the kind, for the steps.
    mscc_reduction reduceWith(const c10d::ReduceOp &op, const at::Tensor &tensor);

    // Null unless asynchronous, or torch needs a Work to wait for.
    WorkPtr run(const std::shared_ptr<Handle> &handle, uint64_t sequence) &&;

    Tensors tensors;
    c10d::OpType type;
    bool asynchronous;
    std::chrono::milliseconds timeout;
    std::vector<Step> steps;
    std::vector<mscc_grouped_call> group;  // one more step, if there are any
    double factor = 0;
    const void *factorAt = nullptr;
    bool isTimed = false;
    ProfilerSpan span;

    // Transfers only. They use the stream of the first, and a lone receive learns its sender.
    std::vector<mscc_transfer> transfers;
    std::shared_ptr<int> sender;
    std::vector<int64_t> inputSplits, outputSplits;  // for the profiler
};

// The current stream of `device`, and one of libmscc's as torch sees it.
c10::Stream currentStream(c10::Device device);
c10::Stream wrapStream(c10::Device device, void *stream);

// For a call that blocks the host, or on a GPU goes to the current stream.
mscc_call_options callOptions(c10::Device device, std::chrono::milliseconds timeout);

}  // namespace mscc
