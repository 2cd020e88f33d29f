/* The receiving end: counts notices, and stores the puts' words in their order. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "transport/net/rdma/state.h"

/* A sender is ahead by no more than its puts in flight and our unread completions. */
enum { FIRST_CAPACITY = 16, FURTHEST_AHEAD = 1 << 20 };

static mscc_arrival *arrival_of(const mscc_rdma_receiver *receiver, uint64_t put) {
    return &receiver->arrivals[put & (receiver->capacity - 1)];
}

static mscc_status make_room(mscc_rdma_receiver *receiver, uint64_t put) {
    if (put - receiver->stored < receiver->capacity) return MSCC_OK;
    uint64_t capacity = FIRST_CAPACITY;
    while (capacity <= put - receiver->stored) capacity *= 2;
    mscc_arrival *arrivals = calloc(capacity, sizeof *arrivals);
    if (!arrivals) return mscc_fail_errno("keep a peer's message");
    for (uint64_t i = receiver->stored; i < receiver->stored + receiver->capacity; i++)
        arrivals[i % capacity] = *arrival_of(receiver, i);
    free(receiver->arrivals);
    receiver->arrivals = arrivals;
    receiver->capacity = capacity;
    return MSCC_OK;
}

static bool is_sound(const mscc_rdma_conn *conn, const mscc_put_notice *notice, uint64_t bytes) {
    const mscc_region *region = conn->net->region;
    const bool fits =
        !region->on_gpu && notice->to <= region->bytes && bytes <= region->bytes - notice->to;
    return (bytes == 0 || fits) && notice->parts != 0 &&
           (notice->word == MSCC_NO_WORD || notice->word < region->word_count) &&
           notice->put >= conn->receiver.landed &&
           notice->put - conn->receiver.stored < FURTHEST_AHEAD;
}

mscc_status mscc_rdma_on_notice(mscc_rdma_conn *conn, const mscc_put_notice *notice,
                                const char *data, uint64_t bytes) {
    const mscc_region *region = conn->net->region;
    if (!is_sound(conn, notice, bytes)) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer's put at %" PRIu64 " with word %" PRId64
                         " is out of turn, or leads outside a region of %" PRIu64
                         " bytes and %" PRIu64
                         " words; run the same version of torch_mscc on every node",
                         notice->to, (int64_t)notice->word, region->bytes, region->word_count);
    }
    MSCC_TRY(make_room(&conn->receiver, notice->put));
    if (bytes != 0) memcpy(region->data + notice->to, data, bytes);
    mscc_arrival *arrival = arrival_of(&conn->receiver, notice->put);
    *arrival = (mscc_arrival){notice->word, notice->value, notice->parts, arrival->landed + 1};
    return MSCC_OK;
}

static bool has_landed(const mscc_rdma_receiver *receiver, uint64_t put) {
    if (put - receiver->stored >= receiver->capacity) return false;
    const mscc_arrival *arrival = arrival_of(receiver, put);
    return arrival->parts != 0 && arrival->landed == arrival->parts;
}

static void store_words(mscc_rdma_conn *conn, uint64_t end, bool *moved) {
    for (mscc_rdma_receiver *receiver = &conn->receiver; receiver->stored < end;) {
        mscc_arrival *arrival = arrival_of(receiver, receiver->stored++);
        mscc_conn_signal(conn->net, arrival->word, arrival->value);
        *arrival = (mscc_arrival){0};
        *moved = true;
    }
}

/* A notice goes to host memory, and may get there while the data is still on its way to the GPU. On
 * PCIe a read does not pass the same device's earlier writes, so each port reads a byte back. One
 * flush serves all puts that have landed so far. */
static void flush_and_store(mscc_rdma_conn *conn, const mscc_region *on_gpu, bool *moved) {
    mscc_rdma_receiver *receiver = &conn->receiver;
    if (receiver->ports_to_flush == 0 && conn->in_flight == 0) {
        store_words(conn, receiver->flushing, moved);
        if (receiver->flushing == receiver->landed) return;
        receiver->flushing = receiver->landed;
        receiver->ports_to_flush = MSCC_MIN_OF(conn->cq->port_count, conn->path_count);
    }
    for (; receiver->ports_to_flush > 0; receiver->ports_to_flush--) {
        mscc_path *flusher = &conn->cq->ports[receiver->ports_to_flush - 1].flusher;
        mscc_work_request *request = mscc_rdma_take_request(conn, flusher, on_gpu);
        if (!request) return;
        mscc_rdma_submit(conn->cq, request);
        *moved = true;
    }
}

void mscc_rdma_advance_receiver(mscc_rdma_conn *conn, bool *moved) {
    mscc_rdma_receiver *receiver = &conn->receiver;
    const mscc_net_conn *net = conn->net;
    const mscc_region *region = net->flushed_through ? net->flushed_through : net->region;
    while (has_landed(receiver, receiver->landed)) receiver->landed++;
    if (!region->on_gpu || region->bytes == 0) {
        store_words(conn, receiver->landed, moved);
        receiver->flushing = receiver->landed;
    } else if (conn->fault.status == MSCC_OK) {
        flush_and_store(conn, region, moved);
    }
}
