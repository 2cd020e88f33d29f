// Coalescing brackets. Within one, transfers are put off and then start as one batch, and
// broadcasts and reduces as one group.
#include "backend.hpp"

namespace mscc {

// Waiting for one of its transfers starts them early. Later ones are then no longer put off.
struct Backend::Bracket {
    std::mutex mutex;
    std::vector<Transfer> transfers;
    std::optional<Operation> collectives;
    bool hasLaunched = false;
    BundleWork *bundle = nullptr;  // which owns this
};

std::optional<WorkPtr> Backend::putOff(Transfer transfer) {
    const OpenBracket open = findBracket();
    if (!open.bracket) return std::nullopt;
    // The tensor may be given other data before the bracket ends.
    at::Tensor &tensor = transfer.tensor;
    if (tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
        tensor.has_storage())
        tensor = aliasOf(tensor, tensor.storage());
    const std::lock_guard lock(open.bracket->mutex);
    if (open.bracket->hasLaunched) return std::nullopt;
    open.bracket->transfers.push_back(std::move(transfer));
    return open.bundle;
}

std::optional<WorkPtr> Backend::putOff(const Operation &call, const at::Tensor &tensor,
                                       c10::function_ref<mscc_grouped_call(Tensors &)> describe) {
    const OpenBracket open = findBracket();
    if (!open.bracket || !tensor.defined()) return std::nullopt;
    const std::lock_guard lock(open.bracket->mutex);
    if (open.bracket->hasLaunched) return std::nullopt;
    std::optional<Operation> &all = open.bracket->collectives;
    if (all && all->tensors.device() != tensor.device()) launchCollectives(*open.bracket);
    if (!all) {
        all.emplace("coalesced", c10d::OpType::COALESCED, Asynchronous{});
        all->asynchronous = false;
    }
    all->group.push_back(describe(all->tensors));
    all->asynchronous |= call.asynchronous;
    all->timeout = std::max(all->timeout, call.timeout);
    if (call.asynchronous) return open.bundle;
    return isRecorded_ ? WorkPtr(c10::make_intrusive<BundleWork>(nullptr)) : WorkPtr();
}

// Under the bracket's lock.
void Backend::launchCollectives(Bracket &bracket) {
    std::optional<Operation> all = std::exchange(bracket.collectives, std::nullopt);
    if (!all || all->group.empty()) return;
    if (WorkPtr work = start(std::move(*all))) bracket.bundle->add(std::move(work));
}

void Backend::launchPutOff(const OpenBracket &open) {
    if (!open.bracket) return;
    const std::lock_guard lock(open.bracket->mutex);
    launchCollectives(*open.bracket);
}

void Backend::abandonCoalescing() {
    launchPutOff(takeBracket());
}

Backend::OpenBracket Backend::findBracket() {
    if (openBrackets_ == 0) return {};
    const std::lock_guard lock(bracketsMutex_);
    const auto found = brackets_.find(std::this_thread::get_id());
    return found != brackets_.end() ? found->second : OpenBracket{};
}

Backend::OpenBracket Backend::takeBracket() {
    const std::lock_guard lock(bracketsMutex_);
    auto node = brackets_.extract(std::this_thread::get_id());
    openBrackets_ = brackets_.size();
    return node ? std::move(node.mapped()) : OpenBracket{};
}

void Backend::addToBracket(const WorkPtr &work) {
    if (const OpenBracket open = findBracket(); open.bundle) open.bundle->add(work);
}

void Backend::launch(Bracket &bracket) {
    const std::lock_guard lock(bracket.mutex);
    bracket.hasLaunched = true;
    launchCollectives(bracket);
    if (bracket.transfers.empty()) return;
    bracket.bundle->add(startTransfers(bracket.transfers));
    bracket.transfers.clear();
}

void Backend::startCoalescing() {
    launchPutOff();
    const auto self =
        c10::weak_intrusive_ptr<Backend>(c10::intrusive_ptr<Backend>::reclaim_copy(this));
    const auto bracket = std::make_shared<Bracket>();
    OpenBracket open{bracket, c10::make_intrusive<BundleWork>([self, bracket] {
                         const auto backend = self.lock();
                         if (backend) return backend->launch(*bracket);
                         if (!bracket->transfers.empty() || bracket->collectives)
                             raiseBackendError("the group has been destroyed");
                     })};
    bracket->bundle = open.bundle.get();
    const std::lock_guard lock(bracketsMutex_);
    std::swap(brackets_[std::this_thread::get_id()], open);
    openBrackets_ = brackets_.size();
}

WorkPtr Backend::endCoalescing() {
    const OpenBracket open = takeBracket();
    if (!open.bracket) return c10::make_intrusive<BundleWork>(nullptr);
    launch(*open.bracket);
    return open.bundle;
}

}  // namespace mscc
