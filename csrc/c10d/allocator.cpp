#include "allocator.hpp"

// A CPU-only torch lacks the first header. We call only virtual functions, so nothing is linked.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)

#include <c10/cuda/CUDACachingAllocator.h>

namespace mscc {
namespace {

using c10::CachingDeviceAllocator::TraceEntry;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;

constexpr c10::MempoolId_t kNoPool{0, 0};

void note(mscc_memory_event event, int device, size_t address, size_t bytes) {
    mscc_note_memory(event, device, reinterpret_cast<const void *>(address), bytes);
}

// Under the allocator's lock.
void onTrace(const TraceEntry &entry) {
    const int device = static_cast<uint8_t>(entry.device_);
    if (entry.action_ == TraceEntry::FREE_REQUESTED) {
        note(entry.mempool_ == kNoPool ? MSCC_BUFFER_FREED : MSCC_BUFFER_FREED_INTO_POOL, device,
             entry.addr_, entry.size_);
    } else if (entry.action_ == TraceEntry::SEGMENT_MAP) {
        note(MSCC_PAGES_MAPPED, device, entry.addr_, entry.size_);
    } else if (entry.action_ == TraceEntry::SEGMENT_UNMAP) {
        note(MSCC_PAGES_UNMAPPED, device, entry.addr_, entry.size_);
    }
}

// The segments of private pools may have come from the user's own allocator.
void noteOlderSegments(CUDAAllocator &allocator, bool isHooked) {
    for (const auto &segment : allocator.snapshot().segments) {
        const int device = static_cast<uint8_t>(segment.device);
        if (segment.is_expandable) {
            note(MSCC_PAGES_MAPPED, device, segment.address, segment.total_size);
        } else if (isHooked && segment.owner_private_pool_id == kNoPool) {
            note(MSCC_SEGMENT_ALLOCATED, device, segment.address, segment.total_size);
        }
    }
}

std::atomic<CUDAAllocator *> watchedAllocator;

}  // namespace

// cudaMallocAsync and pluggable allocators tell nobody what they do.
void watchAllocator() {
    auto *allocator = static_cast<CUDAAllocator *>(c10::GetAllocator(c10::kCUDA));
    if (allocator->name() != "native" || watchedAllocator.exchange(allocator)) return;
    const bool isHooked = mscc_hook_allocator("libc10_cuda.so") == MSCC_OK;
    if (!isHooked && mscc_has_cuda() != 0) {
        TORCH_WARN(
            "torch_mscc cannot hook torch's allocator, so only expandable segments are "
            "zero-copy: ",
            mscc_last_error());
    }
    allocator->attachAllocatorTraceTracker(onTrace);
    noteOlderSegments(*allocator, isHooked);
}

std::optional<mscc_block> watchedBlockOf(const c10::Storage &storage) {
    const CUDAAllocator *allocator = watchedAllocator;
    const c10::DataPtr &data = storage.data_ptr();
    if (!allocator || data.get_deleter() != allocator->raw_deleter()) return std::nullopt;
    return mscc_block{data.get(), storage.nbytes()};
}

void notePoolUnused(std::pair<uint64_t, uint64_t> pool) {
    CUDAAllocator *allocator = watchedAllocator;
    if (!allocator) return;
    for (const auto &segment : allocator->snapshot(pool).segments)
        note(MSCC_SEGMENT_UNUSED, -1, segment.address, segment.total_size);
}

}  // namespace mscc

#else

namespace mscc {

void watchAllocator() {
    TORCH_WARN(
        "torch_mscc's binding was compiled without CUDA's headers, so no tensor is "
        "zero-copy; set CUDA_HOME, and run `python -m torch_mscc build`");
}

std::optional<mscc_block> watchedBlockOf(const c10::Storage & /*storage*/) {
    return std::nullopt;
}

void notePoolUnused(std::pair<uint64_t, uint64_t> /*pool*/) {}

}  // namespace mscc

#endif
