/* usage: channels shared|tcp|ib ROUNDS
 * Users' channels in host memory. */
#include "channels.h"

int main(int argc, char **argv) {
    CHECK(argc == 3);
    const mscc_medium medium = strcmp(argv[1], "shared") == 0 ? MSCC_SHARED_MEMORY
                               : strcmp(argv[1], "tcp") == 0  ? MSCC_ETHERNET
                                                              : MSCC_IB0;
    try_channels(medium, false, number_argument(argv, 2));
    puts("passed");
}
