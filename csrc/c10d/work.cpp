#include "work.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <thread>

namespace mscc {
namespace {

FuturePtr newFuture(std::vector<c10::Device> devices = {}) {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()),
                                                    std::move(devices));
}

// A failure that waits in a Work or a future. It counts as collected once somebody reads it.
class Verdict : public c10::DistBackendError {
  public:
    explicit Verdict(const std::shared_ptr<Handle> &handle)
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
    void collect() const {
        const auto handle = handle_.lock();
        if (const auto comm = handle ? handle->find() : nullptr) mscc_comm_check(comm.get());
    }

    std::weak_ptr<Handle> handle_;
};

}  // namespace

OperationWork::OperationWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                             Tensors tensors)
    : Work(-1, type),
      handle_(std::move(handle)),
      sequence_(sequence),
      tensors_(std::move(tensors)) {}

int OperationWork::sourceRank() const {
    TORCH_CHECK_VALUE(sender_, "mscc: only a receive has a source rank");
    return *sender_;
}

void OperationWork::raiseStillPending(std::chrono::milliseconds timeout) const {
    C10_THROW_ERROR(DistBackendError,
                    c10::str("mscc: wait() timed out after ", timeout.count(), " ms; the ",
                             tensors_.operation(), " is still pending"));
}

// ---- Host

mscc_status HostWork::attach(mscc_call_options options,
                             const std::function<mscc_status(const mscc_call_options *)> &call) {
    pending_++;
    options.done = onDone;
    options.context = c10::intrusive_ptr<HostWork>::reclaim_copy(this).release();
    const mscc_status status = call(&options);
    if (status != MSCC_OK) c10::raw::intrusive_ptr::decref(this);
    return status;
}

void HostWork::onDone(void *context, mscc_status status) {
    const auto self = c10::intrusive_ptr<HostWork>::reclaim(static_cast<HostWork *>(context));
    if (status != MSCC_OK) {
        const std::lock_guard lock(self->mutex_);
        self->failure_ = std::make_exception_ptr(Verdict(self->handle_));
    }
    self->seal();
}

void HostWork::seal() {
    if (--pending_ != 0) return;
    try {
        if (!failure_) tensors_.writeBack();
    } catch (...) {
        failure_ = std::current_exception();
    }
    FuturePtr future;
    {
        const std::lock_guard lock(mutex_);
        over_ = true;
        future = future_;
    }
    if (!future) return finish(failure_);
    cv_.notify_all();
    const auto self = c10::intrusive_ptr<HostWork>::reclaim_copy(this);
    const auto task = [self, future] {
        self->complete(future);
        self->finish(self->failure_);
    };
    runCallback(task, fromCallback_);
}

void HostWork::complete(const FuturePtr &future) {
    if (failure_) return future->setError(failure_);
    future->markCompleted(c10::IValue(tensors_.outputs()));
}

// As with gloo, the callbacks of its future have run when this returns, unless a callback asks.
bool HostWork::wait(std::chrono::milliseconds timeout) {
    {
        std::unique_lock lock(mutex_);
        const auto isOver = [this] { return onCallbackThread() ? over_ : completed_; };
        if (timeout == kNoTimeout) cv_.wait(lock, isOver);
        if (!cv_.wait_for(lock, timeout, isOver)) raiseStillPending(timeout);
    }
    if (!failure_) return true;
    handle_->check();
    std::rethrow_exception(failure_);
}

FuturePtr HostWork::getFuture() {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    FuturePtr future = future_ = newFuture();
    if (!over_) return future;
    lock.unlock();
    complete(future);
    return future;
}

// ---- CUDA

CudaWork::CudaWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                   Tensors tensors, c10::Stream stream)
    : OperationWork(std::move(handle), type, sequence, std::move(tensors)),
      stream_(stream),
      done_(handle_->takeEvent()) {
    done_.record(stream_);
}

// If no stream has waited for ours, the allocator must not hand the tensors' memory out too early.
CudaWork::~CudaWork() {
    handle_->returnEvent(std::move(done_));
    if (joined_) return;
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    for (const auto *list : {&tensors_.inputs(), &tensors_.outputs()}) {
        for (const at::Tensor &tensor : *list)
            cuda.recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
    }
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
    done_.block(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(stream_.device()));
    const std::lock_guard lock(mutex_);
    joined_ = true;
    tensors_.releaseInputs();
}

bool CudaWork::wait(std::chrono::milliseconds timeout) {
    const auto began = std::chrono::steady_clock::now();
    while (timeout != kNoTimeout && !done_.query()) {
        handle_->check();
        if (std::chrono::steady_clock::now() - began > timeout) raiseStillPending(timeout);
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    synchronize();
    handle_->check();
    return true;
}

// It is complete at once: whoever uses its value first waits for our stream.
FuturePtr CudaWork::getFuture() {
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
    std::unique_lock lock(mutex_);
    const auto launch = std::exchange(launch_, nullptr);
    lock.unlock();
    if (launch) launch();
    lock.lock();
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
