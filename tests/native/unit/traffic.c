/* Counts the bytes that cross between ranks in each algorithm, tiled as for GPUs on NVLink. Prints
 * a line for each operation and algorithm: its name, the algorithm taken, the data in all and on
 * the busiest link, the same two according to the cost model, the bytes of headers and signals, and
 * those of the data that were read from peers.
 *
 * usage: traffic RANKS BYTES_OF_A_BLOCK */
#include <stdatomic.h>

#include "base/system.h"
#include "check.h"
#include "control.h"
#include "kernels/entry/host.h"
#include "select/selection.h"
#include "select/tiling.h"

enum { TEAMS = 2, ROOT = 1, REF = 1 };

static int world;
static uint64_t bytes, scratch_bytes;
static mscc_operation operation;
static _Thread_local int own_rank;

static struct rank {
    mscc_select_context context;
    char *memory; /* the scratch, then `world` blocks to send and as many to receive */
    atomic_ulong sent, received;
} ranks[MSCC_MAX_RANKS];

static atomic_ulong control, fetched;

static bool is_control(uint64_t offset) {
    const uint64_t half = ranks[0].context.layout.ll_buffer_bytes,
                   in_halves = offset - MSCC_DOORBELL_BYTES;
    return in_halves < 2 * half && in_halves % half < sizeof(mscc_ll_buffer);
}

void mscc_test_traffic(const void *at, uint64_t length, bool writes) {
    for (int owner = 0; owner < world; owner++) {
        const uint64_t offset = (uint64_t)at - (uint64_t)ranks[owner].memory;
        if (owner == own_rank || offset >= scratch_bytes + 2 * (uint64_t)world * bytes) continue;
        if (is_control(offset)) {
            control += length;
        } else {
            fetched += writes ? 0 : length;
            ranks[writes ? own_rank : owner].sent += length;
            ranks[writes ? owner : own_rank].received += length;
        }
    }
}

void mscc_test_word_traffic(const void *at, bool writes) {
    mscc_test_traffic(at, sizeof(uint64_t), writes);
}

static mscc_request request_of(int rank) {
    const mscc_operation_info *info = mscc_operation_of(operation);
    const bool gathers = operation == MSCC_OP_REDUCE || operation == MSCC_OP_GATHER;
    const bool spreads = operation == MSCC_OP_BROADCAST || operation == MSCC_OP_SCATTER;
    const bool one_input = operation != MSCC_OP_REDUCE_SCATTER && operation != MSCC_OP_SCATTER &&
                           operation != MSCC_OP_ALL_TO_ALL;
    mscc_request request = {.operation = operation,
                            .dtype = MSCC_BFLOAT16,
                            .root = info->rooted ? ROOT : 0,
                            .uneven = operation == MSCC_OP_ALL_TO_ALL};
    request.count = request.uneven ? 0 : bytes / 2;
    char *input = ranks[rank].memory + scratch_bytes, *output = input + (uint64_t)world * bytes;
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
    mscc_tiler plan = mscc_tiler_begin(&ranks[own_rank].context, &request);
    for (mscc_call call; mscc_tiler_next(&plan, &call);) {
        for (int peer = 0; peer < world; peer++)
            call.route[peer].send_ref = call.route[peer].recv_ref = REF;
        for (uint32_t team = 0; team < call.teams; team++) CHECK(mscc_host_run(&call, team));
    }
    return NULL;
}

static void count(mscc_algo algorithm) {
    mscc_select_context *context = &ranks[0].context;
    for (int algo = 0; algo < MSCC_ALGOS; algo++) context->state->calls[algo] = 0;
    for (struct rank *rank = ranks; rank < ranks + world; rank++) {
        rank->context.algorithm = algorithm;
        rank->sent = rank->received = rank->context.latest.bytes = control = fetched = 0;
    }
    on_threads(world, play);
    uint64_t total = 0, busiest = 0;
    for (const struct rank *rank = ranks; rank < ranks + world; rank++) {
        total += rank->sent;
        busiest = MSCC_MAX_OF(busiest, MSCC_MAX_OF(rank->sent, rank->received));
    }
    int algo = 0;
    while (context->state->calls[algo] == 0) algo++;
    const mscc_traffic model =
        mscc_model_traffic(world, operation, mscc_select(context, operation, bytes), (double)bytes);
    printf("%s %s %lu %lu %.0f %.0f %lu %lu\n", mscc_operation_of(operation)->name,
           mscc_algos[algo].name, total, busiest, model.total, model.busiest, control, fetched);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    world = (int)number_argument(argv, 1);
    bytes = number_argument(argv, 2);
    for (int rank = 0; rank < world; rank++) {
        mscc_select_context *context = &ranks[rank].context;
        *context = (mscc_select_context){.rank = rank,
                                         .topology = {.fabric = MSCC_NVLINK_4, .world = world},
                                         .grid = {TEAMS, TEAMS},
                                         .may_map = true,
                                         .state = calloc(1, sizeof(mscc_state)),
                                         .control = control_with_mappings(),
                                         .mappings = calloc(1, sizeof(mscc_mappings))};
        scratch_bytes = mscc_lay_out_scratch(context, MSCC_GPU_LL_SLOT_BYTES, 1 << 20);
        ranks[rank].memory = calloc(1, scratch_bytes + 2 * (uint64_t)world * bytes);
    }
    for (int rank = 0; rank < world; rank++) {
        for (int peer = 0; peer < world; peer++) {
            ranks[rank].context.scratch[peer] = ranks[peer].memory;
            (*ranks[rank].context.control->mappings)[REF][peer].ref = REF;
        }
    }
    for (operation = MSCC_OP_ALL_REDUCE; operation <= MSCC_OP_ALL_TO_ALL; operation++) {
        MSCC_FOR_ALGORITHMS (algo) count(algo);
    }
    return 0;
}
