/* Network adapters: which ports a rank should use, and how far they are from its GPU. */
#pragma once

#include "base/pci.h"
#include "base/settings.h"

enum { MSCC_MOST_PORTS = 4 };

#define MSCC_EFA_DEVICES "/sys/bus/pci/drivers/efa/*/infiniband/*"

/* The start of a net's own description of a port. */
typedef struct mscc_nic_port {
    char name[72];
    mscc_pci_path pci;
    bool infiniband;
    long gigabits;  /* per second, or 0 if it does not say */
    uint32_t paths; /* how many a connection takes through it: see rdma/provider.h */
} mscc_nic_port;

/* The ports that a rank uses as one adapter. It lasts as long as the process. */
typedef struct mscc_nic {
    char name[MSCC_MOST_PORTS * 72];
    int numa_node; /* or -1 */
    const struct mscc_rdma_provider *provider;
    uint32_t port_count;
    const mscc_nic_port *ports[MSCC_MOST_PORTS];
    struct mscc_nic *next;
} mscc_nic;

/* The same ports, which must never be freed, give the same adapter. */
mscc_status mscc_nic_of(const struct mscc_rdma_provider *provider,
                        const mscc_nic_port *const ports[], uint32_t count, const mscc_nic **nic);

/* What choosing an adapter depends on. */
typedef struct mscc_nic_hints {
    const char *gpu;       /* its PCI address, such as "0000:3b:00.0", or NULL for host memory */
    uint32_t local_rank;   /* stands in for it */
    uint32_t port;         /* if not 0, forces the nth usable port, from 1, in order of name */
    const char *interface; /* the one that TCP uses, or NULL */
    const mscc_settings *settings;
} mscc_nic_hints;

/* Where a device is, for choosing adapters. Virtual machines hide the PCI tree, and describe it in
 * the file that MSCC_TOPO_FILE names. */
mscc_pci_path mscc_true_place(mscc_pci_path in_sysfs);

/* Chooses up to MSCC_MOST_PORTS of at least one port. `sysfs` is "/sys" outside tests. */
mscc_status mscc_choose_ports(const char *sysfs, mscc_nic_hints hints,
                              const mscc_nic_port *const ports[], size_t count,
                              const mscc_nic_port *chosen[MSCC_MOST_PORTS], uint32_t *chosen_count);

/* What lies between two devices, in the order of MSCC_GPUDIRECT_LEVEL. */
typedef enum mscc_pci_distance {
    MSCC_PIX = 1, /* one PCIe switch */
    MSCC_PXB,     /* several */
    MSCC_PHB,     /* a host bridge, within a NUMA node */
    MSCC_SYS,     /* more, or it is unknown */
} mscc_pci_distance;

mscc_pci_distance mscc_distance_between(const mscc_pci_path *one, const mscc_pci_path *other);

/* Fails, saying why, unless the settings let every port of `nic` reach a GPU at `gpu`. A coherent
 * GPU is joined to its CPU by NVLink-C2C, so a host bridge is no obstacle. */
mscc_status mscc_check_gpudirect_distance(const mscc_nic *nic, const mscc_pci_path *gpu,
                                          bool is_coherent, const mscc_settings *settings);
