/* The slots that a user's connection over a network brings, and the memory that they name. */
#include "channels/net_connection_state.h"
#include "fuzz.h"

enum { BYTES = 1000 };

/* Random bytes would never hit an id or a range, so `hints` may put likely ones in. */
static mscc_net_connection_header take_header(input *from, const mscc_memory *memory) {
    const uint32_t hints = take_below(from, 16);
    mscc_net_connection_header header = {0};
    take(from, &header, offsetof(mscc_net_connection_header, padding));
    if (hints & 1) header.memory = memory->id;
    if (hints & 2) header.offset %= BYTES + 2;
    if (hints & 4) header.bytes %= BYTES + 2;
    if (hints & 8) header.kind %= MSCC_SLOT_FLUSH + 1;
    return header;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input from = {data, size};
    mscc_comm *comm = lone_comm();
    mscc_memory *memory = NULL;
    mscc_connection *connection = NULL;
    char *bytes = malloc(BYTES);
    OK(mscc_memory_register(comm, bytes, BYTES, MSCC_ETHERNET, &memory));
    OK(mscc_connection_open(comm, 0, 0, MSCC_ETHERNET, MSCC_CPU, &connection));
    OK(mscc_connection_finish(connection));

    mscc_net_connection *conn = connection->conn;
    const uint64_t slots = 1 + take_below(&from, 3);
    pthread_mutex_lock(conn->lock);
    for (uint64_t i = 0; i < slots; i++)
        conn->memory->in.slots[i].header = take_header(&from, memory);
    __atomic_store_n(&conn->memory->words[MSCC_NET_CONNECTION_ARRIVED], slots, __ATOMIC_RELEASE);
    mscc_proxy_make_due(conn->proxy, &conn->task);
    mscc_proxy_wake(conn->proxy);
    while (conn->delivered < slots && comm->status == MSCC_OK) {
        mscc_wait_until(&conn->changed, conn->lock, mscc_now() + MSCC_MS / 10);
    }
    pthread_mutex_unlock(conn->lock);

    mscc_comm_abort(comm);
    mscc_connection_destroy(connection);
    mscc_memory_destroy(memory);
    mscc_comm_destroy(comm);
    free(bytes);
    return 0;
}
