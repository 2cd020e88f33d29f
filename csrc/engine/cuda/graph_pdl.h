/* In a graph, a kernel of ours, unless it is in bulk, that follows another may start as soon as
 * that has started, and wait on the GPU for its end. That hides more of its launch than an
 * invitation can, which in a short call comes late.
 *
 * CUDA does not promise that all of the earlier kernel's blocks are then resident. Ours are sure to
 * fit together; a stranger might need the places that we have taken, so we never pass one. */
#pragma once

#include "engine/cuda/module.h"

/* Gives one to the kernel that has just been captured on `stream`, with `overlap`, unless more than
 * `most_blocks` of our blocks could then be on the GPU together. */
mscc_status mscc_add_pdl_edge(const mscc_module *module, CUstream stream, uint32_t most_blocks);
