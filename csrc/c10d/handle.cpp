#include "handle.hpp"

#include <pthread.h>
#include <pybind11/gil.h>

#include <chrono>
#include <thread>

#include "diagnosis/monitor.hpp"
#include "store.hpp"

namespace mscc {
namespace {

// How many forks lie between this process and the one that loaded us.
unsigned generation() {
    static unsigned forks = 0;
    [[maybe_unused]] static const int counts = pthread_atfork(nullptr, nullptr, [] { forks++; });
    return forks;
}

}  // namespace

Handle::Handle(c10d::Store *store, mscc_comm_options options) : generation_(generation()) {
    StoreAdapter adapter(store);
    const mscc_store callbacks = adapter.callbacks();
    const std::string host = store != nullptr ? hostOf(*store) : "";
    options.store = store != nullptr ? &callbacks : nullptr;
    options.rendezvous_host = host.empty() ? nullptr : host.c_str();
    mscc_comm *comm = nullptr;
    const mscc_status status = mscc_comm_create(&options, &comm);
    if (status == MSCC_ERR_SYSTEM && !adapter.failure().empty())
        raiseBackendError(c10::str(mscc_last_error(), " (", adapter.failure(), ")"));
    raiseUnlessOk(status);
    comm_.reset(comm, mscc_comm_destroy);
    readers.watch(comm);
}

Handle::Handle(const std::string &reason)
    : generation_(generation()), isClosing_(true), commError_({MSCC_ERR_UNSUPPORTED, reason}) {}

Handle::~Handle() {
    close();
}

std::shared_ptr<mscc_comm> Handle::find() const {
    const std::lock_guard lock(mutex_);
    return comm_;
}

std::shared_ptr<mscc_comm> Handle::get() const {
    if (const std::lock_guard lock(mutex_); !isClosing_) return comm_;
    check();
    raiseBackendError("the group has been destroyed");
}

void Handle::check() const {
    if (const auto comm = find()) return raiseUnlessOk(mscc_comm_check(comm.get()));
    std::unique_lock lock(mutex_);
    const auto error = commError_;
    lock.unlock();
    if (error) raiseStatus(error->first, error->second);
}

void Handle::checkUnusedTransfers() {
    const auto comm = isInherited() ? nullptr : find();
    const uint64_t count = comm ? mscc_comm_unused_failures(comm.get()).count : 0;
    if (count <= unusedFailuresSeen_.exchange(count)) return;
    const mscc_status status = mscc_comm_peek(comm.get());
    if (status == MSCC_OK)
        raiseBackendError(
            "synchronize() waited for a receive whose sender had exited or destroyed "
            "its group, so its tensor holds no message");
    if (!wasTold(status, mscc_last_error())) check();
}

void Handle::checkAfterClosing(uint64_t ticket) const {
    const std::lock_guard lock(mutex_);
    if (firstGivenUp_ != 0 && ticket >= firstGivenUp_)
        raiseBackendError(
            "the group was destroyed while this receive was pending, or an earlier one");
}

mscc_status Handle::statusAfterClosing(uint64_t ticket) const {
    const std::lock_guard lock(mutex_);
    if (commError_) return commError_->first;
    return firstGivenUp_ != 0 && ticket >= firstGivenUp_ ? MSCC_ERR_ABORTED : MSCC_OK;
}

bool Handle::isInherited() const {
    return generation_ != generation();
}

void Handle::refuseIfInherited() const {
    if (isInherited()) raiseBackendError("a forked process cannot use its parent's group");
}

// Null if another caller has begun closing it, or in a forked child.
std::shared_ptr<mscc_comm> Handle::beginClosing() {
    if (isInherited()) return nullptr;
    const std::lock_guard lock(mutex_);
    return std::exchange(isClosing_, true) ? nullptr : comm_;
}

// Calls that are in progress on other threads hold copies of `comm`.
void Handle::endClosing(std::shared_ptr<mscc_comm> &comm) {
    startFailureHooks();
    const mscc_status status = mscc_comm_peek(comm.get());
    {
        const std::lock_guard lock(mutex_);
        if (status != MSCC_OK) commError_ = {status, mscc_last_error()};
        firstGivenUp_ = mscc_comm_unused_failures(comm.get()).first_ticket;
        comm_.reset();
    }
    while (comm.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    comm.reset();
}

// NOLINTNEXTLINE(bugprone-exception-escape): the GIL can always be released
void Handle::close() noexcept {
    std::shared_ptr<mscc_comm> comm = beginClosing();
    if (!comm) return;
    // The threads that we are about to wait for may need the GIL to let go of tensors.
    std::optional<pybind11::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    mscc_comm_close(comm.get(), -1);
    endClosing(comm);
}

void Handle::closeAll(const std::vector<std::shared_ptr<Handle>> &handles) {
    std::vector<std::pair<Handle *, std::shared_ptr<mscc_comm>>> open;
    open.reserve(handles.size());
    for (const auto &handle : handles) open.emplace_back(handle.get(), handle->beginClosing());
    while (std::erase_if(open, [](const auto &one) { return !one.second; }), !open.empty()) {
        for (auto &[handle, comm] : open) {
            if (mscc_comm_close(comm.get(), 1) != 0) handle->endClosing(comm);
        }
    }
}

void Handle::acknowledge(bool abort) {
    const auto comm = find();
    if (comm && abort) mscc_comm_abort(comm.get());
    const mscc_status status = comm ? mscc_comm_check(comm.get()) : MSCC_OK;
    if (status != MSCC_OK) noteTold(status, mscc_last_error());
}

// Whoever aborts knows that the pending calls give no result.
void Handle::abort() {
    acknowledge(true);
    close();
}

// torch's flight recorder takes seconds to write its dump, which must not hold up the survivors.
void Handle::startFailureHooks() {
    auto comm = find();
    const mscc_status status = comm ? mscc_comm_peek(comm.get()) : MSCC_OK;
    comm.reset();
    if (status == MSCC_OK || status == MSCC_ERR_ABORTED || status == MSCC_ERR_INTERRUPTED) return;
    const std::lock_guard lock(mutex_);
    if (std::exchange(haveHooksStarted_, true)) return;
    for (const auto &[id, hook] : failureHooks_) runInBackground(hook);
}

void Handle::setFailureHook(int64_t id, std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    std::swap(failureHooks_[id], hook);  // the old one is destroyed outside the lock
    if (!failureHooks_[id]) failureHooks_.erase(id);
}

void Handle::takeFailureHooks(Handle &from) {
    const std::scoped_lock lock(mutex_, from.mutex_);
    std::swap(failureHooks_, from.failureHooks_);
}

c10::Event Handle::takeEvent() {
    const std::lock_guard lock(mutex_);
    if (events_.empty()) return c10::Event(c10::kCUDA);
    c10::Event event = std::move(events_.back());
    events_.pop_back();
    return event;
}

void Handle::returnEvent(c10::Event event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
}

}  // namespace mscc
