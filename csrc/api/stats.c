/* Counters, and queries about paths and hardware. */
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "engine/engine.h"
#include "proxy/proxy.h"
#include "regcache/regcache.h"
#include "select/selection.h"
#include "tuning/plan_launch.h"

static mscc_status collect(mscc_counters *counters) {
    *counters = (mscc_counters){0};
    mscc_cache_count(counters);
    mscc_host_engine_count(counters);
    mscc_proxy_count(counters);
    return mscc_cuda_engine_count(counters);
}

mscc_status mscc_counters_visit(mscc_counter_visitor visit, void *context) {
    if (!visit) return mscc_fail(MSCC_ERR_ARGUMENT, "visit is NULL");
    mscc_counters all;
    MSCC_TRY(collect(&all));
#define MSCC_COUNTER(field, name) visit(context, name, all.field);
#include "base/counters.def"
#undef MSCC_COUNTER
    for (int engine = 0; engine < MSCC_ENGINES; engine++) {
        for (int algo = 0; algo < MSCC_ALGOS; algo++) {
            if (!mscc_algos[algo].name) continue;
            const char *device = engine == MSCC_HOST ? "cpu" : "cuda";
            visit(context, mscc_say(MSCC_TEXT(64), "calls.%s.%s", device, mscc_algos[algo].name),
                  all.calls[engine][algo]);
        }
    }
    for (int net = 0; net < MSCC_NETS; net++) {
        visit(context, mscc_say(MSCC_TEXT(64), "bytes_sent.%s", mscc_nets[net]->name),
              all.bytes_sent[net]);
    }
    return MSCC_OK;
}

static mscc_path_counts path_counts_of(const uint64_t calls[MSCC_ALGOS]) {
    return (mscc_path_counts){calls[MSCC_ALGO_ONE_SHOT], calls[MSCC_ALGO_TWO_SHOT],
                              calls[MSCC_ALGO_DIRECT], calls[MSCC_ALGO_STAGED],
                              calls[MSCC_ALGO_PLAN]};
}

mscc_status mscc_stats_get(mscc_stats *stats) {
    if (!stats) return mscc_fail(MSCC_ERR_ARGUMENT, "stats is NULL");
    if (stats->struct_size < sizeof stats->struct_size) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "set mscc_stats.struct_size to sizeof(mscc_stats)");
    }
    mscc_counters all;
    MSCC_TRY(collect(&all));
    const mscc_stats whole = {
        .struct_size = stats->struct_size,
        .mapped_allocations = (uint32_t)all.mapped_allocations,
        .mapped_bytes = all.mapped_bytes,
        .hits = all.hits,
        .misses = all.misses,
        .scratch_bytes = {all.host_scratch_bytes, all.gpu_scratch_bytes},
        .calls = {path_counts_of(all.calls[MSCC_HOST]), path_counts_of(all.calls[MSCC_CUDA])},
        .connections = all.connections,
        .tcp_bytes = all.bytes_sent[MSCC_NET_tcp],
        .verbs_bytes = all.bytes_sent[MSCC_NET_verbs]};
    memcpy(stats, &whole, MSCC_MIN_OF((size_t)whole.struct_size, sizeof whole));
    return MSCC_OK;
}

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
                               : settings.peer_access ? MSCC_NVLINK
                                                      : MSCC_PCIE;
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
    if (!mscc_nets[index]->uses_sockets) {
        const mscc_nic *nic = NULL;
        MSCC_TRY(mscc_nets[index]->choose_nic((mscc_nic_hints){.gid_index = settings.ib_gid_index},
                                              &nic));
        snprintf(text, capacity, "%s", nic->name);
        return MSCC_OK;
    }
    mscc_net_interface net_interface;
    char address[MSCC_ENDPOINT_TEXT];
    MSCC_TRY(mscc_net_interface_find(NULL, &net_interface));
    mscc_endpoint_text(&net_interface, net_interface.own, true, address);
    *strrchr(address, ':') = '\0';
    snprintf(text, capacity, "%s, as %s", net_interface.interface, address);
    return MSCC_OK;
}

mscc_status mscc_comm_describe(mscc_comm *comm, int device, char *buffer, size_t capacity) {
    MSCC_TRY(device == MSCC_CPU ? mscc_comm_check(comm) : mscc_comm_prepare(comm, device));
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
    if (text.length < capacity) return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the description takes %zu bytes", text.length + 1);
}

mscc_status mscc_trim(void) {
    mscc_cache_flush();
    mscc_cuda_settle();
    return MSCC_OK;
}
