/* A peer's flight recorder, and the words for its entries. */
#include "comm/error_text.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static mscc_flight_recorder recorder;
    mscc_entry entries[MSCC_FLIGHT_RECORDER_ENTRIES];
    input from = {data, size};
    const int most = (int)take_below(&from, MSCC_FLIGHT_RECORDER_ENTRIES + 1);
    take(&from, &recorder, sizeof recorder);
    const int count = mscc_flight_recorder_read(&recorder, entries, most);
    CHECK(count <= most);
    for (int i = 0; i < count; i++) {
        for (const char *at = mscc_say_entry(MSCC_TEXT(100), &entries[i]); *at; at++) {
            CHECK(*at >= ' ' && *at <= '~');
        }
    }
    return 0;
}
