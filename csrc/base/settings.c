#include "base/settings.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/nccl_variables.h"
#include "base/parse.h"
#include "base/status.h"
#include "base/system.h"

typedef enum syntax {
    AS_SWITCH,
    AS_CHOICE,
    AS_INTEGER,
    AS_BYTES,
    AS_SHARE,
    AS_DURATION,
    AS_TEXT
} syntax;
typedef enum scope { LOCAL, AGREED } scope;

typedef struct row {
    mscc_setting public;
    syntax syntax;
    int64_t least, most;
    scope scope;
    size_t offset;
    const char *fallback; /* NCCL's variable with the same meaning */
} row;

#define SYNTAX(kind, text, low, high) \
    .syntax = (kind), .public.accepts = (text), .least = (low), .most = (high)
#define SWITCH SYNTAX(AS_SWITCH, "on|off", 0, 1)
#define CHOICE(names) SYNTAX(AS_CHOICE, names, 0, INT64_MAX)
#define INTEGER(low, high) SYNTAX(AS_INTEGER, #low " to " #high, low, high)
#define BYTES(low, high) SYNTAX(AS_BYTES, "a size, such as 8M", low, high)
#define BYTES_OR_PERCENT \
    SYNTAX(AS_SHARE, "a size, or a percentage of the GPU", MSCC_ALL_OF_IT, INT64_MAX)
#define DURATION SYNTAX(AS_DURATION, "a time, such as 90 s", 1, INT64_MAX / 2000000)
#define TEXT(text) SYNTAX(AS_TEXT, text, 0, 1)
#define OR_NCCL(name, syntax_) syntax_, .fallback = "NCCL_" #name

static const char ALGORITHMS[] = "auto"
#define MSCC_ALGORITHM(id, name, ...) "|" name
#include "kernels/args/algorithms.def"
#undef MSCC_ALGORITHM
    ;

static const char NETS[] = "auto"
#define MSCC_NET(name) "|" #name
#include "base/nets.def"
#undef MSCC_NET
    ;

static const row rows[] = {
#define MSCC_SETTING(name_, field, syntax_, default_, scope_, help_) \
    {.public.name = "MSCC_" #name_,                                  \
     .public.default_value = (default_),                             \
     .public.help = (help_),                                         \
     .scope = (scope_),                                              \
     .offset = offsetof(mscc_settings, field),                       \
     syntax_},
#include "base/settings.def"
#undef MSCC_SETTING
};

static int64_t value_in(const mscc_settings *settings, const row *setting) {
    return *(const int64_t *)((const char *)settings + setting->offset);
}

static bool parse(const row *setting, const char *text, int64_t *value) {
    switch (setting->syntax) {
        case AS_SWITCH: return mscc_parse_switch(text, value);
        case AS_CHOICE: return mscc_parse_choice(text, setting->public.accepts, value);
        case AS_INTEGER: return mscc_parse_integer(text, value);
        case AS_BYTES: return mscc_parse_bytes(text, value);
        case AS_SHARE:
            if (!mscc_parse_percent(text, value)) return mscc_parse_bytes(text, value);
            *value = -*value;
            return true;
        case AS_DURATION: return mscc_parse_duration(text, value);
        case AS_TEXT: *value = *text != '\0'; return true;
    }
    return false;
}

static const char *given(const char *name) {
    const char *text = getenv(name);
    return mscc_is_given(text) ? text : NULL;
}

/* The value in `entry`, which is NAME=VALUE, if it is for this setting. */
static const char *value_for(const row *setting, const char *entry) {
    const size_t length = strlen(setting->public.name);
    const bool matches = strncmp(entry, setting->public.name, length) == 0 && entry[length] == '=';
    return matches && setting->syntax != AS_TEXT ? entry + length + 1 : NULL;
}

static const char *default_for(const row *setting, const char *const *defaults) {
    const char *text = NULL;
    for (; !text && defaults && *defaults; defaults++) text = value_for(setting, *defaults);
    return text;
}

static const char *nccl_text_of(const row *setting) {
    return setting->fallback ? mscc_nccl_variable(setting->fallback) : NULL;
}

static const char *text_of(const row *setting, const char *const *defaults) {
    const char *text = given(setting->public.name);
    if (!text && setting->syntax == AS_TEXT) text = nccl_text_of(setting);
    if (!text) text = default_for(setting, defaults);
    return text ? text : setting->public.default_value;
}

static mscc_status check_default(const char *entry) {
    for (size_t i = 0; i < MSCC_COUNT(rows); i++) {
        if (value_for(&rows[i], entry)) return MSCC_OK;
    }
    return mscc_fail(
        MSCC_ERR_ARGUMENT,
        "defaults has \"%.64s\", which is not NAME=VALUE for a setting that it can give", entry);
}

static const row *row_named(const char *name) {
    for (size_t i = 0; i < MSCC_COUNT(rows); i++) {
        if (strcmp(name, rows[i].public.name) == 0) return &rows[i];
    }
    return NULL;
}

const char *mscc_setting_text(const char *name) {
    return text_of(row_named(name), NULL);
}

const char *mscc_master_address(void) {
    return given("MASTER_ADDR");
}

bool mscc_job_is_on_one_node(void) {
    const char *here = given("LOCAL_WORLD_SIZE"), *all = given("WORLD_SIZE");
    return here && all && strcmp(here, all) == 0;
}

bool mscc_nccl_disables_verbs(void) {
    const char *text = mscc_nccl_variable("NCCL_IB_DISABLE");
    int64_t number = 0;
    return text && mscc_parse_nccl_number(text, &number) && number > 0;
}

int64_t mscc_launched_ranks(void) {
    const char *all = given("WORLD_SIZE");
    int64_t ranks = 0;
    return all && mscc_parse_integer(all, &ranks) ? ranks : 0;
}

int64_t mscc_launched_local_rank(int64_t otherwise) {
    const char *text = given("LOCAL_RANK");
    int64_t rank = 0;
    return text && mscc_parse_integer(text, &rank) && rank >= 0 ? rank : otherwise;
}

/* In NCCL any number above 0 turns a switch on, and a number may stand for a choice. A number that
 * is too large means the last choice. */
static bool parse_as_nccl(const row *setting, const char *text, int64_t *value) {
    if (!mscc_parse_nccl_number(text, value))
        return setting->syntax != AS_INTEGER && parse(setting, text, value);
    if (setting->syntax == AS_INTEGER) return true;
    int64_t last = setting->syntax == AS_SWITCH;
    for (const char *at = setting->public.accepts; setting->syntax == AS_CHOICE && *at; at++)
        last += *at == '|';
    *value = MSCC_MIN_OF(*value, last);
    return true;
}

/* NCCL goes on with its default after a bad value, and clusters may depend on that. A negative
 * number asks for the default. As there, a variable wins over a group's option. */
static bool read_nccl_value(const row *setting, const char *const *defaults, int64_t *value) {
    static atomic_bool warned[MSCC_COUNT(rows)];
    const char *text = given(setting->public.name) ? NULL : nccl_text_of(setting);
    if (!text) return false;
    const bool understood = parse_as_nccl(setting, text, value);
    const bool is_good = understood && *value <= setting->most;
    if (is_good && (*value < 0 || !default_for(setting, defaults))) return *value >= 0;
    if (atomic_exchange(&warned[setting - rows], true)) return is_good;
    if (is_good) {
        mscc_log(MSCC_LOG_WARNING, "a group's option gives way to %s", setting->fallback);
    } else {
        mscc_log(MSCC_LOG_WARNING, "%s is \"%.64s\", and is ignored; it accepts %s",
                 setting->fallback, text, setting->public.accepts);
    }
    return is_good;
}

static mscc_status read_one(const row *setting, const char *const *defaults, int64_t *value) {
    if (read_nccl_value(setting, defaults, value)) return MSCC_OK;
    const char *name = setting->public.name, *text = text_of(setting, defaults);
    const bool understood = parse(setting, text, value);
    if (understood && *value >= setting->least && *value <= setting->most) return MSCC_OK;
    if (understood && setting->syntax == AS_BYTES) {
        return mscc_fail(MSCC_ERR_ARGUMENT,
                         "%s is \"%.64s\"; it must be from %" PRId64 " KiB to %" PRId64 " MiB",
                         name, text, setting->least >> 10, setting->most >> 20);
    }
    return mscc_fail(MSCC_ERR_ARGUMENT, "%s is \"%.64s\"; it accepts %s", name, text,
                     setting->public.accepts);
}

/* Edits for each letter. The first edit is free, and a part of `known` counts half. */
static double unlikeness(const char *name, const char *known) {
    name += strlen("MSCC_"), known += strlen("MSCC_");
    const size_t letters = MSCC_MAX_OF(strlen(name), strlen(known));
    const double share = (mscc_edit_distance(name, known) - 1) / (double)letters;
    return strlen(name) >= 3 && strcasestr(known, name) ? share / 2 : share;
}

static void warn_of_unknown_names(void) {
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncasecmp(*entry, "MSCC_", strlen("MSCC_")) != 0) continue;
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (row_named(name)) continue;
        const char *nearest = NULL;
        double least = 0.5; /* a name that differs in half its letters is no misspelling */
        for (size_t i = 0; i < MSCC_COUNT(rows); i++) {
            if (unlikeness(name, rows[i].public.name) >= least) continue;
            nearest = rows[i].public.name;
            least = unlikeness(name, nearest);
        }
        mscc_log(MSCC_LOG_WARNING, "%s is not a setting and is ignored; %s %s", name,
                 nearest ? "the nearest one is" : "see", nearest ?: "docs/settings.md");
    }
}

mscc_status mscc_settings_read(const char *const *defaults, mscc_settings *settings) {
    static pthread_once_t warned = PTHREAD_ONCE_INIT;
    for (size_t i = 0; defaults && defaults[i]; i++) MSCC_TRY(check_default(defaults[i]));
    for (size_t i = 0; i < MSCC_COUNT(rows); i++) {
        MSCC_TRY(read_one(&rows[i], defaults, (int64_t *)((char *)settings + rows[i].offset)));
    }
    mscc_log_set_level((mscc_log_level)settings->log_level);
    pthread_once(&warned, warn_of_unknown_names);
    return MSCC_OK;
}

static const char *spell(const row *setting, int64_t value, char text[32]) {
    const char *names = setting->syntax == AS_SWITCH ? "off|on" : setting->public.accepts;
    if (setting->syntax != AS_SWITCH && setting->syntax != AS_CHOICE) {
        snprintf(text, 32, "%" PRId64, value);
        return text;
    }
    for (; value > 0 && strchr(names, '|'); value--) names = strchr(names, '|') + 1;
    snprintf(text, 32, "%.*s", (int)strcspn(names, "|"), names);
    return text;
}

mscc_status mscc_settings_compare(const mscc_settings *ours, int rank, const mscc_settings *theirs,
                                  int peer) {
    for (const row *setting = rows; setting < rows + MSCC_COUNT(rows); setting++) {
        const int64_t here = value_in(ours, setting), there = value_in(theirs, setting);
        if (setting->scope == LOCAL || here == there) continue;
        char first[32], second[32];
        if (setting->syntax == AS_TEXT) { /* whose user has put a fingerprint in its field */
            return mscc_fail(MSCC_ERR_MISMATCH,
                             "%s has other contents on rank %d than on rank %d%s; give all ranks "
                             "the same files",
                             setting->public.name, rank, peer,
                             here && there ? "" : ", and is not set on one");
        }
        return mscc_fail(MSCC_ERR_MISMATCH,
                         "%s is %s on rank %d but %s on rank %d; give all ranks the same value",
                         setting->public.name, spell(setting, here, first), rank,
                         spell(setting, there, second), peer);
    }
    return MSCC_OK;
}

uint64_t mscc_bytes_of(int64_t value, uint64_t whole) {
    return value >= 0 ? (uint64_t)value : whole / 10000 * (uint64_t)-value;
}

const mscc_setting *mscc_setting_at(size_t index) {
    return index < MSCC_COUNT(rows) ? &rows[index].public : NULL;
}

mscc_status mscc_setting_value(const char *name, int64_t *value) {
    if (!name || !value) return mscc_fail(MSCC_ERR_ARGUMENT, "name or value is NULL");
    if (row_named(name)) return read_one(row_named(name), NULL, value);
    return mscc_fail(MSCC_ERR_ARGUMENT, "there is no setting named %.64s", name);
}
