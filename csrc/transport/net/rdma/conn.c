/* Opening, connecting and closing a connection. */
#include <stdlib.h>
#include <string.h>

#include "transport/net/rdma/state.h"

enum { FORMAT = 0x3172736d /* "msr1" */ };

static mscc_status add_to_queue(mscc_rdma_cq *cq, mscc_net_conn *net) {
    const size_t bytes = (cq->conn_count + (size_t)1) * sizeof(mscc_rdma_conn *);
    mscc_rdma_conn **conns = (mscc_rdma_conn **)realloc((void *)cq->conns, bytes);
    if (!conns) return mscc_fail_errno("allocate a connection");
    cq->conns = conns;
    mscc_rdma_conn *conn = net->own = calloc(1, sizeof *conn);
    if (!conn) return mscc_fail_errno("allocate a connection");
    conn->net = net;
    conn->cq = cq;
    conn->number = cq->conn_count++;
    conns[conn->number] = conn;
    return mscc_random(&conn->token, sizeof conn->token);
}

mscc_status mscc_rdma_open(mscc_net_conn *net, mscc_conn_handle *own) {
    const mscc_region *region = net->region;
    const mscc_port_mr *mrs = region->registration;
    mscc_rdma_cq *cq = region->cq->own;
    MSCC_TRY(add_to_queue(cq, net));
    mscc_rdma_conn *conn = net->own;
    conn->path_count = MSCC_MIN_OF(cq->port_count * cq->ports->queue.port->paths, MSCC_MOST_PATHS);
    mscc_rdma_handle handle = {.format = FORMAT,
                               .conn = conn->number,
                               .token = conn->token,
                               .address = net->sends ? 0 : mrs->address,
                               .role = net->sends ? MSCC_SENDER : MSCC_RECEIVER,
                               .path_count = (uint8_t)conn->path_count,
                               .on_gpu = region->on_gpu};
    for (uint32_t i = 0, port = 0; i < conn->path_count; i++, port = i % cq->port_count) {
        conn->paths[i] = (mscc_path){.queue = &cq->ports[port].queue, .role = handle.role};
        handle.paths[i].key = net->sends ? 0 : mrs[port].key;
        MSCC_TRY(cq->provider->open_path(&conn->paths[i], &handle.paths[i].handle));
    }
    memcpy(own->bytes, &handle, sizeof handle);
    return MSCC_OK;
}

static void prepare_sender(mscc_rdma_conn *conn, const mscc_rdma_handle *theirs) {
    mscc_rdma_sender *sender = &conn->sender;
    const bool has_gpu = theirs->on_gpu || conn->net->region->on_gpu;
    *sender = (mscc_rdma_sender){.token = theirs->token,
                                 .address = theirs->address,
                                 .their_conn = theirs->conn,
                                 .eager_bytes = has_gpu ? 0 : conn->cq->provider->eager_bytes,
                                 .largest_write = UINT32_MAX};
    for (uint32_t i = 0; i < conn->path_count; i++) {
        sender->keys[i] = theirs->paths[i].key;
        sender->largest_write = MSCC_MIN_OF(sender->largest_write, conn->paths[i].largest_write);
    }
}

/* Where the ends differ in their number of paths, the lesser counts. */
mscc_status mscc_rdma_connect(mscc_net_conn *net, const mscc_conn_handle *given) {
    mscc_rdma_conn *conn = net->own;
    const mscc_rdma_provider *provider = conn->cq->provider;
    mscc_rdma_handle theirs;
    memcpy(&theirs, given->bytes, sizeof theirs);
    if (theirs.format != FORMAT || theirs.role != (net->sends ? MSCC_RECEIVER : MSCC_SENDER) ||
        theirs.path_count == 0 || theirs.path_count > MSCC_MOST_PATHS) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer's description of its connection makes no sense; run the same "
                         "version of torch_mscc on every node");
    }
    for (uint32_t i = 0; i < conn->path_count && i < theirs.path_count; i++)
        MSCC_TRY(provider->connect_path(&conn->paths[i], &theirs.paths[i].handle));
    while (conn->path_count > theirs.path_count)
        provider->close_path(&conn->paths[--conn->path_count]);
    if (net->sends) prepare_sender(conn, &theirs);
    conn->is_connected = true;
    return MSCC_OK;
}

static mscc_status status_of(const mscc_rdma_fault *fault) {
    if (fault->status == MSCC_OK) return MSCC_OK;
    return mscc_fail(fault->status, "%s", fault->text ? fault->text : "there is no memory left");
}

/* What has finished or arrived before a failure still counts. */
mscc_status mscc_rdma_advance(mscc_net_conn *net, bool *moved) {
    mscc_rdma_conn *conn = net->own;
    MSCC_TRY(status_of(&conn->cq->fault));
    if (!conn->is_connected) return MSCC_OK;
    (net->sends ? mscc_rdma_advance_sender : mscc_rdma_advance_receiver)(conn, moved);
    return status_of(&conn->fault);
}

void mscc_rdma_free_conn(mscc_rdma_conn *conn) {
    for (uint32_t i = 0; i < conn->path_count; i++) conn->cq->provider->close_path(&conn->paths[i]);
    conn->cq->conns[conn->number] = NULL;
    free(conn->fault.text);
    free(conn);
}

void mscc_rdma_close(mscc_net_conn *net) {
    mscc_rdma_conn *conn = net->own;
    if (!conn) return;
    mscc_rdma_conn **at = &conn->cq->waiting;
    while (conn->is_waiting && *at != conn) at = &(*at)->next_waiting;
    if (conn->is_waiting) *at = conn->next_waiting;
    if (!net->sends) free(conn->receiver.arrivals);
    conn->net = NULL;
    net->own = NULL;
    bool is_idle = conn->in_flight == 0;
    for (uint32_t i = 0; i < conn->path_count; i++)
        is_idle &= conn->cq->provider->stop_path(&conn->paths[i]);
    if (is_idle) mscc_rdma_free_conn(conn);
}
