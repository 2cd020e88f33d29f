#include "interrupts.hpp"

#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "readers.hpp"

namespace mscc {
namespace {

using Handler = void (*)(int);

// The one C function behind all of Python's handlers. We wrap no other, so no chain can loop.
std::atomic<Handler> pythonsHandler{nullptr};
std::atomic<bool> raisesInterrupt{false};

void onInterrupt(int number) {
    if (raisesInterrupt) {
        noteInterrupt();
        mscc_interrupt();
    }
    pythonsHandler.load()(number);
}

bool isInPython(Handler handler) {
    Dl_info found{}, python{};
    return dladdr(reinterpret_cast<void *>(handler), &found) != 0 &&
           dladdr(reinterpret_cast<void *>(PyErr_CheckSignals), &python) != 0 &&
           found.dli_fbase == python.dli_fbase;
}

bool needsWrapping(struct sigaction &action) {
    sigaction(SIGINT, nullptr, &action);
    if ((action.sa_flags & SA_SIGINFO) != 0) return false;
    const Handler known = pythonsHandler;
    return known != nullptr ? action.sa_handler == known : isInPython(action.sa_handler);
}

// With the GIL. signal.signal() removes our wrapper, so what we learn here holds while it is there.
void wrap() {
    const auto module = pybind11::module_::import("_signal");
    const bool isDefault = module.attr("getsignal")(SIGINT).is(module.attr("default_int_handler"));
    struct sigaction action{};
    if (!needsWrapping(action)) return;
    raisesInterrupt = isDefault;
    pythonsHandler = action.sa_handler;
    action.sa_handler = onInterrupt;
    sigaction(SIGINT, &action, nullptr);
}

// Nothing announces that the handler has been set again, as notebooks do for every cell.
struct Watcher {
    const pid_t process = getpid();
    std::mutex mutex;
    std::condition_variable changed;
    bool stopping = false;
    std::thread thread{[this] { run(); }};

    bool pause() {
        std::unique_lock lock(mutex);
        return !changed.wait_for(lock, std::chrono::milliseconds(100), [this] { return stopping; });
    }

    void run() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (struct sigaction action{}; pause();) {
            if (!needsWrapping(action)) continue;
            const pybind11::gil_scoped_acquire gil;
            wrap();
        }
    }
};

// Never destroyed. The child of a fork gets a new one.
Watcher *watcher = nullptr;

}  // namespace

void watchInterrupts() {
    wrap();
    try {
        if (watcher == nullptr || watcher->process != getpid()) watcher = new Watcher;
    } catch (const std::system_error &) {  // NOLINT(bugprone-empty-catch)
        // With no thread to be had, creating the group fails too, and tells the other ranks.
    }
}

void stopWatchingInterrupts() {
    if (watcher == nullptr || watcher->process != getpid() || !watcher->thread.joinable()) return;
    {
        const std::lock_guard lock(watcher->mutex);
        watcher->stopping = true;
    }
    watcher->changed.notify_all();
    watcher->thread.join();
}

}  // namespace mscc
