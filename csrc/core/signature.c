#include "core/signature.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/dtypes.h"
#include "base/system.h"

enum {
    OPERATION_AT = 0,
    DTYPE_AT = MSCC_KIND_DTYPE_AT,
    REDUCTION_AT = 16,
    ROOT_AT = 24,
    UNEVEN = 0x80
};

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
    };
    return operation < MSCC_COUNT(table) ? &table[operation] : &unknown;
}

uint32_t mscc_pack_kind(mscc_operation operation, mscc_dtype dtype, mscc_reduction reduction,
                        int root, bool uneven) {
    return (uint32_t)operation << OPERATION_AT | (uneven ? UNEVEN : 0) |
           (uint32_t)dtype << DTYPE_AT | (uint32_t)reduction << REDUCTION_AT |
           (uint32_t)root << ROOT_AT;
}

static unsigned operation_in(uint32_t kind) {
    return kind >> OPERATION_AT & (UNEVEN - 1);
}

const char *mscc_spell_signature(mscc_signature signature, char text[MSCC_SIGNATURE_TEXT]) {
    const uint32_t kind = signature.kind;
    const mscc_operation_info *operation = mscc_operation_of(operation_in(kind));
    if (operation_in(kind) == MSCC_OP_BARRIER) return operation->name;
    char reduction[32] = "", root[32] = "";
    if (operation->reduces) {
        snprintf(reduction, sizeof reduction, ", op=%s",
                 mscc_reduction_name(kind >> REDUCTION_AT & 0xff));
    }
    if (operation->rooted) snprintf(root, sizeof root, ", root=%u", kind >> ROOT_AT);
    snprintf(text, MSCC_SIGNATURE_TEXT, "%s(count=%" PRIu64 "%s, dtype=%s%s%s)", operation->name,
             signature.count, kind & UNEVEN ? " for this pair" : "",
             mscc_dtype_of(kind >> DTYPE_AT & 0xff)->name, reduction, root);
    return text;
}

const char *mscc_spell_call(uint32_t kind, const char *engine, uint64_t number,
                            char text[MSCC_SIGNATURE_TEXT]) {
    const bool pair = operation_in(kind) >= MSCC_OP_SEND;
    snprintf(text, MSCC_SIGNATURE_TEXT, "%s (%s %s %" PRIu64 " of the %s)",
             mscc_operation_of(operation_in(kind))->name, engine, pair ? "message" : "call",
             number + 1, pair ? "pair" : "group");
    return text;
}
