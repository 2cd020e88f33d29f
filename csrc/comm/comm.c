/* Finding communicators, and reaching their ranks. */
#include "comm/comm.h"

#include "comm/remote_status.h"

mscc_comm *mscc_comms;

mscc_comm *mscc_comm_find(uint64_t id) {
    mscc_comm *comm = mscc_comms;
    while (comm && comm->id != id) comm = comm->next;
    return comm;
}

void mscc_comm_send(mscc_comm *comm, int peer, mscc_message *message, int descriptor) {
    const mscc_member *member = &comm->members[peer];
    message->from = (uint32_t)comm->rank;
    message->to = member->id;
    if (member->link) mscc_link_send(member->link, message, descriptor);
}

void mscc_comm_send_to_all(mscc_comm *comm, mscc_message *message, int descriptor) {
    for (int peer = 0; peer < comm->size; peer++) mscc_comm_send(comm, peer, message, descriptor);
}

const mscc_link *mscc_comm_link_to(const mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    if (member->link || comm->scope != MSCC_PART_OF_JOB) return member->link;
    for (const mscc_comm *other = mscc_comms; other; other = other->next) {
        for (int local_rank = 0; local_rank < other->local_size && other->scope != MSCC_BEYOND_JOB;
             local_rank++) {
            const mscc_member *local = mscc_local_member(other, local_rank);
            if (local->link && local->global_rank == member->global_rank) return local->link;
        }
    }
    return NULL;
}

/* An earlier one may not have been destroyed yet. */
mscc_comm *mscc_job_of(const mscc_comm *comm) {
    mscc_comm *job = mscc_is_in_job(comm) ? mscc_comms : NULL;
    while (job && !(job->scope == MSCC_WHOLE_JOB && job->rank == mscc_own_global_rank(comm)))
        job = job->next;
    return job;
}

const mscc_address *mscc_service_address_of(const mscc_comm *comm, int rank) {
    const int local_rank = comm->members[rank].local_rank;
    if (local_rank >= 0) return &comm->local_addresses[local_rank];
    const mscc_rank_address *known = comm->remote ? &comm->remote->addresses[rank] : NULL;
    return known && known->comm != 0 ? &known->service : NULL;
}

mscc_presence mscc_departure_of(const mscc_comm *comm, int peer) {
    const mscc_comm *job = mscc_job_of(comm);
    const int rank = comm->members[peer].global_rank;
    return job && rank < job->size ? job->members[rank].departure_kind : MSCC_IS_HERE;
}

/* A rank that may be back keeps its links. Of its later death, and of that of a rank which we
 * have no link to, we may hear only as a loss. */
mscc_presence mscc_end_of(const mscc_comm *comm, int peer) {
    const mscc_member *member = &comm->members[peer];
    if (member->presence == MSCC_HAS_LEFT) return MSCC_IS_HERE;
    if (member->presence != MSCC_IS_HERE && !mscc_may_be_back(member->presence))
        return member->presence;
    const bool has_lost_link = mscc_may_be_back(member->presence) && member->local_rank >= 0 &&
                               member->link && mscc_link_is_lost(member->link);
    return member->is_lost || has_lost_link ? MSCC_HAS_DIED : MSCC_IS_HERE;
}

int mscc_job_size(void) {
    int largest = 1;
    mscc_lock();
    for (mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        largest = MSCC_MAX_OF(largest, comm->machine_ranks);
    }
    mscc_unlock();
    return largest;
}

void mscc_comm_release(mscc_comm *comm) {
    if (comm && !comm->inherited && --comm->refcount == 0) comm->destroy(comm);
}
