#include "tuning/algorithms.h"

#include <stdio.h>
#include <string.h>

#include "base/dtypes.h"
#include "comm/watchdog.h"
#include "kernels/args/nvls.h"
#include "plans/error_text.h"
#include "plans/registry.h"
#include "transport/cuda/multicast_support.h"
#include "tuning/plan_launch.h"

_Static_assert((int)MSCC_ALL_REDUCE == MSCC_OP_ALL_REDUCE &&
                   (int)MSCC_BROADCAST == MSCC_OP_BROADCAST &&
                   (int)MSCC_REDUCE_SCATTER == MSCC_OP_REDUCE_SCATTER &&
                   (int)MSCC_ALL_GATHER == MSCC_OP_ALL_GATHER,
               "a collective is its operation");

typedef struct built_in {
    mscc_algorithm algorithm;
    mscc_algo algo;
    char name[64];
} built_in;

static const char *const stems[] = {[MSCC_ALL_REDUCE] = "allreduce",
                                    [MSCC_BROADCAST] = "broadcast",
                                    [MSCC_REDUCE_SCATTER] = "reducescatter",
                                    [MSCC_ALL_GATHER] = "allgather"};

/* Each algorithm has a name for each of those collectives that it has. */
static built_in table[MSCC_COUNT(stems) * MSCC_ALGOS];
static size_t table_size;

__attribute__((constructor)) static void fill_table(void) {
    for (mscc_collective collective = 0; collective < MSCC_COUNT(stems); collective++) {
        for (mscc_algo algo = 0; stems[collective] && algo < MSCC_ALGOS; algo++) {
            if (!mscc_algo_has(algo, (mscc_operation)collective)) continue;
            built_in *row = &table[table_size++];
            const char *suffix = mscc_algos[algo].suffix;
            snprintf(row->name, sizeof row->name, "default_%s%s%s", stems[collective],
                     suffix ? "_" : "", suffix ?: "");
            row->algorithm =
                (mscc_algorithm){sizeof(mscc_algorithm), collective, row->name, NULL, NULL};
            row->algo = algo;
        }
    }
}

static _Thread_local const mscc_comm *running_for;

const mscc_algorithm *mscc_algorithm_at(size_t index) {
    return index < table_size ? &table[index].algorithm : NULL;
}

static const built_in *find(const mscc_algorithm *algorithm) {
    const uintptr_t offset = (uintptr_t)algorithm - (uintptr_t)table;
    return offset < sizeof table ? &table[offset / sizeof(built_in)] : NULL;
}

bool mscc_find_algo(mscc_collective collective, const char *name, mscc_algo *algo) {
    for (const built_in *row = table; row < table + table_size; row++) {
        *algo = row->algo;
        if (row->algorithm.collective == collective && strcmp(row->algorithm.name, name) == 0)
            return true;
    }
    return false;
}

uint32_t mscc_blocks_for(const mscc_comm *comm, mscc_engine engine, bool is_plan, uint32_t blocks) {
    return engine == MSCC_CUDA && (is_plan || !comm->internode) ? blocks : 0;
}

mscc_status mscc_refuse_switch(mscc_algo algo, const char *reason) {
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "default_allreduce_%s is not available: %s; use default_allreduce_%s instead",
                     mscc_algo_suffix(algo), reason,
                     algo == MSCC_ALGO_NVLS_PACKETS ? "packet" : "fullmesh");
}

mscc_status mscc_algorithm_check(const mscc_algorithm *algorithm, int device) {
    if (!algorithm) return mscc_fail(MSCC_ERR_ARGUMENT, "algorithm is NULL");
    const built_in *row = find(algorithm);
    if (!row || !mscc_uses_switch(row->algo)) return MSCC_OK;
    if (device == MSCC_CPU) return mscc_refuse_switch(row->algo, "multicast needs a GPU");
    if (mscc_gpu_check_multicast(device) == MSCC_OK) return MSCC_OK;
    return mscc_refuse_switch(row->algo, mscc_last_error());
}

mscc_status mscc_comm_set_selector(mscc_comm *comm, mscc_selector selector, void *context) {
    MSCC_TRY(mscc_comm_check(comm));
    comm->selector.function = selector;
    comm->selector.context = context;
    return MSCC_OK;
}

/* Whether the GPUs have multicast is for all ranks to agree on, when the call is made. */
static mscc_status check_built_in(const mscc_comm *comm, const built_in *row,
                                  const mscc_invocation *call) {
    const mscc_algo algo = row->algo;
    if (comm->internode && algo != MSCC_ALGO_AUTO) {
        while (row->algo != MSCC_ALGO_AUTO) row--;
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "over several nodes the only algorithm is %s",
                         row->algorithm.name);
    }
    if (!mscc_uses_switch(algo)) return MSCC_OK;
    if (call->device == MSCC_CPU) return mscc_algorithm_check(&row->algorithm, MSCC_CPU);
    if (comm->local_size > MSCC_SWITCH_RANKS)
        return mscc_refuse_switch(algo, "it is for up to 8 ranks");
    if (call->reduction == MSCC_SUM && mscc_is_plain_float(call->dtype)) return MSCC_OK;
    return mscc_refuse_switch(algo, "it only adds up float16, bfloat16 and float32");
}

static mscc_status check_plan(const mscc_comm *comm, const mscc_request *request) {
    const mscc_schedule *schedule = request->schedule;
    const mscc_node_sizes own = mscc_node_sizes_of(comm);
    if (!mscc_has_node_sizes(comm, &schedule->sizes)) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "the plan %s is for %s ranks, but the group has %s",
                         schedule->name, mscc_say_node_sizes(MSCC_PHRASE, &schedule->sizes),
                         own.nodes != 0 ? mscc_say_node_sizes(MSCC_PHRASE, &own) : "more");
    }
    const char *objection = mscc_plan_objection(schedule, request);
    return objection ? mscc_fail(MSCC_ERR_ARGUMENT, "the plan %s %s", schedule->name, objection)
                     : MSCC_OK;
}

mscc_status mscc_choose_algorithm(const mscc_comm *comm, const mscc_call_options *options,
                                  mscc_request *request) {
    mscc_invocation *call = &request->invocation;
    call->struct_size = sizeof *call;
    call->collective = (mscc_collective)request->operation;
    call->dtype = request->dtype;
    call->reduction = request->reduction;
    call->root = request->root;
    call->device = options->engine == MSCC_CUDA ? (int32_t)options->device : MSCC_CPU;
    call->stream = options->stream;
    call->rank = comm->rank;
    call->world_size = comm->size;
    const mscc_algorithm *chosen = options->algorithm;
    if (!chosen && !options->check_only && request->reduction != MSCC_PREMUL_SUM)
        MSCC_TRY(comm->selector.function(comm->selector.context, call, &chosen));
    if (!chosen) return MSCC_OK;
    mscc_algorithm copy;
    MSCC_TRY(mscc_read_struct(&copy, sizeof copy, chosen, "mscc_algorithm"));
    const char *name = copy.name ? copy.name : "the algorithm";
    if (copy.collective != call->collective) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s is for %s, not for %s", name,
                         mscc_operation_of(copy.collective)->name,
                         mscc_operation_of(request->operation)->name);
    }
    const built_in *row = find(chosen);
    request->is_chosen = true;
    request->schedule = mscc_schedule_of(&copy);
    request->blocks = mscc_blocks_for(comm, options->engine, request->schedule != NULL,
                                      (uint32_t)options->blocks);
    if (request->schedule) {
        request->algo = MSCC_ALGO_PLAN;
        return check_plan(comm, request);
    }
    if (row) {
        request->algo = row->algo;
        return check_built_in(comm, row, call);
    }
    if (!copy.run) return mscc_fail(MSCC_ERR_ARGUMENT, "%s has no function to run", name);
    if (request->reduction == MSCC_PREMUL_SUM)
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s cannot be given the factor of a PREMUL_SUM", name);
    request->run = copy.run;
    request->context = copy.context;
    return MSCC_OK;
}

mscc_status mscc_run_users_algorithm(mscc_comm *comm, const mscc_request *request) {
    const mscc_comm *outer = running_for;
    running_for = comm;
    comm->selector.running++;
    mscc_set_error("it gave no reason");
    const mscc_status status = request->run(request->context, &request->invocation);
    comm->selector.running--;
    running_for = outer;
    if (status == MSCC_OK) return MSCC_OK;
    mscc_set_error("the user's algorithm for %s failed on rank %d: %s",
                   mscc_operation_of(request->operation)->name, mscc_own_global_rank(comm),
                   mscc_last_error());
    mscc_watchdog_report(comm, MSCC_ERR_PEER);
    return MSCC_ERR_PEER;
}

mscc_status mscc_check_not_in_algorithm(const mscc_comm *comm) {
    if (running_for != comm) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT,
                     "an algorithm cannot make a collective of the group that it runs for");
}
