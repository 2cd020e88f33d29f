/* The host's side of the all-reduces of kernels/nvls/all_reduce.h. */
#include <stdio.h>

#include "base/dtypes.h"
#include "base/log.h"
#include "engine/cuda/engine.h"
#include "select/selection.h"
#include "tuning/algorithms.h"

static mscc_status find_binding(const mscc_comm *comm, mscc_range range,
                                mscc_switch_channel *channel, uint64_t *name) {
    bool found = false;
    mscc_lock();
    for (const mscc_switch_binding *known = comm->nvls_bindings.first; known && !found;
         known = known->next) {
        *channel = known->multicast.channel;
        const uint64_t offset = (uint64_t)range.at - (uint64_t)channel->local.data;
        found = offset <= channel->local.bytes && range.bytes <= channel->local.bytes - offset;
        *name = known->number << 48 | offset;
    }
    mscc_unlock();
    if (found && ((uint64_t)range.at | range.bytes) % MSCC_VECTOR == 0) return MSCC_OK;
    return mscc_fail(
        MSCC_ERR_ARGUMENT,
        "default_allreduce_nvls_zero_copy takes whole units of 16 bytes in memory that "
        "all ranks have bound; for other buffers use default_allreduce_nvls_with_copy");
}

/* The ranks agree on whether they lack multicast, which is no failure. */
static mscc_status open_once(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    if (engine->multicast.is_mapped || *engine->no_multicast) return MSCC_OK;
    const mscc_local_group all = {comm, mscc_all_local_ranks(comm), gpu};
    const mscc_status status = mscc_multicast_open(&all, MSCC_SWITCH_SCRATCH, &engine->multicast);
    if (status != MSCC_OK) mscc_multicast_release(&engine->multicast);
    if (status != MSCC_ERR_UNSUPPORTED) return status;
    snprintf(engine->no_multicast, sizeof engine->no_multicast, "%.399s", mscc_last_error());
    return MSCC_OK;
}

mscc_status mscc_switch_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    const mscc_select_context *context = &engine->context;
    if (!comm->settings.nvls || comm->internode || context->algorithm != MSCC_ALGO_AUTO ||
        !mscc_is_nvlink(context->topology.fabric) || comm->local_size > MSCC_SWITCH_RANKS ||
        !mscc_switch_is_faster(context, UINT32_MAX)) {
        return MSCC_OK;
    }
    MSCC_TRY(open_once(comm, engine, gpu));
    engine->context.may_choose_switch = engine->multicast.is_mapped;
    if (!engine->context.may_choose_switch && comm->local_rank == 0)
        mscc_log(MSCC_LOG_WARNING, "group %s ignores MSCC_NVLS: %s", comm->name,
                 engine->no_multicast);
    return MSCC_OK;
}

bool mscc_switch_is_chosen(const mscc_cuda_engine *engine, const mscc_request *request) {
    return request->algo == MSCC_ALGO_AUTO && request->blocks == 0 &&
           request->reduction == MSCC_SUM &&
           mscc_selects_switch(&engine->context, request->operation, request->dtype,
                               request->count * mscc_dtype_of(request->dtype)->size);
}

mscc_status mscc_switch_prepare(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                const mscc_request *request, mscc_switch_call *step) {
    MSCC_TRY(open_once(comm, engine, gpu));
    if (*engine->no_multicast) return mscc_refuse_switch(request->algo, engine->no_multicast);
    step->form = request->algo - MSCC_ALGO_NVLS_PACKETS;
    step->from = step->to = engine->multicast.channel;
    step->from_name = step->to_name = 0;
    if (step->form != MSCC_SWITCH_IN_PLACE || request->count == 0) return MSCC_OK;
    MSCC_TRY(find_binding(comm, request->send[comm->local_rank], &step->from, &step->from_name));
    return find_binding(comm, request->recv[comm->local_rank], &step->to, &step->to_name);
}

mscc_status mscc_switch_enqueue(const mscc_comm *comm, mscc_cuda_engine *engine,
                                const mscc_request *request, mscc_switch_call *step,
                                CUstream stream, bool captured) {
    mscc_select_context context = engine->context;
    context.grid.most = context.grid.waiting =
        MSCC_MIN_OF(context.grid.waiting, (uint32_t)MSCC_SWITCH_TEAMS);
    context.layout.staging_slot = MSCC_SWITCH_TILE;
    context.algorithm = request->algo;
    mscc_tiler tiler = mscc_tiler_begin(&context, request);
    if (mscc_is_ll(tiler.choice)) tiler.piece = MSCC_SWITCH_PIECE;
    while (mscc_tiler_next(&tiler, &step->call)) {
        step->call.captured = captured;
        step->call.replayed = mscc_take_replayed(engine);
        engine->launches++;
        const mscc_kernel kernel = mscc_switch_float16 + (request->dtype - MSCC_FLOAT16);
        const mscc_launch launch = mscc_launch_of(comm, kernel, step->call.teams, stream);
        MSCC_TRY(mscc_module_launch(engine->module, launch, (void *[]){step}));
    }
    return MSCC_OK;
}
