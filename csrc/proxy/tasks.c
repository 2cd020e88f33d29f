/* The proxy's completion queues and sockets, and the tasks that their events are for. */
#include <sys/epoll.h>

#include "base/system.h"
#include "proxy/proxy_state.h"

enum { SOCKETS_EVERY = 64 }; /* rounds, where sockets only say that a peer has come or gone */

#define FOR_QUEUES(queue, proxy)                    \
    for (mscc_proxy_queue *queue = (proxy)->queues; \
         (queue) < (proxy)->queues + (proxy)->queue_count; (queue)++)

pthread_mutex_t *mscc_proxy_lock(mscc_proxy *proxy) {
    return &proxy->lock;
}

void mscc_proxy_make_due(mscc_proxy *proxy, mscc_proxy_task *task) {
    if (task->is_due) return;
    task->is_due = true;
    task->next_due = proxy->due;
    proxy->due = task;
}

void mscc_proxy_add_client(mscc_proxy *proxy) {
    proxy->clients++;
}

void mscc_proxy_remove_client(mscc_proxy *proxy, mscc_proxy_task *task) {
    mscc_proxy_task **at = &proxy->due;
    while (task->is_due && *at != task) at = &(*at)->next_due;
    if (task->is_due) *at = task->next_due;
    proxy->clients--;
}

mscc_status mscc_proxy_watch(const mscc_proxy *proxy, mscc_proxy_task *task, int socket,
                             uint32_t *watched, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = task};
    const int change = events == 0 ? EPOLL_CTL_DEL : *watched == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    if (events != *watched && epoll_ctl(proxy->events, change, socket, &event) != 0)
        return mscc_fail_errno("watch a connection");
    *watched = events;
    return MSCC_OK;
}

/* ---- Completion queues ----------------------------------------------------------------------- */

static void note_work(void *proxy, mscc_net_conn *conn) {
    mscc_proxy_make_due(proxy, conn->owner);
}

static mscc_status open_queue(mscc_proxy *proxy, mscc_proxy_queue *queue) {
    MSCC_TRY(queue->net->open_cq(&queue->cq));
    if (queue->cq.descriptor >= 0 && epoll_ctl(proxy->events, EPOLL_CTL_ADD, queue->cq.descriptor,
                                               &(struct epoll_event){.events = EPOLLIN}) != 0) {
        return mscc_fail_errno("watch a completion queue");
    }
    proxy->queue_count++;
    *(queue->net->uses_sockets ? &proxy->has_data_on_sockets : &proxy->has_adapter) = true;
    mscc_proxy_wake(proxy); /* to arm it */
    return MSCC_OK;
}

mscc_status mscc_proxy_cq(mscc_proxy *proxy, const mscc_net *net, const mscc_nic *nic,
                          mscc_cq **cq) {
    FOR_QUEUES(queue, proxy) {
        *cq = &queue->cq;
        if (queue->cq.nic == nic) return MSCC_OK;
    }
    *cq = NULL;
    if (proxy->queue_count == MSCC_COUNT(proxy->queues))
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "the group uses too many adapters");
    mscc_proxy_queue *queue = &proxy->queues[proxy->queue_count];
    *queue = (mscc_proxy_queue){net, {.nic = nic, .has_work = note_work, .owner = proxy}};
    const mscc_status status = open_queue(proxy, queue);
    if (status == MSCC_OK) {
        *cq = &queue->cq;
    } else {
        net->close_cq(&queue->cq);
    }
    return status;
}

void mscc_proxy_close_cqs(mscc_proxy *proxy) {
    FOR_QUEUES(queue, proxy) queue->net->close_cq(&queue->cq);
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

static bool advance(mscc_proxy *proxy, mscc_proxy_task *task, bool readable) {
    const bool moved = task->advance(proxy, task, readable);
    if (task->is_polled) mscc_proxy_make_due(proxy, task);
    return moved;
}

bool mscc_proxy_advance_tasks(mscc_proxy *proxy) {
    bool moved = false;
    FOR_QUEUES(queue, proxy) moved |= queue->net->poll(&queue->cq);
    mscc_proxy_task *due = proxy->due;
    proxy->due = NULL;
    for (mscc_proxy_task *task; (task = due);) {
        due = task->next_due;
        task->is_due = false;
        moved |= advance(proxy, task, false);
    }
    if (!proxy->has_data_on_sockets && proxy->rounds++ % SOCKETS_EVERY != 0) return moved;
    struct epoll_event events[32];
    const int count = epoll_wait(proxy->events, events, MSCC_COUNT(events), 0);
    for (int i = 0; i < count; i++) {
        mscc_proxy_task *task = events[i].data.ptr;
        if (task) moved |= advance(proxy, task, (events[i].events & ~EPOLLOUT) != 0);
    }
    return moved;
}

bool mscc_proxy_arm(mscc_proxy *proxy) {
    bool will_announce = true;
    proxy->rounds = 0;
    for (const mscc_proxy_task *task = proxy->due; task; task = task->next_due)
        will_announce &= !task->is_polled;
    FOR_QUEUES(queue, proxy) will_announce &= queue->net->arm(&queue->cq);
    return will_announce;
}
