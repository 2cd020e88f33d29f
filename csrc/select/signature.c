#include "select/signature.h"

#include "base/dtypes.h"
#include "base/system.h"

const mscc_operation_info *mscc_operation_of(unsigned operation) {
    static const mscc_operation_info unknown = {.name = "an unknown operation"};
    static const mscc_operation_info table[] = {
        [MSCC_OP_BARRIER] = {.name = "barrier"},
        [MSCC_OP_ALL_REDUCE] = {.name = "all_reduce", .reduces = true},
        [MSCC_OP_REDUCE] = {.name = "reduce", .reduces = true, .rooted = true},
        [MSCC_OP_BROADCAST] = {.name = "broadcast", .rooted = true},
        [MSCC_OP_REDUCE_SCATTER] = {.name = "reduce_scatter", .reduces = true},
        [MSCC_OP_ALL_GATHER] = {.name = "all_gather"},
        [MSCC_OP_GATHER] = {.name = "gather", .rooted = true},
        [MSCC_OP_SCATTER] = {.name = "scatter", .rooted = true},
        [MSCC_OP_ALL_TO_ALL] = {.name = "all_to_all"},
        [MSCC_OP_SEND] = {.name = "send"},
        [MSCC_OP_RECV] = {.name = "recv"},
        [MSCC_OP_CREATE] = {.name = "set-up"},
        [MSCC_OP_ALL_REDUCE_NORM] = {.name = "all_reduce_rms_norm"},
        [MSCC_OP_REDUCE_SCATTER_NORM] = {.name = "reduce_scatter_rms_norm"},
        [MSCC_OP_USERS_KERNEL] = {.name = "collective_kernel"},
        [MSCC_OP_GROUP] = {.name = "grouped_collectives"},
        [MSCC_OP_DISPATCH] = {.name = "moe_dispatch"},
        [MSCC_OP_COMBINE] = {.name = "moe_combine"},
    };
    return operation < MSCC_COUNT(table) ? &table[operation] : &unknown;
}

mscc_kind_fields mscc_unpack_kind(uint32_t kind) {
    return (mscc_kind_fields){.operation = kind & (MSCC_KIND_UNEVEN - 1),
                              .dtype = kind >> MSCC_KIND_DTYPE_AT & 0xff,
                              .reduction = kind >> MSCC_KIND_REDUCTION_AT & 0xf,
                              .algo = kind >> MSCC_KIND_ALGO_AT & 0xf,
                              .root = kind >> MSCC_KIND_ROOT_AT,
                              .uneven = (kind & MSCC_KIND_UNEVEN) != 0};
}

mscc_signature mscc_transfer_signature(const mscc_transfer *transfer) {
    const mscc_operation operation = transfer->direction == MSCC_SEND ? MSCC_OP_SEND : MSCC_OP_RECV;
    return (mscc_signature){transfer->block.count,
                            mscc_pack_kind(operation, transfer->dtype & 0xff, MSCC_SUM, 0, false)};
}

enum {
    HIDDEN_AT = MSCC_MOE_SIZE_BITS,
    EXPERTS_AT = HIDDEN_AT + MSCC_MOE_SIZE_BITS,
    TOP_K_AT = EXPERTS_AT + MSCC_EXPERTS_BITS,
    SCALE_BYTES_BITS = 11, /* in the kind, below the scales' dtype */
};

mscc_signature mscc_moe_signature(mscc_operation operation, mscc_dtype dtype,
                                  mscc_moe_sizes sizes) {
    return (mscc_signature){
        sizes.max_tokens | sizes.hidden << HIDDEN_AT | sizes.experts << EXPERTS_AT |
            (sizes.top_k | sizes.contents) << TOP_K_AT,
        mscc_pack_kind(operation, dtype, MSCC_SUM, 0, false) |
            (uint32_t)(sizes.scale_bytes | sizes.scale_dtype << SCALE_BYTES_BITS)
                << MSCC_KIND_REDUCTION_AT};
}

mscc_moe_sizes mscc_moe_sizes_in(mscc_signature signature) {
    const uint64_t count = signature.count, scales = signature.kind >> MSCC_KIND_REDUCTION_AT;
    const bool combines = mscc_unpack_kind(signature.kind).operation == MSCC_OP_COMBINE;
    return (mscc_moe_sizes){count % (1 << MSCC_MOE_SIZE_BITS),
                            (count >> HIDDEN_AT) % (1 << MSCC_MOE_SIZE_BITS),
                            (count >> EXPERTS_AT) % (1 << MSCC_EXPERTS_BITS),
                            combines ? 0 : count >> TOP_K_AT,
                            scales % (1 << SCALE_BYTES_BITS),
                            scales >> SCALE_BYTES_BITS,
                            combines ? count >> TOP_K_AT : 0};
}

uint64_t mscc_fused_bytes(mscc_signature signature) {
    const mscc_kind_fields kind = mscc_unpack_kind(signature.kind);
    if (mscc_is_moe(kind.operation)) {
        const mscc_moe_sizes sizes = mscc_moe_sizes_in(signature);
        return sizes.max_tokens * sizes.hidden * mscc_dtype_of(kind.dtype)->size;
    }
    const int bits = kind.operation == MSCC_OP_GROUP ? MSCC_GROUP_BYTES_BITS : MSCC_VARIANT_AT;
    return signature.count % (1ull << bits) * mscc_dtype_of(kind.dtype)->size;
}
