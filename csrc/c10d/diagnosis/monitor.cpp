#include "diagnosis/monitor.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace mscc {
namespace {

class Monitor {
  public:
    static Monitor *&instance() {
        static auto *monitor = [] {  // a child has neither the thread nor any use for its polls
            pthread_atfork(nullptr, nullptr, [] { instance() = new Monitor; });
            return new Monitor;
        }();
        return monitor;
    }

    void add(std::function<bool()> poll) {
        const std::lock_guard lock(mutex_);
        if (isStopping_) return;
        added_.push_back(std::move(poll));
        if (!isPolling_) isPolling_ = startThread([this] { run(); });
    }

    void start(std::function<void()> task) {
        const std::lock_guard lock(mutex_);
        if (!isStopping_) startThread(std::move(task));
    }

    void stop() {
        std::unique_lock lock(mutex_);
        isStopping_ = true;
        changed_.notify_all();
        changed_.wait(lock, [this] { return threads_ == 0; });
    }

  private:
    using Clock = std::chrono::steady_clock;
    using Polls = std::list<std::function<bool()>>;
    static constexpr Clock::duration kShortestPause = std::chrono::milliseconds(2),
                                     kLongestPause = std::chrono::milliseconds(20),
                                     kLinger = std::chrono::seconds(1);

    // With the mutex.
    bool startThread(std::function<void()> task) {
        try {
            std::thread([this, task = std::move(task)]() mutable {
                isOver([&] { return task(), true; });
                task = nullptr;
                const std::lock_guard lock(mutex_);
                threads_--;
                changed_.notify_all();
            }).detach();
        } catch (const std::system_error &) {
            return false;
        }
        threads_++;
        return true;
    }

    static bool isOver(const std::function<bool()> &poll) {
        try {
            return poll();
        } catch (const std::exception &) {
            return true;
        }
    }

    // However many polls there are, they take at most a tenth of the time.
    void run() {
        Polls polls;
        auto changedAt = Clock::now();
        std::unique_lock lock(mutex_);
        for (bool isLast = false; !isLast;) {
            isLast = isStopping_;
            polls.splice(polls.end(), added_);
            lock.unlock();
            const auto began = Clock::now();
            if (polls.remove_if(isOver) != 0) changedAt = began;
            if (isLast) polls.clear();
            const auto pause = std::clamp((began - changedAt) / 10, kShortestPause, kLongestPause);
            const auto rest = std::min(10 * (Clock::now() - began), kLinger);
            lock.lock();
            changed_.wait_for(lock, std::max(pause, rest), [this] { return isStopping_; });
            if (polls.empty() && added_.empty() && began - changedAt > kLinger) break;
        }
        isPolling_ = false;
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    Polls added_;
    int threads_ = 0;
    bool isPolling_ = false, isStopping_ = false;
};

}  // namespace

void monitor(std::function<bool()> poll) {
    Monitor::instance()->add(std::move(poll));
}

void runInBackground(std::function<void()> task) {
    Monitor::instance()->start(std::move(task));
}

void stopMonitoring() {
    Monitor::instance()->stop();
}

}  // namespace mscc
