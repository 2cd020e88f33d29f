#include "tensors.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "allocator.hpp"

namespace mscc {
namespace {

std::optional<mscc_dtype> dtypeOf(at::ScalarType type) {
    switch (type) {
        case at::kByte: return MSCC_UINT8;
        case at::kChar: return MSCC_INT8;
        case at::kUInt16: return MSCC_UINT16;
        case at::kShort: return MSCC_INT16;
        case at::kUInt32: return MSCC_UINT32;
        case at::kInt: return MSCC_INT32;
        case at::kUInt64: return MSCC_UINT64;
        case at::kLong: return MSCC_INT64;
        case at::kBool: return MSCC_BOOL;
        case at::kHalf: return MSCC_FLOAT16;
        case at::kBFloat16: return MSCC_BFLOAT16;
        case at::kFloat: return MSCC_FLOAT32;
        case at::kDouble: return MSCC_FLOAT64;
        case at::kFloat8_e4m3fn: return MSCC_FLOAT8_E4M3FN;
        case at::kFloat8_e5m2: return MSCC_FLOAT8_E5M2;
        case at::kFloat8_e4m3fnuz: return MSCC_FLOAT8_E4M3FNUZ;
        case at::kFloat8_e5m2fnuz: return MSCC_FLOAT8_E5M2FNUZ;
        case at::kComplexHalf: return MSCC_COMPLEX32;
        case at::kComplexFloat: return MSCC_COMPLEX64;
        case at::kComplexDouble: return MSCC_COMPLEX128;
        default: return std::nullopt;
    }
}

Buffer bufferOf(const at::Tensor &tensor, const void *data) {
    const mscc_dtype dtype = travelsAs(tensor);
    const size_t count =
        dtype == MSCC_UINT8 ? tensor.nbytes() : static_cast<size_t>(tensor.numel());
    return {{const_cast<void *>(data), count}, dtype};
}

bool isDense(const at::Tensor &tensor) {
    return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool hasEngine(const at::Tensor &tensor) {
    return tensor.is_cpu() || tensor.is_cuda();
}

bool isPlain(const at::Tensor &tensor) {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Leaves and inference tensors may be written to here, and their versions stay as they are.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// From its first element to the end of its last.
size_t spanOf(const at::Tensor &tensor) {
    if (tensor.is_contiguous()) return tensor.nbytes();
    return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// FSDP frees a storage under its views.
bool fitsStorage(const at::Tensor &tensor) {
    const size_t span = spanOf(tensor);
    return span == 0 ||
           (tensor.has_storage() &&
            tensor.storage_offset() * tensor.itemsize() + span <= tensor.storage().nbytes());
}

uintptr_t startOf(const at::Tensor &tensor) {
    return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

// The columns of a matrix overlap as spans, and share nothing.
bool shareBytes(const at::Tensor &one, const at::Tensor &other) {
    if (!overlap(one, other)) return false;
    const uintptr_t start = std::min(startOf(one), startOf(other));
    const uintptr_t end = std::max(startOf(one) + spanOf(one), startOf(other) + spanOf(other));
    const int64_t unit = std::gcd(std::gcd(one.element_size(), other.element_size()),
                                  static_cast<int64_t>(startOf(one) - startOf(other)));
    const at::Tensor marks = at::zeros({static_cast<int64_t>(end - start) / unit},
                                       at::TensorOptions(at::kBool).device(at::kCPU));
    const auto marksOf = [&](const at::Tensor &tensor) {
        std::vector<int64_t> sizes = tensor.sizes().vec(), strides = tensor.strides().vec();
        for (int64_t &stride : strides) stride *= tensor.element_size() / unit;
        sizes.push_back(tensor.element_size() / unit);
        strides.push_back(1);
        return marks.as_strided(sizes, strides,
                                static_cast<int64_t>(startOf(tensor) - start) / unit);
    };
    marksOf(one).fill_(true);
    return marksOf(other).any().item<bool>();
}

}  // namespace

mscc_dtype travelsAs(const at::Tensor &tensor) {
    return dtypeOf(tensor.scalar_type()).value_or(MSCC_UINT8);
}

std::optional<Buffer> outputAsItIs(const at::Tensor &tensor) {
    if (!isDense(tensor) || !hasEngine(tensor) || !isPlain(tensor) || !fitsStorage(tensor))
        return std::nullopt;
    return bufferOf(tensor, tensor.mutable_data_ptr());
}

bool overlap(const at::Tensor &one, const at::Tensor &other) {
    for (const at::Tensor &tensor : {one, other}) {
        if (!isDense(tensor) || !hasEngine(tensor) || tensor.numel() == 0 || !fitsStorage(tensor))
            return false;
    }
    return startOf(one) < startOf(other) + spanOf(other) &&
           startOf(other) < startOf(one) + spanOf(one);
}

at::Tensor aliasOf(const at::Tensor &tensor, const c10::Storage &storage) {
    auto alias =
        c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(storage),
                                             tensor.key_set() - c10::python_ks, tensor.dtype());
    alias->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return at::Tensor(std::move(alias));
}

void Tensors::admit(const at::Tensor &tensor, const char *argument) {
    require(isDense(tensor), operation_, ": ", argument, " must be a dense tensor");
    require(hasEngine(tensor), operation_, ": ", argument, " is on device ", tensor.device(),
            "; it must be on the CPU or a CUDA device");
    require(fitsStorage(tensor), operation_, ": ", argument,
            " reaches beyond its storage, which has been freed or made smaller");
    if (!device_) device_ = tensor.device();
    require(tensor.device() == *device_, operation_, ": ", argument, " is on device ",
            tensor.device(), ", but another tensor of the call is on ", *device_);
}

void Tensors::watch(const at::Tensor &tensor) {
    if (!tensor.is_cuda() || !tensor.has_storage()) return;
    if (const auto block = watchedBlockOf(tensor.storage())) watchedBlocks.push_back(*block);
}

const c10::Storage &Tensors::keep(const at::Tensor &tensor) {
    watch(tensor);
    if (asynchronous_) return storages.keep(tensor, tensor.is_cpu());
    return tensor.is_cpu() ? storages.keep(tensor, false)
                           : tensor.storage();  // other threads run on
}

bool Tensors::overlapsOutput(const at::Tensor &tensor) const {
    if (outputSpans_.empty() || tensor.numel() == 0) return false;
    const auto after = outputSpans_.lower_bound(startOf(tensor) + spanOf(tensor));
    return after != outputSpans_.begin() && std::prev(after)->second > startOf(tensor);
}

void Tensors::noteOutput(const at::Tensor &tensor) {
    outputs_.push_back(tensor);
    if (tensor.numel() == 0) return;
    uintptr_t start = startOf(tensor), end = start + spanOf(tensor);
    for (auto after = outputSpans_.upper_bound(end);
         after != outputSpans_.begin() && std::prev(after)->second >= start;) {
        start = std::min(start, std::prev(after)->first);
        end = std::max(end, std::prev(after)->second);
        outputSpans_.erase(std::prev(after));
    }
    outputSpans_.emplace(start, end);
}

at::Tensor Tensors::view(const at::Tensor &tensor, const char *argument) {
    admit(tensor, argument);
    return aliasOf(tensor, keep(tensor));
}

at::Tensor Tensors::standIn(const at::Tensor &tensor, bool filled) {
    const BelowAutograd guard;
    const at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
    watch(copy);
    storages.keep(copy, false);
    if (filled) beforehand([copy, from = aliasOf(tensor, keep(tensor))] { copy.copy_(from); });
    return copy;
}

bool Tensors::isUsable(const at::Tensor &tensor) const {
    return isPlain(tensor) && !overlapsOutput(tensor) && startOf(tensor) % alignment_ == 0;
}

Buffer Tensors::input(const at::Tensor &tensor, const char *argument) {
    admit(tensor, argument);
    inputs_.push_back(tensor);
    if (isUsable(tensor)) {
        keep(tensor);
        return bufferOf(tensor, tensor.const_data_ptr());
    }
    const at::Tensor copy = standIn(tensor, true);
    return bufferOf(copy, copy.const_data_ptr());
}

Buffer Tensors::inPlace(const at::Tensor &tensor) {
    const Buffer buffer = bufferOf(tensor, tensor.mutable_data_ptr());
    keep(tensor);
    storages.noteOutput(tensor);
    noteOutput(tensor);
    return buffer;
}

Buffer Tensors::written(const at::Tensor &tensor, const char *argument, bool alsoRead) {
    admit(tensor, argument);
    return isUsable(tensor) ? inPlace(tensor) : copied(tensor, argument, alsoRead);
}

Buffer Tensors::copied(const at::Tensor &tensor, const char *argument, bool alsoRead) {
    require(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, operation_, ": ", argument,
            " is written to, but its elements overlap in memory; clone() it");
    const at::Tensor copy = standIn(tensor, alsoRead);
    mirror(tensor, copy);
    return bufferOf(copy, copy.mutable_data_ptr());
}

Buffer Tensors::output(const at::Tensor &tensor, const char *argument) {
    return written(tensor, argument, false);
}

Buffer Tensors::update(const at::Tensor &tensor, const char *argument) {
    return written(tensor, argument, true);
}

Buffer Tensors::outputThroughCopy(const at::Tensor &tensor, const char *argument) {
    admit(tensor, argument);
    return copied(tensor, argument, false);
}

Buffer Tensors::inTurn(const at::Tensor &tensor, const char *argument, bool isWritten) {
    admit(tensor, argument);
    if (isPlain(tensor) && preparations_.empty()) return inPlace(tensor);
    // A copy is made before all calls, and written back after them.
    for (const at::Tensor &earlier : outputs_) {
        require(
            !shareBytes(tensor, earlier), operation_, ": ", argument,
            " shares memory with that of an earlier call of the block, so all must be contiguous");
    }
    if (isWritten || isPlain(tensor)) return update(tensor, argument);
    const Buffer copy = input(tensor, argument);
    mirror(tensor, {});
    return copy;
}

void Tensors::mirror(const at::Tensor &tensor, const at::Tensor &source) {
    noteOutput(tensor);
    if (!source.defined()) return;
    copies_.emplace_back(aliasOf(tensor, keep(tensor)), source);
    storages.noteOutput(tensor);
}

void Tensors::prepare() const {
    const BelowAutograd guard;
    for (const auto &step : preparations_) step();
}

void Tensors::writeBack() const {
    const BelowAutograd guard;
    for (const auto &[to, from] : copies_) to.copy_(from);
}

void Tensors::releaseCopies() {
    inputs_.clear();
    preparations_.clear();
    copies_.clear();
}

Reduction reductionOf(const c10d::ReduceOp &op, const at::Tensor &tensor, const char *operation) {
    require(dtypeOf(tensor.scalar_type()).has_value(), operation,
            ": no reduction op has a meaning for dtype ", tensor.scalar_type());
    switch (op.op_) {
        case c10d::ReduceOp::SUM: return {MSCC_SUM, 0, {}};
        case c10d::ReduceOp::AVG: return {MSCC_AVG, 0, {}};
        case c10d::ReduceOp::PRODUCT: return {MSCC_PRODUCT, 0, {}};
        case c10d::ReduceOp::MIN: return {MSCC_MIN, 0, {}};
        case c10d::ReduceOp::MAX: return {MSCC_MAX, 0, {}};
        case c10d::ReduceOp::BAND: return {MSCC_BAND, 0, {}};
        case c10d::ReduceOp::BOR: return {MSCC_BOR, 0, {}};
        case c10d::ReduceOp::BXOR: return {MSCC_BXOR, 0, {}};
        default: break;
    }
    require(op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_, operation,
            ": op is not a reduction");
    const auto *premul = static_cast<const c10d::NCCLPreMulSumSupplement *>(op.supplement_.get());
    const at::Tensor &factor = premul->tensor_factor;
    if (!factor.defined()) return {MSCC_PREMUL_SUM, premul->double_factor, {}};
    // Converting it to an integer would truncate it.
    if ((factor.is_cpu() && tensor.is_cuda()) || c10::isIntegralType(tensor.scalar_type(), true))
        return {MSCC_PREMUL_SUM, factor.item<double>(), {}};
    return {MSCC_PREMUL_SUM, 0, factor.detach().to(c10::toRealValueType(tensor.scalar_type()))};
}

}  // namespace mscc
