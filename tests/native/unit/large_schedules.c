/* What a rank of a large group does before it launches a call of 1 GiB, from mscc.h on, and the
 * most memory that it keeps. For each operation it prints its launches, and the microseconds of a
 * first call and of a repeated one.
 *
 * usage: large_schedules NODES RANKS_OF_NODE */
#include "check.h"
#include "comm/watchdog.h"
#include "internode/internode.h"
#include "proxy/ring_sizes.h"

enum { REPEATS = 1000, MIB = 1 << 20, GPU_BLOCKS = 64 };
#define VECTOR_BYTES (1ull << 30)

static mscc_internode internode;
static mscc_select_context context;
static int launches;

static mscc_status count_kernel(void *engine, mscc_kernel kernel, mscc_call *call) {
    (void)engine, (void)kernel, (void)call;
    launches++;
    return MSCC_OK;
}

static mscc_status count_within(void *engine, const mscc_request *request) {
    mscc_tiler tiler = mscc_tiler_begin(&context, request);
    for (mscc_call call; mscc_tiler_next(&tiler, &call);) count_kernel(engine, MSCC_KERNELS, &call);
    return MSCC_OK;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name */
mscc_status __wrap_mscc_host_engine_submit(mscc_comm *comm, const mscc_request *request,
                                           const mscc_call_options *options) {
    (void)options;
    CHECK(mscc_request_bytes(request, comm->size) == VECTOR_BYTES);
    return mscc_run_over_nodes(&internode.runner, request);
}

/* No data is touched. */
static void make_call(mscc_comm *comm, mscc_operation operation) {
    void *input = (void *)(1ull << 40), *output = (void *)(2ull << 40);
    const size_t count = VECTOR_BYTES / 2, block = count / (size_t)comm->size;
    const mscc_dtype dtype = MSCC_BFLOAT16;
    OK(operation == MSCC_OP_ALL_REDUCE
           ? mscc_all_reduce(comm, input, output, count, dtype, MSCC_SUM, NULL)
       : operation == MSCC_OP_ALL_GATHER ? mscc_all_gather(comm, input, output, block, dtype, NULL)
       : operation == MSCC_OP_ALL_TO_ALL
           ? mscc_all_to_all(comm, input, output, block, dtype, NULL)
           : mscc_reduce_scatter(comm, input, output, block, dtype, MSCC_SUM, NULL));
}

/* With collectives and with sends to every rank of the other nodes. The engines' own set-up lays
 * the node's scratch out alike. */
static size_t scratch_of(const mscc_comm *comm, mscc_engine engine) {
    const bool on_host = engine == MSCC_HOST;
    const size_t setting = (size_t)comm->settings.staging_bytes;
    mscc_select_context own = context;
    if (on_host) own.grid = (mscc_grid){1, 1};
    const size_t within =
        mscc_lay_out_scratch(&own, on_host ? MSCC_HOST_LL_SLOT_BYTES : MSCC_GPU_LL_SLOT_BYTES,
                             on_host ? 2 * MIB : setting / 2);
    const mscc_net_layout layout = mscc_lay_out_net(&internode.nodes, engine, setting);
    const mscc_pool_sizes pool = mscc_pool_sizes_of(comm, engine);
    return mscc_scratch_over_nodes(comm, engine, &own, within) + layout.bytes +
           layout.words * sizeof(uint64_t) + mscc_bytes_of_lists(&internode.nodes) + pool.pages_at +
           pool.pages_bytes + (on_host ? 0 : sizeof(mscc_mappings));
}

int main(int argc, char **argv) {
    static uint16_t node_of[MSCC_LARGEST_GROUP];
    static mscc_comm comm;
    CHECK(argc == 3);
    const int per_node = (int)number_argument(argv, 2);
    comm.size = (int)number_argument(argv, 1) * per_node;
    comm.rank = comm.size - 1;
    comm.internode = &internode;
    CHECK(comm.size <= MSCC_LARGEST_GROUP && (comm.faults = mscc_watchdog_create()));
    OK(mscc_settings_read(NULL, &comm.settings));
    for (int rank = 0; rank < comm.size; rank++) node_of[rank] = (uint16_t)(rank / per_node);
    OK(mscc_nodes_create(&internode.nodes, node_of, comm.size, comm.rank));
    context = (mscc_select_context){
        .topology = {.fabric = MSCC_NVLINK_4, .world = per_node, .ranks_per_gpu = 1},
        .rank = per_node - 1,
        .grid = {GPU_BLOCKS, GPU_BLOCKS}};
    mscc_lay_out_scratch(&context, MSCC_GPU_LL_SLOT_BYTES, (size_t)comm.settings.staging_bytes / 2);
    internode.runner =
        (mscc_net_runner){.nodes = &internode.nodes,
                          .context = &context,
                          .layout = mscc_lay_out_net(&internode.nodes, MSCC_CUDA,
                                                     (size_t)comm.settings.staging_bytes),
                          .traits.most_teams = GPU_BLOCKS,
                          .within = count_within,
                          .launch = count_kernel};
    OK(mscc_make_schedule_cache(&internode.runner));

    const mscc_operation operations[] = {MSCC_OP_ALL_REDUCE, MSCC_OP_ALL_GATHER,
                                         MSCC_OP_REDUCE_SCATTER, MSCC_OP_ALL_TO_ALL};
    for (size_t i = 0; i < MSCC_COUNT(operations); i++) {
        const int64_t began = mscc_now();
        launches = 0;
        make_call(&comm, operations[i]);
        const int64_t after_first = mscc_now();
        const int each = launches;
        for (int repeat = 0; repeat < REPEATS; repeat++) make_call(&comm, operations[i]);
        printf("%s %d launches, %.2f us and then %.2f\n", mscc_operation_of(operations[i])->name,
               each, (double)(after_first - began) / 1000,
               (double)(mscc_now() - after_first) / 1000 / REPEATS);
    }
    printf("scratch %.1f MiB for a GPU and %.1f for the host\n",
           (double)scratch_of(&comm, MSCC_CUDA) / MIB, (double)scratch_of(&comm, MSCC_HOST) / MIB);
    return 0;
}
