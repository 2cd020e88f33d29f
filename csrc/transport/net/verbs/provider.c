/* Verbs as an RDMA provider. A queue pair delivers a send only after its earlier writes, and all of
 * a port's queue pairs share one completion queue and one receive queue. */
#include "transport/net/verbs/queue_pair.h"

#ifdef MSCC_WITH_VERBS
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"

/* In a request's id: its write, which completes by itself only if it fails. */
enum { WRITE_OF = 1 };

typedef struct verbs_mr {
    struct ibv_mr *data;
    struct ibv_mr *for_flush; /* on a GPU: its first page, with strict ordering */
} verbs_mr;

/* ---- Queues ---------------------------------------------------------------------------------- */

/* The completion queue cannot overrun, even if every write and every send fails. */
static mscc_status open_queue(mscc_port_queue *queue) {
    struct ibv_context *context = mscc_ib_port_of(queue)->context;
    const char *adapter = queue->port->name;
    mscc_verbs_queue *own = queue->own = calloc(1, sizeof *own);
    if (!own) return mscc_fail_errno("allocate a completion queue");
    own->domain = mscc_ibv.alloc_pd(context);
    if (!own->domain) return mscc_ibv_fail(errno, "make a protection domain", adapter);
    own->events = mscc_ibv.create_comp_channel(context);
    if (!own->events || fcntl(own->events->fd, F_SETFL, O_NONBLOCK) != 0)
        return mscc_ibv_fail(errno, "make a completion channel", adapter);
    queue->descriptor = own->events->fd;
    own->completions = mscc_ibv.create_cq(context, 2 * MSCC_SEND_REQUESTS + MSCC_MOST_RECEIVES,
                                          (void *)&own->fault, own->events, 0);
    if (!own->completions) return mscc_ibv_fail(errno, "make a completion queue", adapter);
    struct ibv_srq_init_attr init = {.srq_context = (void *)&own->fault,
                                     .attr = {.max_wr = MSCC_MOST_RECEIVES, .max_sge = 1}};
    own->receives = mscc_ibv.create_srq(own->domain, &init);
    if (!own->receives) return mscc_ibv_fail(errno, "make a shared receive queue", adapter);
    own->messages =
        mscc_ibv.reg_mr(own->domain, queue->messages, queue->message_bytes, IBV_ACCESS_LOCAL_WRITE);
    return own->messages ? MSCC_OK : mscc_ibv_fail(errno, "register its messages", adapter);
}

static void close_queue(mscc_port_queue *queue) {
    mscc_verbs_queue *own = queue->own;
    if (!own) return;
    if (own->receives) mscc_ibv.destroy_srq(own->receives);
    if (own->completions) mscc_ibv.destroy_cq(own->completions);
    if (own->events) mscc_ibv.destroy_comp_channel(own->events);
    if (own->messages) mscc_ibv.dereg_mr(own->messages);
    if (own->domain) mscc_ibv.dealloc_pd(own->domain);
    free(own);
    queue->own = NULL;
}

static mscc_status explain(const mscc_work_request *request, const struct ibv_wc *done) {
    if (!request->path) {
        return mscc_fail(done->status == IBV_WC_WR_FLUSH_ERR ? MSCC_ERR_PEER : MSCC_ERR_SYSTEM,
                         "%s", mscc_ibv.wc_status_str(done->status));
    }
    const mscc_queue_pair *pair = request->path->own;
    const char *adapter = pair->port->common.name;
    const char *peer = mscc_say_gid(MSCC_TEXT(48), pair->theirs.gid);
    if (done->status == IBV_WC_RETRY_EXC_ERR) {
        return mscc_fail(MSCC_ERR_TIMEOUT,
                         "%s got no answer from %s in all its retries; check the cables and the "
                         "fabric between them, or set MSCC_NET=tcp",
                         adapter, peer);
    }
    const char *remedy = "look in both nodes' kernel logs (dmesg), or set MSCC_NET=tcp";
    if (done->status == IBV_WC_REM_ACCESS_ERR) {
        remedy = "the peer refused a write outside its region";
    } else if (done->status == IBV_WC_WR_FLUSH_ERR) {
        remedy = "the adapter failed, or refused a request of the peer, whose error says more";
    } else if (request->on_gpu) {
        remedy = "check that no IOMMU or PCIe ACS parts it from the GPU, or set MSCC_GPUDIRECT=off";
    }
    return mscc_fail(MSCC_ERR_SYSTEM,
                     "the connection of %s with %s broke (%s, vendor code %#x); %s", adapter, peer,
                     mscc_ibv.wc_status_str(done->status), done->vendor_err, remedy);
}

static mscc_status poll_queue(mscc_port_queue *queue, mscc_completion *done, bool *found) {
    const mscc_verbs_queue *own = queue->own;
    const char *fault = own->fault ?: mscc_ib_port_of(queue)->events->fault;
    if (fault) {
        return mscc_fail(
            MSCC_ERR_SYSTEM,
            "%s has failed (%s); look in the kernel's log (dmesg), or set MSCC_NET=tcp",
            queue->port->name, fault);
    }
    struct ibv_wc entry;
    const int count = ibv_poll_cq(own->completions, 1, &entry);
    if (count < 0) return mscc_ibv_fail(EIO, "poll for completions", queue->port->name);
    *found = count == 1;
    if (!*found) return MSCC_OK;
    mscc_work_request *request = (mscc_work_request *)(entry.wr_id & ~(uint64_t)WRITE_OF);
    *done = (mscc_completion){
        .request = request,
        .status = entry.status == IBV_WC_SUCCESS ? MSCC_OK : explain(request, &entry),
        .bytes = entry.byte_len,
        .is_partial = entry.wr_id & WRITE_OF};
    return MSCC_OK;
}

/* Events are acknowledged at once, or destroying their queue would wait for that. */
static bool arm(mscc_port_queue *queue) {
    const mscc_verbs_queue *own = queue->own;
    struct ibv_cq *completions = NULL;
    void *unused = NULL;
    while (mscc_ibv.get_cq_event(own->events, &completions, &unused) == 0)
        mscc_ibv.ack_cq_events(completions, 1);
    return ibv_req_notify_cq(own->completions, 0) == 0;
}

/* ---- Posting --------------------------------------------------------------------------------- */

static struct ibv_sge message_of(const mscc_port_queue *queue, const mscc_work_request *request,
                                 uint32_t bytes) {
    const mscc_verbs_queue *own = queue->own;
    return (struct ibv_sge){(uintptr_t)request->message, bytes, own->messages->lkey};
}

static int post_receive(const mscc_port_queue *queue, const mscc_work_request *request) {
    const mscc_verbs_queue *own = queue->own;
    struct ibv_sge piece = message_of(queue, request, request->message_bytes);
    struct ibv_recv_wr receive = {.wr_id = (uintptr_t)request, .sg_list = &piece, .num_sge = 1};
    return ibv_post_srq_recv(own->receives, &receive, &(struct ibv_recv_wr *){NULL});
}

static int post_flush(const mscc_port_queue *queue, const mscc_work_request *request) {
    const mscc_queue_pair *pair = request->path->own;
    const verbs_mr *mr = request->mr->own;
    struct ibv_sge piece = message_of(queue, request, 1);
    struct ibv_send_wr read = {
        .wr_id = (uintptr_t)request,
        .sg_list = &piece,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = request->mr->address, .rkey = mr->for_flush->rkey}};
    return ibv_post_send(pair->queues, &read, &(struct ibv_send_wr *){NULL});
}

static int post_part(const mscc_port_queue *queue, const mscc_work_request *request) {
    const mscc_queue_pair *pair = request->path->own;
    struct ibv_sge notice = message_of(queue, request, request->message_bytes);
    struct ibv_send_wr *refused = NULL;
    struct ibv_send_wr send = {
        .wr_id = (uintptr_t)request,
        .sg_list = &notice,
        .num_sge = 1,
        .opcode = IBV_WR_SEND,
        .send_flags =
            IBV_SEND_SIGNALED | (notice.length <= pair->most_inline ? IBV_SEND_INLINE : 0)};
    if (request->bytes == 0) return ibv_post_send(pair->queues, &send, &refused);
    const verbs_mr *mr = request->mr->own;
    struct ibv_sge data = {(uintptr_t)request->data, request->bytes, mr->data->lkey};
    struct ibv_send_wr write = {
        .wr_id = (uintptr_t)request | WRITE_OF,
        .next = &send,
        .sg_list = &data,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = !request->on_gpu && data.length <= pair->most_inline ? IBV_SEND_INLINE : 0,
        .wr.rdma = {.remote_addr = request->remote_address, .rkey = (uint32_t)request->remote_key}};
    return ibv_post_send(pair->queues, &write, &refused);
}

static mscc_status post(mscc_port_queue *queue, mscc_work_request *request, bool *posted) {
    const mscc_path *path = request->path;
    bool is_ready = true;
    if (path) MSCC_TRY(mscc_queue_pair_check(path->own, &is_ready));
    if (!is_ready) return MSCC_OK;
    const int code = !path                        ? post_receive(queue, request)
                     : path->role == MSCC_FLUSHER ? post_flush(queue, request)
                                                  : post_part(queue, request);
    *posted = code == 0;
    return *posted ? MSCC_OK : mscc_ibv_fail(code, "post a work request", queue->port->name);
}

/* ---- Registering a region (a verbs MR) ------------------------------------------------------- */

static struct ibv_mr *register_address(struct ibv_pd *domain, char *data, size_t bytes,
                                       int access) {
    if (mscc_ibv.reg_mr_iova2)
        return mscc_ibv.reg_mr_iova2(domain, data, bytes, (uintptr_t)data, (unsigned)access);
    return mscc_ibv.reg_mr(domain, data, bytes, access & ~MSCC_IBV_RELAXED_ORDERING);
}

static mscc_status register_gpu(const mscc_port_queue *queue, const mscc_region *region,
                                size_t bytes, int access, struct ibv_mr **mr) {
    struct ibv_pd *domain = ((const mscc_verbs_queue *)queue->own)->domain;
    char texts[2][128];
    const char *excuse = region->dma_buf < 0 ? "CUDA gave none" : "libibverbs is too old";
    if (region->dma_buf >= 0 && mscc_ibv.reg_dmabuf_mr) {
        *mr = mscc_ibv.reg_dmabuf_mr(domain, region->dma_buf_offset, bytes, (uintptr_t)region->data,
                                     region->dma_buf, access);
        if (*mr) return MSCC_OK;
        excuse = strerror_r(errno, texts[0], sizeof texts[0]);
    }
    *mr = register_address(domain, region->data, bytes, access);
    if (*mr) return MSCC_OK;
    return mscc_fail(MSCC_ERR_UNSUPPORTED,
                     "%s reaches GPU memory neither by dma-buf (%s) nor as peer memory (%s); "
                     "GPUDirect needs NVIDIA's open kernel modules on Linux 5.12 or later, or the "
                     "module nvidia-peermem",
                     queue->port->name, excuse, strerror_r(errno, texts[1], sizeof texts[1]));
}

static mscc_status register_host(const mscc_port_queue *queue, const mscc_region *region,
                                 int access, struct ibv_mr **mr) {
    const mscc_verbs_queue *own = queue->own;
    *mr = register_address(own->domain, region->data, region->bytes, access);
    if (*mr) return MSCC_OK;
    const int code = errno;
    const unsigned long long kib = (region->bytes + 1023) >> 10;
    return mscc_ibv_fail(code, mscc_say(MSCC_TEXT(64), "register %llu KiB", kib),
                         queue->port->name);
}

/* With relaxed ordering, writes of data may pass each other on PCIe. A notice and a flush go to
 * memory without it, and pass none of them. Only a flusher's queue pair allows reads. */
static mscc_status reg_mr(mscc_port_queue *queue, const mscc_region *region, mscc_port_mr *mr) {
    const bool relaxes = mscc_ib_port_of(queue)->options.relaxed_ordering;
    const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                       (relaxes ? MSCC_IBV_RELAXED_ORDERING : 0);
    verbs_mr *own = mr->own = calloc(1, sizeof *own);
    if (!own) return mscc_fail_errno("register memory");
    if (region->on_gpu) {
        const size_t page = MSCC_MIN_OF(region->bytes, (size_t)sysconf(_SC_PAGESIZE));
        MSCC_TRY(register_gpu(queue, region, region->bytes, access, &own->data));
        MSCC_TRY(register_gpu(queue, region, page, IBV_ACCESS_REMOTE_READ, &own->for_flush));
    } else {
        MSCC_TRY(register_host(queue, region, access, &own->data));
    }
    mr->address = (uintptr_t)region->data;
    mr->key = own->data->rkey;
    return MSCC_OK;
}

static void dereg_mr(mscc_port_mr *mr) {
    verbs_mr *own = mr->own;
    if (!own) return;
    if (own->data) mscc_ibv.dereg_mr(own->data);
    if (own->for_flush) mscc_ibv.dereg_mr(own->for_flush);
    free(own);
    mr->own = NULL;
}

const mscc_rdma_provider mscc_verbs_provider = {
    .orders_messages = true,
    .receives = MSCC_MOST_RECEIVES,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .poll = poll_queue,
    .arm = arm,
    .reg_mr = reg_mr,
    .dereg_mr = dereg_mr,
    .open_path = mscc_queue_pair_open,
    .connect_path = mscc_queue_pair_connect,
    .stop_path = mscc_queue_pair_stop,
    .close_path = mscc_queue_pair_close,
    .post = post,
};
#endif
