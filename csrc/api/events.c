/* Hands the service thread's events to the parts of the core that they concern. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "api/inquiries.h"
#include "bootstrap/root.h"
#include "comm/closing.h"
#include "comm/oob.h"
#include "comm/shrinking.h"
#include "comm/stream_holds.h"
#include "comm/waits.h"
#include "comm/watchdog.h"
#include "control/unix_socket.h"
#include "internode/internode.h"
#include "regcache/regcache.h"

static void on_comm_message(mscc_comm *comm, const mscc_message *message, int *descriptor) {
    switch (message->kind) {
        case MSCC_COMM_ERROR: mscc_watchdog_on_comm_error(comm, &message->error); break;
        case MSCC_ABSENT: mscc_oob_on_absent(comm, &message->absent); break;
        case MSCC_DEPARTURE:
            if (message->departure.rank < (uint32_t)comm->size)
                mscc_watchdog_on_report(comm, message->departure);
            break;
        case MSCC_LOST:
            if (message->lost < (uint64_t)comm->size)
                mscc_watchdog_on_loss(comm, (int)message->lost);
            break;
        case MSCC_CLOSING:
            mscc_closing_on_message(comm, (int)message->from, message->finished);
            break;
        case MSCC_LEAVE:
            mscc_watchdog_on_departure(comm, (int)message->from, (mscc_presence)message->presence);
            break;
        default: mscc_oob_deliver(comm, message, descriptor);
    }
}

static void on_message(mscc_link *link, const mscc_message *message, int descriptor) {
    mscc_comm *comm = mscc_comm_find(message->to);
    switch (message->kind) {
        case MSCC_HELLO:
        case MSCC_CONN:
        case MSCC_INQUIRY:
        case MSCC_WELCOME: break;
        case MSCC_JOIN:
        case MSCC_LOOK_UP:
        case MSCC_READY: mscc_bootstrap_on_message(link, message); break;
        case MSCC_ASK:
        case MSCC_STATUS_REPLY: mscc_remote_on_message(link, comm, message); break;
        case MSCC_LOSSES: mscc_on_losses(link, comm, &message->losses); break;
        case MSCC_PRINT_STACK: mscc_waits_on_stack_request(message->print_stack); break;
        case MSCC_MAP:
        case MSCC_REVOKE:
        case MSCC_HURRY: mscc_imports_on_message(link, message, &descriptor); break;
        case MSCC_MAPPED:
        case MSCC_REVOKED:
        case MSCC_BUSY: mscc_exports_on_message(link, comm, message); break;
        default:
            if (message->kind == MSCC_CANCEL && mscc_bootstrap_on_cancel(link, message)) break;
            if (comm && (int)message->from < comm->size)
                on_comm_message(comm, message, &descriptor);
    }
    if (descriptor >= 0) close(descriptor);
    mscc_announce_news();
}

/* Queues the socket as an OOB payload, under the tag that the connection's handle holds. */
static void on_net_connection(mscc_comm *comm, const mscc_message *message, int socket) {
    mscc_message queued = {.kind = MSCC_OOB_PAYLOAD, .from = message->from};
    memcpy(&queued.oob_payload.oob_tag, message->conn.info.bytes,
           sizeof queued.oob_payload.oob_tag);
    int copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) mscc_watchdog_fail(comm, mscc_fail_errno("accept a connection"));
    if (copy >= 0) mscc_oob_deliver(comm, &queued, &copy);
    if (copy >= 0) close(copy);
    mscc_socket_close(socket);
}

static void on_conn(const mscc_message *message, int socket) {
    mscc_comm *comm = mscc_comm_find(message->to);
    const int peer = (int)message->from;
    if (comm && peer < comm->size && message->conn.region == MSCC_FOR_A_NET_CONNECTION) {
        on_net_connection(comm, message, socket);
    } else if (comm && comm->internode && comm->internode->proxy && peer < comm->size) {
        mscc_proxy_on_conn(comm->internode->proxy, peer, &message->conn, socket);
    } else {
        mscc_socket_close(socket);
    }
}

static void on_lost_link(mscc_link *link) {
    if (!mscc_link_is_retained(link)) return; /* as with each rank that has joined a group here */
    const mscc_presence presence =
        mscc_link_has_reached(link) ? MSCC_HAS_DIED : MSCC_IS_OUT_OF_REACH;
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        for (int peer = 0; peer < comm->size; peer++) {
            if (comm->members[peer].link == link) mscc_watchdog_on_departure(comm, peer, presence);
        }
    }
    mscc_bootstrap_on_lost_link(link);
    mscc_cache_on_lost_link(link);
    mscc_announce_news();
}

static void on_tick(void) {
    mscc_watchdog_tick();
    mscc_waits_tick();
    mscc_closing_tick();
    mscc_holds_tick();
    mscc_bootstrap_tick();
    mscc_imports_tick();
}

static void on_fork(void) {
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) comm->inherited = true;
    mscc_comms = NULL;
    mscc_bootstrap_on_fork();
    mscc_holds_on_fork();
    mscc_cache_on_fork();
    mscc_inquiries_on_fork();
}

__attribute__((constructor)) static void set_handlers(void) {
    mscc_handlers = (mscc_service_handlers){on_message,   on_conn, mscc_on_inquiry,
                                            on_lost_link, on_tick, on_fork};
}
