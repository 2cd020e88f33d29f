/* The sending end: cuts puts into parts, and posts them. */
#include <string.h>

#include "transport/net/rdma/state.h"

enum { LEAST_STRIPE = 32 << 10, STRIPE_UNIT = 128 };

/* The size of every part of a put but the last. */
static uint64_t part_bytes_of(const mscc_rdma_conn *conn, uint64_t bytes) {
    const uint64_t stripes = MSCC_MIN_OF(MSCC_MAX_OF(bytes / LEAST_STRIPE, 1), conn->path_count);
    const uint64_t stripe = mscc_round_up(mscc_divide_up(bytes, stripes), STRIPE_UNIT);
    return MSCC_MIN_OF(MSCC_MAX_OF(stripe, 1), conn->sender.largest_write);
}

/* False if there is no room. An empty put still sends a notice, which its successors wait for. */
static bool post_next_part(mscc_rdma_conn *conn) {
    mscc_rdma_sender *sender = &conn->sender;
    const uint64_t path = (sender->next_put + sender->next_part) % conn->path_count;
    const mscc_put *put = mscc_conn_put(conn->net, sender->next_put);
    const mscc_direct_put *direct = put->direct;
    const mscc_region *source = direct ? direct->source : conn->net->region;
    mscc_work_request *request = mscc_rdma_take_request(conn, &conn->paths[path], source);
    if (!request) return false;

    const bool is_eager = put->bytes <= (direct ? 0 : sender->eager_bytes);
    const uint64_t each = part_bytes_of(conn, put->bytes), at = sender->next_part * each;
    const uint32_t parts = is_eager ? 1 : (uint32_t)mscc_divide_up(put->bytes, each);
    const mscc_put_notice notice = {sender->token, sender->their_conn, parts,     sender->next_put,
                                    put->to,       put->word,          put->value};
    memcpy(request->message, &notice, sizeof notice);
    request->message_bytes = sizeof notice;
    request->put = sender->next_put;
    if (!is_eager) {
        request->data = source->data + put->from + at;
        request->bytes = (uint32_t)MSCC_MIN_OF(put->bytes - at, each);
        request->remote_address =
            (direct ? direct->target.address : sender->address) + put->to + at;
        request->remote_key = (direct ? direct->target.keys : sender->keys)[path];
    } else if (put->bytes != 0) {
        memcpy(request->message + sizeof notice, source->data + put->from, put->bytes);
        request->message_bytes += (uint32_t)put->bytes;
    }
    if (sender->next_part == 0) sender->unfinished[sender->next_put % MSCC_PUTS_IN_FLIGHT] = parts;
    sender->next_part = (sender->next_part + 1) % parts;
    sender->next_put += sender->next_part == 0;
    mscc_rdma_submit(conn->cq, request);
    return true;
}

void mscc_rdma_advance_sender(mscc_rdma_conn *conn, bool *moved) {
    const mscc_rdma_sender *sender = &conn->sender;
    mscc_net_conn *net = conn->net;
    while (net->finished < sender->next_put &&
           sender->unfinished[net->finished % MSCC_PUTS_IN_FLIGHT] == 0) {
        net->finished++;
        *moved = true;
    }
    while (conn->fault.status == MSCC_OK &&
           sender->next_put < MSCC_MIN_OF(net->queued, net->finished + MSCC_PUTS_IN_FLIGHT) &&
           post_next_part(conn)) {
        *moved = true;
    }
}
