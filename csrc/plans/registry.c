#include "plans/registry.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "plans/verify.h"

static _Atomic(mscc_schedule *) loaded; /* only ever grows at its head */

/* It marks an algorithm as a plan. The engines run those themselves. */
static mscc_status run_as_plan(void *schedule, const mscc_invocation *call) {
    (void)call;
    return mscc_fail(MSCC_ERR_ARGUMENT, "the plan %s runs only as the algorithm of a collective",
                     ((const mscc_schedule *)schedule)->name);
}

const mscc_schedule *mscc_schedule_of(const mscc_algorithm *algorithm) {
    return algorithm->run == run_as_plan ? algorithm->context : NULL;
}

static mscc_status prove_and_lower(mscc_schedule *schedule, const mscc_json *root) {
    MSCC_TRY(mscc_schedule_prove(schedule, root));
    MSCC_TRY(mscc_schedule_lower(schedule));
    schedule->algorithm = (mscc_algorithm){sizeof(mscc_algorithm), schedule->algorithm.collective,
                                           schedule->name, run_as_plan, schedule};
    return MSCC_OK;
}

mscc_status mscc_schedule_compile(const mscc_json *root, mscc_schedule *schedule) {
    MSCC_TRY(mscc_schedule_read(root, schedule));
    return prove_and_lower(schedule, root);
}

static mscc_status keep(const mscc_json *root, const mscc_schedule **out) {
    mscc_schedule *fresh = malloc(sizeof *fresh), *known = loaded;
    if (!fresh) return mscc_fail_errno("load a plan");
    mscc_status status = mscc_schedule_read(root, fresh);
    while (known &&
           (known->fingerprint != fresh->fingerprint || strcmp(known->name, fresh->name) != 0))
        known = known->next;
    if (status == MSCC_OK && !known) status = prove_and_lower(fresh, root);
    if (status != MSCC_OK || known) {
        mscc_schedule_free(fresh);
        free(fresh);
        *out = known;
        return status;
    }
    for (fresh->next = loaded; !atomic_compare_exchange_weak(&loaded, &fresh->next, fresh);)
        continue;
    *out = fresh;
    return MSCC_OK;
}

mscc_status mscc_schedule_load(const char *path, const mscc_schedule **schedule) {
    const char *suffix = strrchr(path, '.');
    if (suffix && strcmp(suffix, ".py") == 0) {
        return mscc_fail(
            MSCC_ERR_ARGUMENT,
            "%s is a program: compile it with `python -m torch_mscc plan FILE --ranks N -o PLAN`",
            path);
    }
    mscc_document document;
    mscc_status status = mscc_document_read(path, MSCC_PLAN_FORMAT, MSCC_PLAN_VERSION, &document);
    if (status == MSCC_OK) status = keep(document.root, schedule);
    mscc_document_close(&document);
    return status;
}

mscc_status mscc_plan_load(const char *path, const mscc_algorithm **out) {
    const mscc_schedule *schedule = NULL;
    if (!path || !out) return mscc_fail(MSCC_ERR_ARGUMENT, "path or out is NULL");
    MSCC_TRY(mscc_schedule_load(path, &schedule));
    *out = &schedule->algorithm;
    return MSCC_OK;
}

mscc_status mscc_plan_parse(const char *text, size_t bytes, const char *origin,
                            const mscc_algorithm **out) {
    const mscc_schedule *schedule = NULL;
    mscc_document document;
    if (!text || !out) return mscc_fail(MSCC_ERR_ARGUMENT, "text or out is NULL");
    mscc_status status = mscc_document_parse(text, bytes, origin ? origin : "", MSCC_PLAN_FORMAT,
                                             MSCC_PLAN_VERSION, &document);
    if (status == MSCC_OK) status = keep(document.root, &schedule);
    mscc_document_close(&document);
    if (status == MSCC_OK) *out = &schedule->algorithm;
    return status;
}
