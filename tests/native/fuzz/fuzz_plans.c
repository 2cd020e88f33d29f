/* The files that users keep. Whatever is accepted as a plan is fitted to calls of several sizes on
 * both engines, and each operand of each rank's bytecode must then lie within its buffer. Nothing
 * runs, so the addresses are made up. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "kernels/plan/operands.h"
#include "plans/registry.h"
#include "tuning/plan_launch.h"
#include "tuning/tuning_table.h"

#define ADDRESS(number) ((uint64_t)(number) << 40)
enum { INPUT = 1, OUTPUT, SLOTS, SCRATCHES };

typedef struct bounds {
    uint64_t input, output, scratch; /* bytes */
    mscc_extent port;
} bounds;

static void check_within(uint64_t at, uint64_t bytes, uint64_t base, uint64_t first, uint64_t end) {
    CHECK(bytes == 0 || (at >= base + first && at + bytes <= base + end));
}

static void check_operand(const bounds *given, const mscc_run_of_plan *run,
                          const mscc_operand *operand) {
    const mscc_call *call = &run->plan->call;
    const uint64_t at = (uint64_t)mscc_range_at(run, operand),
                   bytes = mscc_range_bytes(run, operand);
    const uint32_t kind = MSCC_KIND_OF(operand->word), peer = MSCC_HIGH_OF(operand->word);
    const uint64_t own = (uint64_t)call->own.scratch, theirs = (uint64_t)call->route[peer].scratch;
    const uint64_t port_end = (uint64_t)given->port.at + given->port.bytes;
    switch (kind) {
        case MSCC_AN_INPUT: return check_within(at, bytes, ADDRESS(INPUT), 0, given->input);
        case MSCC_AN_OUTPUT: return check_within(at, bytes, ADDRESS(OUTPUT), 0, given->output);
        case MSCC_A_SCRATCH:
            CHECK(peer < call->world);
            return check_within(at, bytes, theirs, call->layout.staging_at, given->scratch);
        case MSCC_A_PORT: return check_within(at, bytes, ADDRESS(SLOTS), given->port.at, port_end);
        case MSCC_A_NET_PORT: return check_within(at, bytes, 0, given->port.at, port_end);
        case MSCC_A_ROOM:
            return check_within(at, bytes, own, call->layout.unpacked_at, call->layout.staging_at);
        case MSCC_AN_LL_SLOT:
        case MSCC_A_PEER_LL_SLOT:
            CHECK(peer < call->world && run->pass == 0);
            return check_within(operand->at, 2 * mscc_round_up(bytes, 8),
                                kind == MSCC_AN_LL_SLOT ? own : theirs, sizeof(mscc_ll_buffer),
                                call->layout.ll_buffer_bytes);
        case MSCC_A_SIGNAL:
        case MSCC_A_WAIT:
            CHECK(peer < call->world);
            return check_within(
                operand->at, sizeof(mscc_packet), kind == MSCC_A_WAIT ? own : theirs,
                offsetof(mscc_ll_buffer, signal),
                offsetof(mscc_ll_buffer, signal) + sizeof((mscc_ll_buffer *)0)->signal);
        case MSCC_A_NET_SIGNAL:
        case MSCC_A_NET_WAIT:
            return check_within(operand->at, 1, MSCC_PLAN_WORDS_AT, 0, MSCC_WORDS_OF_PLANS);
        default: CHECK(kind == MSCC_A_STEP);
    }
}

/* The first and the last copy, in their first two and last two passes. */
static mscc_status check_call(void *given, mscc_plan_call *plan, mscc_kernel kernel) {
    const uint32_t teams = plan->bytecode.teams, most = mscc_kernels[kernel].has == MSCC_HAS_WORDS
                                                            ? MSCC_SHORT_BYTECODE_WORDS
                                                            : MSCC_BYTECODE_WORDS;
    mscc_operand table[MSCC_BYTECODE_WORDS];
    CHECK(plan->bytecode.start[teams] <= most && plan->call.teams <= MSCC_MAX_TEAMS);
    for (uint32_t team = 0; team < plan->call.teams; team++) {
        if (team >= teams && team + teams < plan->call.teams) continue;
        mscc_run_of_plan run = mscc_lay_out_bytecode(plan, team, true, table);
        do {
            const bool at_an_end = run.pass < 2 || run.at + 2 * plan->call.stride >= plan->chunk;
            for (uint32_t i = 0; at_an_end && i < run.length; i++)
                check_operand(given, &run, &table[i]);
            run.pass++;
            run.at += plan->call.stride;
        } while (run.at < plan->chunk);
    }
    return MSCC_OK;
}

static mscc_status skip_barrier(void *engine, mscc_kernel kernel, mscc_call *call) {
    (void)engine, (void)kernel, (void)call;
    return MSCC_OK;
}

static void check_rank(const mscc_schedule *schedule, int rank, uint64_t random) {
    static mscc_comm comm;
    const bool on_host = below(&random, 2);
    const uint32_t most = on_host ? 1 : 1 + below(&random, MSCC_MAX_TEAMS);
    const int world = schedule->sizes.of[schedule->node_of[rank]], ranks = schedule->sizes.ranks;
    mscc_select_context context = {.topology = {.fabric = on_host ? MSCC_CPU_CACHES : MSCC_PCIE,
                                                .world = world,
                                                .ranks_per_gpu = 1},
                                   .rank = schedule->local_rank_of[rank],
                                   .grid = {most, 1 + below(&random, most)},
                                   .has_given_grid = true};
    for (int peer = 0; peer < world; peer++)
        context.scratch[peer] = (char *)ADDRESS(SCRATCHES + peer);
    comm.settings.staging_bytes = (1 + below(&random, 32)) << 20;

    uint16_t node_of[MSCC_PLAN_RANKS];
    mscc_nodes nodes;
    for (int i = 0; i < ranks; i++) node_of[i] = schedule->node_of[i];
    OK(mscc_nodes_create(&nodes, node_of, ranks, rank));
    mscc_net_runner net = {.nodes = &nodes,
                           .context = &context,
                           .traits.most_teams = 1,
                           .access.slots = (char *)ADDRESS(SLOTS),
                           .launch = skip_barrier};
    if (nodes.count > 1) {
        net.layout = mscc_lay_out_net(&nodes, on_host ? MSCC_HOST : MSCC_CUDA,
                                      (size_t)comm.settings.staging_bytes);
        OK(mscc_make_schedule_cache(&net));
    }

    const mscc_request request = {
        .operation = (mscc_operation)schedule->algorithm.collective,
        .dtype = MSCC_FLOAT16,
        .count = below(&random, 2u << below(&random, 20)),
        .blocks = below(&random, 2) * below(&random, 8),
        .schedule = schedule,
        .invocation = {.input = (void *)ADDRESS(INPUT), .output = (void *)ADDRESS(OUTPUT)}};
    bounds given = {
        2 * request.count * (request.operation == MSCC_OP_REDUCE_SCATTER ? ranks : 1),
        2 * request.count * (request.operation == MSCC_OP_ALL_GATHER ? ranks : 1),
        mscc_lay_out_scratch(&context, on_host ? MSCC_HOST_LL_SLOT_BYTES : MSCC_GPU_LL_SLOT_BYTES,
                             comm.settings.staging_bytes),
        {net.layout.plans_at, net.layout.plans_bytes}};
    const mscc_plan_runner runner = {&comm, &context, nodes.count > 1 ? &net : NULL, &given,
                                     check_call};
    CHECK(mscc_run_schedule(&runner, &request) == MSCC_OK || strstr(mscc_last_error(), "too many"));
    free(net.cache);
    mscc_nodes_destroy(&nodes);
}

static void try_as_plan(const uint8_t *data, size_t size) {
    mscc_document document;
    mscc_schedule schedule;
    if (mscc_document_parse((const char *)data, size, "plan", MSCC_PLAN_FORMAT, MSCC_PLAN_VERSION,
                            &document) == MSCC_OK) {
        uint64_t random = size;
        const bool accepted = mscc_schedule_compile(document.root, &schedule) == MSCC_OK;
        for (size_t i = 0; i < size; i++) random = random * 31 + data[i];
        for (int rank = 0; accepted && rank < schedule.sizes.ranks; rank++)
            check_rank(&schedule, rank, next_random(&random));
        mscc_schedule_free(&schedule);
    }
    mscc_document_close(&document);
}

static void try_as_table(const uint8_t *data, size_t size) {
    char path[32];
    const int file = memfd_create("table", 0);
    CHECK(write(file, data, size) == (ssize_t)size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    mscc_tuning_table table = {0};
    const bool accepted = mscc_tuning_table_read(path, &table) == MSCC_OK;
    for (size_t i = 0; accepted && i < table.entry_count; i++)
        CHECK(table.entries[i].first + table.entries[i].count <= table.rule_count);
    mscc_tuning_table_free(&table);
    close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    (size != 0 && memmem(data, size, "tuning", 6) ? try_as_table : try_as_plan)(data, size);
    return 0;
}

/* Random bytes seldom leave JSON whole, so most mutations change a digit or move a line. */
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static size_t line_at(const uint8_t *data, size_t size, size_t at) {
    const uint8_t *end = at < size ? memchr(data + at, '\n', size - at) : NULL;
    return end ? (size_t)(end - data) + 1 : size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    uint64_t random = seed;
    const uint32_t way = below(&random, 4);
    if (way == 0 || size == 0) return LLVMFuzzerMutate(data, size, most);
    size_t at = below(&random, (uint32_t)size);
    if (way == 1) {
        while (at + 1 < size && (data[at] < '0' || data[at] > '9')) at++;
        data[at] = (uint8_t)('0' + below(&random, 10));
        return size;
    }
    const size_t from = line_at(data, size, at), bytes = line_at(data, size, from) - from;
    uint8_t line[256];
    if (bytes > sizeof line || size + bytes > most) return LLVMFuzzerMutate(data, size, most);
    memcpy(line, data + from, bytes);
    if (way == 2) memmove(data + from, data + from + bytes, size - from - bytes);
    size -= way == 2 ? bytes : 0;
    const size_t to = line_at(data, size, from - below(&random, 400) % (from + 1));
    memmove(data + to + bytes, data + to, size - to);
    memcpy(data + to, line, bytes);
    return size + bytes;
}
