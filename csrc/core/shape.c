#include "core/shape.h"

#include "kernels/team.h"

int mscc_work_of(const mscc_call *call) {
    const bool bulk = call->family == MSCC_BULK;
    if (call->posted && !bulk) return MSCC_ANY_WORK;
    if (!call->reduces) return MSCC_MOVES;
    const bool scales = call->reduction == MSCC_AVG || call->reduction == MSCC_PREMUL_SUM;
    const bool sums = bulk ? call->scale != 0 || scales : call->scale != 0 && !call->per_pair;
    return sums ? call->dtype : MSCC_ANY_WORK;
}

static bool is_full(const mscc_call *call) {
    const uint32_t both_ways = call->family == MSCC_BULK ? call->bulk_sends & call->bulk_recvs
                                                         : call->packet_sends & call->packet_recvs;
    return call->reduces && call->scale != 0 && !call->per_pair && both_ways == mscc_everyone(call);
}

bool mscc_shape_serves(mscc_shape shape, const mscc_call *call) {
    if (shape.work != MSCC_ANY_WORK && shape.work != mscc_work_of(call)) return false;
    if (shape.fit != MSCC_RAGGED && !call->regular) return false;
    return shape.fit == MSCC_FULL ? call->world == shape.ranks && is_full(call)
                                  : call->world <= shape.ranks;
}
