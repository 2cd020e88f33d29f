#include "select/links.h"

#include <string.h>

#include "base/system.h"

bool mscc_is_same_gpu(const mscc_gpu_info *one, const mscc_gpu_info *other) {
    return memcmp(one->uuid, other->uuid, sizeof one->uuid) == 0;
}

const char *mscc_obstacle_text(mscc_obstacle obstacle) {
    static const char *const texts[] = {
        [MSCC_NO_OBSTACLE] = "",
        [MSCC_TURNED_OFF] = "MSCC_PEER_ACCESS is off",
        [MSCC_NO_VIRTUAL_MEMORY] = "the driver cannot share GPU memory",
        [MSCC_TOO_FAR] = "they are further apart than MSCC_P2P_LEVEL allows",
        [MSCC_ACCESS_REFUSED] = "the driver refuses peer access",
        [MSCC_DATA_LOST] = "the driver grants peer access, but the data does not arrive",
    };
    return texts[obstacle];
}

static int nvlinks_to(const mscc_gpu_place *from, uint32_t bus_id) {
    int count = 0;
    for (uint32_t i = 0; i < MSCC_MIN_OF(from->nvlinks, (uint32_t)MSCC_MOST_NVLINKS); i++)
        count += from->nvlink_to[i] == bus_id;
    return count;
}

static bool has_nvlink(const mscc_gpu_place *one, const mscc_gpu_place *other) {
    return (nvlinks_to(one, MSCC_NVSWITCH) && nvlinks_to(other, MSCC_NVSWITCH)) ||
           (nvlinks_to(one, other->bus_id) && nvlinks_to(other, one->bus_id));
}

static mscc_p2p_level distance_of(const mscc_gpu_place *one, const mscc_gpu_place *other) {
    if (one->root_port == 0 || other->root_port == 0 || one->root_port == other->root_port)
        return MSCC_LEVEL_PXB;
    return one->socket == other->socket ? MSCC_LEVEL_PHB : MSCC_LEVEL_SYS;
}

/* Many CPUs forward peer traffic far more slowly than they serve memory, and worse the more GPUs
 * send it. So, much as in NCCL, only a lone pair goes through one by default. */
mscc_obstacle mscc_obstacle_between(const mscc_gpu_info *one, const mscc_gpu_info *other, int world,
                                    mscc_p2p_level level) {
    if (!one->has_virtual_memory || !other->has_virtual_memory) return MSCC_NO_VIRTUAL_MEMORY;
    if (mscc_is_same_gpu(one, other) || has_nvlink(&one->place, &other->place))
        return MSCC_NO_OBSTACLE;
    if (level == MSCC_LEVEL_AUTO) level = world == 2 ? MSCC_LEVEL_PHB : MSCC_LEVEL_PXB;
    return distance_of(&one->place, &other->place) <= level ? MSCC_NO_OBSTACLE : MSCC_TOO_FAR;
}

mscc_fabric mscc_fabric_between(const mscc_links *links, int rank, int peer) {
    const mscc_gpu_info *one = &links->gpus[rank], *other = &links->gpus[peer];
    if (links->obstacle[rank][peer] != MSCC_NO_OBSTACLE) return MSCC_HOST_MEMORY;
    if (mscc_is_same_gpu(one, other)) return MSCC_ONE_GPU;
    if (!has_nvlink(&one->place, &other->place)) return MSCC_PCIE;
    const int major = MSCC_MIN_OF(one->major, other->major);
    return major < 9 ? MSCC_NVLINK_3 : major == 9 ? MSCC_NVLINK_4 : MSCC_NVLINK_5;
}

uint32_t mscc_accessible_peers(const mscc_links *links, int rank) {
    uint32_t peers = 0;
    for (int peer = 0; peer < links->world; peer++)
        peers |= (uint32_t)(peer != rank && links->obstacle[rank][peer] == MSCC_NO_OBSTACLE)
                 << peer;
    return peers;
}

static bool has_two_sockets(const mscc_links *links) {
    const int half = links->world / 2;
    if (links->world % 2 != 0 || half < 2) return false;
    const int sockets[] = {links->gpus[0].place.socket, links->gpus[half].place.socket};
    for (int rank = 0; rank < links->world; rank++) {
        if (links->gpus[rank].place.socket != sockets[rank / half]) return false;
    }
    return sockets[0] != sockets[1] && !mscc_is_nvlink(mscc_fabric_between(links, 0, half));
}

mscc_topology mscc_topology_of_links(const mscc_links *links) {
    mscc_topology topology = {.fabric = MSCC_ONE_GPU,
                              .world = links->world,
                              .near_peers = links->world - 1,
                              .nvlinks = MSCC_MOST_NVLINKS,
                              .two_sockets = has_two_sockets(links)};
    for (int rank = 0; rank < links->world; rank++) {
        const mscc_gpu_place *place = &links->gpus[rank].place;
        int near_peers = 0, nvlinks = nvlinks_to(place, MSCC_NVSWITCH);
        for (int peer = 0; peer < links->world; peer++) {
            const mscc_fabric fabric = mscc_fabric_between(links, rank, peer);
            topology.fabric = MSCC_MAX_OF(topology.fabric, fabric);
            near_peers += mscc_is_nvlink(fabric);
            nvlinks += nvlinks_to(place, links->gpus[peer].place.bus_id);
        }
        topology.near_peers = MSCC_MIN_OF(topology.near_peers, near_peers);
        topology.nvlinks = MSCC_MIN_OF(topology.nvlinks, nvlinks);
        topology.mixed |= mscc_accessible_peers(links, rank) != 0;
    }
    topology.mixed &= topology.fabric == MSCC_HOST_MEMORY;
    if (topology.fabric < MSCC_PCIE) topology.near_peers = 0;
    return topology;
}
