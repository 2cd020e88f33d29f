/* Over several nodes, dispatch and combine are two all-to-alls. The first carries the manifests.
 * The second carries the rows, and its kernel reads their counts from those, so only rows that are
 * needed cross the network. Kernels of kernels/moe/local.h come before and after.
 *
 * The workspace has a block of rows for each rank, the incoming manifests, and the outgoing ones. A
 * combine sends the routes that it has received, from where they lie. */
#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"
#include "kernels/args/internode.h"
#include "kernels/prims/team.h"
#include "moe/moe.h"

static uint64_t words_of_manifest(const mscc_moe_job *job) {
    const uint64_t tokens = job->rows.max_tokens;
    return mscc_route_words(tokens) + tokens * mscc_record_entries(&job->routing);
}

static uint64_t bytes_of_block(const mscc_moe_rows *rows) {
    return rows->max_tokens * rows->hidden * mscc_dtype_of(rows->dtype)->size;
}

static uint64_t manifests_at(uint64_t ranks, const mscc_moe_job *job) {
    return mscc_round_up(ranks * bytes_of_block(&job->rows), sizeof(uint64_t));
}

uint64_t mscc_moe_workspace_for(uint64_t ranks, const mscc_moe_job *job) {
    return manifests_at(ranks, job) + 2 * ranks * words_of_manifest(job) * sizeof(uint64_t);
}

static mscc_status run_stage(const mscc_runner *runner, mscc_local_moe *step,
                             mscc_moe_stage stage) {
    const mscc_moe *moe = &step->moe;
    const uint64_t useful =
        stage == MSCC_MOE_ROUTE
            ? mscc_divide_up(moe->ranks, MSCC_MAX_RANKS)
            : mscc_divide_up((uint64_t)moe->ranks * moe->max_tokens * moe->row_bytes, MSCC_ROUND);
    step->stage = stage;
    step->teams = (uint32_t)MSCC_MIN_OF(useful, (uint64_t)runner->resident_teams);
    return runner->launch_locally(runner->engine, mscc_moe_locally, step->teams, step);
}

static mscc_status exchange(const mscc_runner *runner, const mscc_request *request,
                            const void *input, void *output, uint64_t block_bytes,
                            const mscc_row_counts *counts) {
    mscc_request step = mscc_step_request(runner->comm, request, MSCC_OP_ALL_TO_ALL, MSCC_UINT8,
                                          input, output, block_bytes);
    step.row_counts = counts;
    return runner->collective(runner->engine, &step);
}

static mscc_row_counts counts_in(const mscc_local_moe *step, const uint64_t *manifests) {
    const mscc_route_word *route = (const mscc_route_word *)manifests;
    return (mscc_row_counts){&route[step->moe.words - MSCC_ROUTE_COUNT].through,
                             step->manifest_words * (sizeof *manifests / sizeof route->through),
                             step->moe.row_bytes};
}

static mscc_status send_all(const mscc_runner *runner, const mscc_request *request,
                            mscc_local_moe *step) {
    const mscc_moe *moe = &step->moe;
    const bool combines = moe->kind == MSCC_COMBINE;
    const uint64_t *outgoing = combines ? (const uint64_t *)moe->received : step->outgoing;
    if (moe->kind == MSCC_DISPATCH) MSCC_TRY(run_stage(runner, step, MSCC_MOE_ROUTE));
    if (!combines) MSCC_TRY(run_stage(runner, step, MSCC_MOE_PACK));
    MSCC_TRY(exchange(runner, request, outgoing, step->incoming,
                      step->manifest_words * sizeof *outgoing, NULL));
    const mscc_row_counts counts[] = {counts_in(step, outgoing), counts_in(step, step->incoming)};
    return exchange(runner, request, combines ? moe->input : step->rows,
                    combines ? step->rows : moe->output, (uint64_t)moe->max_tokens * moe->row_bytes,
                    counts);
}

/* After a fault the last stage fills the outputs. */
mscc_status mscc_moe_over_nodes(const mscc_runner *runner, const mscc_request *request) {
    const mscc_moe_job *job = request->payload;
    const uint64_t ranks = (uint64_t)runner->comm->size;
    mscc_local_moe step = {.moe = mscc_describe_moe(runner, job, UINT32_MAX),
                           .rows = job->rows.workspace,
                           .manifest_words = words_of_manifest(job)};
    step.incoming = (uint64_t *)(step.rows + manifests_at(ranks, job));
    step.outgoing = step.incoming + ranks * step.manifest_words;
    mscc_describe_call(runner->context, request, (mscc_algo_choice){MSCC_ALGO_STAGED, MSCC_MOVE},
                       &step.call);
    const mscc_status sent = send_all(runner, request, &step);
    const mscc_status taken =
        run_stage(runner, &step, job->kind == MSCC_COMBINE ? MSCC_MOE_SUM : MSCC_MOE_UNPACK);
    return sent != MSCC_OK ? sent : taken;
}
