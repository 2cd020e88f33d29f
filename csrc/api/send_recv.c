/* The point-to-point calls of mscc.h. */
#include <stdlib.h>

#include "comm/arguments.h"
#include "comm/error_text.h"
#include "comm/watchdog.h"
#include "engine/engine.h"

static mscc_status check_transfer(const mscc_comm *comm, const mscc_transfer *transfer,
                                  mscc_engine engine) {
    MSCC_TRY(mscc_check_transfer_peer(comm, transfer->direction, transfer->peer, engine));
    MSCC_TRY(mscc_check_dtype(transfer->dtype));
    const char *name = transfer->direction == MSCC_SEND ? "input" : "output";
    return mscc_check_block(transfer->block, transfer->dtype, name, &(mscc_range){0});
}

/* A send that fits its buffer never waits, so nothing later would notice that the peer has gone.
 * Unlike a receive, it need not wait for the peer's data that is still in flight. */
static mscc_status check_receiver(mscc_comm *comm, int peer, mscc_engine engine) {
    const mscc_member *member = &comm->members[peer];
    if (member->presence == MSCC_IS_HERE && member->gone_as[mscc_class_of(engine, MSCC_RECV)] == 0)
        return MSCC_OK;
    mscc_lock();
    const mscc_status status = mscc_describe_gone_receiver(comm, peer);
    mscc_unlock();
    return mscc_watchdog_fail_here(comm, status);
}

static mscc_status submit(mscc_comm *comm, mscc_checked_batch *batch,
                          const mscc_call_options *options) {
    const mscc_transfer *first = batch->transfers, *end = first + batch->count;
    for (const mscc_transfer *one = first; one < end; one++)
        MSCC_TRY(check_transfer(comm, one, options->engine));
    MSCC_TRY(mscc_sort_outputs(batch));
    if (options->check_only) return MSCC_OK;
    for (const mscc_transfer *one = first; one < end; one++) {
        if (one->direction == MSCC_SEND) MSCC_TRY(check_receiver(comm, one->peer, options->engine));
    }
    if (comm->timeouts.has_ephemeral) mscc_use_ephemeral_timeout(comm, true);
    return options->engine == MSCC_CUDA ? mscc_cuda_transfers_submit(comm, batch, options)
                                        : mscc_host_transfers_submit(comm, batch, options);
}

mscc_status mscc_batch(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                       const mscc_call_options *given) {
    mscc_call_options options;
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_read_call_options(given, &options));
    if (!transfers && count != 0) return mscc_fail(MSCC_ERR_ARGUMENT, "transfers is NULL");
    mscc_checked_batch batch = {
        transfers, count, (const mscc_transfer **)calloc(count + 1, sizeof(mscc_transfer *)), 0};
    if (!batch.outputs) return mscc_watchdog_fail_here(comm, mscc_fail_errno("queue a transfer"));
    const mscc_status status = submit(comm, &batch, &options);
    free((void *)batch.outputs);
    return status;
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
