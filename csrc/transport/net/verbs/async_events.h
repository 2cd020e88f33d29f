/* A device's asynchronous events. Some faults show in no completion: a completion queue that has
 * overrun, or a device that has died. Others explain a failure that comes much later. */
#pragma once

#include <stdatomic.h>

#include "transport/net/verbs/library.h"

#ifdef MSCC_WITH_VERBS
/* What has broken an object for good, as text, or NULL. Each queue's context is one. */
typedef _Atomic(const char *) mscc_ib_fault;

typedef struct mscc_ib_events {
    struct ibv_context *context;
    mscc_ib_fault fault;
} mscc_ib_events;

/* Starts a thread that logs the device's events and notes its faults. It is never stopped. */
mscc_status mscc_ib_events_watch(struct ibv_context *context, mscc_ib_events **events);
#endif
