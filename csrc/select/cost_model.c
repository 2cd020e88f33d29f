#include "select/cost_model.h"

#include "base/system.h"

/* Times are in nanoseconds and rates in bytes a nanosecond. The first two rows are measured. The
 * others are estimates: about four fifths of the nominal rate of fourth-generation NVLink (450 each
 * way) and of sixteen lanes of PCIe 4 (32), and less for packets, which are small writes. */
static const struct {
    double launch;          /* what a call costs before it deals with any peer */
    double trip, per_peer;  /* from a store to the last peer's seeing it */
    double packets, simple; /* of one link, or of the whole GPU */
    double block;           /* what one block can keep moving over a link */
} fabrics[] = {
    [MSCC_CPU_CACHES] = {200, 150, 50, 1, 8, 0},
    [MSCC_ONE_GPU] = {1100, 750, 200, 1800, 4000, 0},
    [MSCC_NVLINK] = {1500, 1500, 100, 300, 368, 23},
    [MSCC_PCIE] = {1500, 2500, 200, 12, 24, 6},
};

/* Where ranks are time-sliced: a slice that a spinning kernel keeps, and one that is yielded at a
 * stream barrier. */
static const double whole_slice = 2.2e6, short_slice = 1.5e5;

const char *mscc_fabric_name(mscc_fabric fabric) {
    static const char *const names[] = {[MSCC_CPU_CACHES] = "shared memory",
                                        [MSCC_ONE_GPU] = "one GPU",
                                        [MSCC_NVLINK] = "NVLink",
                                        [MSCC_PCIE] = "PCIe"};
    return names[fabric];
}

mscc_traffic mscc_model_traffic(int world, mscc_operation operation, mscc_algo_choice choice,
                                double bytes) {
    const double peers = world - 1, each = mscc_is_ll(choice) ? 2 * bytes : bytes;
    const double slices = peers * each / world; /* all but one */
    if (choice.pattern != MSCC_RSAG) {
        const double senders = mscc_operation_of(operation)->rooted ? 1 : world;
        return (mscc_traffic){senders * peers * each, peers * each};
    }
    if (operation == MSCC_OP_BROADCAST) return (mscc_traffic){peers * each, each};
    if (operation == MSCC_OP_REDUCE) return (mscc_traffic){peers * each + slices, 2 * slices};
    return (mscc_traffic){2 * peers * each, 2 * slices};
}

/* With SIMPLE, RSAG also waits for its writes. The host sends its first tile with the header, which
 * saves it half of the trips, except in RSAG, where it fetches two tiles. */
static double trips_of(mscc_fabric fabric, mscc_algo_choice choice) {
    const double trips = mscc_algos[choice.algo].trips;
    const bool rsag = choice.pattern == MSCC_RSAG;
    if (mscc_is_ll(choice)) return trips;
    if (fabric == MSCC_CPU_CACHES) return rsag ? trips : trips / 2;
    return rsag ? trips + 0.5 : trips;
}

double mscc_model_nanoseconds(const mscc_topology *topology, mscc_operation operation,
                              mscc_algo_choice choice, double bytes, double kernels) {
    const __typeof__(fabrics[0]) *fabric = &fabrics[topology->fabric];
    const double ranks_per_gpu = MSCC_MAX_OF(topology->ranks_per_gpu, 1);
    const double trips = trips_of(topology->fabric, choice);
    double waits = trips * (fabric->trip + (topology->world - 1) * fabric->per_peer);
    if (topology->time_sliced)
        waits = (ranks_per_gpu - 1) * (short_slice + (trips - 1) * whole_slice);
    const mscc_traffic traffic = mscc_model_traffic(topology->world, operation, choice, bytes);
    double crossing = traffic.busiest * ranks_per_gpu;
    /* A core's own bytes cost it half as much as a peer's, and RSAG leaves it a slice of them. */
    if (topology->fabric == MSCC_CPU_CACHES) {
        crossing += bytes / 2 / (choice.pattern == MSCC_RSAG ? topology->world : 1);
    }
    return kernels * (fabric->launch + waits) +
           crossing / (mscc_is_ll(choice) ? fabric->packets : fabric->simple);
}

/* Twice what it takes, since a block spends part of its time in barriers. */
uint32_t mscc_model_blocks(mscc_fabric fabric) {
    if (fabrics[fabric].block == 0) return MSCC_MAX_TEAMS;
    return (uint32_t)(2 * fabrics[fabric].simple / fabrics[fabric].block);
}
