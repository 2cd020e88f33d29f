/* usage: gpu_exit ENDING RUNS [RUNS SIDE BY SIDE]
 * An NCCL program on two GPU ranks that captures, replays, destroys and ends, many times over. It
 * is linked with NVIDIA's library, and meant for the preload.
 *
 * ENDING is "clean" for the ways in which programs end, in turn, or says what the program does
 * about a call that fails: "polls" for the error, or "reads" the output. */
#include <nccl.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define CUDA(call) CHECK((call) == cudaSuccess)
#define NCCL(call) CHECK((call) == ncclSuccess)

enum { RANKS = 2, COUNT = 1 << 18, SMALL = 256, REPLAYS = 5 };
enum { KEEPS_GRAPH = 1, RESETS_DEVICE = 2, LINGERS = 4, HABITS = 8 };

typedef struct self {
    int rank;
    ncclComm_t comm;
    cudaStream_t stream;
    int *values; /* COUNT for sums, and then SMALL to swap */
} self;

static self join(int rank, ncclUniqueId id) {
    self me = {.rank = rank};
    int devices = 0;
    CUDA(cudaGetDeviceCount(&devices));
    CUDA(cudaSetDevice(rank % devices));
    CUDA(cudaStreamCreateWithFlags(&me.stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc((void **)&me.values, (COUNT + SMALL) * sizeof(int)));
    CUDA(cudaMemsetAsync(me.values, rank + 1, (COUNT + SMALL) * sizeof(int), me.stream));
    NCCL(ncclCommInitRank(&me.comm, RANKS, id, rank));
    return me;
}

static int read_value(const self *me, int index) {
    int value = 0;
    CUDA(cudaStreamSynchronize(me->stream));
    CUDA(cudaMemcpy(&value, me->values + index, sizeof value, cudaMemcpyDefault));
    return value;
}

/* The transfers are in place, which gives the graph allocation nodes. */
static cudaGraph_t capture(const self *me) {
    int *swapped = me->values + COUNT;
    cudaGraph_t graph = NULL;
    CUDA(cudaStreamBeginCapture(me->stream, cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < 3; i++) {
        NCCL(ncclGroupStart());
        NCCL(ncclSend(swapped, SMALL, ncclInt, 1 - me->rank, me->comm, me->stream));
        NCCL(ncclRecv(swapped, SMALL, ncclInt, 1 - me->rank, me->comm, me->stream));
        NCCL(ncclGroupEnd());
        NCCL(ncclAllReduce(me->values, me->values, i == 1 ? COUNT : SMALL, ncclInt, ncclMax,
                           me->comm, me->stream));
    }
    CUDA(cudaStreamEndCapture(me->stream, &graph));
    return graph;
}

static void end_cleanly(const self *me, int habits) {
    cudaGraph_t graph = capture(me);
    cudaGraphExec_t replayable = NULL;
    CUDA(cudaGraphInstantiate(&replayable, graph, 0));
    for (int i = 0; i < REPLAYS; i++) CUDA(cudaGraphLaunch(replayable, me->stream));
    CHECK(read_value(me, COUNT - 1) == 0x02020202);
    CHECK(read_value(me, COUNT) == 0x01010101 * (2 - me->rank));
    if (!(habits & KEEPS_GRAPH)) {
        CUDA(cudaGraphExecDestroy(replayable));
        CUDA(cudaGraphDestroy(graph));
    }
    NCCL(ncclCommDestroy(me->comm));
    CUDA(cudaFree(me->values));
    if (habits & RESETS_DEVICE) CUDA(cudaDeviceReset());
    if (habits & LINGERS) usleep(100000); /* long enough for several ticks of the service thread */
}

static void fail(const self *me, bool polls) {
    NCCL(ncclAllReduce(me->values, me->values, SMALL, ncclInt, ncclMax, me->comm, me->stream));
    CHECK(read_value(me, 0) == 0x02020202);
    ncclResult_t state = ncclAllReduce(me->values, me->values, SMALL + me->rank, ncclInt, ncclSum,
                                       me->comm, me->stream);
    if (!polls) printf("read %d\n", read_value(me, 0));
    while (state == ncclSuccess) {
        CHECK(cudaStreamQuery(me->stream) == cudaErrorNotReady);
        NCCL(ncclCommGetAsyncError(me->comm, &state));
    }
    NCCL(ncclCommAbort(me->comm));
    CUDA(cudaStreamSynchronize(me->stream));
}

static void start_run(const char *ending, int run) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    for (int rank = 0; rank < RANKS; rank++) {
        if (fork() != 0) continue;
        ncclUniqueId id;
        if (rank == 0) NCCL(ncclGetUniqueId(&id));
        CHECK((rank ? read(ends[0], &id, sizeof id) : write(ends[1], &id, sizeof id)) == sizeof id);
        const self me = join(rank, id);
        if (strcmp(ending, "clean") == 0) {
            end_cleanly(&me, run % HABITS);
        } else {
            fail(&me, strcmp(ending, "polls") == 0);
        }
        exit(0);
    }
    close(ends[0]);
    close(ends[1]);
}

int main(int argc, char **argv) {
    CHECK(argc >= 3);
    const int runs = (int)number_argument(argv, 2),
              most = argc > 3 ? (int)number_argument(argv, 3) : 1;
    int started = 0, clean = 0;
    for (int ended = 0; ended < RANKS * runs; ended++) {
        while (started < runs && RANKS * (started + 1) - ended <= RANKS * most)
            start_run(argv[1], started++);
        int status = 0;
        CHECK(wait(&status) > 0);
        clean += status == 0;
        if (status != 0) fprintf(stderr, "a rank ended with the wait status %#x\n", status);
    }
    printf("%d of %d ranks ended cleanly\n", clean, RANKS * runs);
}
