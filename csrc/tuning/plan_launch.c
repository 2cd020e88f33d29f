#include "tuning/plan_launch.h"

#include <string.h>

#include "base/dtypes.h"
#include "base/system.h"
#include "internode/hierarchical.h"
#include "internode/internode.h"
#include "kernels/prims/team.h"
#include "plans/lower.h"
#include "select/selection.h"

_Static_assert(sizeof(mscc_plan_call) <= 4096, "a kernel's arguments are limited");

enum { LEAST_TILE = 4 << 10, COPIES_OVER_NODES = 4 };

mscc_node_sizes mscc_node_sizes_of(const mscc_comm *comm) {
    mscc_node_sizes sizes = {.ranks = comm->size};
    if (comm->size > MSCC_PLAN_RANKS) return sizes;
    sizes.nodes = comm->cluster ? comm->cluster->nodes.count : 1;
    for (int node = 0; node < sizes.nodes; node++)
        sizes.of[node] =
            (uint8_t)(comm->cluster ? mscc_ranks_on(&comm->cluster->nodes, node) : comm->size);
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
    const mscc_site *site = runner->site;
    const mscc_schedule *schedule = request->schedule;
    const bool on_host = site->topology.fabric == MSCC_CPU_CACHES;
    const uint32_t teams = (uint32_t)schedule->teams;
    /* The first two sets of staging slots: the host's others are written before the greetings. */
    const uint64_t staging =
        2ull * site->grid.most * (uint64_t)site->topology.world * site->layout.staging_slot;
    const bool only_words = mscc_schedule_needs(schedule) == MSCC_HAS_WORDS;
    const uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size;
    const mscc_method like = {MSCC_ALGO_PLAN,
                              request->operation == MSCC_OP_ALL_REDUCE ? MSCC_RELAY : MSCC_MOVE};
    uint32_t blocks = only_words ? site->grid.waiting
                      : request->blocks != 0
                          ? site->grid.most
                          : mscc_bulk_teams(site, request->operation, like, bytes);
    *out = (room){.scratch = staging,
                  .packets = 2 * (on_host ? MSCC_HOST_INBOX_BYTES : MSCC_GPU_INBOX_BYTES) -
                             2 * MSCC_MAX_RANKS * MSCC_GRAIN};
    if (runner->stepper) {
        const mscc_settings *settings = &runner->comm->settings;
        out->scratch = on_host ? (256u << 10) * MSCC_MIN_OF(runner->stepper->nodes->rails, 2)
                               : MSCC_MIN_OF(1 << 20, settings->staging_bytes / 4);
        out->port = runner->stepper->layout.plans.slot_bytes;
        blocks = settings->max_blocks != 0 ? (uint32_t)settings->max_blocks : COPIES_OVER_NODES;
        blocks = on_host ? 1 : MSCC_MIN_OF(blocks, (uint32_t)COPIES_OVER_NODES);
    }
    if (request->blocks != 0) blocks = MSCC_MIN_OF(blocks, request->blocks);
    out->alone = runner->stepper || blocks < teams;
    out->copies =
        MSCC_MIN_OF(out->alone ? blocks : blocks / teams, MSCC_MAX_TEAMS / (teams * teams));
    if (!runner->stepper) return MSCC_OK;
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
    plan->far.slot = share_of(space.port, sets * (uint64_t)schedule->counts[MSCC_PORT]);
    return MSCC_MIN_OF(plan->slot, plan->far.slot);
}

/* As the planner cuts bulk, and packets. Returns how many copies have a tile. */
static uint64_t cut(const mscc_schedule *schedule, room space, mscc_plan_call *plan) {
    const bool has_packets = schedule->counts[MSCC_PACKETS] != 0;
    const uint64_t brief = MSCC_BRIEF_TILE / (plan->call.world > 4 && !space.port ? 2u : 1u);
    const uint64_t wanted = mscc_divide_up(plan->chunk, has_packets ? brief : LEAST_TILE);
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

static int group_rank_of(const mscc_plan_runner *runner, int rank) {
    return runner->stepper ? runner->stepper->nodes->ranks[rank] : rank;
}

static int own_rank(const mscc_plan_runner *runner) {
    const mscc_nodes *nodes = runner->stepper ? runner->stepper->nodes : NULL;
    return nodes ? nodes->first[nodes->node] + nodes->place : runner->site->rank;
}

static void describe_port(const mscc_plan_runner *runner, const mscc_schedule *schedule,
                          mscc_plan_call *plan) {
    const mscc_stepper *stepper = runner->stepper;
    const mscc_role *role = &schedule->roles[own_rank(runner)];
    plan->far = (mscc_plan_port){.port = stepper->port,
                                 .state = stepper->state,
                                 .beacon = stepper->beacon,
                                 .slots = stepper->slots,
                                 .words = stepper->words,
                                 .at = stepper->layout.plans.at,
                                 .chunks = (uint8_t)schedule->counts[MSCC_PORT],
                                 .own = (uint8_t)own_rank(runner)};
    for (int i = 0; i < role->partners; i++) {
        plan->far.number_of[i] = role->partner[i];
        plan->far.partner[i] =
            (mscc_partner){.rank = (uint32_t)group_rank_of(runner, role->partner[i]),
                           .expects = plan->call.signature.count};
    }
}

/* All that does not depend on the piece. To a scout and a gate it is a staged call. */
static void describe(const mscc_plan_runner *runner, const mscc_request *request, uint64_t bytes,
                     mscc_plan_call *plan) {
    const mscc_schedule *schedule = request->schedule;
    mscc_call *call = &plan->call;
    memset(plan, 0, offsetof(mscc_plan_call, script));
    memset(&plan->far, 0, sizeof plan->far);
    mscc_describe_call(runner->site, request, (mscc_method){MSCC_ALGO_PLAN, MSCC_REDUCE}, call);
    call->scale = mscc_scale_of(request->reduction, schedule->sizes.ranks);
    plan->nan = call->nan;
    call->nan = 0;
    for (int peer = 0; peer < call->world; peer++)
        call->route[peer].arena = runner->site->arena[peer];
    call->own = call->route[call->rank];
    plan->input_block = request->operation == MSCC_OP_REDUCE_SCATTER ? bytes : 0;
    plan->output_block = request->operation == MSCC_OP_ALL_GATHER ? bytes : 0;
    plan->ranks = (uint8_t)schedule->sizes.ranks;
    plan->chunks = (uint8_t)schedule->chunks;
    plan->scratches = (uint8_t)schedule->counts[MSCC_SCRATCH];
    plan->sets = (uint8_t)schedule->sets;
    plan->pairs = (uint8_t)(schedule->teams * schedule->teams);
    if (runner->stepper) describe_port(runner, schedule, plan);
}

/* Lanes can ask for the input of a first step that sends it on while they wait for their ticket. */
static void look_ahead(mscc_plan_call *plan) {
    const uint32_t *code = plan->script.code;
    if (plan->script.teams != 1 || MSCC_HIGH_OF(code[0]) != MSCC_FANS_WORDS ||
        MSCC_KIND_OF(code[1]) != MSCC_AN_INPUT) {
        return;
    }
    const uint64_t at = MSCC_BYTE_OF(code[1], 3) * plan->chunk;
    if (at >= plan->bytes) return;
    plan->ahead = plan->input + MSCC_BYTE_OF(code[1], 2) * plan->input_block + at;
    plan->ahead_bytes = (uint32_t)MSCC_MIN_OF(plan->bytes - at, plan->chunk);
}

/* Chooses the kernel, and gives the call the script for it. */
static mscc_kernel cast(const mscc_plan_runner *runner, const mscc_schedule *schedule, bool alone,
                        mscc_plan_call *plan) {
    const mscc_script *scripts = schedule->roles[own_rank(runner)].scripts;
    const bool sums = plan->call.reduces && plan->call.scale != 0 &&
                      runner->site->topology.fabric != MSCC_CPU_CACHES;
    const bool regular = ((uintptr_t)plan->input | (uintptr_t)plan->output | plan->bytes |
                          plan->input_block | plan->output_block) %
                             sizeof(uint64_t) ==
                         0;
    const mscc_script *words = &scripts[MSCC_IN_WORDS];
    const bool has_words = words->teams != 0 && regular && (!alone || schedule->teams == 1);
    const mscc_shape shape = {sums ? plan->call.dtype : MSCC_ANY_WORK, has_words ? words->width : 0,
                              has_words ? MSCC_REGULAR : MSCC_RAGGED};
    const mscc_kernel kernel = mscc_plan_kernel_for(mscc_schedule_needs(schedule), shape);
    const bool in_words = mscc_kernels[kernel].has == MSCC_HAS_WORDS;
    const mscc_script *script = in_words ? words : &scripts[alone ? MSCC_ALONE : MSCC_TEAMED];
    memcpy(&plan->script, script,
           offsetof(mscc_script, code) + script->start[script->teams] * sizeof(uint32_t));
    for (int rank = 0; rank < plan->ranks; rank++)
        plan->script.block_of[rank] = (uint8_t)group_rank_of(runner, rank);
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
        /* It checks the signatures between nodes, and all have then left the previous call. */
        mscc_course course = {.stepper = runner->stepper, .signature = plan.call.signature};
        if (runner->stepper) MSCC_TRY(mscc_run_barrier(&course));
        plan.input = (const char *)((uintptr_t)request->invocation.input + done);
        plan.output = (char *)((uintptr_t)request->invocation.output + done);
        plan.bytes = MSCC_MIN_OF(bytes - done, piece);
        plan.chunk = mscc_round_up(mscc_divide_up(plan.bytes, plan.chunks), MSCC_GRAIN);
        const uint64_t copies = cut(schedule, space, &plan);
        const mscc_kernel kernel = cast(runner, schedule, space.alone, &plan);
        plan.call.teams = (uint8_t)(copies * plan.script.teams);
        plan.call.counted = done == 0;
        MSCC_TRY(runner->run(runner->engine, &plan, kernel));
    }
    return MSCC_OK;
}
