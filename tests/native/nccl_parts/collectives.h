/* The collectives, transfers and groups of nccl_calls.h. */
#pragma once

#include "nccl_parts/ranks.h"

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
