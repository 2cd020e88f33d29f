/* A job of three shrinks to two. Rank 0 destroys the new communicator while rank 1 is still
 * creating it, and rank 1 must then know that no later group can have rank 0.
 *
 * usage: late_child NODE NODE NODE */
#include <stdatomic.h>

#include "base/system.h"
#include "shared_store.h"

static struct {
    atomic_bool is_over;
} *shared;

static mscc_store store;
static char **nodes;
static _Thread_local bool is_slow;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_mscc_lock(void);

void __wrap_mscc_lock(void) {
    if (is_slow) mscc_sleep(20 * MSCC_MS);
    __real_mscc_lock();
}
/* NOLINTEND(bugprone-reserved-identifier) */

static mscc_status create(mscc_comm_options options, const char *node, mscc_comm **out) {
    options.struct_size = sizeof options;
    options.timeout_ms = 20000;
    options.host_id = node;
    return mscc_comm_create(&options, out);
}

static void run_rank(int rank) {
    const char *node = nodes[rank];
    const int32_t survivors[] = {0, 1}, reversed[] = {1, 0};
    mscc_comm *job = NULL, *child = NULL, *later = NULL;
    OK(create((mscc_comm_options){.rank = rank, .world_size = 3, .store = &store}, node, &job));
    if (rank == 2) return mscc_comm_destroy(job);

    const mscc_comm_options of_child = {
        .rank = rank, .world_size = 2, .parent = job, .parent_ranks = survivors};
    is_slow = rank == 1;
    OK(create(of_child, node, &child));
    is_slow = false;
    mscc_comm_destroy(job);
    if (rank == 1) {
        mscc_unique_id id;
        OK(mscc_unique_id_create(&id));
        const mscc_comm_options of_later = {.world_size = 2, .id = &id, .job_ranks = reversed};
        const mscc_status status = create(of_later, node, &later);
        shared->is_over = true;
        CHECK(status == MSCC_ERR_PEER);
    }
    mscc_comm_destroy(child);
    while (!shared->is_over) mscc_sleep(10 * MSCC_MS);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    nodes = argv + 1;
    shared = shared_memory(sizeof *shared);
    store = shared_store();
    in_processes(3, run_rank);
    puts("passed");
    return 0;
}
