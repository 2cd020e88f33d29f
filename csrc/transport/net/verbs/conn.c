/* A connection is one RC queue pair. A put is RDMA writes and then, if it has a word, a small send
 * (a notice), on which the receiver stores the word. Its receive completes only after all earlier
 * writes of the connection, and a peer needs no access to the words. */
#include "transport/net/verbs/queue_pair.h"

#ifdef MSCC_WITH_VERBS
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/system.h"

/* A rank may have hundreds of connections, whose queues are locked memory. Providers add an entry
 * to a completion queue and round up to a power of two, so these stay just below one. */
enum { SEND_DEPTH = 127, RECEIVE_DEPTH = 254, BATCH = 32 };

typedef struct notice { /* little-endian */
    uint64_t word, value;
} notice;

/* A request's notice is in the slot that its number gives, modulo the depth. */
typedef struct mailbox {
    notice slots[RECEIVE_DEPTH];
    char flushed_byte;
} mailbox;

typedef struct conn_end {
    struct ibv_comp_channel *events;
    struct ibv_cq *completions;
    mscc_ib_fault fault; /* of that queue */
    mailbox *mailbox;
    struct ibv_mr *mailbox_keys;
    mscc_queue_pair pair, flusher; /* the second only where puts arrive in GPU memory */
    mscc_verbs_handle theirs;
    bool connected;
    uint32_t depth;
    uint64_t posted, completed; /* requests: sends and writes at one end, receives at the other */

    uint64_t next_put, written; /* the sender's: what to post next, and how much of it has been */

    /* The receiver's counts of notices: those whose data a kernel would see, those covered by the
     * flush in flight, and those whose word has been stored. */
    uint64_t visible, flushing, stored;
} conn_end;

static const char *adapter_of(const mscc_net_conn *conn) {
    return conn->region->nic->name;
}

static mscc_status explain(const mscc_net_conn *conn, const struct ibv_wc *done) {
    const conn_end *end = conn->own;
    const char *peer = mscc_say_gid(MSCC_TEXT(48), end->theirs.gid);
    if (done->status == IBV_WC_RETRY_EXC_ERR) {
        return mscc_fail(MSCC_ERR_TIMEOUT,
                         "%s got no answer from %s in all its retries; check the cables and the "
                         "fabric between them, or set MSCC_NET=tcp",
                         adapter_of(conn), peer);
    }
    const char *remedy = "look in both nodes' kernel logs (dmesg), or set MSCC_NET=tcp";
    if (done->status == IBV_WC_REM_ACCESS_ERR) {
        remedy = "the peer refused a write outside its region";
    } else if (done->status == IBV_WC_WR_FLUSH_ERR) {
        remedy = "the adapter failed, or refused a request of the peer, whose error says more";
    } else if (conn->region->on_gpu) {
        remedy = "check that no IOMMU or PCIe ACS parts it from the GPU, or set MSCC_GPUDIRECT=off";
    }
    return mscc_fail(
        MSCC_ERR_SYSTEM, "the connection of %s with %s broke (%s, vendor code %#x); %s",
        adapter_of(conn), peer, mscc_ibv.wc_status_str(done->status), done->vendor_err, remedy);
}

static mscc_status note(mscc_net_conn *conn, const struct ibv_wc *done) {
    conn_end *end = conn->own;
    if (done->status != IBV_WC_SUCCESS) return explain(conn, done);
    if (conn->sends) {
        end->completed = done->wr_id >> 1;
        conn->finished += done->wr_id & 1;
    } else if (done->opcode == IBV_WC_RDMA_READ) {
        end->visible = end->flushing;
    } else if (done->opcode == IBV_WC_RECV && done->byte_len == sizeof(notice)) {
        end->completed++;
    } else {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer sent something other than a signal; run the same version of "
                         "torch_mscc on every node");
    }
    return MSCC_OK;
}

/* Nothing is posted meanwhile, so a busy peer cannot keep the thread here. */
static mscc_status collect(mscc_net_conn *conn, bool *moved) {
    const conn_end *end = conn->own;
    struct ibv_wc done[BATCH];
    for (int count = BATCH; count == BATCH;) {
        count = ibv_poll_cq(end->completions, BATCH, done);
        if (count < 0) return mscc_ibv_fail(EIO, "poll for completions", adapter_of(conn));
        for (int i = 0; i < count; i++) MSCC_TRY(note(conn, &done[i]));
        if (count > 0) *moved = true;
    }
    return MSCC_OK;
}

static struct ibv_sge next_slot(const conn_end *end) {
    return (struct ibv_sge){(uintptr_t)&end->mailbox->slots[end->posted % end->depth],
                            sizeof(notice), end->mailbox_keys->lkey};
}

/* Describes the next request of the next put. Its id holds the count of requests up to it, and
 * whether it ends the put. An empty put still sends a notice, so that it finishes in order. */
static void describe(mscc_net_conn *conn, struct ibv_send_wr *request, struct ibv_sge *piece) {
    conn_end *end = conn->own;
    const mscc_region *region = conn->region;
    const mscc_put *put = mscc_conn_put(conn, end->next_put);
    bool ends_put = true, reports = true, in_host = true;
    *request = (struct ibv_send_wr){.sg_list = piece, .num_sge = 1, .opcode = IBV_WR_SEND};
    if (end->written < put->bytes) {
        const uint32_t most =
            MSCC_MIN_OF(end->pair.handle.largest_message, end->theirs.largest_message);
        *piece = (struct ibv_sge){(uintptr_t)region->data + put->from + end->written,
                                  (uint32_t)MSCC_MIN_OF(put->bytes - end->written, most),
                                  mscc_verbs_mr_of(region)->data->lkey};
        request->opcode = IBV_WR_RDMA_WRITE;
        request->wr.rdma.remote_addr = end->theirs.address + put->to + end->written;
        request->wr.rdma.rkey = end->theirs.key;
        end->written += piece->length;
        ends_put = end->written == put->bytes && put->word == MSCC_NO_WORD;
        reports = ends_put || end->written < put->bytes; /* else the notice reports for both */
        in_host = !region->on_gpu;
    } else {
        end->mailbox->slots[end->posted % end->depth] = (notice){put->word, put->value};
        *piece = next_slot(end);
    }
    if (reports) request->send_flags |= IBV_SEND_SIGNALED;
    if (in_host && piece->length <= end->pair.most_inline) request->send_flags |= IBV_SEND_INLINE;
    request->wr_id = ++end->posted << 1 | ends_put;
    if (ends_put) {
        end->next_put++;
        end->written = 0;
    }
}

static bool can_send(const mscc_net_conn *conn) {
    const conn_end *end = conn->own;
    return end->next_put < conn->queued && end->posted - end->completed < end->depth;
}

static mscc_status advance_sender(mscc_net_conn *conn, bool *moved) {
    conn_end *end = conn->own;
    if (end->completed < end->posted) MSCC_TRY(collect(conn, moved));
    while (can_send(conn)) {
        struct ibv_send_wr requests[BATCH], *refused = NULL;
        struct ibv_sge pieces[BATCH];
        for (int i = 0; i < BATCH && can_send(conn); i++) {
            describe(conn, &requests[i], &pieces[i]);
            if (i > 0) requests[i - 1].next = &requests[i];
        }
        const int code = ibv_post_send(end->pair.queues, requests, &refused);
        if (code != 0) return mscc_ibv_fail(code, "post a put", adapter_of(conn));
        *moved = true;
    }
    return MSCC_OK;
}

static mscc_status post_receives(mscc_net_conn *conn) {
    conn_end *end = conn->own;
    while (end->posted - end->stored < end->depth) {
        struct ibv_recv_wr requests[BATCH], *refused = NULL;
        struct ibv_sge pieces[BATCH];
        for (int i = 0; i < BATCH && end->posted - end->stored < end->depth; i++, end->posted++) {
            pieces[i] = next_slot(end);
            requests[i] = (struct ibv_recv_wr){.sg_list = &pieces[i], .num_sge = 1};
            if (i > 0) requests[i - 1].next = &requests[i];
        }
        const int code = ibv_post_recv(end->pair.queues, requests, &refused);
        if (code != 0) return mscc_ibv_fail(code, "post a receive", adapter_of(conn));
    }
    return MSCC_OK;
}

/* A completion goes to host memory, and may get there while the data is still on its way to the
 * GPU. On PCIe a read does not pass the same device's earlier writes, so the adapter reads a byte
 * back. One read serves all notices so far. */
static mscc_status flush(mscc_net_conn *conn) {
    conn_end *end = conn->own;
    struct ibv_sge piece = {(uintptr_t)&end->mailbox->flushed_byte, 1, end->mailbox_keys->lkey};
    struct ibv_send_wr *refused = NULL;
    struct ibv_send_wr request = {
        .sg_list = &piece,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = end->pair.handle.address, .rkey = end->pair.handle.key},
    };
    end->flushing = end->completed;
    const int code = ibv_post_send(end->flusher.queues, &request, &refused);
    return code == 0 ? MSCC_OK : mscc_ibv_fail(code, "flush GPU memory", adapter_of(conn));
}

static mscc_status advance_receiver(mscc_net_conn *conn, bool *moved) {
    conn_end *end = conn->own;
    MSCC_TRY(collect(conn, moved));
    if (!end->flusher.queues) {
        end->visible = end->completed;
    } else if (end->visible == end->flushing && end->visible < end->completed) {
        MSCC_TRY(flush(conn));
    }
    for (; end->stored < end->visible; end->stored++) {
        const notice got = end->mailbox->slots[end->stored % end->depth];
        if (got.word == MSCC_NO_WORD || mscc_region_signal(conn->region, got.word, got.value))
            continue;
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer signalled word %llu, outside a region of %llu; run the same "
                         "version of torch_mscc on every node",
                         (unsigned long long)got.word,
                         (unsigned long long)conn->region->word_count);
    }
    return post_receives(conn);
}

static mscc_status advance(mscc_net_conn *conn, bool *moved) {
    const conn_end *end = conn->own;
    if (!end->connected) return MSCC_OK;
    const char *fault = end->fault ?: mscc_ib_port_of(conn->region)->events->fault;
    if (fault) {
        return mscc_fail(
            MSCC_ERR_SYSTEM,
            "%s has failed (%s); look in the kernel's log (dmesg), or set MSCC_NET=tcp",
            adapter_of(conn), fault);
    }
    return conn->sends ? advance_sender(conn, moved) : advance_receiver(conn, moved);
}

static mscc_status make_completions(mscc_net_conn *conn) {
    conn_end *end = conn->own;
    struct ibv_context *context = mscc_ib_port_of(conn->region)->context;
    end->events = mscc_ibv.create_comp_channel(context);
    if (!end->events || fcntl(end->events->fd, F_SETFL, O_NONBLOCK) != 0) {
        return mscc_ibv_fail(errno, "make a completion channel", adapter_of(conn));
    }
    const int entries = (int)end->depth + !conn->sends; /* one for a flush */
    end->completions = mscc_ibv.create_cq(context, entries, (void *)&end->fault, end->events, 0);
    if (!end->completions) return mscc_ibv_fail(errno, "make a completion queue", adapter_of(conn));
    return MSCC_OK;
}

/* It has a page to itself, since a forked child must not share what the adapter writes to. */
static mscc_status make_mailbox(mscc_net_conn *conn) {
    conn_end *end = conn->own;
    void *page =
        mmap(NULL, sizeof(mailbox), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return mscc_fail_errno("allocate a connection");
    end->mailbox = page;
    if (madvise(page, sizeof(mailbox), MADV_DONTFORK) != 0)
        return mscc_fail_errno("allocate a connection");
    end->mailbox_keys = mscc_ibv.reg_mr(mscc_verbs_mr_of(conn->region)->domain, page,
                                        sizeof(mailbox), IBV_ACCESS_LOCAL_WRITE);
    return end->mailbox_keys ? MSCC_OK : mscc_ibv_fail(errno, "register a page", adapter_of(conn));
}

static mscc_status open_conn(mscc_net_conn *conn, mscc_conn_handle *own) {
    const mscc_region *region = conn->region;
    const mscc_ib_port *port = mscc_ib_port_of(region);
    conn_end *end = conn->own = calloc(1, sizeof *end);
    if (!end) return mscc_fail_errno("allocate a connection");
    const uint32_t wanted = conn->sends ? SEND_DEPTH : RECEIVE_DEPTH;
    end->depth = MSCC_MIN_OF(wanted, port->deepest_queue);
    MSCC_TRY(make_completions(conn));
    MSCC_TRY(make_mailbox(conn));
    MSCC_TRY(mscc_queue_pair_open(&end->pair, region, conn->sends ? MSCC_SENDER : MSCC_RECEIVER,
                                  end->completions, end->depth));
    if (!conn->sends) MSCC_TRY(post_receives(conn));
    if (!conn->sends && region->on_gpu && region->bytes > 0) {
        MSCC_TRY(mscc_queue_pair_open(&end->flusher, region, MSCC_FLUSHER, end->completions, 1));
        MSCC_TRY(mscc_queue_pair_connect(&end->flusher, port, &end->flusher.handle));
    }
    *own = (mscc_conn_handle){0};
    memcpy(own->bytes, &end->pair.handle, sizeof end->pair.handle);
    return MSCC_OK;
}

static mscc_status connect_conn(mscc_net_conn *conn, const mscc_conn_handle *theirs) {
    conn_end *end = conn->own;
    memcpy(&end->theirs, theirs->bytes, sizeof end->theirs);
    MSCC_TRY(mscc_queue_pair_connect(&end->pair, mscc_ib_port_of(conn->region), &end->theirs));
    end->connected = true;
    return MSCC_OK;
}

static int descriptor(const mscc_net_conn *conn) {
    const conn_end *end = conn->own;
    return end->events->fd;
}

/* Events are acknowledged at once, or destroying their queue would wait for that. */
static void arm(mscc_net_conn *conn) {
    const conn_end *end = conn->own;
    struct ibv_cq *queue = NULL;
    void *unused = NULL;
    while (mscc_ibv.get_cq_event(end->events, &queue, &unused) == 0)
        mscc_ibv.ack_cq_events(queue, 1);
    ibv_req_notify_cq(end->completions, 0);
}

static void close_conn(mscc_net_conn *conn) {
    conn_end *end = conn->own;
    if (!end) return;
    if (end->pair.queues) mscc_ibv.destroy_qp(end->pair.queues);
    if (end->flusher.queues) mscc_ibv.destroy_qp(end->flusher.queues);
    if (end->completions) mscc_ibv.destroy_cq(end->completions);
    if (end->events) mscc_ibv.destroy_comp_channel(end->events);
    if (end->mailbox_keys) mscc_ibv.dereg_mr(end->mailbox_keys);
    if (end->mailbox) munmap(end->mailbox, sizeof(mailbox));
    free(end);
    conn->own = NULL;
}

/* ---- Registering a region with its adapter (a verbs MR) -------------------------------------- */

/* Without relaxed ordering, under which a put could overtake an earlier one to the same bytes. */
enum { WRITABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static mscc_status register_host(const mscc_region *region, mscc_verbs_mr *own) {
    own->data = mscc_ibv.reg_mr(own->domain, region->data, region->bytes, WRITABLE);
    if (own->data) return MSCC_OK;
    const int code = errno;
    const unsigned long long kib = (region->bytes + 1023) >> 10;
    return mscc_ibv_fail(code, mscc_say(MSCC_TEXT(64), "register %llu KiB", kib),
                         region->nic->name);
}

/* Remote read access is for the flush. The queue pairs that face peers refuse it. */
static mscc_status register_gpu(const mscc_region *region, mscc_verbs_mr *own) {
    const int access = WRITABLE | IBV_ACCESS_REMOTE_READ;
    char texts[2][128];
    const char *excuse = region->dma_buf < 0 ? "CUDA gave none" : "libibverbs is too old";
    if (region->dma_buf >= 0 && mscc_ibv.reg_dmabuf_mr) {
        own->data = mscc_ibv.reg_dmabuf_mr(own->domain, 0, region->bytes, (uintptr_t)region->data,
                                           region->dma_buf, access);
        if (own->data) return MSCC_OK;
        excuse = strerror_r(errno, texts[0], sizeof texts[0]);
    }
    own->data = mscc_ibv.reg_mr(own->domain, region->data, region->bytes, access);
    if (own->data) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "%s reaches GPU memory neither by dma-buf (%s) nor as peer memory (%s); "
                     "GPUDirect needs NVIDIA's open kernel modules on Linux 5.12 or later, or the "
                     "module nvidia-peermem",
                     region->nic->name, excuse, strerror_r(errno, texts[1], sizeof texts[1]));
}

static void dereg_mr(mscc_region *region) {
    mscc_verbs_mr *own = region->registration;
    if (!own) return;
    if (own->data) mscc_ibv.dereg_mr(own->data);
    if (own->domain) mscc_ibv.dealloc_pd(own->domain);
    free(own);
    region->registration = NULL;
}

static mscc_status reg_mr(mscc_region *region) {
    mscc_verbs_mr *own = region->registration = calloc(1, sizeof *own);
    if (!own) return mscc_fail_errno("register memory");
    mscc_status status = MSCC_OK;
    if (!(own->domain = mscc_ibv.alloc_pd(mscc_ib_port_of(region)->context))) {
        status = mscc_ibv_fail(errno, "make a protection domain", region->nic->name);
    } else if (region->bytes > 0) {
        status = region->on_gpu ? register_gpu(region, own) : register_host(region, own);
    }
    if (status != MSCC_OK) dereg_mr(region);
    return status;
}

const mscc_net mscc_verbs = {
    .name = "verbs",
    .uses_sockets = false,
    .has_adapter = mscc_has_verbs_device,
    .choose_nic = mscc_verbs_choose_nic,
    .reg_mr = reg_mr,
    .dereg_mr = dereg_mr,
    .open = open_conn,
    .connect = connect_conn,
    .advance = advance,
    .descriptor = descriptor,
    .arm = arm,
    .close = close_conn,
};
#endif
