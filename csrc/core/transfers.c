/* The point-to-point calls of mscc.h. */
#include "base/log.h"
#include "core/arguments.h"
#include "core/engine.h"
#include "core/health.h"
#include "core/wording.h"

static mscc_status check_transfer(const mscc_comm *comm, const mscc_transfer *transfer,
                                  mscc_engine engine, mscc_range *range) {
    MSCC_TRY(mscc_check_transfer_peer(comm, transfer->direction, transfer->peer, engine));
    MSCC_TRY(mscc_check_dtype(transfer->dtype));
    const char *name = transfer->direction == MSCC_SEND ? "input" : "output";
    return mscc_check_block(transfer->block, transfer->dtype, name, range);
}

static mscc_status check_batch(const mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                               mscc_engine engine) {
    for (size_t i = 0; i < count; i++) {
        mscc_range range, earlier;
        MSCC_TRY(check_transfer(comm, &transfers[i], engine, &range));
        for (size_t j = 0; j < i && transfers[i].direction == MSCC_RECV; j++) {
            MSCC_TRY(check_transfer(comm, &transfers[j], engine, &earlier));
            if (transfers[j].direction != MSCC_RECV || !mscc_overlap(range, earlier)) continue;
            if (mscc_same_range(range, earlier)) continue; /* torch's pipelining greets peers so */
            return mscc_fail(MSCC_ERR_ARGUMENT, "the outputs of transfers %zu and %zu overlap", j,
                             i);
        }
    }
    return MSCC_OK;
}

/* A send that fits its buffer waits for nobody, so nothing later would notice. Such a send needs no
 * receiver, so one that has left in good order is no fault. Unlike a receive, it need not wait for
 * the peer's last words. */
static mscc_status check_receivers(mscc_comm *comm, const mscc_transfer *transfers, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (transfers[i].direction != MSCC_SEND) continue;
        const mscc_presence presence = comm->members[transfers[i].peer].presence;
        if (presence == MSCC_IS_HERE) continue;
        const mscc_status status = mscc_describe_gone_receiver(comm, transfers[i].peer);
        if (presence != MSCC_HAS_LEFT) return mscc_health_fail_here(comm, status);
        mscc_log(MSCC_LOG_WARNING, "%s, so that message is lost", mscc_last_error());
    }
    return MSCC_OK;
}

mscc_status mscc_batch(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                       const mscc_call_options *given) {
    mscc_call_options options;
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_read_call_options(given, &options));
    if (!transfers && count != 0) return mscc_fail(MSCC_ERR_ARGUMENT, "transfers is NULL");
    MSCC_TRY(check_batch(comm, transfers, count, options.engine));
    if (options.check_only) return MSCC_OK;
    MSCC_TRY(check_receivers(comm, transfers, count));
    if (options.engine == MSCC_CUDA)
        return mscc_cuda_transfers_submit(comm, transfers, count, &options);
    return mscc_host_transfers_submit(comm, transfers, count, &options);
}

mscc_status mscc_send(mscc_comm *comm, const void *input, size_t count, mscc_dtype dtype, int peer,
                      const mscc_call_options *options) {
    const mscc_transfer one = {
        .block = {(void *)input, count}, .dtype = dtype, .direction = MSCC_SEND, .peer = peer};
    return mscc_batch(comm, &one, 1, options);
}

mscc_status mscc_recv(mscc_comm *comm, void *output, size_t count, mscc_dtype dtype, int peer,
                      const mscc_call_options *options) {
    const mscc_transfer one = {
        .block = {output, count}, .dtype = dtype, .direction = MSCC_RECV, .peer = peer};
    return mscc_batch(comm, &one, 1, options);
}
