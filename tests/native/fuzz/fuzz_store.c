/* What a store or an id holds: root addresses and errors. It is linked so that it connects
 * nowhere. */
#include "comm/store_errors.h"
#include "control/unix_socket.h"
#include "fuzz.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name for it */
mscc_status __wrap_mscc_socket_connect(uint64_t name, int *connection) {
    (void)connection;
    return mscc_fail(name % 2 ? MSCC_ERR_PEER : MSCC_ERR_TIMEOUT, "nobody is there");
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
mscc_status __wrap_mscc_tcp_connect(const mscc_net_interface *net_interface, mscc_endpoint to,
                                    bool same_machine, int *connection) {
    (void)net_interface, (void)same_machine;
    return __wrap_mscc_socket_connect(to.port, connection);
}

static int set(void *context, const char *key, const void *value, size_t bytes) {
    (void)context, (void)key, (void)value, (void)bytes;
    return 0;
}

static int get(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    input stored = *(input *)context;
    const bool timely = take_below(&stored, 2);
    *bytes = stored.left;
    take(&stored, value, MSCC_MIN_OF(capacity, stored.left));
    if (timely && strcmp(key, "mscc/failure") == 0) {
        memcpy(value, (uint64_t[]){mscc_socket_node(), (uint64_t)mscc_now()}, 2 * sizeof(uint64_t));
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input from = {data, size};
    const bool by_id = take_below(&from, 8) != 0; /* a store is polled until the time-out */
    const mscc_store store = {&from, set, get};
    mscc_store_errors errors = mscc_store_errors_open(&store, "");
    mscc_comm_error error;
    if (mscc_store_errors_read(&errors, &error)) CHECK(strlen(error.text) < sizeof error.text);

    mscc_unique_id id;
    take(&(input){from.at, from.left}, &id, sizeof id);
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = 1,
                                       .world_size = 2,
                                       .timeout_ms = 1,
                                       .store = by_id ? NULL : &store,
                                       .id = by_id ? &id : NULL};
    mscc_comm *comm = NULL;
    CHECK(mscc_comm_create(&options, &comm) != MSCC_OK && !comm);
    return 0;
}
