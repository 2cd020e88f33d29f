/* Counters. */
#include <string.h>

#include "base/text.h"
#include "engine/engine.h"
#include "proxy/proxy.h"
#include "regcache/regcache.h"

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

mscc_status mscc_trim(void) {
    mscc_cache_flush();
    mscc_cuda_settle();
    return MSCC_OK;
}
