/* libfabric, loaded at first use. Most of its functions are inline in its headers, and go through
 * pointers in the objects that they are given. */
#pragma once

#include <stdbool.h>

#include "base/status.h"

#if __has_include(<rdma/fabric.h>)
#define MSCC_WITH_LIBFABRIC
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define MSCC_FI_HEADERS FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)

/* From this version on it takes a dma-buf, and can be told to make no CUDA calls as it sends. */
#define MSCC_FI_FOR_GPUS FI_VERSION(1, 20)

/* Slingshot's adapters hold a limited number, and a provider keeps the messages that find none. */
enum { MSCC_FI_RECEIVES = 128 };

#define MSCC_FI_FUNCTIONS(X) X(dupinfo) X(fabric) X(freeinfo) X(getinfo) X(strerror) X(version)

typedef struct mscc_fi_functions {
#define MSCC_FI_FIELD(name) __typeof__(fi_##name) *name;
    MSCC_FI_FUNCTIONS(MSCC_FI_FIELD)
#undef MSCC_FI_FIELD
} mscc_fi_functions;

/* Filled once mscc_fi_list has succeeded. */
extern mscc_fi_functions mscc_fi;

/* The domains of the best provider that has what we need. They are found once, and never freed. */
mscc_status mscc_fi_list(struct fi_info **domains);

/* Whether a provider drives an adapter that no other net can. */
bool mscc_fi_is_for_adapter(const char *provider);

/* As a process exits, libfabric closes its devices, though a proxy may still be running. This
 * returns `result` from then on, and otherwise holds that off until the end of its block. */
#define MSCC_FI_UNLESS_UNLOADED(result)                                           \
    __attribute__((cleanup(mscc_fi_leave))) const bool entered = mscc_fi_enter(); \
    if (!entered) return (result)
bool mscc_fi_enter(void);
void mscc_fi_leave(const bool *entered);

/* Passes 0 on. Any other result of libfabric fails with "cannot <action> on <adapter>". */
mscc_status mscc_fi_check(ssize_t result, const char *action, const char *adapter);
#endif
