/* Applies MSCC_PLANS and MSCC_TUNING to a communicator. Ranks compare the files' contents with
 * their other settings, and agree on an entry once an engine knows its hardware. */
#pragma once

#include "comm/comm.h"
#include "select/tiling.h"
#include "tuning/tuning_table.h"

typedef struct mscc_tuning {
    mscc_tuning_table plans, table;
    const mscc_tuning_entry *entry[MSCC_ENGINES]; /* or NULL */
} mscc_tuning;

/* Reads the files, and puts their fingerprints in the settings. `*tuning` stays NULL without any.
 */
mscc_status mscc_tuning_read(mscc_settings *settings, mscc_tuning **tuning);
void mscc_tuning_destroy(mscc_tuning *tuning);

/* With all ranks, at the end of that engine's set-up. */
mscc_status mscc_tuning_settle(mscc_comm *comm, mscc_engine engine, mscc_hardware own);

/* `request`, or a `copy` of it that has the choice of the first rule that fits. */
const mscc_request *mscc_apply_rules(const mscc_comm *comm, mscc_engine engine,
                                     const mscc_request *request, mscc_request *copy);

static inline const mscc_request *mscc_tuned(const mscc_comm *comm, mscc_engine engine,
                                             const mscc_request *request, mscc_request *copy) {
    return MSCC_USUALLY(!comm->tuning) ? request : mscc_apply_rules(comm, engine, request, copy);
}

/* `gpu` is the CUDA engine's, once that has its scratch, or NULL for the host. */
mscc_hardware mscc_hardware_of(const mscc_comm *comm, const mscc_select_context *gpu,
                               const char *gpu_name);
