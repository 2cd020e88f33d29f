// What an asynchronous operation returns.
#pragma once

#include <atomic>
#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "handle.hpp"
#include "tensors.hpp"

namespace mscc {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

c10d::WorkResult resultOf(mscc_status status);
bool isCapturing(c10::Stream stream);

// A profiler event that lasts until its Work has finished. There is none without a title.
struct ProfilerSpan {
    std::string title;
    std::optional<std::vector<at::Tensor>> inputs;
};

// The events around a GPU's operation, which the monitor may need for longer than its Work.
struct CudaEvents {
    CudaEvents(std::shared_ptr<Handle> handle, c10::Stream stream,
               bool isTimed);  // records `start`
    ~CudaEvents();

    const std::shared_ptr<Handle> handle;
    const c10::Stream stream;
    c10::Event done;
    std::optional<c10::Event> start;
};

// What the Works of both engines have.
class OperationWork : public c10d::Work {
  public:
    OperationWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                  Tensors tensors, const ProfilerSpan &span = {});

    // NOLINTNEXTLINE(modernize-use-override): only later releases of torch have it
    bool hasFutureResult() const { return true; }
    FuturePtr getFutureResult() override;
    std::vector<at::Tensor> result() override { return tensors_.outputs(); }
    uint64_t getSequencenumber() const override { return sequence_; }
    bool isSuccess() const override { return !exception(); }
    void abort() override { handle_->abort(); }
    int sourceRank() const override;

    Tensors &tensors() { return tensors_; }

  protected:
    // Says how the operation has ended, if it has. It must not keep the tensors.
    using Outcome = std::function<std::optional<c10d::WorkResult>()>;
    virtual Outcome outcome() = 0;

    [[noreturn]] void raiseStillPending(std::chrono::milliseconds timeout) const;

    std::shared_ptr<Handle> handle_;
    uint64_t sequence_;
    Tensors tensors_;
    std::shared_ptr<int> sender_;  // where a receive puts the rank of its sender
    FuturePtr future_, result_;    // made when first asked for
};

// As with gloo: wait() blocks the host, and the operation advances without it.
class HostWork : public OperationWork {
  public:
    using OperationWork::OperationWork;

    void setTransfers(std::shared_ptr<int> sender);

    // Makes one more call part of this work. The work is over after seal() and all its calls.
    mscc_status attach(mscc_call_options options,
                       const std::function<mscc_status(const mscc_call_options *)> &call);
    void seal();

    bool isCompleted() override;
    std::exception_ptr exception() const override;
    std::vector<at::Tensor> result() override;
    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;
    float getDuration() const override;

  private:
    Outcome outcome() override;
    static void onDone(void *context, mscc_status status);
    void complete(const FuturePtr &future);
    bool awaitEnd(std::chrono::milliseconds timeout);
    void updateInterest();  // with the mutex

    const std::shared_ptr<CallbackQueue> callbacks_ =
        CallbackQueue::forThisThread(handle_->callbacks);
    std::atomic<int> pending_{1};
    std::exception_ptr failure_;
    mscc_status status_ = MSCC_OK;
    std::shared_ptr<std::atomic<std::optional<c10d::WorkResult>>> ending_;  // for outcome()
    std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now(), ended_;
    bool over_ = false, transfers_ = false, polled_ = false;
    int waiters_ = 0, waitersWithLimits_ = 0;
    mscc_interest interest_ = MSCC_NOT_AWAITED;  // libmscc reads it
};

// As with NCCL: wait() makes the current stream wait, and the host goes on.
class CudaWork : public OperationWork {
  public:
    // The operation has just been enqueued on the events' stream, by a thread whose own was
    // `callers`.
    CudaWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence, Tensors tensors,
             std::shared_ptr<CudaEvents> events, c10::Stream callers);
    ~CudaWork() override;

    void setTransfers(std::shared_ptr<int> sender, std::vector<mscc_transfer> transfers,
                      uint64_t ticket);

    bool isCompleted() override;
    std::exception_ptr exception() const override;
    void synchronize() override;
    void blockCurrentStream() override { synchronize(); }
    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;
    float getDuration() const override;

  private:
    Outcome outcome() override;
    bool use() const;
    bool isOver() const;
    void pollUntilDone(std::chrono::milliseconds timeout);

    const std::shared_ptr<CudaEvents> events_;
    c10::Stream stream_, callers_;
    std::vector<mscc_transfer> transfers_;
    uint64_t ticket_ = 0;
    mutable std::atomic<bool> wasUsed_{false};
};

// The Works of a coalescing bracket, as one.
class BundleWork : public c10d::Work {
  public:
    // `launch` starts whatever the bracket has put off so far.
    explicit BundleWork(std::function<void()> launch);

    void add(WorkPtr work);

    bool isCompleted() override;
    bool isSuccess() const override { return !exception(); }
    std::exception_ptr exception() const override;
    std::vector<at::Tensor> result() override;
    void synchronize() override;
    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;
    FuturePtr getFutureResult() override;
    float getDuration() const override;

  private:
    std::vector<WorkPtr> launched();

    const std::function<void()> launch_;
    std::vector<WorkPtr> works_;
};

}  // namespace mscc
