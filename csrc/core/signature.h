/* The operations, and how a call's signature is packed and spelt. */
#pragma once

#include "kernels/call.h"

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
} mscc_operation;

typedef struct mscc_operation_info {
    const char *name;
    bool reduces, rooted;
} mscc_operation_info;

/* Accepts any number, a peer's too. */
const mscc_operation_info *mscc_operation_of(unsigned operation);

/* `uneven` says that the count differs from pair to pair. */
uint32_t mscc_pack_kind(mscc_operation operation, mscc_dtype dtype, mscc_reduction reduction,
                        int root, bool uneven);

enum { MSCC_SIGNATURE_TEXT = 160 };

/* "all_reduce(count=8, dtype=float32, op=SUM)". Both return `text`. */
const char *mscc_spell_signature(mscc_signature signature, char text[MSCC_SIGNATURE_TEXT]);
/* "all_reduce (CUDA call 7 of the group)". */
const char *mscc_spell_call(uint32_t kind, const char *engine, uint64_t number,
                            char text[MSCC_SIGNATURE_TEXT]);
