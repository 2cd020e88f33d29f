/* Counts the bytes that cross between ranks in each family, planned as for GPUs on NVLink. Prints a
 * line for each operation and family: its name, the family taken, the data in all and on the
 * busiest link, the same two according to the cost model, and the bytes of greetings and signals.
 *
 * usage: traffic RANKS BYTES_OF_A_BLOCK */
#include <stdatomic.h>

#include "base/system.h"
#include "check.h"
#include "control.h"
#include "core/planner.h"
#include "core/selection.h"
#include "kernels/host/run.h"

enum { TEAMS = 2, ROOT = 1, REF = 1 };

static int world;
static uint64_t bytes, arena_bytes;
static mscc_operation operation;
static _Thread_local int own_rank;

static struct rank {
    mscc_site site;
    char *memory; /* the arena, then `world` blocks to send and as many to receive */
    atomic_ulong sent, received;
} ranks[MSCC_MAX_RANKS];

static atomic_ulong control;

static bool is_control(uint64_t offset) {
    const uint64_t half = ranks[0].site.layout.half_bytes, in_halves = offset - MSCC_DOORBELL_BYTES;
    return in_halves < 2 * half && in_halves % half < sizeof(mscc_half);
}

void mscc_test_traffic(const void *at, uint64_t length, bool writes) {
    for (int owner = 0; owner < world; owner++) {
        const uint64_t offset = (uint64_t)at - (uint64_t)ranks[owner].memory;
        if (owner == own_rank || offset >= arena_bytes + 2 * (uint64_t)world * bytes) continue;
        if (is_control(offset)) {
            control += length;
        } else {
            ranks[writes ? own_rank : owner].sent += length;
            ranks[writes ? owner : own_rank].received += length;
        }
    }
}

static mscc_request request_of(int rank) {
    const mscc_operation_info *info = mscc_operation_of(operation);
    const bool gathers = operation == MSCC_OP_REDUCE || operation == MSCC_OP_GATHER;
    const bool spreads = operation == MSCC_OP_BROADCAST || operation == MSCC_OP_SCATTER;
    const bool one_input = operation != MSCC_OP_REDUCE_SCATTER && operation != MSCC_OP_SCATTER &&
                           operation != MSCC_OP_ALL_TO_ALL;
    mscc_request request = {.operation = operation,
                            .dtype = MSCC_UINT8,
                            .root = info->rooted ? ROOT : 0,
                            .uneven = operation == MSCC_OP_ALL_TO_ALL};
    request.count = request.uneven ? 0 : bytes;
    char *input = ranks[rank].memory + arena_bytes, *output = input + (uint64_t)world * bytes;
    for (int peer = 0; peer < world; peer++) {
        const uint64_t block = (uint64_t)peer * bytes;
        if (gathers ? peer == ROOT : !spreads || rank == ROOT)
            request.send[peer] = (mscc_range){input + (one_input ? 0 : block), bytes};
        if (gathers ? rank == ROOT : !spreads || peer == ROOT)
            request.recv[peer] = (mscc_range){output + (info->reduces ? 0 : block), bytes};
    }
    return request;
}

/* No team waits for another of its own rank, so one thread can run them in turn. */
static void *play(void *argument) {
    own_rank = (int)(intptr_t)argument;
    const mscc_request request = request_of(own_rank);
    mscc_planner plan = mscc_planner_begin(&ranks[own_rank].site, &request);
    for (mscc_call call; mscc_planner_next(&plan, &call);) {
        for (int peer = 0; peer < world; peer++)
            call.route[peer].send_ref = call.route[peer].recv_ref = REF;
        for (uint32_t team = 0; team < call.teams; team++) CHECK(mscc_host_run(&call, team));
    }
    return NULL;
}

static void count(mscc_preference algorithm) {
    static const char *const paths[] = {"one_shot", "two_shot", "direct", "staged"};
    mscc_site *site = &ranks[0].site;
    for (int path = 0; path < MSCC_PATHS; path++) site->state->calls[path] = 0;
    for (struct rank *rank = ranks; rank < ranks + world; rank++) {
        rank->site.algorithm = algorithm;
        rank->sent = rank->received = rank->site.latest.bytes = control = 0;
    }
    on_threads(world, play);
    uint64_t total = 0, busiest = 0;
    for (const struct rank *rank = ranks; rank < ranks + world; rank++) {
        total += rank->sent;
        busiest = MSCC_MAX_OF(busiest, MSCC_MAX_OF(rank->sent, rank->received));
    }
    int path = 0;
    while (site->state->calls[path] == 0) path++;
    const mscc_traffic model =
        mscc_model_traffic(world, operation, mscc_select(site, operation, bytes), (double)bytes);
    printf("%s %s %lu %lu %.0f %.0f %lu\n", mscc_operation_of(operation)->name, paths[path], total,
           busiest, model.total, model.busiest, control);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    world = (int)number_argument(argv, 1);
    bytes = number_argument(argv, 2);
    for (int rank = 0; rank < world; rank++) {
        mscc_site *site = &ranks[rank].site;
        *site = (mscc_site){.rank = rank,
                            .topology = {.fabric = MSCC_NVLINK, .world = world},
                            .grid = {TEAMS, TEAMS},
                            .may_map = true,
                            .state = calloc(1, sizeof(mscc_state)),
                            .control = control_with_mappings(),
                            .mappings = calloc(1, sizeof(mscc_mappings))};
        arena_bytes = mscc_site_lay_out(site, MSCC_GPU_INBOX_BYTES, 1 << 20);
        ranks[rank].memory = calloc(1, arena_bytes + 2 * (uint64_t)world * bytes);
    }
    for (int rank = 0; rank < world; rank++) {
        for (int peer = 0; peer < world; peer++) {
            ranks[rank].site.arena[peer] = ranks[peer].memory;
            (*ranks[rank].site.control->mappings)[REF][peer].ref = REF;
        }
    }
    for (operation = MSCC_OP_ALL_REDUCE; operation <= MSCC_OP_ALL_TO_ALL; operation++) {
        for (mscc_preference use = MSCC_USE_ONE_SHOT; use <= MSCC_USE_STAGED; use++) count(use);
    }
    return 0;
}
