// What an asynchronous operation returns.
#pragma once

#include <atomic>
#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "callbacks.hpp"
#include "handle.hpp"
#include "tensors.hpp"

namespace mscc {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// What the Works of both engines have.
class OperationWork : public c10d::Work {
  public:
    OperationWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence,
                  Tensors tensors);

    std::vector<at::Tensor> result() override { return tensors_.outputs(); }
    uint64_t getSequencenumber() const override { return sequence_; }
    void abort() override { handle_->abort(); }
    int sourceRank() const override;

    // Where a receive puts the rank of its sender.
    void setSender(std::shared_ptr<int> sender) { sender_ = std::move(sender); }

  protected:
    [[noreturn]] void raiseStillPending(std::chrono::milliseconds timeout) const;

    std::shared_ptr<Handle> handle_;
    uint64_t sequence_;
    Tensors tensors_;
    std::shared_ptr<int> sender_;
    FuturePtr future_;  // made when first asked for
};

// As with gloo: wait() blocks the host, and the operation advances without it.
class HostWork : public OperationWork {
  public:
    using OperationWork::OperationWork;

    // Makes one more call part of this work. The work is over after seal() and all its calls.
    mscc_status attach(mscc_call_options options,
                       const std::function<mscc_status(const mscc_call_options *)> &call);
    void seal();

    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;

  private:
    static void onDone(void *context, mscc_status status);
    void complete(const FuturePtr &future);

    const bool fromCallback_ = onCallbackThread();  // which may be waiting for us
    std::atomic<int> pending_{1};
    std::exception_ptr failure_;
    bool over_ = false;
};

// As with NCCL: wait() makes the current stream wait, and the host goes on.
class CudaWork : public OperationWork {
  public:
    // The operation has just been enqueued on `stream`.
    CudaWork(std::shared_ptr<Handle> handle, c10d::OpType type, uint64_t sequence, Tensors tensors,
             c10::Stream stream);
    ~CudaWork() override;

    bool isCompleted() override { return done_.query(); }
    bool isSuccess() const override { return !exception(); }
    std::exception_ptr exception() const override;
    void synchronize() override;
    void blockCurrentStream() override { synchronize(); }
    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;

  private:
    c10::Stream stream_;
    c10::Event done_;
    bool joined_ = false;
};

// The Works of a coalescing bracket, as one.
class BundleWork : public c10d::Work {
  public:
    // `launch` starts whatever the bracket has put off. It is called at most once.
    explicit BundleWork(std::function<void()> launch);

    void add(WorkPtr work);

    bool isCompleted() override;
    bool isSuccess() const override { return !exception(); }
    std::exception_ptr exception() const override;
    std::vector<at::Tensor> result() override;
    void synchronize() override;
    bool wait(std::chrono::milliseconds timeout) override;
    FuturePtr getFuture() override;

  private:
    std::vector<WorkPtr> launched();

    std::function<void()> launch_;
    std::vector<WorkPtr> works_;
};

}  // namespace mscc
