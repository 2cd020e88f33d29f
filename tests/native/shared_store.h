/* A store in shared memory, which keeps only the root's address. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "bootstrap/bootstrap.h"
#include "processes.h"

typedef struct stored_root {
    char bytes[sizeof(mscc_unique_id)];
    atomic_size_t size;
} stored_root;

static inline int set_root(void *context, const char *key, const void *value, size_t bytes) {
    stored_root *root = context;
    if (strcmp(key, MSCC_ROOT_ADDRESS_KEY) != 0) return 0;
    memcpy(root->bytes, value, bytes);
    root->size = bytes;
    return 0;
}

static inline int get_root(void *context, const char *key, void *value, size_t capacity,
                           size_t *bytes) {
    stored_root *root = context;
    *bytes = strcmp(key, MSCC_ROOT_ADDRESS_KEY) == 0 ? root->size : 0;
    memcpy(value, root->bytes, MSCC_MIN_OF(*bytes, capacity));
    return 0;
}

/* For the processes that start later. */
static inline mscc_store shared_store(void) {
    return (mscc_store){shared_memory(sizeof(stored_root)), set_root, get_root};
}
