/* Sends and receives on host memory, and the queues that they wait in. */
#pragma once

#include "base/activity.h"
#include "comm/polls.h"
#include "kernels/p2p/ring.h"

/* What the transfers of one batch share. */
typedef struct mscc_batch_terms {
    uint64_t serial;         /* from 1, in the order of posting */
    int64_t timeout_ms;      /* 0: the communicator's */
    mscc_interest *interest; /* never NULL */
    const mscc_activity *thread;
    int64_t unawaited_at;  /* when it was posted, or last seen with nobody waiting */
    int64_t blocked_since; /* or 0 */
    bool had_own_limit;    /* at the latest look */
    mscc_polls polls;
} mscc_batch_terms;

/* One send or receive, or else a message that came before its receive and waits on the heap. */
typedef struct mscc_posting {
    struct mscc_posting *next;          /* in its queue */
    struct mscc_posting *older, *newer; /* among all pending sends and receives */
    mscc_transfer transfer;
    mscc_stripe stripe;
    uint64_t serial;         /* in the order of posting, or of arrival */
    uint64_t number;         /* among its sender's, of a message on the heap */
    mscc_batch_terms *batch; /* NULL for such a message */
} mscc_posting;

typedef struct mscc_queue {
    mscc_posting *first, *last;
} mscc_queue;

void mscc_queue_push(mscc_queue *queue, mscc_posting *posting);
mscc_posting *mscc_queue_pop(mscc_queue *queue); /* NULL if it is empty */

/* A queue for each peer and tag. Starts zeroed. */
typedef struct mscc_tag_queues {
    void *tree;
} mscc_tag_queues;

mscc_status mscc_tag_queues_push(mscc_tag_queues *queues, mscc_posting *posting);
mscc_posting *mscc_tag_queues_first(const mscc_tag_queues *queues, int peer, int tag);
void mscc_tag_queues_remove(mscc_tag_queues *queues, const mscc_posting *first);
mscc_posting *mscc_tag_queues_pop_any(mscc_tag_queues *queues); /* NULL once all are empty */

/* A counting Bloom filter of tags, whose `bits` fit in one word of a ring. Starts zeroed. */
typedef struct mscc_tag_filter {
    uint64_t bits;
    uint32_t counts[64];
} mscc_tag_filter;

void mscc_tag_filter_count(mscc_tag_filter *filter, int tag, int change);

/* True if the `bits` of two filters have a tag in common, and sometimes if they do not. */
bool mscc_may_share_a_tag(uint64_t first, uint64_t second);
