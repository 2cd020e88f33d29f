#include "transport/net/verbs/async_events.h"

#ifdef MSCC_WITH_VERBS
#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/system.h"

/* A queue pair's own faults also fail the sender's requests. */
static void note(mscc_ib_events *self, const struct ibv_async_event *event) {
    const char *device = self->context->device->name;
    const char *what = mscc_ibv.event_type_str(event->event_type);
    switch (event->event_type) {
        case IBV_EVENT_DEVICE_FATAL: self->fault = what; break;
        case IBV_EVENT_CQ_ERR: *(mscc_ib_fault *)event->element.cq->cq_context = what; break;
        case IBV_EVENT_SRQ_ERR: *(mscc_ib_fault *)event->element.srq->srq_context = what; break;
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR: break;
        case IBV_EVENT_PORT_ERR:
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_LID_CHANGE:
        case IBV_EVENT_PKEY_CHANGE:
            return mscc_log(MSCC_LOG_WARNING, "%s:%d reports: %s", device, event->element.port_num,
                            what);
        default: return mscc_log(MSCC_LOG_DEBUG, "%s reports: %s", device, what);
    }
    mscc_log(MSCC_LOG_WARNING, "%s reports: %s", device, what);
}

/* Destroying an object waits until its events are acknowledged, so it lasts through `note`. */
static void *watch(void *argument) {
    mscc_ib_events *self = argument;
    for (struct ibv_async_event event;;) {
        if (mscc_ibv.get_async_event(self->context, &event) == 0) {
            note(self, &event);
            mscc_ibv.ack_async_event(&event);
        } else if (errno != EINTR) {
            self->fault = "the device has been removed";
            return NULL;
        }
    }
}

mscc_status mscc_ib_events_watch(struct ibv_context *context, mscc_ib_events **events) {
    mscc_ib_events *self = calloc(1, sizeof *self);
    if (!self) return mscc_fail_errno("watch an adapter");
    self->context = context;
    pthread_t thread;
    const mscc_status status = mscc_thread_start(&thread, "mscc-ib-events", watch, self);
    if (status != MSCC_OK) {
        free(self);
        return status;
    }
    pthread_detach(thread);
    *events = self;
    return MSCC_OK;
}
#endif
