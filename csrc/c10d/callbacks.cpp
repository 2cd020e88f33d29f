#include "callbacks.hpp"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace mscc {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPresumedBlocked = std::chrono::milliseconds(100);
constexpr int kSpareThreads = 2;

thread_local bool isCallbackThread = false;

struct Pool {
    const pid_t process = getpid();
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> ordinary, urgent;
    Clock::time_point latestStart;
    int idle = 0, running = 0;

    bool mayStart() const {
        if (!urgent.empty()) return true;
        return !ordinary.empty() && (running == 0 || Clock::now() - latestStart >= kPresumedBlocked);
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
    self.changed.wait_for(lock, std::chrono::seconds(5), [&self] {
        return self.running == 0 && self.ordinary.empty() && self.urgent.empty();
    });
}

}  // namespace mscc
