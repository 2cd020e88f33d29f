/* The store as a notice board, for a rank whose set-up fails before it can reach the others: it may
 * have no descriptor for a socket, or speak another version of their protocol.
 *
 * A store outlives attempts and even processes, so a notice counts only if it is younger than the
 * reader's process, than the end of its previous attempt under the same name, and than the moment
 * when its whole job last met: a job that starts afresh uses its groups' names again. One from
 * another machine has no clock in common with ours, and counts if it names the meeting that we have
 * joined. These functions wait for the store. Call them without the lock. */
#pragma once

#include "base/system.h"
#include "control/message.h"

typedef struct mscc_board {
    const mscc_store *store; /* NULL if there is none, or it has failed */
    uint64_t name;
    uint64_t meeting;  /* of the latest invitation */
    bool joined;       /* its host has answered */
    int64_t next_look; /* for a set-up that is waiting */
} mscc_board;

#define MSCC_BOARD_EVERY (50 * MSCC_MS) /* so a set-up that does not wait never looks */
/* What each rank adds to every rank's pause between looks. */
#define MSCC_STORE_TURN (MSCC_MS / 10)

mscc_board mscc_board_open(const mscc_store *store, const char *name);
void mscc_board_close(mscc_board *board);
void mscc_board_forget_before(int64_t moment);

/* False if no rank has posted a failure of this attempt. */
bool mscc_board_read(mscc_board *board, mscc_verdict *verdict);

/* The first notice of an attempt stays. */
void mscc_board_post(mscc_board *board, mscc_status status, const char *text);
