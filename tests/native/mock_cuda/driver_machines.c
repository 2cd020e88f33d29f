/* Runs steps on the stand-in driver's machine, and checks every value. Rank 0 prints a JSON object
 * for each step: the algorithms that it took, and the bytes that all ranks moved.
 *
 * usage: driver_machines processes|own_gpu_only|threads RANKS STEP...
 *
 *   links            each rank prints what it knows of them
 *   OPERATION:COUNT  a collective on bfloat16, which is replayed from a graph if it ends in +
 *   norm:ROWS        an all-reduce that is fused with a norm, on rows of 1,024
 *   plan:FILE        an all-reduce by that plan
 *   send:COUNT       each rank sends to the next, before that has made any call
 *   ring:COUNT       the same in a batch with the receive; + as above
 *   settle           repeats the step before it until the background threads have done their work
 *   busy:COUNT       a first all-reduce, while a receive of another group is pending
 *   connect          opens the links of the ring
 *   leave            the same, and replaces the group while its connector is in a slow driver call
 *   until_direct     repeats the step before it until it has once been direct
 *   regroup          replaces the group
 *   nodes            the same, with each half of the ranks as a node
 *   wait             makes the driver wait for kernels where it may
 *
 * MULTIPROCESSORS, if it is set, says how many each GPU has. */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "disorder.h"
#include "kernels/prims/floats.h"
#include "select/algorithm_table.h"
#include "stand_in.h"

int cudaMalloc(void **data, size_t bytes);
int cudaFree(void *data);

enum { MOST_COUNT = 8 << 20, ROOT = 1, GROUPS = 4 };

static int world;
static bool sees_own_gpu_only;
static char **steps;

/* Rank 0 makes them, since a sanitizer cannot cope with a fork once there are threads. */
static struct {
    mscc_unique_id of[GROUPS];
    atomic_int made;
} *ids;

typedef struct self {
    int rank, groups;
    uint32_t key; /* changes the data */
    mscc_comm *comm;
    mscc_call_options options;
    uint16_t *input, *output;
} self;

/* ---- Values ---------------------------------------------------------------------------------- */

/* Of all magnitudes and both signs, so that the order of a sum shows. */
static uint16_t value_of(const self *me, int rank, size_t index) {
    const uint32_t mixed = ((uint32_t)index + me->key) * 2654435761u * (2u * rank + 1) >> 16;
    return (uint16_t)(0x3000 + mixed % 0x1000 + (mixed & 0x8000));
}

static uint16_t sum_of(const self *me, size_t index) {
    float sum = 0;
    for (int rank = 0; rank < world; rank++) sum += mscc_widen_BFLOAT16(value_of(me, rank, index));
    return mscc_narrow_BFLOAT16(sum);
}

static bool has_input_blocks(mscc_operation operation) {
    return operation == MSCC_OP_REDUCE_SCATTER || operation == MSCC_OP_SCATTER ||
           operation == MSCC_OP_ALL_TO_ALL;
}

static bool has_output_blocks(mscc_operation operation) {
    return operation == MSCC_OP_ALL_GATHER || operation == MSCC_OP_GATHER ||
           operation == MSCC_OP_ALL_TO_ALL;
}

static void fill(self *me, mscc_operation operation, size_t count) {
    me->key += 12345;
    for (size_t i = 0; i < count * (has_input_blocks(operation) ? world : 1); i++)
        me->input[i] = value_of(me, me->rank, i);
}

static void inspect(const self *me, mscc_operation operation, size_t count) {
    OK(mscc_comm_drain(me->comm, -1));
    CHECK(cuStreamSynchronize(me->options.stream) == CUDA_SUCCESS);
    if ((operation == MSCC_OP_REDUCE || operation == MSCC_OP_GATHER) && me->rank != ROOT) return;
    const size_t own = has_input_blocks(operation) ? me->rank * count : 0;
    for (int block = 0; block < (has_output_blocks(operation) ? world : 1); block++) {
        const int sender = operation == MSCC_OP_SEND      ? (me->rank + world - 1) % world
                           : has_output_blocks(operation) ? block
                                                          : ROOT;
        for (size_t i = 0; i < count; i++) {
            CHECK(me->output[block * count + i] == (mscc_operation_of(operation)->reduces
                                                        ? sum_of(me, own + i)
                                                        : value_of(me, sender, own + i)));
        }
    }
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static mscc_transfer transfer_of(const self *me, mscc_direction direction, size_t count) {
    const bool sends = direction == MSCC_SEND;
    return (mscc_transfer){{sends ? me->input : me->output, count},
                           MSCC_BFLOAT16,
                           direction,
                           (me->rank + (sends ? 1 : world - 1)) % world};
}

static mscc_status call(const self *me, mscc_operation operation, size_t n) {
    mscc_comm *comm = me->comm;
    const mscc_call_options *how = &me->options;
    const mscc_dtype type = MSCC_BFLOAT16;
    uint16_t *in = me->input, *out = me->output;
    const mscc_transfer ring[] = {transfer_of(me, MSCC_SEND, n), transfer_of(me, MSCC_RECV, n)};
    switch (operation) {
        case MSCC_OP_ALL_REDUCE: return mscc_all_reduce(comm, in, out, n, type, MSCC_SUM, how);
        case MSCC_OP_REDUCE: return mscc_reduce(comm, in, out, n, type, MSCC_SUM, ROOT, how);
        case MSCC_OP_BROADCAST: return mscc_broadcast(comm, in, out, n, type, ROOT, how);
        case MSCC_OP_REDUCE_SCATTER:
            return mscc_reduce_scatter(comm, in, out, n, type, MSCC_SUM, how);
        case MSCC_OP_ALL_GATHER: return mscc_all_gather(comm, in, out, n, type, how);
        case MSCC_OP_GATHER: return mscc_gather(comm, in, out, n, type, ROOT, how);
        case MSCC_OP_SCATTER: return mscc_scatter(comm, in, out, n, type, ROOT, how);
        case MSCC_OP_ALL_TO_ALL: return mscc_all_to_all(comm, in, out, n, type, how);
        default: return mscc_batch(comm, ring, 2, how);
    }
}

static void run_eagerly(self *me, mscc_operation operation, size_t count) {
    fill(me, operation, count);
    OK(call(me, operation, count));
    inspect(me, operation, count);
}

static void replay(self *me, mscc_operation operation, size_t count) {
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    CHECK(cuStreamBeginCapture(me->options.stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
    OK(call(me, operation, count));
    CHECK(cuStreamEndCapture(me->options.stream, &graph) == CUDA_SUCCESS);
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0) == CUDA_SUCCESS);
    for (int round = 0; round < 2; round++) {
        fill(me, operation, count);
        CHECK(cuGraphLaunch(executable, me->options.stream) == CUDA_SUCCESS);
        inspect(me, operation, count);
    }
    cuGraphExecDestroy(executable);
    cuGraphDestroy(graph);
}

/* The weights lie after the outputs. With no residual, the second output is the sum. */
static void run_norm(self *me, size_t rows) {
    enum { WIDTH = 1024 };
    const size_t count = rows * WIDTH;
    uint16_t *normed = me->output + count, *weight = normed + count;
    fill(me, MSCC_OP_ALL_REDUCE, count);
    for (size_t i = 0; i < WIDTH; i++) weight[i] = mscc_narrow_BFLOAT16(1);
    const mscc_rms_norm norm = {sizeof norm, MSCC_ALL_ROWS, MSCC_BFLOAT16, MSCC_BFLOAT16,
                                rows,        WIDTH,         me->input,     NULL,
                                weight,      normed,        me->output};
    OK(mscc_all_reduce_rms_norm(me->comm, &norm, &me->options));
    inspect(me, MSCC_OP_ALL_REDUCE, count);
    for (const uint16_t *row = normed; row < weight; row += WIDTH) {
        float squares = 0;
        for (size_t i = 0; i < WIDTH; i++)
            squares += mscc_widen_BFLOAT16(row[i]) * mscc_widen_BFLOAT16(row[i]);
        CHECK(squares > 0.99F * WIDTH && squares < 1.01F * WIDTH);
    }
}

static void send_first(self *me, size_t count) {
    const mscc_transfer send = transfer_of(me, MSCC_SEND, count);
    const mscc_transfer receive = transfer_of(me, MSCC_RECV, count);
    fill(me, MSCC_OP_SEND, count);
    for (int turn = 0; turn < world; turn++) {
        if (turn == me->rank) OK(mscc_batch(me->comm, &send, 1, &me->options));
        OK(mscc_comm_drain(me->comm, -1));
        OK(mscc_barrier(me->comm, NULL));
    }
    OK(mscc_batch(me->comm, &receive, 1, &me->options));
    inspect(me, MSCC_OP_SEND, count);
}

/* Lets the last step run until it moves the same bytes over each kind of link for a while. */
static void settle(self *me, mscc_operation operation, size_t count) {
    uint64_t before = 0, latest = 0;
    for (int alike = 0; alike < 4;) {
        usleep(50000);
        run_eagerly(me, operation, count);
        OK(mscc_barrier(me->comm, NULL));
        const uint64_t total =
            traffic->written[STAND_IN_HOST] + 3 * traffic->written[STAND_IN_NVLINK];
        OK(mscc_barrier(me->comm, NULL));
        alike = total - before == latest ? alike + 1 : 0;
        latest = total - before;
        before = total;
    }
}

/* A mapping that was refused is asked for again after a time that doubles with each refusal. */
static void repeat_until_direct(self *me, mscc_operation operation, size_t count) {
    mscc_stats stats = {.struct_size = sizeof stats};
    for (int round = 0; stats.calls[MSCC_CUDA].direct == 0; round++) {
        CHECK(round < 300);
        usleep(100000);
        run_eagerly(me, operation, count);
        OK(mscc_stats_get(&stats));
    }
}

static void regroup(self *me, bool as_nodes) {
    mscc_comm_destroy(me->comm);
    CHECK(me->groups < GROUPS);
    if (me->rank == 0) OK(mscc_unique_id_create(&ids->of[me->groups]));
    for (ids->made += me->rank == 0; ids->made == me->groups;) usleep(1000);
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = me->rank,
                                       .world_size = world,
                                       .id = &ids->of[me->groups++],
                                       .timeout_ms = 20000,
                                       .host_id = !as_nodes              ? NULL
                                                  : me->rank < world / 2 ? "first"
                                                                         : "second"};
    OK(mscc_comm_create(&options, &me->comm));
}

static void set_up_while_busy(self *me, size_t count) {
    self other = *me;
    other.comm = NULL;
    other.input += count;
    other.output += count;
    regroup(&other, false);
    me->groups = other.groups;
    cuStreamCreateWithPriority((CUstream *)&other.options.stream, CU_STREAM_NON_BLOCKING, 0);
    const mscc_transfer send = transfer_of(&other, MSCC_SEND, 8);
    const mscc_transfer receive = transfer_of(&other, MSCC_RECV, 8);
    OK(mscc_batch(other.comm, &receive, 1, &other.options));
    for (int round = 0; round < 4; round++) run_eagerly(me, MSCC_OP_ALL_REDUCE, count);
    OK(mscc_batch(other.comm, &send, 1, &me->options));
    OK(mscc_comm_drain(other.comm, -1));
    mscc_comm_destroy(other.comm);
}

static void connect_ring(const self *me) {
    for (mscc_direction way = MSCC_SEND; way <= MSCC_RECV; way++)
        OK(mscc_comm_connect(me->comm, (int)me->options.device, transfer_of(me, way, 0).peer, way));
}

static void leave_while_connecting(self *me) {
    quirks.is_connector_slow = true;
    connect_ring(me);
    while (quirks.is_connector_slow) usleep(1000);
    OK(mscc_barrier(me->comm, NULL));
    mscc_comm_destroy(me->comm);
    CHECK(counts.slow_calls == 0);
    me->comm = NULL;
    regroup(me, false);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static void run_step(self *me, const char *step) {
    static _Thread_local mscc_operation operation;
    static _Thread_local size_t count;
    const size_t length = strcspn(step, ":");
    char text[4096];
    if (strcmp(step, "links") == 0) {
        OK(mscc_comm_describe_links(me->comm, (int)me->options.device, text, sizeof text));
        dprintf(STDOUT_FILENO, "{\"step\": \"links of %d\", %s\n", me->rank, text + 1);
    } else if (strcmp(step, "regroup") == 0 || strcmp(step, "nodes") == 0) {
        regroup(me, *step == 'n');
    } else if (strncmp(step, "busy:", 5) == 0) {
        set_up_while_busy(me, strtoul(step + 5, NULL, 10));
    } else if (strncmp(step, "norm:", 5) == 0) {
        run_norm(me, strtoul(step + 5, NULL, 10));
    } else if (strcmp(step, "until_direct") == 0) {
        repeat_until_direct(me, operation, count);
    } else if (strcmp(step, "connect") == 0) {
        connect_ring(me);
    } else if (strcmp(step, "leave") == 0) {
        leave_while_connecting(me);
    } else if (strcmp(step, "wait") == 0) {
        if (me->options.device == 0) quirks.waits_for_kernels = true;
    } else if (strcmp(step, "settle") == 0) {
        settle(me, operation, count);
    } else if (strncmp(step, "plan:", 5) == 0) {
        OK(mscc_plan_load(step + 5, &me->options.algorithm));
        run_eagerly(me, MSCC_OP_ALL_REDUCE, 50000);
        me->options.algorithm = NULL;
    } else {
        count = strtoul(step + length + 1, NULL, 10);
        for (operation = MSCC_OP_ALL_REDUCE; operation < MSCC_OP_SEND; operation++) {
            const char *name = mscc_operation_of(operation)->name;
            if (strlen(name) == length && strncmp(name, step, length) == 0) break;
        }
        CHECK(count * (has_input_blocks(operation) || has_output_blocks(operation) ? world : 1) <=
              MOST_COUNT);
        if (strncmp(step, "send:", 5) == 0) return send_first(me, count);
        (strchr(step, '+') ? replay : run_eagerly)(me, operation, count);
    }
}

static void add_path(void *totals, const char *name, uint64_t value) {
    MSCC_FOR_ALGORITHMS (algo) {
        if (strncmp(name, "calls.cuda.", 11) != 0 || strcmp(name + 11, mscc_algos[algo].name) != 0)
            continue;
        if (value != ((uint64_t *)totals)[algo]) printf("%s ", mscc_algos[algo].name);
        ((uint64_t *)totals)[algo] = value;
    }
}

static void print_links(const char *name, const atomic_ulong bytes[STAND_IN_LINKS]) {
    printf("\"%s\": {\"nvlink\": %lu, \"pcie\": %lu, \"host\": %lu}, ", name,
           bytes[STAND_IN_NVLINK], bytes[STAND_IN_PCIE], bytes[STAND_IN_HOST]);
}

static void report(const char *step) {
    static uint64_t totals[MSCC_ALGOS];
    printf("{\"step\": \"%s\", \"paths\": \"", step);
    OK(mscc_counters_visit(add_path, totals));
    printf("\", ");
    print_links("read", traffic->read);
    print_links("written", traffic->written);
    print_links("flags_read", traffic->flags_read);
    print_links("flags_written", traffic->flags_written);
    printf("\"across\": [%lu, %lu], \"lost\": %lu, \"blocks\": %u, \"switch_launches\": %d}\n",
           traffic->from_socket[0], traffic->from_socket[1], traffic->lost, counts.latest_blocks,
           counts.switch_launches);
    fflush(stdout);
    memset(traffic, 0, sizeof *traffic);
}

static uint16_t *allocate(int device) {
    void *data = NULL;
    CHECK(cudaMalloc(&data, MOST_COUNT * sizeof(uint16_t)) == 0);
    mscc_note_memory(MSCC_BUFFER_REGISTERED, device, data, MOST_COUNT * sizeof(uint16_t));
    return data;
}

static void *run_rank(void *rank) {
    self me = {.rank = (int)(intptr_t)rank};
    const int device = sees_own_gpu_only ? 0 : me.rank;
    CUcontext context = NULL;
    me.options = (mscc_call_options){sizeof me.options, MSCC_CUDA, .device = device};
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxSetCurrent(context);
    cuStreamCreateWithPriority((CUstream *)&me.options.stream, CU_STREAM_NON_BLOCKING, 0);
    me.input = allocate(device);
    me.output = allocate(device);
    regroup(&me, false);
    for (char **step = steps; *step; step++) {
        run_step(&me, *step);
        OK(mscc_barrier(me.comm, NULL));
        if (me.rank == 0) report(*step);
        OK(mscc_barrier(me.comm, NULL));
    }
    CHECK(counts.enabled_beside_kernels == 0);
    CHECK(cudaFree(me.input) == 0 && cudaFree(me.output) == 0);
    OK(mscc_barrier(me.comm, NULL));
    mscc_comm_destroy(me.comm);
    return NULL;
}

static void fork_ranks(void) {
    for (intptr_t rank = 0; rank < world; rank++) {
        if (fork() != 0) continue;
        char own[8];
        snprintf(own, sizeof own, "%d", (int)rank);
        if (sees_own_gpu_only) setenv("CUDA_VISIBLE_DEVICES", own, 1);
        run_rank((void *)rank);
        _Exit(0);
    }
    for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
}

int main(int argc, char **argv) {
    CHECK(argc > 3);
    world = (int)number_argument(argv, 2);
    steps = argv + 3;
    sees_own_gpu_only = strcmp(argv[1], "own_gpu_only") == 0;
    const char *multiprocessors = getenv("MULTIPROCESSORS");
    if (multiprocessors) quirks.multiprocessors = (int)strtol(multiprocessors, NULL, 10);
    OK(mscc_hook_allocator(NULL));
    ids = mmap(NULL, sizeof *ids, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    strcmp(argv[1], "threads") == 0 ? on_threads(world, run_rank) : fork_ranks();
    return 0;
}
