#include "comm/store_errors.h"

#include <stdio.h>
#include <string.h>

#include "control/unix_socket.h"

/* The key and the notice are the same in every version. */
#define KEY "mscc/failure"

typedef struct notice {
    uint64_t node; /* whose clock it is */
    int64_t at;
    uint64_t bootstrap_id;
    mscc_comm_error comm_error; /* up to the end of its text */
} notice;

/* By the hash of a name. A collision can only hide a notice, and the wait then times out. */
static _Atomic int64_t attempt_ended_at[251];

static _Atomic int64_t forgotten_before;

static _Atomic int64_t *end_of_previous(const mscc_store_errors *store_errors) {
    return &attempt_ended_at[store_errors->name % MSCC_COUNT(attempt_ended_at)];
}

mscc_store_errors mscc_store_errors_open(const mscc_store *store, const char *name) {
    return (mscc_store_errors){.store = store,
                               .name = mscc_hash(name ? name : ""),
                               .next_look = mscc_now() + MSCC_STORE_ERRORS_EVERY};
}

void mscc_store_errors_close(mscc_store_errors *store_errors) {
    *end_of_previous(store_errors) = mscc_now();
    store_errors->store = NULL;
}

void mscc_store_errors_forget_before(int64_t moment) {
    forgotten_before = moment;
}

bool mscc_store_errors_read(mscc_store_errors *store_errors, mscc_comm_error *comm_error) {
    notice found = {0};
    size_t bytes = 0;
    const mscc_store *store = store_errors->store;
    if (store && store->get(store->context, KEY, &found, sizeof found - 1, &bytes) != 0) {
        store_errors->store = NULL;
    }
    store_errors->next_look = mscc_now() + MSCC_STORE_ERRORS_EVERY;
    *comm_error = found.comm_error;
    if (!store_errors->store || bytes == 0 || !mscc_comm_error_is_sound(comm_error)) return false;
    if (found.node != mscc_socket_node())
        return store_errors->joined && found.bootstrap_id == store_errors->bootstrap_id;
    return found.at > *end_of_previous(store_errors) && found.at > forgotten_before &&
           found.at > mscc_process_start();
}

void mscc_store_errors_post(mscc_store_errors *store_errors, mscc_status status, const char *text) {
    /* Stamped before the read: if two ranks post at once, both notices predate both ends. */
    notice own = {.node = mscc_socket_node(),
                  .at = mscc_now(),
                  .bootstrap_id = store_errors->bootstrap_id,
                  .comm_error.status = status};
    snprintf(own.comm_error.text, sizeof own.comm_error.text, "%s", text);
    mscc_comm_error earlier;
    if (mscc_store_errors_read(store_errors, &earlier) || !store_errors->store) return;
    store_errors->store->set(store_errors->store->context, KEY, &own,
                             offsetof(notice, comm_error.text) + strlen(own.comm_error.text) + 1);
}
