/* The positions and p2p headers of a ring, as the host's matcher and a GPU's batch read them. */
#include "fuzz.h"
#include "kernels/p2p/transfers.h"
#include "p2p/tag_match.h"

enum { TRANSFERS = 3 };

/* Sets some of its words, which are small numbers more often than chance would have it. */
static char *make_rings(input *from, size_t count, uint32_t capacity) {
    const size_t bytes = count * (sizeof(mscc_ring) + capacity);
    uint64_t *words = calloc(1, bytes);
    CHECK(words);
    for (uint32_t left = take_below(from, 64); left > 0; left--) {
        uint64_t *word = &words[take_below(from, (uint32_t)(bytes / sizeof *words))];
        take(from, word, take_below(from, sizeof *word + 1));
    }
    return (char *)words;
}

static mscc_transfer make_transfer(input *from) {
    const size_t count = take_below(from, 300);
    return (mscc_transfer){.block = {calloc(1, count + !count), count},
                           .direction = (mscc_direction)take_below(from, 2),
                           .tag = (int32_t)take_below(from, 2)};
}

static void on_host(input *from, const mscc_transfer transfers[]) {
    static mscc_comm *comm;
    if (!comm) comm = lone_comm();
    char *ring = make_rings(from, 1, mscc_p2p_link_capacity(comm, 0));
    mscc_matcher matcher = {.comm = comm,
                            .pairs = &(mscc_pairing){.segments[MSCC_SEND].base = ring}};
    mscc_posting postings[TRANSFERS];
    mscc_batch_terms terms = {.serial = 1};
    mscc_status status = MSCC_OK;
    for (int i = 0; i < TRANSFERS && status == MSCC_OK; i++) {
        postings[i] = (mscc_posting){.transfer = transfers[i], .batch = &terms};
        status = mscc_matcher_post(&matcher, &postings[i]);
        for (bool moved = true; moved && status == MSCC_OK;) {
            moved = false;
            status = mscc_matcher_advance(&matcher, &moved);
            CHECK(matcher.early_bytes <= (uint64_t)comm->settings.early_bytes);
        }
    }
    mscc_matcher_abandon(&matcher, true);
    CHECK(matcher.early_bytes == 0);
    free(ring);
}

static void as_on_gpu(input *from, const mscc_transfer *transfer) {
    mscc_status_block status_block = {.abort = 1};
    mscc_gpu_rings not_ready = {0};
    mscc_batch_call batch = {.teams = 1, .most_rings = 8, .channels = 1, .gpu_rings = &not_ready};
    batch.channel[0].status_block = &status_block;
    batch.channel[0].capacity = 4 * MSCC_RING_UNIT;
    batch.channel[0].ring_shift = 3;
    batch.channel[0].rings = make_rings(from, batch.most_rings, batch.channel[0].capacity);
    batch.channel[0].direction = (uint8_t)transfer->direction;
    batch.channel[0].ops = 1;
    batch.ops[0] = (mscc_p2p_op){transfer->block.data, transfer->block.count, MSCC_UINT8, 1};
    mscc_batch_shared shared = {0};
    mscc_run_batch(&batch, &shared, 0, false);
    free(batch.channel[0].rings);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input from = {data, size};
    mscc_transfer transfers[TRANSFERS];
    for (int i = 0; i < TRANSFERS; i++) transfers[i] = make_transfer(&from);
    take_below(&from, 4) ? on_host(&from, transfers) : as_on_gpu(&from, transfers);
    for (int i = 0; i < TRANSFERS; i++) free(transfers[i].block.data);
    return 0;
}
