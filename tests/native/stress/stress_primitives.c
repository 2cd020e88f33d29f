/* Hands plain data from one thread to another through each pair of ordering primitives. If either
 * half of a pair is weakened, ThreadSanitizer sees a race. */
#include "hooks.h"
#include "kernels/prims/primitives.h"

static int data[3];
static uint64_t word, counter;
static mscc_packet packets[2];

static void *play(void *argument) {
    if (argument == NULL) {
        data[0] = 1;
        mscc_store_release(&word, 1);
        data[1] = 1;
        mscc_ll16_store_on_entry(packets, mscc_ll16_of(0, 1));
        data[2] = 1;
        mscc_add_ordered(&counter, 1);
        return NULL;
    }
    while (mscc_load_acquire(&word) == 0) continue;
    CHECK(data[0] == 1);
    while (!mscc_ll16_has(mscc_ll16_load_acquire(packets), 1)) continue;
    CHECK(data[1] == 1);
    while (mscc_load_relaxed(&counter) == 0) continue;
    mscc_add_ordered(&counter, 1);
    CHECK(data[2] == 1);
    return NULL;
}

int main(void) {
    on_threads(2, play);
    puts("passed");
    return 0;
}
