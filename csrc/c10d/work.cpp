#include "work.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace mscc {
namespace {

constexpr auto kTiming = static_cast<c10::EventFlag>(1);  // whose name differs between releases

FuturePtr newFuture(std::vector<c10::Device> devices = {}) {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()),
                                                    std::move(devices));
}

// A failure that waits in a Work or a future. It counts as collected once somebody reads it.
class CommError : public c10::DistBackendError {
  public:
    explicit CommError(const std::shared_ptr<Handle> &handle)
        : DistBackendError({__func__, __FILE__, static_cast<uint32_t>(__LINE__)},
                           c10::str("mscc: ", mscc_last_error())),
          handle_(handle) {}

    const char *what() const noexcept override {
        collect();
        return DistBackendError::what();
    }

    const char *what_without_backtrace() const noexcept override {
        collect();
        return DistBackendError::what_without_backtrace();
    }

  private:
    void collect() const noexcept {  // NOLINT(bugprone-exception-escape): only without memory
        const auto handle = handle_.lock();
        const auto comm = handle ? handle->find() : nullptr;
        const mscc_status status = comm ? mscc_comm_check(comm.get()) : MSCC_OK;
        if (status != MSCC_OK) noteTold(status, mscc_last_error());
    }

    std::weak_ptr<Handle> handle_;
};

// Zero means none, and a timeout of centuries would overflow the clock.
bool isLimit(std::chrono::milliseconds timeout) {
    return timeout.count() > 0 && timeout < std::chrono::years(100);
}

// While it exists, the group's timeouts are longer by a wait's own.
class LongerTimeout {
  public:
    LongerTimeout(const Handle &handle, std::chrono::milliseconds timeout)
        : handle_(handle), extraMs_(std::max<int64_t>(timeout.count(), 0)) {
        if (const auto comm = handle_.find()) mscc_comm_extend_timeout(comm.get(), extraMs_);
    }

    ~LongerTimeout() {
        if (const auto comm = handle_.find()) mscc_comm_extend_timeout(comm.get(), -extraMs_);
    }

  private:
    const Handle &handle_;
    int64_t extraMs_;
};

void unregister(c10d::Work *work) {
    if (c10d::allow_inflight_collective_as_graph_input())
        c10d::unregister_work(WorkPtr::reclaim_copy(work));
}

// As with gloo and NCCL, is_completed() is true of a failed call too, and the program may read on.
void requireCheck(const Handle &handle) {
    const auto comm = handle.find();
    if (comm && mscc_comm_peek(comm.get()) != MSCC_OK) mscc_comm_require_check(comm.get());
}

}  // namespace

OperationWork::OperationWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                             Tensors tensors, const ProfilerSpan &span)
    : Work(-1, type, span.title.empty() ? nullptr : span.title.c_str(), span.inputs),
      handle_(std::move(handle)),
      sequence_(sequence),
      tensors_(std::move(tensors)) {}

int OperationWork::sourceRank() const {
    require(sender_ != nullptr, "only a receive has a source rank");
    return *sender_;
}

void OperationWork::raiseStillPending(std::chrono::milliseconds timeout) const {
    raiseBackendError(c10::str("wait() reached its timeout of ", timeout.count(), " ms; the ",
                               tensors_.operation(), " is still pending"));
}

// ---- Host

void HostWork::setTransfers(std::shared_ptr<int> sender) {
    transfers_ = true;
    sender_ = std::move(sender);
}

mscc_status HostWork::attach(mscc_call_options options,
                             const std::function<mscc_status(const mscc_call_options *)> &call) {
    pending_++;
    options.done = onDone;
    options.interest = &interest_;
    options.context = c10::intrusive_ptr<HostWork>::reclaim_copy(this).release();
    const mscc_status status = call(&options);
    if (status != MSCC_OK) c10::raw::intrusive_ptr::decref(this);
    return status;
}

void HostWork::onDone(void *context, mscc_status status) {
    const auto self = c10::intrusive_ptr<HostWork>::reclaim(static_cast<HostWork *>(context));
    if (status != MSCC_OK) {
        const std::lock_guard lock(self->mutex_);
        self->failure_ = std::make_exception_ptr(CommError(self->handle_));
        self->status_ = status;
    }
    self->seal();
}

void HostWork::seal() {
    if (--pending_ != 0) return;
    try {
        if (!failure_ && transfers_) tensors_.writeBack();
        if (!failure_ && tensors_.storages.hasMovedOutput())
            raiseBackendError(c10::str(tensors_.operation(),
                                       ": an output's storage was resized or moved while the call "
                                       "was pending, and so lacks the result; wait() first"));
    } catch (...) {
        failure_ = std::current_exception();
    }
    tensors_.releaseCopies();
    tensors_.storages.releaseAllocations();
    FuturePtr future;
    {
        const std::lock_guard lock(mutex_);
        over_ = true;
        ended_ = std::chrono::steady_clock::now();
        if (failure_ && status_ == MSCC_OK) status_ = MSCC_ERR_SYSTEM;
        if (ending_) *ending_ = resultOf(status_);
        future = future_;
    }
    if (!future) return finish(failure_);
    cv_.notify_all();
    callbacks_->run([self = c10::intrusive_ptr<HostWork>::reclaim_copy(this), future] {
        self->complete(future);
        self->finish(self->failure_);
    });
}

void HostWork::complete(const FuturePtr &future) {
    if (failure_) return future->setError(failure_);
    future->markCompleted(c10::IValue(tensors_.outputs()));
}

// Nothing tells us when a future is waited for.
void HostWork::updateInterest() {
    const mscc_interest interest = waiters_ != 0             ? MSCC_AWAITED
                                   : waitersWithLimits_ != 0 ? MSCC_AWAITED_A_WHILE
                                   : future_                 ? MSCC_MAYBE_AWAITED
                                   : polled_                 ? MSCC_POLLED
                                                             : MSCC_NOT_AWAITED;
    __atomic_store_n(&interest_, interest, __ATOMIC_RELAXED);
}

bool HostWork::isCompleted() {
    if (!handle_->isInherited()) mscc_note_progress();
    std::unique_lock lock(mutex_);
    polled_ = true;
    updateInterest();
    const bool completed = completed_;
    lock.unlock();
    if (!completed) handle_->refuseIfInherited();
    if (completed && failure_) requireCheck(*handle_);
    return completed;
}

std::exception_ptr HostWork::exception() const {
    auto failure = Work::exception();
    if (const auto comm = failure ? handle_->find() : nullptr) mscc_comm_check(comm.get());
    return failure;
}

std::vector<at::Tensor> HostWork::result() {
    if (const auto failure = Work::exception()) {
        handle_->check();
        std::rethrow_exception(failure);
    }
    return tensors_.outputs();
}

// As with gloo, the callbacks of its future have run when it ends, unless a callback asks.
bool HostWork::awaitEnd(std::chrono::milliseconds timeout) {
    const auto isOver = [this] { return onCallbackThread() ? over_ : completed_; };
    std::optional<LongerTimeout> longer;
    if (timeout != kNoTimeout && !transfers_) longer.emplace(*handle_, timeout);
    std::unique_lock lock(mutex_);
    if (isOver()) return true;
    handle_->refuseIfInherited();
    int &waiters = timeout == kNoTimeout ? waiters_ : waitersWithLimits_;
    waiters++;
    polled_ = true;
    updateInterest();
    if (!isLimit(timeout)) cv_.wait(lock, isOver);
    const bool ended = isOver() || cv_.wait_for(lock, timeout, isOver);
    waiters--;
    updateInterest();
    return ended;
}

bool HostWork::wait(std::chrono::milliseconds timeout) {
    if (!awaitEnd(timeout)) raiseStillPending(timeout);
    unregister(this);
    Storages kept;
    {
        const std::lock_guard lock(mutex_);
        std::swap(kept, tensors_.storages);
    }
    kept.release();
    if (!failure_) return true;
    handle_->check();
    std::rethrow_exception(failure_);
}

FuturePtr HostWork::getFuture() {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    if (!over_) handle_->refuseIfInherited();
    FuturePtr future = newFuture();
    // A complete future would run its callbacks at once, ahead of those that are still queued.
    const bool isQueued = !over_ || (!handle_->isInherited() && !callbacks_->isIdle());
    if (isQueued) {
        callbacks_->reserve();
        future->addCallback([](c10::ivalue::Future &) { CallbackQueue::awaitTurn(); });
    }
    future_ = future;
    updateInterest();
    if (!over_) return future;
    lock.unlock();
    if (isQueued) {
        callbacks_->run([self = c10::intrusive_ptr<HostWork>::reclaim_copy(this), future] {
            self->complete(future);
        });
    } else {
        complete(future);
    }
    return future;
}

// ---- CUDA

bool isCapturing(c10::Stream stream) {
    int capturing = 0;
    raiseUnlessOk(
        mscc_stream_is_capturing(stream.device_index(), stream.native_handle(), &capturing));
    return capturing != 0;
}

CudaEvents::CudaEvents(std::shared_ptr<Handle> of, c10::Stream on, bool isTimed)
    : handle(std::move(of)),
      stream(on),
      done(isTimed ? c10::Event(c10::kCUDA, kTiming) : handle->takeEvent()) {
    if (isTimed) start.emplace(c10::kCUDA, kTiming).record(stream);
}

CudaEvents::~CudaEvents() {
    if (!start) handle->returnEvent(std::move(done));
}

CudaWork::CudaWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                   Tensors tensors, std::shared_ptr<CudaEvents> events, c10::Stream callers)
    : OperationWork(std::move(handle), type, sequence, std::move(tensors)),
      events_(std::move(events)),
      stream_(events_->stream),
      callers_(callers) {
    events_->done.record(stream_);
    tensors_.releaseCopies();
}

// Unless the caller's stream has waited for ours, the allocator could hand the memory out too
// early.
CudaWork::~CudaWork() {
    if (!handle_->isInherited()) tensors_.storages.recordOn(stream_);
}

// As with NCCL, a transfer's memory is in the allocator's care from the start. That also covers a
// storage that is resized, but would make the memory of collectives come back too late.
void CudaWork::setTransfers(std::shared_ptr<int> sender, std::vector<mscc_transfer> transfers,
                            uint64_t ticket) {
    sender_ = std::move(sender);
    transfers_ = std::move(transfers);
    ticket_ = ticket;
    tensors_.storages.recordOn(stream_);
    tensors_.storages.release();
}

// This thread may read the outputs from now on. True if they are those of a failed transfer.
bool CudaWork::use() const {
    handle_->refuseIfInherited();
    const auto comm = handle_->find();
    if (!comm && sender_ && !wasUsed_) handle_->checkAfterClosing(ticket_);
    wasUsed_ = true;
    const Reading reading(handle_->readers, comm.get());
    return comm &&
           mscc_await_transfers(comm.get(), transfers_.data(), transfers_.size(), ticket_) != 0;
}

bool CudaWork::isOver() const {
    const bool isDone = events_->done.query();
    const auto comm = transfers_.empty() ? nullptr : handle_->find();
    if (!comm) return isDone;
    return mscc_poll_transfers(comm.get(), transfers_.data(), transfers_.size(), ticket_) == 0 &&
           isDone;
}

bool CudaWork::isCompleted() {
    handle_->refuseIfInherited();
    mscc_note_progress();
    if (!isOver()) return false;
    if (!transfers_.empty() && use()) requireCheck(*handle_);
    return true;
}

std::exception_ptr CudaWork::exception() const {
    try {
        handle_->check();
        return nullptr;
    } catch (const c10::Error &) {
        return std::current_exception();
    }
}

void CudaWork::synchronize() {
    use();
    const c10::Stream waiting = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(stream_.device());
    events_->done.block(waiting);
    unregister(this);
    Storages kept;
    if (waiting == callers_) {
        const std::lock_guard lock(mutex_);
        std::swap(kept, tensors_.storages);
    }
    handle_->check();
}

// Polling is progress for a transfer. A collective's timeout has to be made longer.
void CudaWork::pollUntilDone(std::chrono::milliseconds timeout) {
    handle_->refuseIfInherited();
    std::optional<LongerTimeout> longer;
    if (transfers_.empty()) longer.emplace(*handle_, timeout);
    const auto began = std::chrono::steady_clock::now();
    while (!isOver()) {
        if (!transfers_.empty()) mscc_note_progress();
        handle_->check();
        if (isLimit(timeout) && std::chrono::steady_clock::now() - began > timeout)
            raiseStillPending(timeout);
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
}

bool CudaWork::wait(std::chrono::milliseconds timeout) {
    if (timeout != kNoTimeout) pollUntilDone(timeout);
    synchronize();
    return true;
}

// It is complete at once: whoever uses its value first waits for our stream.
FuturePtr CudaWork::getFuture() {
    use();
    handle_->check();
    const std::lock_guard lock(mutex_);
    if (future_) return future_;
    const c10::StreamGuard guard(stream_);
    future_ = newFuture({stream_.device()});
    future_->markCompleted(c10::IValue(tensors_.outputs()));
    return future_;
}

// ---- Bundle

BundleWork::BundleWork(std::function<void()> launch)
    : Work(-1, c10d::OpType::COALESCED), launch_(std::move(launch)) {}

void BundleWork::add(WorkPtr work) {
    const std::lock_guard lock(mutex_);
    if (work) works_.push_back(std::move(work));
}

std::vector<WorkPtr> BundleWork::launched() {
    if (launch_) launch_();
    const std::lock_guard lock(mutex_);
    return works_;
}

bool BundleWork::isCompleted() {
    return std::ranges::all_of(launched(), [](const WorkPtr &work) { return work->isCompleted(); });
}

std::exception_ptr BundleWork::exception() const {
    const std::lock_guard lock(mutex_);
    for (const WorkPtr &work : works_) {
        if (auto error = work->exception()) return error;
    }
    return nullptr;
}

std::vector<at::Tensor> BundleWork::result() {
    std::vector<at::Tensor> all;
    for (const WorkPtr &work : launched())
        std::ranges::copy(work->result(), std::back_inserter(all));
    return all;
}

void BundleWork::synchronize() {
    for (const WorkPtr &work : launched()) work->synchronize();
}

bool BundleWork::wait(std::chrono::milliseconds timeout) {
    for (const WorkPtr &work : launched()) work->wait(timeout);
    unregister(this);
    return true;
}

FuturePtr BundleWork::getFuture() {
    const auto works = launched();
    if (works.size() == 1) return works[0]->getFuture();
    std::vector<at::Tensor> outputs = result();
    const bool onGpu = !outputs.empty() && outputs[0].is_cuda();
    FuturePtr all =
        newFuture(onGpu ? std::vector{outputs[0].device()} : std::vector<c10::Device>());
    if (onGpu || works.empty()) {
        synchronize();
        all->markCompleted(c10::IValue(outputs));
        return all;
    }
    const auto left = std::make_shared<std::atomic<size_t>>(works.size());
    for (const WorkPtr &work : works) {
        work->getFuture()->addCallback([all, left, outputs](c10::ivalue::Future &part) {
            if (part.hasError()) return all->setErrorIfNeeded(part.exception_ptr());
            if (--*left == 0) all->markCompleted(c10::IValue(outputs));
        });
    }
    return all;
}

}  // namespace mscc
