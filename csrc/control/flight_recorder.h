/* A flight recorder is a page of shared memory that one process writes and its peers read. It tells
 * them what the process cannot say once it is stopped or dying: whether it lives, whether it runs,
 * and which calls it entered last. */
#pragma once

#include "kernels/args/call.h"

enum { MSCC_FLIGHT_RECORDER_ENTRIES = 128, MSCC_NAME_BYTES = 32 };

/* One call. Its ranks are global ranks. */
typedef struct mscc_entry {
    int64_t at;      /* mscc_roughly_now */
    uint64_t number; /* from 1; 0 where only the engine knows it */
    uint64_t count;
    uint32_t kind;
    int32_t rank, peer; /* who made it; its root, or the other end of a transfer */
    uint8_t engine, captured;
    union {
        char group[MSCC_NAME_BYTES];
        uint64_t group_words[MSCC_NAME_BYTES / sizeof(uint64_t)];
    };
} mscc_entry;

/* clang-format off */
#define MSCC_FOR_ENTRY_FIELDS(apply)                                                   \
    apply(at) apply(number) apply(count) apply(kind) apply(rank) apply(peer)           \
    apply(engine) apply(captured) apply(group_words[0]) apply(group_words[1])          \
    apply(group_words[2]) apply(group_words[3])
/* clang-format on */

typedef struct mscc_flight_recorder {
    uint32_t life; /* a robust futex, which the kernel marks as soon as the process starts to die */
    uint32_t beats; /* the heartbeat: counts the service thread's ticks */
    _Alignas(64) uint64_t written;
    struct {
        uint64_t stamp; /* 1 + its position, or 0 while it is being written */
        mscc_entry entry;
    } slots[MSCC_FLIGHT_RECORDER_ENTRIES];
} mscc_flight_recorder;

/* Ties `life` to the calling thread, which must last as long as the process. */
void mscc_flight_recorder_hold(mscc_flight_recorder *recorder);
bool mscc_flight_recorder_is_orphaned(const mscc_flight_recorder *recorder);

/* Any thread may write, and any process read, at any time. Neither waits. Each slot is a sequence
 * lock: a reader that sees a new field sees the cleared stamp too. Inline and by field, so that an
 * entry goes from registers to its slot: a copy by words costs a short call on the host 2% more. */
static inline void mscc_flight_recorder_write(mscc_flight_recorder *recorder, mscc_entry entry) {
    const uint64_t position = __atomic_fetch_add(&recorder->written, 1, __ATOMIC_RELAXED);
    __typeof__(recorder->slots[0]) *slot =
        &recorder->slots[position % MSCC_FLIGHT_RECORDER_ENTRIES];
    __atomic_store_n(&slot->stamp, 0, __ATOMIC_RELAXED);
#define MSCC_PUT(field) __atomic_store_n(&slot->entry.field, entry.field, __ATOMIC_RELEASE);
    MSCC_FOR_ENTRY_FIELDS(MSCC_PUT)
#undef MSCC_PUT
    __atomic_store_n(&slot->stamp, position + 1, __ATOMIC_RELEASE);
}

/* Copies at most `most` entries, newest first, and returns how many. Their names are terminated and
 * printable, whatever the page holds. Accepts NULL. */
int mscc_flight_recorder_read(const mscc_flight_recorder *recorder, mscc_entry entries[], int most);

/* Copies a name, cut to size, with '?' for whatever is not printable ASCII. */
void mscc_copy_name(char to[MSCC_NAME_BYTES], const char *from);
