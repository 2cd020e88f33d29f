// Tensors as libmscc sees them: bytes in their logical order.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>
#include <vector>

#include "errors.hpp"
#include "storages.hpp"

namespace mscc {

struct Buffer {
    mscc_block block{};
    mscc_dtype dtype = MSCC_UINT8;
};

// A dtype that libmscc does not know travels as bytes.
mscc_dtype travelsAs(const at::Tensor &tensor);

// Null if Tensors::update would refuse the tensor or copy it.
std::optional<Buffer> outputAsItIs(const at::Tensor &tensor);

// The tensors of one operation, which acts as if it read all inputs and then wrote its outputs in
// order. A tensor travels through a copy if it overlaps an output that was named before it, or if
// it is not contiguous, so its layout means nothing to the other ranks.
class Tensors {
  public:
    Tensors(const char *operation, bool asynchronous)
        : operation_(operation), asynchronous_(asynchronous) {}

    // For a tensor that is read, written, or both. `argument` names it in errors.
    Buffer input(const at::Tensor &tensor, const char *argument);
    Buffer output(const at::Tensor &tensor, const char *argument);
    Buffer update(const at::Tensor &tensor, const char *argument);

    // An output that must not be written while the call's inputs are read.
    Buffer outputThroughCopy(const at::Tensor &tensor, const char *argument);

    // For one of several calls that run in turn, each of which sees what the earlier ones wrote.
    Buffer inTurn(const at::Tensor &tensor, const char *argument, bool isWritten);

    // From now on a tensor that starts elsewhere than at such a multiple travels through a copy.
    void alignTo(size_t bytes) { alignment_ = bytes; }

    // Its elements, whatever becomes of the tensor itself.
    at::Tensor view(const at::Tensor &tensor, const char *argument);

    // Adds to what prepare() does.
    void beforehand(std::function<void()> step) { preparations_.push_back(std::move(step)); }

    // Makes `tensor` an output that gets the final value of `source`, if that is defined.
    void mirror(const at::Tensor &tensor, const at::Tensor &source);

    // For an operation that has no tensors.
    void runOn(c10::Device device) { device_ = device; }

    // These run in the operation's turn, before and after its calls; on a GPU, on its stream.
    void prepare() const;
    void writeBack() const;
    bool needsPreparing() const { return !preparations_.empty(); }
    bool needsWritingBack() const { return !copies_.empty(); }

    // Once the operation is over, or no longer needs them.
    void releaseCopies();

    const char *operation() const { return operation_; }
    c10::Device device() const { return device_.value_or(c10::kCPU); }
    const std::vector<at::Tensor> &inputs() const { return inputs_; }
    const std::vector<at::Tensor> &outputs() const { return outputs_; }

    Storages storages;
    c10::SmallVector<mscc_block, 2> watchedBlocks;  // for mscc_call_options.storages

  private:
    void admit(const at::Tensor &tensor, const char *argument);
    void watch(const at::Tensor &tensor);
    const c10::Storage &keep(const at::Tensor &tensor);
    at::Tensor standIn(const at::Tensor &tensor, bool filled);
    bool isUsable(const at::Tensor &tensor) const;
    Buffer inPlace(const at::Tensor &tensor);
    Buffer copied(const at::Tensor &tensor, const char *argument, bool alsoRead);
    Buffer written(const at::Tensor &tensor, const char *argument, bool alsoRead);
    bool overlapsOutput(const at::Tensor &tensor) const;
    void noteOutput(const at::Tensor &tensor);

    const char *operation_;
    bool asynchronous_;
    size_t alignment_ = 1;
    std::optional<c10::Device> device_;
    std::vector<at::Tensor> inputs_, outputs_;
    std::map<uintptr_t, uintptr_t> outputSpans_;  // from start to end; none touches another
    std::vector<std::function<void()>> preparations_;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from
};

// Whether the spans from their first elements to their last do. False unless both have memory.
bool overlap(const at::Tensor &one, const at::Tensor &other);

// A tensor of its own over the same elements of `storage`.
at::Tensor aliasOf(const at::Tensor &tensor, const c10::Storage &storage);

struct Reduction {
    mscc_reduction kind = MSCC_SUM;
    double factor = 0;
    at::Tensor factorTensor;
};

// Refuses a dtype that libmscc can only move.
Reduction reductionOf(const c10d::ReduceOp &op, const at::Tensor &tensor, const char *operation);

}  // namespace mscc
