/* mscc.h from plain C, with ranks as threads that start from a unique id. */
#include <semaphore.h>
#include <string.h>

#include "check.h"

enum { WORLD = 3, COUNT = 100003 };

static mscc_unique_id id;

static mscc_comm_options options_for(int rank) {
    return (mscc_comm_options){.struct_size = sizeof(mscc_comm_options),
                               .rank = rank,
                               .world_size = WORLD,
                               .timeout_ms = 60000,
                               .id = &id};
}

static void fill(int32_t *values, int count, int rank) {
    for (int i = 0; i < count; i++) values[i] = i * (rank + 1);
}

static void out_of_place_collectives(mscc_comm *comm, int rank, int32_t *in, int32_t *out) {
    fill(in, WORLD * COUNT, rank);
    OK(mscc_all_reduce(comm, in, out, COUNT, MSCC_INT32, MSCC_SUM, NULL));
    for (int i = 0; i < COUNT; i++) CHECK(out[i] == 6 * i && in[i] == i * (rank + 1));
    OK(mscc_broadcast(comm, rank == 1 ? in : NULL, out, COUNT, MSCC_INT32, 1, NULL));
    for (int i = 0; i < COUNT; i++) CHECK(out[i] == 2 * i);
    OK(mscc_reduce(comm, in, rank == 2 ? out : NULL, COUNT, MSCC_INT32, MSCC_MAX, 2, NULL));
    for (int i = 0; i < COUNT && rank == 2; i++) CHECK(out[i] == 3 * i);
    OK(mscc_reduce_scatter(comm, in, out, COUNT, MSCC_INT32, MSCC_AVG, NULL));
    for (int i = 0; i < COUNT; i++) CHECK(out[i] == 2 * (rank * COUNT + i));
    OK(mscc_all_gather(comm, in, out, COUNT, MSCC_INT32, NULL));
    for (int i = 0; i < WORLD * COUNT; i++) CHECK(out[i] == i % COUNT * (i / COUNT + 1));
    OK(mscc_all_to_all(comm, in, out, COUNT, MSCC_INT32, NULL));
    for (int i = 0; i < WORLD * COUNT; i++)
        CHECK(out[i] == (rank * COUNT + i % COUNT) * (i / COUNT + 1));
    OK(mscc_scatter(comm, rank == 0 ? in : NULL, out, COUNT, MSCC_INT32, 0, NULL));
    for (int i = 0; i < COUNT; i++) CHECK(out[i] == rank * COUNT + i);
    OK(mscc_gather(comm, in + 1, rank == 0 ? out : NULL, 1, MSCC_INT32, 0, NULL));
    for (int i = 0; i < WORLD && rank == 0; i++) CHECK(out[i] == i + 1);
    OK(mscc_barrier(comm, NULL));
}

static void count_done(void *semaphore, mscc_status status) {
    OK(status);
    sem_post(semaphore);
}

static void calls_that_return_at_once(mscc_comm *comm, int rank, int32_t *in, int32_t *out) {
    sem_t done;
    sem_init(&done, 0, 0);
    const mscc_call_options later = {
        .struct_size = sizeof later, .done = count_done, .context = &done};
    int32_t sums[20];
    int sender = -1;
    const mscc_transfer any = {{out, COUNT}, MSCC_INT32, MSCC_RECV, MSCC_ANY_RANK, 0, &sender};
    OK(mscc_batch(comm, &any, 1, &later));
    for (int i = 0; i < 20; i++) {
        sums[i] = i + rank;
        OK(mscc_all_reduce(comm, &sums[i], &sums[i], 1, MSCC_INT32, MSCC_SUM,
                           i % 2 ? NULL : &later));
    }
    OK(mscc_send(comm, in, COUNT, MSCC_INT32, (rank + 1) % WORLD, NULL));
    OK(mscc_comm_drain(comm, -1));
    for (int i = 0; i < 11; i++) CHECK(sem_trywait(&done) == 0);
    for (int i = 0; i < 20; i++) CHECK(sums[i] == 3 * i + 3);
    CHECK(sender == (rank + WORLD - 1) % WORLD && out[7] == 7 * (sender + 1));
}

static bool refused(mscc_status status, const char *words) {
    return status == MSCC_ERR_ARGUMENT && strstr(mscc_last_error(), words);
}

static void bad_input(mscc_comm *comm, int32_t *in) {
    const mscc_call_options unsized = {0};
    CHECK(refused(mscc_all_reduce(comm, NULL, in, 4, MSCC_INT32, MSCC_SUM, NULL), "input is NULL"));
    CHECK(refused(mscc_all_reduce(comm, in, in, (size_t)-1, MSCC_INT32, MSCC_SUM, NULL), "count"));
    CHECK(refused(mscc_all_reduce(comm, in, in, 4, (mscc_dtype)99, MSCC_SUM, NULL), "dtype is 99"));
    CHECK(
        refused(mscc_all_reduce(comm, in, in, 4, MSCC_INT32, (mscc_reduction)99, NULL), "unknown"));
    CHECK(refused(mscc_barrier(comm, &unsized), "struct_size"));
    CHECK(refused(mscc_barrier(NULL, NULL), "comm is NULL"));
    CHECK(refused(mscc_recv(comm, in, 1, MSCC_INT32, WORLD, NULL), "peer (src) is 3"));
    const mscc_call_options on_gpu = {.struct_size = sizeof on_gpu, .engine = MSCC_CUDA};
    CHECK(mscc_has_cuda() || (mscc_barrier(comm, &on_gpu) == MSCC_ERR_UNSUPPORTED &&
                              strstr(mscc_last_error(), "built without nvcc")));
}

static void *play(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const mscc_comm_options options = options_for(rank);
    int32_t *in = malloc(sizeof *in * WORLD * COUNT), *out = malloc(sizeof *out * WORLD * COUNT);
    mscc_comm *comm = NULL;
    OK(mscc_comm_create(&options, &comm));
    CHECK(in && out && mscc_comm_rank(comm) == rank && mscc_comm_world_size(comm) == WORLD);
    bad_input(comm, in);
    out_of_place_collectives(comm, rank, in, out);
    calls_that_return_at_once(comm, rank, in, out);
    OK(mscc_barrier(comm, NULL));
    CHECK(mscc_all_reduce(comm, in, in, 4 + (rank == 2), MSCC_INT32, MSCC_SUM, NULL) ==
          MSCC_ERR_MISMATCH);
    CHECK(mscc_comm_check(comm) == MSCC_ERR_MISMATCH && strstr(mscc_last_error(), "count=5"));
    mscc_comm_destroy(comm);
    free(in);
    free(out);
    return NULL;
}

int main(void) {
    for (int round = 0; round < 3; round++) {
        OK(mscc_unique_id_create(&id));
        on_threads(WORLD, play);
    }
    mscc_comm *comm = NULL;
    const mscc_comm_options options = options_for(0);
    CHECK(refused(mscc_comm_create(&options, &comm), "this id has been used") && !comm);
    memset(&id, 7, sizeof id);
    CHECK(refused(mscc_comm_create(&options, &comm), "not one that mscc_unique_id_create made"));

    const struct {
        mscc_comm_options known;
        int64_t unknown;
    } newer = {{.struct_size = sizeof newer}, 1};
    CHECK(mscc_comm_create(&newer.known, &comm) == MSCC_ERR_UNSUPPORTED);
    puts("passed");
    return 0;
}
