/* What the library can say about itself. */
#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "core/cache/cache.h"
#include "core/cluster/proxy.h"
#include "core/engine.h"
#include "core/selection.h"

mscc_status mscc_stats_get(mscc_stats *stats) {
    if (!stats) return mscc_fail(MSCC_ERR_ARGUMENT, "stats is NULL");
    if (stats->struct_size < sizeof stats->struct_size) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "set mscc_stats.struct_size to sizeof(mscc_stats)");
    }
    mscc_stats all = {.struct_size = stats->struct_size};
    mscc_cache_stats(&all);
    mscc_host_engine_stats(&all);
    mscc_proxy_stats(&all);
    MSCC_TRY(mscc_cuda_engine_stats(&all));
    memcpy(stats, &all, MSCC_MIN_OF((size_t)all.struct_size, sizeof all));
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
    mscc_site site = {.topology = {.fabric = fabric, .world = world_size},
                      .algorithm = (mscc_preference)settings.algorithm,
                      .grid = {1, 1}};
    mscc_site_lay_out(&site, engine == MSCC_HOST ? MSCC_HOST_INBOX_BYTES : MSCC_GPU_INBOX_BYTES, 0);
    const bool maps = engine == MSCC_CUDA && settings.peer_access && settings.cache_bytes != 0 &&
                      site.algorithm != MSCC_USE_STAGED;
    const char *const names[] = {[MSCC_ONE_SHOT] = "one_shot",
                                 [MSCC_TWO_SHOT] = "two_shot",
                                 [MSCC_BULK] = maps ? "direct" : "staged"};
    *path = names[mscc_select(&site, MSCC_OP_ALL_REDUCE, bytes).family];
    return MSCC_OK;
}

mscc_status mscc_net_path(const char *net, char *text, size_t capacity) {
    if (!net || !text || (strcmp(net, mscc_tcp.name) != 0 && strcmp(net, mscc_verbs.name) != 0))
        return mscc_fail(MSCC_ERR_ARGUMENT, "net is neither tcp nor verbs, or text is NULL");
    mscc_settings settings;
    MSCC_TRY(mscc_settings_read(NULL, &settings));
    if (strcmp(net, mscc_verbs.name) == 0) {
        const mscc_nic *nic = NULL;
        MSCC_TRY(mscc_verbs.choose_nic((mscc_nic_wish){.gid_index = settings.ib_gid_index}, &nic));
        snprintf(text, capacity, "%s", nic->name);
        return MSCC_OK;
    }
    mscc_uplink uplink;
    char address[MSCC_ENDPOINT_TEXT];
    MSCC_TRY(mscc_uplink_find(NULL, &uplink));
    mscc_endpoint_text(&uplink, uplink.own, true, address);
    *strrchr(address, ':') = '\0';
    snprintf(text, capacity, "%s, as %s", uplink.interface, address);
    return MSCC_OK;
}
