/* The GPU's batches of transfers, with ranks and teams as threads: random messages between all
 * pairs, through rings that wrap all the time, with another grid on each rank. Each link moves to
 * a pair of copies at some moment of the first half.
 *
 * usage: stress_transfers SEED RANKS BATCHES */
#include "hooks.h"
#include "kernels/p2p/transfers.h"

enum { CAPACITY = 8 * MSCC_RING_UNIT, MOST_TEAMS = 4, MOST_MESSAGES = 3 };

static uint64_t seed, batches;
static int world;
static char *channels[MSCC_MAX_RANKS][MSCC_MAX_RANKS]; /* by sender and receiver */

static struct rank {
    pthread_barrier_t launch;
    mscc_batch_call batch;
    mscc_status_block status_blocks[MSCC_P2P_LINKS];
    mscc_gpu_rings gpu_rings[MSCC_P2P_LINKS];
} ranks[MSCC_MAX_RANKS];

/* A GPU's transfers ring no doorbell, so nobody would end a long sleep. */
void __wrap_mscc_futex_wait(void) { /* NOLINT(bugprone-reserved-identifier) */
    mscc_sleep(MSCC_MS / 10);
}

static uint64_t stream_of(uint64_t batch, int sender, int receiver) {
    return ((seed * 100003 + batch) * 16 + (uint64_t)sender) * 16 + (uint64_t)receiver;
}

/* Goes through the messages of one p2p link: before the batch to make them, after it to check. */
static void visit(struct rank *self, uint64_t batch, int rank, int number, bool before,
                  uint8_t *ops) {
    const bool sends = number / MSCC_MAX_RANKS == MSCC_SEND;
    const int peer = number % MSCC_MAX_RANKS, sender = sends ? rank : peer,
              receiver = sends ? peer : rank;
    uint64_t random = stream_of(batch, sender, receiver);
    const uint8_t count = (uint8_t)below(&random, MOST_MESSAGES + 1);
    if (before && count != 0) {
        self->batch.channel[self->batch.channels++] =
            (mscc_batch_link){.rings = channels[sender][receiver],
                              .status_block = &self->status_blocks[number],
                              .capacity = CAPACITY,
                              .ring_shift = (uint8_t)((sender + 3 * receiver) % 5),
                              .direction = sends ? MSCC_SEND : MSCC_RECV,
                              .gpu_rings = (uint8_t)number,
                              .first_op = *ops,
                              .ops = count};
    }
    for (uint8_t message = 0; message < count; message++) {
        mscc_p2p_op *op = &self->batch.ops[(*ops)++];
        const uint32_t bytes = below(&random, below(&random, 2) ? 70 : 12000),
                       key = below(&random, 256);
        if (before) *op = (mscc_p2p_op){calloc(1, bytes + !bytes), bytes, MSCC_UINT8, 1};
        for (uint32_t i = 0; i < bytes; i++) {
            const char value = (char)(key + i + i / 251);
            if (before && sends) op->data[i] = value;
            CHECK(before || op->data[i] == value);
        }
        if (!before) free(op->data);
    }
}

static void visit_all(struct rank *self, uint64_t batch, int rank, bool before) {
    uint8_t ops = 0;
    for (int number = 0; number < MSCC_P2P_LINKS; number++) {
        if (number % MSCC_MAX_RANKS < world) visit(self, batch, rank, number, before, &ops);
    }
}

/* Plays the connector threads, while other ranks' teams are running. */
static void upgrade(int sender, int receiver) {
    mscc_gpu_rings *ends[] = {&ranks[receiver].gpu_rings[MSCC_RECV * MSCC_MAX_RANKS + sender],
                              &ranks[sender].gpu_rings[MSCC_SEND * MSCC_MAX_RANKS + receiver]};
    void *credits = calloc(MSCC_MOST_RINGS, sizeof(mscc_ring));
    void *rings = calloc(MSCC_MOST_RINGS, sizeof(mscc_ring) + CAPACITY);
    for (int i = 0; i < 2; i++) {
        mscc_store_relaxed(&ends[i]->at[MSCC_SEND], (uint64_t)credits);
        mscc_store_relaxed(&ends[i]->at[MSCC_RECV], (uint64_t)rings);
        mscc_store_release(&ends[i]->ready, 1);
    }
}

static void *play(void *argument) {
    const int rank = (int)(intptr_t)argument / MOST_TEAMS;
    const uint32_t team = (uint32_t)(intptr_t)argument % MOST_TEAMS;
    struct rank *self = &ranks[rank];
    mscc_batch_shared shared;
    jitter_state = seed * 1000 + (uint64_t)argument;
    for (uint64_t batch = 0; batch < batches; batch++) {
        if (team == 0) {
            self->batch =
                (mscc_batch_call){.most_rings = MSCC_MOST_RINGS,
                                  .gpu_rings = self->gpu_rings,
                                  .teams = (uint8_t)(1 + below(&jitter_state, MOST_TEAMS))};
            visit_all(self, batch, rank, true);
        }
        pthread_barrier_wait(&self->launch);
        for (int peer = 0; team == MOST_TEAMS - 1 && peer < world; peer++) {
            uint64_t random = stream_of(0, rank, peer);
            if (batch == below(&random, (uint32_t)batches / 2)) upgrade(rank, peer);
        }
        if (team < self->batch.teams && self->batch.channels != 0)
            mscc_run_batch(&self->batch, &shared, team, false);
        pthread_barrier_wait(&self->launch);
        if (team == 0) visit_all(self, batch, rank, false);
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    seed = number_argument(argv, 1);
    world = (int)number_argument(argv, 2);
    batches = number_argument(argv, 3);
    for (int rank = 0; rank < world; rank++) {
        pthread_barrier_init(&ranks[rank].launch, NULL, MOST_TEAMS);
        for (int peer = 0; peer < world; peer++) {
            channels[rank][peer] = calloc(MSCC_MOST_RINGS, sizeof(mscc_ring) + CAPACITY);
        }
    }
    on_threads(world * MOST_TEAMS, play);
    for (int rank = 0; rank < world; rank++) {
        for (int number = 0; number < MSCC_P2P_LINKS; number++)
            CHECK(ranks[rank].gpu_rings[number].moved[0] == (number % MSCC_MAX_RANKS < world));
    }
    printf("%lu batches\n", batches);
    return 0;
}
