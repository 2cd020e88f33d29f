/* What the parts of nccl_calls.h share: a rank, its buffers, and their values. */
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
