/* A peer's journal, and the words for its entries. */
#include "comm/error_text.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static mscc_journal journal;
    mscc_entry entries[MSCC_JOURNAL_ENTRIES];
    input from = {data, size};
    const int most = (int)take_below(&from, MSCC_JOURNAL_ENTRIES + 1);
    take(&from, &journal, sizeof journal);
    const int count = mscc_journal_read(&journal, entries, most);
    CHECK(count <= most);
    for (int i = 0; i < count; i++) {
        for (const char *at = mscc_say_entry(MSCC_TEXT(100), &entries[i]); *at; at++) {
            CHECK(*at >= ' ' && *at <= '~');
        }
    }
    return 0;
}
