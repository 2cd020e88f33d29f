#include "core/model.h"

#include "base/system.h"

/* Times are in nanoseconds and rates in bytes a nanosecond. The first two rows are measured. The
 * others are estimates: about four fifths of the nominal rate of fourth-generation NVLink (450 each
 * way) and of sixteen lanes of PCIe 4 (32), and less for packets, which are small writes. */
static const struct {
    double launch;         /* what a call costs before it deals with any peer */
    double trip, per_peer; /* from a store to the last peer's seeing it */
    double packets, bulk;  /* of one link, or of the whole GPU */
    double block;          /* what one block can keep moving over a link */
} fabrics[] = {
    [MSCC_CPU_CACHES] = {200, 150, 50, 1, 8, 0},
    [MSCC_ONE_GPU] = {1100, 750, 200, 1800, 4000, 0},
    [MSCC_NVLINK] = {1500, 1500, 100, 300, 368, 23},
    [MSCC_PCIE] = {1500, 2500, 200, 12, 24, 6},
};

/* Where ranks take turns: a turn that a spinning kernel keeps, and one given up at a gate. */
static const double whole_turn = 2.2e6, short_turn = 1.5e5;

const char *mscc_fabric_name(mscc_fabric fabric) {
    static const char *const names[] = {[MSCC_CPU_CACHES] = "shared memory",
                                        [MSCC_ONE_GPU] = "one GPU",
                                        [MSCC_NVLINK] = "NVLink",
                                        [MSCC_PCIE] = "PCIe"};
    return names[fabric];
}

mscc_traffic mscc_model_traffic(int world, mscc_operation operation, mscc_method method,
                                double bytes) {
    const double peers = world - 1, each = method.family == MSCC_BULK ? bytes : 2 * bytes;
    const double slices = peers * each / world; /* all but one */
    if (method.pattern != MSCC_RELAY || operation == MSCC_OP_ALL_GATHER) {
        const double senders = mscc_operation_of(operation)->rooted ? 1 : world;
        return (mscc_traffic){senders * peers * each, peers * each};
    }
    if (operation == MSCC_OP_BROADCAST) return (mscc_traffic){peers * each, each};
    if (operation == MSCC_OP_REDUCE) return (mscc_traffic){peers * each + slices, 2 * slices};
    return (mscc_traffic){2 * peers * each, 2 * slices};
}

/* A GPU's bulk call greets, reads, and meets, and a relay first waits for its writes. Within one
 * GPU most of a trip is the instructions before it, which a second shot does not repeat, unless as
 * in a broadcast it has to wait for a root's. The host's first tile goes with the greeting, but is
 * fetched only after it, and a relay does that twice. */
static double trips_of(mscc_fabric fabric, mscc_operation operation, mscc_method method) {
    const bool relay = method.pattern == MSCC_RELAY;
    if (method.family == MSCC_ONE_SHOT) return 1;
    if (method.family == MSCC_TWO_SHOT && fabric != MSCC_ONE_GPU) return 2;
    if (method.family == MSCC_TWO_SHOT) return operation == MSCC_OP_BROADCAST ? 2.5 : 1.4;
    if (fabric == MSCC_CPU_CACHES) return relay ? 3 : 1.5;
    return relay ? 3.5 : 3;
}

/* Within one GPU, ranks that fetch the same block each read it from memory, once their outputs have
 * pushed it out of the cache. A relay reads it once. */
static bool reads_again(const mscc_topology *topology, mscc_operation operation, mscc_method method,
                        double bytes) {
    return topology->fabric == MSCC_ONE_GPU && operation == MSCC_OP_ALL_GATHER &&
           method.family == MSCC_BULK && method.pattern == MSCC_MOVE &&
           bytes * topology->world * topology->world > topology->cache_bytes;
}

/* A root's own blocks reach about twice their share of a GPU's rate. That does not hold back a
 * scatter in bulk, whose receivers do the copying. */
static double crossing_one_gpu(const mscc_topology *topology, mscc_operation operation,
                               mscc_method method, mscc_traffic traffic) {
    if (operation == MSCC_OP_SCATTER && method.family == MSCC_BULK) return traffic.total;
    return MSCC_MAX_OF(traffic.total, traffic.busiest * topology->world / 2);
}

double mscc_model_nanoseconds(const mscc_topology *topology, mscc_operation operation,
                              mscc_method method, double bytes, double kernels) {
    const __typeof__(fabrics[0]) *fabric = &fabrics[topology->fabric];
    const double sharers = MSCC_MAX_OF(topology->sharers, 1);
    const double trips = trips_of(topology->fabric, operation, method);
    double waits = trips * (fabric->trip + (topology->world - 1) * fabric->per_peer);
    if (topology->in_turns) waits = (sharers - 1) * (short_turn + (trips - 1) * whole_turn);
    const mscc_traffic traffic = mscc_model_traffic(topology->world, operation, method, bytes);
    double crossing = topology->fabric == MSCC_ONE_GPU
                          ? crossing_one_gpu(topology, operation, method, traffic)
                          : traffic.busiest * sharers;
    /* A core's own bytes cost it half as much as a peer's, and a relay leaves it a slice of them.
     */
    if (topology->fabric == MSCC_CPU_CACHES) {
        crossing += bytes / 2 / (method.pattern == MSCC_RELAY ? topology->world : 1);
    }
    if (reads_again(topology, operation, method, bytes))
        crossing *= 2.0 * topology->world / (topology->world + 1);
    return kernels * (fabric->launch + waits) +
           crossing / (method.family == MSCC_BULK ? fabric->bulk : fabric->packets);
}

/* Twice what it takes, since a block spends part of its time in meetings. */
uint32_t mscc_model_blocks(mscc_fabric fabric) {
    if (fabrics[fabric].block == 0) return MSCC_MAX_TEAMS;
    return (uint32_t)(2 * fabrics[fabric].bulk / fabrics[fabric].block);
}
