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
    mscc_comm_error error; /* up to the end of its text */
} notice;

/* By the hash of a name. A collision can only hide a notice, and the wait then times out. */
static _Atomic int64_t attempt_ended_at[251];

static _Atomic int64_t forgotten_before;

static _Atomic int64_t *end_of_previous(const mscc_store_errors *errors) {
    return &attempt_ended_at[errors->name % MSCC_COUNT(attempt_ended_at)];
}

mscc_store_errors mscc_store_errors_open(const mscc_store *store, const char *name) {
    return (mscc_store_errors){.store = store,
                               .name = mscc_hash(name ? name : ""),
                               .next_look = mscc_now() + MSCC_STORE_ERRORS_EVERY};
}

void mscc_store_errors_close(mscc_store_errors *errors) {
    *end_of_previous(errors) = mscc_now();
    errors->store = NULL;
}

void mscc_store_errors_forget_before(int64_t moment) {
    forgotten_before = moment;
}

bool mscc_store_errors_read(mscc_store_errors *errors, mscc_comm_error *error) {
    notice found = {0};
    size_t bytes = 0;
    const mscc_store *store = errors->store;
    if (store && store->get(store->context, KEY, &found, sizeof found - 1, &bytes) != 0) {
        errors->store = NULL;
    }
    errors->next_look = mscc_now() + MSCC_STORE_ERRORS_EVERY;
    *error = found.error;
    if (!errors->store || bytes == 0 || !mscc_comm_error_is_sound(error)) return false;
    if (found.node != mscc_socket_node())
        return errors->joined && found.bootstrap_id == errors->bootstrap_id;
    return found.at > *end_of_previous(errors) && found.at > forgotten_before &&
           found.at > mscc_process_start();
}

void mscc_store_errors_post(mscc_store_errors *errors, mscc_status status, const char *text) {
    /* Stamped before the read: if two ranks post at once, both notices predate both ends. */
    notice own = {.node = mscc_socket_node(),
                  .at = mscc_now(),
                  .bootstrap_id = errors->bootstrap_id,
                  .error.status = status};
    snprintf(own.error.text, sizeof own.error.text, "%s", text);
    mscc_comm_error earlier;
    if (mscc_store_errors_read(errors, &earlier) || !errors->store) return;
    errors->store->set(errors->store->context, KEY, &own,
                       offsetof(notice, error.text) + strlen(own.error.text) + 1);
}
