/* Errors posted in the store, by a rank whose set-up fails before it can reach the others: it may
 * have no descriptor for a socket, or use another protocol version.
 *
 * A store outlives attempts and even processes, so a notice counts only if it is newer than the
 * reader's process, than the end of its previous attempt under the same name, and than its whole
 * job's last bootstrap: a restarted job reuses its groups' names. A notice from another machine
 * shares no clock with us, and counts if it names the bootstrap that we have joined. These
 * functions wait for the store. Call them without the lock. */
#pragma once

#include "control/message.h"

typedef struct mscc_store_errors {
    const mscc_store *store; /* NULL if there is none, or it has failed */
    uint64_t name;
    uint64_t bootstrap_id; /* from the latest root address */
    bool joined;           /* that root has answered */
    int64_t next_look;     /* for a set-up that is waiting */
} mscc_store_errors;

#define MSCC_STORE_ERRORS_EVERY (50 * MSCC_MS) /* so a set-up that does not wait never looks */
/* The pause between polls of the store grows by this much for each rank of the group. */
#define MSCC_STORE_TURN (MSCC_MS / 10)

mscc_store_errors mscc_store_errors_open(const mscc_store *store, const char *name);
void mscc_store_errors_close(mscc_store_errors *errors);
void mscc_store_errors_forget_before(int64_t moment);

/* False if no rank has posted a failure of this attempt. */
bool mscc_store_errors_read(mscc_store_errors *errors, mscc_comm_error *error);

/* The first notice of an attempt stays. */
void mscc_store_errors_post(mscc_store_errors *errors, mscc_status status, const char *text);
