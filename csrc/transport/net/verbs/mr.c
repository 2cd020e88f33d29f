#include "transport/net/verbs/mr.h"

#ifdef MSCC_WITH_VERBS
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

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

mscc_status mscc_verbs_reg_mr(mscc_region *region) {
    mscc_verbs_mr *own = region->registration = calloc(1, sizeof *own);
    if (!own) return mscc_fail_errno("register memory");
    mscc_status status = MSCC_OK;
    if (!(own->domain = mscc_ibv.alloc_pd(mscc_ib_port_of(region)->context))) {
        status = mscc_ibv_fail(errno, "make a protection domain", region->nic->name);
    } else if (region->bytes > 0) {
        status = region->on_gpu ? register_gpu(region, own) : register_host(region, own);
    }
    if (status != MSCC_OK) mscc_verbs_dereg_mr(region);
    return status;
}

void mscc_verbs_dereg_mr(mscc_region *region) {
    mscc_verbs_mr *own = region->registration;
    if (!own) return;
    if (own->data) mscc_ibv.dereg_mr(own->data);
    if (own->domain) mscc_ibv.dealloc_pd(own->domain);
    free(own);
    region->registration = NULL;
}
#endif
