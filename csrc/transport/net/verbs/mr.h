/* A region as its adapter knows it. */
#pragma once

#include "transport/net/verbs/port.h"

#ifdef MSCC_WITH_VERBS
/* A queue pair reaches only memory of its own protection domain. Each region has one to itself, so
 * no key lets a peer write to any but its wire's region. */
typedef struct mscc_enrolment {
    struct ibv_pd *domain;
    struct ibv_mr *data; /* NULL if the region has only words */
} mscc_enrolment;

static inline const mscc_enrolment *mscc_enrolment_of(const mscc_region *region) {
    return region->enrolment;
}

mscc_status mscc_verbs_enrol(mscc_region *region);
void mscc_verbs_withdraw(mscc_region *region);
#endif
