/* An NCCL program, compiled against NVIDIA's own header, that checks what each call does. Whoever
 * includes this says what a GPU and a rank are. */
#pragma once

#include "nccl_parts/communicators.h"

static self prepare(int rank) {
    self me = {.rank = rank, .device = use_gpu(rank), .host = malloc(BUFFER_BYTES)};
    me.stream = new_stream();
    NCCL(ncclMemAlloc((void **)&me.in, BUFFER_BYTES));
    NCCL(ncclMemAlloc((void **)&me.out, BUFFER_BYTES));
    return me;
}

static void clean_up(self *me) {
    NCCL(ncclMemFree(me->in));
    NCCL(ncclMemFree(me->out));
    free(me->host);
}

/* Before the ranks start. */
static void begin(char **argv) {
    int version = 0;
    world = (int)number_argument(argv, 1);
    CHECK(world == 2 || world == 4); /* whose means every format holds */
    NCCL(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION(2, 32, 0));
    CHECK(strcmp(ncclGetErrorString(ncclSuccess), "no error") == 0);
    CHECK(strstr(ncclGetErrorString(ncclInvalidUsage), "invalid usage"));
    for (size_t i = 0; i < sizeof ids / sizeof *ids; i++) NCCL(ncclGetUniqueId(&ids[i]));
}

static void *run_rank(void *argument) {
    self me = prepare((int)(intptr_t)argument);
    NCCL(ncclCommInitRank(&me.comm, world, ids[0], me.rank));
    expect_rank(&me, me.comm, me.rank, world);
    try_reductions(&me);
    try_wide_factors(&me);
    try_wrapping_average(&me);
    try_overlaps(&me);
    try_empty_collectives(&me);
    try_properties(&me);
    try_moves(&me, COUNT);
    try_moves(&me, LARGE / 4 + 1);
    try_transfers(&me);
    try_mixed_group(&me);
    try_uneven_groups(&me, 5, 70);
    try_uneven_groups(&me, LARGE / 12 / (size_t)world, 2);
    try_splits(&me);
    try_shrinking_and_growing(&me);
    try_revoking(&me);
    try_suspending(&me);
    try_other_inits(&me);
    try_registration(&me);
    try_bad_input(&me);
    NCCL(ncclCommFinalize(me.comm));
    FAILS(ncclBcast(me.in, 1, ncclInt, 0, me.comm, me.stream), ncclInvalidUsage, "finalized");
    NCCL(ncclCommDestroy(me.comm));
    FAILS(ncclCommDestroy(me.comm), ncclInvalidArgument, "has been destroyed");
    clean_up(&me);
    return NULL;
}

/* One thread has all ranks, made in both ways. `sum` makes them all-reduce `in` to `out`. */
static void run_in_one_thread(void (*sum)(self ranks[])) {
    self ranks[MOST_RANKS];
    ncclComm_t comms[MOST_RANKS];
    int devices[MOST_RANKS];
    for (int rank = 0; rank < world; rank++) devices[rank] = (ranks[rank] = prepare(rank)).device;
    for (int at_once = 0; at_once < 2; at_once++) {
        NCCL(at_once ? ncclCommInitAll(comms, world, devices) : ncclGroupStart());
        for (int rank = 0; rank < world && !at_once; rank++) {
            use_gpu(rank);
            NCCL(ncclCommInitRank(&comms[rank], world, ids[4], rank));
        }
        if (!at_once) NCCL(ncclGroupEnd());
        for (self *me = ranks; me < ranks + world; me++) {
            expect_rank(me, me->comm = comms[me->rank], me->rank, world);
            PUT(me, me->in, ncclFloat32, LARGE, small(me->rank, i + (size_t)at_once));
        }
        for (int again = 0; again < 3; again++) sum(ranks);
        for (self *me = ranks; me < ranks + world; me++)
            HOLDS(me, me->out, ncclFloat32, LARGE, reduced(ncclSum, i + (size_t)at_once));
        NCCL(ncclGroupStart());
        for (int rank = 0; rank < world; rank++) NCCL(ncclCommFinalize(comms[rank]));
        NCCL(ncclGroupEnd());
        for (int rank = 0; rank < world; rank++) NCCL(ncclCommDestroy(comms[rank]));
    }
    for (int rank = 0; rank < world; rank++) clean_up(&ranks[rank]);
}

static ncclResult_t add_up(const self *me) {
    return ncclAllReduce(me->in, me->out, LARGE, ncclFloat32, ncclSum, me->comm, me->stream);
}
