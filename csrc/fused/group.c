/* Merges small collectives into one call of kernels/fused/group.h. */
#include "base/dtypes.h"
#include "base/system.h"
#include "comm/overlaps.h"
#include "fused/fused.h"
#include "select/selection.h"

static bool reduces(const mscc_grouped_call *call) {
    return mscc_operation_of(call->collective)->reduces;
}

static uint64_t bytes_of(const mscc_grouped_call *call) {
    return call->count * mscc_dtype_of(call->dtype)->size;
}

/* Packets are the faster way while sending them takes less time than an empty call. */
bool mscc_is_small_member(const mscc_select_context *context, const mscc_grouped_call *call) {
    const mscc_topology *topology = &context->topology;
    const mscc_algo_choice packets = {MSCC_ALGO_ONE_SHOT, MSCC_MOVE};
    if (topology->world > MSCC_GROUP_RANKS || topology->time_sliced ||
        mscc_room_of_member(call) > mscc_room_for_members(context))
        return false;
    if (reduces(call) &&
        (!mscc_is_plain_float(call->dtype) || mscc_scale_of(call->reduction, topology->world) == 0))
        return false;
    if (context->algorithm != MSCC_ALGO_AUTO) return context->algorithm == MSCC_ALGO_ONE_SHOT;
    return mscc_time_of(context, MSCC_OP_ALL_GATHER, packets, bytes_of(call)) <=
           2 * mscc_time_of(context, MSCC_OP_ALL_GATHER, packets, 0);
}

uint64_t mscc_room_of_member(const mscc_grouped_call *call) {
    return mscc_round_up(bytes_of(call), MSCC_GRAIN);
}

uint64_t mscc_room_for_members(const mscc_select_context *context) {
    return 2 * (uint64_t)context->layout.packet_slot;
}

mscc_range mscc_input_of(const mscc_comm *comm, const mscc_grouped_call *call) {
    const bool has_none = call->collective == MSCC_BROADCAST && comm->rank != call->root;
    const uint64_t blocks =
        call->collective == MSCC_REDUCE_SCATTER ? (uint64_t)comm->size : !has_none;
    return (mscc_range){(char *)call->input, blocks * bytes_of(call)};
}

mscc_range mscc_output_of(const mscc_comm *comm, const mscc_grouped_call *call) {
    const bool is_root = comm->rank == call->root;
    const bool has_none = call->collective == MSCC_BROADCAST
                              ? is_root && call->output == call->input
                              : call->collective == MSCC_REDUCE_TO_ROOT && !is_root;
    const uint64_t blocks = call->collective == MSCC_ALL_GATHER ? (uint64_t)comm->size : !has_none;
    return (mscc_range){call->output, blocks * bytes_of(call)};
}

bool mscc_are_dependent(const mscc_comm *comm, const mscc_grouped_call *one,
                        const mscc_grouped_call *other) {
    const mscc_range outputs[] = {mscc_output_of(comm, one), mscc_output_of(comm, other)};
    return mscc_overlap(outputs[0], outputs[1]) ||
           mscc_overlap(outputs[0], mscc_input_of(comm, other)) ||
           mscc_overlap(outputs[1], mscc_input_of(comm, one));
}

/* Whether a lane may write words that another has yet to read. It does not if whole blocks meet. */
static bool is_skewed(const mscc_comm *comm, const mscc_grouped_call *call) {
    const uintptr_t input = (uintptr_t)call->input, output = (uintptr_t)call->output;
    return mscc_overlap(mscc_input_of(comm, call), mscc_output_of(comm, call)) &&
           (input > output ? input - output : output - input) % bytes_of(call) != 0;
}

static mscc_group_member member_of(const mscc_comm *comm, const mscc_grouped_call *call,
                                   uint32_t start) {
    const uint32_t everyone = (1u << comm->size) - 1, root = 1u << call->root,
                   self = 1u << comm->rank;
    const bool has_input = mscc_input_of(comm, call).bytes != 0,
               has_output = mscc_output_of(comm, call).bytes != 0;
    const uint32_t receivers = call->collective == MSCC_REDUCE_TO_ROOT ? root : everyone;
    const uint32_t senders = call->collective == MSCC_BROADCAST ? root : everyone;
    return (mscc_group_member){
        .input = call->input,
        .output = call->output,
        .bytes = (uint32_t)bytes_of(call),
        .start = start,
        .receivers = (uint8_t)(has_input ? receivers & ~(has_output ? 0 : self) : 0),
        .senders = (uint8_t)(has_output ? senders : 0),
        .scatters = call->collective == MSCC_REDUCE_SCATTER,
        .gathers = call->collective == MSCC_ALL_GATHER,
        .sums = reduces(call),
        .is_mean = call->reduction == MSCC_AVG,
        .dtype = (uint8_t)call->dtype,
        .nan = mscc_dtype_of(call->dtype)->nan};
}

mscc_request mscc_merge_members(const mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                                mscc_group_table *table) {
    uint64_t checksum = 0, bytes = 0;
    uint32_t start = 0;
    table->count = (uint32_t)count;
    table->in_turn = false;
    for (const mscc_grouped_call *call = calls; call < calls + count; call++) {
        const uint64_t signature[] = {call->count,
                                      mscc_pack_kind((mscc_operation)call->collective, call->dtype,
                                                     call->reduction, call->root, false)};
        checksum = mscc_hash_more(checksum, signature, sizeof signature);
        bytes += bytes_of(call);
        table->member[call - calls] = member_of(comm, call, start);
        start += (uint32_t)mscc_room_of_member(call);
        table->in_turn |= is_skewed(comm, call);
        for (const mscc_grouped_call *earlier = calls; earlier < call && !table->in_turn; earlier++)
            table->in_turn = mscc_are_dependent(comm, earlier, call);
    }
    for (size_t i = count; i < MSCC_MOST_MEMBERS; i++)
        table->member[i] = (mscc_group_member){.start = UINT32_MAX};
    const uint64_t more = checksum % (1 << (MSCC_VARIANT_AT - MSCC_GROUP_BYTES_BITS));
    return (mscc_request){
        .operation = MSCC_OP_GROUP,
        .count = start,
        .steps = mscc_group_steps,
        .payload = table,
        .payload_bytes = sizeof *table,
        .fused = mscc_fused_signature(MSCC_OP_GROUP, MSCC_UINT8,
                                      bytes | more << MSCC_GROUP_BYTES_BITS, count, checksum)};
}

mscc_status mscc_group_steps(const mscc_runner *runner, const mscc_request *request) {
    const mscc_group_table *table = request->payload;
    mscc_call call;
    mscc_describe_call(runner->context, request, (mscc_algo_choice){MSCC_ALGO_ONE_SHOT, MSCC_MOVE},
                       &call);
    for (int peer = 0; peer < call.world; peer++)
        call.route[peer] = (mscc_route){.scratch = runner->context->scratch[peer]};
    call.own = call.route[call.rank];
    call.scale = mscc_scale_of(MSCC_AVG, call.world);
    call.packet_bytes = (uint32_t)request->count;
    mscc_cut_packets(runner->context, 1, &call);
    if (table->in_turn) {
        call.teams = 1;
        call.packet_tile = call.packet_bytes;
    }
    return runner->launch(runner->engine, mscc_grouped, &call, (void *)table);
}
