/* NVML comes with the driver, and its header does not come with every toolkit. So this declares
 * the little that it uses. Functions return 0 on success. */
#include "transport/cuda/nvml.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

#include "base/log.h"

enum { REMOTE_GPU = 0, REMOTE_SWITCH = 2 }; /* nvmlIntNvLinkDeviceType_t */

/* nvmlPciInfo_t */
typedef struct pci_info {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;

static struct {
    bool works;
    int (*init)(void);
    int (*find)(const char *bus_id, void **device);
    int (*is_active)(void *device, unsigned link, int *active);
    int (*remote_type)(void *device, unsigned link, int *type);
    int (*remote_pci)(void *device, unsigned link, pci_info *info);
} nvml;

static void load(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!library) return;
    *(void **)&nvml.init = dlsym(library, "nvmlInit_v2");
    *(void **)&nvml.find = dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2");
    *(void **)&nvml.is_active = dlsym(library, "nvmlDeviceGetNvLinkState");
    *(void **)&nvml.remote_type = dlsym(library, "nvmlDeviceGetNvLinkRemoteDeviceType");
    *(void **)&nvml.remote_pci = dlsym(library, "nvmlDeviceGetNvLinkRemotePciInfo_v2");
    nvml.works = nvml.init && nvml.find && nvml.is_active && nvml.remote_type && nvml.remote_pci &&
                 nvml.init() == 0;
}

uint32_t mscc_nvml_list_nvlinks(const char *bus_id, uint32_t a_switch, uint32_t ends[],
                                uint32_t most) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    void *device = NULL;
    if (!nvml.works || nvml.find(bus_id, &device) != 0) {
        mscc_log(MSCC_LOG_WARNING,
                 "NVML (libnvidia-ml.so.1) does not know GPU %s, which therefore counts as having "
                 "no NVLink; give a container the driver's \"utility\" capability",
                 bus_id);
        return 0;
    }
    uint32_t count = 0;
    for (unsigned link = 0; link < most; link++) {
        int active = 0, type = -1;
        pci_info remote;
        if (nvml.is_active(device, link, &active) != 0 || !active) continue;
        nvml.remote_type(device, link, &type);
        const bool has_bus_id =
            type != REMOTE_SWITCH && nvml.remote_pci(device, link, &remote) == 0;
        /* A virtual machine may be told neither what a switch is nor where. */
        if (has_bus_id && (type == REMOTE_GPU || remote.bus != 0xff)) {
            ends[count++] = mscc_pack_bus_id(remote.domain, remote.bus, remote.device);
        } else if (type != REMOTE_GPU) {
            ends[count++] = a_switch;
        }
    }
    return count;
}
