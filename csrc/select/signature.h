/* The operations, and how a call's signature is packed. */
#pragma once

#include "kernels/args/semaphore.h"

typedef enum mscc_operation {
    MSCC_OP_BARRIER,
    MSCC_OP_ALL_REDUCE,
    MSCC_OP_REDUCE,
    MSCC_OP_BROADCAST,
    MSCC_OP_REDUCE_SCATTER,
    MSCC_OP_ALL_GATHER,
    MSCC_OP_GATHER,
    MSCC_OP_SCATTER,
    MSCC_OP_ALL_TO_ALL,
    MSCC_OP_SEND,
    MSCC_OP_RECV,
    MSCC_OP_CREATE, /* of a communicator; only flight recorders have it */
    /* Those of csrc/fused/, whose signatures come from mscc_fused_signature. */
    MSCC_OP_ALL_REDUCE_NORM,
    MSCC_OP_REDUCE_SCATTER_NORM,
    MSCC_OP_USERS_KERNEL,
    MSCC_OP_GROUP,
    /* Those of csrc/moe/: see mscc_moe_signature. */
    MSCC_OP_DISPATCH,
    MSCC_OP_COMBINE,
} mscc_operation;

typedef struct mscc_operation_info {
    const char *name;
    bool reduces, rooted;
} mscc_operation_info;

/* Accepts any number, a peer's too. */
const mscc_operation_info *mscc_operation_of(unsigned operation);

enum {
    MSCC_KIND_UNEVEN = 0x80, /* beside the operation: the count differs from pair to pair */
    MSCC_KIND_REDUCTION_AT = 16,
    MSCC_KIND_ALGO_AT = 20, /* that of an algorithm that was asked for by name */
    MSCC_KIND_ROOT_AT = 24,
};

static inline uint32_t mscc_pack_kind(mscc_operation operation, mscc_dtype dtype,
                                      mscc_reduction reduction, int root, bool uneven) {
    return (uint32_t)operation | (uneven ? MSCC_KIND_UNEVEN : 0) |
           (uint32_t)dtype << MSCC_KIND_DTYPE_AT | (uint32_t)reduction << MSCC_KIND_REDUCTION_AT |
           (uint32_t)root << MSCC_KIND_ROOT_AT;
}

/* Above this bit a count has the blocks that were asked for. For a plan it has, with the kind's
 * root, a hash of those and of the plan. */
enum { MSCC_VARIANT_AT = 48 };

/* Over several nodes a count has the root above this bit, since the kind has no room for one. */
enum { MSCC_NET_ROOT_AT = 48 };

/* `detail` is a width, or a group's number of calls, or 0 if that is too large. `checksum` is of
 * all else that ranks must agree on. */
static inline mscc_signature mscc_fused_signature(mscc_operation operation, mscc_dtype dtype,
                                                  uint64_t count, uint64_t detail,
                                                  uint64_t checksum) {
    return (mscc_signature){count | (detail <= UINT16_MAX ? detail : 0) << MSCC_VARIANT_AT,
                            mscc_pack_kind(operation, dtype, MSCC_SUM, 0, false) |
                                (uint32_t)(checksum * 0x9e3779b97f4a7c15 >> 48)
                                    << MSCC_KIND_REDUCTION_AT};
}

/* A group's count has its bytes in this many bits, and more of its checksum above them. */
enum { MSCC_GROUP_BYTES_BITS = 24 };

static inline bool mscc_is_fused(unsigned operation) {
    return operation >= MSCC_OP_ALL_REDUCE_NORM && operation <= MSCC_OP_COMBINE;
}

static inline bool mscc_is_moe(unsigned operation) {
    return operation == MSCC_OP_DISPATCH || operation == MSCC_OP_COMBINE;
}

/* A signature has room for all of these exactly, as `contents` takes the place of `top_k`. */
typedef struct mscc_moe_sizes {
    uint64_t max_tokens, hidden;
    uint64_t experts, top_k, scale_bytes, scale_dtype; /* 0 in a call without a routing */
    uint64_t contents;                                 /* 0 but in a combine */
} mscc_moe_sizes;

enum { MSCC_MOE_SIZE_BITS = 20, MSCC_EXPERTS_BITS = 16, MSCC_TOP_K_BITS = 8 };

mscc_signature mscc_moe_signature(mscc_operation operation, mscc_dtype dtype, mscc_moe_sizes sizes);
mscc_moe_sizes mscc_moe_sizes_in(mscc_signature signature);

uint64_t mscc_fused_bytes(mscc_signature signature);

/* All of them. A peer's may be out of range. */
typedef struct mscc_kind_fields {
    unsigned operation, dtype, reduction, root, algo;
    bool uneven;
} mscc_kind_fields;

mscc_kind_fields mscc_unpack_kind(uint32_t kind);

static inline bool mscc_is_transfer(unsigned operation) {
    return operation == MSCC_OP_SEND || operation == MSCC_OP_RECV;
}

/* A transfer, or the wait of a user's channel. */
static inline bool mscc_is_pairwise(uint32_t kind) {
    const unsigned operation = mscc_unpack_kind(kind).operation;
    return mscc_is_transfer(operation) || operation >= MSCC_AWAITS_SIGNAL;
}

mscc_signature mscc_transfer_signature(const mscc_transfer *transfer);
