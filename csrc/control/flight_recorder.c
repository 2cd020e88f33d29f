#include "control/flight_recorder.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/system.h"

_Static_assert(sizeof(mscc_entry) == 72, "a new entry needs a new MSCC_PROTOCOL_VERSION");

/* Sockets close only after the kernel has freed a process's memory, which takes seconds for a large
 * one, and never if a child that bypassed the C library's fork has them. A robust futex is marked
 * first. The thread's list replaces the C library's, so it must lock no robust mutex. */
void mscc_flight_recorder_hold(mscc_flight_recorder *recorder) {
    static struct robust_list_head head;
    static struct robust_list only;
    only.next = &head.list;
    head = (struct robust_list_head){
        .list.next = &only, .futex_offset = (long)((intptr_t)&recorder->life - (intptr_t)&only)};
    __atomic_store_n(&recorder->life, (uint32_t)syscall(SYS_gettid), __ATOMIC_RELAXED);
    syscall(SYS_set_robust_list, &head, sizeof head);
}

bool mscc_flight_recorder_is_orphaned(const mscc_flight_recorder *recorder) {
    return (__atomic_load_n(&recorder->life, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED) != 0;
}

static bool read_one(const mscc_flight_recorder *recorder, uint64_t position, mscc_entry *entry) {
    const __typeof__(recorder->slots[0]) *slot =
        &recorder->slots[position % MSCC_FLIGHT_RECORDER_ENTRIES];
    if (__atomic_load_n(&slot->stamp, __ATOMIC_ACQUIRE) != position + 1) return false;
#define GET(field) entry->field = __atomic_load_n(&slot->entry.field, __ATOMIC_ACQUIRE);
    MSCC_FOR_ENTRY_FIELDS(GET)
#undef GET
    mscc_copy_name(entry->group, entry->group);
    return __atomic_load_n(&slot->stamp, __ATOMIC_RELAXED) == position + 1;
}

int mscc_flight_recorder_read(const mscc_flight_recorder *recorder, mscc_entry entries[],
                              int most) {
    const uint64_t written = recorder ? __atomic_load_n(&recorder->written, __ATOMIC_RELAXED) : 0;
    const uint64_t kept = MSCC_MIN_OF(written, (uint64_t)MSCC_FLIGHT_RECORDER_ENTRIES);
    int count = 0;
    for (uint64_t back = 1; back <= kept && count < most; back++) {
        count += read_one(recorder, written - back, &entries[count]);
    }
    return count;
}

void mscc_copy_name(char to[MSCC_NAME_BYTES], const char *from) {
    int length = 0;
    for (; length < MSCC_NAME_BYTES - 1 && from[length]; length++) {
        const char letter = from[length];
        to[length] = (char)(letter >= ' ' && letter <= '~' ? letter : '?');
    }
    memset(to + length, 0, (size_t)(MSCC_NAME_BYTES - length));
}
