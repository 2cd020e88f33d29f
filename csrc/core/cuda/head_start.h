/* In a graph, a kernel may start as soon as the kernel before it has started, whoever's that
 * is, and wait on the GPU for its end. That hides most of its launch. */
#pragma once

#include "core/cuda/module.h"

/* Gives one to the kernel that has just been captured on `stream`, with `overlap`, unless more than
 * `most_blocks` of our blocks could then be on the GPU together. */
mscc_status mscc_give_head_start(const mscc_module *module, CUstream stream, uint32_t most_blocks);
