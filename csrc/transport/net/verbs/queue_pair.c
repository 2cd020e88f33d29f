#include "transport/net/verbs/queue_pair.h"

#ifdef MSCC_WITH_VERBS
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "base/system.h"

enum {
    FORMAT = 0x3176736d, /* "msv1" */
    LARGEST_24_BITS = 0xffffff,
    FIRST_MULTICAST_LID = 0xc000,
    INLINE_BYTES = 64,
    /* A receiver with no receive posted is only slow, and the core times it out. 8 is 0.16 ms. */
    NOT_READY_PAUSE = 8,
    NOT_READY_FOR_EVER = 7,
};

const char *mscc_say_gid(mscc_text *text, const uint8_t gid[16]) {
    char address[INET6_ADDRSTRLEN] = "";
    inet_ntop(AF_INET6, gid, address, sizeof address);
    return mscc_say(text, "%s", address);
}

static mscc_status fill_handle(mscc_queue_pair *pair, const mscc_region *region, mscc_role role) {
    const mscc_ib_port *port = mscc_ib_port_of(region);
    struct ibv_port_attr state;
    union ibv_gid gid;
    uint32_t first_packet = 0; /* random, to reject late packets of an earlier connection */
    MSCC_TRY(mscc_ib_port_query(port, &state, &gid));
    MSCC_TRY(mscc_random(&first_packet, sizeof first_packet));
    pair->handle = (mscc_verbs_handle){
        .format = FORMAT,
        .number = pair->queues->qp_num,
        .first_packet = first_packet & LARGEST_24_BITS,
        .largest_message = MSCC_MIN_OF(state.max_msg_sz, 1u << 30),
        .lid = state.lid,
        .role = (uint8_t)role,
        .gid_kind = (uint8_t)port->gid_kind,
        .mtu = (uint8_t)state.active_mtu,
        .needs_gid = port->gid_kind != MSCC_GID_INFINIBAND || state.flags & IBV_QPF_GRH_REQUIRED,
    };
    memcpy(pair->handle.gid, gid.raw, sizeof gid.raw);
    const struct ibv_mr *data = mscc_verbs_mr_of(region)->data;
    if (role == MSCC_RECEIVER && data) {
        pair->handle.key = data->rkey;
        pair->handle.address = (uintptr_t)region->data;
    }
    return MSCC_OK;
}

mscc_status mscc_queue_pair_open(mscc_queue_pair *pair, const mscc_region *region, mscc_role role,
                                 struct ibv_cq *completions, uint32_t depth) {
    static const unsigned granted[] = {[MSCC_SENDER] = 0,
                                       [MSCC_RECEIVER] = IBV_ACCESS_REMOTE_WRITE,
                                       [MSCC_FLUSHER] = IBV_ACCESS_REMOTE_READ};
    const mscc_ib_port *port = mscc_ib_port_of(region);
    /* No query tells how much a device takes inline. */
    for (uint32_t wanted = role == MSCC_SENDER ? INLINE_BYTES : 0;; wanted /= 4) {
        struct ibv_qp_init_attr init = {
            .qp_type = IBV_QPT_RC,
            .send_cq = completions,
            .recv_cq = completions,
            .cap = {.max_send_wr = role == MSCC_RECEIVER ? 1 : depth,
                    .max_recv_wr = role == MSCC_RECEIVER ? depth : 1,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = wanted},
        };
        pair->queues = mscc_ibv.create_qp(mscc_verbs_mr_of(region)->domain, &init);
        pair->most_inline = init.cap.max_inline_data;
        if (pair->queues) break;
        if (wanted == 0) return mscc_ibv_fail(errno, "make a queue pair", port->nic.name);
    }
    struct ibv_qp_attr first = {.qp_state = IBV_QPS_INIT,
                                .port_num = port->number,
                                .pkey_index = port->options.pkey_index,
                                .qp_access_flags = granted[role]};
    const int code = mscc_ibv.modify_qp(
        pair->queues, &first, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (code != 0) return mscc_ibv_fail(code, "prepare a queue pair", port->nic.name);
    return fill_handle(pair, region, role);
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
static bool is_sound(const mscc_verbs_handle *handle, const mscc_verbs_handle *own) {
    static const mscc_role opposite[] = {[MSCC_SENDER] = MSCC_RECEIVER,
                                         [MSCC_RECEIVER] = MSCC_SENDER,
                                         [MSCC_FLUSHER] = MSCC_FLUSHER};
    const bool has_lid = handle->lid != 0 && handle->lid < FIRST_MULTICAST_LID;
    return handle->format == FORMAT && handle->role == opposite[own->role] &&
           *protocol_of(handle) && handle->number > 1 && handle->number < LARGEST_24_BITS &&
           handle->first_packet <= LARGEST_24_BITS && handle->largest_message >= 256 &&
           handle->mtu >= IBV_MTU_256 && handle->mtu <= IBV_MTU_4096 && handle->gid[0] != 0xff &&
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

static mscc_status start_receiving(mscc_queue_pair *pair, const mscc_ib_port *port,
                                   const mscc_verbs_handle *theirs) {
    /* On RoCE the kernel looks up the next hop here, and one lost packet makes it give up. */
    int code = ETIMEDOUT;
    for (int attempt = 0; attempt < 3 && code == ETIMEDOUT; attempt++) {
        struct ibv_qp_attr next = {
            .qp_state = IBV_QPS_RTR,
            .ah_attr = path_to(theirs, &pair->handle, port),
            .path_mtu = (enum ibv_mtu)MSCC_MIN_OF(pair->handle.mtu, theirs->mtu),
            .dest_qp_num = theirs->number,
            .rq_psn = theirs->first_packet,
            .max_dest_rd_atomic = 1,
            .min_rnr_timer = NOT_READY_PAUSE,
        };
        code = mscc_ibv.modify_qp(pair->queues, &next,
                                  IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                      IBV_QP_MIN_RNR_TIMER);
    }
    if (code == 0) return MSCC_OK;
    char text[128];
    return mscc_fail(code == ETIMEDOUT ? MSCC_ERR_TIMEOUT : MSCC_ERR_SYSTEM,
                     "%s (%s) finds no path to %s: %s; check the cables and the fabric, choose "
                     "ports that reach each other with MSCC_IB_HCA and MSCC_IB_GID_INDEX, or set "
                     "MSCC_NET=tcp",
                     port->nic.name, mscc_say_gid(MSCC_TEXT(48), pair->handle.gid),
                     mscc_say_gid(MSCC_TEXT(48), theirs->gid), strerror_r(code, text, sizeof text));
}

mscc_status mscc_queue_pair_connect(mscc_queue_pair *pair, const mscc_ib_port *port,
                                    const mscc_verbs_handle *theirs) {
    if (!is_sound(theirs, &pair->handle)) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer's description of its queue pair makes no sense; run the same "
                         "version of torch_mscc on every node");
    }
    if (strcmp(protocol_of(&pair->handle), protocol_of(theirs)) != 0) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "%s uses %s, but the peer's port uses %s; choose alike with MSCC_IB_HCA "
                         "and MSCC_IB_GID_INDEX, or set MSCC_NET=tcp",
                         port->nic.name, protocol_of(&pair->handle), protocol_of(theirs));
    }
    MSCC_TRY(start_receiving(pair, port, theirs));
    struct ibv_qp_attr last = {.qp_state = IBV_QPS_RTS,
                               .sq_psn = pair->handle.first_packet,
                               .max_rd_atomic = 1,
                               .retry_cnt = port->options.retries,
                               .rnr_retry = NOT_READY_FOR_EVER,
                               .timeout = port->options.timeout};
    const int code = mscc_ibv.modify_qp(pair->queues, &last,
                                        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
                                            IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
    return code == 0 ? MSCC_OK : mscc_ibv_fail(code, "start a queue pair", port->nic.name);
}
#endif
