// What torch's tools ask of a Work: how it has ended, and how long it took.
#include <algorithm>

#include "diagnosis/monitor.hpp"
#include "work.hpp"

namespace mscc {
namespace {

using c10d::WorkResult;

FuturePtr newResultFuture() {
    return c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
}

}  // namespace

WorkResult resultOf(mscc_status status) {
    if (status == MSCC_OK) return WorkResult::SUCCESS;
    return status == MSCC_ERR_TIMEOUT ? WorkResult::TIMEOUT : WorkResult::COMM_ERROR;
}

// torch's flight recorder asks this of every call, so it must not count as waiting for one.
FuturePtr OperationWork::getFutureResult() {
    handle_->refuseIfInherited();
    std::unique_lock lock(mutex_);
    if (result_) return result_;
    const Outcome ask = outcome();
    FuturePtr future = result_ = newResultFuture();
    lock.unlock();
    const auto poll = [ask, future] {
        const std::optional<WorkResult> result = ask();
        if (result) future->markCompleted(static_cast<int64_t>(*result));
        return result.has_value();
    };
    if (tensors_.device().is_cuda() || !poll()) monitor(poll);
    return future;
}

// With the mutex.
OperationWork::Outcome HostWork::outcome() {
    ending_ = std::make_shared<std::atomic<std::optional<WorkResult>>>();
    if (over_) *ending_ = resultOf(status_);
    return [ending = ending_] { return ending->load(); };
}

// A failed call's kernel holds its stream, so the group's error may come before the event.
OperationWork::Outcome CudaWork::outcome() {
    if (isCapturing(stream_))
        raiseBackendError("a call that is being captured has no result of its own");
    return [events = events_, transfers = transfers_,
            ticket = ticket_]() -> std::optional<WorkResult> {
        mscc_relax_capture_mode(events->stream.device_index());
        bool isDone = false;
        try {
            isDone = events->done.query();
        } catch (const c10::Error &) {
            return WorkResult::UNKNOWN;
        }
        const auto comm = events->handle->find();
        if (!comm)
            return resultOf(events->handle->statusAfterClosing(transfers.empty() ? 0 : ticket));
        if (const mscc_status status = mscc_comm_peek(comm.get()); status != MSCC_OK)
            return resultOf(status);
        if (mscc_transfers_have_failed(comm.get(), transfers.data(), transfers.size(), ticket) != 0)
            return WorkResult::COMM_ERROR;
        return isDone ? std::optional(WorkResult::SUCCESS) : std::nullopt;
    };
}

// That of the first call that did not succeed.
FuturePtr BundleWork::getFutureResult() {
    std::vector<FuturePtr> parts;
    for (const WorkPtr &work : launched()) parts.push_back(work->getFutureResult());
    FuturePtr all = newResultFuture();
    monitor([parts, all] {
        if (!std::ranges::all_of(parts, &c10::ivalue::Future::completed)) return false;
        const auto failed = std::ranges::find_if(
            parts, [](const FuturePtr &part) { return part->value().toInt() != 0; });
        all->markCompleted(failed != parts.end() ? (*failed)->value() : c10::IValue(0));
        return true;
    });
    return all;
}

float HostWork::getDuration() const {
    std::unique_lock lock(mutex_);
    if (over_) return std::chrono::duration<float, std::milli>(ended_ - began_).count();
    lock.unlock();
    raiseBackendError("a call has a duration only once it has finished");
}

float CudaWork::getDuration() const {
    const std::optional<c10::Event> &start = events_->start;
    if (!start)
        raiseBackendError(
            "calls on a GPU are timed only after _enable_collectives_timing(), or with "
            "TORCH_NCCL_ENABLE_TIMING=1");
    if (!events_->done.query())
        raiseBackendError("a call has a duration only once it has finished");
    return static_cast<float>(start->elapsedTime(events_->done));
}

// Its calls may run side by side.
float BundleWork::getDuration() const {
    std::unique_lock lock(mutex_);
    const std::vector<WorkPtr> works = works_;
    lock.unlock();
    float longest = 0;
    for (const WorkPtr &work : works) longest = std::max(longest, work->getDuration());
    return longest;
}

}  // namespace mscc
