/* One end of a user's connection exits as early as it may, and the other must not fail. */
#include <stdatomic.h>
#include <string.h>

#include "base/system.h"
#include "comm/oob.h"
#include "processes.h"

static struct {
    mscc_unique_id id;
    atomic_bool has_id, has_finished;
} *shared;

static _Atomic int64_t no_news_until;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(mscc_oob_take) __real_mscc_oob_take, __wrap_mscc_oob_take;

bool __wrap_mscc_oob_take(mscc_comm *comm, mscc_kind kind, int from, uint64_t tag,
                          mscc_message *message, int *descriptor) {
    return mscc_now() >= no_news_until &&
           __real_mscc_oob_take(comm, kind, from, tag, message, descriptor);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static mscc_comm *join(int rank) {
    if (rank == 0) OK(mscc_unique_id_create(&shared->id));
    if (rank == 0) shared->has_id = true;
    while (!shared->has_id) mscc_sleep(MSCC_MS);
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = 2,
                                       .timeout_ms = 30000,
                                       .id = &shared->id,
                                       .host_id = rank == 0 ? "a" : "b"};
    mscc_comm *comm = NULL;
    OK(mscc_comm_create(&options, &comm));
    return comm;
}

/* Rank 1 has the signal before its proxy has the socket on which it acknowledges the write. */
static void exit_on_signal(int rank) {
    static char data[8];
    mscc_comm *comm = join(rank);
    mscc_connection *connection = NULL;
    mscc_memory *own = NULL, *theirs = NULL;
    mscc_semaphore *semaphore = NULL;
    OK(mscc_connection_open(comm, 1 - rank, 0, MSCC_ETHERNET, MSCC_CPU, &connection));
    OK(mscc_memory_register(comm, data, sizeof data, MSCC_ETHERNET, &own));
    if (rank == 1) OK(mscc_memory_send(own, 0, 0));
    while (rank == 0 && !shared->has_finished) mscc_sleep(MSCC_MS);
    OK(mscc_connection_finish(connection));
    OK(mscc_semaphore_create(connection, MSCC_HOST_TO_HOST, &semaphore));
    if (rank == 1) {
        no_news_until = mscc_now() + 300 * MSCC_MS;
        shared->has_finished = true;
        OK(mscc_semaphore_wait(semaphore));
        CHECK(data[0] == 7);
        return;
    }
    data[0] = 7;
    OK(mscc_memory_recv(comm, 1, 0, MSCC_CPU, &theirs));
    OK(mscc_connection_write(connection, theirs, 0, own, 0, sizeof data));
    OK(mscc_semaphore_signal(semaphore));
    OK(mscc_connection_flush(connection));
}

/* Rank 0 has no use for the connection, and is gone before rank 1 finishes it. */
static void exit_unconnected(int rank) {
    mscc_comm *comm = join(rank);
    mscc_connection *connection = NULL;
    OK(mscc_connection_open(comm, 1 - rank, 0, MSCC_ETHERNET, MSCC_CPU, &connection));
    while (rank == 1 && !shared->has_finished) mscc_sleep(MSCC_MS);
    if (rank == 1) mscc_sleep(200 * MSCC_MS);
    OK(mscc_connection_finish(connection));
    mscc_connection_destroy(connection);
    OK(mscc_comm_check(comm));
    mscc_comm_destroy(comm);
    shared->has_finished = true;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    shared = shared_memory(sizeof *shared);
    in_processes(2, strcmp(argv[1], "signal") == 0 ? exit_on_signal : exit_unconnected);
    puts("passed");
    return 0;
}
