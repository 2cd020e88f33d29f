/* Users' channels between two GPUs of a stand-in driver. */
#include "channels.h"
#include "stand_in.h"

int main(void) {
    try_channels(MSCC_CUDA_IPC, true, 10);
    try_channels(MSCC_ETHERNET, true, 10);
    const int pooled_pins = live_pins;
    try_channels(MSCC_ETHERNET, true, 10);
    CHECK(live_handles == 0 && live_ranges == 0 && live_pins == pooled_pins);
    CHECK(streams == 2 * 3); /* reused: a GPU's, a connection's and a net connection's */
    puts("passed");
}
