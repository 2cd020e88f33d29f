// Sends and receives. Within a coalescing bracket they are put off, and then start as one batch.
#include "backend.hpp"

namespace mscc {
namespace {

struct TransferOptions {
    bool asyncOp = true;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

}  // namespace

WorkPtr Backend::send(TensorList &tensors, int peer, int tag) {
    return transfer(tensors, MSCC_SEND, peer, tag);
}

WorkPtr Backend::recv(TensorList &tensors, int peer, int tag) {
    TORCH_CHECK_VALUE(peer != MSCC_ANY_RANK, "mscc: the peer (src) is ", peer,
                      ", which is not a rank");
    return transfer(tensors, MSCC_RECV, peer, tag);
}

WorkPtr Backend::recvAnysource(TensorList &tensors, int tag) {
    return transfer(tensors, MSCC_RECV, MSCC_ANY_RANK, tag);
}

WorkPtr Backend::transfer(const TensorList &tensors, mscc_direction direction, int peer, int tag) {
    TORCH_CHECK_VALUE(tensors.size() == 1, "mscc: tensors has ", tensors.size(),
                      " entries; a send or receive takes one");
    const Transfer one{tensors[0], direction, peer, tag};
    {
        const std::lock_guard lock(bracketMutex_);
        if (Bracket *bracket = ownBracket()) {
            bracket->transfers.push_back(one);
            return bracket->bundle;
        }
    }
    return startTransfers({one});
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
    op.leader = batch[0];
    op.steps.emplace_back([&batch](mscc_comm *comm, const mscc_call_options *options) {
        return mscc_batch(comm, batch.data(), batch.size(), options);
    });
    return submit(std::move(op));
}

Backend::Bracket *Backend::ownBracket() {
    return bracket_ && bracket_->thread == std::this_thread::get_id() ? &*bracket_ : nullptr;
}

// An exception in the bracket's block makes torch skip endCoalescing. The next bracket then drops
// what that one put off, and waiting for a transfer that it caught ends it.
void Backend::startCoalescing() {
    const auto self =
        c10::weak_intrusive_ptr<Backend>(c10::intrusive_ptr<Backend>::reclaim_copy(this));
    const uint64_t number = ++brackets_;
    const auto launch = [self, number] {
        const auto backend = self.lock();
        if (backend) backend->closeBracket(number);
    };
    const std::lock_guard lock(bracketMutex_);
    bracket_ =
        Bracket{number, std::this_thread::get_id(), c10::make_intrusive<BundleWork>(launch), {}};
}

WorkPtr Backend::closeBracket(uint64_t number) {
    std::optional<Bracket> bracket;
    {
        const std::lock_guard lock(bracketMutex_);
        if (bracket_ && bracket_->number == number) bracket.swap(bracket_);
    }
    if (!bracket) return c10::make_intrusive<BundleWork>(nullptr);
    if (!bracket->transfers.empty() && handle_->find())
        bracket->bundle->add(startTransfers(bracket->transfers));
    return bracket->bundle;
}

WorkPtr Backend::endCoalescing() {
    return closeBracket(brackets_);
}

}  // namespace mscc
