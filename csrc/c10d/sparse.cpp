// The sum of sparse tensors: every rank gathers all entries and merges them in rank order. How much
// to receive is known only after a first exchange, so this waits for its peers on the host.
#include <ATen/ATen.h>

#include "backend.hpp"

namespace mscc {

WorkPtr Backend::allreduce_sparse(TensorList &tensors, const c10d::AllreduceOptions &opts) {
    Operation op("all_reduce", c10d::OpType::_ALLREDUCE_SPARSE, opts);
    op.require(!tensors.empty() && tensors[0].is_sparse(), "tensor must be a sparse COO tensor");
    const bool mean = opts.reduceOp.op_ == c10d::ReduceOp::AVG;
    op.require(opts.reduceOp.op_ == c10d::ReduceOp::SUM ||
                   (mean && tensors.size() == 1 && tensors[0].is_floating_point()),
               "a sparse tensor takes only the op SUM, or AVG if it is of floating point");
    const at::NoGradGuard guard;
    at::Tensor own = tensors[0];
    for (const at::Tensor &next : c10::ArrayRef(tensors).slice(1)) own = own + next;
    own = own.coalesce();

    c10d::AllgatherOptions blocking;
    blocking.asyncOp = false;
    blocking.timeout = opts.timeout;
    const auto gather = [&](const at::Tensor &part, const std::vector<int64_t> &rows) {
        std::vector<int64_t> shape = part.sizes().vec();
        shape[0] = c10::sum_integers(rows);
        at::Tensor whole = part.new_empty(shape);
        TensorLists outputs{whole.split_with_sizes(rows)};
        TensorList inputs{part};
        allgather(outputs, inputs, blocking);
        return whole;
    };

    std::vector<int64_t> header{own._nnz(), own.sparse_dim()};
    header.insert(header.end(), own.sizes().begin(), own.sizes().end());
    const at::Tensor headers =
        gather(at::tensor(header).to(own.device()).unsqueeze(0), std::vector<int64_t>(size_, 1))
            .cpu();
    handle_->check();
    std::vector<int64_t> entries;
    for (int rank = 0; rank < size_; rank++) {
        op.require(headers[rank].slice(0, 1).equal(headers[0].slice(0, 1)),
                   "the sparse tensors of rank 0 and rank ", rank, " differ in shape");
        entries.push_back(headers[rank][0].item<int64_t>());
    }
    const at::Tensor indices = gather(own._indices().t(), entries).t(),
                     values = gather(own._values(), entries);
    at::Tensor total =
        at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce();
    if (mean) total = total / size_;
    handle_->check();
    for (at::Tensor &tensor : tensors) tensor.copy_(total);

    const auto devices = own.is_cuda() ? std::vector{own.device()} : std::vector<c10::Device>();
    const auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), devices);
    future->markCompleted(c10::IValue(tensors));
    return c10d::Work::create_from_future(future);
}

}  // namespace mscc
