#include "callbacks.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <thread>
#include <utility>

#include "errors.hpp"

namespace mscc {
namespace {

constexpr auto kPresumedBlocked = std::chrono::seconds(1), kLingering = std::chrono::seconds(2);
constexpr int kMostThreads = 64;

thread_local CallbackQueue *ownQueue = nullptr;
thread_local uint64_t ownTurn = 0;

std::atomic<int> &unfinishedTasks() {
    static std::atomic<int> count{0};
    [[maybe_unused]] static const int resets = pthread_atfork(nullptr, nullptr, [] { count = 0; });
    return count;
}

void warn(const char *howLong) {
    std::fprintf(stderr, "[mscc] warning: a future's callback has run %s\n", howLong);
}

}  // namespace

std::shared_ptr<CallbackQueue> CallbackQueue::forThisThread(
    const std::shared_ptr<CallbackQueue> &group) {
    if (ownQueue == nullptr) return group;
    const std::lock_guard lock(ownQueue->mutex_);
    if (!ownQueue->nested_) ownQueue->nested_ = std::make_shared<CallbackQueue>();
    ownQueue->nested_->setTimeout(ownQueue->timeout_);
    return ownQueue->nested_;
}

bool CallbackQueue::addThread() {
    try {
        std::thread([self = shared_from_this()] { self->serve(); }).detach();
    } catch (const std::system_error &) {
        return false;
    }
    threads_++;
    idle_++;
    return true;
}

void CallbackQueue::reserve() {
    const std::lock_guard lock(mutex_);
    if (threads_ == 0 && !addThread())
        raiseBackendError(
            "cannot start a thread for a future; raise the limit on them (ulimit -u)");
    reserved_++;
}

void CallbackQueue::run(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    reserved_--;
    unfinishedTasks()++;
    tasks_.push_back({std::move(task), std::chrono::steady_clock::now()});
    changed_.notify_all();
}

bool CallbackQueue::isIdle() {
    const std::lock_guard lock(mutex_);
    return tasks_.empty() && started_ == finished_;
}

void CallbackQueue::awaitTurn() {
    if (ownQueue == nullptr) return;
    const auto hasTurn = [] { return ownQueue->finished_ == ownTurn; };
    const std::chrono::milliseconds timeout = ownQueue->timeout_;
    std::unique_lock lock(ownQueue->mutex_);
    for (std::chrono::seconds waited{1};
         !ownQueue->changed_.wait_for(lock, std::chrono::seconds(1), hasTurn); waited++) {
        if (timeout.count() > 0 && waited >= timeout)
            return warn("for the group's timeout, so its later callbacks go on beside it");
        if (static std::atomic_flag warned; waited.count() == 60 && !warned.test_and_set())
            warn("for a minute, and its group's later callbacks wait for it");
    }
}

void CallbackQueue::runFirst(std::unique_lock<std::mutex> &lock) {
    std::function<void()> body = std::move(tasks_.front().body);
    tasks_.pop_front();
    ownTurn = started_++;
    if (--idle_ == 0 && threads_ < kMostThreads) addThread();
    lock.unlock();
    body();
    body = nullptr;  // what it holds may need the GIL
    lock.lock();
    changed_.wait(lock, [this] { return finished_ == ownTurn; });
    finished_++;
    idle_++;
    unfinishedTasks()--;
    changed_.notify_all();
}

void CallbackQueue::serve() {
    ownQueue = this;
    std::unique_lock lock(mutex_);
    for (bool isNeeded = true; isNeeded;) {
        if (tasks_.empty()) {
            isNeeded = changed_.wait_for(lock, kLingering, [this] { return !tasks_.empty(); }) ||
                       (idle_ == 1 && (reserved_ != 0 || started_ != finished_));
        } else if (const auto due = tasks_.front().queuedAt + kPresumedBlocked;
                   started_ == finished_ || std::chrono::steady_clock::now() >= due) {
            runFirst(lock);
        } else {
            changed_.wait_until(lock, due);
        }
    }
    idle_--;
    threads_--;
}

bool onCallbackThread() {
    return ownQueue != nullptr;
}

void awaitCallbacks() {
    while (unfinishedTasks() != 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace mscc
