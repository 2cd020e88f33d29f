/* Ranks of different nodes cannot read each other's flight recorders, and most never wait for each
 * other directly. So a waiting rank sends status queries to those it waits for. A rank that is
 * itself waiting passes on the reply that it got, and so all learn who is really missing.
 * Within a node ranks ask each other too, to follow waits from group to group (waits.h). */
#include <stdlib.h>

#include "comm/error_text.h"
#include "comm/remote_status.h"
#include "comm/waits.h"
#include "comm/watchdog.h"

#define ASK_EVERY (100 * MSCC_MS)
#define ANSWER_WITHIN (400 * MSCC_MS)

static void send_query(mscc_comm *comm, int peer) {
    const mscc_status_query query = {comm->id, (uint64_t)peer};
    mscc_comm_send(comm, peer, &(mscc_message){.kind = MSCC_ASK, .query = query}, -1);
}

/* In place of the link that it has, if any. */
static mscc_status open_link_to(mscc_comm *comm, int peer) {
    mscc_member *member = &comm->members[peer];
    const mscc_rank_address *address = &comm->remote->addresses[peer];
    mscc_link *link = NULL;
    if (address->comm == 0) return MSCC_OK; /* set-up has not got that far */
    MSCC_TRY(mscc_link_open_net(&address->service, &link));
    mscc_link_release(member->link);
    member->link = link;
    member->id = address->comm;
    send_query(comm, peer);
    return MSCC_OK;
}

void mscc_remote_watch(mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    if (member->link || member->local_rank >= 0 || member->presence != MSCC_IS_HERE) return;
    const mscc_status status = open_link_to(comm, peer);
    if (status == MSCC_ERR_PEER) {
        mscc_watchdog_on_departure(comm, peer, MSCC_IS_OUT_OF_REACH);
    } else if (status != MSCC_OK) {
        mscc_set_error("cannot reach rank %d: %s", member->global_rank, mscc_last_error());
        mscc_watchdog_fail(comm, MSCC_ERR_SYSTEM);
    }
}

void mscc_remote_watch_process(mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    if (member->local_rank >= 0 || member->is_lost) return;
    /* Once it has left, only a link that we have opened tells of its end. */
    if (member->link && (member->presence == MSCC_IS_HERE || mscc_link_is_ours(member->link)))
        return;
    if (open_link_to(comm, peer) == MSCC_ERR_PEER) mscc_watchdog_on_loss(comm, peer);
}

/* Allocated on first use. NULL without memory, and error messages then say less. */
static mscc_peer_status *status_of(const mscc_comm *comm, int peer) {
    mscc_peer_status **known = &comm->members[peer].status;
    if (!*known) *known = calloc(1, sizeof **known);
    return *known;
}

void mscc_remote_ask(mscc_comm *comm, int peer) {
    mscc_peer_status *known = status_of(comm, peer);
    const int64_t now = mscc_now();
    if (comm->remote) {
        /* What we wait for may be on a connection that we cannot accept. */
        if (mscc_service_check() != MSCC_OK) return mscc_watchdog_fail(comm, MSCC_ERR_SYSTEM);
        mscc_remote_watch(comm, peer);
    }
    /* Queries must not pile up behind a peer that is stopped. */
    if (!known || known->unanswered_since != 0 || now - known->asked_at < ASK_EVERY) return;
    known->asked_at = known->unanswered_since = now;
    send_query(comm, peer);
}

void mscc_remote_doubt(mscc_comm *comm, int peer) {
    mscc_peer_status *known = status_of(comm, peer);
    if (known && known->doubted_at == 0) known->doubted_at = mscc_now();
    comm->remote->has_doubts = true;
}

/* A rank that leaves stops answering before it closes its connections. */
void mscc_remote_tick(mscc_comm *comm) {
    mscc_remote *remote = comm->remote;
    if (!remote->has_doubts) return;
    remote->has_doubts = false;
    for (int peer = 0; peer < comm->size && comm->status == MSCC_OK; peer++) {
        const mscc_peer_status *known = comm->members[peer].status;
        if (!known || known->doubted_at == 0 || comm->members[peer].presence != MSCC_IS_HERE)
            continue;
        if (known->unanswered_since == 0 && known->asked_at > known->doubted_at + ASK_EVERY)
            return mscc_watchdog_fail(comm, mscc_describe_reset(comm, peer));
        mscc_remote_ask(comm, peer);
        remote->has_doubts = true;
    }
}

bool mscc_remote_is_silent(const mscc_comm *comm, int peer) {
    const mscc_peer_status *known = comm->members[peer].status;
    return known && known->unanswered_since != 0 &&
           mscc_now() - known->unanswered_since > ANSWER_WITHIN;
}

const mscc_status_reply *mscc_remote_status_reply(const mscc_comm *comm, int peer) {
    const mscc_peer_status *known = comm->members[peer].status;
    const bool fresh = known && mscc_now() - known->heard_at < ASK_EVERY + ANSWER_WITHIN;
    return fresh && !mscc_remote_is_silent(comm, peer) ? &known->status_reply : NULL;
}

static void answer(mscc_link *link, mscc_comm *comm, const mscc_message *asked) {
    mscc_message message = mscc_message_of_leaving(asked->to, comm != NULL);
    if (comm && comm->status == MSCC_OK) {
        message = (mscc_message){.kind = MSCC_STATUS_REPLY};
        mscc_make_status_reply(comm, &message.status_reply);
        message.status_reply.chain = mscc_own_wait_chain(comm);
    } else if (comm && comm->status != MSCC_ERR_ABORTED) {
        message = mscc_message_of_comm_error(comm, MSCC_COMM_ERROR);
    }
    message.from = (uint32_t)asked->query.rank;
    message.to = asked->query.comm;
    mscc_link_send(link, &message, -1);
}

void mscc_remote_on_message(mscc_link *link, mscc_comm *comm, const mscc_message *message) {
    const int peer = (int)message->from;
    if (comm && (peer >= comm->size || peer == comm->rank)) return;
    if (message->kind == MSCC_ASK) {
        if (comm && comm->remote && !comm->members[peer].link &&
            comm->members[peer].local_rank < 0) {
            comm->members[peer].link = mscc_link_retain(link);
            comm->members[peer].id = message->query.comm;
        }
        return answer(link, comm, message);
    }
    mscc_peer_status *known = comm ? comm->members[peer].status : NULL;
    if (!known || message->status_reply.rank >= (uint64_t)comm->size) return;
    known->heard_at = mscc_now();
    known->unanswered_since = 0;
    known->status_reply = message->status_reply;
}
