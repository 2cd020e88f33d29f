/* Registering a region with every port of its adapter. */
#include <stdlib.h>

#include "transport/net/rdma/state.h"

static mscc_status open_flusher(const mscc_rdma_provider *provider, mscc_rdma_port *port) {
    if (port->flusher.own) return MSCC_OK;
    mscc_path_handle handle;
    port->flusher = (mscc_path){.queue = &port->queue, .role = MSCC_FLUSHER};
    mscc_status status = provider->open_path(&port->flusher, &handle);
    if (status == MSCC_OK) status = provider->connect_path(&port->flusher, &handle);
    if (status != MSCC_OK) provider->close_path(&port->flusher);
    return status;
}

static mscc_status register_with_ports(const mscc_region *region, mscc_port_mr mrs[]) {
    mscc_rdma_cq *cq = region->cq->own;
    for (uint32_t i = 0; i < cq->port_count && region->bytes > 0; i++) {
        MSCC_TRY(cq->provider->reg_mr(&cq->ports[i].queue, region, &mrs[i]));
        if (region->on_gpu) MSCC_TRY(open_flusher(cq->provider, &cq->ports[i]));
    }
    return MSCC_OK;
}

mscc_status mscc_rdma_reg_mr(mscc_region *region) {
    region->registration = calloc(MSCC_MOST_PORTS, sizeof(mscc_port_mr));
    if (!region->registration) return mscc_fail_errno("register memory");
    const mscc_status status = register_with_ports(region, region->registration);
    if (status != MSCC_OK) mscc_rdma_dereg_mr(region);
    return status;
}

void mscc_rdma_dereg_mr(mscc_region *region) {
    mscc_port_mr *mrs = region->registration;
    for (uint32_t i = 0; mrs && i < MSCC_MOST_PORTS; i++)
        region->cq->nic->provider->dereg_mr(&mrs[i]);
    free(mrs);
    region->registration = NULL;
}
