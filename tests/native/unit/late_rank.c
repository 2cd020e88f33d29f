/* One rank is slow at every step of creating a communicator, so that the others' first calls reach
 * it before it has finished. Ranks are threads.
 *
 * usage: late_rank NODE_OF_RANK... */
#include "base/system.h"
#include "check.h"

enum { MOST_RANKS = 8 };

static int world, late;
static char **host_ids;
static mscc_unique_id id;
static _Thread_local bool is_slow;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_mscc_lock(void);

void __wrap_mscc_lock(void) {
    if (is_slow) mscc_sleep(5 * MSCC_MS);
    __real_mscc_lock();
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void send_to_late(mscc_comm *comm, int rank) {
    if (rank != late) OK(mscc_send(comm, &rank, 1, MSCC_INT32, late, NULL));
    for (int peer = 0, got = -1; rank == late && peer < world; peer++) {
        if (peer != late) OK(mscc_recv(comm, &got, 1, MSCC_INT32, peer, NULL));
        CHECK(peer == late || got == peer);
    }
}

static void receive_from_late(mscc_comm *comm, int rank) {
    int got = rank;
    if (rank != late) OK(mscc_recv(comm, &got, 1, MSCC_INT32, late, NULL));
    for (int peer = 0; rank == late && peer < world; peer++) {
        if (peer != late) OK(mscc_send(comm, &peer, 1, MSCC_INT32, peer, NULL));
    }
    CHECK(got == rank);
}

static void all_to_all(mscc_comm *comm, int rank) {
    int sent[MOST_RANKS], got[MOST_RANKS];
    for (int peer = 0; peer < world; peer++) sent[peer] = rank * world + peer;
    OK(mscc_all_to_all(comm, sent, got, 1, MSCC_INT32, NULL));
    for (int peer = 0; peer < world; peer++) CHECK(got[peer] == peer * world + rank);
}

static void (*first_call)(mscc_comm *comm, int rank); /* with NULL, ranks leave at once */

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = world,
                                       .timeout_ms = 30000,
                                       .id = &id,
                                       .host_id = host_ids[rank]};
    mscc_comm *comm = NULL;
    is_slow = rank == late;
    OK(mscc_comm_create(&options, &comm));
    is_slow = false;
    if (first_call) first_call(comm, rank);
    mscc_comm_destroy(comm);
    return NULL;
}

int main(int argc, char **argv) {
    const __typeof__(first_call) calls[] = {NULL, send_to_late, receive_from_late, all_to_all};
    world = argc - 1;
    host_ids = argv + 1;
    CHECK(world >= 2 && world <= MOST_RANKS);
    for (late = 0; late < world; late++) {
        for (size_t i = 0; i < MSCC_COUNT(calls); i++) {
            first_call = calls[i];
            OK(mscc_unique_id_create(&id));
            on_threads(world, run_rank);
        }
    }
    puts("passed");
    return 0;
}
