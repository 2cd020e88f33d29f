/* usage: driver_nccl RANKS
 * The NCCL program on a stand-in driver, with ranks as threads. */
#include "nccl_calls.h"
#include "stand_in.h"

static int use_gpu(int rank) {
    CUcontext context = NULL;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, rank);
    cuCtxSetCurrent(context);
    return rank;
}

static cudaStream_t new_stream(void) {
    CUstream stream = NULL;
    cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    return stream;
}

static void copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    cuStreamSynchronize(stream);
    memcpy(to, from, bytes);
}

static void delay(cudaStream_t stream, void *to, const void *from, size_t bytes) {
    cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

/* One thread drives all GPUs, and the driver waits for kernels wherever it may. A first transfer
 * that connected after another GPU's launch would wait for a kernel that waits for it. */
static void sum_and_pass_round(self ranks[]) {
    for (int rank = 0; rank < world; rank++) cuStreamSynchronize(ranks[rank].stream);
    quirks.waits_for_kernels = true;
    NCCL(ncclGroupStart());
    for (const self *me = ranks; me < ranks + world; me++) {
        NCCL(ncclSend(me->in, COUNT, ncclInt8, (me->rank + 1) % world, me->comm, me->stream));
        NCCL(ncclRecv(me->out, COUNT, ncclInt8, (me->rank + world - 1) % world, me->comm,
                      me->stream));
    }
    NCCL(ncclGroupEnd());
    NCCL(ncclGroupStart());
    for (const self *me = ranks; me < ranks + world; me++) NCCL(add_up(me));
    NCCL(ncclGroupEnd());
}

static void try_allocator(void) {
    void *data = NULL;
    use_gpu(1);
    NCCL(ncclMemAlloc(&data, 100));
    CHECK(stand_in_has_access(0, data) && stand_in_has_access(7, data));
    CHECK(stand_in_is_rdma_capable(data));
    NCCL(ncclMemFree(data));
}

/* The variables reach the library, and an abort ends a communicator whose peer never comes. */
static void try_alone(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comms[2];
    setenv("NCCL_BUFFSIZE", "lots", 1);
    FAILS(ncclCommInitRank(comms, 1, ids[6], 0), ncclSuccess, "\"lots\", and is ignored");
    NCCL(ncclCommDestroy(comms[0]));
    static const char *const variables[][3] = {
        {"NCCL_BUFFSIZE", "0x2000", "MSCC_PAIR_BYTES is 8192"},
        {"NCCL_NET", " socket ", "MSCC_NET is tcp"},
        {"NCCL_P2P_DISABLE", "1", "MSCC_PEER_ACCESS is off"}};
    for (int i = 0; i < 3; i++) {
        ncclUniqueId id;
        NCCL(ncclGetUniqueId(&id));
        NCCL(ncclGroupStart());
        setenv(variables[i][0], variables[i][1], 1);
        NCCL(ncclCommInitRank(&comms[0], 2, id, 0));
        unsetenv(variables[i][0]);
        NCCL(ncclCommInitRank(&comms[1], 2, id, 1));
        FAILS(ncclGroupEnd(), ncclInvalidUsage, variables[i][2]);
        for (int rank = 0; rank < 2; rank++) NCCL(ncclCommDestroy(comms[rank]));
    }
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&comms[0], 2, ids[5], 0, &config) == ncclInProgress);
    FAILS(ncclBcast(NULL, 0, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "not ready");
    NCCL(ncclCommAbort(comms[0]));

    CHECK(ncclCommInitRankConfig(&comms[0], 3, ids[7], 0, &config) == ncclInProgress);
    CHECK(ncclCommInitRankConfig(&comms[1], 3, ids[7], 1, &config) == ncclInProgress);
    usleep(500000);
    NCCL(ncclCommAbort(comms[0]));
    FAILS(settled(comms[1], ncclInProgress), ncclRemoteError, "rank 0 gave up");
    NCCL(ncclCommDestroy(comms[1]));
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    begin(argv);
    on_threads(world, run_rank);
    try_alone();
    try_allocator();
    run_in_one_thread(sum_and_pass_round);
    puts("passed");
}
