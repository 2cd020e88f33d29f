/* For tests that run direct calls without the channel cache, and fill in its table themselves. */
#pragma once

#include <stdlib.h>

#include "kernels/args/call.h"

/* One allocation holds both. */
static mscc_control *control_with_mappings(void) {
    struct {
        mscc_control control;
        mscc_mappings mappings;
    } *both = calloc(1, sizeof *both);
    both->control.mappings = &both->mappings;
    return &both->control;
}
