/* NCCL's variables, in which clusters describe their fabric. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* From the environment, else from NCCL_CONF_FILE or ~/.nccl.conf, else from /etc/nccl.conf. NULL if
 * none of them gives more than blanks. The files are read once. */
const char *mscc_nccl_variable(const char *name);

/* As NCCL reads a number: it may be hexadecimal. */
bool mscc_parse_nccl_number(const char *text, int64_t *value);
