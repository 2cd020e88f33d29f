/* Streams, events and graphs. A stream is a thread with a queue. A graph is a chain of what one
 * stream has captured. Streams and events are never freed. */
#include "driver.h"

typedef struct operation {
    struct operation *next;
    void (*run)(void *argument);
    size_t bytes;
    _Alignas(16) char argument[];
} operation;

typedef struct chain {
    operation *first, **end;
} chain;

typedef struct event {
    struct event *next;
    uint64_t recorded, reached;
} event;

typedef struct graph {
    chain operations, at_its_end; /* the second are users' objects */
    event *awaited[64], *recorded[64];
    int waits, records, references;
    uint64_t id;
    uintptr_t newest; /* a node is only a number */
} graph;

typedef struct stream {
    struct stream *next;
    int device;
    chain queue;
    pthread_cond_t has_work;
    graph *capture;
} stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static stream *streams, *default_streams[STAND_IN_GPUS];
static event *events;

static void unlock(const int *held) {
    (void)held;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock))) const int held = pthread_mutex_lock(&lock)

static void append(chain *to, void (*run)(void *), const void *argument, size_t bytes) {
    operation *added = malloc(sizeof *added + bytes);
    REQUIRE(added);
    *added = (operation){NULL, run, bytes};
    memcpy(added->argument, argument, bytes);
    *(to->first ? to->end : &to->first) = added;
    to->end = &added->next;
}

static void drop_first(chain *from) {
    operation *done = from->first;
    from->first = done->next;
    free(done);
}

/* ---- Streams --------------------------------------------------------------------------------- */

static void *serve(void *argument) {
    stream *self = argument;
    for (pthread_mutex_lock(&lock);; pthread_cond_broadcast(&progressed)) {
        while (!self->queue.first) pthread_cond_wait(&self->has_work, &lock);
        operation *next = self->queue.first;
        pthread_mutex_unlock(&lock);
        next->run(next->argument);
        pthread_mutex_lock(&lock);
        drop_first(&self->queue);
    }
    return NULL;
}

/* These two are under the lock. */
static stream *new_stream(void) {
    stream *made = calloc(1, sizeof *made);
    pthread_t thread;
    REQUIRE(made);
    *made = (stream){streams, own_device(), .has_work = PTHREAD_COND_INITIALIZER};
    REQUIRE(pthread_create(&thread, NULL, serve, made) == 0 && pthread_detach(thread) == 0);
    return streams = made;
}

static stream *stream_of(CUstream given) {
    if (given) return (stream *)given;
    stream **usual = &default_streams[own_device()];
    return *usual ?: (*usual = new_stream());
}

static void add_work(stream *to, void (*run)(void *), const void *argument, size_t bytes) {
    append(to->capture ? &to->capture->operations : &to->queue, run, argument, bytes);
    if (to->capture) to->capture->newest++;
    pthread_cond_signal(&to->has_work);
}

void enqueue(CUstream given, void (*run)(void *), const void *argument, size_t bytes) {
    LOCKED;
    stream *to = stream_of(given);
    REQUIRE(to->device == own_device());
    add_work(to, run, argument, bytes);
}

EXPORT(cuStreamCreateWithPriority, stream **made) {
    LOCKED;
    counts.streams++;
    *made = new_stream();
    return CUDA_SUCCESS;
}

EXPORT(cuStreamSynchronize, CUstream given) {
    LOCKED;
    const stream *self = stream_of(given);
    REQUIRE(!self->capture);
    while (self->queue.first) pthread_cond_wait(&progressed, &lock);
    return CUDA_SUCCESS;
}

EXPORT(cuCtxSynchronize, void) {
    LOCKED;
    for (const stream *each = streams; each; each = each->next) {
        while (each->device == own_device() && each->queue.first)
            pthread_cond_wait(&progressed, &lock);
    }
    return CUDA_SUCCESS;
}

/* ---- Copies ---------------------------------------------------------------------------------- */

typedef struct copy {
    char *to;
    const char *from; /* or NULL, to fill rows */
    size_t bytes, pitch, rows;
    unsigned char value;
} copy;

/* A running kernel may poll a word or two that a copy sets, and sees each whole. */
static void run_copy(void *argument) {
    const copy *self = argument;
    const bool is_words = self->bytes <= 16 && ((uintptr_t)self->to | self->bytes) % 8 == 0;
    for (size_t at = 0; self->from && is_words && at < self->bytes; at += 8) {
        uint64_t word;
        memcpy(&word, self->from + at, sizeof word);
        __atomic_store_n((uint64_t *)(self->to + at), word, __ATOMIC_RELEASE);
    }
    if (self->from && !is_words) memmove(self->to, self->from, self->bytes);
    for (size_t row = 0; row < self->rows; row++)
        memset(self->to + row * self->pitch, self->value, self->bytes);
}

EXPORT(cuMemcpyAsync, char *to, const char *from, size_t bytes, CUstream given) {
    counts.copied_bytes += bytes;
    enqueue(given, run_copy, &(copy){to, from, bytes}, sizeof(copy));
    return CUDA_SUCCESS;
}

EXPORT(cuMemsetD8Async, char *at, unsigned char value, size_t bytes, CUstream given) {
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    if (strcmp(thread, "mscc-connect") == 0 && atomic_exchange(&quirks.is_connector_slow, false)) {
        counts.slow_calls++;
        sleep(1);
        counts.slow_calls--;
    }
    enqueue(given, run_copy, &(copy){at, NULL, bytes, 0, 1, value}, sizeof(copy));
    return CUDA_SUCCESS;
}

EXPORT(cuMemsetD2D32Async, char *at, size_t pitch, unsigned value, size_t words, size_t rows,
       CUstream given) {
    REQUIRE(value == 0);
    enqueue(given, run_copy, &(copy){at, NULL, 4 * words, pitch, rows}, sizeof(copy));
    return CUDA_SUCCESS;
}

static void run_free(void *argument) {
    free(*(void **)argument);
}

EXPORT(cuMemAllocAsync, void **at, size_t bytes, CUstream given) {
    LOCKED;
    REQUIRE(!stream_of(given)->capture && (*at = malloc(bytes)));
    return CUDA_SUCCESS;
}

EXPORT(cuMemFreeAsync, void *at, CUstream given) {
    enqueue(given, run_free, (const void *)&at, sizeof at);
    return CUDA_SUCCESS;
}

/* ---- Events ---------------------------------------------------------------------------------- */

typedef struct mark {
    event *event;
    uint64_t number;
} mark;

static void reach(void *argument) {
    const mark *self = argument;
    LOCKED;
    if (self->event->reached < self->number) self->event->reached = self->number;
}

static void await(void *argument) {
    const mark *self = argument;
    LOCKED;
    while (self->event->reached < self->number) pthread_cond_wait(&progressed, &lock);
}

static void add_record(stream *to, event *self) {
    add_work(to, reach, &(mark){self, ++self->recorded}, sizeof(mark));
}

static void add_wait(stream *to, event *self) {
    add_work(to, await, &(mark){self, self->recorded}, sizeof(mark));
}

EXPORT(cuEventCreate, event **made) {
    LOCKED;
    REQUIRE(*made = calloc(1, sizeof **made));
    (*made)->next = events;
    events = *made;
    return CUDA_SUCCESS;
}

EXPORT(cuEventDestroy_v2, void) {
    return CUDA_SUCCESS;
}

EXPORT(cuEventRecord, event *self, CUstream given) {
    LOCKED;
    if (!stream_of(given)->capture) add_record(stream_of(given), self);
    return CUDA_SUCCESS;
}

EXPORT(cuEventQuery, const event *self) {
    LOCKED;
    return self->reached == self->recorded ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT(cuStreamWaitEvent, CUstream given, event *self, unsigned flags) {
    LOCKED;
    stream *to = stream_of(given);
    if (!to->capture) return add_wait(to, self), CUDA_SUCCESS;
    REQUIRE(flags == CU_EVENT_WAIT_EXTERNAL && to->capture->waits < 64);
    to->capture->awaited[to->capture->waits++] = self;
    return CUDA_SUCCESS;
}

/* ---- Graphs: an executable one is another reference ------------------------------------------ */

EXPORT(cuStreamBeginCapture_v2, stream *self) {
    static uint64_t captures;
    LOCKED;
    REQUIRE(self && !self->capture && (self->capture = calloc(1, sizeof(graph))));
    self->capture->id = ++captures;
    self->capture->references = 1;
    return CUDA_SUCCESS;
}

EXPORT(cuStreamEndCapture, stream *self, graph **made) {
    LOCKED;
    *made = self->capture;
    self->capture = NULL;
    return CUDA_SUCCESS;
}

EXPORT(cuStreamGetCaptureInfo_v2, CUstream given, CUstreamCaptureStatus *status, uint64_t *id,
       graph **captured, const uintptr_t **newest, size_t *count) {
    LOCKED;
    graph *capture = stream_of(given)->capture;
    *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (capture && id) *id = capture->id;
    if (capture && captured) *captured = capture;
    if (capture && newest) *newest = &capture->newest, *count = 1;
    return CUDA_SUCCESS;
}

EXPORT(cuGraphAddEventRecordNode, graph **node, graph *self, const void *before, size_t count,
       event *recorded) {
    (void)before, (void)count;
    REQUIRE(self->records < 64);
    self->recorded[self->records++] = recorded;
    *node = self;
    return CUDA_SUCCESS;
}

/* These three change nothing in a chain. */
EXPORT(cuGraphAddEventWaitNode, void) {
    return CUDA_SUCCESS;
}

EXPORT(cuGraphAddDependencies, void) {
    return CUDA_SUCCESS;
}

EXPORT(cuGraphRemoveDependencies, void) {
    return CUDA_SUCCESS;
}

typedef struct user_object {
    CUhostFn destroy;
    void *argument;
} user_object;

static void destroy_object(void *argument) {
    const user_object *self = argument;
    self->destroy(self->argument);
}

EXPORT(cuUserObjectCreate, user_object **made, void *argument, CUhostFn destroy) {
    REQUIRE(*made = malloc(sizeof **made));
    **made = (user_object){destroy, argument};
    return CUDA_SUCCESS;
}

EXPORT(cuGraphRetainUserObject, graph *self, user_object *moved) {
    append(&self->at_its_end, destroy_object, moved, sizeof *moved);
    free(moved);
    return CUDA_SUCCESS;
}

EXPORT(cuGraphInstantiateWithFlags, graph **executable, graph *self) {
    self->references++;
    *executable = self;
    return CUDA_SUCCESS;
}

EXPORT(cuGraphLaunch, graph *self, CUstream given) {
    LOCKED;
    stream *to = stream_of(given);
    for (int i = 0; i < self->waits; i++) add_wait(to, self->awaited[i]);
    for (const operation *each = self->operations.first; each; each = each->next)
        add_work(to, each->run, each->argument, each->bytes);
    for (int i = 0; i < self->records; i++) add_record(to, self->recorded[i]);
    return CUDA_SUCCESS;
}

EXPORT(cuGraphDestroy, graph *self) {
    if (--self->references != 0) return CUDA_SUCCESS;
    for (; self->at_its_end.first; drop_first(&self->at_its_end))
        self->at_its_end.first->run(self->at_its_end.first->argument);
    while (self->operations.first) drop_first(&self->operations);
    free(self);
    return CUDA_SUCCESS;
}

EXPORT(cuGraphExecDestroy, graph *self) {
    return stand_in_cuGraphDestroy(self);
}
