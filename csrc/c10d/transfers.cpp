// Sends and receives.
#include "backend.hpp"

namespace mscc {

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
    const Transfer one{tensors[0], direction, peer, tag};
    if (auto bundle = putOff(one)) return *bundle;
    WorkPtr work = startTransfers({one});
    addToBracket(work);
    return work;
}

WorkPtr Backend::startTransfers(const std::vector<Transfer> &transfers) {
    const bool sends = transfers[0].direction == MSCC_SEND;
    Operation op(transfers.size() > 1 ? "batch_isend_irecv"
                 : sends              ? "send"
                                      : "recv",
                 sends ? c10d::OpType::SEND : c10d::OpType::RECV, Asynchronous{});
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

}  // namespace mscc
