/* The settings of settings.def. Only this and nccl_variables.h read the environment. */
#pragma once

#include <stdbool.h>

#include "mscc.h"

typedef struct mscc_settings {
#define MSCC_SETTING(name, field, ...) int64_t field;
#include "base/settings.def"
#undef MSCC_SETTING
} mscc_settings;

/* Parses the environment as it is now, applies the log level, and warns once of unknown names.
 * `defaults` is NULL, or as in mscc_comm_options. */
mscc_status mscc_settings_read(const char *const *defaults, mscc_settings *settings);

/* The value of a TEXT setting, or "". Its field only says whether it has one. */
const char *mscc_setting_text(const char *name);

/* What a launcher such as torchrun has said: the rendezvous host, or NULL, and whether it has
 * started all of the job's ranks on this node. */
const char *mscc_master_address(void);
bool mscc_job_is_on_one_node(void);
int64_t mscc_launched_ranks(void); /* 0 if it does not say */
int64_t mscc_launched_local_rank(int64_t otherwise);

bool mscc_nccl_disables_verbs(void);

/* Fails, naming the setting and both values, unless the two ranks agree where they must. */
mscc_status mscc_settings_compare(const mscc_settings *ours, int rank, const mscc_settings *theirs,
                                  int peer);

enum { MSCC_ALL_OF_IT = -10000 }; /* 100% as a BYTES_OR_PERCENT value */

/* A BYTES_OR_PERCENT value in bytes, given what 100% is. */
uint64_t mscc_bytes_of(int64_t value, uint64_t whole);
