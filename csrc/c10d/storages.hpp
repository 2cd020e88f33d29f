// The memory that a pending call uses. Holding a tensor is not enough: `tensor.data = other` gives
// it another storage, and resizing a storage gives that another allocation.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace mscc {

class Storages {
  public:
    // Returns the storage to reach the memory through. With `evenIfResized` that is a second owner
    // of the allocation, where it comes from torch's own allocator for the CPU.
    const c10::Storage &keep(const at::Tensor &tensor, bool evenIfResized);

    // Follows keep(), for a tensor that the call writes to. One that is freed has not moved.
    void noteOutput(const at::Tensor &tensor);
    bool hasMovedOutput() const;

    // For a GPU's allocator: the memory is not to be reused before `stream` has got past now.
    void recordOn(c10::Stream stream) const;

    // Once the call is over. Any thread may do the first. The second also undoes the sharing of the
    // allocation, so only a thread that may touch the tensors does it.
    void releaseAllocations();
    void release();

  private:
    std::vector<c10::Storage> storages_, owners_;
    std::vector<std::pair<const c10::StorageImpl *, const void *>> outputs_;
    bool hasShared_ = false;
};

}  // namespace mscc
