/* An NCCL program, compiled against NVIDIA's own header, that checks what each call does. Whoever
 * includes this says what a GPU and a rank are. */
#pragma once

#include <nccl.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

static int use_gpu(int rank); /* returns its ordinal */
static cudaStream_t new_stream(void);
static void copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream);
static void delay(cudaStream_t stream, void *to, const void *from, size_t bytes); /* a late copy */

#define NCCL(call) CHECK((call) == ncclSuccess)
#define FAILS(call, result, words) \
    CHECK((call) == (result) && strstr(ncclGetLastError(NULL), words) != NULL)

enum { MOST_RANKS = 4, COUNT = 1003, LARGE = 1 << 20, BUFFER_BYTES = 4 * MOST_RANKS * LARGE };

static int world;
static ncclUniqueId ids[8];

typedef struct self {
    int rank, device;
    ncclComm_t comm;
    cudaStream_t stream;
    char *in, *out, *host;
} self;

/* ---- Values ---------------------------------------------------------------------------------- */

static const struct {
    int bytes, exponent_bits;
} formats[] = {
    [ncclInt8] = {1},        [ncclUint8] = {1},         [ncclInt32] = {4},
    [ncclUint32] = {4},      [ncclInt64] = {8},         [ncclUint64] = {8},
    [ncclFloat16] = {2, 5},  [ncclFloat32] = {4, 8},    [ncclFloat64] = {8, 11},
    [ncclBfloat16] = {2, 8}, [ncclFloat8e4m3] = {1, 4}, [ncclFloat8e5m2] = {1, 5},
};

/* For values from 1 on that the format holds exactly. Integers are cut short. */
static uint64_t bits_of(ncclDataType_t dtype, double value) {
    const int exponent_bits = formats[dtype].exponent_bits;
    const int fraction_bits = 8 * formats[dtype].bytes - 1 - exponent_bits;
    if (exponent_bits == 0) return (uint64_t)value;
    uint64_t exponent = (1u << (exponent_bits - 1)) - 1;
    while (value >= 2) {
        value /= 2;
        exponent++;
    }
    return exponent << fraction_bits | (uint64_t)((value - 1) * (double)(1ull << fraction_bits));
}

/* What a rank has at an index: 1 or 2 for reductions, and a number of its own for moves. */
static double small(int rank, size_t i) {
    return 1 + (double)((i * 2654435761u >> 7) >> rank & 1);
}

static double tag(int rank, size_t i) {
    return (double)(1 + i * MOST_RANKS + (size_t)rank);
}

#define PUT(me, to, dtype, count, value)                                               \
    do {                                                                               \
        const size_t width = (size_t)formats[dtype].bytes;                             \
        for (size_t i = 0; i < (count); i++)                                           \
            memcpy((me)->host + i * width, &(uint64_t){bits_of(dtype, value)}, width); \
        copy_and_wait(to, (me)->host, (count) * width, (me)->stream);                  \
    } while (0)

#define HOLDS(me, at, dtype, count, value)                                                     \
    do {                                                                                       \
        const size_t width = (size_t)formats[dtype].bytes;                                     \
        copy_and_wait((me)->host, at, (count) * width, (me)->stream);                          \
        for (size_t i = 0; i < (count); i++)                                                   \
            CHECK(!memcmp((me)->host + i * width, &(uint64_t){bits_of(dtype, value)}, width)); \
    } while (0)

/* An op of the program's own doubles each input. */
static double reduced(ncclRedOp_t op, size_t i) {
    double sum = 0, product = 1;
    for (int rank = 0; rank < world; rank++) sum += small(rank, i), product *= small(rank, i);
    const double by_op[] = {[ncclSum] = sum,
                            [ncclProd] = product,
                            [ncclMax] = sum > world ? 2 : 1,
                            [ncclMin] = sum < 2 * world ? 1 : 2,
                            [ncclAvg] = sum / world};
    return op < ncclNumOps ? by_op[op] : 2 * sum;
}

/* ---- Collectives ----------------------------------------------------------------------------- */

static void try_reduction(self *me, ncclDataType_t dtype, ncclRedOp_t op) {
    const int root = (int)dtype % world;
    const size_t all = (size_t)world * COUNT, own = (size_t)me->rank * COUNT;
    PUT(me, me->in, dtype, all, small(me->rank, i));
    NCCL(ncclReduceScatter(me->in, me->out, COUNT, dtype, op, me->comm, me->stream));
    HOLDS(me, me->out, dtype, COUNT, reduced(op, own + i));
    NCCL(ncclReduce(me->in, me->rank == root ? me->out : NULL, all, dtype, op, root, me->comm,
                    me->stream));
    if (me->rank == root) HOLDS(me, me->out, dtype, all, reduced(op, i));
    NCCL(ncclAllReduce(me->in, me->in, all, dtype, op, me->comm, me->stream));
    HOLDS(me, me->in, dtype, all, reduced(op, i));
}

static void try_reductions(self *me) {
    char *on_gpu = me->out + BUFFER_BYTES - 8;
    for (ncclDataType_t dtype = 0; dtype < ncclNumTypes; dtype++) {
        for (ncclRedOp_t op = 0; op < ncclNumOps; op++) try_reduction(me, dtype, op);
        uint64_t two = bits_of(dtype, 2);
        ncclRedOp_t now, later;
        NCCL(ncclRedOpCreatePreMulSum(&now, &two, dtype, ncclScalarHostImmediate, me->comm));
        NCCL(ncclRedOpCreatePreMulSum(&later, on_gpu, dtype, ncclScalarDevice, me->comm));
        memset(&two, 0, sizeof two);
        PUT(me, on_gpu, dtype, 1, 2);
        try_reduction(me, dtype, now);
        try_reduction(me, dtype, later);
        NCCL(ncclRedOpDestroy(now, me->comm));
        NCCL(ncclRedOpDestroy(later, me->comm));
    }
}

/* Each rank has a factor of its own, which no double holds, and destroys its op in the group. */
static void try_wide_factors(self *me) {
    int64_t factor = -(1ll << 55) - me->rank, sum = 0;
    ncclRedOp_t op;
    PUT(me, me->in, ncclInt64, 1, 3);
    NCCL(ncclGroupStart());
    NCCL(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt64, ncclScalarHostImmediate, me->comm));
    NCCL(ncclAllReduce(me->in, me->out, 1, ncclInt64, op, me->comm, me->stream));
    NCCL(ncclRedOpDestroy(op, me->comm));
    NCCL(ncclGroupEnd());
    copy_and_wait(&sum, me->out, sizeof sum, me->stream);
    CHECK(sum == 3 * (-(1ll << 55) * world - world * (world - 1) / 2));
}

/* NCCL adds integers in their own type, which wraps, and divides afterwards. */
static void try_wrapping_average(self *me) {
    const int8_t own[2] = {100, (int8_t)(me->rank == 0 ? -7 : 0)};
    int8_t mean[2];
    copy_and_wait(me->in, own, sizeof own, me->stream);
    NCCL(ncclAllReduce(me->in, me->out, 2, ncclInt8, ncclAvg, me->comm, me->stream));
    copy_and_wait(mean, me->out, sizeof mean, me->stream);
    CHECK(mean[0] == (int8_t)(100 * world) / world && mean[1] == -7 / world);
}

/* Outputs that overlap their inputs, though not in the way that NCCL calls "in place". */
static void try_overlaps(self *me) {
    const size_t all = (size_t)world * COUNT;
    PUT(me, me->in, ncclInt32, COUNT, tag(me->rank, i));
    NCCL(ncclAllGather(me->in, me->in, COUNT, ncclInt32, me->comm, me->stream));
    HOLDS(me, me->in, ncclInt32, all, tag((int)(i / COUNT), i % COUNT));
    PUT(me, me->in, ncclInt32, all, tag(me->rank, i));
    NCCL(ncclReduceScatter(me->in, me->in + 4, COUNT, ncclInt32, ncclMin, me->comm, me->stream));
    HOLDS(me, me->in + 4, ncclInt32, COUNT, tag(0, (size_t)me->rank * COUNT + i));
}

static void try_moves(self *me, size_t count) {
    const int rank = me->rank, root = world - 1;
    const size_t all = (size_t)world * count, own = (size_t)rank * count;
    PUT(me, me->in, ncclInt32, all, tag(rank, i));
    NCCL(ncclAllGather(me->in, me->out, count, ncclInt32, me->comm, me->stream));
    HOLDS(me, me->out, ncclInt32, all, tag((int)(i / count), i % count));
    NCCL(ncclAlltoAll(me->in, me->out, count, ncclInt32, me->comm, me->stream));
    HOLDS(me, me->out, ncclInt32, all, tag((int)(i / count), own + i % count));
    NCCL(ncclScatter(rank == root ? me->in : NULL, me->out, count, ncclInt32, root, me->comm,
                     me->stream));
    HOLDS(me, me->out, ncclInt32, count, tag(root, own + i));
    NCCL(ncclGather(me->in, rank == root ? me->out : NULL, count, ncclInt32, root, me->comm,
                    me->stream));
    if (rank == root) HOLDS(me, me->out, ncclInt32, all, tag((int)(i / count), i % count));
    NCCL(ncclBroadcast(me->in, me->out, count, ncclInt32, 0, me->comm, me->stream));
    HOLDS(me, me->out, ncclInt32, count, tag(0, i));
    NCCL(ncclAlltoAll(me->in, me->in, count, ncclInt32, me->comm, me->stream));
    HOLDS(me, me->in, ncclInt32, all, tag((int)(i / count), own + i % count));
    NCCL(ncclBcast(me->in, count, ncclInt32, root, me->comm, me->stream));
    HOLDS(me, me->in, ncclInt32, count, tag(0, (size_t)root * count + i));
}

/* Checks `comm`, whose ranks are those of the world that leave `own` when divided by `parts`. */
static void try_sum(self *me, ncclComm_t comm, int parts) {
    double sum = 0;
    for (int rank = me->rank % parts; rank < world; rank += parts) sum += tag(rank, 0);
    PUT(me, me->in, ncclFloat32, COUNT, tag(me->rank, 0));
    NCCL(ncclAllReduce(me->in, me->out, COUNT, ncclFloat32, ncclSum, comm, me->stream));
    HOLDS(me, me->out, ncclFloat32, COUNT, sum);
}

static void try_empty_collectives(self *me) {
    if (me->rank == 0) {
        NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat32, ncclSum, me->comm, me->stream));
        NCCL(ncclBroadcast(me->in, me->out, 0, ncclInt8, 1, me->comm, me->stream));
    }
    try_sum(me, me->comm, 1);
}

/* ---- Transfers and groups -------------------------------------------------------------------- */

static void try_transfers(self *me) {
    const int rank = me->rank, next = (rank + 1) % world, previous = (rank + world - 1) % world;
    const size_t longer_than_a_buffer = 2 * LARGE + 1;
    PUT(me, me->in, ncclInt32, longer_than_a_buffer, tag(rank, i));
    NCCL(ncclSend(me->in, COUNT, ncclInt32, next, me->comm, me->stream));
    NCCL(ncclRecv(me->out, COUNT, ncclInt32, previous, me->comm, me->stream));
    HOLDS(me, me->out, ncclInt32, COUNT, tag(previous, i));

    NCCL(ncclGroupStart());
    for (int peer = 0; peer < world; peer++) {
        const size_t at = 4 * (size_t)peer * COUNT;
        NCCL(ncclGroupStart());
        NCCL(ncclRecv(me->out + at, COUNT, ncclInt32, peer, me->comm, me->stream));
        NCCL(ncclSend(me->in + at, COUNT, ncclInt32, peer, me->comm, me->stream));
        NCCL(ncclGroupEnd());
    }
    NCCL(ncclGroupEnd());
    HOLDS(me, me->out, ncclInt32, (size_t)world * COUNT,
          tag((int)(i / COUNT), (size_t)rank * COUNT + i % COUNT));

    NCCL(ncclGroupStart());
    NCCL(ncclRecv(me->in, longer_than_a_buffer, ncclInt32, previous, me->comm, me->stream));
    NCCL(ncclSend(me->in, longer_than_a_buffer, ncclInt32, next, me->comm, me->stream));
    NCCL(ncclGroupEnd());
    HOLDS(me, me->in, ncclInt32, longer_than_a_buffer, tag(previous, i));
}

/* Ranks list a transfer and a collective in different orders, and on two streams. */
static void try_mixed_group(self *me) {
    const int partner = me->rank ^ 1;
    const cudaStream_t other = new_stream(), own = me->stream;
    char *late = me->in + LARGE, *sum = me->out + LARGE;
    PUT(me, me->in, ncclInt32, COUNT, tag(me->rank, i));
    PUT(me, late, ncclInt32, COUNT, 1);
    delay(other, late, me->in, 4 * (size_t)COUNT);
    NCCL(ncclGroupStart());
    if (me->rank % 2) NCCL(ncclRecv(me->out, COUNT, ncclInt32, partner, me->comm, own));
    NCCL(ncclAllReduce(late, sum, COUNT, ncclInt32, ncclMax, me->comm, other));
    if (me->rank % 2 == 0) NCCL(ncclSend(me->in, COUNT, ncclInt32, partner, me->comm, own));
    NCCL(ncclGroupEnd());
    me->stream = other;
    HOLDS(me, sum, ncclInt32, COUNT, tag(world - 1, i));
    me->stream = own;
    if (me->rank % 2) HOLDS(me, me->out, ncclInt32, COUNT, tag(partner, i));
}

/* An uneven all-gather and reduce-scatter as vLLM makes them: a call for each rank and tensor. */
static void try_uneven_groups(self *me, size_t unit, size_t tensors) {
    const size_t calls = tensors * (size_t)world, place = unit * 3;
    for (int reduces = 0; reduces < 2; reduces++) {
        PUT(me, me->in, ncclInt32, calls * place, reduces ? (int)i % 100 : tag(me->rank, i));
        NCCL(ncclGroupStart());
        for (size_t call = 0; call < calls; call++) {
            const size_t count = unit * (1 + call % 3), at = 4 * call * place;
            const int root = (int)call % world;
            NCCL(reduces ? ncclReduce(me->in + at, me->out + at, count, ncclInt32, ncclSum, root,
                                      me->comm, me->stream)
                         : ncclBroadcast(me->in + at, me->out + at, count, ncclInt32, root,
                                         me->comm, me->stream));
        }
        NCCL(ncclGroupEnd());
        for (size_t call = 0; call < calls; call++) {
            const size_t first = call * place;
            const int root = (int)call % world;
            if (reduces && root != me->rank) continue;
            HOLDS(me, me->out + 4 * first, ncclInt32, unit * (1 + call % 3),
                  reduces ? world * (int)((first + i) % 100) : tag(root, first + i));
        }
    }
}

/* ---- Communicators --------------------------------------------------------------------------- */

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

/* ---- The program ----------------------------------------------------------------------------- */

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
