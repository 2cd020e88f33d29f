#include "transport/net/nic.h"

#include <glob.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/system.h"
#include "transport/mem/transport.h"

/* Only ever pushed to, so it needs no lock, which a fork could leave held. */
static _Atomic(mscc_nic *) nics;

static bool has_ports(const mscc_nic *nic, const mscc_nic_port *const ports[], uint32_t count) {
    uint32_t same = 0;
    while (same < count && nic->ports[same] == ports[same]) same++;
    return nic->port_count == count && same == count;
}

mscc_status mscc_nic_of(const struct mscc_rdma_provider *provider,
                        const mscc_nic_port *const ports[], uint32_t count, const mscc_nic **nic) {
    for (*nic = nics; *nic; *nic = (*nic)->next) {
        if (has_ports(*nic, ports, count)) return MSCC_OK;
    }
    mscc_nic *made = calloc(1, sizeof *made);
    if (!made) return mscc_fail_errno("describe an adapter");
    mscc_text name = {made->name, sizeof made->name, 0};
    for (uint32_t i = 0; i < count; i++) {
        made->ports[i] = ports[i];
        mscc_say(&name, "%s%s", i == 0 ? "" : "+", ports[i]->name);
    }
    made->provider = provider;
    made->port_count = count;
    made->numa_node = ports[0]->pci.numa_node;
    while (!atomic_compare_exchange_weak(&nics, &made->next, made)) continue;
    *nic = made;
    return MSCC_OK;
}

/* ---- Distances ------------------------------------------------------------------------------- */

static long depth_of(const mscc_pci_path *pci) {
    long depth = 0;
    for (const char *at = pci->path; *at; at++) depth += *at == '/';
    return depth;
}

/* The host bridge counts as the first. */
static long bridges_above_both(const mscc_pci_path *one, const mscc_pci_path *other) {
    long shared = 0;
    for (size_t i = 0; one->path[i] && one->path[i] == other->path[i]; i++) {
        shared += one->path[i] == '/';
    }
    return shared;
}

/* Below a switch's upstream port come a downstream port and the device. */
mscc_pci_distance mscc_distance_between(const mscc_pci_path *one, const mscc_pci_path *other) {
    const long shared = bridges_above_both(one, other);
    if (shared >= 2)
        return MSCC_MAX_OF(depth_of(one), depth_of(other)) <= shared + 2 ? MSCC_PIX : MSCC_PXB;
    return *one->path && *other->path && one->numa_node == other->numa_node ? MSCC_PHB : MSCC_SYS;
}

mscc_status mscc_check_gpudirect_distance(const mscc_nic *nic, const mscc_pci_path *gpu,
                                          bool is_coherent, const mscc_settings *settings) {
    static const char *const names[] = {
        [MSCC_PIX] = "pix", [MSCC_PXB] = "pxb", [MSCC_PHB] = "phb", [MSCC_SYS] = "sys"};
    const mscc_pci_path place = mscc_true_place(*gpu);
    for (uint32_t i = 0; i < nic->port_count; i++) {
        const mscc_pci_distance distance = mscc_distance_between(&nic->ports[i]->pci, &place);
        const mscc_pci_distance counted = is_coherent && distance == MSCC_PHB ? MSCC_PXB : distance;
        if (counted <= settings->gpudirect_level) continue;
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "the distance from %s to the GPU is %s, which is beyond "
                         "MSCC_GPUDIRECT_LEVEL",
                         nic->ports[i]->name, names[distance]);
    }
    return MSCC_OK;
}

/* ---- The choice ------------------------------------------------------------------------------ */

/* All of the machine's, whichever the process may see, so that a GPU has the same ports in every
 * group. */
typedef struct gpu_list {
    mscc_pci_path of[MSCC_MAX_GPUS];
    size_t count, own; /* `own` is `count` if sysfs does not show ours */
} gpu_list;

typedef struct port_list {
    const mscc_nic_port *const *of;
    size_t count;
    const mscc_nic_port *best_kind;
} port_list;

static bool is_nvidia_gpu(const char *folder) {
    const mscc_line vendor = mscc_first_line(MSCC_PATH("%s/vendor", folder), (mscc_line){""});
    const mscc_line class = mscc_first_line(MSCC_PATH("%s/class", folder), (mscc_line){""});
    return strtol(vendor.text, NULL, 16) == 0x10de && strtol(class.text, NULL, 16) >> 16 == 3;
}

/* Host memory takes the ports of the GPU that its rank is likely to use. Those lead to the fabric
 * between GPUs, and not to storage. */
static void list_gpus(const char *sysfs, mscc_nic_hints hints, gpu_list *gpus) {
    glob_t devices;
    const bool found = glob(MSCC_PATH("%s/bus/pci/devices/*", sysfs), 0, NULL, &devices) == 0;
    gpus->own = MSCC_MAX_GPUS;
    for (size_t i = 0; found && i < devices.gl_pathc && gpus->count < MSCC_MAX_GPUS; i++) {
        const char *folder = devices.gl_pathv[i];
        if (!is_nvidia_gpu(folder)) continue;
        if (hints.gpu && strcasecmp(strrchr(folder, '/') + 1, hints.gpu) == 0)
            gpus->own = gpus->count;
        gpus->of[gpus->count++] = mscc_true_place(mscc_pci_path_of(sysfs, folder));
    }
    globfree(&devices);
    if (!hints.gpu && gpus->count > 0) gpus->own = hints.local_rank % gpus->count;
    gpus->own = MSCC_MIN_OF(gpus->own, gpus->count);
}

static const mscc_nic_port *best_kind_of(const mscc_nic_port *const ports[], size_t count) {
    const mscc_nic_port *kind = ports[0];
    for (size_t i = 1; i < count; i++) {
        const bool alike = ports[i]->infiniband == kind->infiniband;
        if (alike ? ports[i]->gigabits > kind->gigabits : ports[i]->infiniband) kind = ports[i];
    }
    return kind;
}

/* A node's other ports, for storage or management, often lead to another fabric, where ranks would
 * not find each other. So nearness only decides among ports of the node's best kind: InfiniBand
 * before Ethernet, and at least half as fast as the fastest. Every PCI bridge above both devices
 * counts, and a shared NUMA node counts for less than one. */
static long merit(const port_list *ports, size_t index, const mscc_pci_path *gpu) {
    const mscc_nic_port *port = ports->of[index], *kind = ports->best_kind;
    if (port->infiniband != kind->infiniband || 2 * port->gigabits < kind->gigabits) return -1;
    const bool shares_node = gpu->numa_node >= 0 && gpu->numa_node == port->pci.numa_node;
    return 4 * bridges_above_both(&port->pci, gpu) + 2L * shares_node +
           (port->gigabits == kind->gigabits);
}

static size_t first_best(const port_list *ports, const mscc_pci_path *gpu) {
    size_t best = 0;
    for (size_t i = 1; i < ports->count; i++) {
        if (merit(ports, i, gpu) > merit(ports, best, gpu)) best = i;
    }
    return best;
}

/* The GPUs that like the same ports best take them in turn. A GPU takes several only on its own
 * switch, where all of them are surely meant for it. */
static uint32_t choose(const port_list *ports, const gpu_list *gpus, uint32_t local_rank,
                       const mscc_nic_port *chosen[]) {
    const bool is_known = gpus->own < gpus->count;
    const mscc_pci_path *gpu = is_known ? &gpus->of[gpus->own] : &mscc_unknown_pci_path;
    const size_t first = first_best(ports, gpu);
    const long best = merit(ports, first, gpu);
    size_t equals = 1, sharers = 1, turn = is_known ? 0 : local_rank;
    for (size_t i = first + 1; i < ports->count; i++) equals += merit(ports, i, gpu) == best;
    for (size_t i = 0; is_known && i < gpus->count; i++) {
        if (i == gpus->own || first_best(ports, &gpus->of[i]) != first) continue;
        sharers++;
        turn += i < gpus->own;
    }
    const bool merges = mscc_distance_between(&ports->of[first]->pci, gpu) <= MSCC_PXB;
    const size_t each = merges ? MSCC_MIN_OF(MSCC_MAX_OF(equals / sharers, 1), MSCC_MOST_PORTS) : 1;
    size_t skipped = turn * each % equals;
    uint32_t count = 0;
    for (size_t i = first; i < ports->count && count < each; i++) {
        if (merit(ports, i, gpu) != best) continue;
        if (skipped == 0) chosen[count++] = ports->of[i];
        skipped -= skipped != 0;
    }
    return count;
}

mscc_status mscc_choose_ports(const char *sysfs, mscc_nic_hints hints,
                              const mscc_nic_port *const ports[], size_t count,
                              const mscc_nic_port *chosen[MSCC_MOST_PORTS],
                              uint32_t *chosen_count) {
    if (hints.port > count) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED,
                         "there is no IB%u: the last usable port is IB%zu, %s", hints.port - 1,
                         count - 1, ports[count - 1]->name);
    }
    if (hints.port != 0) {
        chosen[0] = ports[hints.port - 1];
        *chosen_count = 1;
        return MSCC_OK;
    }
    gpu_list *gpus = calloc(1, sizeof *gpus);
    if (!gpus) return mscc_fail_errno("list the GPUs");
    list_gpus(sysfs, hints, gpus);
    const port_list all = {ports, count, best_kind_of(ports, count)};
    *chosen_count = choose(&all, gpus, hints.local_rank, chosen);
    if (!hints.settings->merge_ports) *chosen_count = 1;
    free(gpus);
    return MSCC_OK;
}
