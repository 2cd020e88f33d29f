/* A job of three shrinks to two. Rank 0 destroys the new communicator while rank 1 is still
 * creating it, and rank 1 must then know that no later group can have rank 0.
 *
 * usage: late_child NODE NODE NODE */
#include <stdatomic.h>
#include <string.h>

#include "base/system.h"
#include "bootstrap/bootstrap.h"
#include "processes.h"

static struct {
    char root[sizeof(mscc_unique_id)];
    atomic_size_t root_bytes;
    atomic_bool is_over;
} *shared;

static char **nodes;
static _Thread_local bool is_slow;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_mscc_lock(void);

void __wrap_mscc_lock(void) {
    if (is_slow) mscc_sleep(20 * MSCC_MS);
    __real_mscc_lock();
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* A store that keeps only the root's address. */
static int set(void *context, const char *key, const void *value, size_t bytes) {
    (void)context;
    if (strcmp(key, MSCC_ROOT_ADDRESS_KEY) != 0) return 0;
    memcpy(shared->root, value, bytes);
    shared->root_bytes = bytes;
    return 0;
}

static int get(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    (void)context;
    *bytes = strcmp(key, MSCC_ROOT_ADDRESS_KEY) == 0 ? shared->root_bytes : 0;
    memcpy(value, shared->root, MSCC_MIN_OF(*bytes, capacity));
    return 0;
}

static mscc_status create(mscc_comm_options options, const char *node, mscc_comm **out) {
    options.struct_size = sizeof options;
    options.timeout_ms = 20000;
    options.host_id = node;
    return mscc_comm_create(&options, out);
}

static void run_rank(int rank) {
    const char *node = nodes[rank];
    const mscc_store store = {NULL, set, get};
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
    in_processes(3, run_rank);
    puts("passed");
    return 0;
}
