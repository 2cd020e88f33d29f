/* The channel cache between two processes, on a stand-in for CUDA IPC. Rank 0 owns the allocations,
 * which are only numbers: the one at `n * SPAN` has `ids[n]`, or is free. */
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "check.h"
#include "core/cache.h"

enum { SPAN = 1 << 20, SHIFT = 1 << 30, BUDGET = 2 * SPAN };
typedef enum order { IDLE, TRIM, SECOND_GROUP, DESTROY_FIRST, DESTROY_SECOND } order;

static struct {
    _Atomic uint64_t ids[8];
    atomic_int open, borrowed;
    atomic_bool hold, refuse;
    _Atomic order order;
    mscc_unique_id groups[2];
} *shared;

static bool identify(int device, uint64_t address, mscc_allocation *allocation) {
    *allocation = (mscc_allocation){shared->ids[address / SPAN], address / SPAN * SPAN, SPAN};
    return device == 0 && allocation->id != 0;
}

static mscc_status lend(int device, const mscc_allocation *allocation, mscc_handle *handle) {
    *handle = (mscc_handle){.base = allocation->base, .device = device};
    return MSCC_OK;
}

static mscc_status borrow(int device, const mscc_handle *handle, bool same_process,
                          uint64_t *address) {
    CHECK(device == 0 && !same_process);
    while (shared->hold) mscc_sleep(MSCC_MS);
    const bool refuse = shared->refuse;
    shared->borrowed++;
    if (refuse) return mscc_fail(MSCC_ERR_CUDA, "refused");
    shared->open++;
    *address = handle->base + SHIFT;
    return MSCC_OK;
}

static void give_back(int device, uint64_t address) {
    CHECK(device == 0 && address >= SHIFT);
    shared->open--;
}

static const mscc_transport stand_in = {
    .identify = identify, .lend = lend, .borrow = borrow, .give_back = give_back};

typedef struct group {
    mscc_comm *comm;
    mscc_control control;
} group;

static group groups[2];

static void join(int number, int rank) {
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = 2,
                                       .id = &shared->groups[number]};
    OK(mscc_comm_create(&options, &groups[number].comm));
    OK(mscc_cache_join(groups[number].comm, &stand_in, 0, BUDGET, &groups[number].control));
    OK(mscc_barrier(groups[number].comm, NULL));
}

#define EVENTUALLY(condition)                                                                 \
    for (const int64_t deadline = mscc_deadline_in(20000); !(condition); mscc_sleep(MSCC_MS)) \
    CHECK(mscc_now() < deadline)

static void obey(void) {
    EVENTUALLY(shared->order != IDLE);
    join(0, 1);
    for (order next = IDLE; next != DESTROY_SECOND; shared->order = IDLE) {
        EVENTUALLY((next = shared->order) != IDLE);
        if (next == TRIM) OK(mscc_trim());
        if (next == SECOND_GROUP) join(1, 1);
        if (next >= DESTROY_FIRST) mscc_comm_destroy(groups[next - DESTROY_FIRST].comm);
    }
}

static void tell(order next) {
    EVENTUALLY(shared->order == IDLE);
    shared->order = next;
    if (next != SECOND_GROUP) EVENTUALLY(shared->order == IDLE);
}

/* The ref that a call gets for allocation `n`. */
static uint32_t use(int number, uint64_t n, bool captured) {
    mscc_call call = {.world = 2, .bulk_sends = 2, .captured = captured};
    call.route[1] = (mscc_route){.send = (const char *)(n * SPAN + 100), .send_bytes = 1000};
    mscc_cache_name_routes(groups[number].comm, &call);
    return call.route[1].send_ref;
}

static bool is_confirmed(int number, uint32_t ref) {
    const mscc_mapping *mapping = &groups[number].control.mappings[ref % MSCC_CACHE_SLOTS][1];
    return ref != 0 && __atomic_load_n(&mapping->ref, __ATOMIC_ACQUIRE) == ref &&
           mapping->shift == SHIFT;
}

static mscc_stats stats(void) {
    mscc_stats now = {.struct_size = sizeof now};
    OK(mscc_stats_get(&now));
    return now;
}

static void lead(void) {
    for (int number = 0; number < 2; number++) OK(mscc_unique_id_create(&shared->groups[number]));
    for (uint64_t n = 1; n < 8; n++) shared->ids[n] = n;
    shared->order = TRIM;
    join(0, 0);

    /* Only what recurs is lent, and a miss does not wait for the peer. */
    shared->hold = true;
    CHECK(use(0, 1, false) == 0 && stats().mapped_bytes == 0);
    const uint32_t first = use(0, 1, false);
    CHECK(first != 0 && !is_confirmed(0, first) && use(0, 1, false) == first &&
          stats().misses == 3);
    shared->hold = false;
    EVENTUALLY(is_confirmed(0, first));
    CHECK(use(0, 1, false) == first && stats().hits == 1 && shared->open == 1);

    /* An address that is reused is another allocation. The freed one counts until it is closed. */
    shared->ids[1] = 101;
    const uint32_t second = use(0, 1, true);
    CHECK(second != 0 && second != first);
    EVENTUALLY(is_confirmed(0, second));
    CHECK(stats().mapped_bytes == BUDGET && use(0, 2, true) == 0 && shared->open == 2);
    tell(TRIM);
    EVENTUALLY(stats().mapped_bytes == SPAN);
    CHECK(shared->open == 1 && use(0, 1, false) == second);

    /* What a peer cannot map stays unconfirmed, and is not asked for again at every call. */
    shared->refuse = true;
    const uint32_t third = use(0, 2, true);
    EVENTUALLY(shared->borrowed == 3);
    tell(TRIM);
    CHECK(use(0, 2, true) == third && !is_confirmed(0, third));
    tell(TRIM);
    CHECK(shared->borrowed == 3);
    shared->refuse = false;

    /* A peer's trim finds what the owner has not noticed, even if it was freed in mid-mapping. */
    shared->ids[2] = 0;
    tell(TRIM);
    shared->hold = true;
    CHECK(use(0, 3, true) != 0);
    shared->ids[3] = 0;
    mscc_cache_sweep();
    shared->hold = false;
    EVENTUALLY(shared->borrowed == 4);
    tell(TRIM);
    EVENTUALLY(stats().mapped_bytes == SPAN);

    /* Groups share a mapping, which lasts as long as the last of them. */
    tell(SECOND_GROUP);
    join(1, 0);
    CHECK(use(1, 1, false) == second);
    EVENTUALLY(is_confirmed(1, second));
    CHECK(shared->borrowed == 4);
    mscc_comm_destroy(groups[0].comm);
    tell(DESTROY_FIRST);
    CHECK(shared->open == 1);
    mscc_comm_destroy(groups[1].comm);
    tell(DESTROY_SECOND);
    EVENTUALLY(stats().mapped_bytes == 0 && shared->open == 0);
}

int main(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    const pid_t peer = fork();
    if (peer == 0) {
        obey();
        return 0;
    }
    lead();
    int status = -1;
    CHECK(waitpid(peer, &status, 0) == peer && status == 0);
    puts("passed");
    return 0;
}
