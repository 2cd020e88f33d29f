#include "backend.hpp"

#include <ATen/record_function.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

namespace mscc {
namespace {

struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Handle>> handles;
};

Registry &registry() {
    static auto *const instance = new Registry;  // groups may outlive static destructors
    return *instance;
}

int64_t elementsOf(const TensorList &tensors) {
    int64_t total = 0;
    for (const at::Tensor &tensor : tensors) total += tensor.numel();
    return total;
}

}  // namespace

void Backend::adopt(std::shared_ptr<Handle> handle) {
    if (handle_) handle->takeFailureHooks(*handle_);
    handle_ = std::move(handle);
    handle_->callbacks->setTimeout(options_.timeout);
    if (c10d::getCvarBool({"TORCH_NCCL_ENABLE_TIMING"}, false)) isTimed_ = true;
    const std::lock_guard lock(registry().mutex);
    std::erase_if(registry().handles, [](const auto &known) { return known.expired(); });
    registry().handles.push_back(handle_);
}

Backend::~Backend() {
    handle_->close();
}

std::vector<std::shared_ptr<Handle>> Backend::openHandles() {
    std::vector<std::shared_ptr<Handle>> open;
    const std::lock_guard lock(registry().mutex);
    for (const auto &known : registry().handles) {
        if (auto handle = known.lock(); handle && handle->find()) open.push_back(std::move(handle));
    }
    return open;
}

// A copy, since torch changes what it is given.
c10::intrusive_ptr<Backend::Options> Backend::options() const {
    return c10::make_intrusive<Options>(options_);
}

void Backend::rename(const std::string &name) {
    options_.group_name = name;
    raiseUnlessOk(mscc_comm_rename(handle_->get().get(), name.c_str(), nullptr));
}

// The keys are those of torch's NCCL backend.
std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
    const mscc_gpu_memory memory = mscc_comm_gpu_memory(handle_->get().get());
    return {{"suspend", memory.suspendable},
            {"suspended", memory.suspended},
            {"persist", memory.persistent},
            {"total", memory.suspendable + memory.persistent}};
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
    options_.timeout = timeout;
    handle_->callbacks->setTimeout(timeout);
    if (const auto comm = handle_->find())
        mscc_comm_set_timeout(comm.get(), millisecondsOf(timeout));
}

void Backend::extendTimeout(std::chrono::milliseconds extra) {
    if (const auto comm = handle_->find())
        mscc_comm_add_ephemeral_timeout(comm.get(), extra.count());
}

c10d::ErrorType Backend::getError() {
    const auto comm = handle_->find();
    const mscc_status status = comm ? mscc_comm_check(comm.get()) : MSCC_OK;
    if (status == MSCC_OK) return c10d::ErrorType::SUCCESS;
    noteTold(status, mscc_last_error());
    return status == MSCC_ERR_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void Backend::waitForPendingWorks() {
    raiseUnlessOk(mscc_comm_drain(handle_->get().get(), -1));
}

WorkPtr Backend::runProfiled(Operation operation, uint64_t sequence) {
    const TensorList outputs = operation.tensors.outputs();
    const TensorList inputs =
        operation.tensors.inputs().empty() ? outputs : operation.tensors.inputs();
    const std::string name = operation.tensors.operation();
    const auto &global = options_.global_ranks_in_group;
    const int first = global.empty() ? 0 : static_cast<int>(global[0]);
    int stride = global.size() > 1 ? static_cast<int>(global[1]) - first : 1;
    for (size_t i = 0; i < global.size(); i++) {
        if (static_cast<int>(global[i]) != first + stride * static_cast<int>(i)) stride = -1;
    }
    RECORD_PARAM_COMMS_DATA(
        std::make_tuple(static_cast<int64_t>(sequence), !operation.transfers.empty()),
        std::make_tuple(pg_uid_, pg_desc_), inputs, outputs, rank_, name.c_str(),
        elementsOf(inputs), elementsOf(outputs),
        inputs.empty() ? at::kByte : inputs[0].scalar_type(), operation.inputSplits,
        operation.outputSplits, first, stride, size_);
    // On a GPU the profiler itself draws the scope over the kernels that were launched in it.
    if (operation.asynchronous && !operation.tensors.device().is_cuda()) {
        operation.span = {"mscc:" + name, inputs};
        return std::move(operation).run(handle_, sequence);
    }
    const std::vector<c10::IValue> shapes(inputs.begin(), inputs.end());
    {
        RECORD_USER_SCOPE_WITH_INPUTS(
            "mscc:" + name, c10::ArrayRef<const c10::IValue>(shapes.data(), shapes.size()));
        return std::move(operation).run(handle_, sequence);
    }
}

bool Backend::mayUse(c10::Device device) const {
    return !device.is_cuda() || !bound_device_id_ || device == *bound_device_id_;
}

void Backend::noteUse(c10::Device device, bool collective) {
    if (!device.is_cuda()) return;
    usedGpu_.store(device.index(), std::memory_order_relaxed);
    if (collective) hasGpuCollectives_.store(true, std::memory_order_relaxed);
}

WorkPtr Backend::start(Operation operation) {
    const c10::Device device = operation.tensors.device();
    if (bound_device_id_) {
        operation.require(mayUse(device), "the tensor is on device ", device,
                          ", but the group is bound to ", *bound_device_id_);
    }
    operation.isTimed = isTimed_.load(std::memory_order_relaxed);
    const bool collective = operation.transfers.empty();
    const uint64_t sequence = collective ? ++sequence_ : sequence_.load();
    WorkPtr work = at::hasCallbacks() ? runProfiled(std::move(operation), sequence)
                                      : std::move(operation).run(handle_, sequence);
    noteUse(device, collective);
    return work;
}

// torch's flight recorder registers one, and says nothing else of itself.
void Backend::registerAbortHook(int64_t id, std::function<void()> hook) {
    isRecorded_ = c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 1) > 0;
    handle_->setFailureHook(id, std::move(hook));
}

WorkPtr Backend::submitUnrecorded(Operation operation) {
    launchPutOff();
    WorkPtr work = start(std::move(operation));
    if (work) addToBracket(work);
    return work;
}

// The recorder shows a call that has no Work as pending for ever, so a synchronous one gets one
// too.
WorkPtr Backend::submit(Operation operation) {
    const c10::Device device = operation.tensors.device();
    if (!isRecorded_.load(std::memory_order_relaxed) || operation.asynchronous ||
        (device.is_cuda() && isCapturing(currentStream(device))))
        return submitUnrecorded(std::move(operation));
    const c10d::OpType type = operation.type;
    Tensors none(operation.tensors.operation(), false);
    none.runOn(device);
    if (device.is_cuda()) {
        const c10::Stream stream = currentStream(device);
        auto events = std::make_shared<CudaEvents>(handle_, stream, isTimed_);
        if (WorkPtr work = submitUnrecorded(std::move(operation))) return work;
        return c10::make_intrusive<CudaWork>(handle_, type, sequence_, std::move(none),
                                             std::move(events), stream);
    }
    const auto own = c10::make_intrusive<HostWork>(handle_, type, sequence_ + 1, std::move(none));
    const WorkPtr work = submitUnrecorded(std::move(operation));
    own->seal();
    return work ? work : WorkPtr(own);
}

}  // namespace mscc
