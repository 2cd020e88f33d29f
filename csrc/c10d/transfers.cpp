// Sends and receives, and coalescing brackets. Within one, transfers are put off and then start as
// one batch, and broadcasts and reduces as one group.
#include "backend.hpp"

namespace mscc {
namespace {

struct TransferOptions {
    bool asyncOp = true;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

}  // namespace

// Waiting for one of its transfers starts them early. Later ones are then no longer put off.
struct Backend::Bracket {
    std::mutex mutex;
    std::vector<Transfer> transfers;
    std::optional<Operation> collectives;
    bool hasLaunched = false;
    BundleWork *bundle = nullptr;  // which owns this
};

WorkPtr Backend::send(TensorList &tensors, int peer, int tag) {
    return transfer(tensors, MSCC_SEND, peer, tag);
}

WorkPtr Backend::recv(TensorList &tensors, int peer, int tag) {
    require(peer != MSCC_ANY_RANK, "the peer (src) is ", peer, ", which is not a rank");
    return transfer(tensors, MSCC_RECV, peer, tag);
}

WorkPtr Backend::recvAnysource(TensorList &tensors, int tag) {
    return transfer(tensors, MSCC_RECV, MSCC_ANY_RANK, tag);
}

WorkPtr Backend::transfer(const TensorList &tensors, mscc_direction direction, int peer, int tag) {
    require(tensors.size() == 1, "tensors has ", tensors.size(),
            " entries; a send or receive takes one");
    const at::Tensor &tensor = tensors[0];
    const OpenBracket open = findBracket();
    if (open.bracket) {
        // The tensor may be given other data before the bracket ends.
        const bool isDense = tensor.defined() && tensor.layout() == at::kStrided &&
                             !tensor.is_nested() && tensor.has_storage();
        const std::lock_guard lock(open.bracket->mutex);
        if (!open.bracket->hasLaunched) {
            open.bracket->transfers.push_back(
                {isDense ? aliasOf(tensor, tensor.storage()) : tensor, direction, peer, tag});
            return open.bundle;
        }
    }
    WorkPtr work = startTransfers({{tensor, direction, peer, tag}});
    addToBracket(work);
    return work;
}

WorkPtr Backend::startTransfers(const std::vector<Transfer> &transfers) {
    const bool sends = transfers[0].direction == MSCC_SEND;
    Operation op(transfers.size() > 1 ? "batch_isend_irecv"
                 : sends              ? "send"
                                      : "recv",
                 sends ? c10d::OpType::SEND : c10d::OpType::RECV, TransferOptions{});
    std::vector<mscc_transfer> batch;
    for (const Transfer &one : transfers) {
        const Buffer buffer = one.direction == MSCC_SEND ? op.tensors.input(one.tensor, "tensor")
                                                         : op.tensors.output(one.tensor, "tensor");
        batch.push_back({buffer.block, buffer.dtype, one.direction, one.peer, one.tag, nullptr});
    }
    if (!sends) {
        op.sender = std::make_shared<int>(transfers[0].peer);
        batch[0].sender = op.sender.get();
    }
    op.transfers = batch;
    op.steps.emplace_back([&batch](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_batch(comm, batch.data(), batch.size(), options);
    });
    return start(std::move(op));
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
        all.emplace("coalesced", c10d::OpType::COALESCED, TransferOptions{});
        all->asynchronous = false;
    }
    all->group.push_back(describe(all->tensors));
    all->asynchronous |= call.asynchronous;
    all->timeout = std::max(all->timeout, call.timeout);
    return call.asynchronous ? WorkPtr(open.bundle) : WorkPtr();
}

// Under the bracket's lock.
void Backend::launchCollectives(Bracket &bracket) {
    std::optional<Operation> all = std::exchange(bracket.collectives, std::nullopt);
    if (!all || all->group.empty()) return;
    if (WorkPtr work = start(std::move(*all))) bracket.bundle->add(std::move(work));
}

void Backend::launchPutOff() {
    const OpenBracket open = findBracket();
    if (!open.bracket) return;
    const std::lock_guard lock(open.bracket->mutex);
    launchCollectives(*open.bracket);
}

void Backend::abandonCoalescing() {
    const OpenBracket open = takeBracket();
    if (!open.bracket) return;
    const std::lock_guard lock(open.bracket->mutex);
    launchCollectives(*open.bracket);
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
