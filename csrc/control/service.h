/* The service thread: one for each process. It carries messages between processes, notices when one
 * has gone, and runs the timeouts. It makes no CUDA call, so nothing on a GPU can hold it up.
 *
 * One lock guards all that it touches. Unless a function says otherwise, its caller holds it. */
#pragma once

#include "control/flight_recorder.h"
#include "control/message.h"

void mscc_lock(void);
void mscc_unlock(void);

/* Gives up the lock until something has happened, at the longest until `deadline`. */
void mscc_await_news(int64_t deadline);
void mscc_announce_news(void);

/* A connection with another process, or with this one. All communicators share it. */
typedef struct mscc_link mscc_link;

/* Starts the thread if need be, and says how to reach it. */
mscc_status mscc_service_start(mscc_address *address);

/* The `process` of that address. */
uint64_t mscc_own_process(void);

/* Lets other nodes reach the thread too, from the first call that succeeds on. A failure matters
 * only to a group that turns out to span nodes, and mscc_service_check_net repeats it. Takes the
 * lock itself, since finding the interface may take a while. Both arguments may be NULL. */
void mscc_service_listen_net(const char *rendezvous_host, const char *interface);
mscc_status mscc_service_check_net(void);

/* Fixed once that check has passed, and then needs no lock. */
const mscc_net_interface *mscc_service_net_interface(void);

/* Begins a TCP connection to a process, to be closed with mscc_socket_close. */
mscc_status mscc_service_dial(const mscc_address *address, int *socket);
const char *mscc_service_spell(const mscc_address *address, char text[MSCC_ENDPOINT_TEXT]);

/* Fails while a connection is waiting that the thread has no descriptor or memory to accept. */
mscc_status mscc_service_check(void);

/* This process's, or NULL before the thread has started. Needs no lock. */
mscc_flight_recorder *mscc_own_flight_recorder(void);

/* A reference to the link to `address`. MSCC_ERR_PEER if nobody is there. */
mscc_status mscc_link_open(const mscc_address *address, mscc_link **link);

/* The same over TCP. That nobody is there usually shows later, as a loss. */
mscc_status mscc_link_open_net(const mscc_address *address, mscc_link **link);

/* Whether the other end has answered, and no failure of the network has ended the link since. */
bool mscc_link_has_reached(const mscc_link *link);

mscc_link *mscc_link_retain(mscc_link *link);
void mscc_link_release(mscc_link *link); /* accepts NULL */
bool mscc_link_is_retained(const mscc_link *link);
bool mscc_link_is_ours(const mscc_link *link); /* opened by this process */
bool mscc_link_is_lost(const mscc_link *link);

/* Whether we opened it to that process. Accepts NULL. */
bool mscc_link_leads_to(const mscc_link *link, uint64_t process);

/* What the process at the other end of a link that we opened shows of itself, once it has answered:
 * its flight recorder, or else NULL, and whether its service thread has stood still for a while. */
const mscc_flight_recorder *mscc_link_flight_recorder(const mscc_link *link);
bool mscc_link_is_stopped(const mscc_link *link);

/* Never waits, and keeps the order. `descriptor`, or -1, is duplicated. A message that cannot be
 * delivered breaks the link. */
void mscc_link_send(mscc_link *link, mscc_message *message, int descriptor);

/* The same where another message follows at once, so that TCP sends them in the same packets. */
void mscc_link_send_with_next(mscc_link *link, mscc_message *message);

/* What the thread calls. A handler owns the descriptor. A loss is reported after all that the lost
 * process sent. */
typedef struct mscc_service_handlers {
    void (*on_message)(mscc_link *link, const mscc_message *message, int descriptor);
    /* These two end the socket with mscc_socket_close. */
    void (*on_conn)(const mscc_message *message, int socket);
    void (*on_inquiry)(const mscc_message *message, int socket);
    void (*on_lost_link)(mscc_link *link);
    void (*on_tick)(void);
    void (*on_fork)(void); /* in the child, whose communicators are the parent's */
} mscc_service_handlers;

/* api/events.c sets them when the library is loaded. */
extern mscc_service_handlers mscc_handlers;
