/* The channel cache between two processes, on fake_gpu.h. Rank 0 owns the memory, and plays its
 * allocator and its kernels. Rank 1 only does as it is told. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/watchdog.h"
#include "fake_gpu.h"
#include "regcache/regcache.h"

typedef enum order {
    IDLE,
    JOIN,
    DESTROY,
    LAUNCH,     /* a call that stays pending */
    AWAIT_RANK, /* and one whose kernel waits for rank 0 */
    RUN_AHEAD,  /* calls of 2 ms, each launched before the one before it ends */
    FINISH,
    EXIT
} order;

static struct {
    _Atomic order order;
    atomic_int group;
    _Atomic uint64_t budget;
    mscc_unique_id id;
} *shared;

static struct group {
    mscc_comm *comm;
    mscc_control control;
    mscc_mappings confirmed, known;
    mscc_watchdog_entry watch;
} groups[2];

#define EVENTUALLY(condition)                                                                 \
    for (const int64_t deadline = mscc_deadline_in(20000); !(condition); mscc_sleep(MSCC_MS)) \
    CHECK(mscc_now() < deadline)

/* ---- Both ranks ------------------------------------------------------------------------------ */

static void join(struct group *self) {
    const mscc_comm_options options = {
        .struct_size = sizeof options, .rank = process, .world_size = 2, .id = &shared->id};
    memset(self, 0, sizeof *self);
    self->control.mappings = &self->confirmed;
    OK(mscc_comm_create(&options, &self->comm));
    OK(mscc_cache_join(self->comm, 0, shared->budget, &self->control, &self->known));
    mscc_watchdog_watch(self->comm, &self->watch, &self->control.status_block, NULL, MSCC_CUDA,
                        MSCC_WATCHES_LOCAL_PEERS);
    OK(mscc_barrier(self->comm, NULL));
}

static void launch(void) {
    mscc_begin_launch();
    gpu->has_pending[process] = true;
    mscc_end_launch();
}

static _Atomic int64_t launched_at;

/* Catches up only when launches stop. */
static void *play_slow_gpu(void *unused) {
    for (; launched_at != 0; mscc_sleep(MSCC_MS)) {
        if (mscc_now() - launched_at > 20 * MSCC_MS) gpu->has_pending[1] = false;
    }
    return unused;
}

static void run_ahead(void) {
    pthread_t thread;
    launched_at = mscc_now();
    CHECK(pthread_create(&thread, NULL, play_slow_gpu, NULL) == 0);
    for (bool is_first = true; is_first || shared->order == IDLE; mscc_sleep(MSCC_MS)) {
        launched_at = mscc_now();
        launch();
        if (is_first) shared->order = IDLE;
        is_first = false;
    }
    launched_at = 0;
    pthread_join(thread, NULL);
}

static void obey(void) {
    for (bool awaits = false;; mscc_sleep(MSCC_MS / 4)) {
        if (awaits)
            __atomic_store_n(&groups[0].control.status_block.awaited[0], 1, __ATOMIC_RELEASE);
        const order next = shared->order;
        if (next == IDLE) continue;
        if (next == EXIT) return;
        if (next == RUN_AHEAD) {
            run_ahead();
            continue;
        }
        if (next == JOIN) join(&groups[shared->group]);
        if (next == DESTROY) mscc_comm_destroy(groups[shared->group].comm);
        if (next == LAUNCH || next == AWAIT_RANK) launch();
        if (next == FINISH) gpu->has_pending[1] = false;
        awaits = next == AWAIT_RANK;
        shared->order = IDLE;
    }
}

/* ---- Rank 0's allocator ---------------------------------------------------------------------- */

static int (*hooked_malloc)(void **data, size_t bytes), (*hooked_free)(void *data);

static int real_malloc(void **data, size_t bytes) {
    int index = 0;
    while (gpu->owned[index] != 0) index++;
    CHECK(bytes == SPAN && index < SEGMENTS);
    gpu->owned[index] = ++gpu->identities;
    *data = (void *)segment_at(index);
    return 0;
}

static int real_free(void *data) {
    CHECK(mappings_of(data) == 0);
    gpu->owned[slot_of((uint64_t)data)] = 0;
    return 0;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name
mscc_status __wrap_mscc_redirect_import(const char *library, const char *symbol, void *hook,
                                        _Atomic(void *) *original) {
    (void)library;
    const bool frees = strcmp(symbol, "cudaFree") == 0;
    *original = frees ? (void *)real_free : (void *)real_malloc;
    *(frees ? (void **)&hooked_free : (void **)&hooked_malloc) = hook;
    return MSCC_OK;
}

static char *allocate(void) {
    void *data = NULL;
    hooked_malloc(&data, SPAN);
    return data;
}

static bool is_allocated(const char *at) {
    return gpu->owned[slot_of((uint64_t)at)] != 0;
}

static void drop(const char *storage) {
    mscc_note_memory(MSCC_BUFFER_FREED, 0, storage, SPAN / 2);
}

/* ---- Rank 0's calls -------------------------------------------------------------------------- */

static void tell(order next) {
    shared->order = next;
    EVENTUALLY(shared->order == IDLE);
}

static void create(int number, uint64_t budget) {
    OK(mscc_unique_id_create(&shared->id));
    shared->group = number;
    shared->budget = budget;
    shared->order = JOIN;
    join(&groups[number]);
    EVENTUALLY(shared->order == IDLE);
}

static void destroy(int number) {
    mscc_comm_destroy(groups[number].comm);
    shared->group = number;
    tell(DESTROY);
}

typedef struct call {
    const char *at;
    uint64_t bytes; /* half a span, if 0 */
    bool captured, has_no_storage;
    int group;
    uint64_t graph;
    uint32_t ref;
} call;

static call make(call self) {
    self.bytes = self.bytes ?: SPAN / 2;
    mscc_call made = {.world = 2, .simple_sends = 2, .captured = self.captured};
    made.route[1] = (mscc_route){.send = self.at, .send_bytes = self.bytes};
    const mscc_block storage = {(void *)self.at, self.bytes};
    mscc_cache_request request = {&storage, !self.has_no_storage, .graph = self.graph ?: 1};
    mscc_begin_launch();
    for (int piece = 0; piece < 2; piece++) /* which must not count as coming again */
        mscc_cache_name_routes(groups[self.group].comm, &request, &made);
    mscc_end_launch();
    self.ref = made.route[1].send_ref;
    return self;
}

/* As kernels/protocol/peer_pointers.h. A call that goes direct must find its very memory in the
 * peer. */
static bool goes_direct(call self) {
    const mscc_mapping *confirmed = &groups[self.group].confirmed[self.ref % MSCC_CACHE_SLOTS][1];
    mscc_mapping *known = &groups[self.group].known[self.ref % MSCC_CACHE_SLOTS][1];
    launch();
    if (self.ref != 0 && __atomic_load_n(&confirmed->ref, __ATOMIC_ACQUIRE) == self.ref) {
        known->shift = __atomic_load_n(&confirmed->shift, __ATOMIC_RELAXED);
        __atomic_store_n(&known->ref, self.ref, __ATOMIC_RELAXED);
    }
    const bool direct = self.ref != 0 && __atomic_load_n(&known->ref, __ATOMIC_RELAXED) == self.ref;
    const uint64_t start = (uint64_t)self.at;
    for (uint64_t at = start / SPAN * SPAN; direct && at < start + self.bytes; at += SPAN)
        CHECK(*mapping_at(at + known->shift) == gpu->owned[slot_of(at)] && is_allocated(self.at));
    gpu->has_pending[0] = false;
    return direct;
}

static void repeat_until_direct(call self) {
    EVENTUALLY(goes_direct(make(self)));
}

static mscc_stats stats(void) {
    mscc_stats now = {.struct_size = sizeof now};
    OK(mscc_stats_get(&now));
    return now;
}

/* ---- The promises ---------------------------------------------------------------------------- */

static void only_a_storage_that_comes_again_is_exported(void) {
    char *segment = allocate();
    for (int i = 0; i < 5; i++) {
        CHECK(make((call){segment}).ref == 0);
        drop(segment);
        CHECK(make((call){segment, .has_no_storage = true}).ref == 0);
    }
    CHECK(make((call){segment}).ref == 0 && stats().mapped_bytes == 0);

    gpu->holds_mapping = true; /* a miss waits for nobody */
    const call second = make((call){segment});
    CHECK(second.ref != 0 && !goes_direct(second) && stats().hits == 0);
    gpu->holds_mapping = false;
    EVENTUALLY(goes_direct(second));
    CHECK(make((call){segment}).ref == second.ref && stats().hits != 0);
    CHECK(stats().mapped_bytes == SPAN && stats().mapped_allocations == 1);

    drop(segment);
    EVENTUALLY(stats().mapped_bytes == 0);
    CHECK(mappings_of(segment) == 0 && is_allocated(segment));
    hooked_free(segment);
}

static void memory_whose_end_we_would_not_hear_of_is_never_exported(void) {
    void *unhooked = NULL;
    real_malloc(&unhooked, SPAN);
    CHECK(make((call){unhooked, .captured = true}).ref == 0);
    CHECK(make((call){page_at(0), .captured = true}).ref == 0);
    real_free(unhooked);

    char *segment = allocate(); /* and then freed and reused behind the hook's back */
    make((call){segment});
    real_free(segment);
    real_malloc(&unhooked, SPAN);
    CHECK(unhooked == segment && make((call){segment, .captured = true}).ref == 0);
    real_free(unhooked);
}

static void a_free_returns_the_memory_and_a_graph_does_not_take_its_successor_for_it(void) {
    char *segment = allocate();
    const call graph = make((call){segment, .captured = true, .has_no_storage = true});
    EVENTUALLY(goes_direct(graph));
    hooked_free(segment);
    CHECK(!is_allocated(segment) && stats().mapped_bytes == 0);
    CHECK(allocate() == segment && !goes_direct(graph));
    hooked_free(segment);
}

static void a_segment_stays_mapped_until_its_last_long_lived_buffer_goes(void) {
    char *segment = allocate(), *other = segment + SPAN / 2;
    mscc_note_memory(MSCC_BUFFER_REGISTERED, 0, other, SPAN / 2);
    const call registered = make((call){other, .has_no_storage = true});
    const call graph = make((call){segment, .captured = true});
    EVENTUALLY(goes_direct(registered));
    drop(other);
    CHECK(goes_direct(graph));
    mscc_note_memory(MSCC_SEGMENT_UNUSED, 0, segment, SPAN);
    EVENTUALLY(mappings_of(segment) == 0);
    CHECK(!goes_direct(graph));
    hooked_free(segment);
}

static void a_graph_keeps_memory_mapped_for_as_long_as_it_exists(void) {
    char *segment = allocate();
    make((call){segment, .captured = true, .has_no_storage = true, .graph = 2});
    const call last = make((call){segment, .captured = true, .has_no_storage = true, .graph = 3});
    mscc_cache_on_graph_end((void *)2);
    EVENTUALLY(goes_direct(last));
    mscc_cache_on_graph_end((void *)3);
    EVENTUALLY(mappings_of(segment) == 0);

    for (int i = 0; i < 3; i++) { /* in a pool, only what has been captured stays in use */
        CHECK(make((call){segment}).ref == 0);
        mscc_note_memory(MSCC_BUFFER_FREED_INTO_POOL, 0, segment, SPAN / 2);
    }
    const call pooled = make((call){segment, .captured = true});
    mscc_note_memory(MSCC_BUFFER_FREED_INTO_POOL, 0, segment, SPAN / 2);
    EVENTUALLY(goes_direct(pooled));
    hooked_free(segment);
}

static void a_graph_whose_replays_we_cannot_see_gets_no_such_mapping(void) {
    char *segment = allocate();
    repeat_until_direct((call){segment});
    groups[0].comm->settings.order_graphs = false;
    CHECK(make((call){segment, .captured = true}).ref == 0);
    groups[0].comm->settings.order_graphs = true;
    hooked_free(segment);
}

static void a_drop_waits_for_the_calls_that_may_use_the_mapping(void) {
    char *segment = allocate();
    repeat_until_direct((call){segment});
    launch();
    drop(segment);
    mscc_sleep(100 * MSCC_MS);
    CHECK(mappings_of(segment) == 1);
    gpu->has_pending[0] = false;
    EVENTUALLY(mappings_of(segment) == 0);
    hooked_free(segment);
}

static void *finish_soon(void *unused) {
    mscc_sleep(200 * MSCC_MS);
    gpu->has_pending[0] = false;
    tell(FINISH);
    return unused;
}

static void a_free_waits_for_a_peer_that_is_only_busy(void) {
    char *segment = allocate();
    repeat_until_direct((call){segment});
    tell(LAUNCH);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, finish_soon, NULL) == 0);
    hooked_free(segment);
    CHECK(!is_allocated(segment));
    pthread_join(thread, NULL);
}

static void a_free_waits_for_the_call_that_the_peer_is_waiting_for(void) {
    char *segment = allocate();
    repeat_until_direct((call){segment});
    tell(AWAIT_RANK);
    drop(segment);
    launch();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, finish_soon, NULL) == 0);
    hooked_free(segment);
    CHECK(!is_allocated(segment));
    pthread_join(thread, NULL);
}

static void a_free_is_deferred_while_the_peer_waits_for_us(void) {
    char *segments[] = {allocate(), allocate()};
    for (int i = 0; i < 2; i++) repeat_until_direct((call){segments[i]});
    tell(AWAIT_RANK);
    for (int i = 0; i < 2; i++) hooked_free(segments[i]);
    CHECK(is_allocated(segments[0]) && is_allocated(segments[1]));
    CHECK(stats().mapped_bytes == 2ull * SPAN);
    tell(FINISH);
    EVENTUALLY(!is_allocated(segments[0]) && !is_allocated(segments[1]));
}

static void a_peer_that_always_has_a_call_pending_closes_all_the_same(void) {
    char *segment = allocate();
    repeat_until_direct((call){segment});
    tell(RUN_AHEAD);
    drop(segment);
    EVENTUALLY(mappings_of(segment) == 0);
    tell(FINISH);
    hooked_free(segment);
}

static void buffers_that_keep_going_soon_are_exported_ever_less(void) {
    char *segment = allocate();
    int exported = 0;
    for (int i = 0; i < 20; i++) {
        make((call){segment});
        exported += make((call){segment}).ref != 0;
        drop(segment);
    }
    CHECK(exported == 4);
    repeat_until_direct((call){segment});
    hooked_free(segment);
}

static void pages_come_back_at_once_even_while_the_peer_waits_for_us(void) {
    grow(0, 12);
    const call wide = {page_at(2) + 100, 9ull * SPAN};
    CHECK(make(wide).ref == 0 && stats().mapped_bytes == 0);
    repeat_until_direct(wide);
    CHECK(stats().mapped_bytes == 10ull * SPAN);
    const call stays = make((call){page_at(0), 3ull * SPAN, true});
    const call goes = make((call){page_at(8), 2ull * SPAN, true});
    EVENTUALLY(goes_direct(stays) && goes_direct(goes));

    tell(AWAIT_RANK);
    shrink(9, 3);
    CHECK(mappings_of(page_at(9)) == 0 && stats().mapped_bytes == 9ull * SPAN);
    grow(9, 5);
    CHECK(goes_direct(stays) && !goes_direct(goes) && !goes_direct(make(wide)));
    repeat_until_direct(wide);
    shrink(0, 14);
    CHECK(stats().mapped_bytes == 0 && mappings_of(page_at(0)) == 0);
    tell(FINISH);
}

static void a_failed_group_does_not_leave_anothers_graph_with_old_pages(void) {
    grow(0, 3);
    create(1, UINT64_MAX);
    repeat_until_direct((call){page_at(0), .group = 1});
    const call graph = make((call){page_at(1), .captured = true});
    EVENTUALLY(goes_direct(graph));
    mscc_comm_abort(groups[1].comm);
    launch();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, finish_soon, NULL) == 0);
    shrink(0, 1);
    shrink(1, 1);
    grow(1, 1);
    CHECK(!goes_direct(graph));
    pthread_join(thread, NULL);
    destroy(1);
    shrink(1, 2);
}

static void what_a_peer_cannot_map_is_not_asked_for_at_every_call(void) {
    char *segment = allocate();
    const int opened = gpu->opened;
    gpu->refuses_mapping = true;
    make((call){segment, .captured = true});
    EVENTUALLY(gpu->opened == opened + 1);
    for (int i = 0; i < 20; i++, mscc_sleep(MSCC_MS)) CHECK(!goes_direct(make((call){segment})));
    CHECK(gpu->opened == opened + 1);
    gpu->refuses_mapping = false;
    hooked_free(segment);
}

static void groups_share_mappings_and_each_keeps_to_its_budget(void) {
    char *first = allocate(), *second = allocate();
    create(1, SPAN);
    repeat_until_direct((call){first, .group = 1});
    CHECK(make((call){second, .captured = true, .group = 1}).ref == 0);
    repeat_until_direct((call){first});
    CHECK(mappings_of(first) == 1);
    destroy(1);
    CHECK(goes_direct(make((call){first})));
    hooked_free(first);
    hooked_free(second);
}

static void the_last_group_takes_the_mappings_with_it(void) {
    char *segment = allocate();
    grow(0, 1);
    repeat_until_direct((call){segment});
    repeat_until_direct((call){page_at(0)});
    mscc_comm_destroy(groups[0].comm);
    CHECK(stats().mapped_bytes == 0 && mappings_of(segment) + mappings_of(page_at(0)) == 0);
    shared->group = 0;
    tell(DESTROY);
    hooked_free(segment);
    shrink(0, 1);
}

/* ---- All of it at random, with frees that overtake the requests to map ----------------------- */

static bool is_all_allocated(call self) {
    for (uint64_t at = 0; at < self.bytes; at += SPAN) {
        if (!is_allocated(self.at + at)) return false;
    }
    return true;
}

static void stress(int steps) {
    char *segments[4] = {allocate(), allocate(), allocate(), allocate()};
    call graphs[8] = {0};
    uint64_t seed = 1;
    int direct = 0;
    for (int step = 0; step < steps; step++) {
        char **segment = &segments[below(&seed, 4)];
        const int page = (int)below(&seed, 8), what = (int)below(&seed, 100);
        call *graph = &graphs[below(&seed, 8)];
        call next =
            below(&seed, 2) ? (call){*segment, SPAN / 2} : (call){page_at(page), 2ull * SPAN};
        if (what < 3) {
            hooked_free(*segment);
            *segment = allocate();
        } else if (what < 6) {
            drop(*segment);
        } else if (what < 9 && is_allocated(page_at(page))) {
            shrink(page, 1);
        } else if (what < 30 && !is_allocated(page_at(page))) {
            grow(page, 1);
        } else if (what < 50) {
            direct += graph->at && is_all_allocated(*graph) && goes_direct(*graph);
        } else if (is_all_allocated(next)) {
            next.captured = what < 55;
            next = make(next);
            if (next.captured) *graph = next;
            direct += goes_direct(next);
        }
        if (step % 16 == 0) mscc_sleep(MSCC_MS / 4);
    }
    CHECK(direct > steps / 50);
    for (int i = 0; i < 4; i++) hooked_free(segments[i]);
    shrink(0, PAGES);
    EVENTUALLY(stats().mapped_bytes == 0);
    for (int mirror = 0; mirror < MIRRORS; mirror++) EVENTUALLY(!gpu->is_mirror_taken[mirror]);
}

static void lead(void) {
    OK(mscc_hook_allocator(NULL));
    create(0, UINT64_MAX);
    only_a_storage_that_comes_again_is_exported();
    memory_whose_end_we_would_not_hear_of_is_never_exported();
    a_free_returns_the_memory_and_a_graph_does_not_take_its_successor_for_it();
    a_segment_stays_mapped_until_its_last_long_lived_buffer_goes();
    a_graph_keeps_memory_mapped_for_as_long_as_it_exists();
    a_graph_whose_replays_we_cannot_see_gets_no_such_mapping();
    a_drop_waits_for_the_calls_that_may_use_the_mapping();
    a_free_waits_for_the_call_that_the_peer_is_waiting_for();
    a_free_waits_for_a_peer_that_is_only_busy();
    a_free_is_deferred_while_the_peer_waits_for_us();
    a_peer_that_always_has_a_call_pending_closes_all_the_same();
    buffers_that_keep_going_soon_are_exported_ever_less();
    pages_come_back_at_once_even_while_the_peer_waits_for_us();
    what_a_peer_cannot_map_is_not_asked_for_at_every_call();
    a_failed_group_does_not_leave_anothers_graph_with_old_pages();
    groups_share_mappings_and_each_keeps_to_its_budget();
    stress(10000);
    the_last_group_takes_the_mappings_with_it();
    shared->order = EXIT;
}

int main(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    use_fake_gpu();
    gpu->is_strict = true;
    const pid_t peer = fork();
    if (peer == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        process = 1;
        obey();
        return 0;
    }
    lead();
    int status = -1;
    CHECK(waitpid(peer, &status, 0) == peer && status == 0);
    puts("passed");
    return 0;
}
