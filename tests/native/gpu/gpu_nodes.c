/* usage: gpu_nodes
 * Two processes play two nodes. In each, one thread drives two ranks through collectives of 1 GiB,
 * eagerly and in graphs. It is linked with NVIDIA's library, and meant for the preload. */
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define CUDA(call) CHECK((call) == cudaSuccess)
#define NCCL(call) CHECK((call) == ncclSuccess)
#define FOR_RANKS(me) for (rank_state *me = ranks; me < ranks + PER_NODE; me++)

enum { NODES = 2, PER_NODE = 2, WORLD = NODES * PER_NODE, MOST_GRAPH_NODES = 12 };
enum { COUNT = 1 << 28, BLOCK = COUNT / WORLD, SAMPLES = 512 };
typedef enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, OPERATIONS } operation;

typedef struct rank_state {
    int rank;
    ncclComm_t comm;
    cudaStream_t stream;
    int *input, *output;
    cudaGraphExec_t graph;
} rank_state;

static rank_state ranks[PER_NODE];

/* Every byte of the block that one rank has for another. */
static int byte_of(int from, int to, int round) {
    return 1 + from + WORLD * to + round;
}

static void fill(int round) {
    FOR_RANKS(me) {
        for (int to = 0; to < WORLD; to++) {
            CUDA(cudaMemsetAsync(me->input + (size_t)to * BLOCK, byte_of(me->rank, to, round),
                                 BLOCK * sizeof(int), me->stream));
        }
    }
}

static void call(operation which) {
    NCCL(ncclGroupStart());
    FOR_RANKS(me) {
        int *in = me->input, *out = me->output;
        NCCL(which == ALL_REDUCE
                 ? ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, me->comm, me->stream)
             : which == ALL_GATHER ? ncclAllGather(in, out, BLOCK, ncclInt, me->comm, me->stream)
             : which == ALL_TO_ALL
                 ? ncclAlltoAll(in, out, BLOCK, ncclInt, me->comm, me->stream)
                 : ncclReduceScatter(in, out, BLOCK, ncclInt, ncclSum, me->comm, me->stream));
    }
    NCCL(ncclGroupEnd());
}

static int expected_byte(operation which, int rank, int block, int round) {
    if (which == ALL_GATHER || which == ALL_TO_ALL)
        return byte_of(block, which == ALL_GATHER ? 0 : rank, round);
    int sum = 0;
    for (int from = 0; from < WORLD; from++)
        sum += byte_of(from, which == ALL_REDUCE ? block : rank, round);
    return sum;
}

/* Elements at regular distances, from the first to the last. */
static void check(operation which, int round) {
    static int got[SAMPLES];
    const size_t count = which == REDUCE_SCATTER ? BLOCK : COUNT,
                 step = (count - 1) / (SAMPLES - 1);
    FOR_RANKS(me) CUDA(cudaStreamSynchronize(me->stream));
    FOR_RANKS(me) {
        CUDA(cudaMemcpy2D(got, sizeof(int), me->output, step * sizeof(int), sizeof(int), SAMPLES,
                          cudaMemcpyDefault));
        for (size_t i = 0; i < SAMPLES; i++)
            CHECK(got[i] ==
                  0x01010101 * expected_byte(which, me->rank, (int)(i * step / BLOCK), round));
    }
}

static size_t capture(operation which) {
    size_t most = 0;
    FOR_RANKS(me) CUDA(cudaStreamBeginCapture(me->stream, cudaStreamCaptureModeRelaxed));
    call(which);
    FOR_RANKS(me) {
        cudaGraph_t graph = NULL;
        size_t nodes = 0;
        CUDA(cudaStreamEndCapture(me->stream, &graph));
        CUDA(cudaGraphGetNodes(graph, NULL, &nodes));
        CUDA(cudaGraphInstantiate(&me->graph, graph, 0));
        CUDA(cudaGraphDestroy(graph));
        most = nodes > most ? nodes : most;
    }
    return most;
}

static void play_node(int node, ncclUniqueId id) {
    FOR_RANKS(me) {
        me->rank = node * PER_NODE + (int)(me - ranks);
        CUDA(cudaStreamCreateWithFlags(&me->stream, cudaStreamNonBlocking));
        CUDA(cudaMalloc((void **)&me->input, COUNT * sizeof(int)));
        CUDA(cudaMalloc((void **)&me->output, COUNT * sizeof(int)));
    }
    NCCL(ncclGroupStart());
    FOR_RANKS(me) NCCL(ncclCommInitRank(&me->comm, WORLD, id, me->rank));
    NCCL(ncclGroupEnd());
    for (operation which = 0; which < OPERATIONS; which++) {
        fill(0);
        call(which);
        check(which, 0);
        const size_t nodes = capture(which);
        if (node == 0) printf("%zu ", nodes);
        CHECK(nodes <= MOST_GRAPH_NODES);
        fill(1);
        FOR_RANKS(me) CUDA(cudaGraphLaunch(me->graph, me->stream));
        check(which, 1);
        FOR_RANKS(me) CUDA(cudaGraphExecDestroy(me->graph));
    }
    FOR_RANKS(me) NCCL(ncclCommDestroy(me->comm));
}

int main(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    for (int node = 0; node < NODES; node++) {
        if (fork() != 0) continue;
        ncclUniqueId id;
        setenv("MSCC_HOST_ID", node == 0 ? "first" : "second", 1);
        if (node == 0) NCCL(ncclGetUniqueId(&id));
        CHECK((node ? read(ends[0], &id, sizeof id) : write(ends[1], &id, sizeof id)) == sizeof id);
        play_node(node, id);
        return 0;
    }
    for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
    puts("graph nodes; passed");
}
