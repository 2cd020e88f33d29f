/* usage: gpu_nccl RANKS
 * The NCCL program on real GPUs, with ranks as processes. It is linked with NVIDIA's library, and
 * passes only under the preload. */
#include <sys/wait.h>

#include "nccl_calls.h"

#define CUDA(call) CHECK((call) == cudaSuccess)

static int use_gpu(int rank) {
    int count = 0;
    CUDA(cudaGetDeviceCount(&count));
    CUDA(cudaSetDevice(rank % count));
    return rank % count;
}

static cudaStream_t new_stream(void) {
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
}

static void sleep_on_host(void *unused) {
    (void)unused;
    usleep(100000);
}

static void delay(cudaStream_t stream, void *to, const void *from, size_t bytes) {
    CUDA(cudaLaunchHostFunc(stream, sleep_on_host, NULL));
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

static void sum_in_a_group(self ranks[]) {
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < world; rank++) NCCL(add_up(&ranks[rank]));
    NCCL(ncclGroupEnd());
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    begin(argv);
    for (intptr_t rank = 0; rank < world; rank++) {
        if (fork() != 0) continue;
        run_rank((void *)rank);
        return 0;
    }
    for (int status; wait(&status) > 0;) CHECK(status == 0);
    /* Ranks of one process need work queues of their own. MPS has too few to give every process
     * that many. */
    CHECK(setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1) == 0);
    run_in_one_thread(sum_in_a_group);
    mscc_stats stats = {.struct_size = sizeof stats};
    OK(mscc_stats_get(&stats));
    const mscc_path_counts calls = stats.calls[MSCC_CUDA];
    CHECK(calls.two_shot + calls.direct + calls.staged == 6 * (uint64_t)world);
    puts("passed");
}
