/* The files of MSCC_TUNING and MSCC_PLANS (docs/tuning.md), as rules for choosing algorithms. */
#pragma once

#include <limits.h>

#include "plans/plan.h"
#include "select/context.h"

typedef struct mscc_rule {
    mscc_collective collective;
    uint64_t least, most; /* bytes of a rank's larger buffer */
    mscc_algo algo;
    uint32_t blocks;
    const mscc_schedule *schedule;
} mscc_rule;

/* What a table's figures depend on. */
typedef struct mscc_hardware {
    char name[96], link[48];
} mscc_hardware;

typedef struct mscc_tuning_entry {
    mscc_engine engine;
    mscc_hardware hardware;
    mscc_node_sizes sizes;
    size_t first, count; /* of its rules */
} mscc_tuning_entry;

enum { MSCC_MOST_ENTRIES = 256, MSCC_MOST_RULES = 256 };

typedef struct mscc_tuning_table {
    uint64_t fingerprint;
    mscc_tuning_entry *entries;
    mscc_rule *rules;
    size_t entry_count, rule_count;
} mscc_tuning_table;

/* Writes the path to open for the first `length` bytes of `name`: the one that served last time, or
 * else the first that exists in the working directory or the start folder, or else the name. */
const char *mscc_find_named_file(const char *name, size_t length, char path[PATH_MAX]);

/* Each fills a zeroed table, which must be freed even after a failure. The second makes a rule for
 * all sizes of each plan in a list of paths with colons between them, and no entry. */
mscc_status mscc_tuning_table_read(const char *path, mscc_tuning_table *table);
mscc_status mscc_tuning_table_of_plans(const char *paths, mscc_tuning_table *table);
void mscc_tuning_table_free(mscc_tuning_table *table);
