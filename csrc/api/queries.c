/* Queries about paths and hardware. */
#include <stdio.h>
#include <string.h>

#include "api/calls.h"
#include "base/dtypes.h"
#include "comm/arguments.h"
#include "engine/engine.h"
#include "select/selection.h"
#include "tuning/plan_launch.h"

mscc_status mscc_all_reduce_path(mscc_engine engine, int world_size, size_t bytes,
                                 const char **path) {
    if (!path || (engine != MSCC_HOST && engine != MSCC_CUDA) || world_size < 1 ||
        world_size > MSCC_MAX_RANKS) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "engine or world_size is out of range, or path is NULL");
    }
    mscc_settings settings;
    MSCC_TRY(mscc_settings_read(NULL, &settings));
    const mscc_fabric fabric = engine == MSCC_HOST    ? MSCC_CPU_CACHES
                               : settings.peer_access ? MSCC_NVLINK_4
                                                      : MSCC_HOST_MEMORY;
    mscc_select_context context = {.topology = {.fabric = fabric, .world = world_size},
                                   .algorithm = (mscc_algo)settings.algorithm,
                                   .grid = {1, 1}};
    mscc_lay_out_scratch(&context,
                         engine == MSCC_HOST ? MSCC_HOST_LL_SLOT_BYTES : MSCC_GPU_LL_SLOT_BYTES, 0);
    context.may_map = engine == MSCC_CUDA && settings.peer_access && settings.cache_bytes != 0;
    *path = mscc_algos[mscc_select(&context, MSCC_OP_ALL_REDUCE, bytes).algo].name;
    return MSCC_OK;
}

mscc_status mscc_net_path(const char *net, char *text, size_t capacity) {
    const int index = net ? mscc_net_index(net) : MSCC_NETS;
    if (index == MSCC_NETS || !text)
        return mscc_fail(MSCC_ERR_ARGUMENT, "net is no choice of MSCC_NET, or text is NULL");
    mscc_settings settings;
    MSCC_TRY(mscc_settings_read(NULL, &settings));
    mscc_net_interface net_interface = {0};
    const mscc_status found = mscc_net_interface_find(NULL, &net_interface);
    if (!mscc_nets[index]->uses_sockets) {
        const mscc_nic_hints hints = {.interface = net_interface.interface, .settings = &settings};
        const mscc_nic *nic = NULL;
        MSCC_TRY(mscc_nets[index]->choose_nic(hints, &nic));
        snprintf(text, capacity, "%s", nic->name);
        return MSCC_OK;
    }
    MSCC_TRY(found);
    char address[MSCC_ENDPOINT_TEXT];
    mscc_endpoint_text(&net_interface, net_interface.own, true, address);
    *strrchr(address, ':') = '\0';
    snprintf(text, capacity, "%s, as %s", net_interface.interface, address);
    return MSCC_OK;
}

mscc_status mscc_context_of(mscc_comm *comm, int device, const mscc_select_context **context) {
    MSCC_TRY(device == MSCC_CPU ? mscc_comm_check(comm) : mscc_comm_prepare(comm, device));
    *context = device == MSCC_CPU ? mscc_host_context(comm) : mscc_cuda_context(comm);
    return MSCC_OK;
}

static mscc_status check_whole(const mscc_text *text) {
    if (text->length < text->capacity) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the description takes %zu bytes", text->length + 1);
}

mscc_status mscc_comm_describe(mscc_comm *comm, int device, char *buffer, size_t capacity) {
    const mscc_select_context *context = NULL;
    MSCC_TRY(mscc_context_of(comm, device, &context));
    if (!buffer) return mscc_fail(MSCC_ERR_ARGUMENT, "text is NULL");
    uint32_t blocks = 1;
    const mscc_hardware hardware =
        device == MSCC_CPU ? mscc_hardware_of(comm, NULL, NULL) : mscc_cuda_hardware(comm, &blocks);
    mscc_text text = {.capacity = capacity};
    text.at = buffer;
    mscc_say(
        &text,
        "{\"device\": \"%s\", \"hardware\": \"%s\", \"link\": \"%s\", \"blocks\": %u, \"nodes\": [",
        device == MSCC_CPU ? "cpu" : "cuda", hardware.name, hardware.link, blocks);
    const mscc_node_sizes sizes = mscc_node_sizes_of(comm);
    for (int node = 0; node < sizes.nodes; node++)
        mscc_say(&text, "%s%d", node == 0 ? "" : ", ", sizes.of[node]);
    mscc_say(&text, "]}");
    return check_whole(&text);
}

mscc_status mscc_comm_describe_links(mscc_comm *comm, int device, char *buffer, size_t capacity) {
    const mscc_select_context *context = NULL;
    MSCC_TRY(mscc_context_of(comm, device, &context));
    if (!buffer) return mscc_fail(MSCC_ERR_ARGUMENT, "text is NULL");
    mscc_text text = {.capacity = capacity};
    text.at = buffer;
    mscc_say(&text, "{\"fabric\": \"%s\", ", mscc_fabric_name(context->topology.fabric));
    const mscc_links *links = device == MSCC_CPU ? NULL : mscc_cuda_describe_gpu(comm, &text);
    for (int peer = 0; peer < comm->local_size; peer++) {
        const int rank = comm->local_rank;
        const mscc_obstacle obstacle = links ? links->obstacle[rank][peer] : MSCC_NO_OBSTACLE;
        mscc_say(&text, "%s{\"rank\": %d, \"link\": \"%s\", \"obstacle\": \"%s\", \"fault\": %s}",
                 peer == 0 ? "\"peers\": [" : ", ", comm->local_to_rank[peer],
                 mscc_fabric_name(links ? mscc_fabric_between(links, rank, peer) : MSCC_CPU_CACHES),
                 mscc_obstacle_text(obstacle), obstacle == MSCC_DATA_LOST ? "true" : "false");
    }
    mscc_say(&text, "]}");
    return check_whole(&text);
}

mscc_status mscc_comm_predict(mscc_comm *comm, int device, mscc_collective collective, size_t count,
                              mscc_dtype dtype, const char **algorithm, double *microseconds) {
    const mscc_select_context *context = NULL;
    const mscc_operation operation = (mscc_operation)collective;
    if (!algorithm || !microseconds)
        return mscc_fail(MSCC_ERR_ARGUMENT, "algorithm or microseconds is NULL");
    if (collective < MSCC_ALL_REDUCE || collective > MSCC_ALL_GATHER || count > MSCC_LARGEST_COUNT)
        return mscc_fail(MSCC_ERR_ARGUMENT, "collective or count is out of range");
    MSCC_TRY(mscc_check_dtype(dtype));
    MSCC_TRY(mscc_context_of(comm, device, &context));
    if (comm->internode)
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "the cost model is for the ranks of one node");
    const uint64_t bytes = count * mscc_dtype_of(dtype)->size;
    const mscc_algo_choice choice = mscc_select(context, operation, bytes);
    const bool through_switch = mscc_selects_switch(context, operation, dtype, bytes);
    *algorithm =
        through_switch ? mscc_algo_suffix(MSCC_ALGO_NVLS_COPY) : mscc_algos[choice.algo].name;
    *microseconds =
        (through_switch ? mscc_model_switch_nanoseconds(&context->topology, (double)bytes)
                        : mscc_time_of(context, operation, choice, bytes)) /
        1000;
    return MSCC_OK;
}
