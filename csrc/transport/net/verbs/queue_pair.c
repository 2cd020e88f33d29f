#include "transport/net/verbs/queue_pair.h"

#ifdef MSCC_WITH_VERBS
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

enum {
    FORMAT = 0x3276736d, /* "msv2" */
    LARGEST_24_BITS = 0xffffff,
    FIRST_MULTICAST_LID = 0xc000,
    INLINE_BYTES = 64,
    MOST_TRIES = 34, /* to find a path, of about a second each */
    /* A receiver with no receive posted is only slow, and the core times it out. 8 is 0.16 ms. */
    NOT_READY_PAUSE = 8,
    NOT_READY_FOR_EVER = 7,
};

const char *mscc_say_gid(mscc_text *text, const uint8_t gid[16]) {
    char address[INET6_ADDRSTRLEN] = "";
    inet_ntop(AF_INET6, gid, address, sizeof address);
    return mscc_say(text, "%s", address);
}

static mscc_status fill_handle(mscc_queue_pair *pair) {
    const mscc_ib_port *port = pair->port;
    struct ibv_port_attr state;
    union ibv_gid gid;
    uint32_t first_packet = 0; /* random, to reject late packets of an earlier connection */
    MSCC_TRY(mscc_ib_port_query(port, &state, &gid));
    MSCC_TRY(mscc_random(&first_packet, sizeof first_packet));
    pair->own = (mscc_verbs_handle){
        .format = FORMAT,
        .number = pair->queues->qp_num,
        .first_packet = first_packet & LARGEST_24_BITS,
        .largest_message = MSCC_MIN_OF(state.max_msg_sz, 1u << 30),
        .lid = state.lid,
        .gid_kind = (uint8_t)port->gid_kind,
        .mtu = (uint8_t)state.active_mtu,
        .needs_gid = port->gid_kind != MSCC_GID_INFINIBAND || state.flags & IBV_QPF_GRH_REQUIRED,
    };
    memcpy(pair->own.gid, gid.raw, sizeof gid.raw);
    mscc_ece offer = {0};
    if (port->options.ece && mscc_ibv.query_ece && mscc_ibv.query_ece(pair->queues, &offer) == 0)
        pair->own.ece = offer;
    return MSCC_OK;
}

/* A work request of ours is at most a write and a send. No query tells how much a device takes
 * inline. */
static mscc_status create(mscc_queue_pair *pair, const mscc_verbs_queue *shared, mscc_role role) {
    for (uint32_t wanted = role == MSCC_SENDER ? INLINE_BYTES : 0;; wanted /= 4) {
        struct ibv_qp_init_attr init = {
            .qp_type = IBV_QPT_RC,
            .send_cq = shared->completions,
            .recv_cq = shared->completions,
            .srq = shared->receives,
            .cap = {.max_send_wr = role == MSCC_RECEIVER ? 1 : 2 * MSCC_PATH_DEPTH,
                    .max_send_sge = 1,
                    .max_inline_data = wanted},
        };
        pair->queues = mscc_ibv.create_qp(shared->domain, &init);
        pair->most_inline = init.cap.max_inline_data;
        if (pair->queues) return MSCC_OK;
        if (wanted == 0) return mscc_ibv_fail(errno, "make a queue pair", pair->port->common.name);
    }
}

mscc_status mscc_queue_pair_open(mscc_path *path, mscc_path_handle *own) {
    static const unsigned granted[] = {[MSCC_SENDER] = 0,
                                       [MSCC_RECEIVER] = IBV_ACCESS_REMOTE_WRITE,
                                       [MSCC_FLUSHER] = IBV_ACCESS_REMOTE_READ};
    const mscc_ib_port *port = mscc_ib_port_of(path->queue);
    mscc_queue_pair *pair = path->own = calloc(1, sizeof *pair);
    if (!pair) return mscc_fail_errno("allocate a connection");
    pair->port = port;
    MSCC_TRY(create(pair, path->queue->own, path->role));
    struct ibv_qp_attr first = {.qp_state = IBV_QPS_INIT,
                                .port_num = port->number,
                                .pkey_index = port->options.pkey_index,
                                .qp_access_flags = granted[path->role]};
    const int code = mscc_ibv.modify_qp(
        pair->queues, &first, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (code != 0) return mscc_ibv_fail(code, "prepare a queue pair", port->common.name);
    MSCC_TRY(fill_handle(pair));
    memcpy(own->bytes, &pair->own, sizeof pair->own);
    return MSCC_OK;
}

static const char *protocol_of(const mscc_verbs_handle *handle) {
    switch (handle->gid_kind) {
        case MSCC_GID_INFINIBAND: return "InfiniBand";
        case MSCC_GID_ROCE_1: return "RoCE v1";
        case MSCC_GID_LINK_LOCAL_IPV6:
        case MSCC_GID_IPV6: return "RoCE v2 over IPv6";
        case MSCC_GID_LINK_LOCAL_IPV4:
        case MSCC_GID_IPV4: return "RoCE v2 over IPv4";
        default: return "";
    }
}

/* Queue pairs 0 and 1 manage the fabric, and the last number stands for multicast. */
static bool is_sound(const mscc_verbs_handle *handle) {
    const bool has_lid = handle->lid != 0 && handle->lid < FIRST_MULTICAST_LID;
    return handle->format == FORMAT && *protocol_of(handle) && handle->number > 1 &&
           handle->number < LARGEST_24_BITS && handle->first_packet <= LARGEST_24_BITS &&
           handle->largest_message >= 256 && handle->mtu >= IBV_MTU_256 &&
           handle->mtu <= IBV_MTU_4096 && handle->gid[0] != 0xff &&
           (handle->gid_kind != MSCC_GID_INFINIBAND || has_lid || handle->needs_gid);
}

/* A LID is enough within an InfiniBand subnet, which a GID's prefix names. */
static struct ibv_ah_attr path_to(const mscc_verbs_handle *theirs, const mscc_verbs_handle *own,
                                  const mscc_ib_port *port) {
    const bool routed =
        own->gid_kind == MSCC_GID_INFINIBAND &&
        (memcmp(own->gid, theirs->gid, 4) != 0 || memcmp(own->gid + 6, theirs->gid + 6, 2) != 0);
    struct ibv_ah_attr path = {
        .port_num = port->number, .dlid = theirs->lid, .sl = port->options.service_level};
    if (routed && mscc_routed_lid(theirs->gid)) path.dlid = mscc_routed_lid(theirs->gid);
    if (routed || own->needs_gid || theirs->needs_gid) {
        path.is_global = 1;
        path.grh.sgid_index = port->gid_index;
        path.grh.traffic_class = port->options.traffic_class;
        path.grh.hop_limit = UINT8_MAX;
        memcpy(path.grh.dgid.raw, theirs->gid, sizeof theirs->gid);
    }
    return path;
}

/* Returns an errno value. On RoCE the kernel looks up the next hop here, and one lost packet makes
 * it give up with ETIMEDOUT. */
static int start(const mscc_queue_pair *pair) {
    const mscc_ib_options *options = &pair->port->options;
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = path_to(&pair->theirs, &pair->own, pair->port),
        .path_mtu = (enum ibv_mtu)MSCC_MIN_OF(pair->own.mtu, pair->theirs.mtu),
        .dest_qp_num = pair->theirs.number,
        .rq_psn = pair->theirs.first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = NOT_READY_PAUSE,
    };
    const int code =
        mscc_ibv.modify_qp(pair->queues, &receiving,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                               IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code != 0) return code;
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .sq_psn = pair->own.first_packet,
                                  .max_rd_atomic = 1,
                                  .retry_cnt = options->retries,
                                  .rnr_retry = NOT_READY_FOR_EVER,
                                  .timeout = options->timeout};
    return mscc_ibv.modify_qp(pair->queues, &sending,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
                                  IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
}

/* While there are any, the fabric is in trouble, and so no caller waits for another first try. */
static atomic_int trying_threads;

static void *go_on_trying(void *argument) {
    mscc_queue_pair *pair = argument;
    int code = ETIMEDOUT;
    for (int tries = 1; tries < MOST_TRIES && code == ETIMEDOUT && !pair->is_stopping; tries++)
        code = start(pair);
    pair->outcome = code;
    trying_threads--;
    return NULL;
}

mscc_status mscc_queue_pair_check(const mscc_queue_pair *pair, bool *is_ready) {
    const int code = pair->outcome;
    *is_ready = code == 0;
    if (code == 0 || code == EINPROGRESS) return MSCC_OK;
    char text[128];
    return mscc_fail(code == ETIMEDOUT ? MSCC_ERR_TIMEOUT : MSCC_ERR_SYSTEM,
                     "%s (%s) finds no path to %s: %s; check the cables and the fabric, choose "
                     "ports that reach each other with MSCC_IB_HCA and MSCC_IB_GID_INDEX, or set "
                     "MSCC_NET=tcp",
                     pair->port->common.name, mscc_say_gid(MSCC_TEXT(48), pair->own.gid),
                     mscc_say_gid(MSCC_TEXT(48), pair->theirs.gid),
                     strerror_r(code, text, sizeof text));
}

/* Each end asks for the options that the other offers, and its device takes those that it has. */
static mscc_status agree_on_ece(mscc_queue_pair *pair) {
    mscc_ece asked = {pair->theirs.ece.vendor, pair->theirs.ece.options, 0};
    if (asked.vendor == 0 || asked.vendor != pair->own.ece.vendor) return MSCC_OK;
    const int code = mscc_ibv.set_ece(pair->queues, &asked);
    if (code == 0 || code == EOPNOTSUPP) return MSCC_OK;
    return mscc_ibv_fail(code, "set the options that MSCC_IB_ECE=off leaves out",
                         pair->port->common.name);
}

mscc_status mscc_queue_pair_connect(mscc_path *path, const mscc_path_handle *theirs) {
    mscc_queue_pair *pair = path->own;
    memcpy(&pair->theirs, theirs->bytes, sizeof pair->theirs);
    if (!is_sound(&pair->theirs)) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer's description of its queue pair makes no sense; run the same "
                         "version of torch_mscc on every node");
    }
    if (strcmp(protocol_of(&pair->own), protocol_of(&pair->theirs)) != 0) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "%s uses %s, but the peer's port uses %s; choose alike with MSCC_IB_HCA "
                         "and MSCC_IB_GID_INDEX, or set MSCC_NET=tcp",
                         pair->port->common.name, protocol_of(&pair->own),
                         protocol_of(&pair->theirs));
    }
    path->largest_write = MSCC_MIN_OF(pair->own.largest_message, pair->theirs.largest_message);
    MSCC_TRY(agree_on_ece(pair));
    const int code = trying_threads == 0 ? start(pair) : ETIMEDOUT;
    pair->outcome = code == ETIMEDOUT ? EINPROGRESS : code;
    if (code != ETIMEDOUT) return mscc_queue_pair_check(pair, &(bool){false});
    const mscc_status status = mscc_thread_start(&pair->thread, "mscc-ib-path", go_on_trying, pair);
    pair->has_thread = status == MSCC_OK;
    trying_threads += pair->has_thread;
    return status;
}

/* In the error state it completes all its requests. */
bool mscc_queue_pair_stop(mscc_path *path) {
    mscc_queue_pair *pair = path->own;
    if (!pair || !pair->queues) return true;
    pair->is_stopping = true;
    if (pair->outcome == EINPROGRESS) return false;
    struct ibv_qp_attr stopped = {.qp_state = IBV_QPS_ERR};
    if (path->in_flight != 0) mscc_ibv.modify_qp(pair->queues, &stopped, IBV_QP_STATE);
    return true;
}

void mscc_queue_pair_close(mscc_path *path) {
    mscc_queue_pair *pair = path->own;
    if (!pair) return;
    pair->is_stopping = true;
    if (pair->has_thread) pthread_join(pair->thread, NULL);
    if (pair->queues) mscc_ibv.destroy_qp(pair->queues);
    free(pair);
    path->own = NULL;
}
#endif
