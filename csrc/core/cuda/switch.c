/* Switch channels, and the host's side of the all-reduces of kernels/switch.h. */
#include <stdio.h>
#include <stdlib.h>

#include "core/algorithms.h"
#include "core/arguments.h"
#include "core/cuda/cuda_engine.h"
#include "core/user/objects.h"

struct mscc_switch_binding {
    mscc_switch_binding *next; /* among those of all ranks; under the service lock */
    mscc_comm *comm;
    uint64_t number; /* the same on all ranks, from 1; 0 if it is of only some */
    mscc_multicast multicast;
};

static uint32_t all_places(const mscc_comm *comm) {
    return (1u << comm->world) - 1;
}

static mscc_status find_places(mscc_comm *comm, const int *ranks, int count, uint32_t *places) {
    MSCC_TRY(mscc_comm_check(comm));
    if (!ranks) return mscc_fail_null("ranks");
    for (int i = 0; i < count; i++) {
        MSCC_TRY(mscc_check_rank(comm, ranks[i], "a rank"));
        const int place = comm->members[ranks[i]].place;
        if (place < 0) {
            return mscc_fail(MSCC_ERR_ARGUMENT,
                             "rank %d is on another node, which no switch reaches", ranks[i]);
        }
        *places |= 1u << place;
    }
    if (*places >> comm->rank & 1 && __builtin_popcount(*places) == count) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the ranks must include this one, and none twice");
}

/* With `made`, goes on to bind. */
static mscc_status check_and_bind(mscc_party party, int device, void *data, size_t bytes,
                                  mscc_multicast *made) {
    mscc_visit visit;
    mscc_multicast trial = {0};
    if (device == MSCC_CPU) return mscc_fail(MSCC_ERR_UNSUPPORTED, "multicast needs a GPU");
    MSCC_TRY(mscc_gpu_enter(device, &visit));
    party.gpu = visit.gpu;
    mscc_status status = mscc_multicast_open(&party, MSCC_MAX_RANKS * MSCC_VECTOR, &trial);
    mscc_multicast_release(&trial);
    if (status == MSCC_OK && made) status = mscc_multicast_bind(&party, data, bytes, made);
    mscc_gpu_leave(&visit);
    return status;
}

mscc_status mscc_switch_check(mscc_comm *comm, const int *ranks, int count, int device) {
    mscc_party party = {.comm = comm};
    MSCC_TRY(find_places(comm, ranks, count, &party.places));
    return check_and_bind(party, device, NULL, 0, NULL);
}

mscc_status mscc_switch_bind(mscc_comm *comm, const int *ranks, int count, int device, void *data,
                             size_t bytes, mscc_switch_binding **out,
                             mscc_switch_channel *channel) {
    mscc_party party = {.comm = comm};
    MSCC_TRY(find_places(comm, ranks, count, &party.places));
    if (!out || !channel) return mscc_fail_null("binding or channel");
    mscc_switch_binding *binding = calloc(1, sizeof *binding);
    if (!binding) return mscc_fail_errno("bind memory");
    const mscc_status status = check_and_bind(party, device, data, bytes, &binding->multicast);
    if (status != MSCC_OK) {
        mscc_multicast_release(&binding->multicast);
        free(binding);
        return status;
    }
    binding->comm = MSCC_HOLD(comm);
    mscc_lock();
    if (party.places == all_places(comm)) {
        binding->number = ++comm->hub.bindings_made;
        binding->next = comm->hub.bindings;
        comm->hub.bindings = binding;
    }
    mscc_unlock();
    *channel = binding->multicast.channel;
    *out = binding;
    return MSCC_OK;
}

void mscc_switch_unbind(mscc_switch_binding *binding) {
    if (!binding || binding->comm->inherited) return;
    mscc_lock();
    mscc_switch_binding **at = &binding->comm->hub.bindings;
    while (*at && *at != binding) at = &(*at)->next;
    if (*at) *at = binding->next;
    mscc_unlock();
    mscc_gpu_drain(binding->multicast.device);
    mscc_multicast_release(&binding->multicast);
    mscc_comm_destroy(binding->comm);
    free(binding);
}

mscc_status mscc_gpu_check_multicast(int device) {
    mscc_visit visit;
    MSCC_TRY(mscc_gpu_enter(device, &visit));
    const mscc_status status = mscc_multicast_check(visit.gpu);
    mscc_gpu_leave(&visit);
    return status;
}

/* ---- All-reduces ----------------------------------------------------------------------------- */

static mscc_status find_binding(const mscc_comm *comm, mscc_range range,
                                mscc_switch_channel *channel, uint64_t *name) {
    bool found = false;
    mscc_lock();
    for (const mscc_switch_binding *known = comm->hub.bindings; known && !found;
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

mscc_status mscc_switch_prepare(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                const mscc_request *request, mscc_switch_call *step) {
    if (!engine->multicast.is_mapped && !*engine->no_multicast) {
        const mscc_party all = {comm, all_places(comm), gpu};
        const mscc_status status =
            mscc_multicast_open(&all, MSCC_SWITCH_SCRATCH, &engine->multicast);
        if (status != MSCC_OK) mscc_multicast_release(&engine->multicast);
        if (status != MSCC_OK && status != MSCC_ERR_UNSUPPORTED) return status;
        if (status != MSCC_OK)
            snprintf(engine->no_multicast, sizeof engine->no_multicast, "%.399s",
                     mscc_last_error());
    }
    if (*engine->no_multicast) return mscc_refuse_switch(request->algo, engine->no_multicast);
    step->form = request->algo - MSCC_ALGO_NVLS_PACKETS;
    step->from = step->to = engine->multicast.channel;
    step->from_name = step->to_name = 0;
    if (step->form != MSCC_SWITCH_IN_PLACE || request->count == 0) return MSCC_OK;
    MSCC_TRY(find_binding(comm, request->send[comm->rank], &step->from, &step->from_name));
    return find_binding(comm, request->recv[comm->rank], &step->to, &step->to_name);
}

mscc_status mscc_switch_enqueue(const mscc_comm *comm, mscc_cuda_engine *engine,
                                const mscc_request *request, mscc_switch_call *step,
                                CUstream stream, bool captured) {
    mscc_site site = engine->site;
    site.grid.most = site.grid.waiting =
        MSCC_MIN_OF(site.grid.waiting, (uint32_t)MSCC_SWITCH_TEAMS);
    site.layout.staging_slot = MSCC_SWITCH_TILE;
    site.algorithm = request->algo;
    mscc_planner plan = mscc_planner_begin(&site, request);
    if (mscc_is_ll(plan.method)) plan.piece = MSCC_SWITCH_PIECE;
    while (mscc_planner_next(&plan, &step->call)) {
        step->call.captured = captured;
        engine->launches++;
        const mscc_kernel kernel = mscc_switch_float16 + (request->dtype - MSCC_FLOAT16);
        const mscc_launch launch = mscc_launch_of(comm, kernel, step->call.teams, stream);
        MSCC_TRY(mscc_module_launch(engine->module, launch, (void *[]){step}));
    }
    return MSCC_OK;
}
