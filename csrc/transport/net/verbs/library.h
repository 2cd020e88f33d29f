/* libibverbs, loaded at first use. Posting and polling are inline in its header, and go through
 * pointers in the objects that they are given. */
#pragma once

#include "base/status.h"

#if __has_include(<infiniband/verbs.h>)
#define MSCC_WITH_VERBS
#include <infiniband/verbs.h>

/* Each function with the version of its symbol: most have an older one, with other structs. */
#define MSCC_IBV_FUNCTIONS(X)      \
    X(ack_async_event, "1.1")      \
    X(ack_cq_events, "1.1")        \
    X(alloc_pd, "1.1")             \
    X(create_comp_channel, "1.0")  \
    X(create_cq, "1.1")            \
    X(create_qp, "1.1")            \
    X(create_srq, "1.1")           \
    X(dealloc_pd, "1.1")           \
    X(dereg_mr, "1.1")             \
    X(destroy_comp_channel, "1.0") \
    X(destroy_cq, "1.1")           \
    X(destroy_qp, "1.1")           \
    X(destroy_srq, "1.1")          \
    X(event_type_str, "1.1")       \
    X(fork_init, "1.1")            \
    X(free_device_list, "1.1")     \
    X(get_async_event, "1.1")      \
    X(get_cq_event, "1.1")         \
    X(get_device_list, "1.1")      \
    X(modify_qp, "1.1")            \
    X(open_device, "1.1")          \
    X(query_device, "1.1")         \
    X(query_gid, "1.1")            \
    X(query_port, "1.1")           \
    X(reg_mr, "1.1")               \
    X(wc_status_str, "1.1")

/* IBV_ACCESS_RELAXED_ORDERING and struct ibv_ece, which older headers lack. */
enum { MSCC_IBV_RELAXED_ORDERING = 1 << 20 };
typedef struct mscc_ece {
    uint32_t vendor, options, unused;
} mscc_ece;

typedef struct mscc_ibv_functions {
#define MSCC_IBV_FIELD(name, version) __typeof__(ibv_##name) *name;
    MSCC_IBV_FUNCTIONS(MSCC_IBV_FIELD)
#undef MSCC_IBV_FIELD
    /* These are NULL before rdma-core 28, 31 and 34, whose headers do not declare them either. */
    struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *domain, void *data, size_t bytes,
                                   uint64_t address, unsigned access);
    int (*query_ece)(struct ibv_qp *queues, mscc_ece *ece);
    int (*set_ece)(struct ibv_qp *queues, mscc_ece *ece);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t bytes,
                                    uint64_t address, int descriptor, int access);
} mscc_ibv_functions;

/* Filled once mscc_ibv_load has succeeded. */
extern mscc_ibv_functions mscc_ibv;

/* One thread at a time. */
mscc_status mscc_ibv_load(void);

/* Fails with "cannot <action> on <adapter>", the text of the errno value `code`, and a remedy. */
void mscc_ibv_set_error(int code, const char *action, const char *adapter);
#define mscc_ibv_fail(...) (mscc_ibv_set_error(__VA_ARGS__), MSCC_ERR_SYSTEM)
#endif
