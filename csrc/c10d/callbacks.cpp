#include "callbacks.hpp"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace mscc {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPresumedBlocked = std::chrono::seconds(2);
constexpr int kSpareThreads = 2;

thread_local bool isCallbackThread = false;

struct Pool {
    const pid_t process = getpid();
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> ordinary, urgent;
    Clock::time_point latestStart;
    int idle = 0, running = 0;
    bool warned = false;

    bool mayStart() const {
        if (!urgent.empty()) return true;
        return !ordinary.empty() &&
               (running == 0 || Clock::now() - latestStart >= kPresumedBlocked);
    }

    void keepOneIdle() {
        if (idle > 0) return;
        std::thread([this] { serve(); }).detach();
        idle++;
    }

    void serve() {
        isCallbackThread = true;
        std::unique_lock lock(mutex);
        while (idle <= kSpareThreads) {
            if (!mayStart()) {
                if (ordinary.empty()) {
                    changed.wait(lock);
                } else {
                    changed.wait_until(lock, latestStart + kPresumedBlocked);
                }
                continue;
            }
            if (urgent.empty() && running != 0 && !std::exchange(warned, true)) {
                std::fputs(
                    "[mscc] warning: a future's callback has run for 2 s, so later ones start "
                    "beside it; their collectives may reach the ranks in different orders\n",
                    stderr);
            }
            auto &queue = urgent.empty() ? ordinary : urgent;
            std::function<void()> task = std::move(queue.front());
            queue.pop_front();
            idle--;
            running++;
            latestStart = Clock::now();
            keepOneIdle();
            lock.unlock();
            task();
            task = nullptr;  // what it holds may need the GIL
            lock.lock();
            running--;
            idle++;
            changed.notify_all();
        }
        idle--;
    }
};

// Never destroyed, since its threads are not joined. The child of a fork gets a new one.
Pool &pool() {
    static std::mutex mutex;
    static Pool *instance = nullptr;
    const std::lock_guard lock(mutex);
    if (instance == nullptr || instance->process != getpid()) instance = new Pool;
    return *instance;
}

}  // namespace

void runCallback(std::function<void()> task, bool urgent) {
    Pool &self = pool();
    const std::lock_guard lock(self.mutex);
    (urgent ? self.urgent : self.ordinary).push_back(std::move(task));
    self.keepOneIdle();
    self.changed.notify_all();
}

bool onCallbackThread() {
    return isCallbackThread;
}

void awaitCallbacks() {
    Pool &self = pool();
    std::unique_lock lock(self.mutex);
    self.changed.wait(lock, [&self] {
        return self.running == 0 && self.ordinary.empty() && self.urgent.empty();
    });
}

}  // namespace mscc
