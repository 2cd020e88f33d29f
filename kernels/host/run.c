#include "kernels/host/run.h"

#include "kernels/families.h"

bool mscc_host_run(const mscc_call *call, uint32_t index) {
    mscc_notes notes;
    mscc_team team = {.call = call, .notes = &notes, .index = index, .summing = -1};
    if (call->family == MSCC_BULK) {
        mscc_run_bulk(&team);
    } else {
        mscc_run_packets(&team);
    }
    return !team.failed;
}
