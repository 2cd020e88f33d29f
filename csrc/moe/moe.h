/* Dispatch and combine, as the `steps` of a request (fused/runner.h). */
#pragma once

#include "fused/runner.h"
#include "kernels/args/moe.h"
#include "mscc_moe.h"

enum { MSCC_MOST_SCALE_BYTES = 1024 };

/* The payload. Its arguments have been checked. `routing` is zeros unless it is MSCC_DISPATCH. */
typedef struct mscc_moe_job {
    mscc_moe_kind kind;
    mscc_moe_rows rows;
    mscc_moe_routing routing;
} mscc_moe_job;

mscc_status mscc_moe_within_node(const mscc_runner *runner, const mscc_request *request);
mscc_status mscc_moe_over_nodes(const mscc_runner *runner, const mscc_request *request);

uint64_t mscc_route_words(uint64_t max_tokens); /* with the stamp */
uint64_t mscc_record_entries(const mscc_moe_routing *routing);

/* Over several nodes. */
uint64_t mscc_moe_workspace_for(uint64_t ranks, const mscc_moe_job *job);

/* All but the span and `direct_tile`. A piece has at most `most_piece_bytes`. */
mscc_moe mscc_describe_moe(const mscc_runner *runner, const mscc_moe_job *job,
                           uint32_t most_piece_bytes);
