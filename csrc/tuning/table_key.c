#include "tuning/tuning.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "internode/internode.h"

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

/* The GPU's name tells the rest. */
static const char *key_of(mscc_fabric fabric) {
    return mscc_is_nvlink(fabric) ? "NVLink" : mscc_fabric_name(MSCC_MIN_OF(fabric, MSCC_PCIE));
}

mscc_hardware mscc_hardware_of(const mscc_comm *comm, const mscc_select_context *gpu,
                               const char *gpu_name) {
    mscc_hardware hardware = {0};
    mscc_text link = {hardware.link, sizeof hardware.link, 0};
    if (!gpu) {
        name_processor(hardware.name, sizeof hardware.name);
        mscc_say(&link, "%s", mscc_fabric_name(MSCC_CPU_CACHES));
    } else {
        const mscc_topology *topology = &gpu->topology;
        snprintf(hardware.name, sizeof hardware.name, "%s", gpu_name);
        mscc_say(&link, "%s%s", key_of(topology->fabric),
                 topology->time_sliced ? " without MPS" : "");
    }
    if (comm->internode) mscc_say(&link, ", %s", comm->internode->net->name);
    for (char *at = hardware.name; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\') *at = ' '; /* for JSON */
    }
    return hardware;
}
