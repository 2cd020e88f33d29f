/* A collective on a GPU. After set-up it only enqueues. */
#include "comm/arguments.h"
#include "comm/watchdog.h"
#include "engine/cuda/engine.h"
#include "engine/cuda/shared_gpu.h"
#include "engine/cuda/stream_order.h"
#include "fused/runner.h"
#include "internode/hierarchical.h"
#include "internode/internode.h"
#include "regcache/regcache.h"
#include "tuning/algorithms.h"
#include "tuning/plan_launch.h"
#include "tuning/tuning.h"

/* Where the steps of one collective go. */
typedef struct queue {
    mscc_comm *comm;
    mscc_cuda_engine *engine;
    CUstream stream;
    bool captured;
    mscc_cache_request buffers;
} queue;

/* Launches what must go before the call's kernel, and says how to launch that. */
static mscc_status prepare_call(queue *to, mscc_call *call, mscc_launch *launch) {
    mscc_cuda_engine *engine = to->engine;
    call->captured = to->captured;
    call->replayed = mscc_take_replayed(engine);
    if (call->may_map) mscc_cache_name_routes(to->comm, &to->buffers, call);
    *launch = mscc_launch_of(to->comm, MSCC_KERNELS, call->teams, to->stream);
    engine->launches++;
    /* The next kernel, if it starts early, may read weights that a broadcast is writing. */
    call->overlaps = launch->overlap && call->reduces && mscc_knows_of_room(engine, call);
    return mscc_prelaunch(to->comm, call, launch);
}

/* `call` is the start of the kernel's first argument, and `more` its second. MSCC_KERNELS as
 * `kernel` means: choose it here. */
static mscc_status launch_call(void *argument, mscc_kernel kernel, mscc_call *call, void *more) {
    queue *to = argument;
    mscc_launch launch;
    MSCC_TRY(prepare_call(to, call, &launch));
    launch.kernel = kernel == MSCC_KERNELS ? mscc_kernel_for(call) : kernel;
    MSCC_TRY(mscc_module_launch(to->engine->module, launch, (void *[]){call, more}));
    /* A SIMPLE kernel takes its epoch before it waits for the stream: it needs the trigger. */
    const bool is_simple =
        mscc_kernels[launch.kernel].protocols != 0 && call->protocol == MSCC_SIMPLE;
    if (!call->captured || !launch.overlap || is_simple) return MSCC_OK;
    return mscc_add_pdl_edge(to->engine->module, to->stream, mscc_room_to_wait(to->engine));
}

static mscc_status enqueue_within(void *argument, const mscc_request *request) {
    queue *to = argument;
    mscc_select_context copy;
    mscc_tiler tiler =
        mscc_tiler_begin(mscc_select_context_for(&to->engine->context, request, &copy), request);
    if (tiler.copy_to.bytes != 0 && tiler.copy_to.at != tiler.copy_from) {
        MSCC_TRY(mscc_copy_on_stream(tiler.copy_to.at, tiler.copy_from, tiler.copy_to.bytes,
                                     to->stream));
    }
    for (mscc_call call; mscc_tiler_next(&tiler, &call);)
        MSCC_TRY(launch_call(to, MSCC_KERNELS, &call, NULL));
    return MSCC_OK;
}

static mscc_status launch_step(void *argument, mscc_kernel kernel, uint32_t teams, void *step) {
    const queue *to = argument;
    return mscc_module_launch(to->engine->module,
                              mscc_launch_of(to->comm, kernel, teams, to->stream), &step);
}

static mscc_status enqueue_net_kernel(void *argument, mscc_kernel kernel, mscc_call *call) {
    const queue *to = argument;
    call->replayed = mscc_take_replayed(to->engine);
    return launch_step(argument, kernel, call->teams, call);
}

static mscc_status enqueue_upload(void *argument, mscc_list_upload *upload) {
    return launch_step(argument, mscc_net_upload, 1, upload);
}

static mscc_status enqueue_plan(void *argument, mscc_plan_call *plan, mscc_kernel kernel) {
    return launch_call(argument, kernel, &plan->call, NULL);
}

static mscc_status enqueue_steps(void *argument, const mscc_request *request) {
    queue *to = argument;
    mscc_plan_runner runner = {to->comm, &to->engine->context, NULL, to, enqueue_plan};
    if (!to->comm->internode)
        return request->schedule ? mscc_run_schedule(&runner, request)
                                 : enqueue_within(to, request);
    mscc_net_runner net = to->engine->net.runner;
    net.engine = to;
    net.within = enqueue_within;
    net.launch = enqueue_net_kernel;
    net.upload = enqueue_upload;
    runner.net = &net;
    if (!to->captured) mscc_proxy_expect(to->comm->internode->proxy);
    return request->schedule ? mscc_run_schedule(&runner, request)
                             : mscc_run_over_nodes(&net, request);
}

static mscc_status enqueue_users_kernel(void *argument, const mscc_collective_kernel *kernel,
                                        mscc_collective_handle *handle, void **arguments) {
    queue *to = argument;
    mscc_launch launch;
    MSCC_TRY(prepare_call(to, &handle->call, &launch));
    launch.overlap &= to->engine->module->can_overlap;
    return mscc_launch_foreign(to->engine->module->gpu, kernel->kernel, launch,
                               kernel->shared_bytes, arguments);
}

/* Stream-ordered memory can be captured, and neither taking nor freeing it waits for the device. */
static mscc_status allocate(void *argument, size_t bytes, void **memory) {
    const queue *to = argument;
    CUdeviceptr address = 0;
    MSCC_TRY(MSCC_CU(MemAllocAsync, &address, bytes, to->stream));
    *memory = (void *)address;
    return MSCC_OK;
}

static void release(void *argument, void *memory) {
    const queue *to = argument;
    mscc_cu.MemFreeAsync((CUdeviceptr)memory, to->stream);
}

static mscc_status enqueue_fused(queue *to, const mscc_request *request) {
    const mscc_runner runner = {
        to->comm,    &to->engine->context, (uint32_t)to->engine->module->resident_blocks,
        to,          enqueue_steps,        launch_call,
        launch_step, enqueue_users_kernel, allocate,
        release};
    return request->steps(&runner, request);
}

/* The call's number, from 1. The host does not see replays, so after any capture it is 0. */
static uint64_t number_call(const mscc_comm *comm, const mscc_cuda_engine *engine) {
    if (!comm->internode) return engine->order.ever_captured ? 0 : engine->launches + 1;
    _Atomic uint64_t *entered = &comm->remote->entered[MSCC_CUDA];
    return engine->order.ever_captured ? (*entered = 0) : (*entered)++;
}

static mscc_status get_ready(mscc_comm *comm, mscc_cuda_engine *engine, const mscc_gpu *gpu) {
    if (engine->ready) return MSCC_OK;
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_cuda_set_up(comm, engine, gpu));
    engine->ready = true;
    return MSCC_OK;
}

/* Counting a graph slows its replays. It is not needed where an event follows each replay, and a
 * replay after the group's end touches nothing but the state (see engine.c). */
static mscc_status note_graph(const queue *to) {
    mscc_cuda_engine *engine = to->engine;
    if (!to->captured) return MSCC_OK;
    if (to->comm->internode || engine->context.topology.time_sliced || !engine->order.across_graphs)
        return mscc_order_count_graph(&engine->order, to->stream);
    engine->in_unseen_graphs = true;
    return MSCC_OK;
}

/* `through_switch` is NULL for other algorithms. */
static mscc_status enqueue_ours(queue *to, const mscc_gpu *gpu, const mscc_request *request,
                                mscc_switch_call *through_switch) {
    mscc_comm *comm = to->comm;
    MSCC_TRY(get_ready(comm, to->engine, gpu));
    MSCC_TRY(note_graph(to));
    if (request->function) return request->function(request->context);
    if (request->steps) return enqueue_fused(to, request);
    mscc_request tuned;
    mscc_switch_call step;
    if (!through_switch) request = mscc_tuned(comm, MSCC_CUDA, request, &tuned);
    if (mscc_switch_is_chosen(to->engine, request)) {
        tuned = *request;
        tuned.algo = MSCC_ALGO_NVLS_COPY;
        request = &tuned;
        MSCC_TRY(mscc_switch_prepare(comm, to->engine, gpu, request, through_switch = &step));
    }
    if (!through_switch) return enqueue_steps(to, request);
    return mscc_switch_enqueue(comm, to->engine, request, through_switch, to->stream, to->captured);
}

static mscc_status enqueue_any(queue *to, const mscc_gpu *gpu, const mscc_request *request,
                               mscc_switch_call *through_switch) {
    if (!request->run) return enqueue_ours(to, gpu, request, through_switch);
    if (to->captured) MSCC_TRY(mscc_order_count_graph(&to->engine->order, to->stream));
    return mscc_run_users_algorithm(to->comm, request);
}

static mscc_status enqueue_on_copies(queue *to, const mscc_gpu *gpu, mscc_request request) {
    const int size = to->comm->size;
    void *room = NULL;
    MSCC_TRY(allocate(to, mscc_room_for_inputs(&request, size), &room));
    mscc_status status = mscc_move_inputs(&request, size, room, mscc_copy_on_stream, to->stream);
    if (status == MSCC_OK) status = enqueue_any(to, gpu, &request, NULL);
    release(to, room);
    return status;
}

/* A captured call is counted by its first kernel, at each replay. */
static void count_call(const queue *to, const mscc_request *request) {
    to->engine->replayed = 0;
    if (request->function || request->operation == MSCC_OP_BARRIER) return;
    const uint64_t bytes = mscc_request_bytes(request, to->comm->size);
    if (to->captured) {
        to->engine->replayed = 1 + bytes;
    } else {
        mscc_comm_count_call(to->comm, bytes);
    }
}

static mscc_status enqueue(queue *to, const mscc_gpu *gpu, const mscc_request *request,
                           mscc_switch_call *through_switch) {
    mscc_order *order = &to->engine->order;
    MSCC_TRY(mscc_order_before(order, to->stream, &to->captured));
    if (to->captured) to->comm->has_unseen_work = true;
    to->buffers.graph = order->capture;
    if (!request->function) {
        mscc_comm_note_call(to->comm, MSCC_CUDA, mscc_request_signature(request),
                            request->run ? 0 : number_call(to->comm, to->engine), request->root,
                            to->captured);
    }
    count_call(to, request);
    MSCC_TRY(request->copies_inputs ? enqueue_on_copies(to, gpu, *request)
                                    : enqueue_any(to, gpu, request, through_switch));
    if (to->buffers.needs_graph_end && to->engine->graph_in_cache != order->capture) {
        MSCC_TRY(mscc_at_graph_end(to->stream, mscc_cache_on_graph_end, (void *)order->capture));
        to->engine->graph_in_cache = order->capture;
    }
    return mscc_order_after(order, to->stream, to->captured);
}

/* Under the engine's lock. A refusal to use NVLS does not fail the communicator. */
static mscc_status submit(queue *to, const mscc_gpu *gpu, const mscc_request *request) {
    MSCC_TRY(mscc_check_not_suspended(to->comm));
    mscc_switch_call step, *through_switch = NULL;
    if (mscc_uses_switch(request->algo)) {
        MSCC_TRY(mscc_switch_prepare(to->comm, to->engine, gpu, request, &step));
        through_switch = &step;
    }
    mscc_cuda_engine *engine = to->engine;
    mscc_enable_peer_access(to->comm, engine->module, &engine->links, &engine->access, 0);
    /* Set-up waits for peers and users' functions may free memory: neither may block the closer. */
    const bool only_launches = to->engine->ready && !request->function && !request->run;
    if (only_launches) mscc_begin_launch();
    const mscc_status status = enqueue(to, gpu, request, through_switch);
    if (only_launches) mscc_end_launch();
    if (status == MSCC_OK || status == MSCC_ERR_ARGUMENT) return status;
    return mscc_watchdog_fail_here(to->comm, status);
}

mscc_status mscc_cuda_engine_submit(mscc_comm *comm, const mscc_request *request,
                                    const mscc_call_options *options) {
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY_GUARD(guard, options->device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    mscc_nvtx_push(request->function ? "copy" : mscc_operation_of(request->operation)->name);
    pthread_mutex_lock(&engine->lock);
    queue to = {comm,
                engine,
                options->stream,
                false,
                {.storages = options->storages, .storage_count = options->storage_count}};
    const mscc_status status = submit(&to, guard.gpu, request);
    pthread_mutex_unlock(&engine->lock);
    mscc_nvtx_pop();
    return status;
}

mscc_status mscc_comm_prepare(mscc_comm *comm, int device) {
    mscc_cuda_engine *engine = NULL;
    MSCC_TRY(mscc_comm_check(comm));
    MSCC_TRY(mscc_check_not_suspended(comm));
    MSCC_TRY_GUARD(guard, device);
    MSCC_TRY(mscc_cuda_engine_of(comm, guard.gpu, &engine));
    pthread_mutex_lock(&engine->lock);
    mscc_status status = get_ready(comm, engine, guard.gpu);
    if (status != MSCC_OK) status = mscc_watchdog_fail_here(comm, status);
    pthread_mutex_unlock(&engine->lock);
    return status;
}
