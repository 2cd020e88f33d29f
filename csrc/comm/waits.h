/* What each communicator is waiting for now, and who holds it up in the end. A rank asks those that
 * it has long been waiting for. One that is waiting in turn, in any group, answers with the chain
 * that it has learnt in the same way. Under the service lock. */
#pragma once

#include "comm/error_text.h"

enum { MSCC_OPEN_WAITS = 16 }; /* of a communicator; further ones go unreported */

typedef struct mscc_open_wait {
    const void *waiter;
    mscc_stalled_call call;
    int64_t since, seen_at;
    bool is_logged;
} mscc_open_wait;

#define MSCC_FOR_WAITS(wait, comm)                                          \
    for (mscc_open_wait *wait = mscc_next_wait(comm, NULL); (wait) != NULL; \
         (wait) = mscc_next_wait(comm, wait))

mscc_open_wait *mscc_next_wait(const mscc_comm *comm, const mscc_open_wait *after);

/* Says that `waiter` has been blocked `since` then. It must say so again and again: a wait that has
 * not been heard of for a moment is over. */
void mscc_note_wait(const mscc_comm *comm, const void *waiter, mscc_stalled_call call,
                    int64_t since);

/* The chain that begins with this process, as a rank of `comm`, and the one that begins with a peer
 * that `call` waits for. */
mscc_wait_chain mscc_own_wait_chain(const mscc_comm *comm);
mscc_wait_chain mscc_wait_chain_behind(const mscc_comm *comm, int peer,
                                       const mscc_stalled_call *call);

/* The process of a peer, or 0 if that is not known. */
uint64_t mscc_process_of(const mscc_comm *comm, int peer);

/* Has the root causes of a communicator's waits print their stacks. */
void mscc_ask_for_stacks(const mscc_comm *comm);
void mscc_waits_on_stack_request(mscc_stack_request request);

void mscc_waits_tick(void);
