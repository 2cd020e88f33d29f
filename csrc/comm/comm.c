/* Finding communicators, and reaching their ranks. */
#include "comm/comm.h"

mscc_comm *mscc_comms;

mscc_comm *mscc_comm_find(uint64_t id) {
    mscc_comm *comm = mscc_comms;
    while (comm && comm->id != id) comm = comm->next;
    return comm;
}

mscc_ranks mscc_mates_of(const mscc_comm *comm, uint32_t mask) {
    mscc_ranks ranks = {0};
    MSCC_FOR_RANKS (place, mask) mscc_ranks_add(&ranks, comm->mates[place]);
    return ranks;
}

void mscc_comm_send(mscc_comm *comm, int peer, mscc_message *message, int descriptor) {
    const mscc_member *member = &comm->members[peer];
    message->from = (uint32_t)comm->group_rank;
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
        for (int place = 0; place < other->world && other->scope != MSCC_BEYOND_JOB; place++) {
            const mscc_member *mate = mscc_mate(other, place);
            if (mate->link && mate->job_rank == member->job_rank) return mate->link;
        }
    }
    return NULL;
}

/* The newest whole job counts: an earlier one may not have been destroyed yet. */
mscc_presence mscc_farewell_of(const mscc_comm *comm, int peer) {
    const mscc_comm *job =
        comm->scope == MSCC_PART_OF_JOB || comm->scope == MSCC_WHOLE_JOB ? mscc_comms : NULL;
    while (job && !(job->scope == MSCC_WHOLE_JOB && job->group_rank == mscc_own_job_rank(comm)))
        job = job->next;
    const int rank = comm->members[peer].job_rank;
    return job && rank < job->size ? job->members[rank].farewell : MSCC_IS_HERE;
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
    if (comm && !comm->inherited && --comm->holders == 0) comm->destroy(comm);
}
