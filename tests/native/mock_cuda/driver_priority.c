/* A wide call on a shared GPU launches a pre-barrier kernel. The stand-in checks the priority of
 * every launch. */
#include "check.h"
#include "stand_in.h"

enum { RANKS = 3, COUNT = 8 << 20 };

static mscc_unique_id id;
static pthread_barrier_t barrier;

static void add_up(mscc_comm *comm, uint32_t *buffer, size_t count) {
    const int rank = mscc_comm_rank(comm);
    const mscc_call_options options = {
        .struct_size = sizeof options, .engine = MSCC_CUDA, .device = rank};
    for (size_t i = 0; i < count; i++) buffer[i] = (uint32_t)rank + 1;
    OK(mscc_all_reduce(comm, buffer, buffer, count, MSCC_UINT32, MSCC_SUM, &options));
    OK(mscc_comm_drain(comm, -1));
    for (size_t i = 0; i < count; i++) CHECK(buffer[i] == RANKS * (RANKS + 1) / 2);
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = RANKS,
                                       .id = &id,
                                       .timeout_ms = 60000};
    mscc_comm *comm = NULL;
    void *buffer = NULL;
    OK(mscc_comm_create(&options, &comm));
    OK(mscc_alloc(rank, COUNT * sizeof(uint32_t), &buffer));
    add_up(comm, buffer, COUNT);
    add_up(comm, buffer, 8);
    pthread_barrier_wait(&barrier);
    mscc_comm_destroy(comm);
    OK(mscc_free(buffer));
    return NULL;
}

int main(void) {
    quirks.is_one_gpu = true;
    quirks.multiprocessors = 12; /* a rank may have four blocks, of which three may wait */
    pthread_barrier_init(&barrier, NULL, RANKS);
    OK(mscc_unique_id_create(&id));
    on_threads(RANKS, run_rank);
    CHECK(counts.pre_barriers == RANKS);
    puts("passed");
}
