/* What the libFuzzer targets share. There is one for each kind of bytes from outside. */
#pragma once

#include <string.h>

#include "base/system.h"
#include "check.h"
#include "comm/comm.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct input {
    const uint8_t *at;
    size_t left;
} input;

/* Fills `to` with the next bytes, and with zeros once there are no more. */
static inline void take(input *from, void *to, size_t bytes) {
    const size_t there = MSCC_MIN_OF(bytes, from->left);
    memset(to, 0, bytes);
    if (there != 0) memcpy(to, from->at, there);
    from->at += there;
    from->left -= there;
}

static inline uint32_t take_below(input *from, uint32_t limit) {
    uint16_t value = 0;
    take(from, &value, limit > 256 ? 2 : 1);
    return value % limit;
}

/* A communicator with one rank, which ends no process and has small buffers. */
static inline mscc_comm *lone_comm(void) {
    setenv("MSCC_EXIT_ON_ERROR", "off", 1);
    setenv("MSCC_PAIR_BYTES", "4K", 1);
    setenv("MSCC_EARLY_BYTES", "1M", 1);
    mscc_unique_id id;
    mscc_comm *comm = NULL;
    OK(mscc_unique_id_create(&id));
    OK(mscc_comm_create(&(mscc_comm_options){sizeof(mscc_comm_options), .world_size = 1, .id = &id},
                        &comm));
    return comm;
}
