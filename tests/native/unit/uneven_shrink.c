/* A rank dies when some survivors have the shrunken communicator and others are still creating it.
 * They must then make one communicator, from the parent and the child, and lose no rank that lives.
 *
 * usage: uneven_shrink NODES ROLES, with a character for each rank, such as aabbb 1p.2.
 * Role 1 dies before the shrinking, 2 at its end, 3 after it, and 4 when the next attempt waits for
 * it. Role p keeps the parent. Role 5 does too, and then dies as 4 does. */
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/system.h"
#include "control/service.h"
#include "internode/net_vote.h"
#include "shared_store.h"

enum { MOST_RANKS = 16 };

static struct {
    atomic_int joined, shrunk, failed, silent[3], finished;
} *shared;

static mscc_store store;
static const char *nodes, *roles;
static bool is_late;

/* ThreadSanitizer would linger in _exit for a second. */
static void die(void) {
    syscall(SYS_exit_group, 0);
}

/* Has a bit for each rank with one of these roles. */
static int ranks_with(const char *wanted) {
    int ranks = 0;
    for (int rank = 0; roles[rank]; rank++) ranks |= (strchr(wanted, roles[rank]) != NULL) << rank;
    return ranks;
}

static void meet(atomic_int *count, const char *wanted) {
    for (++*count; *count < __builtin_popcount(ranks_with(wanted));) mscc_sleep(MSCC_MS);
}

/* The last step of creation, for a rank that is given a GPU. */
/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(mscc_comm_prepare) __wrap_mscc_comm_prepare;

mscc_status __wrap_mscc_comm_prepare(mscc_comm *comm, int device) {
    (void)device;
    if (!is_late) return MSCC_OK;
    is_late = false;
    meet(&shared->shrunk, "2345p.");
    while (mscc_comm_check(comm) == MSCC_OK) mscc_sleep(MSCC_MS);
    return mscc_comm_check(comm);
}

/* Ranks open their links after this step. Those of role 5 must be the first to. */
__typeof__(mscc_net_vote_end) __real_mscc_net_vote_end, __wrap_mscc_net_vote_end;

mscc_status __wrap_mscc_net_vote_end(mscc_comm *comm, const mscc_net_vote *vote,
                                     const mscc_readiness *all) {
    const bool yields = ranks_with("5") && roles[comm->members[comm->rank].origin_rank] != '5';
    for (const int64_t until = mscc_now() + 50 * MSCC_MS; yields && mscc_now() < until;)
        mscc_await_news(until);
    return __real_mscc_net_vote_end(comm, vote, all);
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
    int32_t lost[MOST_RANKS], ranks[MOST_RANKS];
    mscc_comm_options options = options_on(node);
    const size_t losses = mscc_comm_lost_ranks(*comm, lost, MOST_RANKS);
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
    CHECK(status != MSCC_ERR_TIMEOUT);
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
    mscc_comm_options options = options_on(node);
    options.rank = rank;
    options.world_size = (int)strlen(roles);
    options.store = &store;
    mscc_comm *comm = NULL;
    OK(mscc_comm_create(&options, &comm));
    meet(&shared->joined, "12345p.");
    if (roles[rank] == '1') die();
    CHECK(sum_of(comm, 1) == -1);

    is_late = strchr("p5", roles[rank]);
    if (is_late) {
        CHECK(shrink(&comm, node) == MSCC_ERR_PEER);
    } else {
        OK(shrink(&comm, node));
        meet(&shared->shrunk, "2345p.");
        if (roles[rank] == '2') die();
        CHECK(sum_of(comm, 1) == -1);
    }
    meet(&shared->failed, "345p.");
    if (strchr("45", roles[rank])) mscc_sleep(300 * MSCC_MS);
    if (strchr("345", roles[rank])) {
        mscc_lock(); /* so that none tells of the death of another of its role */
        meet(&shared->silent[roles[rank] - '3'], (char[]){roles[rank], '\0'});
        die();
    }
    /* Some hear of each later death only as they try, and may try once more than the root. */
    for (int failures = 2 * __builtin_popcount(ranks_with("345")); shrink(&comm, node) != MSCC_OK;)
        CHECK(failures-- > 0);
    CHECK(sum_of(comm, 1 << rank) == ranks_with("p."));
    meet(&shared->finished, "p.");
    mscc_comm_destroy(comm);
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && strlen(argv[1]) == strlen(argv[2]) && strlen(argv[1]) <= MOST_RANKS);
    nodes = argv[1];
    roles = argv[2];
    shared = shared_memory(sizeof *shared);
    store = shared_store();
    in_processes((int)strlen(roles), run);
    puts("passed");
    return 0;
}
