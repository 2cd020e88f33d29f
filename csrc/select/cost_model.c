#include "select/cost_model.h"

#include "base/system.h"

/* Times are in nanoseconds and rates in bytes a nanosecond, one way. The rows for CPU caches, one
 * GPU and host memory (PCIe 5) are measured. The others are estimates: about four fifths of the
 * nominal rate of NVLink, or of sixteen lanes of PCIe 4, and less for packets, which are small
 * writes. */
static const struct fabric {
    const char *name;
    double launch;                 /* what a call costs before it deals with any peer */
    double trip, per_peer;         /* from a store to the last peer's seeing it */
    double packets, reads, writes; /* the rates of a GPU's links together, or of its cache */
    int nvlinks;                   /* that those rates are for */
    uint32_t blocks; /* twice what keeps them busy, since a block also spends time in barriers */
} fabrics[MSCC_FABRICS] = {
    [MSCC_CPU_CACHES] = {"shared memory", 200, 150, 50, 1, 8, 8, 0, MSCC_MAX_TEAMS},
    [MSCC_ONE_GPU] = {"one GPU", 1100, 750, 200, 1800, 4000, 4000, 0, MSCC_MAX_TEAMS},
    [MSCC_NVLINK_5] = {"NVLink 5", 1500, 1500, 100, 564, 720, 720, 18, 64},
    [MSCC_NVLINK_4] = {"NVLink 4", 1500, 1500, 100, 282, 368, 368, 18, 32},
    [MSCC_NVLINK_3] = {"NVLink 3", 2000, 1700, 100, 176, 240, 240, 12, 32},
    [MSCC_PCIE] = {"PCIe", 1500, 2500, 200, 12, 14, 24, 0, 8},
    [MSCC_HOST_MEMORY] = {"host memory", 1200, 2500, 300, 24, 34, 41, 0, 16},
};

/* Where ranks are time-sliced: a slice that a spinning kernel keeps, and one that is yielded at a
 * stream barrier. */
static const double whole_slice = 2.2e6, short_slice = 1.5e5;

const char *mscc_fabric_name(mscc_fabric fabric) {
    return fabrics[fabric].name;
}

uint32_t mscc_model_blocks(mscc_fabric fabric) {
    return fabrics[fabric].blocks;
}

static mscc_traffic traffic_in_halves(int world, mscc_operation operation, double bytes) {
    const double peers = world - 1;
    if (operation == MSCC_OP_ALL_GATHER)
        return (mscc_traffic){world * peers * bytes, peers * bytes, world * bytes / 2};
    return (mscc_traffic){(2 * peers + 1) * bytes, 2 * bytes, 2 * bytes}; /* of 16-bit floats */
}

mscc_traffic mscc_model_traffic(int world, mscc_operation operation, mscc_algo_choice choice,
                                double bytes) {
    if (mscc_algos[choice.algo].traits & MSCC_IN_HALVES)
        return traffic_in_halves(world, operation, bytes);
    const double peers = world - 1, each = mscc_is_ll(choice) ? 2 * bytes : bytes;
    const double slices = peers * each / world; /* all but one */
    mscc_traffic traffic = {2 * peers * each, 2 * slices, 0};
    if (choice.pattern != MSCC_RSAG || operation == MSCC_OP_ALL_GATHER) {
        const double senders = mscc_operation_of(operation)->rooted ? 1 : world;
        traffic = (mscc_traffic){senders * peers * each, peers * each, 0};
    } else if (operation == MSCC_OP_BROADCAST) {
        traffic = (mscc_traffic){peers * each, each, 0};
    } else if (operation == MSCC_OP_REDUCE) {
        traffic.total = peers * each + slices;
    }
    if (world > 1) traffic.across = traffic.total * world / (4 * peers);
    return traffic;
}

/* A lone team reads host memory at a fraction of the link's rate. */
bool mscc_starts_early(const mscc_topology *topology, mscc_algo_choice choice, double bytes) {
    enum { MOST_BYTES_READ = 96 << 10 };
    return mscc_is_all_via_host(topology) && choice.algo == MSCC_ALGO_STAGED &&
           choice.pattern != MSCC_RSAG && bytes * (topology->world - 1) <= MOST_BYTES_READ;
}

/* A SIMPLE call that writes over a link also waits for that. Starting early saves a GPU a trip, and
 * the host half of them, except in RSAG, which fetches two tiles. On host memory the step in which
 * RSAG collects takes a trip of its own. */
static double trips_of(const mscc_topology *topology, mscc_algo_choice choice, double bytes) {
    const double trips = mscc_algos[choice.algo].trips;
    const bool rsag = choice.pattern == MSCC_RSAG;
    if (mscc_is_ll(choice)) return trips;
    if (topology->fabric == MSCC_CPU_CACHES) return rsag ? trips : trips / 2;
    if (mscc_starts_early(topology, choice, bytes)) return trips - 1;
    if (rsag && mscc_is_all_via_host(topology)) return trips + 1.5;
    const bool only_reads = !rsag && mscc_algos[choice.algo].traits & MSCC_READS_PEERS &&
                            topology->fabric != MSCC_HOST_MEMORY;
    return only_reads ? trips : trips + 0.5;
}

static double rate_of(const mscc_topology *topology, mscc_algo_choice choice) {
    const struct fabric *fabric = &fabrics[topology->fabric];
    const double rate = mscc_is_ll(choice)                                  ? fabric->packets
                        : mscc_algos[choice.algo].traits & MSCC_READS_PEERS ? fabric->reads
                                                                            : fabric->writes;
    const bool has_fewer = topology->nvlinks != 0 && topology->nvlinks < fabric->nvlinks;
    return has_fewer ? rate * topology->nvlinks / fabric->nvlinks : rate;
}

/* The bytes that set a call's pace. */
static double crossing_of(const mscc_topology *topology, mscc_operation operation,
                          mscc_algo_choice choice, double bytes) {
    const int world = topology->world;
    const mscc_traffic traffic = mscc_model_traffic(world, operation, choice, bytes);
    double crossing = traffic.busiest;
    /* A core's own bytes cost it half as much as a peer's, and RSAG leaves it a slice of them. */
    if (topology->fabric == MSCC_CPU_CACHES)
        crossing += bytes / 2 / (choice.pattern == MSCC_RSAG ? world : 1);
    if (mscc_is_all_via_host(topology) && operation == MSCC_OP_BROADCAST && !mscc_is_ll(choice))
        crossing = bytes; /* the root writes it once */
    if (mscc_is_all_via_host(topology) && choice.pattern == MSCC_REDUCE && !mscc_is_ll(choice))
        crossing *= 1.25; /* its writes and reads take turns: see mscc_copy_both_ways */
    if (topology->near_peers != 0) crossing *= 1 - (double)topology->near_peers / (world - 1);
    crossing *= MSCC_MAX_OF(topology->ranks_per_gpu, 1);
    return topology->two_sockets ? MSCC_MAX_OF(crossing, traffic.across) : crossing;
}

static double waits_of(const mscc_topology *topology, double trips) {
    const struct fabric *fabric = &fabrics[topology->fabric];
    if (!topology->time_sliced)
        return trips * (fabric->trip + (topology->world - 1) * fabric->per_peer);
    return (MSCC_MAX_OF(topology->ranks_per_gpu, 1) - 1) *
           (short_slice + (trips - 1) * whole_slice);
}

double mscc_model_nanoseconds(const mscc_topology *topology, mscc_operation operation,
                              mscc_algo_choice choice, double bytes, double kernels) {
    const double waits = waits_of(topology, trips_of(topology, choice, bytes));
    return kernels * (fabrics[topology->fabric].launch + waits) +
           crossing_of(topology, operation, choice, bytes) / rate_of(topology, choice);
}

/* Eight H100s are reported to reach 480 GB/s of bus bandwidth so, and 370 otherwise. The copies to
 * and from the switch's scratch take about two trips more. */
double mscc_model_switch_nanoseconds(const mscc_topology *topology, double bytes) {
    const mscc_algo_choice choice = {MSCC_ALGO_NVLS_COPY, MSCC_RSAG};
    return fabrics[topology->fabric].launch +
           waits_of(topology, trips_of(topology, choice, bytes) + 2) +
           (bytes + bytes / topology->world) / (0.84 * rate_of(topology, choice));
}
