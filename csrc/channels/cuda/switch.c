/* Switch channels: memory that ranks bind to a multicast object. */
#include <stdlib.h>

#include "channels/objects.h"
#include "comm/arguments.h"
#include "engine/cuda/multicast.h"
#include "kernels/prims/team.h"

static mscc_status find_local_ranks(mscc_comm *comm, const int *ranks, int count,
                                    uint32_t *local_ranks) {
    MSCC_TRY(mscc_comm_check(comm));
    if (!ranks) return mscc_fail_null("ranks");
    for (int i = 0; i < count; i++) {
        MSCC_TRY(mscc_check_rank(comm, ranks[i], "a rank"));
        const int local_rank = comm->members[ranks[i]].local_rank;
        if (local_rank < 0) {
            return mscc_fail(MSCC_ERR_ARGUMENT,
                             "rank %d is on another node, which no switch reaches", ranks[i]);
        }
        *local_ranks |= 1u << local_rank;
    }
    if (*local_ranks >> comm->local_rank & 1 && __builtin_popcount(*local_ranks) == count)
        return MSCC_OK;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the ranks must include this one, and none twice");
}

/* With `made`, goes on to bind. */
static mscc_status check_and_bind(mscc_local_group group, int device, void *data, size_t bytes,
                                  mscc_multicast *made) {
    mscc_multicast trial = {0};
    if (device == MSCC_CPU) return mscc_fail(MSCC_ERR_UNSUPPORTED, "multicast needs a GPU");
    MSCC_TRY_GUARD(guard, device);
    group.gpu = guard.gpu;
    mscc_status status = mscc_multicast_open(&group, MSCC_MAX_RANKS * MSCC_VECTOR, &trial);
    mscc_multicast_release(&trial);
    if (status == MSCC_OK && made) status = mscc_multicast_bind(&group, data, bytes, made);
    return status;
}

mscc_status mscc_switch_check(mscc_comm *comm, const int *ranks, int count, int device) {
    mscc_local_group group = {.comm = comm};
    MSCC_TRY(find_local_ranks(comm, ranks, count, &group.local_ranks));
    return check_and_bind(group, device, NULL, 0, NULL);
}

mscc_status mscc_switch_bind(mscc_comm *comm, const int *ranks, int count, int device, void *data,
                             size_t bytes, mscc_switch_binding **out,
                             mscc_switch_channel *channel) {
    mscc_local_group group = {.comm = comm};
    MSCC_TRY(find_local_ranks(comm, ranks, count, &group.local_ranks));
    if (!out || !channel) return mscc_fail_null("binding or channel");
    mscc_switch_binding *binding = calloc(1, sizeof *binding);
    if (!binding) return mscc_fail_errno("bind memory");
    const mscc_status status = check_and_bind(group, device, data, bytes, &binding->multicast);
    if (status != MSCC_OK) {
        mscc_multicast_release(&binding->multicast);
        free(binding);
        return status;
    }
    binding->comm = MSCC_HOLD(comm);
    mscc_lock();
    if (group.local_ranks == mscc_all_local_ranks(comm)) {
        binding->number = ++comm->nvls_bindings.made;
        binding->next = comm->nvls_bindings.first;
        comm->nvls_bindings.first = binding;
    }
    mscc_unlock();
    *channel = binding->multicast.channel;
    *out = binding;
    return MSCC_OK;
}

void mscc_switch_unbind(mscc_switch_binding *binding) {
    if (!binding || binding->comm->inherited) return;
    mscc_lock();
    mscc_switch_binding **at = &binding->comm->nvls_bindings.first;
    while (*at && *at != binding) at = &(*at)->next;
    if (*at) *at = binding->next;
    mscc_unlock();
    mscc_gpu_drain(binding->multicast.device);
    mscc_multicast_release(&binding->multicast);
    mscc_comm_release(binding->comm);
    free(binding);
}
