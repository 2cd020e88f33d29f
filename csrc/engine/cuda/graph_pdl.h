/* Programmatic (PDL) edges. In a graph, a non-SIMPLE kernel of ours that follows another of ours
 * may start as soon as that has started, and wait on the GPU for its end. That hides more launch
 * latency than the PDL trigger, which in a short call comes late.
 *
 * CUDA does not promise that all of the earlier kernel's blocks are then resident. Ours are sure to
 * fit together; a foreign kernel might need the SMs that we took, so we never overtake one. */
#pragma once

#include "engine/cuda/module.h"

/* Gives such an edge to the kernel just captured on `stream`, with `overlap`, unless more than
 * `most_blocks` of our blocks could then be on the GPU together. */
mscc_status mscc_add_pdl_edge(const mscc_module *module, CUstream stream, uint32_t most_blocks);
