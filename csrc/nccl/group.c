#include "nccl/group.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local struct {
    int depth;
    ncclResult_t failure; /* the first */
    nccl_call *calls;     /* each holds its communicator */
    size_t count, room;
    nccl_job *jobs;
} group;

static bool is_in_group(void) {
    return group.depth > 0;
}

ncclResult_t nccl_in_group(ncclResult_t result) {
    if (is_in_group() && group.failure == ncclSuccess && nccl_is_failure(result))
        group.failure = result;
    return result;
}

ncclResult_t nccl_start_call(const nccl_call *call) {
    if (!is_in_group()) return nccl_launch(call, 1);
    NCCL_TRY(nccl_check(call));
    if (group.count == group.room) {
        const size_t room = 2 * group.room + 8;
        nccl_call *calls = realloc(group.calls, room * sizeof *calls);
        if (!calls) return nccl_fail_memory();
        group.calls = calls;
        group.room = room;
    }
    group.calls[group.count++] = *call;
    nccl_comm_hold(call->comm);
    return ncclSuccess;
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

static void conclude(nccl_job *job, ncclResult_t result) {
    job->result = result;
    job->message = nccl_own_message;
    if (job->made) {
        job->made->failure = job->message;
        job->made->creation = result;
    }
    nccl_comm_release(job->made);
    nccl_comm_release(job->parent);
    free(job->ranks);
}

static void *run_awaited(void *first) {
    for (nccl_job *job = first; job; job = job->then) conclude(job, job->run(job));
    return NULL;
}

static void drop(nccl_job *job, ncclResult_t result) {
    for (nccl_job *then; job; job = then) {
        then = job->then;
        conclude(job, result);
        free(job);
    }
}

static void *run_in_background(void *job) {
    run_awaited(job);
    free(job);
    return NULL;
}

/* On a thread that leaves signals to the program's own. A failure drops the job. */
static bool start_thread(nccl_job *job, void *(*run)(void *), pthread_t *thread) {
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    const int error = pthread_create(thread, NULL, run, job);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    if (error == 0) return true;
    drop(job, nccl_fail(ncclSystemError,
                        "cannot start a thread: %s; raise the limit on them (ulimit -u)",
                        strerror(error)));
    return false;
}

static void collect(nccl_job *job, ncclResult_t *outcome) {
    pthread_join(job->thread, NULL);
    for (nccl_job *then; job; job = then) {
        if (nccl_is_failure(job->result) && !nccl_is_failure(*outcome)) {
            *outcome = job->result;
            nccl_own_message = job->message;
        }
        then = job->then;
        free(job);
    }
}

/* Frees the jobs. A failure outranks ncclInProgress. */
static ncclResult_t run_jobs(nccl_job *jobs) {
    ncclResult_t outcome = ncclSuccess;
    nccl_job *awaited = NULL;
    for (nccl_job *job; (job = jobs);) {
        const bool waits = !job->made || job->parent || job->made->wanted.blocking;
        pthread_t thread;
        jobs = job->next;
        if (!start_thread(job, waits ? run_awaited : run_in_background, &thread)) {
            outcome = ncclSystemError;
        } else if (waits) {
            job->thread = thread;
            job->next = awaited;
            awaited = job;
        } else {
            pthread_detach(thread);
            if (outcome == ncclSuccess) outcome = ncclInProgress;
        }
    }
    for (nccl_job *job; (job = awaited); collect(job, &outcome)) awaited = job->next;
    return outcome;
}

ncclResult_t nccl_start_job(nccl_job job) {
    nccl_job *kept = malloc(sizeof *kept);
    if (!kept) {
        conclude(&job, nccl_fail_memory());
        return job.result;
    }
    *kept = job;
    if (!is_in_group()) return run_jobs(kept);
    nccl_job **at = &group.jobs;
    while (*at && (!job.parent || (*at)->parent != job.parent)) at = &(*at)->next;
    while (*at) at = &(*at)->then;
    *at = kept;
    return ncclSuccess;
}

/* ---- The two ends ---------------------------------------------------------------------------- */

NCCL_API ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}
NCCL_ALIAS(ncclGroupStart);

NCCL_API ncclResult_t ncclGroupEnd(void) {
    if (!is_in_group())
        return nccl_fail(ncclInvalidUsage, "ncclGroupEnd: this thread has started no group");
    if (--group.depth > 0) return ncclSuccess;
    ncclResult_t result = group.failure;
    if (result == ncclSuccess) result = nccl_launch(group.calls, group.count);
    for (size_t i = 0; i < group.count; i++) nccl_comm_release(group.calls[i].comm);
    free(group.calls);
    nccl_job *jobs = group.jobs;
    memset(&group, 0, sizeof group);
    if (result == ncclSuccess) return run_jobs(jobs);
    for (nccl_job *job; (job = jobs); drop(job, result)) jobs = job->next;
    return result;
}
NCCL_ALIAS(ncclGroupEnd);

ncclResult_t nccl_fail_group(ncclResult_t result) {
    nccl_in_group(result);
    if (is_in_group()) ncclGroupEnd();
    return result;
}
