/* usage: driver_channels [ib]
 * Users' channels between two GPUs of a stand-in driver. Over an adapter it prints what copy
 * engines have moved for each round, in KiB. */
#include "channels.h"
#include "disorder.h"
#include "stand_in.h"

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "ib") == 0) {
        try_channels(MSCC_IB0, true, 4);
        CHECK(counts.handles == 0 && counts.ranges == 0);
        printf("%lu\n", counts.copied_bytes / 4 >> 10);
        return 0;
    }
    try_channels(MSCC_CUDA_IPC, true, 10);
    try_channels(MSCC_ETHERNET, true, 10);
    const int pooled_pins = counts.pins;
    try_channels(MSCC_ETHERNET, true, 10);
    CHECK(counts.handles == 0 && counts.ranges == 0 && counts.pins == pooled_pins);
    CHECK(counts.streams == 2 * 3); /* reused: a GPU's, a connection's and a net connection's */
    puts("passed");
}
