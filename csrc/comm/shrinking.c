#include "comm/shrinking.h"

#include "comm/remote_status.h"
#include "comm/watchdog.h"

enum { LEFT_KEPT = 64 };

/* A rank of another node may ask after a communicator that has been destroyed. */
static uint64_t left[LEFT_KEPT];

uint64_t mscc_hash_for_child(const mscc_comm_options *options) {
    const mscc_comm *parent = options->parent;
    return options->replaces_parent && parent->origin_hash != 0 ? parent->origin_hash
                                                                : parent->hash;
}

void mscc_set_origin(mscc_comm *comm, const mscc_comm_options *options) {
    if (options->replaces_parent) comm->origin_hash = mscc_hash_for_child(options);
    for (int rank = 0; rank < comm->size; rank++) {
        comm->members[rank].origin_rank =
            options->replaces_parent
                ? options->parent->members[options->parent_ranks[rank]].origin_rank
                : rank;
    }
}

void mscc_end_shrinking(const mscc_comm *child, const mscc_comm_options *options, bool has_failed) {
    static unsigned next;
    if (!options->replaces_parent) return;
    mscc_lock();
    left[next++ % LEFT_KEPT] = has_failed ? child->id : options->parent->id;
    /* Ranks that have left the parent tell of deaths only in the child. */
    for (int rank = 0; has_failed && rank < child->size; rank++) {
        if (child->members[rank].is_lost)
            mscc_watchdog_on_loss(options->parent, options->parent_ranks[rank]);
    }
    mscc_unlock();
}

/* NULL unless `child` is on its way to replace it. */
static mscc_comm *parent_of(const mscc_comm *child) {
    if (!child || !child->creation || child->status != MSCC_OK) return NULL;
    const mscc_comm_options *options = child->creation->options;
    return options->replaces_parent ? options->parent : NULL;
}

void mscc_watch_absent(const mscc_comm *child, mscc_ranks absent) {
    mscc_comm *parent = parent_of(child);
    if (!parent || !parent->remote || child->rank != 0) return;
    MSCC_FOR_LISTED (peer, absent)
        mscc_remote_watch_process(parent, child->creation->options->parent_ranks[*peer]);
}

static void tell_losses(const mscc_comm *parent, mscc_link *link, uint64_t to, uint64_t reply_to) {
    mscc_message message = {.kind = MSCC_LOSSES, .to = to};
    mscc_ranks *lost = &message.losses.origin_ranks;
    for (const mscc_member *member = parent->members; member < parent->members + parent->size;
         member++) {
        if (member->is_lost) mscc_ranks_add(lost, member->origin_rank);
        if (lost->count < MSCC_MAX_RANKS) continue;
        mscc_link_send(link, &message, -1);
        lost->count = 0;
    }
    message.losses.reply_to = reply_to;
    mscc_link_send(link, &message, -1);
}

void mscc_exchange_losses(const mscc_comm *child, mscc_link *link, uint64_t to) {
    const mscc_comm *parent = parent_of(child);
    if (parent) tell_losses(parent, link, to, child->id);
}

void mscc_on_losses(mscc_link *link, const mscc_comm *child, const mscc_losses *losses) {
    mscc_comm *parent = parent_of(child);
    if (!parent) return;
    if (losses->reply_to != 0) tell_losses(parent, link, losses->reply_to, 0);
    for (int rank = 0; rank < parent->size; rank++) {
        MSCC_FOR_LISTED (lost, losses->origin_ranks) {
            if (parent->members[rank].origin_rank == *lost) mscc_watchdog_on_loss(parent, rank);
        }
    }
}

bool mscc_is_left_by_shrinking(uint64_t id) {
    bool found = false;
    for (int i = 0; i < LEFT_KEPT; i++) found |= left[i] == id;
    return found;
}
