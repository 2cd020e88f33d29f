#include "diagnosis/stacks.hpp"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <csignal>
#include <future>

namespace mscc {
namespace {

int dumpSignal = 0;  // for which faulthandler writes all stacks; only ever raised in our own thread

}  // namespace

// Frames must stand still while they are read. They do while we hold the GIL, and also if we cannot
// get it, since its holder is then stuck outside Python.
void dumpStacks() {
    if (dumpSignal == 0) return;
    std::promise<void> hasGil, isDone;
    const auto holder = std::async(std::launch::async, [&] {
        const pybind11::gil_scoped_acquire gil;
        hasGil.set_value();
        isDone.get_future().wait();
    });
    hasGil.get_future().wait_for(std::chrono::milliseconds(200));
    dprintf(STDERR_FILENO,
            "[mscc %d] error: this rank has held up a call until it timed out; its Python threads "
            "are here:\n",
            getpid());
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, dumpSignal);
    pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    raise(dumpSignal);
    isDone.set_value();
    holder.wait();
}

void prepareStackDumps() {
    for (int number = SIGRTMAX - 4; number > SIGRTMIN && dumpSignal == 0; number--) {
        struct sigaction action{};
        if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
            dumpSignal = number;
    }
    if (dumpSignal != 0)
        pybind11::module_::import("faulthandler").attr("register")(dumpSignal, STDERR_FILENO);
}

}  // namespace mscc
