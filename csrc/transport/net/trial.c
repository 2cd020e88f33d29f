#include "transport/net/trial.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"
#include "base/system.h"

enum { WORD_BYTES = 4 << 10, GPU_TEST_MS = 10000 };

static uint64_t offset_of(uint32_t slot) {
    return (slot + (uint64_t)1) * MSCC_TRIAL_BYTES;
}

mscc_status mscc_trial_open(mscc_trial *trial, const mscc_net *net, const mscc_nic *nic,
                            uint32_t slots) {
    *trial = (mscc_trial){.net = net, .cq.nic = nic};
    int descriptor = -1;
    MSCC_TRY(mscc_shm.create(0, WORD_BYTES + offset_of(slots), &trial->segment, &descriptor));
    close(descriptor);
    trial->region = (mscc_region){.data = trial->segment.base + WORD_BYTES,
                                  .bytes = offset_of(slots),
                                  .words = (uint64_t *)trial->segment.base,
                                  .word_count = slots,
                                  .dma_buf = -1,
                                  .cq = &trial->cq};
    for (uint32_t i = 0; i < MSCC_TRIAL_BYTES; i++) trial->region.data[i] = (char)(1 + i % 251);
    MSCC_TRY(net->open_cq(&trial->cq));
    return net->reg_mr(&trial->region);
}

void mscc_trial_close(mscc_trial *trial) {
    trial->net->dereg_mr(&trial->region);
    trial->net->close_cq(&trial->cq);
    mscc_shm.release(&trial->segment);
}

mscc_status mscc_trial_open_pair(const mscc_trial *trial, const mscc_region *from,
                                 const mscc_region *to, mscc_trial_pair *pair) {
    pair->in = (mscc_net_conn){.region = to};
    pair->out = (mscc_net_conn){
        .sends = true, .region = from, .puts = pair->puts, .capacity = MSCC_TRIAL_PUTS};
    MSCC_TRY(trial->net->open(&pair->out, &pair->out_handle));
    return trial->net->open(&pair->in, &pair->in_handle);
}

void mscc_trial_close_pair(const mscc_trial *trial, mscc_trial_pair *pair) {
    trial->net->close(&pair->out);
    trial->net->close(&pair->in);
}

void mscc_trial_send(mscc_trial_pair *pair, uint64_t from, uint32_t slot) {
    const uint64_t each = MSCC_TRIAL_BYTES / MSCC_TRIAL_PUTS;
    for (uint64_t i = 0; i < MSCC_TRIAL_PUTS; i++) {
        pair->puts[i] = (mscc_put){.from = from + i * each,
                                   .to = offset_of(slot) + i * each,
                                   .bytes = each,
                                   .word = slot,
                                   .value = i + 1};
    }
    pair->out.queued = MSCC_TRIAL_PUTS;
}

void mscc_trial_poll(mscc_trial *trial, int milliseconds) {
    if (!trial->region.registration) return;
    trial->net->arm(&trial->cq);
    if (trial->net->poll(&trial->cq)) return;
    poll(&(struct pollfd){.fd = trial->cq.descriptor, .events = POLLIN}, 1, milliseconds);
}

static mscc_status compare(const mscc_trial *trial, uint32_t slot) {
    const char *pattern = trial->region.data;
    if (memcmp(pattern + offset_of(slot), pattern, MSCC_TRIAL_BYTES) == 0) return MSCC_OK;
    return mscc_fail(MSCC_ERR_SYSTEM, "data that went through %s arrived damaged, or not at all",
                     trial->cq.nic->name);
}

mscc_status mscc_trial_advance(const mscc_trial *trial, mscc_trial_pair *pair, uint32_t slot,
                               int64_t deadline, bool *is_done) {
    bool moved = false;
    MSCC_TRY(trial->net->advance(&pair->out, &moved));
    MSCC_TRY(trial->net->advance(&pair->in, &moved));
    const mscc_region *to = pair->in.region;
    *is_done = pair->out.finished == MSCC_TRIAL_PUTS && to->words[slot] == MSCC_TRIAL_PUTS;
    if (*is_done) return to->on_gpu ? MSCC_OK : compare(trial, slot);
    if (mscc_now() < deadline) return MSCC_OK;
    return mscc_fail(MSCC_ERR_TIMEOUT,
                     "no data got through %s; check the fabric's routes and firewalls, or choose "
                     "other ports",
                     trial->cq.nic->name);
}

/* ---- GPUDirect ------------------------------------------------------------------------------- */

static mscc_status loop_back(mscc_trial *trial, mscc_trial_pair *pair, uint64_t from,
                             uint32_t slot) {
    MSCC_TRY(trial->net->connect(&pair->in, &pair->out_handle));
    MSCC_TRY(trial->net->connect(&pair->out, &pair->in_handle));
    mscc_trial_send(pair, from, slot);
    const int64_t deadline = mscc_deadline_in(GPU_TEST_MS);
    for (bool is_done = false; !is_done; mscc_trial_poll(trial, !is_done))
        MSCC_TRY(mscc_trial_advance(trial, pair, slot, deadline, &is_done));
    return MSCC_OK;
}

static mscc_status write_and_read(mscc_trial *trial, mscc_region *on_gpu, mscc_trial_pair pairs[2],
                                  mscc_gpu_reader read, const void *context) {
    on_gpu->cq = &trial->cq;
    on_gpu->words = trial->region.words;
    on_gpu->word_count = 1;
    MSCC_TRY(trial->net->reg_mr(on_gpu));
    MSCC_TRY(mscc_trial_open_pair(trial, &trial->region, on_gpu, &pairs[0]));
    MSCC_TRY(loop_back(trial, &pairs[0], 0, 0));
    MSCC_TRY(read(context, trial->region.data + offset_of(0), on_gpu->data + offset_of(0),
                  MSCC_TRIAL_BYTES));
    MSCC_TRY(compare(trial, 0));
    MSCC_TRY(mscc_trial_open_pair(trial, on_gpu, &trial->region, &pairs[1]));
    return loop_back(trial, &pairs[1], offset_of(0), 1);
}

mscc_status mscc_test_gpudirect(const mscc_net *net, const mscc_nic *nic, mscc_region on_gpu,
                                mscc_gpu_reader read, const void *context) {
    mscc_trial trial;
    mscc_trial_pair pairs[2] = {0};
    mscc_status status = mscc_trial_open(&trial, net, nic, 2);
    if (status == MSCC_OK) status = write_and_read(&trial, &on_gpu, pairs, read, context);
    mscc_trial_close_pair(&trial, &pairs[0]);
    mscc_trial_close_pair(&trial, &pairs[1]);
    net->dereg_mr(&on_gpu);
    mscc_trial_close(&trial);
    return status;
}
