/* The notices that the receiving end of an RDMA connection gets. */
#include "fuzz.h"
#include "transport/net/rdma/state.h"

enum { BYTES = 300, WORDS = 4, PUTS = 40 };

/* Random bytes would never hit a range, so `hints` may put likely values in. */
static mscc_put_notice take_notice(input *from) {
    const uint32_t hints = take_below(from, 16);
    mscc_put_notice notice;
    take(from, &notice, sizeof notice);
    if (hints & 1) notice.parts %= 3;
    if (hints & 2) notice.to %= BYTES + 2;
    if (hints & 4) notice.word %= WORDS + 1;
    notice.put = hints & 8 || notice.put < 1 << 21 ? notice.put % PUTS : notice.put;
    return notice;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char payload[BYTES + 1];
    input from = {data, size};
    const mscc_region region = {malloc(BYTES), BYTES, calloc(WORDS, sizeof(uint64_t)), WORDS};
    mscc_net_conn net = {.region = &region};
    mscc_rdma_conn conn = {.net = &net};
    conn.receiver = (mscc_rdma_receiver){0};
    bool has_come[PUTS] = {0};
    while (from.left > 0) {
        const mscc_put_notice notice = take_notice(&from);
        if (mscc_rdma_on_notice(&conn, &notice, payload, take_below(&from, BYTES + 2)) == MSCC_OK) {
            CHECK(notice.put < PUTS);
            has_come[notice.put] = true;
        }
        mscc_rdma_advance_receiver(&conn, &(bool){false});
        for (uint64_t put = 0; put < conn.receiver.stored; put++) CHECK(has_come[put]);
    }
    free(conn.receiver.arrivals);
    free(region.data);
    free(region.words);
    return 0;
}
