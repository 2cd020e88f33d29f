/* Teams that post to a port faster than its proxy reads. */
#include "hooks.h"
#include "kernels/protocol/port.h"

enum { TEAMS = 4, EACH = 5 * MSCC_FIFO_ENTRIES };

#define LARGE (5ULL << 32)

static mscc_fifo fifo;
static mscc_port_state state;
static uint64_t payloads[TEAMS][EACH];

static bool no_help(void *proxy, bool leaving) {
    (void)proxy, (void)leaving;
    return false;
}

static const mscc_proxy_port port = {&fifo, &state, no_help, NULL};

static void read_all(void) {
    uint64_t next[TEAMS] = {0};
    /* By then every team is held back. */
    while (mscc_load_relaxed(&state.posted) < MSCC_FIFO_ENTRIES + TEAMS) sched_yield();
    mscc_sleep(10 * MSCC_MS);
    CHECK(mscc_load_relaxed(&state.posted) == MSCC_FIFO_ENTRIES + TEAMS);
    for (uint64_t number = 0; number < (uint64_t)TEAMS * EACH; number++) {
        const __typeof__(fifo.entries[0]) *entry = &fifo.entries[number % MSCC_FIFO_ENTRIES];
        while (mscc_load_acquire(&entry->stamp) != number + 1) sched_yield();
        const mscc_port_request request = entry->request;
        CHECK(request.peer < TEAMS && request.bytes == LARGE + next[request.peer]++);
        CHECK(payloads[request.peer][request.bytes - LARGE] == request.bytes);
        mscc_store_release(&fifo.taken, number + 1);
    }
}

static void *play(void *argument) {
    const uint64_t team = (uint64_t)argument;
    jitter_state = team;
    if (team == TEAMS) read_all();
    for (uint64_t i = 0; team < TEAMS && i < EACH; i++) {
        payloads[team][i] = LARGE + i;
        mscc_port_post(&port, (mscc_port_request){.peer = team, .bytes = LARGE + i});
    }
    return NULL;
}

int main(void) {
    on_threads(TEAMS + 1, play);
    /* Once the proxy has gone, a post to a full FIFO gives up, and overwrites nothing. */
    fifo.closed = 1;
    for (uint64_t i = 0; i <= MSCC_FIFO_ENTRIES; i++) {
        mscc_port_post(&port, (mscc_port_request){.value = i});
    }
    CHECK(fifo.entries[0].request.value == 0);
    puts("passed");
    return 0;
}
