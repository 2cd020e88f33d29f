#include "readers.hpp"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

namespace mscc {

// Times are readings of Process::clock.
struct Thread {
    uint64_t serial = 0;
    unsigned long ident = 0;
    std::atomic<uint64_t> launchedAt{0};
    std::atomic<uint64_t> lossToldAt{0};  // of any group's lost peer, or of Ctrl-C

    // Under the process's mutex.
    std::map<std::string, uint64_t> toldAt;  // by the error's text
    std::optional<std::string> due;
    mscc_status dueStatus = MSCC_OK;
    bool isPosted = false;  // Python has been given an exception for it
};

namespace {

// Lock order: the GIL or libmscc's own lock, and then `mutex`.
struct Process {
    std::mutex mutex;
    std::condition_variable posterEnded;
    std::atomic<uint64_t> clock{1};  // ticks whenever a thread is told, or a group is made
    std::atomic<bool> hasReleased{false};
    std::vector<std::weak_ptr<Thread>> threads;
    std::shared_ptr<Thread> main = std::make_shared<Thread>();
    Thread backward;  // what autograd's threads are told comes out of backward()
    // If there are any, the main thread's exception is due only if one of them does not take its
    // own.
    std::vector<std::shared_ptr<Thread>> mainStandsInFor;
    std::optional<std::chrono::steady_clock::time_point> needsGilSince;
    bool hasPoster = false, isExiting = false;
    PyObject *errorType = nullptr, *makeErrorType = nullptr;
};

Process &process() {
    static auto *const instance = new Process;  // libmscc's thread outlives static destructors
    return *instance;
}

const std::shared_ptr<Thread> &thisThread() {
    thread_local const std::shared_ptr<Thread> own = [] {
        static std::atomic<uint64_t> serials{0};
        Process &all = process();
        const unsigned long ident = PyThread_get_thread_ident();
        const std::lock_guard lock(all.mutex);
        auto made = ident == all.main->ident ? all.main : std::make_shared<Thread>();
        made->serial = ++serials;
        made->ident = ident;
        std::erase_if(all.threads, [](const auto &thread) { return thread.expired(); });
        if (made != all.main) all.threads.push_back(made);
        return made;
    }();
    return own;
}

bool isInBackward() {
    return torch::autograd::get_current_graph_task_id() != -1;
}

// One rank's end fails all of its groups, and a program needs to hear of it only once.
bool isLoss(mscc_status status) {
    return status == MSCC_ERR_PEER || status == MSCC_ERR_INTERRUPTED;
}

void markTold(Thread &thread, mscc_status status, const std::string &text) {
    constexpr size_t kMostErrors = 1024;
    if (thread.toldAt.size() == kMostErrors) thread.toldAt.clear();
    const uint64_t now = thread.toldAt[text] = ++process().clock;
    if (isLoss(status)) thread.lossToldAt = now;
}

bool wasToldAfter(const Thread &thread, mscc_status status, const std::string &text, uint64_t use) {
    const auto known = thread.toldAt.find(text);
    return (known != thread.toldAt.end() && known->second > use) ||
           (isLoss(status) && thread.lossToldAt > use);
}

// ---- Posting

void makeDue(Thread &thread, mscc_status status, const std::string &text) {
    if (thread.due) return;
    thread.due = text;
    thread.dueStatus = status;
}

bool isLeaving() {
    PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
    PyErr_GetExcInfo(&type, &value, &traceback);
    const bool leaving =
        type != nullptr && PyErr_GivenExceptionMatches(type, PyExc_SystemExit) != 0;
    for (PyObject *part : {type, value, traceback}) Py_XDECREF(part);
    return leaving;
}

// With the GIL.
bool hasYetToRaise(const std::shared_ptr<Thread> &thread) {
    if (const std::lock_guard lock(process().mutex); thread->due) return true;
    PyThreadState *state = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    while (state != nullptr && state->thread_id != thread->ident) state = PyThreadState_Next(state);
    return state != nullptr && state->async_exc != nullptr;
}

// A thread that was waiting for the GPU raises as soon as the stream goes on. One that is idle may
// have handed its outputs to the main thread, which is stopped here meanwhile.
bool doAllRaise(const std::vector<std::shared_ptr<Thread>> &threads) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (std::ranges::any_of(threads, hasYetToRaise)) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        const pybind11::gil_scoped_release released;
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    return true;
}

// A pending call, which needs no GIL to be posted. It leaves the status of sys.exit() alone.
int raiseInMain(void * /*unused*/) {
    Process &all = process();
    std::unique_lock lock(all.mutex);
    const std::optional<std::string> text = std::exchange(all.main->due, std::nullopt);
    const mscc_status status = all.main->dueStatus;
    const auto others = std::exchange(all.mainStandsInFor, {});
    all.main->isPosted = false;
    lock.unlock();
    if (!text || isLeaving() || (!others.empty() && doAllRaise(others))) return 0;
    lock.lock();
    markTold(*all.main, status, *text);
    lock.unlock();
    PyErr_Format(all.errorType, "mscc: %s", text->c_str());
    return -1;
}

std::shared_ptr<Thread> nextToPost() {
    for (const auto &known : process().threads) {
        if (auto thread = known.lock(); thread && thread->due) return thread;
    }
    return nullptr;
}

// Other threads can be sent only a class, and only with the GIL. Asking for that also makes a main
// thread that holds it look at its pending calls.
void post() {
    Process &all = process();
    const pybind11::gil_scoped_acquire gil;
    std::unique_lock lock(all.mutex);
    while (const auto thread = nextToPost()) {
        const std::string text = thread->due.value_or("");
        lock.unlock();
        PyObject *type = PyObject_CallFunction(all.makeErrorType, "y", text.c_str());
        PyErr_Clear();
        lock.lock();
        if (thread->due) PyThreadState_SetAsyncExc(thread->ident, type ? type : all.errorType);
        thread->isPosted |= thread->due.has_value();
        thread->due.reset();
        Py_XDECREF(type);  // a class refers to itself, so this runs no Python
    }
    all.needsGilSince.reset();
}

void startPoster() {
    try {
        std::thread([] {
            post();
            const std::lock_guard lock(process().mutex);
            process().hasPoster = false;
            process().posterEnded.notify_all();
        }).detach();
        process().hasPoster = true;
    } catch (const std::system_error &) {  // NOLINT(bugprone-empty-catch): we are called again
    }
}

// Whether every exception that is due will come before its thread's next statement. A main thread
// may be waiting for the GPU with the GIL, so it is enough to have asked for that.
bool haveAllBeenPosted() {
    constexpr auto kAskingTakes = std::chrono::milliseconds(100);
    Process &all = process();
    Thread &main = *all.main;
    if (main.due && !main.isPosted) main.isPosted = Py_AddPendingCall(raiseInMain, nullptr) == 0;
    if (all.needsGilSince && !all.hasPoster) startPoster();
    if (nextToPost() || (main.due && !main.isPosted)) return false;
    return !all.needsGilSince ||
           std::chrono::steady_clock::now() - *all.needsGilSince > kAskingTakes;
}

}  // namespace

void Readers::watch(mscc_comm *comm) {
    watchedSince_ = ++process().clock;
    mscc_comm_set_failure_handler(comm, onFailure, this);
}

void Readers::watchAnyThread(mscc_comm *comm) {
    static auto *const nobody = new Readers;
    mscc_comm_set_failure_handler(comm, onFailure, nobody);
}

// Threads whose calls are all over cannot read a failed output, and are forgotten.
void Readers::noteUse(mscc_comm *comm) {
    const std::shared_ptr<Thread> &self = thisThread();
    const uint64_t now = process().clock;
    const bool isLatest = latestThread_ == self->serial;
    if ((isLatest && latestAt_ == now) || isInBackward()) return;
    const uint64_t ended = ended_;
    bool areOver = !isLatest && mscc_comm_is_idle(comm) != 0;
    const std::lock_guard lock(process().mutex);
    latestThread_ = 0;               // whoever begins a call from now on comes here too,
    areOver &= begun_ == ended + 1;  // and nobody else has been in one meanwhile
    std::erase_if(uses_, [&](const Use &use) {
        const auto thread = use.thread.lock();
        return !thread || thread == self || areOver;
    });
    uses_.push_back({self, now});
    latestAt_ = now;
    latestThread_ = self->serial;
}

int Readers::onFailure(void *context, mscc_status status, const char *text, int unseen) {
    Process &all = process();
    const std::lock_guard lock(all.mutex);
    if (all.isExiting) return 1;
    std::map<std::shared_ptr<Thread>, uint64_t> readers;
    const Readers &self = *static_cast<Readers *>(context);
    const auto add = [&](const std::shared_ptr<Thread> &thread, uint64_t at) {
        if (thread && at >= self.watchedSince_) readers[thread] = std::max(readers[thread], at);
    };
    for (const Use &use : self.uses_) add(use.thread.lock(), use.at);
    if (unseen != 0) {
        add(all.main, all.main->launchedAt);
        for (const auto &known : all.threads) {
            if (const auto thread = known.lock()) add(thread, thread->launchedAt);
        }
    }
    if (readers.empty()) add(all.main, self.watchedSince_);
    for (const auto &[thread, at] : readers) {
        if (wasToldAfter(*thread, status, text, at) || wasToldAfter(all.backward, status, text, at))
            continue;
        markTold(*thread, status, text);
        const bool isMainDue = all.main->due && all.mainStandsInFor.empty();
        if (thread == all.main) {
            all.mainStandsInFor.clear();
        } else if (!isMainDue && !wasToldAfter(*all.main, status, text, at)) {
            all.mainStandsInFor.push_back(thread);
            makeDue(*all.main, status, text);
        }
        makeDue(*thread, status, text);
        all.needsGilSince = std::chrono::steady_clock::now();
    }
    if (!haveAllBeenPosted()) return 0;
    all.hasReleased = true;
    return 1;
}

void startRaising() {
    namespace py = pybind11;
    Process &all = process();
    const auto main = py::module_::import("threading").attr("main_thread")();
    all.main->ident = main.attr("ident").cast<unsigned long>();
    all.errorType = py::object(py::module_::import("torch.distributed").attr("DistBackendError"))
                        .release()
                        .ptr();
    all.makeErrorType =
        py::object(py::module_::import("torch_mscc._errors").attr("fault_saying")).release().ptr();
    pthread_atfork(nullptr, nullptr, [] {  // the child has none of the other threads
        std::construct_at(&process().mutex);
        process().hasPoster = false;
        process().main->due.reset();
    });
}

void stopRaising() {
    Process &all = process();
    std::unique_lock lock(all.mutex);
    all.isExiting = true;
    all.main->due.reset();
    all.posterEnded.wait(lock, [&all] { return !all.hasPoster; });
}

void noteLaunch() {
    Process &all = process();
    if (!isInBackward()) thisThread()->launchedAt = all.clock.load();
    mscc_note_progress();
    if (all.hasReleased && all.hasReleased.exchange(false)) mscc_hold_streams_again();
}

void noteTold(mscc_status status, const std::string &text) {
    if (status == MSCC_ERR_UNSUPPORTED) return;
    Process &all = process();
    const bool inBackward = isInBackward();
    std::vector<std::shared_ptr<Thread>> spared{thisThread()};
    std::vector<unsigned long> posted;
    {
        const std::lock_guard lock(all.mutex);
        markTold(inBackward ? all.backward : *spared[0], status, text);
        if (inBackward) spared.push_back(all.main);
        for (size_t i = 0; inBackward && i < all.threads.size(); i++) {
            const auto thread = all.threads[i].lock();
            if (thread && thread->toldAt.contains(text)) spared.push_back(thread);
        }
        for (const auto &thread : spared) {
            thread->due.reset();
            if (thread == all.main) all.mainStandsInFor.clear();
            if (thread != all.main && std::exchange(thread->isPosted, false))
                posted.push_back(thread->ident);
        }
    }
    if (posted.empty()) return;
    const pybind11::gil_scoped_acquire gil;
    for (const unsigned long ident : posted) PyThreadState_SetAsyncExc(ident, nullptr);
}

bool wasTold(mscc_status status, const std::string &text) {
    const std::shared_ptr<Thread> &self = thisThread();
    const std::lock_guard lock(process().mutex);
    return wasToldAfter(*self, status, text, 0) ||
           wasToldAfter(process().backward, status, text, 0);
}

void noteInterrupt() {
    process().main->lossToldAt = ++process().clock;
}

}  // namespace mscc
