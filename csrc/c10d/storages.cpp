#include "storages.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <mutex>

namespace mscc {
namespace {

// Several threads' calls may use parts of one storage.
std::mutex sharingMutex;

bool isShared(const c10::Storage &storage) {
    return storage.data_ptr().get_deleter() == c10::refcounted_deleter;
}

// Other allocators find their own records through the context, which sharing would replace.
bool canShare(const c10::Storage &storage) {
    const c10::DataPtr &data = storage.data_ptr();
    return storage.resizable() && data.get() != nullptr && data.device().is_cpu() &&
           storage.allocator() == c10::GetDefaultCPUAllocator() &&
           (isShared(storage) || data.get() == data.get_context());
}

void unshare(const c10::Storage &storage) {
    if (!isShared(storage)) return;
    const c10::DataPtr &data = storage.data_ptr();
    auto *shared = static_cast<c10::RefcountedDeleterContext *>(data.get_context());
    if (shared->refcount != 1) return;
    const c10::DeleterFnPtr deleter = shared->other_ctx.get_deleter();
    storage.set_data_ptr_noswap({data.get(), shared->other_ctx.release(), deleter, data.device()});
}

}  // namespace

const c10::Storage &Storages::keep(const at::Tensor &tensor, bool evenIfResized) {
    const c10::Storage &storage = storages_.emplace_back(tensor.storage());
    if (!evenIfResized) return storage;
    const std::lock_guard lock(sharingMutex);
    if (!canShare(storage)) return storage;
    hasShared_ = true;
    return owners_.emplace_back(c10::newStorageImplFromRefcountedDataPtr(storage));
}

void Storages::noteOutput(const at::Tensor &tensor) {
    if (hasShared_ && isShared(tensor.storage()))
        outputs_.emplace_back(tensor.storage().unsafeGetStorageImpl(), tensor.storage().data());
}

bool Storages::hasMovedOutput() const {
    return std::ranges::any_of(outputs_, [](const auto &output) {
        return output.first->nbytes() != 0 && output.first->data() != output.second;
    });
}

void Storages::releaseAllocations() {
    owners_.clear();
    outputs_.clear();
}

void Storages::recordOn(c10::Stream stream) const {
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    for (const c10::Storage &storage : storages_)
        cuda.recordDataPtrOnStream(storage.data_ptr(), stream);
}

void Storages::release() {
    releaseAllocations();
    if (std::exchange(hasShared_, false)) {
        const std::lock_guard lock(sharingMutex);
        for (const c10::Storage &storage : storages_) unshare(storage);
    }
    storages_.clear();
}

}  // namespace mscc
