// The "mscc" backend. One object serves a group's CPU and CUDA tensors.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/headeronly/version.h>

#include <limits>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "operation.hpp"

#define MSCC_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace mscc {

using TensorList = std::vector<at::Tensor>;
using TensorLists = std::vector<TensorList>;

// To torch, zero means none.
inline int64_t millisecondsOf(std::chrono::milliseconds timeout) {
    return timeout.count() > 0 ? timeout.count() : std::numeric_limits<int64_t>::max();
}

class Backend : public c10d::Backend {
  public:
    struct Options : c10d::Backend::Options {
        Options() : c10d::Backend::Options("mscc") {}
#if MSCC_TORCH_AT_LEAST(14)
        c10::intrusive_ptr<c10d::Backend::Options> clone() const override {
            return c10::make_intrusive<Options>(*this);
        }
#endif
        bool is_high_priority_stream = false;
        bool beyond_job = false;            // as in mscc_comm_options
        std::vector<std::string> defaults;  // and so are these
        int device = -1;                    // a GPU to set up at once
    };

    // The first is made through a store, and the second from some of a group's ranks: with no key
    // it replaces that group. The third has no ranks until it is reconfigured.
    Backend(c10d::Store &store, int rank, int size, const Options &options);
    Backend(const Backend &parent, const std::vector<int32_t> &ranks, std::optional<uint64_t> key,
            const Options &options);
    Backend(int rank, int size, const Options &options);
    ~Backend() override;

    // Every group of this process that has not been destroyed.
    static std::vector<std::shared_ptr<Handle>> openHandles();

    // ---- backend.cpp: the group

    // NOLINTNEXTLINE(readability-const-return-type): c10d's signature
    const std::string getBackendName() const override { return "mscc"; }
    c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options(); }
    c10::intrusive_ptr<Options> options() const;
    void setTimeout(std::chrono::milliseconds timeout) override;
#if MSCC_TORCH_AT_LEAST(14)
    void addEphemeralTimeout(const std::chrono::milliseconds &extra) override {
        extendTimeout(extra);
    }
#endif
    void extendTimeout(std::chrono::milliseconds extra);  // until the next call is over
    void setSequenceNumberForGroup() override {}
    uint64_t getSequenceNumberForGroup() override { return sequence_; }
    c10d::ErrorType getError() override;
    void waitForPendingWorks() override;
    const std::shared_ptr<Handle> &handle() const { return handle_; }
    void shutdown() override { handle_->close(); }
    void abort() override { handle_->abort(); }

    void rename(const std::string &name);

    // Virtual only in later releases of torch, as are the others that say no `override`.
    // NOLINTBEGIN(modernize-use-override)
    void suspend() { raiseUnlessOk(mscc_comm_suspend(handle_->get().get())); }
    void resume() { raiseUnlessOk(mscc_comm_resume(handle_->get().get())); }
    std::unordered_map<std::string, uint64_t> getMemoryStats();
    void enableCollectivesTiming() override { isTimed_ = true; }
    bool collectivesTimingEnabled() const { return isTimed_; }
    bool supportsAbortHooks() const { return true; }
    void registerAbortHook(int64_t id, std::function<void()> hook);
    void unregisterAbortHook(int64_t id) { handle_->setFailureHook(id, nullptr); }
    // NOLINTEND(modernize-use-override)

    // ---- membership.cpp: making a group, and changing its ranks

    bool supportsSplitting() const override { return true; }
    c10::intrusive_ptr<c10d::Backend> split(
        const c10::intrusive_ptr<c10d::Store> &store, const std::vector<int> &ranks,
        const c10::intrusive_ptr<c10d::Backend::Options> &given) override;
    bool supportsShrinking() const override { return true; }
    c10::intrusive_ptr<c10d::Backend> shrink(
        const std::vector<int64_t> &excluded, int flags,
        const c10::intrusive_ptr<c10d::Backend::Options> &given) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override { return true; }
    c10d::ReconfigureHandle get_reconfigure_handle() const override;
    WorkPtr reconfigure(const c10d::ReconfigureOptions &opts) override;
#endif
    std::vector<int32_t> lostRanks() const;
    uint64_t hash() const;  // the same on all ranks
    bool hasStore() const {
        return hasStore_;
    }  // its ranks have met through one, which may so be used again

    // ---- collectives.cpp

    WorkPtr broadcast(TensorList &tensors, const c10d::BroadcastOptions &opts) override;
    WorkPtr allreduce(TensorList &tensors, const c10d::AllreduceOptions &opts) override;
    WorkPtr allreduce_coalesced(TensorList &tensors,
                                const c10d::AllreduceCoalescedOptions &opts) override;
    WorkPtr allreduce_sparse(TensorList &tensors, const c10d::AllreduceOptions &opts) override;
    WorkPtr reduce(TensorList &tensors, const c10d::ReduceOptions &opts) override;
    WorkPtr allgather(TensorLists &outputs, TensorList &inputs,
                      const c10d::AllgatherOptions &opts) override;
    WorkPtr allgather_coalesced(TensorLists &outputs, TensorList &inputs,
                                const c10d::AllgatherOptions &opts) override;
    WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input,
                            const c10d::AllgatherOptions &opts) override;
    WorkPtr allgather_into_tensor_coalesced(TensorList &outputs, TensorList &inputs,
                                            const c10d::AllgatherOptions &opts) override;
    WorkPtr reduce_scatter(TensorList &outputs, TensorLists &inputs,
                           const c10d::ReduceScatterOptions &opts) override;
    WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &opts) override;
    WorkPtr reduce_scatter_tensor_coalesced(TensorList &outputs, TensorList &inputs,
                                            const c10d::ReduceScatterOptions &opts) override;
    WorkPtr gather(TensorLists &outputs, TensorList &inputs,
                   const c10d::GatherOptions &opts) override;
#if MSCC_TORCH_AT_LEAST(14)
    WorkPtr gather_single(at::Tensor &output, at::Tensor &input,
                          const c10d::GatherOptions &opts) override;
#endif
    WorkPtr scatter(TensorList &outputs, TensorLists &inputs,
                    const c10d::ScatterOptions &opts) override;
    WorkPtr alltoall(TensorList &outputs, TensorList &inputs,
                     const c10d::AllToAllOptions &opts) override;
    WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &outputSplits,
                          std::vector<int64_t> &inputSplits,
                          const c10d::AllToAllOptions &opts) override;
    WorkPtr barrier(const c10d::BarrierOptions &opts) override;
    void monitoredBarrier(const c10d::BarrierOptions &opts, bool waitAllRanks) override;

    // ---- fused.cpp. These block the host or, on a GPU, go to the current stream.

    void allReduceInto(const at::Tensor &output, const at::Tensor &input);

    // Tensors that the call does not have are undefined. Python has checked shapes and dtypes.
    struct NormTensors {
        at::Tensor input, residual, weight, output, residualOutput, scale, scales;
    };
    void rmsNorm(const NormTensors &given, mscc_norm_sharding sharding, float eps,
                 float weightBias);

    // `kernel` has all but its input.
    void launchCollective(const at::Tensor &input, mscc_collective_kernel kernel, int blocks);

    // ---- moe.cpp. These do the same, and Python has checked shapes and dtypes too.

    struct MoeRows {
        at::Tensor input, output, routes;
    };
    struct MoeRouting {
        at::Tensor expertIds, weights, scales, gotExpertIds, gotWeights, gotScales, gotCounts;
    };
    void dispatchTokens(const MoeRows &given, const MoeRouting &tensors, size_t experts,
                        bool zeroesEmptyRows);
    // A combine, or a dispatch by the routes of an earlier one.
    void followRoutes(const MoeRows &given, bool combines, mscc_moe_contents contents);

    // ---- transfers.cpp: point to point

    WorkPtr send(TensorList &tensors, int peer, int tag) override;
    WorkPtr recv(TensorList &tensors, int peer, int tag) override;
    WorkPtr recvAnysource(TensorList &tensors, int tag) override;

    // ---- coalescing.cpp

    bool supportsCoalescing() const override { return true; }
    void startCoalescing() override;
    WorkPtr endCoalescing() override;
    // For a block that an exception has ended, where torch skips endCoalescing. Its transfers
    // start only if somebody waits for them.
    void abandonCoalescing();

  private:
    struct Transfer {
        at::Tensor tensor;
        mscc_direction direction;
        int peer, tag;
    };

    struct Bracket;  // what one thread has done since startCoalescing

    void adopt(std::shared_ptr<Handle> handle);
    Options optionsOfChild(const c10::intrusive_ptr<c10d::Backend::Options> &given) const;
    bool mayUse(c10::Device device) const;
    void noteUse(c10::Device device, bool collective);
    bool allreduceAtOnce(const at::Tensor &tensor, const c10d::AllreduceOptions &opts);
    WorkPtr submit(Operation operation);
    WorkPtr submitUnrecorded(
        Operation operation);            // for calls that torch's flight recorder does not see
    WorkPtr start(Operation operation);  // submit, with no regard to brackets
    WorkPtr runProfiled(Operation operation, uint64_t sequence);
    WorkPtr transfer(const TensorList &tensors, mscc_direction direction, int peer, int tag);
    WorkPtr startTransfers(const std::vector<Transfer> &transfers);
    std::optional<WorkPtr> putOff(Transfer transfer);  // in a bracket
    // In a bracket, adds a collective on `tensor` to those that it will launch together, and gives
    // the call's result.
    std::optional<WorkPtr> putOff(const Operation &call, const at::Tensor &tensor,
                                  c10::function_ref<mscc_grouped_call(Tensors &)> describe);
    void launchPutOff() { launchPutOff(findBracket()); }  // this thread's collectives
    void launchCollectives(Bracket &bracket);
    void launch(Bracket &bracket);
    void addToBracket(const WorkPtr &work);

    // This thread's, if it has one.
    struct OpenBracket {
        std::shared_ptr<Bracket> bracket;
        c10::intrusive_ptr<BundleWork> bundle;
    };
    OpenBracket findBracket();
    OpenBracket takeBracket();
    void launchPutOff(const OpenBracket &open);

    std::shared_ptr<Handle> handle_;
    Options options_;
    bool hasStore_ = false;
    mutable std::once_flag hasRootId_;
    mutable std::string rootId_;  // the reconfigure handle
    std::atomic<bool> isTimed_{false}, isRecorded_{false};
    std::atomic<uint64_t> sequence_{0};
    std::atomic<int> usedGpu_{-1};
    std::atomic<bool> hasGpuCollectives_{false};

    std::mutex bracketsMutex_;
    std::map<std::thread::id, OpenBracket> brackets_;
    std::atomic<size_t> openBrackets_{0};

    // Up to 2.13 torch asks for each split once for each device, and keeps one of the children.
    c10::intrusive_ptr<c10d::Store> splitStore_;
    c10::weak_intrusive_ptr<c10d::Backend> splitChild_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace mscc
