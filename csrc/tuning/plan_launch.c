#include "tuning/plan_launch.h"

#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "internode/hierarchical.h"
#include "internode/internode.h"
#include "kernels/prims/team.h"
#include "select/selection.h"

_Static_assert(sizeof(mscc_plan_call) <= 4096, "a kernel's arguments are limited");

enum { LEAST_TILE = 4 << 10, COPIES_OVER_NODES = 4 };

mscc_node_sizes mscc_node_sizes_of(const mscc_comm *comm) {
    mscc_node_sizes sizes = {.ranks = comm->size};
    if (comm->size > MSCC_PLAN_RANKS) return sizes;
    sizes.nodes = comm->internode ? comm->internode->nodes.count : 1;
    for (int node = 0; node < sizes.nodes; node++)
        sizes.of[node] =
            (uint8_t)(comm->internode ? mscc_ranks_on(&comm->internode->nodes, node) : comm->size);
    return sizes;
}

bool mscc_has_node_sizes(const mscc_comm *comm, const mscc_node_sizes *sizes) {
    const mscc_node_sizes own = mscc_node_sizes_of(comm);
    return memcmp(&own, sizes, sizeof own) == 0;
}

const char *mscc_plan_objection(const mscc_schedule *schedule, const mscc_request *request) {
    if (request->reduction == MSCC_PREMUL_SUM) return "cannot be given the factor of a PREMUL_SUM";
    if (request->reduction == MSCC_AVG && !schedule->reduces_at_once &&
        mscc_is_widened(request->dtype))
        return "keeps partial sums, which could overflow in an AVG of this dtype";
    return NULL;
}

/* ---- Room ------------------------------------------------------------------------------------ */

/* What the ranks can all count on. */
typedef struct room {
    uint64_t scratch, packets, port; /* bytes */
    uint32_t copies;
    bool alone; /* a copy has one team in place of the plan's */
} room;

static mscc_status measure(const mscc_plan_runner *runner, const mscc_request *request, room *out) {
    const mscc_select_context *context = runner->context;
    const mscc_schedule *schedule = request->schedule;
    const bool on_host = context->topology.fabric == MSCC_CPU_CACHES;
    const uint32_t teams = (uint32_t)schedule->teams;
    /* Not the early sets of staging slots, which are written before the headers. */
    const uint64_t staging = 2ull * context->grid.most * (uint64_t)context->topology.world *
                             context->layout.staging_slot;
    const bool only_words = mscc_schedule_needs(schedule) == MSCC_HAS_WORDS;
    const uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size;
    const mscc_algo_choice like = {
        MSCC_ALGO_PLAN, request->operation == MSCC_OP_ALL_REDUCE ? MSCC_RSAG : MSCC_MOVE};
    uint32_t blocks = only_words ? context->grid.waiting
                      : request->blocks != 0
                          ? context->grid.most
                          : mscc_simple_teams(context, request->operation, like, bytes);
    *out = (room){.scratch = staging,
                  .packets = 2 * (on_host ? MSCC_HOST_LL_SLOT_BYTES : MSCC_GPU_LL_SLOT_BYTES) -
                             2 * MSCC_MAX_RANKS * MSCC_GRAIN};
    if (runner->net) {
        const mscc_settings *settings = &runner->comm->settings;
        out->scratch = on_host ? (256u << 10) * MSCC_MIN_OF(runner->net->nodes->rails, 2)
                               : MSCC_MIN_OF(1 << 20, settings->staging_bytes / 4);
        out->port = runner->net->layout.plans_bytes;
        blocks = settings->max_blocks != 0 ? (uint32_t)settings->max_blocks : COPIES_OVER_NODES;
        blocks = on_host ? 1 : MSCC_MIN_OF(blocks, (uint32_t)COPIES_OVER_NODES);
    }
    if (request->blocks != 0) blocks = MSCC_MIN_OF(blocks, request->blocks);
    out->alone = runner->net || blocks < teams;
    out->copies =
        MSCC_MIN_OF(out->alone ? blocks : blocks / teams, MSCC_MAX_TEAMS / (teams * teams));
    if (!runner->net) return MSCC_OK;
    out->copies = MSCC_MIN_OF(
        out->copies, MSCC_WORDS_OF_PLANS / (teams * teams * (uint32_t)schedule->sizes.ranks));
    if (out->scratch <= staging) return MSCC_OK;
    return mscc_fail(MSCC_ERR_CUDA, "too many ranks share this GPU for a plan over several nodes");
}

/* What each of `count` chunks gets of `bytes`. */
static uint32_t share_of(uint64_t bytes, uint64_t count) {
    const uint64_t share = count == 0 ? 1u << 30 : bytes / count;
    const uint64_t unit = share >= MSCC_ROUND ? MSCC_ROUND : MSCC_GRAIN;
    return (uint32_t)(share / unit * unit);
}

/* Returns the longest tile. */
static uint64_t share_out(const mscc_schedule *schedule, room space, uint64_t copies,
                          mscc_plan_call *plan) {
    const uint64_t sets = copies * (uint64_t)schedule->sets;
    plan->slot = share_of(space.scratch, sets * (uint64_t)schedule->counts[MSCC_SCRATCH]);
    plan->net.slot = share_of(space.port, sets * (uint64_t)schedule->counts[MSCC_PORT]);
    return MSCC_MIN_OF(plan->slot, plan->net.slot);
}

/* As the tiler cuts SIMPLE and LL routes. Returns how many copies have a tile. */
static uint64_t cut(const mscc_schedule *schedule, room space, mscc_plan_call *plan) {
    const bool has_packets = schedule->counts[MSCC_PACKETS] != 0;
    const uint64_t single_word =
        MSCC_SINGLE_WORD_TILE / (plan->call.world > 4 && !space.port ? 2u : 1u);
    const uint64_t wanted = mscc_divide_up(plan->chunk, has_packets ? single_word : LEAST_TILE);
    uint64_t copies = MSCC_MIN_OF(MSCC_MAX_OF(wanted, 1u), space.copies);
    if (has_packets && copies * share_out(schedule, space, copies, plan) < plan->chunk)
        copies = space.copies; /* which a piece is made to fit */
    const uint64_t longest = share_out(schedule, space, copies, plan);
    if (longest == 0) __builtin_unreachable(); /* the least room holds one copy of any plan */
    const uint64_t passes = MSCC_MAX_OF(mscc_divide_up(plan->chunk, copies * longest), 1u);
    const uint64_t even = MSCC_MAX_OF(mscc_divide_up(plan->chunk, copies * passes), 1u);
    plan->call.tile =
        (uint32_t)MSCC_MIN_OF(longest, mscc_round_up(even, passes > 1 ? MSCC_ROW : MSCC_GRAIN));
    plan->call.stride = copies * plan->call.tile;
    return MSCC_MAX_OF(MSCC_MIN_OF(copies, mscc_divide_up(plan->chunk, plan->call.tile)), 1u);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static int rank_in_group(const mscc_plan_runner *runner, int rank) {
    return runner->net ? runner->net->nodes->ranks[rank] : rank;
}

static int own_rank(const mscc_plan_runner *runner) {
    const mscc_nodes *nodes = runner->net ? runner->net->nodes : NULL;
    return nodes ? nodes->first[nodes->node] + nodes->local_rank : runner->context->rank;
}

static void describe_port(const mscc_plan_runner *runner, const mscc_schedule *schedule,
                          mscc_plan_call *plan) {
    const mscc_role *role = &schedule->roles[own_rank(runner)];
    plan->net = (mscc_plan_port){.access = runner->net->access,
                                 .at = runner->net->layout.plans_at,
                                 .chunks = (uint8_t)schedule->counts[MSCC_PORT],
                                 .own = (uint8_t)own_rank(runner)};
    for (int i = 0; i < role->partners; i++) {
        plan->net.number_of[i] = role->partner[i];
        plan->net.partner[i] = (uint16_t)rank_in_group(runner, role->partner[i]);
    }
}

/* All that does not depend on the piece. To a pre-barrier kernel and a stream barrier it is a
 * staged call. */
static void describe(const mscc_plan_runner *runner, const mscc_request *request, uint64_t bytes,
                     mscc_plan_call *plan) {
    const mscc_schedule *schedule = request->schedule;
    mscc_call *call = &plan->call;
    memset(plan, 0, offsetof(mscc_plan_call, bytecode));
    memset(&plan->net, 0, sizeof plan->net);
    mscc_describe_call(runner->context, request, (mscc_algo_choice){MSCC_ALGO_PLAN, MSCC_REDUCE},
                       call);
    call->scale = mscc_scale_of(request->reduction, schedule->sizes.ranks);
    plan->nan = call->nan;
    call->nan = 0;
    /* Any peer may read a plan's chunks, so a mixed group has them all in host memory. */
    const mscc_select_context *context = runner->context;
    const bool mixed = context->topology.mixed;
    for (int peer = 0; peer < call->world; peer++)
        call->route[peer].scratch = (mixed ? context->host_scratch : context->scratch)[peer];
    call->other_scratch = mixed ? context->scratch[call->rank] : NULL;
    call->in_other = 0;
    call->own = call->route[call->rank];
    plan->input_block = request->operation == MSCC_OP_REDUCE_SCATTER ? bytes : 0;
    plan->output_block = request->operation == MSCC_OP_ALL_GATHER ? bytes : 0;
    plan->ranks = (uint8_t)schedule->sizes.ranks;
    plan->chunks = (uint8_t)schedule->chunks;
    plan->scratches = (uint8_t)schedule->counts[MSCC_SCRATCH];
    plan->sets = (uint8_t)schedule->sets;
    plan->pairs = (uint8_t)(schedule->teams * schedule->teams);
    if (runner->net) describe_port(runner, schedule, plan);
}

/* If the first step sends an input on, lanes can load it while they wait for the epoch. */
static void look_ahead(mscc_plan_call *plan) {
    const uint32_t *code = plan->bytecode.code;
    if (plan->bytecode.teams != 1 || MSCC_HIGH_OF(code[0]) != MSCC_FANS_WORDS ||
        MSCC_KIND_OF(code[1]) != MSCC_AN_INPUT) {
        return;
    }
    const uint64_t at = MSCC_BYTE_OF(code[1], 3) * plan->chunk;
    if (at >= plan->bytes) return;
    plan->ahead = plan->input + MSCC_BYTE_OF(code[1], 2) * plan->input_block + at;
    plan->ahead_bytes = (uint32_t)MSCC_MIN_OF(plan->bytes - at, plan->chunk);
}

/* Chooses the kernel, and gives the call the bytecode for it. */
static mscc_kernel cast(const mscc_plan_runner *runner, const mscc_schedule *schedule, bool alone,
                        mscc_plan_call *plan) {
    const mscc_bytecode *bytecodes = schedule->roles[own_rank(runner)].bytecodes;
    const bool sums = plan->call.reduces && plan->call.scale != 0 &&
                      runner->context->topology.fabric != MSCC_CPU_CACHES;
    const bool regular = ((uintptr_t)plan->input | (uintptr_t)plan->output | plan->bytes |
                          plan->input_block | plan->output_block) %
                             sizeof(uint64_t) ==
                         0;
    const mscc_bytecode *words = &bytecodes[MSCC_IN_WORDS];
    const bool has_words = words->teams != 0 && regular && (!alone || schedule->teams == 1);
    const mscc_kernel_spec spec = {sums ? plan->call.dtype : MSCC_ANY_WORK,
                                   has_words ? words->width : 0,
                                   has_words ? MSCC_REGULAR : MSCC_RAGGED};
    const mscc_kernel kernel = mscc_plan_kernel_for(mscc_schedule_needs(schedule), spec);
    const bool in_words = mscc_kernels[kernel].has == MSCC_HAS_WORDS;
    const mscc_bytecode *bytecode = in_words ? words : &bytecodes[alone ? MSCC_ALONE : MSCC_TEAMED];
    memcpy(&plan->bytecode, bytecode,
           offsetof(mscc_bytecode, code) + bytecode->start[bytecode->teams] * sizeof(uint32_t));
    for (int rank = 0; rank < plan->ranks; rank++)
        plan->bytecode.block_of[rank] = (uint8_t)rank_in_group(runner, rank);
    plan->ahead = NULL;
    if (in_words) look_ahead(plan);
    return kernel;
}

/* Packets have one pass in a call, so this is how much of a chunk a call can carry. */
static uint64_t capacity_of(const mscc_schedule *schedule, room space, mscc_plan_call *plan) {
    if (schedule->counts[MSCC_PACKETS] == 0) return UINT64_MAX / MSCC_PLAN_CHUNKS;
    const uint64_t rooms = (uint64_t)schedule->counts[MSCC_PACKETS] + (uint64_t)schedule->teams;
    plan->packet_slot = (uint32_t)(space.packets / rooms / MSCC_GRAIN * MSCC_GRAIN);
    return MSCC_MIN_OF(plan->packet_slot,
                       space.copies * share_out(schedule, space, space.copies, plan));
}

mscc_status mscc_run_schedule(const mscc_plan_runner *runner, const mscc_request *request) {
    const mscc_schedule *schedule = request->schedule;
    const uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size;
    mscc_plan_call plan;
    room space;
    MSCC_TRY(measure(runner, request, &space));
    describe(runner, request, bytes, &plan);
    while (space.copies > 1 && share_out(schedule, space, space.copies, &plan) == 0)
        space.copies /= 2;
    const uint64_t piece = capacity_of(schedule, space, &plan) * (uint64_t)schedule->chunks;
    for (uint64_t done = 0; done == 0 || done < bytes; done += piece) {
        /* It checks the signatures between nodes, and all have then finished the previous call. */
        if (runner->net) MSCC_TRY(mscc_run_barrier(runner->net, plan.call.signature));
        plan.input = (const char *)((uintptr_t)request->invocation.input + done);
        plan.output = (char *)((uintptr_t)request->invocation.output + done);
        plan.bytes = MSCC_MIN_OF(bytes - done, piece);
        plan.chunk = mscc_round_up(mscc_divide_up(plan.bytes, plan.chunks), MSCC_GRAIN);
        const uint64_t copies = cut(schedule, space, &plan);
        const mscc_kernel kernel = cast(runner, schedule, space.alone, &plan);
        plan.call.teams = (uint8_t)(copies * plan.bytecode.teams);
        plan.call.counted = done == 0;
        MSCC_TRY(runner->run(runner->engine, &plan, kernel));
    }
    return MSCC_OK;
}
