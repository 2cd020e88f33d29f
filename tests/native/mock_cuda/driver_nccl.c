/* usage: driver_nccl RANKS
 * The NCCL program on a stand-in driver, with ranks as threads. */
#include "nccl_calls.h"
#include "stand_in.h"

static int use_gpu(int rank) {
    CUcontext context = NULL;
    DevicePrimaryCtxRetain(&context, rank);
    CtxSetCurrent(context);
    return rank;
}

static cudaStream_t new_stream(void) {
    void *stream = NULL;
    make_token(&stream);
    return stream;
}

static void copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    (void)stream;
    memcpy(to, from, bytes);
}

static void delay(cudaStream_t stream, void *to, const void *from, size_t bytes) {
    copy_and_wait(to, from, bytes, stream);
}

/* Here a launch lasts as long as its kernel, so each rank needs a thread after all. */
static self *all_ranks;

static void *add_up_alone(void *rank) {
    NCCL(add_up(&all_ranks[(intptr_t)rank]));
    return NULL;
}

static void sum_on_threads(self ranks[]) {
    all_ranks = ranks;
    on_threads(world, add_up_alone);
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
        {"NCCL_IB_DISABLE", " 1 ", "MSCC_NET is tcp"},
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
    run_in_one_thread(sum_on_threads);
    try_alone();
    puts("passed");
}
