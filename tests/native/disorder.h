/* Makes a real RDMA provider behave like the fabrics that no test machine has. A program that
 * includes this is linked with --wrap=mscc_nic_of.
 *
 *   PORTS=N       each adapter has its port N times
 *   DISORDER=SEED requests are posted, and their completions read, in a random order. Host memory
 *                 may pose as a GPU's. */
#pragma once

#include <string.h>

#include "base/system.h"
#include "check.h"
#include "transport/net/rdma/provider.h"

enum { MOST_QUEUES = 256, MOST_HELD = 2 * MSCC_SEND_REQUESTS + MSCC_MOST_RECEIVES };

/* What is written to a GPU then shows only once its port is flushed. It must have no zero bytes. */
static bool delays_gpu_writes;

static const mscc_rdma_provider *real;
static mscc_rdma_provider disordered;
static pthread_mutex_t disorder_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct held_completions {
    const mscc_port_queue *queue;
    uint64_t seed;
    uint32_t count;
    mscc_completion of[MOST_HELD];
} held_completions;

static held_completions *held_for(const mscc_port_queue *queue) {
    static held_completions *all[MOST_QUEUES];
    pthread_mutex_lock(&disorder_lock);
    size_t i = 0;
    while (all[i] && all[i]->queue != queue) CHECK(++i < MOST_QUEUES);
    if (!all[i]) {
        CHECK((all[i] = calloc(1, sizeof **all)));
        all[i]->queue = queue;
    }
    held_completions *held = all[i];
    pthread_mutex_unlock(&disorder_lock);
    return held;
}

static mscc_status disordered_open_queue(mscc_port_queue *queue) {
    held_completions *held = held_for(queue);
    held->count = 0;
    held->seed = strtoull(getenv("DISORDER") ?: "", NULL, 10);
    return real->open_queue(queue);
}

/* A failure is not held, since its message would be lost. */
static mscc_status disordered_poll(mscc_port_queue *queue, mscc_completion *done, bool *found) {
    held_completions *held = held_for(queue);
    for (;; held->of[held->count++] = *done) {
        const mscc_status status = real->poll(queue, done, found);
        if (status != MSCC_OK || (*found && done->status != MSCC_OK)) return status;
        if (!*found) break;
    }
    if (!(*found = held->count > 0)) return MSCC_OK;
    mscc_completion *chosen = &held->of[below(&held->seed, held->count)];
    *done = *chosen;
    *chosen = held->of[--held->count];
    return MSCC_OK;
}

static bool disordered_arm(mscc_port_queue *queue) {
    return real->arm(queue) && held_for(queue)->count == 0;
}

/* On a GPU, peers write to `unflushed`. */
typedef struct disordered_mr {
    mscc_port_mr region, unflushed_mr;
    char *data, *unflushed;
    uint64_t bytes;
} disordered_mr;

static mscc_status disordered_reg_mr(mscc_port_queue *queue, const mscc_region *region,
                                     mscc_port_mr *mr) {
    disordered_mr *own = calloc(1, sizeof *own);
    CHECK(own);
    mscc_region in_host = {.data = region->data, .bytes = region->bytes, .dma_buf = -1};
    OK(real->reg_mr(queue, &in_host, &own->region));
    *mr = own->region;
    if (region->on_gpu && delays_gpu_writes) {
        own->data = region->data;
        own->bytes = region->bytes;
        CHECK((in_host.data = own->unflushed = calloc(1, region->bytes)));
        OK(real->reg_mr(queue, &in_host, &own->unflushed_mr));
        *mr = own->unflushed_mr;
    }
    mr->own = own;
    return MSCC_OK;
}

static void disordered_dereg_mr(mscc_port_mr *mr) {
    disordered_mr *own = mr->own;
    if (!own) return;
    real->dereg_mr(&own->region);
    real->dereg_mr(&own->unflushed_mr);
    free(own->unflushed);
    free(own);
    mr->own = NULL;
}

static void show_unflushed(const disordered_mr *mr) {
    static const char zeros[4096];
    for (uint64_t start = 0; start < mr->bytes; start += sizeof zeros) {
        const uint64_t bytes = MSCC_MIN_OF(mr->bytes - start, sizeof zeros);
        if (memcmp(mr->unflushed + start, zeros, bytes) == 0) continue;
        for (uint64_t i = start; i < start + bytes; i++) {
            if (mr->unflushed[i] != 0) mr->data[i] = mr->unflushed[i];
            mr->unflushed[i] = 0;
        }
    }
}

static mscc_status disordered_post(mscc_port_queue *queue, mscc_work_request *request,
                                   bool *posted) {
    held_completions *held = held_for(queue);
    if (!request->path) return real->post(queue, request, posted);
    if (below(&held->seed, 2) == 0) return MSCC_OK;
    const mscc_port_mr *given = request->mr;
    const disordered_mr *mr = given->own;
    if (request->path->role == MSCC_FLUSHER) {
        show_unflushed(mr);
        held->of[held->count++] = (mscc_completion){.request = request};
        *posted = true;
        return MSCC_OK;
    }
    request->mr = mr ? &mr->region : given;
    const mscc_status status = real->post(queue, request, posted);
    request->mr = given;
    return status;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(mscc_nic_of) __real_mscc_nic_of;

mscc_status __wrap_mscc_nic_of(const mscc_rdma_provider *provider,
                               const mscc_nic_port *const ports[], uint32_t count,
                               const mscc_nic **nic) {
    pthread_mutex_lock(&disorder_lock);
    if (!real) {
        real = provider;
        disordered = *provider;
        disordered.open_queue = disordered_open_queue;
        disordered.poll = disordered_poll;
        disordered.arm = disordered_arm;
        disordered.reg_mr = disordered_reg_mr;
        disordered.dereg_mr = disordered_dereg_mr;
        disordered.post = disordered_post;
    }
    pthread_mutex_unlock(&disorder_lock);
    const mscc_nic_port *copies[MSCC_MOST_PORTS] = {ports[0], ports[0], ports[0], ports[0]};
    const char *wanted = getenv("PORTS");
    return __real_mscc_nic_of(getenv("DISORDER") ? &disordered : provider, wanted ? copies : ports,
                              wanted ? (uint32_t)strtoul(wanted, NULL, 10) : count, nic);
}
/* NOLINTEND(bugprone-reserved-identifier) */
