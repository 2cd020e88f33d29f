#include "select/kernel_table.h"

#include "kernels/args/plan.h"
#include "kernels/prims/team.h"
#include "select/algorithm_table.h"

const mscc_kernel_info mscc_kernels[MSCC_KERNELS] = {
#define MSCC_KERNEL(name, protocols, ...) {#name, MSCC_SERVES_##protocols, {__VA_ARGS__}, 0},
#include "kernels/args/kernels.def"
#undef MSCC_KERNEL
#define MSCC_PLAN_KERNEL(name, has, ...) {#name, 0, {__VA_ARGS__}, MSCC_HAS_##has},
#include "kernels/args/plan_kernels.def"
#undef MSCC_PLAN_KERNEL
#define MSCC_NORM_KERNEL(name, form, ...)                                         \
    {#name,                                                                       \
     MSCC_NORM_##form == MSCC_NORM_PACKETS ? MSCC_SERVES_LL : MSCC_SERVES_SIMPLE, \
     {__VA_ARGS__},                                                               \
     MSCC_NORM_##form},
#include "kernels/args/norm_kernels.def"
#undef MSCC_NORM_KERNEL
#define MSCC_MOE_KERNEL(name, ...) {#name, MSCC_SERVES_SIMPLE, {__VA_ARGS__, MSCC_RAGGED}, 0},
#include "kernels/args/moe_kernels.def"
#undef MSCC_MOE_KERNEL
    {.name = "mscc_moe_locally"},     {.name = "mscc_norm_locally"},
    {.name = "mscc_grouped"},         {.name = "mscc_arrival"},
    {.name = "mscc_pre_barrier"},     {.name = "mscc_transfers"},
    {.name = "mscc_net_transfers"},   {.name = "mscc_net_pipeline"},
    {.name = "mscc_net_pairs"},       {.name = "mscc_net_upload"},
    {.name = "mscc_copy_word"},       {.name = "mscc_switch_float16"},
    {.name = "mscc_switch_bfloat16"}, {.name = "mscc_switch_float32"},
    {.name = "mscc_switch_probe"},
};

/* What a kernel must be built for to serve `call`, unless it is for any work. */
static int work_of(const mscc_call *call) {
    const bool simple = call->protocol == MSCC_SIMPLE;
    if (call->pre_entered && !simple) return MSCC_ANY_WORK;
    if (!call->reduces) return MSCC_MOVES;
    const bool scales = call->reduction == MSCC_AVG || call->reduction == MSCC_PREMUL_SUM;
    const bool sums = simple ? call->scale != 0 || scales : call->scale != 0 && !call->per_pair;
    return sums ? call->dtype : MSCC_ANY_WORK;
}

static bool is_full(const mscc_call *call) {
    const uint32_t both_ways = call->protocol == MSCC_SIMPLE
                                   ? call->simple_sends & call->simple_recvs
                                   : call->packet_sends & call->packet_recvs;
    return call->reduces && call->scale != 0 && !call->per_pair && both_ways == mscc_everyone(call);
}

static mscc_spec_level level_of(const mscc_call *call) {
    if (!call->regular || call->in_other != 0) return MSCC_RAGGED;
    if (call->protocol == MSCC_SIMPLE && call->via_host) return MSCC_REGULAR;
    if (!is_full(call) || !(mscc_algos[call->algo].traits & MSCC_SPECIALISED)) return MSCC_REGULAR;
    return call->packet_tile <= MSCC_SINGLE_WORD_TILE ? MSCC_SINGLE_WORD : MSCC_FULL;
}

static bool has_ranks_for(mscc_kernel_spec spec, const mscc_call *call) {
    return spec.level >= MSCC_FULL ? call->world == spec.ranks : call->world <= spec.ranks;
}

mscc_kernel mscc_kernel_for(const mscc_call *call) {
    const mscc_protocols protocol =
        call->protocol == MSCC_SIMPLE ? MSCC_SERVES_SIMPLE : MSCC_SERVES_LL;
    const int work = work_of(call);
    const mscc_spec_level level = level_of(call);
    for (mscc_kernel kernel = 0; kernel < mscc_any_collective; kernel++) {
        const mscc_kernel_spec spec = mscc_kernels[kernel].spec;
        if (spec.work == work && mscc_kernels[kernel].protocols & protocol && spec.level <= level &&
            has_ranks_for(spec, call))
            return kernel;
    }
    return mscc_any_collective;
}

mscc_kernel mscc_norm_kernel_for(const mscc_call *call, const mscc_norm *norm) {
    const mscc_spec_level level = norm->scale || norm->scales ? MSCC_REGULAR : MSCC_FULL;
    for (mscc_kernel kernel = mscc_any_plan + 1;; kernel++) {
        const mscc_kernel_info *info = &mscc_kernels[kernel];
        if (info->has == norm->form && info->spec.work == call->dtype &&
            info->spec.level <= level && has_ranks_for(info->spec, call))
            return kernel;
    }
}

mscc_kernel mscc_moe_kernel_for(const mscc_call *call, int work) {
    mscc_kernel kernel = mscc_moe_move;
    while (mscc_kernels[kernel].spec.work != work ||
           !has_ranks_for(mscc_kernels[kernel].spec, call))
        kernel++;
    return kernel;
}

mscc_kernel mscc_plan_kernel_for(uint32_t needs, mscc_kernel_spec spec) {
    for (mscc_kernel kernel = mscc_any_collective + 1; kernel < mscc_any_plan; kernel++) {
        const mscc_kernel_info *info = &mscc_kernels[kernel];
        if (info->has == needs && info->spec.work == spec.work && info->spec.level <= spec.level &&
            info->spec.ranks >= spec.ranks) {
            return kernel;
        }
    }
    return mscc_any_plan;
}
