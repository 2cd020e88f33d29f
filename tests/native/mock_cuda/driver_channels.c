/* Users' channels between two GPUs of a stand-in driver. */
#include "channels.h"
#include "stand_in.h"

int main(void) {
    try_channels(MSCC_CUDA_IPC, true, 10);
    try_channels(MSCC_ETHERNET, true, 10);
    const int pooled_pins = counts.pins;
    try_channels(MSCC_ETHERNET, true, 10);
    CHECK(counts.handles == 0 && counts.ranges == 0 && counts.pins == pooled_pins);
    CHECK(counts.streams == 2 * 3); /* reused: a GPU's, a connection's and a net connection's */
    puts("passed");
}
