/* What NVML knows of a GPU's NVLinks. It needs to see no other GPU for that. */
#pragma once

#include <stdint.h>

/* A PCI domain, bus and device, with 16, 8 and 8 bits. */
static inline uint32_t mscc_pack_bus_id(uint32_t domain, uint32_t bus, uint32_t device) {
    return domain << 16 | bus << 8 | device;
}

/* Lists the other end of each active NVLink, and returns how many there are: a GPU's bus id, or
 * `a_switch`. Without NVML there are none. */
uint32_t mscc_nvml_list_nvlinks(const char *bus_id, uint32_t a_switch, uint32_t ends[],
                                uint32_t most);
