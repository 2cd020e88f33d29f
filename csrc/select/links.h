/* What joins each pair of a node's GPUs, from what each rank says of its own. So it does not matter
 * which GPUs a process can see. */
#pragma once

#include "select/cost_model.h"

enum { MSCC_MOST_NVLINKS = 18 };

/* In place of a bus id. */
#define MSCC_NVSWITCH UINT32_MAX

typedef struct mscc_gpu_place {
    uint64_t root_port; /* a hash of the PCIe root port above the GPU, or 0 if that is unknown */
    int32_t socket;     /* of its CPU, or -1 */
    uint32_t bus_id;    /* its PCI domain, bus and device, with 16, 8 and 8 bits */
    uint32_t nvlinks, nvlink_to[MSCC_MOST_NVLINKS];
} mscc_gpu_place;

typedef struct mscc_gpu_info {
    char uuid[16];
    int32_t cache_bytes; /* of its second level */
    int32_t multiprocessors, resident_blocks, visible_gpus, job_size;
    int32_t process; /* its id; 0 under MPS, where all processes' kernels run side by side */
    int32_t major;   /* of its compute capability */
    int32_t has_virtual_memory;
    mscc_gpu_place place; /* not needed if all ranks have the same GPU */
} mscc_gpu_info;

bool mscc_is_same_gpu(const mscc_gpu_info *one, const mscc_gpu_info *other);

/* How far apart two GPUs may be for peer access over PCIe: the choices of MSCC_P2P_LEVEL. */
typedef enum mscc_p2p_level {
    MSCC_LEVEL_AUTO,
    MSCC_LEVEL_PXB, /* through PCIe switches */
    MSCC_LEVEL_PHB, /* through one CPU */
    MSCC_LEVEL_SYS, /* between CPU sockets */
} mscc_p2p_level;

/* Why a pair goes through host memory. */
typedef enum mscc_obstacle {
    MSCC_NO_OBSTACLE,
    MSCC_TURNED_OFF,
    MSCC_NO_VIRTUAL_MEMORY,
    MSCC_TOO_FAR,
    MSCC_ACCESS_REFUSED,
    MSCC_DATA_LOST,
} mscc_obstacle;

const char *mscc_obstacle_text(mscc_obstacle obstacle);

/* What is known before any test, for two of the `world` ranks of a node. */
mscc_obstacle mscc_obstacle_between(const mscc_gpu_info *one, const mscc_gpu_info *other, int world,
                                    mscc_p2p_level level);

typedef struct mscc_links {
    int world;
    mscc_gpu_info gpus[MSCC_MAX_RANKS];
    uint8_t obstacle[MSCC_MAX_RANKS][MSCC_MAX_RANKS]; /* the same both ways */
} mscc_links;

/* What is unknown counts as PCIe. */
mscc_fabric mscc_fabric_between(const mscc_links *links, int rank, int peer);

/* A mask of the peers that `rank` has peer access to. */
uint32_t mscc_accessible_peers(const mscc_links *links, int rank);

/* Fills in all but what sharing a GPU decides: see grid.h. */
mscc_topology mscc_topology_of_links(const mscc_links *links);
