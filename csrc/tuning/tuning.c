#include "tuning/tuning.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/dtypes.h"
#include "base/log.h"
#include "comm/oob.h"
#include "plans/error_text.h"
#include "tuning/algorithms.h"
#include "tuning/plan_launch.h"

static mscc_status read_files(mscc_settings *settings, mscc_tuning *tuning) {
    if (settings->plans &&
        mscc_tuning_table_of_plans(mscc_setting_text("MSCC_PLANS"), &tuning->plans) != MSCC_OK)
        return mscc_fail(MSCC_ERR_ARGUMENT, "MSCC_PLANS: %s", mscc_last_error());
    const char *name = mscc_setting_text("MSCC_TUNING");
    char path[PATH_MAX];
    if (settings->tuning && mscc_tuning_table_read(mscc_find_named_file(name, strlen(name), path),
                                                   &tuning->table) != MSCC_OK)
        return mscc_fail(MSCC_ERR_ARGUMENT, "MSCC_TUNING: %s", mscc_last_error());
    if (settings->plans) settings->plans = (int64_t)(tuning->plans.fingerprint | 1);
    if (settings->tuning) settings->tuning = (int64_t)(tuning->table.fingerprint | 1);
    return MSCC_OK;
}

mscc_status mscc_tuning_read(mscc_settings *settings, mscc_tuning **out) {
    if (!settings->plans && !settings->tuning) return MSCC_OK;
    mscc_tuning *tuning = calloc(1, sizeof *tuning);
    if (!tuning) return mscc_fail_errno("read a tuning table");
    const mscc_status status = read_files(settings, tuning);
    if (status == MSCC_OK) {
        *out = tuning;
    } else {
        mscc_tuning_destroy(tuning);
    }
    return status;
}

void mscc_tuning_destroy(mscc_tuning *tuning) {
    if (!tuning) return;
    mscc_tuning_table_free(&tuning->plans);
    mscc_tuning_table_free(&tuning->table);
    free(tuning);
}

/* ---- Which entry ----------------------------------------------------------------------------- */

/* Leaves `*choice` as it is if all ranks have the same, and otherwise makes it 0. It uses OOB
 * messages, since the program may have collectives of its own pending on the host. */
static mscc_status agree(mscc_comm *comm, mscc_engine engine, uint64_t *choice) {
    const uint64_t oob_tag = mscc_tagged(MSCC_TAGS_OF_TUNING, (int)engine);
    if (comm->rank != 0) {
        mscc_oob_send(comm, 0, oob_tag, choice, sizeof *choice, -1);
        return mscc_oob_recv(comm, 0, oob_tag, choice, sizeof *choice, NULL);
    }
    for (int peer = 1; peer < comm->size; peer++) {
        uint64_t theirs = 0;
        MSCC_TRY(mscc_oob_recv(comm, peer, oob_tag, &theirs, sizeof theirs, NULL));
        if (theirs != *choice) *choice = 0;
    }
    for (int peer = 1; peer < comm->size; peer++)
        mscc_oob_send(comm, peer, oob_tag, choice, sizeof *choice, -1);
    return MSCC_OK;
}

/* A job has many groups, so each kind of warning comes once. */
static mscc_log_level level_of_complaint(const mscc_comm *comm, atomic_flag *made) {
    return comm->rank == 0 && !atomic_flag_test_and_set(made) ? MSCC_LOG_WARNING : MSCC_LOG_INFO;
}

static void drop_unfit_plans(mscc_comm *comm) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    mscc_tuning_table *plans = &comm->tuning->plans;
    const mscc_node_sizes sizes = mscc_node_sizes_of(comm);
    size_t kept = 0;
    for (size_t i = 0; i < plans->rule_count; i++) {
        if (mscc_has_node_sizes(comm, &plans->rules[i].schedule->sizes))
            plans->rules[kept++] = plans->rules[i];
    }
    if (kept == 0 && plans->rule_count != 0) {
        mscc_log(level_of_complaint(comm, &warned),
                 "group %s does without MSCC_PLANS: no plan there is for %s ranks", comm->name,
                 sizes.nodes != 0 ? mscc_say_node_sizes(MSCC_PHRASE, &sizes) : "so many");
    }
    plans->rule_count = kept;
}

mscc_status mscc_tuning_settle(mscc_comm *comm, mscc_engine engine, mscc_hardware own) {
    static atomic_flag warned[MSCC_ENGINES] = {ATOMIC_FLAG_INIT, ATOMIC_FLAG_INIT};
    mscc_tuning *tuning = comm->tuning;
    if (tuning && engine == MSCC_HOST) drop_unfit_plans(comm);
    if (!tuning || !comm->settings.tuning || comm->settings.algorithm != MSCC_ALGO_AUTO)
        return MSCC_OK;
    bool has_engine = false, has_nodes = false;
    uint64_t choice = 0;
    for (size_t i = 0; i < tuning->table.entry_count; i++) {
        const mscc_tuning_entry *entry = &tuning->table.entries[i];
        has_engine |= entry->engine == engine;
        if (entry->engine != engine || !mscc_has_node_sizes(comm, &entry->sizes)) continue;
        has_nodes = true;
        if (strcmp(entry->hardware.name, own.name) == 0 &&
            strcmp(entry->hardware.link, own.link) == 0)
            choice = i + 1;
    }
    const bool fits_here = choice != 0;
    if (has_nodes) MSCC_TRY(agree(comm, engine, &choice));
    if (choice - 1 < tuning->table.entry_count) {
        tuning->entry[engine] = &tuning->table.entries[choice - 1];
    } else if (has_engine || engine == MSCC_CUDA || access("/dev/nvidiactl", F_OK) != 0) {
        /* Every group has a host engine, which a table for GPUs need not cover. */
        mscc_log(level_of_complaint(comm, &warned[engine]),
                 "group %s ignores MSCC_TUNING on the %s: %s %d ranks on \"%s\" (%s); "
                 "`python -m torch_mscc tune` adds an entry",
                 comm->name, engine == MSCC_HOST ? "CPU" : "GPU",
                 fits_here ? "other ranks' hardware is not that of its entry for"
                           : "it was made for other hardware or nodes than these",
                 comm->size, own.name, own.link);
    }
    return MSCC_OK;
}

/* ---- Which rule ------------------------------------------------------------------------------ */

static const mscc_rule *first_fit(const mscc_rule *rules, size_t count, const mscc_request *request,
                                  uint64_t bytes) {
    for (size_t i = 0; i < count; i++) {
        const mscc_rule *rule = &rules[i];
        if ((int)rule->collective != (int)request->operation || bytes < rule->least ||
            bytes > rule->most)
            continue;
        if (!rule->schedule || (request->is_flat && !mscc_plan_objection(rule->schedule, request)))
            return rule;
    }
    return NULL;
}

const mscc_request *mscc_apply_rules(const mscc_comm *comm, mscc_engine engine,
                                     const mscc_request *request, mscc_request *copy) {
    const mscc_tuning *tuning = comm->tuning;
    const mscc_tuning_entry *entry = tuning->entry[engine];
    if (request->is_chosen || request->uneven) return request;
    const bool in_blocks =
        request->operation == MSCC_OP_ALL_GATHER || request->operation == MSCC_OP_REDUCE_SCATTER;
    const uint64_t bytes = request->count * mscc_dtype_of(request->dtype)->size *
                           (uint64_t)(in_blocks ? comm->size : 1);
    const mscc_rule *rule =
        first_fit(tuning->plans.rules, tuning->plans.rule_count, request, bytes);
    if (!rule && entry && entry->count != 0)
        rule = first_fit(tuning->table.rules + entry->first, entry->count, request, bytes);
    if (!rule) return request;
    *copy = *request;
    copy->algo = rule->algo;
    copy->schedule = rule->schedule;
    copy->blocks = mscc_blocks_for(comm, engine, rule->schedule != NULL, rule->blocks);
    return copy;
}
