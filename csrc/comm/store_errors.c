#include "comm/store_errors.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "control/unix_socket.h"

/* The key and the notice are the same in every version. */
#define KEY "mscc/failure"

typedef struct notice {
    uint64_t node; /* whose clock it is */
    int64_t at;
    uint64_t meeting;
    mscc_verdict verdict; /* up to the end of its text */
} notice;

/* By the hash of a name. A collision can only hide a notice, and the wait then times out. */
static _Atomic int64_t attempt_ended_at[251];

static _Atomic int64_t forgotten_before;

static _Atomic int64_t *end_of_previous(const mscc_board *board) {
    return &attempt_ended_at[board->name % MSCC_COUNT(attempt_ended_at)];
}

mscc_board mscc_board_open(const mscc_store *store, const char *name) {
    return (mscc_board){.store = store,
                        .name = mscc_hash(name ? name : ""),
                        .next_look = mscc_now() + MSCC_BOARD_EVERY};
}

void mscc_board_close(mscc_board *board) {
    *end_of_previous(board) = mscc_now();
    board->store = NULL;
}

void mscc_board_forget_before(int64_t moment) {
    forgotten_before = moment;
}

bool mscc_board_read(mscc_board *board, mscc_verdict *verdict) {
    notice found = {0};
    size_t bytes = 0;
    const mscc_store *store = board->store;
    if (store && store->get(store->context, KEY, &found, sizeof found - 1, &bytes) != 0) {
        board->store = NULL;
    }
    board->next_look = mscc_now() + MSCC_BOARD_EVERY;
    *verdict = found.verdict;
    if (!board->store || bytes == 0 || !mscc_verdict_is_sound(verdict)) return false;
    if (found.node != mscc_socket_node()) return board->joined && found.meeting == board->meeting;
    return found.at > *end_of_previous(board) && found.at > forgotten_before &&
           found.at > mscc_process_start();
}

void mscc_board_post(mscc_board *board, mscc_status status, const char *text) {
    /* Dated before the look. If two ranks post at once, both notices then precede both ends. */
    notice own = {.node = mscc_socket_node(),
                  .at = mscc_now(),
                  .meeting = board->meeting,
                  .verdict.status = status};
    snprintf(own.verdict.text, sizeof own.verdict.text, "%s", text);
    mscc_verdict earlier;
    if (mscc_board_read(board, &earlier) || !board->store) return;
    board->store->set(board->store->context, KEY, &own,
                      offsetof(notice, verdict.text) + strlen(own.verdict.text) + 1);
}
