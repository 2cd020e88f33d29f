#include "backend.hpp"

#include <ATen/record_function.h>

#include <algorithm>
#include <limits>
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

// To torch, zero means none.
int64_t millisecondsOf(std::chrono::milliseconds timeout) {
    return timeout.count() > 0 ? timeout.count() : std::numeric_limits<int64_t>::max();
}

std::shared_ptr<Handle> connect(c10d::Store &store, int rank, int size,
                                const Backend::Options &given) {
    const auto &global = given.global_ranks_in_group;
    const std::vector<int32_t> jobRanks(global.begin(), global.end());
    mscc_comm_options options{};
    options.struct_size = sizeof options;
    options.rank = rank;
    options.world_size = size;
    options.high_priority = given.is_high_priority_stream ? 1 : 0;
    options.timeout_ms = millisecondsOf(given.timeout);
    options.beyond_job = given.beyond_job ? 1 : 0;
    options.name = given.group_name.c_str();
    options.job_ranks = std::ssize(jobRanks) == size ? jobRanks.data() : nullptr;
    return std::make_shared<Handle>(store, options);
}

}  // namespace

Backend::Backend(c10d::Store &store, int rank, int size, const Options &options)
    : c10d::Backend(rank, size), handle_(connect(store, rank, size, options)), options_(options) {
    handle_->callbacks->setTimeout(options.timeout);
    const std::lock_guard lock(registry().mutex);
    std::erase_if(registry().handles, [](const auto &handle) { return handle.expired(); });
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

c10::intrusive_ptr<c10d::Backend> Backend::split(
    const c10::intrusive_ptr<c10d::Store> &store, const std::vector<int> &ranks,
    const c10::intrusive_ptr<c10d::Backend::Options> &given) {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    if (auto child = splitChild_.lock(); child && store == splitStore_) return child;

    Options options = options_;
    options.timeout = given->timeout;
    options.group_name = given->group_name;
    if (const auto *ours = dynamic_cast<const Options *>(given.get())) {
        options.is_high_priority_stream = ours->is_high_priority_stream;
    }
    options.global_ranks_in_group.clear();
    for (const int rank : ranks) {
        require(rank >= 0 && rank < size_, "split_ranks holds ", rank,
                ", but the parent's ranks are 0 to ", size_ - 1);
        const auto &global = options_.global_ranks_in_group;
        options.global_ranks_in_group.push_back(global.empty() ? static_cast<uint64_t>(rank)
                                                               : global.at(rank));
    }
    auto child = c10::make_intrusive<Backend>(*store, static_cast<int>(own - ranks.begin()),
                                              static_cast<int>(ranks.size()), options);
    splitStore_ = store;
    splitChild_ = c10::weak_intrusive_ptr<c10d::Backend>(child);
    return child;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
    options_.timeout = timeout;
    handle_->callbacks->setTimeout(timeout);
    mscc_comm_set_timeout(handle_->get().get(), millisecondsOf(timeout));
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
    {
        RECORD_USER_SCOPE("mscc:" + name);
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
    const bool collective = operation.transfers.empty();
    const uint64_t sequence = collective ? ++sequence_ : sequence_.load();
    WorkPtr work = at::hasCallbacks() ? runProfiled(std::move(operation), sequence)
                                      : std::move(operation).run(handle_, sequence);
    noteUse(device, collective);
    return work;
}

WorkPtr Backend::submit(Operation operation) {
    launchPutOff();
    WorkPtr work = start(std::move(operation));
    if (work) addToBracket(work);
    return work;
}

}  // namespace mscc
