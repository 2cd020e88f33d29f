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

/* Fails the connections whose requests have `mr`, so that none is posted again. */
static bool take_from_requests(mscc_rdma_port *port, const mscc_port_mr *mr) {
    bool is_in_use = false;
    for (mscc_work_request *request = port->requests; request < port->requests + MSCC_SEND_REQUESTS;
         request++) {
        if (request->mr != mr) continue;
        request->mr = NULL;
        is_in_use = true;
        if (request->conn->net) {
            mscc_rdma_note_fault(&request->conn->fault,
                                 mscc_fail(MSCC_ERR_SYSTEM, "memory was freed while it was sent"));
        }
    }
    return is_in_use;
}

void mscc_rdma_dereg_mr(mscc_region *region) {
    mscc_port_mr *mrs = region->registration;
    if (!mrs) return;
    mscc_rdma_cq *cq = region->cq->own;
    for (uint32_t i = 0; i < cq->port_count; i++) {
        mrs[i].is_in_use = take_from_requests(&cq->ports[i], &mrs[i]);
        cq->provider->dereg_mr(&mrs[i]);
    }
    free(mrs);
    region->registration = NULL;
}

void mscc_rdma_describe_mr(const mscc_region *region, mscc_region_key *key) {
    const mscc_port_mr *mrs = region->registration;
    key->address = mrs->address;
    for (uint32_t path = 0; path < MSCC_MOST_PATHS; path++)
        key->keys[path] = mrs[path % region->cq->nic->port_count].key;
}
