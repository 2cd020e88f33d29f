// Tells libmscc's channel cache what torch's CUDA caching allocator does.
#pragma once

#include <c10/core/Storage.h>

#include <optional>
#include <utility>

#include "mscc.h"

namespace mscc {

// Once torch has initialised CUDA.
void watchAllocator();

// The block that holds a CUDA storage, if it is that allocator's.
std::optional<mscc_block> watchedBlockOf(const c10::Storage &storage);

// For a private pool whose graphs have all been destroyed.
void notePoolUnused(std::pair<uint64_t, uint64_t> pool);

}  // namespace mscc
