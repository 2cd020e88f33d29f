/* What the first collective on a GPU does once, with all ranks: agree on a grid, make scratch, and
 * find out with real data whether the GPUs can reach each other's. The caller's stream is left
 * alone, since it may be capturing. */
#include "base/log.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/pool.h"
#include "engine/cuda/shared_gpu.h"
#include "internode/internode.h"
#include "regcache/regcache.h"
#include "tuning/tuning.h"

/* Short tiles keep both directions of a link busier than long ones do. */
enum { MOST_HOST_STAGING = 10 << 20, MOST_HOST_SLOT = 2 * MSCC_ROUND };

_Static_assert(sizeof(mscc_probe) <= MSCC_DOORBELL_BYTES, "GPUs have no use for the doorbell");

/* A pair has an obstacle if either of its ranks has found one. Sets `*are_new` to whether any has.
 */
static mscc_status agree_on_obstacles(mscc_comm *comm, mscc_links *links, bool *are_new) {
    uint8_t found[MSCC_MAX_RANKS][MSCC_MAX_RANKS];
    MSCC_TRY(mscc_oob_allgather(comm, MSCC_OOB_CUDA, links->obstacle[comm->local_rank], found,
                                sizeof found[0]));
    *are_new = false;
    for (int rank = 0; rank < links->world; rank++) {
        for (int peer = 0; peer < links->world; peer++) {
            const uint8_t either = MSCC_MAX_OF(found[rank][peer], found[peer][rank]);
            /* This rank's own row has its findings already, and the pair's other entry has not. */
            *are_new |= either != links->obstacle[rank][peer];
            links->obstacle[rank][peer] = either;
        }
    }
    return MSCC_OK;
}

/* Returns the size of a scratch. */
static size_t plan_for_links(const mscc_comm *comm, mscc_cuda_engine *engine) {
    mscc_select_context *context = &engine->context;
    const mscc_gpu_info *gpus = engine->links.gpus;
    context->topology = mscc_topology_of(&engine->links);
    context->grid = mscc_agree_on_grid(gpus, &context->topology, comm->settings.max_blocks);
    /* Over several nodes the pipeline has its own need, and only all-to-all stages as here. */
    size_t staging = (size_t)comm->settings.staging_bytes / (comm->internode ? 2 : 1);
    if (context->topology.fabric == MSCC_HOST_MEMORY) {
        const size_t slots = (2 * (size_t)context->grid.most + 2) * (size_t)comm->local_size;
        staging =
            MSCC_MIN_OF(staging, MSCC_MIN_OF(slots * MOST_HOST_SLOT, (size_t)MOST_HOST_STAGING));
    }
    staging = mscc_agree_on_staging(gpus, comm->local_size, context->grid, staging);
    return mscc_scratch_over_nodes(comm, MSCC_CUDA, context,
                                   mscc_lay_out_scratch(context, MSCC_GPU_LL_SLOT_BYTES, staging));
}

static mscc_status test_scratches(mscc_comm *comm, const mscc_cuda_engine *engine,
                                  const mscc_segment scratches[], uint32_t peers,
                                  uint32_t *failed) {
    mscc_probe *probes[MSCC_MAX_RANKS];
    for (int rank = 0; rank < comm->local_size; rank++)
        probes[rank] = (mscc_probe *)scratches[rank].base;
    return mscc_test_access(comm, engine->module, probes, peers, failed);
}

/* Sets `*must_plan_again` if it finds an obstacle. */
static mscc_status try_gpu_scratch(mscc_comm *comm, mscc_cuda_engine *engine, size_t bytes,
                                   bool *must_plan_again) {
    mscc_links *links = &engine->links;
    const int rank = comm->local_rank;
    const uint32_t peers = mscc_accessible_peers(links, rank);
    uint32_t mapped = peers, failed = 0;
    MSCC_TRY(mscc_oob_share_segments(comm, MSCC_OOB_CUDA, &mscc_cuda_ipc, engine->device, bytes,
                                     engine->scratches, &mapped));
    MSCC_FOR_RANKS (peer, peers & ~mapped) links->obstacle[rank][peer] = MSCC_ACCESS_REFUSED;
    MSCC_TRY(agree_on_obstacles(comm, links, must_plan_again));
    if (*must_plan_again) return MSCC_OK;
    MSCC_TRY(test_scratches(comm, engine, engine->scratches, peers, &failed));
    MSCC_FOR_RANKS (peer, failed) links->obstacle[rank][peer] = MSCC_DATA_LOST;
    MSCC_TRY(agree_on_obstacles(comm, links, must_plan_again));
    MSCC_FOR_RANKS (peer, peers & ~mscc_accessible_peers(links, rank))
        mscc_note_lost_data(&links->gpus[rank], &links->gpus[peer]);
    return MSCC_OK;
}

static mscc_status make_host_scratch(mscc_comm *comm, mscc_cuda_engine *engine, size_t bytes) {
    uint32_t failed = 0;
    MSCC_TRY(mscc_oob_share_segments(comm, MSCC_OOB_CUDA, &mscc_pinned_shm, engine->device, bytes,
                                     engine->host_scratches, NULL));
    MSCC_TRY(
        test_scratches(comm, engine, engine->host_scratches, mscc_all_local_ranks(comm), &failed));
    bool works = failed == 0;
    MSCC_TRY(mscc_all_say(comm, &works));
    if (works) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "the GPUs can share neither their own memory nor pinned host memory");
}

/* The size of scratch depends on the links, which only scratch can test. Each round leaves fewer
 * pairs with peer access, and nearly always the first is the last. */
static mscc_status make_scratch(mscc_comm *comm, mscc_cuda_engine *engine) {
    mscc_links *links = &engine->links;
    const mscc_topology *topology = &engine->context.topology;
    const int rank = comm->local_rank;
    for (int peer = 0; peer < links->world; peer++) {
        links->obstacle[rank][peer] = (uint8_t)mscc_known_obstacle(
            &comm->settings, links->world, &links->gpus[rank], &links->gpus[peer]);
    }
    MSCC_TRY(agree_on_obstacles(comm, links, &(bool){false}));
    size_t bytes = 0;
    for (bool again = true; again;) {
        for (int peer = 0; peer < links->world; peer++)
            mscc_cuda_ipc.release(&engine->scratches[peer]);
        bytes = plan_for_links(comm, engine);
        if (mscc_is_all_via_host(topology)) break;
        MSCC_TRY(try_gpu_scratch(comm, engine, bytes, &again));
    }
    return topology->fabric == MSCC_HOST_MEMORY ? make_host_scratch(comm, engine, bytes) : MSCC_OK;
}

static void route_scratch(const mscc_comm *comm, mscc_cuda_engine *engine) {
    mscc_select_context *context = &engine->context;
    const uint32_t on_gpu =
        mscc_is_all_via_host(&context->topology)
            ? 0
            : mscc_accessible_peers(&engine->links, context->rank) | 1u << context->rank;
    for (int peer = 0; peer < comm->local_size; peer++) {
        context->scratch[peer] =
            (on_gpu >> peer & 1 ? engine->scratches : engine->host_scratches)[peer].base;
        if (context->topology.mixed)
            context->host_scratch[peer] = engine->host_scratches[peer].base;
    }
    if (context->topology.mixed)
        context->via_host = (uint16_t)(mscc_all_local_ranks(comm) & ~on_gpu);
}

/* Direct calls read from peers, which is slow on PCIe. */
static mscc_status allow_mapping(mscc_comm *comm, mscc_cuda_engine *engine) {
    mscc_select_context *context = &engine->context;
    context->may_map = context->topology.fabric < MSCC_PCIE;
    if (!mscc_is_nvlink(context->topology.fabric)) return MSCC_OK;
    MSCC_TRY(mscc_exchange_offers(comm, engine->module, &engine->links, &engine->access));
    mscc_enable_peer_access(comm, engine->module, &engine->links, &engine->access,
                            mscc_now() + 1000 * MSCC_MS);
    return MSCC_OK;
}

static mscc_status join_cache(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_select_context *context = &engine->context;
    size_t gpu_bytes = 0;
    MSCC_TRY(MSCC_CU(DeviceTotalMem, &gpu_bytes, gpu->device));
    MSCC_TRY(
        mscc_pool_take_pinned(gpu, sizeof(mscc_mappings), (void **)&context->control->mappings));
    MSCC_TRY(mscc_make_private(gpu, sizeof(mscc_mappings), &engine->mappings));
    context->mappings = (mscc_mappings *)engine->mappings.base;
    return mscc_cache_join(comm, gpu->ordinal, mscc_bytes_of(comm->settings.cache_bytes, gpu_bytes),
                           context->control, context->mappings);
}

mscc_status mscc_cuda_set_up(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    mscc_select_context *context = &engine->context;
    context->algorithm = (mscc_algo)comm->settings.algorithm;
    context->rank = comm->local_rank;
    /* A peer may ask us to map something as soon as it has finished the last exchange. */
    MSCC_TRY(join_cache(comm, engine, gpu));

    MSCC_TRY(mscc_gather_gpus(comm, engine->module, &engine->links));
    MSCC_TRY(make_scratch(comm, engine));
    route_scratch(comm, engine);
    MSCC_TRY(allow_mapping(comm, engine));
    MSCC_TRY(mscc_shared_gpu_set_up(comm, engine, gpu, engine->links.gpus));
    MSCC_TRY(mscc_switch_set_up(comm, engine, gpu));
    mscc_watchdog_watch(comm, &engine->watch, &context->control->status_block,
                        (mscc_stream_barrier *)engine->barriers[comm->local_rank].host_base,
                        MSCC_CUDA, MSCC_WATCHES_LOCAL_PEERS);
    mscc_log(
        MSCC_LOG_INFO,
        "rank %d uses GPU %d and plans for %s: at most %u blocks, %zu MiB of scratch in the GPU "
        "and %zu MiB on the host",
        mscc_own_global_rank(comm), gpu->ordinal, mscc_fabric_name(context->topology.fabric),
        context->grid.most, engine->scratches[comm->local_rank].bytes >> 20,
        engine->host_scratches[comm->local_rank].bytes >> 20);
    if (comm->internode) MSCC_TRY(mscc_cuda_set_up_net(comm, engine, gpu));
    if (!comm->tuning) return MSCC_OK;
    return mscc_tuning_settle(comm, MSCC_CUDA, mscc_cuda_hardware(comm, &(uint32_t){0}));
}
