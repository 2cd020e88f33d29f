#include "internode/net_vote.h"

#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "internode/path_test.h"

/* A failed test takes long, so a job's further groups do not repeat it at once. */
#define REMEMBERED_FOR (600000 * MSCC_MS)

/* For each net, the last test that failed. Under the service lock. */
static struct failed_test {
    uint64_t node; /* of the peer */
    int64_t at;
    char why[400];
} failed_tests[MSCC_NETS];

/* Why a net is unusable is the thread's message. */
static void object(const mscc_comm *comm, mscc_readiness *own, int net) {
    own->unusable |= 1u << net;
    if (net == MSCC_NET_tcp) return;
    snprintf(own->objections[net - 1], sizeof *own->objections, "rank %d cannot use %s: %.400s",
             mscc_own_global_rank(comm), mscc_nets[net]->name, mscc_last_error());
}

static mscc_status try_registering(const mscc_net *net, mscc_cq *cq, const mscc_segment *memory) {
    mscc_region region = {.data = memory->base, .bytes = memory->bytes, .dma_buf = -1, .cq = cq};
    MSCC_TRY(net->open_cq(cq));
    const mscc_status status = net->reg_mr(&region);
    net->dereg_mr(&region);
    return status;
}

/* Registers as much as both engines' staging buffers take, so that a low memlock limit shows
 * now. */
static mscc_status try_net(const mscc_comm *comm, const mscc_net *net, const mscc_nic **nic) {
    MSCC_TRY(net->choose_nic(mscc_nic_hints_of(comm, NULL), nic));
    if (net->uses_sockets) return MSCC_OK;
    size_t bytes = 0;
    for (int engine = 0; engine < MSCC_ENGINES; engine++)
        bytes += mscc_lay_out_net(&comm->internode->nodes, (mscc_engine)engine,
                                  (size_t)comm->settings.staging_bytes)
                     .bytes;
    mscc_segment memory;
    int descriptor = -1;
    MSCC_TRY(mscc_shm.create(0, bytes, &memory, &descriptor));
    close(descriptor);
    mscc_cq cq = {.nic = *nic};
    const mscc_status status = try_registering(net, &cq, &memory);
    net->close_cq(&cq);
    mscc_shm.release(&memory);
    return status;
}

static bool is_allowed(const mscc_comm *comm, int net) {
    if (comm->settings.net != 0) return comm->settings.net == net + 1;
    return net != MSCC_NET_verbs || !mscc_nccl_disables_verbs();
}

static mscc_status recall_test(const mscc_comm *comm, int net) {
    const struct failed_test *last = &failed_tests[net];
    if (last->at == 0 || mscc_now() - last->at > REMEMBERED_FOR) return MSCC_OK;
    int peers[MSCC_MOST_RAIL_PEERS];
    for (int i = mscc_list_rail_peers(&comm->internode->nodes, peers); i-- > 0;) {
        if (comm->remote->addresses[peers[i]].service.node == last->node)
            return mscc_fail(MSCC_ERR_UNSUPPORTED, "%s", last->why);
    }
    return MSCC_OK;
}

/* A net that is demanded has no alternative, and so needs no test. */
void mscc_net_vote_begin(const mscc_comm *comm, mscc_net_vote *vote) {
    *vote = (mscc_net_vote){0};
    for (int i = 0; i < MSCC_NETS; i++) {
        const mscc_net *net = mscc_nets[i];
        const bool needs_test = comm->settings.net == 0 && !net->uses_sockets;
        if (!is_allowed(comm, i)) {
            vote->own.unusable |= 1u << i;
            continue;
        }
        mscc_status status = needs_test ? recall_test(comm, i) : MSCC_OK;
        mscc_unlock();
        if (status == MSCC_OK) status = try_net(comm, net, &vote->nics[i]);
        if (status != MSCC_OK) object(comm, &vote->own, i);
        vote->own.has_adapter |= (uint32_t)(net->has_adapter && net->has_adapter()) << i;
        vote->own.untested |= (uint32_t)needs_test << i;
        mscc_lock();
    }
}

mscc_status mscc_net_vote_test(mscc_comm *comm, mscc_net_vote *vote, int net) {
    if (vote->own.unusable >> net & 1)
        return mscc_fail(MSCC_ERR_PEER, "the group's choice of a net is damaged");
    mscc_path_verdict verdict;
    MSCC_TRY(mscc_test_paths(comm, mscc_nets[net], vote->nics[net], &verdict));
    vote->own.untested &= ~(1u << net);
    if (!*verdict.failure) return MSCC_OK;
    mscc_set_error("%s", verdict.failure);
    object(comm, &vote->own, net);
    if (verdict.peer < 0) return MSCC_OK;
    struct failed_test *last = &failed_tests[net];
    *last =
        (struct failed_test){comm->remote->addresses[verdict.peer].service.node, mscc_now(), ""};
    snprintf(last->why, sizeof last->why, "in a test for an earlier group, %.360s",
             verdict.failure);
    return MSCC_OK;
}

/* Of the nets above `chosen`, the best that some rank has an adapter for, or else the best. */
static const char *objection_to_better(const mscc_readiness *all, int chosen, bool *has_adapter) {
    const char *found = "";
    for (int net = MSCC_MAX_OF(chosen + 1, 1); net < MSCC_NETS; net++) {
        const bool counts = all->has_adapter >> net & 1;
        if (!*all->objections[net - 1] || (*has_adapter && !counts)) continue;
        found = all->objections[net - 1];
        *has_adapter = counts;
    }
    return found;
}

mscc_status mscc_net_vote_end(mscc_comm *comm, const mscc_net_vote *vote,
                              const mscc_readiness *all) {
    const int chosen = mscc_best_net(all);
    bool has_adapter = false;
    const char *objection = objection_to_better(all, chosen, &has_adapter);
    if (chosen < 0 || vote->own.unusable >> chosen & 1) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "MSCC_NET is %s, but %s",
                         comm->settings.net == 0 ? "auto" : mscc_nets[comm->settings.net - 1]->name,
                         objection);
    }
    comm->internode->net = mscc_nets[chosen];
    comm->internode->nic = vote->nics[chosen];
    if (*objection && comm->rank == 0) {
        mscc_log(has_adapter ? MSCC_LOG_WARNING : MSCC_LOG_INFO,
                 "group %s uses %s between nodes, because %s", comm->name, mscc_nets[chosen]->name,
                 objection);
    }
    return MSCC_OK;
}
