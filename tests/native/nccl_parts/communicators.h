/* What nccl_calls.h does with communicators. */
#pragma once

#include "nccl_parts/collectives.h"

static void expect_rank(const self *me, ncclComm_t comm, int rank, int size) {
    int answers[3] = {-1, -1, -1};
    ncclResult_t error = ncclInternalError;
    NCCL(ncclCommUserRank(comm, &answers[0]));
    NCCL(ncclCommCount(comm, &answers[1]));
    NCCL(ncclCommCuDevice(comm, &answers[2]));
    NCCL(ncclCommGetAsyncError(comm, &error));
    CHECK(answers[0] == rank && answers[1] == size && answers[2] == me->device);
    CHECK(error == ncclSuccess);
}

/* The start of nccl_device/host.h's ncclCommProperties_t. That header needs C++. */
typedef struct properties {
    size_t size;
    unsigned magic, version;
    int rank, ranks, device, nvml_device;
    bool has_device_api, has_multimem;
    int gin_type, lsa_teams;
    bool has_host_rma;
} properties;

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, properties *answer)
    __attribute__((weak)); /* NVIDIA's library has it from 2.29 on */

static void try_properties(const self *me) {
    properties answer;
    memset(&answer, 1, sizeof answer);
    answer.size = sizeof answer, answer.magic = 0xcafebeef, answer.version = NCCL_VERSION_CODE;
    NCCL(ncclCommQueryProperties(me->comm, &answer));
    CHECK(answer.rank == me->rank && answer.ranks == world && answer.device == me->device);
    CHECK(!answer.has_device_api && !answer.has_multimem && !answer.gin_type);
    CHECK(!answer.has_host_rma && answer.size == sizeof answer);
}

static ncclResult_t settled(ncclComm_t comm, ncclResult_t transient) {
    ncclResult_t state = transient;
    for (int i = 0; i < 20000 && state == transient; i++, usleep(1000))
        NCCL(ncclCommGetAsyncError(comm, &state));
    return state;
}

/* Ranks list the calls of two communicators in opposite orders, on one stream. */
static void try_order_across_comms(self *me, ncclComm_t pairs) {
    const bool sends = me->rank % 2 == 0;
    const size_t count = 2 * (size_t)LARGE;
    char *landing = me->out + 4 * (size_t)LARGE;
    PUT(me, me->in, ncclInt32, count, tag(me->rank, i));
    NCCL(ncclGroupStart());
    if (sends) NCCL(ncclSend(me->in, count, ncclInt32, 1, pairs, me->stream));
    NCCL(ncclAllReduce(me->in, me->out, COUNT, ncclInt32, ncclMax, me->comm, me->stream));
    if (!sends) NCCL(ncclRecv(landing, count, ncclInt32, 0, pairs, me->stream));
    NCCL(ncclGroupEnd());
    HOLDS(me, me->out, ncclInt32, COUNT, tag(world - 1, i));
    if (!sends) HOLDS(me, landing, ncclInt32, count, tag(me->rank - 1, i));
}

static void try_splits(self *me) {
    ncclComm_t halves = NULL, pairs = NULL, rest = me->comm;
    NCCL(ncclGroupStart());
    NCCL(ncclCommSplit(me->comm, me->rank % 2, -me->rank, &halves, NULL));
    NCCL(ncclCommSplit(me->comm, me->rank / 2, 0, &pairs, NULL));
    NCCL(ncclGroupEnd());
    expect_rank(me, halves, (world - 1 - me->rank) / 2, world / 2);
    expect_rank(me, pairs, me->rank % 2, 2);
    try_sum(me, halves, 2);
    try_order_across_comms(me, pairs);
    NCCL(ncclCommDestroy(halves));
    NCCL(ncclCommDestroy(pairs));

    NCCL(ncclCommSplit(me->comm, me->rank == 0 ? NCCL_SPLIT_NOCOLOR : 7, 0, &rest, NULL));
    CHECK((rest == NULL) == (me->rank == 0));
    if (rest) expect_rank(me, rest, me->rank - 1, world - 1);
    NCCL(ncclCommDestroy(rest));
}

#ifndef NCCL_SUSPEND_MEM /* the header and library of torch 2.11 are older than these */
#define NCCL_SUSPEND_MEM 1
#define LATER __attribute__((weak)) ncclResult_t
typedef enum {
    ncclStatGpuMemSuspend,
    ncclStatGpuMemSuspended,
    ncclStatGpuMemPersist,
    ncclStatGpuMemTotal
} ncclCommMemStat_t;
LATER ncclCommRevoke(ncclComm_t, int);
LATER ncclCommGetUniqueId(ncclComm_t, ncclUniqueId *);
LATER ncclCommGrow(ncclComm_t, int, const ncclUniqueId *, int, ncclComm_t *, ncclConfig_t *);
LATER ncclCommSuspend(ncclComm_t, int);
LATER ncclCommResume(ncclComm_t);
LATER ncclCommMemStats(ncclComm_t, ncclCommMemStat_t, uint64_t *);
#endif

/* The others leave rank 0 out, while a call waits for it, and then take it in as the last. */
static void try_shrinking_and_growing(self *me) {
    ncclComm_t all = NULL, rest = NULL, again = NULL;
    ncclUniqueId id = {{0}};
    int first = 0;
    NCCL(ncclCommSplit(me->comm, 0, 0, &all, NULL));
    if (me->rank != 0) {
        NCCL(ncclAllReduce(me->in, me->in, COUNT, ncclInt, ncclSum, all, me->stream));
        NCCL(ncclCommShrink(all, &first, 1, &rest, NULL, NCCL_SHRINK_ABORT));
        expect_rank(me, rest, me->rank - 1, world - 1);
        PUT(me, me->in, ncclInt32, COUNT, me->rank);
        NCCL(ncclAllReduce(me->in, me->out, COUNT, ncclInt32, ncclSum, rest, me->stream));
        HOLDS(me, me->out, ncclInt32, COUNT, world * (world - 1) / 2.0);
    }
    if (me->rank == 1) NCCL(ncclCommGetUniqueId(rest, &id));
    copy_and_wait(me->in, &id, sizeof id, me->stream);
    NCCL(ncclBcast(me->in, sizeof id, ncclInt8, 1, me->comm, me->stream));
    copy_and_wait(&id, me->in, sizeof id, me->stream);
    NCCL(
        ncclCommGrow(rest, world, me->rank <= 1 ? &id : NULL, rest ? -1 : world - 1, &again, NULL));
    expect_rank(me, again, (me->rank + world - 1) % world, world);
    try_sum(me, again, 1);
    NCCL(ncclCommAbort(all));
    NCCL(ncclCommDestroy(rest));
    NCCL(ncclCommDestroy(again));
}

static void try_revoking(self *me) {
    ncclComm_t all = NULL, halves = NULL;
    NCCL(ncclCommSplit(me->comm, 0, 0, &all, NULL));
    try_sum(me, me->comm, 1);
    if (me->rank == 0)
        NCCL(ncclAllReduce(me->in, me->in, COUNT, ncclInt, ncclSum, all, me->stream));
    NCCL(ncclCommRevoke(all, 0));
    expect_rank(me, all, me->rank, world);
    FAILS(ncclBcast(me->in, 1, ncclInt, 0, all, me->stream), ncclInvalidUsage, "revoked");
    NCCL(ncclCommSplit(all, me->rank % 2, 0, &halves, NULL));
    NCCL(ncclCommDestroy(all));
    try_sum(me, halves, 2);
    NCCL(ncclCommDestroy(halves));
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
    uint64_t value = 0;
    NCCL(ncclCommMemStats(comm, which, &value));
    return value;
}

/* A message that has been sent is still there afterwards. */
static void try_suspending(self *me) {
    const int next = (me->rank + 1) % world, previous = (me->rank + world - 1) % world;
    for (size_t round = 0; round < 2; round++) {
        PUT(me, me->in, ncclInt32, COUNT, tag(me->rank, i + round));
        NCCL(ncclSend(me->in, COUNT, ncclInt32, next, me->comm, me->stream));
        NCCL(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
        const uint64_t kept = statistic(me->comm, ncclStatGpuMemPersist);
        CHECK(statistic(me->comm, ncclStatGpuMemSuspended) == 1 && kept < 16 << 10);
        CHECK(statistic(me->comm, ncclStatGpuMemTotal) ==
              kept + statistic(me->comm, ncclStatGpuMemSuspend));
        FAILS(ncclBcast(me->in, 1, ncclInt, 0, me->comm, me->stream), ncclInvalidArgument,
              "is suspended");
        NCCL(ncclCommResume(me->comm));
        CHECK(statistic(me->comm, ncclStatGpuMemSuspended) == 0);
        NCCL(ncclRecv(me->out, COUNT, ncclInt32, previous, me->comm, me->stream));
        HOLDS(me, me->out, ncclInt32, COUNT, tag(previous, i + round));
        try_moves(me, LARGE / 4 + 1);
    }
}

static void try_other_inits(self *me) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    config.blocking = 0;
    config.commName = "eager beaver";
    CHECK(ncclCommInitRankConfig(&comm, world, ids[1], me->rank, &config) == ncclInProgress);
    NCCL(settled(comm, ncclInProgress));
    try_sum(me, comm, 1);

    /* Ranks disagree, which must reach each of them by name. */
    ncclAllReduce(me->in, me->out, me->rank == 0 ? 5 : 6, ncclFloat32, ncclSum, comm, me->stream);
    FAILS(settled(comm, ncclSuccess), ncclInvalidUsage, "eager beaver");
    CHECK(strstr(ncclGetLastError(comm), "rank 0"));
    NCCL(ncclCommAbort(comm));

    NCCL(ncclCommInitRankScalable(&comm, world, me->rank, 2, &ids[2], NULL));
    expect_rank(me, comm, me->rank, world);
    try_sum(me, comm, 1);
    try_sum(me, me->comm, 1); /* all have finished that */
    if (me->rank != 0) {
        ncclAllReduce(me->in, me->out, 1, ncclFloat32, ncclSum, comm, me->stream);
        FAILS(settled(comm, ncclSuccess), ncclRemoteError, "rank 0");
    }
    NCCL(ncclCommAbort(comm));
}

static void try_registration(self *me) {
    void *registration = NULL, *buffer = NULL;
    ncclWindow_t window = NULL;
    NCCL(ncclCommRegister(me->comm, me->in, BUFFER_BYTES, &registration));
    NCCL(ncclCommWindowRegister(me->comm, me->out, BUFFER_BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(registration && window);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0)
    NCCL(ncclWinGetUserPtr(me->comm, window, &buffer));
    CHECK(buffer == me->out);
#endif
    try_sum(me, me->comm, 1);
    NCCL(ncclCommWindowDeregister(me->comm, window));
    NCCL(ncclCommDeregister(me->comm, registration));
    FAILS(ncclCommDeregister(me->comm, registration), ncclInvalidArgument, "no such registration");
    FAILS(ncclMemFree(&buffer), ncclInvalidArgument, "is not from");
}

static void try_bad_input(self *me) {
    ncclComm_t comm = me->comm, none = me->comm;
    ncclConfig_t blank = {0};
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    FAILS(ncclBcast(me->in, 1, ncclInt, world, comm, me->stream), ncclInvalidArgument, "root");
    FAILS(ncclBcast(me->in, 1, ncclNumTypes, 0, comm, me->stream), ncclInvalidArgument, "datatype");
    FAILS(ncclBcast(me->in, 1, ncclInt, 0, (ncclComm_t)me, me->stream), ncclInvalidArgument,
          "not a communicator");
    FAILS(ncclAllReduce(me->in, me->in, 1, ncclInt, ncclMaxRedOp, comm, me->stream),
          ncclInvalidArgument, "op is");
    FAILS(ncclCommInitRank(&none, world, ids[0], world), ncclInvalidArgument, "there is no rank");
    FAILS(ncclCommInitRank(&none, world, ids[0], me->rank), ncclInvalidArgument, "has been used");
    FAILS(ncclCommInitRankConfig(&none, 1, ids[0], 0, &blank), ncclInvalidArgument, "INITIALIZER");
    FAILS(ncclCommShrink(comm, &world, 1, &none, NULL, 0), ncclInvalidArgument, "is no rank");
    FAILS(ncclCommShrink(comm, &me->rank, 1, &none, NULL, 0), ncclInvalidArgument, "the caller");
    FAILS(ncclCommGrow(comm, world, NULL, -1, &none, NULL), ncclInvalidArgument, "more than");
    FAILS(ncclCommResume(comm), ncclInvalidArgument, "not suspended");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
    CHECK(none == NULL);

    /* Nothing of a group that fails is started, so rank 0 alone may try it. */
    for (int simulates = 0; simulates < 2 && me->rank == 0; simulates++) {
        NCCL(ncclGroupStart());
        NCCL(ncclAllReduce(me->in, me->in, 3, ncclInt, ncclSum, comm, me->stream));
        if (simulates) {
            FAILS(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "does not offer");
            continue;
        }
        FAILS(ncclSend(me->in, 1, ncclInt, -2, comm, me->stream), ncclInvalidArgument, "peer");
        FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer");
    }
    try_sum(me, comm, 1);
}
