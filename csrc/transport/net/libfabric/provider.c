/* libfabric as an RDMA provider. Each port has one reliable endpoint for all peers, and a path is
 * only an entry of its address vector. EFA and Slingshot deliver in any order, so a notice is sent
 * only once its write is known to have been delivered. */
#include "transport/net/libfabric/libfabric.h"

#ifdef MSCC_WITH_LIBFABRIC
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "base/system.h"

_Static_assert(sizeof(struct fi_context2) <= sizeof((mscc_work_request){0}.context),
               "a work request is an operation's context");

enum { EAGER_BYTES = 4 << 10, LARGEST_WRITE = 1 << 30 };

typedef struct registration {
    struct fid_mr *mr;
    struct endpoint *written_through; /* or NULL */
    struct registration *next;
} registration;

typedef struct endpoint {
    const struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *completions;
    struct fid_av *addresses;
    struct fid_ep *ep;
    struct fid_mr *messages;
    registration *retired; /* deregistered, but writes may still be under way */
    bool reaches_gpus;
} endpoint;

typedef struct path_handle { /* little-endian */
    uint32_t provider;       /* byte 0: a hash of its name and its format of addresses */
    uint32_t name_bytes;     /* byte 4 */
    unsigned char name[48];  /* byte 8: the endpoint's */
} path_handle;
_Static_assert(sizeof(path_handle) == sizeof(mscc_path_handle), "it is a path's handle");

typedef struct destination {
    path_handle own;
    fi_addr_t address;
} destination;

#define TRY(call, action) MSCC_TRY(mscc_fi_check(call, action, queue->port->name))
#define CLOSE(object) ((object) ? fi_close(&(object)->fid) : 0)

/* ---- Registering memory ---------------------------------------------------------------------- */

/* A key that we may choose is random, since the endpoint is open to all who reach it. */
static mscc_status register_memory(const mscc_port_queue *queue, struct fi_mr_attr attributes,
                                   uint64_t flags, struct fid_mr **mr) {
    const endpoint *own = queue->own;
    const struct fi_domain_attr *domain = own->info->domain_attr;
    attributes.iov_count = 1;
    if (!(domain->mr_mode & FI_MR_PROV_KEY)) {
        MSCC_TRY(mscc_random(&attributes.requested_key, MSCC_MIN_OF(domain->mr_key_size, 8)));
        attributes.requested_key >>= 1; /* the largest stands for no key */
    }
    struct fid_mr *made = NULL;
    TRY(fi_mr_regattr(own->domain, &attributes, flags, &made), "register memory");
    *mr = made;
    if (!(domain->mr_mode & FI_MR_ENDPOINT)) return MSCC_OK;
    TRY(fi_mr_bind(made, &own->ep->fid, 0), "bind memory to an endpoint");
    return mscc_fi_check(fi_mr_enable(made), "enable memory", queue->port->name);
}

/* Remote read access is for the flush. */
static mscc_status register_gpu(const mscc_port_queue *queue, const mscc_region *region,
                                struct fi_mr_attr attributes, struct fid_mr **mr) {
    const endpoint *own = queue->own;
    if (!own->reaches_gpus) {
        return mscc_fail(
            MSCC_ERR_UNSUPPORTED,
            "%s does not reach GPU memory without CUDA calls; that needs libfabric 1.20 or later, "
            "also when torch_mscc is installed, built with CUDA, and on Slingshot 2.0 with GDRCopy",
            queue->port->name);
    }
    attributes.access |= FI_REMOTE_READ;
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = region->device;
#if MSCC_FI_HEADERS >= MSCC_FI_FOR_GPUS
    const struct fi_mr_dmabuf dma_buf = {region->dma_buf, region->dma_buf_offset, region->bytes,
                                         region->data - region->dma_buf_offset};
    struct fi_mr_attr by_descriptor = attributes;
    by_descriptor.dmabuf = &dma_buf;
    if (region->dma_buf >= 0) {
        const mscc_status status = register_memory(queue, by_descriptor, FI_MR_DMABUF, mr);
        if (*mr) return status;
    }
#endif
    return register_memory(queue, attributes, 0, mr);
}

static mscc_status reg_mr(mscc_port_queue *queue, const mscc_region *region, mscc_port_mr *mr) {
    const endpoint *own = queue->own;
    MSCC_FI_UNLESS_UNLOADED(MSCC_OK);
    const struct iovec range = {region->data, region->bytes};
    const struct fi_mr_attr attributes = {.mr_iov = &range, .access = FI_WRITE | FI_REMOTE_WRITE};
    registration *made = mr->own = calloc(1, sizeof *made);
    if (!made) return mscc_fail_errno("register memory");
    MSCC_TRY(region->on_gpu ? register_gpu(queue, region, attributes, &made->mr)
                            : register_memory(queue, attributes, 0, &made->mr));
    mr->address = own->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->data : 0;
    mr->key = fi_mr_key(made->mr);
    return MSCC_OK;
}

/* Writes cannot be cancelled, so the source of an unfinished one stays registered until the
 * endpoint is closed. */
static void dereg_mr(mscc_port_mr *mr) {
    registration *own = mr->own;
    mr->own = NULL;
    if (own && own->written_through && mr->is_in_use) {
        own->next = own->written_through->retired;
        own->written_through->retired = own;
    } else if (own) {
        CLOSE(own->mr);
        free(own);
    }
}

static void close_memory(endpoint *own) {
    for (registration *retired; (retired = own->retired); free(retired)) {
        own->retired = retired->next;
        CLOSE(retired->mr);
    }
    CLOSE(own->messages);
}

/* ---- Endpoints ------------------------------------------------------------------------------- */

/* Not every provider has a descriptor to sleep on; EFA long had none. */
static mscc_status open_completions(mscc_port_queue *queue) {
    endpoint *own = queue->own;
    struct fi_cq_attr attributes = {.size = MSCC_SEND_REQUESTS + MSCC_FI_RECEIVES,
                                    .format = FI_CQ_FORMAT_MSG,
                                    .wait_obj = FI_WAIT_FD};
    struct fid_cq *made = NULL;
    if (fi_cq_open(own->domain, &attributes, &made, NULL) != 0) {
        attributes.wait_obj = FI_WAIT_NONE;
        TRY(fi_cq_open(own->domain, &attributes, &made, NULL), "make a completion queue");
    } else if (fi_control(&made->fid, FI_GETWAIT, &queue->descriptor) != 0) {
        queue->descriptor = -1;
    }
    own->completions = made;
    return MSCC_OK;
}

/* A CUDA call could wait for the very kernel that waits for the proxy, so the provider must promise
 * to make none. And a flush must pass through the adapter, and not through shared memory, which a
 * provider that lacks that option does not use. */
static bool may_reach_gpus(const endpoint *own) {
#if MSCC_FI_HEADERS >= MSCC_FI_FOR_GPUS
    struct fid *ep = &own->ep->fid;
    const bool no = false;
    if (!(own->info->caps & FI_HMEM)) return false;
    if (fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &no, sizeof no) != 0)
        return false;
    const int result =
        fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &no, sizeof no);
    return result == 0 || result == -FI_ENOPROTOOPT;
#else
    (void)own;
    return false;
#endif
}

static mscc_status open_queue(mscc_port_queue *queue) {
    struct fi_info *info = ((const mscc_fi_port *)queue->port)->info;
    endpoint *own = queue->own = calloc(1, sizeof *own);
    if (!own) return mscc_fail_errno("allocate an endpoint");
    own->info = info;
    TRY(mscc_fi.fabric(info->fabric_attr, &own->fabric, NULL), "open the fabric");
    TRY(fi_domain(own->fabric, info, &own->domain, NULL), "open the domain");
    MSCC_TRY(open_completions(queue));
    TRY(fi_av_open(own->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &own->addresses, NULL),
        "make an address vector");
    TRY(fi_endpoint(own->domain, info, &own->ep, NULL), "make an endpoint");
    own->reaches_gpus = may_reach_gpus(own);
    TRY(fi_ep_bind(own->ep, &own->addresses->fid, 0), "bind an address vector");
    TRY(fi_ep_bind(own->ep, &own->completions->fid, FI_TRANSMIT | FI_RECV),
        "bind a completion queue");
    TRY(fi_enable(own->ep), "enable an endpoint");
    const struct iovec range = {queue->messages, queue->message_bytes};
    return register_memory(
        queue, (struct fi_mr_attr){.mr_iov = &range, .access = FI_SEND | FI_RECV | FI_READ}, 0,
        &own->messages);
}

/* Memory that is bound to an endpoint must go before it. Other memory stays until nothing uses
 * it. */
static void close_queue(mscc_port_queue *queue) {
    endpoint *own = queue->own;
    if (!own) return;
    const bool is_bound = own->info->domain_attr->mr_mode & FI_MR_ENDPOINT;
    if (is_bound) close_memory(own);
    CLOSE(own->ep);
    if (!is_bound) close_memory(own);
    CLOSE(own->addresses);
    CLOSE(own->completions);
    CLOSE(own->domain);
    CLOSE(own->fabric);
    free(own);
    queue->own = NULL;
}

static mscc_status status_of(int code) {
    switch (code) {
        case FI_ECANCELED:
        case FI_ECONNABORTED:
        case FI_ECONNREFUSED:
        case FI_ECONNRESET:
        case FI_ENOTCONN:
        case FI_ESHUTDOWN:
        case EPIPE: return MSCC_ERR_PEER;
        case FI_EHOSTDOWN:
        case FI_EHOSTUNREACH:
        case FI_ENETDOWN:
        case FI_ENETUNREACH:
        case FI_ETIMEDOUT: return MSCC_ERR_TIMEOUT;
        default: return MSCC_ERR_SYSTEM;
    }
}

static mscc_status explain(const mscc_port_queue *queue, int code, const char *detail) {
    return mscc_fail(status_of(code),
                     "a transfer on %s failed (%s%s%s); check the fabric between the nodes, or set "
                     "MSCC_NET=tcp",
                     queue->port->name, mscc_fi.strerror(code), detail ? ": " : "",
                     detail ? detail : "");
}

static ssize_t read_error(const mscc_port_queue *queue, mscc_completion *done) {
    const endpoint *own = queue->own;
    struct fi_cq_err_entry error = {0};
    char detail[256] = "";
    const ssize_t result = fi_cq_readerr(own->completions, &error, 0);
    if (result != 1) return result;
    const char *text =
        fi_cq_strerror(own->completions, error.prov_errno, error.err_data, detail, sizeof detail);
    *done = (mscc_completion){.request = error.op_context,
                              .status = explain(queue, abs(error.err), text)};
    return result;
}

/* An error without a context is about a peer's request, whose sender learns of it. */
static mscc_status poll_queue(mscc_port_queue *queue, mscc_completion *done, bool *found) {
    const endpoint *own = queue->own;
    MSCC_FI_UNLESS_UNLOADED(MSCC_OK);
    ssize_t result = 1;
    for (done->request = NULL; result == 1 && !done->request;) {
        struct fi_cq_msg_entry entry = {0};
        result = fi_cq_read(own->completions, &entry, 1);
        *done = (mscc_completion){.request = entry.op_context, .bytes = (uint32_t)entry.len};
        if (result == -FI_EAVAIL) result = read_error(queue, done);
    }
    *found = result == 1;
    if (*found || result == -FI_EAGAIN) return MSCC_OK;
    return mscc_fi_check(result, "poll for completions", queue->port->name);
}

static bool arm(mscc_port_queue *queue) {
    const endpoint *own = queue->own;
    struct fid *watched = &own->completions->fid;
    MSCC_FI_UNLESS_UNLOADED(true);
    return queue->descriptor >= 0 && fi_trywait(own->fabric, &watched, 1) == 0;
}

/* ---- Paths ----------------------------------------------------------------------------------- */

static mscc_status open_path(mscc_path *path, mscc_path_handle *handle) {
    const mscc_port_queue *queue = path->queue;
    const endpoint *own = queue->own;
    destination *peer = path->own = calloc(1, sizeof *peer);
    if (!peer) return mscc_fail_errno("allocate a connection");
    MSCC_FI_UNLESS_UNLOADED(MSCC_OK);
    size_t bytes = sizeof peer->own.name;
    TRY(fi_getname(&own->ep->fid, peer->own.name, &bytes), "read an endpoint's name");
    peer->own.name_bytes = (uint32_t)bytes;
    peer->own.provider =
        (uint32_t)mscc_hash(own->info->fabric_attr->prov_name) + own->info->addr_format;
    memcpy(handle->bytes, &peer->own, sizeof peer->own);
    return MSCC_OK;
}

/* Paths to one peer share an entry, so it stays as long as the endpoint. */
static mscc_status connect_path(mscc_path *path, const mscc_path_handle *handle) {
    const mscc_port_queue *queue = path->queue;
    const endpoint *own = queue->own;
    destination *peer = path->own;
    MSCC_FI_UNLESS_UNLOADED(MSCC_OK);
    path_handle theirs;
    memcpy(&theirs, handle->bytes, sizeof theirs);
    if (theirs.provider != peer->own.provider || theirs.name_bytes != peer->own.name_bytes) {
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "the peer has another provider than %s, or another kind of address; use "
                         "the same libfabric and FI_PROVIDER on every node",
                         queue->port->name);
    }
    path->largest_write = (uint32_t)MSCC_MIN_OF(own->info->ep_attr->max_msg_size, LARGEST_WRITE);
    const int count = fi_av_insert(own->addresses, theirs.name, 1, &peer->address, 0, NULL);
    if (count == 1) return MSCC_OK;
    return mscc_fi_check(count < 0 ? count : -FI_EADDRNOTAVAIL, "add a peer's address",
                         queue->port->name);
}

/* Sends and writes cannot be cancelled. */
static bool stop_path(mscc_path *path) {
    (void)path;
    return true;
}

static void close_path(mscc_path *path) {
    free(path->own);
    path->own = NULL;
}

/* ---- Posting --------------------------------------------------------------------------------- */

/* A put must arrive even if this process ends once it has finished. A peer that sees that end reads
 * only the completions that it has, so reaching its adapter is not enough. */
static ssize_t post_message(const endpoint *own, mscc_work_request *request) {
    const destination *peer = request->path ? request->path->own : NULL;
    void *descriptor = fi_mr_desc(own->messages);
    const struct iovec range = {request->message, request->message_bytes};
    const struct fi_msg message = {.msg_iov = &range,
                                   .desc = &descriptor,
                                   .iov_count = 1,
                                   .addr = peer ? peer->address : FI_ADDR_UNSPEC,
                                   .context = request};
    return peer ? fi_sendmsg(own->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                : fi_recvmsg(own->ep, &message, FI_COMPLETION);
}

static ssize_t post_write(endpoint *own, mscc_work_request *request) {
    const destination *peer = request->path->own;
    registration *source = request->mr->own;
    void *descriptor = fi_mr_desc(source->mr);
    source->written_through = own;
    const struct iovec range = {request->data, request->bytes};
    const struct fi_rma_iov target = {request->remote_address, request->bytes, request->remote_key};
    const struct fi_msg_rma write = {.msg_iov = &range,
                                     .desc = &descriptor,
                                     .iov_count = 1,
                                     .addr = peer->address,
                                     .rma_iov = &target,
                                     .rma_iov_count = 1,
                                     .context = request};
    return fi_writemsg(own->ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

static ssize_t post_flush(const endpoint *own, mscc_work_request *request) {
    const destination *self = request->path->own;
    return fi_read(own->ep, request->message, 1, fi_mr_desc(own->messages), self->address,
                   request->mr->address, request->mr->key, request);
}

static mscc_status post(mscc_port_queue *queue, mscc_work_request *request, bool *posted) {
    MSCC_FI_UNLESS_UNLOADED(MSCC_OK);
    const mscc_path *path = request->path;
    const ssize_t result = path && path->role == MSCC_FLUSHER ? post_flush(queue->own, request)
                           : path && request->bytes != 0      ? post_write(queue->own, request)
                                                              : post_message(queue->own, request);
    *posted = result == 0;
    return *posted || result == -FI_EAGAIN ? MSCC_OK : explain(queue, (int)-result, NULL);
}

const mscc_rdma_provider mscc_libfabric_provider = {
    .eager_bytes = EAGER_BYTES,
    .receives = MSCC_FI_RECEIVES,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .poll = poll_queue,
    .arm = arm,
    .reg_mr = reg_mr,
    .dereg_mr = dereg_mr,
    .open_path = open_path,
    .connect_path = connect_path,
    .stop_path = stop_path,
    .close_path = close_path,
    .post = post,
};
#endif
