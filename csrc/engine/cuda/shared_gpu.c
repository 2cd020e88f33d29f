#include "engine/cuda/shared_gpu.h"

#include "base/log.h"
#include "comm/oob.h"
#include "engine/cuda/topology.h"

static _Atomic struct gpu_sharing {
    int32_t world, ranks_per_gpu;
} largest_group_on[MSCC_MAX_GPUS];

int mscc_cuda_ranks_per_gpu(int device) {
    const struct gpu_sharing known = largest_group_on[device];
    return known.ranks_per_gpu;
}

static bool has_ranks_in_this_process(const mscc_comm *comm) {
    mscc_lock();
    const mscc_comm *other = mscc_comms;
    while (other && (other == comm || other->creation || other->hash != comm->hash))
        other = other->next;
    mscc_unlock();
    return other != NULL;
}

int mscc_ranks_sharing_gpu(const mscc_comm *comm) {
    mscc_cuda_engine *engine = comm->cuda;
    const int known = mscc_cuda_ranks_per_gpu(engine->device);
    if (known != 0) return known;
    if (engine->assumed_sharers == 0) {
        int gpus = 1;
        mscc_cu.DeviceGetCount(&gpus);
        const bool may_share =
            mscc_is_under_mps(engine->module->gpu) || has_ranks_in_this_process(comm);
        engine->assumed_sharers = may_share ? (mscc_job_size() + gpus - 1) / gpus : 1;
    }
    return engine->assumed_sharers;
}

static void note_sharing(int device, struct gpu_sharing found) {
    struct gpu_sharing known = largest_group_on[device];
    while (known.world <= found.world &&
           !atomic_compare_exchange_weak(&largest_group_on[device], &known, found)) {
        continue;
    }
}

mscc_status mscc_shared_gpu_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                   const mscc_gpu_info infos[]) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    note_sharing(gpu->ordinal,
                 (struct gpu_sharing){comm->local_size, mscc_ranks_on_gpu(infos, comm->local_size,
                                                                          comm->local_rank)});
    if (!engine->context.topology.time_sliced) return MSCC_OK;
    if (comm->local_rank == 0 && !atomic_flag_test_and_set(&warned)) {
        mscc_log(
            MSCC_LOG_WARNING,
            "ranks share a GPU without MPS, so they take turns on it and a collective costs "
            "up to milliseconds instead of microseconds; run `nvidia-cuda-mps-control -d` first");
    }
    return mscc_oob_share_segments(comm, MSCC_OOB_CUDA, &mscc_pinned_shm, gpu->ordinal,
                                   sizeof(mscc_stream_barrier), engine->barriers, NULL);
}

static mscc_status launch_stream_barrier(const mscc_cuda_engine *engine, mscc_call *call,
                                         mscc_launch launch) {
    mscc_stream_barriers barriers = {0};
    for (int rank = 0; rank < call->world; rank++)
        barriers.of[rank] = (mscc_stream_barrier *)engine->barriers[rank].base;
    launch.kernel = mscc_arrival;
    launch.blocks = call->pre_entered ? call->teams : 1u;
    MSCC_TRY(mscc_module_launch(engine->module, launch, (void *[]){call, &barriers}));
    return MSCC_CU(StreamWaitValue32, launch.stream, (CUdeviceptr)&barriers.of[call->rank]->open, 1,
                   CU_STREAM_WAIT_VALUE_EQ);
}

static mscc_status launch_pre_barrier(const mscc_cuda_engine *engine, mscc_call call,
                                      mscc_launch launch) {
    launch.kernel = mscc_pre_barrier;
    launch.blocks = call.teams = 1;
    return mscc_module_launch(engine->module, launch, (void *[]){&call});
}

mscc_status mscc_prelaunch(const mscc_comm *comm, mscc_call *call, mscc_launch *launch) {
    const mscc_cuda_engine *engine = comm->cuda;
    /* A graph that must have no event nodes must have no stream memory operations either. */
    const bool has_stream_barrier =
        engine->context.topology.time_sliced && (!call->captured || comm->settings.order_graphs);
    call->pre_entered =
        has_stream_barrier ? call->protocol == MSCC_LL : call->teams > engine->context.grid.waiting;
    if (has_stream_barrier) {
        launch->overlap = call->overlaps = false;
        return launch_stream_barrier(engine, call, *launch);
    }
    if (!call->pre_entered) return MSCC_OK;
    /* A GPU schedules kernels by priority, then by arrival. Peers' blocks may leave no room for a
     * matrix product, which would hold up our kernel if it were ahead of it. */
    launch->priority = engine->module->top_priority;
    return launch_pre_barrier(engine, *call, *launch);
}

/* The kernel ahead may be that of a larger group, which allows fewer waiting blocks. */
uint32_t mscc_room_to_wait(const mscc_cuda_engine *engine) {
    const uint32_t room = mscc_waiting_blocks(engine->module->multiprocessors,
                                              mscc_cuda_ranks_per_gpu(engine->device));
    return MSCC_MIN_OF(room, engine->context.grid.waiting);
}
