/* Simulates 1 GiB collectives on nodes of 8 GPUs, and prints how busy they keep the network.
 *
 * Every rank has its real schedule, and its teams poll, signal and post with the kernel's own code.
 * Only time is made up, and no data moves. A rank has one NIC. It serves its connections in turn,
 * TURN_BYTES at a time, as adapters do packet by packet, and learns that a put has left one latency
 * after it has arrived. A team's step takes STEP_US, and a push to other ranks of the node also its
 * time on the sender's link.
 *
 * usage: line_rate NODES NET_GBIT LATENCY_US NODE_GBYTE (0: that link takes no time) */
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "internode/hierarchical.h"
#include "kernels/internode/pipeline.h"
#include "proxy/fifo_reader.h"

enum { PER_NODE = 8, TEAMS = 4, STEP_US = 2, STAGING_BYTES = 32 << 20 };
enum { TURN_BYTES = 32 << 10, MOST_QUEUED = 4 * MSCC_MOST_IN_FLIGHT };
#define VECTOR_BYTES (1ull << 30)

typedef struct simulated_team {
    mscc_team team;
    mscc_pipeline_shared shared;
    uint32_t stage; /* that it works on, or polls first */
    bool is_busy;
} simulated_team;

typedef struct connection {
    mscc_port_request puts[MOST_QUEUED];
    uint32_t queued, finished;
} connection;

typedef struct simulated_rank {
    mscc_nodes nodes;
    mscc_select_context context;
    mscc_net_runner runner;
    mscc_net_state state;
    mscc_fifo fifo;
    const mscc_pipeline *pipeline;
    simulated_team teams[TEAMS];
    connection *connections; /* by rail peer */
    int turn;
    bool is_sending;
    double receives_until, pushes_until;
} simulated_rank;

typedef struct event {
    double at;
    enum { STEP_ENDS, TURN_ENDS, WORD_IS_SET } kind;
    simulated_rank *rank;
    simulated_team *team;
    uint64_t word, value;
} event;

static simulated_rank *ranks;
static double net_rate, latency, node_rate, now; /* in bytes and microseconds */

/* ---- Events, in a heap ----------------------------------------------------------------------- */

static event *events;
static size_t pending, most_pending;

static void expect(event next) {
    CHECK(pending < most_pending);
    size_t at = pending++;
    for (; at != 0 && events[(at - 1) / 2].at > next.at; at = (at - 1) / 2)
        events[at] = events[(at - 1) / 2];
    events[at] = next;
}

static event take_earliest(void) {
    const event earliest = events[0], last = events[--pending];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < pending; at = child) {
        child += child + 1 < pending && events[child + 1].at < events[child].at;
        if (events[child].at >= last.at) break;
        events[at] = events[child];
    }
    events[at] = last;
    return earliest;
}

/* ---- The machines ---------------------------------------------------------------------------- */

static double occupy(double *until, double from, double duration) {
    return *until = MSCC_MAX_OF(*until, from) + duration;
}

static void set_word(double at, simulated_rank *rank, uint64_t word, uint64_t value) {
    if (word != MSCC_NO_SIGNAL) expect((event){at, WORD_IS_SET, rank, NULL, word, value});
}

static void send_next(simulated_rank *self) {
    connection *next = NULL;
    self->is_sending = false;
    for (int i = 0; i < self->nodes.rail_peers && !self->is_sending; i++) {
        next = &self->connections[self->turn = (self->turn + 1) % self->nodes.rail_peers];
        self->is_sending = next->finished < next->queued;
    }
    if (!self->is_sending) return;
    mscc_port_request *put = &next->puts[next->finished % MOST_QUEUED];
    simulated_rank *peer = &ranks[put->peer];
    const uint64_t bytes = MSCC_MIN_OF(put->bytes, (uint64_t)TURN_BYTES);
    const double arrived = occupy(&peer->receives_until, now + latency, (double)bytes / net_rate);
    expect((event){.at = now + (double)bytes / net_rate, .kind = TURN_ENDS, .rank = self});
    if ((put->bytes -= bytes) != 0) return;
    if (put->from < self->runner.layout.slots_at)
        memcpy(peer->runner.access.slots + put->to, self->runner.access.slots + put->from, bytes);
    set_word(arrived, peer, put->signal, put->value);
    set_word(arrived + latency, self, put->flush, put->value);
    next->finished++;
}

static void read_fifo(simulated_rank *self) {
    for (const mscc_port_request *put; (put = mscc_fifo_peek(&self->fifo, self->fifo.taken));
         self->fifo.taken++) {
        int peer = 0;
        while (self->pipeline->geometry.peer_rank[peer] != put->peer) peer++;
        connection *to = &self->connections[peer];
        CHECK(to->queued - to->finished < MOST_QUEUED);
        to->puts[to->queued++ % MOST_QUEUED] = *put;
    }
    if (!self->is_sending) send_next(self);
}

static double end_of_work(simulated_rank *self, const mscc_team *team, mscc_pipeline_step step) {
    if (node_rate == 0 || !mscc_pushes(step.stage)) return now + STEP_US;
    const uint32_t targets =
        self->pipeline->schedule.exchange[mscc_side_of(step.stage)].data_targets;
    const double bytes = (double)mscc_tile_of(team, step.stage).bytes *
                         __builtin_popcount(targets & ~mscc_self(team->call));
    return occupy(&self->pushes_until, now, bytes / node_rate) + STEP_US;
}

/* Each idle team goes round its stages once. */
static void poll_stages(simulated_rank *self) {
    const mscc_pipeline *pipeline = self->pipeline;
    for (simulated_team *one = self->teams; one < self->teams + pipeline->call.teams; one++) {
        for (uint32_t i = 0; i < pipeline->schedule.stages && !one->is_busy; i++) {
            one->stage = (one->stage + 1) % pipeline->schedule.stages;
            const mscc_pipeline_step step = mscc_next_step(pipeline, &one->shared, one->stage);
            one->is_busy =
                mscc_serves(&one->team, step.stage) && step.chunk < pipeline->schedule.chunks &&
                mscc_can_step(&one->team, pipeline, &one->shared, one->stage, &(mscc_blocked){0});
            CHECK(!one->team.failed);
            if (one->is_busy)
                expect((event){.at = end_of_work(self, &one->team, step),
                               .kind = STEP_ENDS,
                               .rank = self,
                               .team = one});
        }
    }
}

static void happen(event next) {
    simulated_rank *self = next.rank, *first = self, *end = self + 1;
    now = next.at;
    if (next.kind == TURN_ENDS) return send_next(self);
    if (next.kind == STEP_ENDS) {
        simulated_team *one = next.team;
        const mscc_pipeline_step step = mscc_next_step(self->pipeline, &one->shared, one->stage);
        mscc_end_step(&one->team, &one->shared, one->stage, step);
        one->is_busy = false;
        read_fifo(self);
        if (step.stage->kind != MSCC_EXCHANGE && step.stage->kind != MSCC_REDUCE_PART) {
            first = self - self->nodes.local_rank;
            end = first + PER_NODE;
        }
    } else {
        uint64_t *word = &self->runner.access.words[next.word];
        *word = MSCC_MAX_OF(*word, next.value); /* the heap keeps no order among equal times */
    }
    for (; first < end; first++) poll_stages(first);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static mscc_status start_teams(void *rank, mscc_kernel kernel, mscc_call *call) {
    static uint32_t launches;
    simulated_rank *self = rank;
    CHECK(kernel == mscc_net_pipeline);
    self->pipeline = (const mscc_pipeline *)call;
    for (uint32_t i = 0; i < call->teams; i++) {
        self->teams[i] =
            (simulated_team){.team = {.call = call,
                                      .spec = MSCC_ANY_SPEC,
                                      .index = i,
                                      .flag = 1 + launches / (uint32_t)self->nodes.size,
                                      .ll_buffer_at = MSCC_DOORBELL_BYTES}};
        mscc_begin_stages(self->pipeline, &self->teams[i].shared);
    }
    launches++;
    return MSCC_OK;
}

static bool never_helps(void *proxy, bool leaving) {
    (void)proxy, (void)leaving;
    return false;
}

/* Only the signals, the words and the headers have memory. */
static void set_up(simulated_rank *self, const uint16_t node_of[], int size) {
    OK(mscc_nodes_create(&self->nodes, node_of, size, (int)(self - ranks)));
    const int own = self->nodes.local_rank;
    char *scratch = calloc(1, MSCC_DOORBELL_BYTES + sizeof(mscc_ll_buffer));
    for (int peer = 0; peer < PER_NODE; peer++) self[peer - own].context.scratch[own] = scratch;
    self->context.topology = (mscc_topology){.fabric = MSCC_NVLINK_4, .world = PER_NODE};
    self->context.rank = own;
    self->connections = calloc((size_t)self->nodes.rail_peers, sizeof(connection));
    const mscc_net_layout layout = mscc_lay_out_net(&self->nodes, MSCC_CUDA, STAGING_BYTES);
    self->runner =
        (mscc_net_runner){.nodes = &self->nodes,
                          .context = &self->context,
                          .layout = layout,
                          .access = {.port = {&self->fifo, &self->state.port, never_helps},
                                     .state = &self->state,
                                     .slots = calloc(1, layout.slots_at),
                                     .words = calloc(layout.words, sizeof(uint64_t))},
                          .traits.most_teams = TEAMS,
                          .engine = self,
                          .launch = start_teams};
    OK(mscc_make_schedule_cache(&self->runner));
}

/* The time that the least possible traffic takes on the wire, over the time of the call. */
static double utilisation_of(mscc_operation operation, int size) {
    const bool is_vector = operation == MSCC_OP_ALL_REDUCE;
    const mscc_request request = {.operation = operation,
                                  .dtype = MSCC_BFLOAT16,
                                  .count = VECTOR_BYTES / 2 / (is_vector ? 1 : (uint64_t)size),
                                  .is_whole = true};
    const double began = now;
    for (int rank = 0; rank < size; rank++) OK(mscc_run_over_nodes(&ranks[rank].runner, &request));
    for (int rank = 0; rank < size; rank++) poll_stages(&ranks[rank]);
    while (pending != 0) happen(take_earliest());
    for (const simulated_rank *self = ranks; self < ranks + size; self++) {
        CHECK(self->state.chunks ==
              self->teams->shared.first_number + self->pipeline->schedule.chunks);
    }
    const double nodes = (double)size / PER_NODE;
    const double least = (is_vector ? 2 : 1) * (double)VECTOR_BYTES / PER_NODE * (1 - 1 / nodes);
    return least / net_rate / (now - began);
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    const int size = (int)number_argument(argv, 1) * PER_NODE;
    net_rate = (double)number_argument(argv, 2) * 1000 / 8;
    latency = (double)number_argument(argv, 3);
    node_rate = (double)number_argument(argv, 4) * 1000;
    most_pending = (size_t)size * (TEAMS + 4 * MSCC_MOST_IN_FLIGHT * MSCC_MOST_RAIL_PEERS);
    static uint16_t node_of[UINT16_MAX];
    CHECK(size <= UINT16_MAX && (ranks = calloc((size_t)size, sizeof *ranks)) &&
          (events = malloc(most_pending * sizeof *events)));
    for (int rank = 0; rank < size; rank++) node_of[rank] = (uint16_t)(rank / PER_NODE);
    for (int rank = 0; rank < size; rank++) set_up(&ranks[rank], node_of, size);
    const mscc_operation operations[] = {MSCC_OP_ALL_REDUCE, MSCC_OP_ALL_GATHER,
                                         MSCC_OP_REDUCE_SCATTER};
    for (size_t i = 0; i < MSCC_COUNT(operations); i++) {
        printf("%s %.3f\n", mscc_operation_of(operations[i])->name,
               utilisation_of(operations[i], size));
    }
    return 0;
}
