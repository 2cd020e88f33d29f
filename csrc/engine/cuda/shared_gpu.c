#include "engine/cuda/shared_gpu.h"

#include "base/log.h"
#include "comm/oob.h"

static _Atomic struct census {
    int32_t world, sharers;
} largest_group_on[MSCC_MAX_GPUS];

int mscc_cuda_sharers_of(int device) {
    const struct census known = largest_group_on[device];
    return known.sharers;
}

static void note_sharers(int device, struct census found) {
    struct census known = largest_group_on[device];
    while (known.world <= found.world &&
           !atomic_compare_exchange_weak(&largest_group_on[device], &known, found)) {
        continue;
    }
}

mscc_status mscc_shared_gpu_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu,
                                   const mscc_gpu_card cards[]) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    note_sharers(gpu->ordinal,
                 (struct census){comm->world, mscc_sharers_of(cards, comm->world, comm->rank)});
    if (!engine->site.topology.in_turns) return MSCC_OK;
    if (comm->rank == 0 && !atomic_flag_test_and_set(&warned)) {
        mscc_log(
            MSCC_LOG_WARNING,
            "ranks share a GPU without MPS, so they take turns on it and a collective costs "
            "up to milliseconds instead of microseconds; run `nvidia-cuda-mps-control -d` first");
    }
    return mscc_mail_share_segments(comm, MSCC_TOPIC_CUDA, &mscc_pinned_shm, gpu->ordinal,
                                    sizeof(mscc_gate), engine->gates, NULL);
}

static mscc_status launch_gate(const mscc_cuda_engine *engine, mscc_call *call,
                               mscc_launch launch) {
    mscc_gates gates = {0};
    for (int rank = 0; rank < call->world; rank++)
        gates.of[rank] = (mscc_gate *)engine->gates[rank].base;
    launch.kernel = mscc_arrival;
    launch.blocks = call->posted ? call->teams : 1u;
    MSCC_TRY(mscc_module_launch(engine->module, launch, (void *[]){call, &gates}));
    return MSCC_CU(StreamWaitValue32, launch.stream, (CUdeviceptr)&gates.of[call->rank]->open, 1,
                   CU_STREAM_WAIT_VALUE_EQ);
}

static mscc_status launch_scout(const mscc_cuda_engine *engine, mscc_call call,
                                mscc_launch launch) {
    launch.kernel = mscc_scout;
    launch.blocks = call.teams = 1;
    return mscc_module_launch(engine->module, launch, (void *[]){&call});
}

mscc_status mscc_prelaunch(const mscc_comm *comm, mscc_call *call, mscc_launch *launch) {
    const mscc_cuda_engine *engine = comm->cuda;
    /* A graph that may hold no event nodes may hold no waits for a word either. */
    const bool is_gated =
        engine->site.topology.in_turns && (!call->captured || comm->settings.order_graphs);
    call->posted = is_gated ? call->protocol == MSCC_LL : call->teams > engine->site.grid.waiting;
    if (is_gated) {
        launch->overlap = call->overlaps = false;
        return launch_gate(engine, call, *launch);
    }
    if (!call->posted) return MSCC_OK;
    /* A GPU places kernels in order of priority, then of arrival. Peers' blocks may leave no room
     * for a matrix product, which would hold up ours if it stood before them. */
    launch->priority = engine->module->top_priority;
    return launch_scout(engine, *call, *launch);
}

/* The kernel ahead may be that of a larger group, which has less room to wait in. */
uint32_t mscc_room_to_wait(const mscc_cuda_engine *engine) {
    const uint32_t room =
        mscc_waiting_blocks(engine->module->multiprocessors, mscc_cuda_sharers_of(engine->device));
    return MSCC_MIN_OF(room, engine->site.grid.waiting);
}
