/* The registration of a region with its adapter (a verbs MR). */
#pragma once

#include "transport/net/verbs/port.h"

#ifdef MSCC_WITH_VERBS
/* A queue pair reaches only memory of its own protection domain. Each region has one to itself, so
 * no key lets a peer write to any but its connection's region. */
typedef struct mscc_verbs_mr {
    struct ibv_pd *domain;
    struct ibv_mr *data; /* NULL if the region has only words */
} mscc_verbs_mr;

static inline const mscc_verbs_mr *mscc_verbs_mr_of(const mscc_region *region) {
    return region->registration;
}

mscc_status mscc_verbs_reg_mr(mscc_region *region);
void mscc_verbs_dereg_mr(mscc_region *region);
#endif
