// The Python module. The build compiles the other .cpp files into this one, because torch's headers
// take far longer than our code.
#include <c10/util/ScopeExit.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "allocator.hpp"
#include "backend.hpp"
#include "diagnosis/monitor.hpp"
#include "diagnosis/stacks.hpp"
#include "interrupts.hpp"

namespace py = pybind11;

namespace {

using mscc::Backend;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

c10::intrusive_ptr<Backend> create(const c10::intrusive_ptr<c10d::Store> &store, int rank, int size,
                                   const Backend::Options &options) {
    mscc::watchInterrupts();
    const py::gil_scoped_release released;
    return c10::make_intrusive<Backend>(*store, rank, size, options);
}

c10::intrusive_ptr<Backend> createChild(const Backend &parent, const std::vector<int32_t> &ranks,
                                        uint64_t key, const Backend::Options &options) {
    mscc::watchInterrupts();
    const py::gil_scoped_release released;
    return c10::make_intrusive<Backend>(parent, ranks, key, options);
}

c10::intrusive_ptr<Backend> createUnconfigured(int rank, int size,
                                               const Backend::Options &options) {
    mscc::watchInterrupts();
    return c10::make_intrusive<Backend>(rank, size, options);
}

// What `backend.options` gives: a copy, whose timeout is still the group's.
struct OptionsOfGroup : Backend::Options {
    explicit OptionsOfGroup(const c10::intrusive_ptr<Backend> &of)
        : Backend::Options(*of->options()), backend(of) {}

    void setTimeout(std::chrono::milliseconds given) {
        timeout = given;
        if (const auto owner = backend.lock()) owner->setTimeout(given);
    }

    c10::weak_intrusive_ptr<Backend> backend;
};

void observe(mscc_notice notice) {
    if (notice == MSCC_IS_ROOT_CAUSE) return mscc::runInBackground(mscc::dumpStacks);
    mscc::runInBackground([] {
        // This rank may be about to make the failed call, which a dump should then show.
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        for (const auto &handle : Backend::openHandles()) handle->startFailureHooks();
    });
}

// Both are addresses that ctypes has made.
void setSelector(const Backend &backend, uintptr_t selector, uintptr_t context) {
    mscc::raiseUnlessOk(mscc_comm_set_selector(backend.handle()->get().get(),
                                               reinterpret_cast<mscc_selector>(selector),
                                               reinterpret_cast<void *>(context)));
}

// For ctypes. It is good until the group is destroyed.
uintptr_t addressOfCommunicator(const Backend &backend) {
    return reinterpret_cast<uintptr_t>(backend.handle()->get().get());
}

using MaybeTensor = std::optional<at::Tensor>;

void rmsNorm(Backend &backend, const at::Tensor &input, const MaybeTensor &residual,
             const at::Tensor &weight, const at::Tensor &output, const at::Tensor &residualOutput,
             const MaybeTensor &scale, const MaybeTensor &scales, int sharding, float eps,
             float weightBias) {
    const at::Tensor none;
    backend.rmsNorm({input, residual.value_or(none), weight, output, residualOutput,
                     scale.value_or(none), scales.value_or(none)},
                    static_cast<mscc_norm_sharding>(sharding), eps, weightBias);
}

// Both lists have the fields of the structs, in their order.
void dispatchTokens(Backend &backend, const std::array<at::Tensor, 3> &rows,
                    const std::array<at::Tensor, 7> &routing, size_t experts, bool zeroes) {
    const auto &[ids, weights, scales, gotIds, gotWeights, gotScales, gotCounts] = routing;
    backend.dispatchTokens({rows[0], rows[1], rows[2]},
                           {ids, weights, scales, gotIds, gotWeights, gotScales, gotCounts},
                           experts, zeroes);
}

void followRoutes(Backend &backend, const at::Tensor &input, const at::Tensor &output,
                  const at::Tensor &routes, bool combines, int contents) {
    backend.followRoutes({input, output, routes}, combines,
                         static_cast<mscc_moe_contents>(contents));
}

// `kernel` is the address of a struct that ctypes has made.
void launchCollective(Backend &backend, const at::Tensor &input, uintptr_t kernel, int blocks) {
    backend.launchCollective(input, *reinterpret_cast<const mscc_collective_kernel *>(kernel),
                             blocks);
}

// For a communicator of users' channels.
void watchFailures(uintptr_t comm) {
    mscc::Readers::watchAnyThread(reinterpret_cast<mscc_comm *>(comm));
}

// The thread that replays a graph must get the errors of its calls.
py::object replay(const py::function &original, const py::handle &graph) {
    mscc::noteLaunch();
    {
        const py::gil_scoped_release released;
        mscc_begin_launch();
    }
    const auto end = c10::make_scope_exit(mscc_end_launch);
    return original(graph);
}

// Collects every group's error, and raises the first.
void checkAll() {
    std::exception_ptr first;
    for (const auto &handle : Backend::openHandles()) {
        try {
            handle->check();
        } catch (const c10::Error &) {
            if (!first) first = std::current_exception();
        }
    }
    if (first) std::rethrow_exception(first);
}

void checkUnusedTransfers() {
    for (const auto &handle : Backend::openHandles()) handle->checkUnusedTransfers();
}

void closeTogether(const std::vector<c10::intrusive_ptr<Backend>> &backends) {
    std::vector<std::shared_ptr<mscc::Handle>> handles;
    handles.reserve(backends.size());
    for (const auto &backend : backends) handles.push_back(backend->handle());
    mscc::Handle::closeAll(handles);
}

// No thread of ours may call into Python once the interpreter is going down.
void closeAll(bool abort) {
    mscc::stopRaising();
    mscc_announce_exit();
    const auto handles = Backend::openHandles();
    for (const auto &handle : abort ? handles : decltype(handles)()) handle->abort();
    mscc::Handle::closeAll(handles);
    mscc::awaitCallbacks();
    mscc::stopMonitoring();
    mscc::stopWatchingInterrupts();
}

// The call that Ctrl-C ended raises KeyboardInterrupt. Later ones find a group that has failed.
void translateInterrupt(std::exception_ptr error) {
    try {
        std::rethrow_exception(std::move(error));
    } catch (const mscc::Interrupted &) {
        if (PyErr_CheckSignals() == 0) throw;
    }
}

}  // namespace

PYBIND11_MODULE(_c10d, module) {
    py::module_::import("torch.distributed");
    py::register_exception_translator(translateInterrupt);
    mscc::startRaising();
    mscc::prepareStackDumps();
    mscc_set_observer(observe);

    py::class_<Backend::Options, c10d::Backend::Options, c10::intrusive_ptr<Backend::Options>>(
        module, "Options")
        .def(py::init<>())
        .def_readwrite("is_high_priority_stream", &Backend::Options::is_high_priority_stream)
        .def_readwrite("global_ranks_in_group", &Backend::Options::global_ranks_in_group)
        .def_readwrite("beyond_job", &Backend::Options::beyond_job)
        .def_readwrite("group_name", &Backend::Options::group_name)
        .def_readwrite("group_desc", &Backend::Options::group_desc)
        .def_readwrite("defaults", &Backend::Options::defaults)
        .def_readwrite("device", &Backend::Options::device)
        .def("__deepcopy__", [](const Backend::Options &self, const py::dict & /*memo*/) {
            return c10::make_intrusive<Backend::Options>(self);
        });

    py::class_<OptionsOfGroup, Backend::Options, c10::intrusive_ptr<OptionsOfGroup>>(
        module, "OptionsOfGroup")
        .def_property(
            "_timeout", [](const OptionsOfGroup &self) { return self.timeout; },
            &OptionsOfGroup::setTimeout);

    // torch calls the last three on NCCL's class. A split needs no call from non-members, and
    // memory needs no registration.
    const auto nothing = [](Backend & /*self*/, const py::args & /*args*/,
                            const py::kwargs & /*kwargs*/) {};
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options",
                               [](const c10::intrusive_ptr<Backend> &self) {
                                   return c10::make_intrusive<OptionsOfGroup>(self);
                               })
        .def_property_readonly("_has_store", &Backend::hasStore)
        .def("suspend", &Backend::suspend, WithoutGil())
        .def("resume", &Backend::resume, WithoutGil())
        .def("memory_stats", &Backend::getMemoryStats)
        .def("_lost_ranks", &Backend::lostRanks, WithoutGil())
        .def("_hash", &Backend::hash)
        .def("_rename", &Backend::rename)
        .def("_drain", &Backend::waitForPendingWorks, WithoutGil())
        .def("_all_reduce_into", &Backend::allReduceInto, WithoutGil())
        .def("_rms_norm", rmsNorm, WithoutGil())
        .def("_dispatch_tokens", dispatchTokens, WithoutGil())
        .def("_follow_routes", followRoutes, WithoutGil())
        .def("_launch_collective", launchCollective, WithoutGil())
        .def("_set_selector", setSelector)
        .def("_communicator", addressOfCommunicator)
        .def("_set_default_timeout", &Backend::setTimeout)
        .def("_add_ephemeral_timeout", &Backend::extendTimeout)
        .def("_abandon_coalescing", &Backend::abandonCoalescing, WithoutGil())
        .def("perform_nocolor_split", nothing)
        .def("register_mem_pool", nothing)
        .def("deregister_mem_pool", nothing);

    module.def("create", create);
    module.def("create_child", createChild);
    module.def("create_unconfigured", createUnconfigured);
    module.def("watch_interrupts", mscc::watchInterrupts);
    module.def("watch_failures", watchFailures);
    module.def("replay", replay);
    module.def("note_launch", mscc::noteLaunch);
    module.def("note_told", [](int status, const std::string &text) {
        mscc::noteTold(static_cast<mscc_status>(status), text);
    });
    module.def("watch_allocator", mscc::watchAllocator, WithoutGil());
    module.def("note_pool_unused", mscc::notePoolUnused, WithoutGil());
    module.def("check_all", checkAll, WithoutGil());
    module.def("check_unused_transfers", checkUnusedTransfers, WithoutGil());
    module.def("close_together", closeTogether, WithoutGil());
    module.def("close_all", closeAll, WithoutGil());
}
