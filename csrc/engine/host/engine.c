/* Collectives on host memory. Calls run in the order in which they were made. A blocking one runs
 * on its caller's thread; the others are the work of a thread that starts when first needed. */
#include <stdlib.h>
#include <string.h>

#include "base/dtypes.h"
#include "comm/oob.h"
#include "comm/watchdog.h"
#include "engine/engine.h"
#include "fused/runner.h"
#include "internode/hierarchical.h"
#include "internode/internode.h"
#include "kernels/entry/host.h"
#include "kernels/prims/basics.h"
#include "tuning/algorithms.h"
#include "tuning/plan_launch.h"
#include "tuning/tuning.h"

enum {
    STAGING_BYTES = 2 << 20,
    LARGEST_SLOT = 128 << 10,
};

typedef struct job {
    struct job *next;
    const mscc_request *request;
    int64_t timeout_ms;
    void (*done)(void *context, mscc_status status); /* NULL: its caller waits, and owns it */
    void *context;
    bool over, succeeded;
} job;

/* A job whose caller does not wait. */
typedef struct queued_job {
    job job;
    mscc_request request;
    mscc_range all_ranges[]; /* and then the payload */
} queued_job;

typedef struct mscc_host_engine {
    mscc_comm *comm;
    mscc_select_context context;
    mscc_segment scratches[MSCC_MAX_RANKS];
    mscc_state state;
    mscc_control control;
    mscc_watchdog_entry watch;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    job *first, *last;
    bool running;   /* some thread is in a call */
    int unfinished; /* jobs whose `done` has not returned */
    bool has_worker, stopping;
    pthread_t worker;
} mscc_host_engine;

static uint64_t counts_of_destroyed[MSCC_ALGOS]; /* under the service lock */

/* A step that gives up has reported why, so its status says nothing more. */
static mscc_status run_within(void *argument, const mscc_request *request) {
    mscc_host_engine *engine = argument;
    mscc_select_context copy;
    mscc_tiler tiler =
        mscc_tiler_begin(mscc_select_context_for(&engine->context, request, &copy), request);
    if (tiler.copy_to.bytes != 0 && tiler.copy_to.at != tiler.copy_from) {
        memcpy(tiler.copy_to.at, tiler.copy_from, tiler.copy_to.bytes);
    }
    for (mscc_call call; mscc_tiler_next(&tiler, &call);) {
        if (!mscc_host_run(&call, 0)) return MSCC_ERR_PEER;
    }
    return MSCC_OK;
}

static mscc_status run_net_kernel(void *engine, mscc_kernel kernel, mscc_call *call) {
    (void)engine;
    if (kernel == mscc_net_pairs) {
        mscc_pairs_call *pairs = (mscc_pairs_call *)call;
        if (pairs->call.longest >= MSCC_LARGE_PUT) pairs->net.port.help = mscc_proxy_delegate;
        return mscc_host_run_pairs(pairs, 0) ? MSCC_OK : MSCC_ERR_PEER;
    }
    mscc_pipeline *pipeline = (mscc_pipeline *)call;
    if (pipeline->call.longest >= MSCC_LARGE_PUT) pipeline->net.port.help = mscc_proxy_delegate;
    return mscc_host_run_pipeline(pipeline, 0) ? MSCC_OK : MSCC_ERR_PEER;
}

static mscc_status run_plan(void *engine, mscc_plan_call *plan, mscc_kernel kernel) {
    (void)engine, (void)kernel;
    return mscc_host_run_plan(plan, 0) ? MSCC_OK : MSCC_ERR_PEER;
}

static mscc_status run_schedule(mscc_host_engine *engine, const mscc_net_runner *net,
                                const mscc_request *request) {
    const mscc_plan_runner runner = {engine->comm, &engine->context, net, engine, run_plan};
    return mscc_run_schedule(&runner, request);
}

static void fill_nan_outputs(const mscc_comm *comm, const mscc_request *request) {
    const uint8_t nan = mscc_dtype_of(request->dtype)->nan;
    const mscc_range *outputs =
        request->is_whole ? request->recv : request->all_ranges + comm->size;
    if (request->spares_output) return;
    for (int rank = 0; nan != 0 && rank < mscc_ranges_in(request, comm->size); rank++) {
        const bool again =
            rank > 0 && outputs[rank].at == outputs[rank - 1].at && outputs[rank - 1].bytes != 0;
        if (outputs[rank].bytes != 0 && !again) memset(outputs[rank].at, nan, outputs[rank].bytes);
    }
}

static bool run_over_nodes(mscc_host_engine *engine, const mscc_request *request) {
    mscc_internode *internode = engine->comm->internode;
    mscc_net_runner *net = &internode->runner;
    net->context = &engine->context;
    net->engine = engine;
    net->within = run_within;
    net->launch = run_net_kernel;
    internode->watch.timeout_ms = engine->watch.timeout_ms;
    const mscc_status status =
        request->schedule ? run_schedule(engine, net, request) : mscc_run_over_nodes(net, request);
    if (status == MSCC_OK) return true;
    fill_nan_outputs(engine->comm, request);
    return false;
}

static mscc_status run_built_in(void *argument, const mscc_request *request) {
    mscc_host_engine *engine = argument;
    if (!engine->comm->internode) return run_within(engine, request);
    return run_over_nodes(engine, request) ? MSCC_OK : MSCC_ERR_PEER;
}

static mscc_status run_kernel(void *engine, mscc_kernel kernel, mscc_call *call, void *more) {
    (void)engine;
    const bool succeeded = kernel == mscc_grouped       ? mscc_host_run_group(call, more, 0)
                           : mscc_is_moe_kernel(kernel) ? mscc_host_run_moe(call, more, 0)
                                                        : mscc_host_run_norm(call, more, 0);
    return succeeded ? MSCC_OK : MSCC_ERR_PEER;
}

static mscc_status run_locally(void *engine, mscc_kernel kernel, uint32_t teams, void *step) {
    (void)engine, (void)teams;
    if (kernel == mscc_moe_locally) return mscc_host_moe_locally(step, 0) ? MSCC_OK : MSCC_ERR_PEER;
    mscc_host_norm_locally(step, 0);
    return MSCC_OK;
}

static mscc_status run_users_kernel(void *argument, const mscc_collective_kernel *kernel,
                                    mscc_collective_handle *handle, void **arguments) {
    const mscc_host_engine *engine = argument;
    ((void (*)(void **))kernel->kernel)(arguments);
    const bool failed = engine->state.failed != 0 ||
                        mscc_load_acquire(&handle->status_block->fault.kind) != MSCC_FAULT_NONE;
    return failed ? MSCC_ERR_PEER : MSCC_OK;
}

static mscc_status allocate(void *engine, size_t bytes, void **memory) {
    (void)engine;
    return (*memory = malloc(bytes)) ? MSCC_OK : mscc_fail_errno("allocate room for a call's sums");
}

static void release(void *engine, void *memory) {
    (void)engine;
    free(memory);
}

static bool run_steps(mscc_host_engine *engine, const mscc_request *request) {
    const mscc_runner runner = {engine->comm, &engine->context, 1,           engine,
                                run_built_in, run_kernel,       run_locally, run_users_kernel,
                                allocate,     release};
    const mscc_status status = request->steps(&runner, request);
    if (status == MSCC_ERR_SYSTEM) mscc_watchdog_report(engine->comm, status);
    return status == MSCC_OK;
}

static bool run_collective(mscc_host_engine *engine, const mscc_request *request,
                           int64_t timeout_ms) {
    mscc_comm *comm = engine->comm;
    if (!comm->creation && request->operation != MSCC_OP_BARRIER)
        mscc_comm_count_call(comm, mscc_request_bytes(request, comm->size));
    if (request->run) {
        mscc_comm_note_call(comm, MSCC_HOST, mscc_request_signature(request), 0, request->root,
                            false);
        return mscc_run_users_algorithm(comm, request) == MSCC_OK;
    }
    mscc_request tuned;
    if (!comm->creation) { /* set-up's own call is not the user's */
        if (!request->steps) request = mscc_tuned(comm, MSCC_HOST, request, &tuned);
        const uint64_t number = comm->internode
                                    ? comm->remote->entered[MSCC_HOST]++
                                    : engine->context.state->entered / MSCC_EPOCH_UNIT + 1;
        mscc_comm_note_call(comm, MSCC_HOST, mscc_request_signature(request), number, request->root,
                            false);
    }
    atomic_store_explicit(&engine->watch.timeout_ms, timeout_ms, memory_order_relaxed);
    if (MSCC_RARELY(request->steps)) return run_steps(engine, request);
    if (comm->internode) return run_over_nodes(engine, request);
    return (request->schedule ? run_schedule(engine, NULL, request)
                              : run_within(engine, request)) == MSCC_OK;
}

static mscc_status copy_memory(void *to, const void *from, size_t bytes, void *unused) {
    (void)unused;
    memcpy(to, from, bytes);
    return MSCC_OK;
}

static bool run_on_copies(mscc_host_engine *engine, mscc_request request, int64_t timeout_ms) {
    char *room = malloc(mscc_room_for_inputs(&request, engine->comm->size));
    if (!room) {
        mscc_watchdog_report(engine->comm,
                             mscc_fail_errno("copy an input that an output overlaps"));
        return false;
    }
    mscc_move_inputs(&request, engine->comm->size, room, copy_memory, NULL);
    const bool succeeded = run_collective(engine, &request, timeout_ms);
    free(room);
    return succeeded;
}

static bool run(mscc_host_engine *engine, const mscc_request *request, int64_t timeout_ms) {
    if (engine->comm->status != MSCC_OK) return false;
    if (MSCC_RARELY(request->copies_inputs)) return run_on_copies(engine, *request, timeout_ms);
    if (MSCC_USUALLY(!request->function)) return run_collective(engine, request, timeout_ms);
    const mscc_status status = request->function(request->context);
    if (status != MSCC_OK) mscc_watchdog_report(engine->comm, status);
    return status == MSCC_OK;
}

/* Runs the first job. The lock is held before and after, but not meanwhile. The next job may start
 * before `done` is called, so that `done` may make calls of its own. */
static void run_first(mscc_host_engine *engine) {
    job *current = engine->first;
    engine->first = current->next;
    engine->running = true;
    pthread_mutex_unlock(&engine->lock);
    atomic_store_explicit(&engine->comm->in_host_call, true, memory_order_relaxed);
    const bool succeeded = run(engine, current->request, current->timeout_ms);
    atomic_store_explicit(&engine->comm->in_host_call, false, memory_order_relaxed);
    pthread_mutex_lock(&engine->lock);
    engine->running = false;
    current->over = true;
    current->succeeded = succeeded;
    if (current->done) {
        pthread_cond_broadcast(&engine->changed);
        pthread_mutex_unlock(&engine->lock);
        current->done(current->context,
                      succeeded ? MSCC_OK : mscc_watchdog_explain(engine->comm, false));
        free(current); /* NOLINT(clang-analyzer-unix.Malloc): only a job without `done` is local */
        pthread_mutex_lock(&engine->lock);
    }
    engine->unfinished--;
    pthread_cond_broadcast(&engine->changed);
}

static void *work(void *argument) {
    mscc_host_engine *engine = argument;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        if (engine->first && engine->first->done && !engine->running) {
            run_first(engine);
        } else {
            pthread_cond_wait(&engine->changed, &engine->lock);
        }
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static void enqueue(mscc_host_engine *engine, job *added) {
    *(engine->first ? &engine->last->next : &engine->first) = added;
    engine->last = added;
    engine->unfinished++;
}

static mscc_status run_now(mscc_host_engine *engine, const mscc_request *request,
                           int64_t timeout_ms) {
    job own = {.request = request, .timeout_ms = timeout_ms};
    pthread_mutex_lock(&engine->lock);
    enqueue(engine, &own);
    while (!own.over) {
        if (engine->first == &own && !engine->running) {
            run_first(engine);
        } else {
            pthread_cond_wait(&engine->changed, &engine->lock);
        }
    }
    pthread_mutex_unlock(&engine->lock);
    return own.succeeded ? MSCC_OK : mscc_watchdog_explain(engine->comm, true);
}

static mscc_status run_later(mscc_host_engine *engine, const mscc_request *request,
                             const mscc_call_options *options) {
    const size_t ranges =
        request->all_ranges ? 2 * (size_t)engine->comm->size * sizeof(mscc_range) : 0;
    queued_job *added = malloc(sizeof *added + ranges + request->payload_bytes);
    if (!added) return mscc_fail_errno("queue a call");
    added->request = *request;
    if (ranges != 0)
        added->request.all_ranges = memcpy(added->all_ranges, request->all_ranges, ranges);
    if (request->payload_bytes != 0)
        added->request.payload =
            memcpy((char *)added->all_ranges + ranges, request->payload, request->payload_bytes);
    added->job = (job){.request = &added->request,
                       .timeout_ms = options->timeout_ms,
                       .done = options->done,
                       .context = options->context};
    pthread_mutex_lock(&engine->lock);
    const mscc_status status = engine->has_worker
                                   ? MSCC_OK
                                   : mscc_thread_start(&engine->worker, "mscc-host", work, engine);
    if (status == MSCC_OK) {
        engine->has_worker = true;
        enqueue(engine, &added->job);
        pthread_cond_broadcast(&engine->changed);
    } else {
        free(added);
    }
    pthread_mutex_unlock(&engine->lock);
    return status;
}

mscc_status mscc_host_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options) {
    if (!options->done) return run_now(comm->host, request, options->timeout_ms);
    const mscc_status status = run_later(comm->host, request, options);
    return status == MSCC_OK ? MSCC_OK : mscc_watchdog_fail_here(comm, status);
}

mscc_status mscc_host_engine_create(mscc_comm *comm) {
    mscc_host_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return mscc_fail_errno("allocate a communicator");
    engine->comm = comm;
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    mscc_select_context *context = &engine->context;
    *context =
        (mscc_select_context){.topology = {.fabric = MSCC_CPU_CACHES, .world = comm->local_size},
                              .algorithm = (mscc_algo)comm->settings.algorithm,
                              .rank = comm->local_rank,
                              .grid = {1, 1},
                              .state = &engine->state,
                              .control = &engine->control};
    const size_t staging =
        MSCC_MIN_OF((size_t)STAGING_BYTES, 4 * (size_t)comm->local_size * LARGEST_SLOT);
    const size_t bytes = mscc_scratch_over_nodes(
        comm, MSCC_HOST, context, mscc_lay_out_scratch(context, MSCC_HOST_LL_SLOT_BYTES, staging));
    const mscc_status status =
        mscc_oob_share_segments(comm, MSCC_OOB_HOST, &mscc_shm, 0, bytes, engine->scratches, NULL);
    for (int rank = 0; rank < comm->local_size; rank++) {
        context->scratch[rank] = engine->scratches[rank].base;
        comm->shm_headers[rank] = (mscc_shm_header *)context->scratch[rank];
    }
    mscc_lock();
    comm->host = engine;
    comm->tallies[MSCC_HOST] = &engine->state.tallies;
    mscc_unlock();
    MSCC_TRY(status);
    mscc_watchdog_watch(comm, &engine->watch, &context->control->status_block, NULL, MSCC_HOST,
                        MSCC_WATCHES_LOCAL_PEERS);
    /* Nobody is done until everybody is, so a rank that fails here fails the others here too. */
    return mscc_oob_allgather(comm, MSCC_OOB_HOST, NULL, NULL, 0);
}

bool mscc_host_engine_drain(mscc_comm *comm, int64_t deadline) {
    mscc_host_engine *engine = comm->host;
    if (!engine) return true;
    pthread_mutex_lock(&engine->lock);
    while (engine->unfinished != 0 && mscc_now() < deadline) {
        mscc_wait_until(&engine->changed, &engine->lock, deadline);
    }
    const bool idle = engine->unfinished == 0;
    pthread_mutex_unlock(&engine->lock);
    return idle;
}

void mscc_host_engine_destroy(mscc_comm *comm) {
    mscc_host_engine *engine = comm->host;
    if (!engine) return;
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    if (engine->has_worker) pthread_join(engine->worker, NULL);

    mscc_lock();
    mscc_add_calls(counts_of_destroyed, engine->state.calls);
    mscc_unlock();
    for (int rank = 0; rank < comm->local_size; rank++) mscc_shm.release(&engine->scratches[rank]);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

void mscc_host_engine_count(mscc_counters *counters) {
    mscc_lock();
    mscc_add_calls(counters->calls[MSCC_HOST], counts_of_destroyed);
    for (const mscc_comm *comm = mscc_comms; comm; comm = comm->next) {
        if (!comm->host) continue;
        mscc_add_calls(counters->calls[MSCC_HOST], comm->host->state.calls);
        counters->host_scratch_bytes += comm->host->scratches[comm->local_rank].bytes;
        if (comm->internode)
            counters->host_scratch_bytes +=
                mscc_lay_out_net(&comm->internode->nodes, MSCC_HOST, 0).bytes;
    }
    mscc_unlock();
}

const mscc_select_context *mscc_host_context(const mscc_comm *comm) {
    return &comm->host->context;
}
