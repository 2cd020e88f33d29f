/* The NCCL_* variables that change behaviour. They are read when a communicator is created, and an
 * MSCC_* setting with the same meaning wins. The library reads the two that name interfaces and
 * adapters itself. */
#pragma once

#include "nccl/results.h"

enum { NCCL_MOST_DEFAULTS = 10 };

/* What mscc_comm_options takes from the variables and from a config. */
typedef struct nccl_config {
    char defaults[NCCL_MOST_DEFAULTS][48]; /* up to the first empty one */
    char name[32], host_id[256], address[320];
    bool blocking;
} nccl_config;

/* `config` may be NULL. */
ncclResult_t nccl_read_config(const ncclConfig_t *config, nccl_config *wanted);

/* Whether warnings are printed. */
bool nccl_warns(void);

/* Prints the version, once, if NCCL_DEBUG asks for that. */
void nccl_introduce(void);
