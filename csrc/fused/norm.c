/* Chooses how a sum and its norm run: in one kernel where that is possible, or else as a plain
 * collective and a kernel that normalises. All ranks choose alike, and all ways give the same bits.
 */
#include <math.h>
#include <stdlib.h>

#include "base/dtypes.h"
#include "base/status.h"
#include "base/system.h"
#include "fused/fused.h"
#include "kernels/prims/team.h"
#include "select/selection.h"

/* The rows that this rank normalises. */
typedef struct job {
    const mscc_runner *runner;
    const mscc_request *request;
    const mscc_rms_norm *given;
    bool scatters;
    uint64_t rows, row_bytes, output_row_bytes;
    const char *own_input;
    mscc_norm norm;
} job;

static job job_of(const mscc_runner *runner, const mscc_request *request) {
    const mscc_rms_norm *given = request->payload;
    job self = {runner, request, given, .scatters = given->sharding != MSCC_ALL_ROWS};
    self.rows = given->rows / (self.scatters ? (uint64_t)runner->comm->size : 1);
    self.row_bytes = given->width * mscc_dtype_of(given->dtype)->size;
    self.output_row_bytes = given->scale || given->scales ? given->width : self.row_bytes;
    const uint64_t first = self.scatters ? (uint64_t)runner->comm->rank * self.rows : 0;
    const uint64_t first_output = given->sharding == MSCC_GATHERED_ROWS ? first : 0;
    self.own_input = (const char *)((uintptr_t)given->input + first * self.row_bytes);
    self.norm = (mscc_norm){
        .residual = given->residual,
        .weight = given->weight,
        .output = (char *)((uintptr_t)given->output + first_output * self.output_row_bytes),
        .residual_output = given->residual_output,
        .scale = given->scale,
        .scales = given->scales ? given->scales + first_output : NULL,
        .eps = given->eps,
        .weight_bias = given->weight_bias,
        .inverse_width = 1 / (float)given->width,
        .has_float_weight = given->weight_dtype == MSCC_FLOAT32,
        .dtype = (uint8_t)given->dtype};
    self.norm.in_place =
        self.norm.output == self.own_input || self.norm.residual_output == self.own_input;
    return self;
}

static mscc_request sum_into(const job *self, void *sums) {
    return mscc_step_request(self->runner->comm, self->request,
                             self->scatters ? MSCC_OP_REDUCE_SCATTER : MSCC_OP_ALL_REDUCE,
                             self->request->dtype, self->given->input, sums,
                             self->rows * self->given->width);
}

/* ---- One kernel ------------------------------------------------------------------------------ */

/* Where ranks take turns on a GPU, or scratch is in host memory, a kernel more costs next to
 * nothing, and the plain algorithms have forms that suit. */
static bool may_fuse(const job *self) {
    const mscc_topology *topology = &self->runner->context->topology;
    return !self->runner->comm->internode && !topology->time_sliced &&
           topology->fabric != MSCC_HOST_MEMORY && topology->world > 1 &&
           topology->world <= MSCC_WIDEST_BATCH && self->rows != 0 &&
           self->row_bytes % MSCC_VECTOR == 0 &&
           self->row_bytes <= (uint64_t)MSCC_ROUND_RUNS * MSCC_RUN;
}

static uint64_t runs_of(const job *self) {
    return self->rows * mscc_divide_up(self->row_bytes, MSCC_RUN);
}

static uint32_t most_team_runs(const mscc_select_context *context) {
    return context->topology.fabric == MSCC_CPU_CACHES ? MSCC_ROUND_RUNS : MSCC_BLOCK_WARPS;
}

static uint64_t most_tile_bytes(const mscc_select_context *context, bool sliced) {
    return (uint64_t)context->layout.staging_slot *
           (sliced ? (uint64_t)context->topology.world : 2) / 2;
}

static bool can_serve(const job *self, mscc_algo_choice choice) {
    const mscc_select_context *context = self->runner->context;
    const bool sliced = choice.pattern == MSCC_RSAG;
    const mscc_algo asked = context->algorithm;
    if (mscc_is_ll(choice)) {
        return (asked == MSCC_ALGO_AUTO || asked == MSCC_ALGO_ONE_SHOT) &&
               runs_of(self) <= (uint64_t)context->grid.waiting * most_team_runs(context) &&
               runs_of(self) * (MSCC_RUN + sizeof(uint64_t)) <=
                   2 * (uint64_t)context->layout.packet_slot;
    }
    if (sliced && (self->scatters || context->topology.world == 2)) return false;
    /* A CPU's plain algorithms are faster than its rounds, and PCIe is slow to read. */
    const mscc_fabric fabric = context->topology.fabric;
    const bool reads_well =
        asked == MSCC_ALGO_AUTO && fabric != MSCC_CPU_CACHES && fabric < MSCC_PCIE;
    return (reads_well || asked == MSCC_ALGO_DIRECT || asked == MSCC_ALGO_STAGED) &&
           self->row_bytes <= most_tile_bytes(context, sliced);
}

/* False if two steps are better. */
static bool choose(const job *self, mscc_operation operation, mscc_algo_choice *best) {
    const mscc_select_context *context = self->runner->context;
    const uint64_t bytes = self->rows * self->row_bytes;
    const mscc_algo simple = context->may_map && context->algorithm != MSCC_ALGO_STAGED
                                 ? MSCC_ALGO_DIRECT
                                 : MSCC_ALGO_STAGED;
    const mscc_algo_choice choices[] = {
        {MSCC_ALGO_ONE_SHOT, MSCC_REDUCE}, {simple, MSCC_REDUCE}, {simple, MSCC_RSAG}};
    /* In the sliced form the barrier comes before the norm, and not at the end. */
    const double barrier = mscc_time_of(context, operation, choices[0], 0) / 2;
    double least = INFINITY;
    for (size_t i = 0; i < MSCC_COUNT(choices); i++) {
        if (!can_serve(self, choices[i])) continue;
        const double time = mscc_time_of(context, operation, choices[i], bytes) +
                            (choices[i].pattern == MSCC_RSAG ? barrier : 0);
        if (time >= least) continue;
        least = time;
        *best = choices[i];
    }
    if (context->algorithm != MSCC_ALGO_AUTO ||
        (context->topology.fabric != MSCC_PCIE && context->topology.fabric != MSCC_CPU_CACHES))
        return least != INFINITY;
    return least <= mscc_time_of(context, operation, mscc_select(context, operation, bytes), bytes);
}

/* With fewer runs for each team, more multiprocessors share the packets. */
static void cut_runs(const mscc_select_context *context, mscc_norm *norm, mscc_call *call) {
    enum { WANTED_RUNS = 8 };
    const uint64_t teams =
        MSCC_MIN_OF(mscc_divide_up(norm->runs, WANTED_RUNS), (uint64_t)context->grid.waiting);
    norm->team_runs = (uint32_t)mscc_divide_up(norm->runs, teams);
    call->teams = (uint8_t)mscc_divide_up(norm->runs, norm->team_runs);
}

static mscc_status run_fused(job *self, const mscc_request *sum, mscc_algo_choice choice) {
    const mscc_select_context *context = self->runner->context;
    mscc_norm *norm = &self->norm;
    mscc_call call;
    mscc_describe_reading(context, sum, choice.algo, &call);
    const bool sliced = choice.pattern == MSCC_RSAG;
    norm->form = mscc_is_ll(choice) ? MSCC_NORM_PACKETS
                 : sliced           ? MSCC_NORM_SLICED
                                    : MSCC_NORM_WHOLE;
    norm->row_bytes = (uint32_t)self->row_bytes;
    norm->row_runs = (uint32_t)mscc_divide_up(self->row_bytes, MSCC_RUN);
    norm->rows_per_run = (uint32_t)mscc_divide_up(1 << MSCC_RUNS_SHIFT, norm->row_runs);
    norm->slice_runs = (uint32_t)mscc_divide_up(norm->row_runs, call.world);
    norm->slices_per_run = (uint32_t)mscc_divide_up(1 << MSCC_RUNS_SHIFT, norm->slice_runs);
    const uint32_t round_rows = MSCC_ROUND_RUNS / norm->row_runs;
    norm->round_bytes = round_rows * norm->row_bytes;
    if (mscc_is_ll(choice)) {
        norm->runs = (uint32_t)runs_of(self);
        cut_runs(context, norm, &call);
    } else {
        uint64_t most_rows = most_tile_bytes(context, sliced) / self->row_bytes;
        if (most_rows > round_rows)
            most_rows = sliced ? most_rows / round_rows * round_rows : round_rows;
        /* Its teams move four tensors. */
        const uint32_t teams = mscc_simple_teams(context, sum->operation, choice, 4 * call.longest);
        mscc_cut_rows(self->row_bytes, most_rows, teams, &call);
    }
    return self->runner->launch(self->runner->engine, mscc_norm_kernel_for(&call, norm), &call,
                                norm);
}

/* ---- Two steps ------------------------------------------------------------------------------- */

/* An output that can hold the sums meanwhile, or NULL. */
static char *room_for_sums(const job *self) {
    const mscc_norm *norm = &self->norm;
    if (norm->residual_output != norm->residual) return norm->residual_output;
    return self->output_row_bytes == self->row_bytes ? norm->output : NULL;
}

/* A failed sum is NaN, which the second step spreads to both outputs. */
static mscc_status run_in_two_steps(const job *self) {
    const mscc_runner *runner = self->runner;
    void *sums = room_for_sums(self), *own = NULL;
    if (!sums && self->rows != 0) {
        MSCC_TRY(runner->allocate(runner->engine, self->rows * self->row_bytes, &own));
        sums = own;
    }
    const mscc_request sum = sum_into(self, sums);
    const mscc_status summed = runner->collective(runner->engine, &sum);
    mscc_local_norm step = {self->norm, sums, self->rows, self->row_bytes,
                            (uint32_t)MSCC_MIN_OF(self->rows, (uint64_t)runner->resident_teams)};
    const mscc_status normed =
        self->rows != 0
            ? runner->launch_locally(runner->engine, mscc_norm_locally, step.teams, &step)
            : MSCC_OK;
    if (own) runner->free(runner->engine, own);
    return summed != MSCC_OK ? summed : normed;
}

/* ---- The whole call -------------------------------------------------------------------------- */

/* In place. */
static mscc_status gather(const job *self, void *whole, uint64_t count, mscc_dtype dtype) {
    const mscc_comm *comm = self->runner->comm;
    const uint64_t bytes = count * mscc_dtype_of(dtype)->size;
    const mscc_request request =
        mscc_step_request(comm, self->request, MSCC_OP_ALL_GATHER, dtype,
                          (char *)whole + (uint64_t)comm->rank * bytes, whole, count);
    return self->runner->collective(self->runner->engine, &request);
}

static mscc_status run(job *self) {
    const mscc_rms_norm *given = self->given;
    const mscc_request sum = sum_into(self, self->norm.residual_output);
    mscc_algo_choice choice = {0};
    const bool fuses = may_fuse(self) && choose(self, sum.operation, &choice);
    MSCC_TRY(fuses ? run_fused(self, &sum, choice) : run_in_two_steps(self));
    if (given->sharding != MSCC_GATHERED_ROWS || self->rows == 0) return MSCC_OK;
    if (given->scales) MSCC_TRY(gather(self, given->scales, self->rows, MSCC_FLOAT32));
    return gather(self, given->output, self->rows * given->width,
                  given->scale || given->scales ? MSCC_FLOAT8_E4M3FN : given->dtype);
}

mscc_status mscc_norm_steps(const mscc_runner *runner, const mscc_request *request) {
    job self = job_of(runner, request);
    return run(&self);
}
