#include "kernels/host/run.h"

#include "kernels/families.h"

MSCC_FN mscc_team team_of(const mscc_call *call, mscc_notes *notes, uint32_t index) {
    return (mscc_team){.call = call,
                       .notes = notes,
                       .shape = {MSCC_ANY_WORK, MSCC_MAX_RANKS, false},
                       .index = index};
}

bool mscc_host_run(const mscc_call *call, uint32_t index) {
    mscc_notes notes;
    mscc_team team = team_of(call, &notes, index);
    if (call->family == MSCC_BULK) {
        mscc_run_bulk(&team);
    } else {
        mscc_run_packets(&team);
    }
    return !team.failed;
}

void mscc_host_arrive(const mscc_call *call, const mscc_gates *gates, uint32_t index) {
    mscc_notes notes;
    mscc_team team = team_of(call, &notes, index);
    mscc_run_arrival(&team, gates);
}
