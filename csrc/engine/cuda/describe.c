/* What an engine that has been set up says of its hardware. */
#include "engine/cuda/engine.h"
#include "engine/cuda/topology.h"

mscc_hardware mscc_cuda_hardware(const mscc_comm *comm, uint32_t *blocks) {
    const mscc_cuda_engine *engine = comm->cuda;
    char name[256] = "";
    mscc_cu.DeviceGetName(name, sizeof name, engine->device);
    *blocks = engine->context.grid.most;
    return mscc_hardware_of(comm, &engine->context, name);
}

const mscc_select_context *mscc_cuda_context(const mscc_comm *comm) {
    const mscc_cuda_engine *engine = comm->cuda;
    return &engine->context;
}

const mscc_links *mscc_cuda_describe_gpu(const mscc_comm *comm, mscc_text *text) {
    const mscc_cuda_engine *engine = comm->cuda;
    const mscc_gpu *gpu = engine->module->gpu;
    mscc_say(text, "\"bus_id\": \"%s\", \"socket\": %d, \"nvlinks\": %u, ", gpu->bus_id,
             gpu->pci.socket, mscc_gpu_place_of(gpu).nvlinks);
    return &engine->links;
}
