/* What the two files of the service share: service.c has the thread and its listeners, and link.c
 * the connections. Under the service lock. */
#pragma once

#include <stdatomic.h>

#include "control/service.h"

#define MSCC_HELLO_WITHIN (60000 * MSCC_MS)

enum { MSCC_LISTENERS = 2 };

typedef struct mscc_service_state {
    bool running;
    int listener, events, flight_recorder_file;
    int net_listener; /* if the address has a port */
    mscc_net_interface net_interface;
    char net_failure[400];
    int accept_error; /* an errno, or 0 */
    _Atomic(mscc_flight_recorder *) recorder;
    mscc_address address;
    mscc_link *links;
    mscc_link *broken_links; /* of those, the ones whose loss has yet to be reported */
    int link_count;
} mscc_service_state;

extern mscc_service_state mscc_service;

/* Sends and receives what a link can, after an event. */
void mscc_link_attend(mscc_link *link);

/* Accepts connections and reports losses. True if there may be more of either. */
bool mscc_links_settle(void);

void mscc_links_tick(int64_t now);
void mscc_links_on_fork(void);
