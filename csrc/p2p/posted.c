#include "p2p/posted.h"

#include <search.h>
#include <stdlib.h>

#include "base/status.h"

void mscc_queue_push(mscc_queue *queue, mscc_posting *posting) {
    posting->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = posting;
    queue->last = posting;
}

mscc_posting *mscc_queue_pop(mscc_queue *queue) {
    mscc_posting *first = queue->first;
    if (first) queue->first = first->next;
    if (!queue->first) queue->last = NULL;
    return first;
}

/* ---- By peer and tag ------------------------------------------------------------------------- */

/* Never empty. */
typedef struct keyed_queue {
    int peer, tag;
    mscc_queue queue;
} keyed_queue;

static int compare_keys(const void *first, const void *second) {
    const keyed_queue *one = first, *other = second;
    if (one->peer != other->peer) return one->peer < other->peer ? -1 : 1;
    return (one->tag > other->tag) - (one->tag < other->tag);
}

static keyed_queue *find(const mscc_tag_queues *queues, int peer, int tag) {
    keyed_queue **node =
        tfind(&(keyed_queue){.peer = peer, .tag = tag}, &queues->tree, compare_keys);
    return node ? *node : NULL;
}

mscc_status mscc_tag_queues_push(mscc_tag_queues *queues, mscc_posting *posting) {
    keyed_queue *found = find(queues, posting->transfer.peer, posting->transfer.tag);
    if (!found) {
        found = malloc(sizeof *found);
        if (found)
            *found = (keyed_queue){.peer = posting->transfer.peer, .tag = posting->transfer.tag};
        if (!found || !tsearch(found, &queues->tree, compare_keys)) {
            free(found);
            return mscc_fail_errno("queue a transfer");
        }
    }
    mscc_queue_push(&found->queue, posting);
    return MSCC_OK;
}

mscc_posting *mscc_tag_queues_first(const mscc_tag_queues *queues, int peer, int tag) {
    const keyed_queue *found = find(queues, peer, tag);
    return found ? found->queue.first : NULL;
}

static mscc_posting *pop(mscc_tag_queues *queues, keyed_queue *from) {
    mscc_posting *first = mscc_queue_pop(&from->queue);
    if (from->queue.first) return first;
    tdelete(from, &queues->tree, compare_keys);
    free(from);
    return first;
}

void mscc_tag_queues_remove(mscc_tag_queues *queues, const mscc_posting *first) {
    keyed_queue *found = find(queues, first->transfer.peer, first->transfer.tag);
    if (found) pop(queues, found);
}

/* A node of the tree starts with its key. */
mscc_posting *mscc_tag_queues_pop_any(mscc_tag_queues *queues) {
    return queues->tree ? pop(queues, *(keyed_queue **)queues->tree) : NULL;
}

/* ---- Filters --------------------------------------------------------------------------------- */

/* A tag has a bit in each half of the word, so two look alike only if 992 divides their distance.
 */
void mscc_tag_filter_count(mscc_tag_filter *filter, int tag, int change) {
    const uint32_t positions[] = {(uint32_t)tag % 32, 32 + (uint32_t)tag % 31};
    for (const uint32_t *bit = positions; bit < positions + 2; bit++) {
        filter->counts[*bit] += (uint32_t)change;
        filter->bits &= ~(1ull << *bit);
        filter->bits |= (uint64_t)(filter->counts[*bit] != 0) << *bit;
    }
}

bool mscc_may_share_a_tag(uint64_t first, uint64_t second) {
    return (uint32_t)(first & second) != 0 && (first & second) >> 32 != 0;
}
