#include "core/hardware.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "core/cluster/cluster.h"
#include "core/engine.h"
#include "core/plans/fitting.h"

/* Arm has no name there, only a part number. */
static void name_processor(char *name, size_t capacity) {
    char line[256];
    FILE *file = fopen("/proc/cpuinfo", "re");
    snprintf(name, capacity, "unknown");
    while (file && fgets(line, sizeof line, file)) {
        const char *value = strstr(line, ": ");
        if (!value || (strncmp(line, "model name", 10) != 0 && strncmp(line, "CPU part", 8) != 0))
            continue;
        snprintf(name, capacity, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
        break;
    }
    if (file) fclose(file);
}

mscc_hardware mscc_hardware_of(const mscc_comm *comm, mscc_engine engine) {
    mscc_hardware hardware = {0};
    mscc_text link = {hardware.link, sizeof hardware.link, 0};
    if (engine == MSCC_HOST) {
        name_processor(hardware.name, sizeof hardware.name);
        mscc_say(&link, "%s", mscc_fabric_name(MSCC_CPU_CACHES));
    } else {
        const mscc_topology *topology =
            &mscc_cuda_site(comm, hardware.name, sizeof hardware.name)->topology;
        mscc_say(&link, "%s%s", mscc_fabric_name(topology->fabric),
                 topology->in_turns ? " without MPS" : "");
    }
    if (comm->cluster) mscc_say(&link, ", %s", comm->cluster->net->name);
    for (char *at = hardware.name; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\') *at = ' '; /* for JSON */
    }
    return hardware;
}

mscc_status mscc_comm_describe(mscc_comm *comm, int device, char *buffer, size_t capacity) {
    MSCC_TRY(device == MSCC_CPU ? mscc_comm_check(comm) : mscc_comm_prepare(comm, device));
    if (!buffer) return mscc_fail(MSCC_ERR_ARGUMENT, "text is NULL");
    mscc_hardware hardware = mscc_hardware_of(comm, device == MSCC_CPU ? MSCC_HOST : MSCC_CUDA);
    const uint32_t blocks = device == MSCC_CPU ? 1 : mscc_cuda_site(comm, NULL, 0)->grid.most;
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
