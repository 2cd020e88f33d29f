/* Two ranks use every kind of channel, and then destroy their objects in a random order. */
#pragma once

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "check.h"
#include "mscc_device.h"

enum { HALF = 600 << 10 };

static struct {
    mscc_medium medium;
    bool on_gpus; /* whose memory the host can touch */
    uint64_t seed;
    mscc_unique_id id;
} trial;

typedef struct end {
    int rank, device;
    uint64_t random; /* the same on both */
    char *data;      /* a half to send, and one to receive */
    mscc_comm *comm;
    mscc_memory *own, *peers;
    mscc_connection *connection;
    mscc_semaphore *semaphores[3];
    mscc_proxy_service *proxy;
} end;

static void barrier(const end *self) {
    OK(mscc_semaphore_signal(self->semaphores[MSCC_HOST_TO_HOST]));
    OK(mscc_semaphore_wait(self->semaphores[MSCC_HOST_TO_HOST]));
}

/* Fills a random range of the first half, once the peer is done with the last. */
static uint64_t prepare(end *self, uint32_t most, uint64_t *bytes) {
    *bytes = 1 + below(&self->random, most);
    const uint64_t at = below(&self->random, HALF - (uint32_t)*bytes);
    barrier(self);
    for (uint64_t i = at; i < at + *bytes; i++) self->data[i] = (char)(i * 7 + at + self->rank);
    return at;
}

static void inspect(const end *self, uint64_t at, uint64_t bytes) {
    for (uint64_t i = at; i < at + bytes; i++) {
        CHECK(self->data[HALF + i] == (char)(i * 7 + at + 1 - self->rank));
    }
}

static void use_connection(end *self) {
    uint64_t bytes = 0;
    const uint64_t at = prepare(self, HALF - 1, &bytes);
    OK(mscc_connection_write(self->connection, self->peers, HALF + at, self->own, at, bytes));
    barrier(self);
    inspect(self, at, bytes);
    OK(mscc_connection_flush(self->connection));
    CHECK(mscc_connection_write(self->connection, self->peers, HALF, self->own, 0, HALF + 1) ==
          MSCC_ERR_ARGUMENT);
}

/* Of two writes to the same bytes the later one counts, with no flush between them. */
static void overwrite(end *self) {
    enum { BYTES = HALF / 2 };
    barrier(self);
    memset(self->data, 1, BYTES);
    memset(self->data + BYTES, 2, BYTES);
    for (uint64_t from = 0; from < HALF; from += BYTES)
        OK(mscc_connection_write(self->connection, self->peers, HALF, self->own, from, BYTES));
    OK(mscc_connection_flush(self->connection));
    barrier(self);
    CHECK(memcmp(self->data + HALF, self->data + BYTES, BYTES) == 0);
}

static void use_port_channel(end *self) {
    uint32_t semaphore = 0, remote = 0, local = 0;
    mscc_port_channel channel;
    OK(mscc_proxy_service_create(&self->proxy));
    OK(mscc_proxy_service_start(self->proxy));
    OK(mscc_proxy_service_add_memory(self->proxy, self->peers, &remote));
    OK(mscc_proxy_service_add_memory(self->proxy, self->own, &local));
    OK(mscc_proxy_service_add_semaphore(self->proxy, self->semaphores[1], &semaphore));
    OK(mscc_port_channel_get(self->proxy, semaphore, remote, local, &channel));
    for (int round = 0; round < 3; round++) {
        uint64_t bytes = 0;
        const uint64_t at = prepare(self, HALF - 1, &bytes), first = bytes / 3;
        CHECK(mscc_port_put(&channel, HALF + at, at, first));
        CHECK(mscc_port_put_with_signal(&channel, HALF + at + first, at + first, bytes - first));
        CHECK(mscc_port_wait(&channel) && mscc_port_flush(&channel));
        inspect(self, at, bytes);
    }
}

static void use_memory_channel(end *self) {
    mscc_memory_channel channel;
    uint64_t bytes = 0;
    OK(mscc_semaphore_create(self->connection, MSCC_KERNEL_TO_KERNEL, &self->semaphores[2]));
    OK(mscc_memory_channel_get(self->semaphores[2], self->peers, self->own, NULL, &channel));
    uint64_t at = prepare(self, HALF - 1, &bytes);
    CHECK(mscc_channel_put(&channel, HALF + at, at, bytes, 0, 1));
    CHECK(mscc_channel_signal(&channel) && mscc_channel_wait(&channel));
    inspect(self, at, bytes);
    at = prepare(self, HALF - 1, &bytes);
    CHECK(mscc_channel_signal(&channel) && mscc_channel_wait(&channel));
    CHECK(mscc_channel_get(&channel, HALF + at, at, bytes, 0, 1));
    inspect(self, at, bytes);
}

static void destroy(end *self, uint32_t which) {
    if (which < 3) mscc_semaphore_destroy(self->semaphores[which]);
    if (which == 3) mscc_comm_destroy(self->comm);
    if (which == 4) mscc_memory_destroy(self->own);
    if (which == 5) mscc_memory_destroy(self->peers);
    if (which == 6) mscc_connection_destroy(self->connection);
    if (which == 7) mscc_proxy_service_destroy(self->proxy);
    if (which == 8) OK(mscc_free(self->data));
}

static void *run_end(void *argument) {
    const int rank = (int)(intptr_t)argument, peer = 1 - rank;
    end self = {.rank = rank, .device = trial.on_gpus ? rank : MSCC_CPU, .random = trial.seed};
    const mscc_comm_options options = {.struct_size = sizeof options,
                                       .rank = rank,
                                       .world_size = 2,
                                       .id = &trial.id,
                                       .timeout_ms = 60000};
    const bool has_own_port = trial.medium == MSCC_IB0 && !getenv("FI_PROVIDER");
    const mscc_medium medium = has_own_port ? MSCC_IB0 << rank : trial.medium;
    OK(mscc_comm_create(&options, &self.comm));
    OK(mscc_alloc(self.device, 2 * (size_t)HALF, (void **)&self.data));
    OK(mscc_memory_register(self.comm, self.data, 2 * (size_t)HALF, medium, &self.own));
    OK(mscc_memory_send(self.own, peer, 5));
    OK(mscc_connection_open(self.comm, peer, 5, medium, self.device, &self.connection));
    OK(mscc_memory_recv(self.comm, peer, 5, self.device, &self.peers));
    OK(mscc_connection_finish(self.connection));
    OK(mscc_semaphore_create(self.connection, MSCC_HOST_TO_HOST, &self.semaphores[0]));
    OK(mscc_semaphore_create(self.connection, MSCC_HOST_TO_KERNEL, &self.semaphores[1]));
    use_connection(&self);
    overwrite(&self);
    use_port_channel(&self);
    if (medium < MSCC_ETHERNET) use_memory_channel(&self);
    barrier(&self);
    OK(mscc_comm_check(self.comm));

    uint32_t left[] = {0, 1, 2, 3, 4, 5, 6, 7, 8};
    self.random += rank;
    for (uint32_t count = 9; count > 0; count--) {
        uint32_t *chosen = &left[below(&self.random, count)];
        destroy(&self, *chosen);
        *chosen = left[count - 1];
    }
    return NULL;
}

static int entries_of(const char *folder) {
    DIR *listing = opendir(folder);
    int count = 0;
    CHECK(listing != NULL);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

static int resources(void) {
    return entries_of("/proc/self/fd") + entries_of("/proc/self/task");
}

/* Descriptors and threads must not grow after the first round. */
static void try_channels(mscc_medium medium, bool on_gpus, uint64_t rounds) {
    int after_first = 0;
    trial.medium = medium;
    trial.on_gpus = on_gpus;
    for (trial.seed = 1; trial.seed <= rounds; trial.seed++) {
        OK(mscc_unique_id_create(&trial.id));
        on_threads(2, run_end);
        if (trial.seed == 1) after_first = resources();
    }
    for (int i = 0; i < 500 && resources() > after_first; i++) usleep(10000);
    CHECK(resources() <= after_first);
}
