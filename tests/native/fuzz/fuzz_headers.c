/* What peers put in a rank's scratch: headers, signals and packets. The addresses in the header
 * of a direct call are not fuzzed: a peer that maps our memory is trusted. */
#include "comm/error_text.h"
#include "fuzz.h"
#include "kernels/entry/host.h"
#include "kernels/prims/team.h"
#include "select/tiling.h"

enum { WORLD = 3, MOST = 40 };

static mscc_state state;
static mscc_control control;

/* All of it has the flag of the first call. Headers agree, until `from` changes some packets. */
static void fill(input *from, const mscc_call *call) {
    mscc_ll_buffer *half = (mscc_ll_buffer *)(call->route[0].scratch + MSCC_DOORBELL_BYTES);
    mscc_packet *packets = (mscc_packet *)half;
    for (size_t i = 0; i < call->layout.ll_buffer_bytes / sizeof *packets; i++)
        packets[i] = mscc_pack(9, 1);
    for (int peer = 1; peer < WORLD; peer++) {
        const uint64_t said[] = {call->signature.kind, call->route[0].recv_bytes / sizeof(float)};
        for (int field = 0; field < 2; field++) {
            const mscc_ll16 pair = mscc_ll16_of(said[field], 1);
            memcpy(half->header[peer][field], &pair, sizeof pair);
        }
    }
    while (from->left != 0) {
        mscc_packet *packet =
            &packets[take_below(from, call->layout.ll_buffer_bytes / sizeof *packets)];
        take(from, packet, take_below(from, sizeof *packet + 1));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const mscc_operation operations[] = {MSCC_OP_ALL_REDUCE, MSCC_OP_ALL_TO_ALL};
    input from = {data, size};
    state.entered = state.left = state.failed = 0;
    control.status_block = (mscc_status_block){.abort = 1};
    mscc_select_context context = {
        .algorithm = (mscc_algo)take_below(&from, MSCC_ALGO_NVLS_PACKETS),
        .topology = {.fabric = MSCC_CPU_CACHES, .world = WORLD},
        .grid = {1, 1},
        .state = &state,
        .control = &control};
    mscc_request request = {.operation = operations[take_below(&from, 2)], .dtype = MSCC_FLOAT32};
    const size_t count = take_below(&from, MOST), bytes = count * sizeof(float);
    request.uneven = request.operation == MSCC_OP_ALL_TO_ALL;
    request.count = request.uneven ? 0 : count;
    char *buffers[WORLD];
    for (int rank = 0; rank < WORLD; rank++) {
        context.scratch[rank] = calloc(1, mscc_lay_out_scratch(&context, 1024, 1024));
        buffers[rank] = calloc(1, bytes + !bytes);
        request.send[rank] = request.recv[rank] =
            (mscc_range){buffers[request.uneven ? rank : 0], bytes};
    }
    mscc_tiler plan = mscc_tiler_begin(&context, &request);
    mscc_call call;
    CHECK(mscc_tiler_next(&plan, &call));
    fill(&from, &call);
    if (!mscc_host_run(&call, 0)) {
        CHECK(control.status_block.fault.kind != MSCC_FAULT_NONE &&
              control.status_block.fault.peer < WORLD);
        mscc_describe_fault(
            &(mscc_comm){.size = WORLD, .description = "", .members = (mscc_member[WORLD]){0}},
            &control.status_block.fault, MSCC_HOST);
    }
    for (int rank = 0; rank < WORLD; rank++) {
        free(context.scratch[rank]);
        free(buffers[rank]);
    }
    return 0;
}
