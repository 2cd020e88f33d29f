#include "tuning/tuning_table.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/system.h"
#include "plans/error_text.h"
#include "plans/registry.h"
#include "tuning/algorithms.h"

enum { VERSION = 1 };

/* A program may change its working directory before it creates a group, and a relative path in a
 * setting should go on meaning what it meant when the program was started. */
typedef struct finding {
    struct finding *next;
    char *folder;
    char name[];
} finding;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char start[PATH_MAX];
static finding *findings;

__attribute__((constructor)) static void note_start(void) {
    if (!getcwd(start, sizeof start)) *start = '\0';
}

void mscc_set_start_folder(const char *path) {
    pthread_mutex_lock(&lock);
    snprintf(start, sizeof start, "%s", path ? path : "");
    pthread_mutex_unlock(&lock);
}

static bool is_in(const char *folder, const char *name, char path[PATH_MAX]) {
    return folder && *folder && snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX &&
           access(path, F_OK) == 0;
}

/* The newest finding comes first. */
static void remember(const char *name) {
    finding *added = malloc(sizeof *added + strlen(name) + 1);
    if (!added) return;
    *added = (finding){findings, realpath(".", NULL)};
    memcpy(added->name, name, strlen(name) + 1);
    findings = added;
}

/* False if the name will do as it is. */
static bool find_elsewhere(const char *name, char path[PATH_MAX]) {
    const finding *known = findings;
    while (known && strcmp(known->name, name) != 0) known = known->next;
    if (known && is_in(known->folder, name, path)) return true;
    if (access(name, F_OK) != 0) return is_in(start, name, path);
    remember(name);
    return false;
}

const char *mscc_find_named_file(const char *name, size_t length, char path[PATH_MAX]) {
    char given[PATH_MAX];
    snprintf(given, sizeof given, "%.*s", (int)length, name);
    pthread_mutex_lock(&lock);
    if (*given == '/' || !find_elsewhere(given, path)) memcpy(path, given, sizeof given);
    pthread_mutex_unlock(&lock);
    return path;
}

/* ---- Tables ---------------------------------------------------------------------------------- */

static mscc_status add_rule(mscc_tuning_table *table, mscc_rule rule) {
    mscc_rule *rules = realloc(table->rules, (table->rule_count + 1) * sizeof rule);
    if (!rules) return mscc_fail_errno("read a tuning table");
    table->rules = rules;
    rules[table->rule_count++] = rule;
    const uint64_t said[] = {rule.collective, rule.least,
                             rule.most,       rule.algo,
                             rule.blocks,     rule.schedule ? rule.schedule->fingerprint : 0};
    table->fingerprint = mscc_hash_more(table->fingerprint, said, sizeof said);
    return MSCC_OK;
}

static mscc_status read_size(const mscc_json *rule, const char *key, uint64_t *bytes) {
    const mscc_json *value = mscc_json_member(rule, key);
    if (!value) return MSCC_OK;
    int64_t size = value->kind == MSCC_JSON_WHOLE ? value->whole : -1;
    if (value->text) mscc_parse_bytes(value->text, &size);
    *bytes = (uint64_t)size;
    if (size >= 0) return MSCC_OK;
    return mscc_json_fail(value, "%s must be a size, such as 4096 or \"16 KiB\"", key);
}

/* Its path starts from the table's folder. */
static mscc_status read_plan(const mscc_json *value, const mscc_tuning_entry *entry,
                             mscc_rule *rule) {
    const char *name = NULL, *slash = strrchr(value->origin, '/');
    MSCC_TRY(mscc_json_string(value, NULL, &name));
    const int folder = slash && *name != '/' ? (int)(slash + 1 - value->origin) : 0;
    if (mscc_schedule_load(mscc_say(MSCC_TEXT(PATH_MAX), "%.*s%s", folder, value->origin, name),
                           &rule->schedule) != MSCC_OK) {
        return mscc_json_fail(value, "%s", mscc_last_error());
    }
    rule->algo = MSCC_ALGO_PLAN;
    if (rule->schedule->algorithm.collective != rule->collective)
        return mscc_json_fail(value, "this plan is for another collective");
    if (memcmp(&rule->schedule->sizes, &entry->sizes, sizeof entry->sizes) == 0) return MSCC_OK;
    return mscc_json_fail(value, "this plan is for %s ranks, but its entry is for %s",
                          mscc_say_node_sizes(MSCC_PHRASE, &rule->schedule->sizes),
                          mscc_say_node_sizes(MSCC_PHRASE, &entry->sizes));
}

static mscc_status read_algorithm(const mscc_json *item, const mscc_tuning_entry *entry,
                                  mscc_rule *rule) {
    const char *name = NULL;
    MSCC_TRY(mscc_json_string(item, "algorithm", &name));
    const mscc_json *value = mscc_json_member(item, "algorithm");
    if (!mscc_find_algo(rule->collective, name, &rule->algo))
        return mscc_json_fail(value,
                              "this collective has no algorithm %.64s; names are as in "
                              "default_allreduce_staged (see docs/algorithms.md)",
                              name);
    if (mscc_uses_switch(rule->algo))
        return mscc_json_fail(value, "NVLS runs only when a program asks for it");
    if (entry->sizes.nodes == 1 || rule->algo == MSCC_ALGO_AUTO) return MSCC_OK;
    return mscc_json_fail(value, "%s works only within one node", name);
}

static mscc_status read_rule(const mscc_json *item, const mscc_tuning_entry *entry,
                             mscc_tuning_table *table) {
    mscc_rule rule = {.most = UINT64_MAX};
    int blocks = 0;
    MSCC_TRY(mscc_json_expect_keys(item, "collective|from|to|algorithm|plan|blocks"));
    MSCC_TRY(mscc_read_collective(item, &rule.collective));
    MSCC_TRY(read_size(item, "from", &rule.least));
    MSCC_TRY(read_size(item, "to", &rule.most));
    if (rule.least > rule.most) return mscc_json_fail(item, "\"from\" is larger than \"to\"");
    if (mscc_json_member(item, "blocks"))
        MSCC_TRY(mscc_json_whole(item, "blocks", 0, MSCC_MAX_TEAMS, &blocks));
    rule.blocks = (uint32_t)blocks;
    const mscc_json *plan = mscc_json_member(item, "plan");
    if (plan && mscc_json_member(item, "algorithm"))
        return mscc_json_fail(item, "a rule has an algorithm or a plan, not both");
    MSCC_TRY(plan ? read_plan(plan, entry, &rule) : read_algorithm(item, entry, &rule));
    return add_rule(table, rule);
}

static mscc_status read_text(const mscc_json *item, const char *key, char *to, size_t capacity) {
    const char *text = NULL;
    MSCC_TRY(mscc_json_string(item, key, &text));
    if ((size_t)snprintf(to, capacity, "%s", text) < capacity) return MSCC_OK;
    return mscc_json_fail(mscc_json_member(item, key), "%s has at most %zu bytes", key,
                          capacity - 1);
}

/* An empty list says that the defaults are best. */
static mscc_status read_optional_list(const mscc_json *item, const char *key, uint32_t most,
                                      const mscc_json **list) {
    *list = mscc_json_member(item, key);
    if (*list && (*list)->kind == MSCC_JSON_ARRAY && (*list)->count == 0) return MSCC_OK;
    return mscc_json_list(item, key, most, list);
}

static mscc_status read_entry(const mscc_json *item, mscc_tuning_table *table) {
    mscc_tuning_entry *entry = &table->entries[table->entry_count++];
    mscc_hardware *hardware = &entry->hardware;
    const mscc_json *rules = NULL;
    int engine = 0;
    MSCC_TRY(mscc_json_expect_keys(item, "device|hardware|link|nodes|rules"));
    MSCC_TRY(mscc_json_choice(item, "device", "cpu|cuda", &engine));
    MSCC_TRY(read_text(item, "hardware", hardware->name, sizeof hardware->name));
    MSCC_TRY(read_text(item, "link", hardware->link, sizeof hardware->link));
    MSCC_TRY(mscc_read_node_sizes(item, &entry->sizes));
    MSCC_TRY(read_optional_list(item, "rules", MSCC_MOST_RULES, &rules));
    entry->engine = (mscc_engine)engine;
    const size_t key = offsetof(mscc_tuning_entry, first);
    for (const mscc_tuning_entry *other = table->entries; other < entry; other++) {
        if (memcmp(other, entry, key) == 0)
            return mscc_json_fail(item, "an earlier entry is for the same hardware and nodes");
    }
    table->fingerprint = mscc_hash_more(table->fingerprint, entry, key);
    entry->first = table->rule_count;
    entry->count = rules->count;
    MSCC_FOR_ITEMS (rule, rules) MSCC_TRY(read_rule(rule, entry, table));
    return MSCC_OK;
}

static mscc_status read_table(const mscc_json *root, mscc_tuning_table *table) {
    const mscc_json *entries = NULL;
    MSCC_TRY(mscc_json_expect_keys(root, "format|version|entries"));
    MSCC_TRY(read_optional_list(root, "entries", MSCC_MOST_ENTRIES, &entries));
    table->entries = calloc(entries->count + 1, sizeof *table->entries);
    if (!table->entries) return mscc_fail_errno("read a tuning table");
    MSCC_FOR_ITEMS (entry, entries) MSCC_TRY(read_entry(entry, table));
    return MSCC_OK;
}

mscc_status mscc_tuning_table_read(const char *path, mscc_tuning_table *table) {
    mscc_document document;
    mscc_status status = mscc_document_read(path, "mscc tuning", VERSION, &document);
    if (status == MSCC_OK) status = read_table(document.root, table);
    mscc_document_close(&document);
    return status;
}

mscc_status mscc_tuning_table_of_plans(const char *paths, mscc_tuning_table *table) {
    for (size_t length; *paths; paths += length + (paths[length] != '\0')) {
        mscc_rule rule = {.most = UINT64_MAX, .algo = MSCC_ALGO_PLAN};
        length = strcspn(paths, ":");
        if (length == 0) continue;
        MSCC_TRY(mscc_schedule_load(mscc_find_named_file(paths, length, (char[PATH_MAX]){""}),
                                    &rule.schedule));
        rule.collective = rule.schedule->algorithm.collective;
        MSCC_TRY(add_rule(table, rule));
    }
    return MSCC_OK;
}

void mscc_tuning_table_free(mscc_tuning_table *table) {
    free(table->entries);
    free(table->rules);
}

mscc_status mscc_tuning_check(const char *path) {
    mscc_tuning_table table = {0};
    if (!path) return mscc_fail(MSCC_ERR_ARGUMENT, "path is NULL");
    const mscc_status status = mscc_tuning_table_read(path, &table);
    mscc_tuning_table_free(&table);
    return status;
}
