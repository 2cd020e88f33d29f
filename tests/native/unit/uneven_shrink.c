/* A rank dies when some survivors have the shrunken communicator and others are still creating it.
 * They must then make one communicator, from the parent and the child, and lose no rank that lives.
 *
 * usage: uneven_shrink NODES LATE, such as aabbb 01100: each rank's node, and whether it is late */
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "processes.h"

enum { RANKS = 5, DIES_FIRST = 0, DIES_NEXT = 3, SURVIVORS = 3 };

static struct {
    mscc_unique_id id;
    atomic_bool has_id;
    atomic_int joined, shrunk, finished;
} *shared;

static const char *nodes, *late;
static bool is_late;

static void meet(atomic_int *count, int ranks) {
    for (++*count; *count < ranks;) mscc_sleep(MSCC_MS);
}

/* The last step of creation, for a rank that is given a GPU. */
/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(mscc_comm_prepare) __wrap_mscc_comm_prepare;

mscc_status __wrap_mscc_comm_prepare(mscc_comm *comm, int device) {
    (void)device;
    if (!is_late) return MSCC_OK;
    is_late = false;
    meet(&shared->shrunk, RANKS - 1);
    while (mscc_comm_check(comm) == MSCC_OK) mscc_sleep(MSCC_MS);
    return mscc_comm_check(comm);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static mscc_comm_options options_on(const char *node) {
    return (mscc_comm_options){.struct_size = sizeof(mscc_comm_options),
                               .timeout_ms = 10000,
                               .host_id = node,
                               .prepare_device = 1};
}

/* Replaces `*comm`, if that succeeds. */
static mscc_status shrink(mscc_comm **comm, const char *node) {
    int32_t lost[RANKS], ranks[RANKS];
    mscc_comm_options options = options_on(node);
    const size_t losses = mscc_comm_lost_ranks(*comm, lost, RANKS);
    for (int rank = 0, passed = 0; rank < mscc_comm_world_size(*comm); rank++) {
        if (rank == mscc_comm_rank(*comm)) options.rank = options.world_size;
        if ((size_t)passed < losses && lost[passed] == rank) {
            passed++;
        } else {
            ranks[options.world_size++] = rank;
        }
    }
    options.parent = *comm;
    options.parent_ranks = ranks;
    options.replaces_parent = true;
    mscc_comm *child = NULL;
    const mscc_status status = mscc_comm_create(&options, &child);
    if (status != MSCC_OK) return status;
    mscc_comm_destroy(*comm);
    *comm = child;
    return MSCC_OK;
}

static int32_t sum_of(mscc_comm *comm, int32_t term) {
    return mscc_all_reduce(comm, &term, &term, 1, MSCC_INT32, MSCC_SUM, NULL) == MSCC_OK ? term
                                                                                         : -1;
}

static void run(int rank) {
    const char node[] = {nodes[rank], '\0'};
    if (rank == 0) OK(mscc_unique_id_create(&shared->id));
    if (rank == 0) shared->has_id = true;
    while (!shared->has_id) mscc_sleep(MSCC_MS);
    mscc_comm_options options = options_on(node);
    options.rank = rank;
    options.world_size = RANKS;
    options.id = &shared->id;
    mscc_comm *comm = NULL;
    OK(mscc_comm_create(&options, &comm));
    meet(&shared->joined, RANKS);
    if (rank == DIES_FIRST) _exit(0);
    CHECK(sum_of(comm, 1) == -1);

    is_late = late[rank] == '1';
    if (is_late) {
        CHECK(shrink(&comm, node) == MSCC_ERR_PEER);
    } else {
        OK(shrink(&comm, node));
        meet(&shared->shrunk, RANKS - 1);
        if (rank == DIES_NEXT) _exit(0);
        CHECK(sum_of(comm, 1) == -1);
    }
    OK(shrink(&comm, node));
    CHECK(mscc_comm_world_size(comm) == SURVIVORS);
    CHECK(sum_of(comm, 1 << rank) == (1 << RANKS) - 1 - (1 << DIES_FIRST) - (1 << DIES_NEXT));
    meet(&shared->finished, SURVIVORS);
    mscc_comm_destroy(comm);
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && strlen(argv[1]) == RANKS && strlen(argv[2]) == RANKS);
    nodes = argv[1];
    late = argv[2];
    shared = shared_memory(sizeof *shared);
    in_processes(RANKS, run);
    puts("passed");
    return 0;
}
