// The threads that complete futures, and so run users' callbacks. Those may wait for any other
// call, so they cannot run on the threads that make calls progress. They may also make collectives,
// so they must run in the same order on every rank, however slow they are.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace mscc {

class CallbackQueue : public std::enable_shared_from_this<CallbackQueue> {
  public:
    // The queue for a call that this thread makes. A callback may wait for its own calls' futures,
    // so those get a queue apart.
    static std::shared_ptr<CallbackQueue> forThisThread(
        const std::shared_ptr<CallbackQueue> &group);

    // Makes sure of a thread for one later `run`, or raises.
    void reserve();

    // Tasks start one at a time and in order. But a callback may be waiting for a later future, so
    // a task that has stood behind it for a second starts beside it, and goes on until `awaitTurn`.
    void run(std::function<void()> task);

    // Returns once all tasks before this thread's are over, or after the timeout: one of them may
    // be waiting for this one, and peers that wait for its calls have given up by then.
    static void awaitTurn();

    bool isIdle();
    void setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }  // zero for none

  private:
    struct Task {
        std::function<void()> body;
        std::chrono::steady_clock::time_point queuedAt;
    };

    bool addThread();
    void serve();
    void runFirst(std::unique_lock<std::mutex> &lock);

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Task> tasks_;
    uint64_t started_ = 0, finished_ = 0, reserved_ = 0;
    int threads_ = 0, idle_ = 0;
    std::atomic<std::chrono::milliseconds> timeout_{};
    std::shared_ptr<CallbackQueue> nested_;
};

bool onCallbackThread();

// Returns when no queue has a task left.
void awaitCallbacks();

}  // namespace mscc
