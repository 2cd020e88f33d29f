/* Checks and times mscc_all_reduce and MPI_Allreduce on float32, in the same processes.
 *
 * usage: mpirun c_abi BYTES[,BYTES...] [CPU OF RANK 0, OF RANK 1 ...]
 * Prints a JSON object for each size and method, with the slowest rank's µs a call in each round.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <mscc.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 7, CALLS = 500, METHODS = 4 };

typedef struct {
    bool ours, in_place;
} method;

static const method methods[METHODS] = {{.ours = true, .in_place = true},
                                        {.ours = true, .in_place = false},
                                        {.ours = false, .in_place = true},
                                        {.ours = false, .in_place = false}};
static int rank, world;
static mscc_comm *comm;

static void require(bool condition, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "rank %d: %s\n", rank, complaint);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void require_ok(mscc_status status) {
    if (status != MSCC_OK) require(false, mscc_last_error());
}

static void all_reduce(method how, const float *input, float *output, int count) {
    if (how.ours)
        require_ok(mscc_all_reduce(comm, how.in_place ? output : input, output, (size_t)count,
                                   MSCC_FLOAT32, MSCC_SUM, NULL));
    else
        MPI_Allreduce(how.in_place ? MPI_IN_PLACE : input, output, count, MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
}

/* One checked call, which also lines the ranks up, then the timed ones. */
static double round_us(method how, float *input, float *output, int count) {
    for (int i = 0; i < count; i++) input[i] = output[i] = (float)(i + rank);
    all_reduce(how, input, output, count);
    for (int i = 0; i < count; i++)
        require(output[i] == (float)(i * world + world * (world - 1) / 2), "a result is wrong");
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int call = 0; call < CALLS; call++) all_reduce(how, input, output, count);
    double each = (MPI_Wtime() - began) * 1e6 / CALLS;
    MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return each;
}

static void measure(int bytes) {
    int count = bytes / (int)sizeof(float);
    float *input = malloc((size_t)bytes), *output = malloc((size_t)bytes);
    require(input && output, "out of memory");
    double times[METHODS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int m = 0; m < METHODS; m++)
            times[m][round] = round_us(methods[m], input, output, count);
    for (int m = 0; m < METHODS && rank == 0; m++) {
        printf("{\"size\": %d, \"kind\": \"%s\", \"path\": \"%s\", \"rounds_us\": [", bytes,
               methods[m].ours ? "mscc" : "Open MPI", methods[m].in_place ? "in_place" : "apart");
        for (int round = 0; round < ROUNDS; round++)
            printf("%g%s", times[m][round], round + 1 < ROUNDS ? ", " : "]}\n");
    }
    fflush(stdout);
    free(input);
    free(output);
}

static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    require(sched_setaffinity(0, sizeof set, &set) == 0, "cannot have that CPU");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    require(argc > 1, "give the sizes in bytes");
    if (argc >= 2 + world) pin(atoi(argv[2 + rank]));

    mscc_unique_id id;
    if (rank == 0) require_ok(mscc_unique_id_create(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    mscc_comm_options options = {
        .struct_size = sizeof options, .rank = rank, .world_size = world, .id = &id};
    require_ok(mscc_comm_create(&options, &comm));

    for (char *size = strtok(argv[1], ","); size; size = strtok(NULL, ",")) measure(atoi(size));
    mscc_comm_destroy(comm);
    MPI_Finalize();
    return 0;
}
