#include "core/grid.h"

#include <string.h>

#include "base/system.h"
#include "kernels/call.h"

enum { BLOCKS_ON_OWN_GPU = 32 }; /* enough to fill NVLink; the rest is for the user's kernels */

/* Ranks outside this group may not have chosen their GPUs yet, so they are taken to be spread as
 * the group's are, or else evenly. */
int mscc_sharers_of(const mscc_gpu_card cards[], int world, int rank) {
    const mscc_gpu_card *card = &cards[rank];
    const uint64_t job = (uint64_t)MSCC_MAX_OF(card->job_size, world);
    uint64_t in_group = 0;
    for (int peer = 0; peer < world; peer++) {
        in_group += memcmp(cards[peer].uuid, card->uuid, sizeof card->uuid) == 0;
    }
    if (in_group > 1) return (int)mscc_divide_up(in_group * job, (uint64_t)world);
    return card->visible_gpus > 1 ? (int)mscc_divide_up(job, (uint64_t)card->visible_gpus) : 1;
}

/* Blocks that wait for each other must all be resident. A kernel takes at most half of its rank's
 * share, so that a second group and a pending receive fit beside it. */
uint32_t mscc_agree_on_blocks(const mscc_gpu_card cards[], int world, int64_t setting) {
    int64_t blocks = setting != 0 ? setting : MSCC_MAX_TEAMS;
    for (int rank = 0; rank < world; rank++) {
        const int sharers = mscc_sharers_of(cards, world, rank);
        blocks = MSCC_MIN_OF(blocks, cards[rank].resident_blocks / sharers / 2);
        if (sharers == 1 && setting == 0) blocks = MSCC_MIN_OF(blocks, BLOCKS_ON_OWN_GPU);
    }
    return (uint32_t)MSCC_MAX_OF(blocks, 1);
}
