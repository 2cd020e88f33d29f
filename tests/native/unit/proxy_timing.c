/* Two nodes, whose proxies are as slow or as busy as a large machine's can be.
 * Ranks are threads.
 *
 * usage: proxy_timing slow | busy | lossy, the last over an RDMA net */
#include <stdatomic.h>
#include <string.h>

#include "base/system.h"
#include "check.h"
#include "proxy/proxy_state.h"
#include "transport/net/rdma/provider.h"

/* The proxy itself sends up to four large puts that are queued behind a small one. BYTES takes more
 * than four, so the last is the TCP sender's however the threads are scheduled. */
enum { FEW_BYTES = 1000, BYTES = 1 << 20 };

static int world = 2;
static mscc_unique_id id;
static void (*scene)(mscc_comm *comm, int rank);
static atomic_bool has_other_traffic, is_over;
static atomic_int flushes;
static _Thread_local bool is_leaving;

static const mscc_rdma_provider *_Atomic real;
static mscc_rdma_provider lossy;
static atomic_int lost;

/* The acknowledgement of the one message with data never comes. */
static mscc_status lossy_poll(mscc_port_queue *queue, mscc_completion *done, bool *found) {
    for (;; lost++) {
        MSCC_TRY(real->poll(queue, done, found));
        if (!*found || !done->request->path || done->request->message_bytes < FEW_BYTES)
            return MSCC_OK;
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
bool __real_mscc_proxy_help(void *proxy, bool leaving);
void __real_mscc_conn_flush(const mscc_net_conn *conn, uint64_t first, uint64_t end);

__typeof__(mscc_nic_of) __real_mscc_nic_of;
void __real_mscc_socket_close(int socket);

mscc_status __wrap_mscc_nic_of(const mscc_rdma_provider *provider,
                               const mscc_nic_port *const ports[], uint32_t count,
                               const mscc_nic **nic) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!real) {
        lossy = *(real = provider);
        lossy.poll = lossy_poll;
    }
    pthread_mutex_unlock(&lock);
    return __real_mscc_nic_of(&lossy, ports, count, nic);
}

void __wrap_mscc_socket_close(int socket) {
    __real_mscc_socket_close(socket);
    if (!is_leaving) return;
    mscc_unlock(); /* which the other ranks share */
    mscc_sleep(50 * MSCC_MS);
    mscc_lock();
}

bool __wrap_mscc_has_cores_to_spare(void) {
    return true;
}

bool __wrap_mscc_proxy_help(void *proxy, bool leaving) {
    return __real_mscc_proxy_help(proxy, leaving) || has_other_traffic;
}

/* Only the TCP sender's calls come here. */
void __wrap_mscc_conn_flush(const mscc_net_conn *conn, uint64_t first, uint64_t end) {
    flushes++;
    mscc_sleep(150 * MSCC_MS);
    __real_mscc_conn_flush(conn, first, end);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- A peer has all of a message, and leaves, before its sender has noted that it is sent ---- */

static char inputs[2][BYTES], outputs[2][2 * BYTES];

static void send_and_leave(mscc_comm *comm, int rank) {
    if (rank == 0) OK(mscc_send(comm, inputs[0], MSCC_LARGE_PUT, MSCC_UINT8, 1, NULL));
    if (rank == 1) OK(mscc_recv(comm, outputs[1], MSCC_LARGE_PUT, MSCC_UINT8, 0, NULL));
}

/* Between two ranks that no connection for collectives joins. */
static void send_little_and_leave(mscc_comm *comm, int rank) {
    if (rank == 0) OK(mscc_send(comm, inputs[0], FEW_BYTES, MSCC_UINT8, 3, NULL));
    if (rank == 3) OK(mscc_recv(comm, outputs[1], FEW_BYTES, MSCC_UINT8, 0, NULL));
    is_leaving = rank == 3;
}

static void gather_and_leave(mscc_comm *comm, int rank) {
    const mscc_block none = {NULL, 0}, input = {inputs[0], BYTES};
    const mscc_block blocks[] = {{outputs[rank], BYTES}, none};
    OK(mscc_all_gather_blocks(comm, rank == 0 ? input : none, blocks, MSCC_UINT8, NULL));
}

/* ---- A call times out although each of the proxy's rounds has something else to move --------- */

static void await_absent(mscc_comm *comm, int rank, mscc_status (*call)(mscc_comm *comm)) {
    OK(mscc_barrier(comm, NULL));
    for (int naps = 0; rank == 1 && !is_over; naps++) {
        CHECK(naps < 2000);
        mscc_sleep(10 * MSCC_MS);
    }
    if (rank == 1) return;
    mscc_comm_set_timeout(comm, 200);
    has_other_traffic = true;
    CHECK(call(comm) == MSCC_ERR_TIMEOUT);
    has_other_traffic = false;
    is_over = true;
}

static mscc_status receive(mscc_comm *comm) {
    return mscc_recv(comm, outputs[0], 1, MSCC_UINT8, 1, NULL);
}

static mscc_status sum(mscc_comm *comm) {
    return mscc_all_reduce(comm, inputs[0], outputs[0], 1, MSCC_UINT8, MSCC_SUM, NULL);
}

static void receive_in_vain(mscc_comm *comm, int rank) {
    await_absent(comm, rank, receive);
}

static void sum_in_vain(mscc_comm *comm, int rank) {
    await_absent(comm, rank, sum);
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = world,
                                       .timeout_ms = 30000,
                                       .id = &id,
                                       .host_id = rank < world / 2 ? "a" : "b"};
    mscc_comm *comm = NULL;
    OK(mscc_comm_create(&options, &comm));
    scene(comm, rank);
    mscc_comm_destroy(comm);
    return NULL;
}

static void play(__typeof__(scene) next) {
    scene = next;
    is_over = false;
    flushes = 0;
    OK(mscc_unique_id_create(&id));
    on_threads(world, run_rank);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strcmp(argv[1], "slow") == 0) {
        play(send_and_leave);
        CHECK(flushes > 0);
        play(gather_and_leave);
        CHECK(flushes > 0);
    } else if (strcmp(argv[1], "lossy") == 0) {
        world = 4;
        play(send_little_and_leave);
        CHECK(lost > 0);
    } else {
        play(receive_in_vain);
        play(sum_in_vain);
    }
    puts("passed");
    return 0;
}
