/* The kernels of the collectives, and which of them serves a call. */
#pragma once

#include "kernels/args/norm.h"

typedef enum mscc_kernel {
#define MSCC_KERNEL(name, ...) name,
#include "kernels/args/kernels.def"
#undef MSCC_KERNEL
#define MSCC_PLAN_KERNEL(name, ...) name,
#include "kernels/args/plan_kernels.def"
#undef MSCC_PLAN_KERNEL
#define MSCC_NORM_KERNEL(name, ...) name,
#include "kernels/args/norm_kernels.def"
#undef MSCC_NORM_KERNEL
#define MSCC_MOE_KERNEL(name, ...) name,
#include "kernels/args/moe_kernels.def"
#undef MSCC_MOE_KERNEL
    mscc_moe_locally,
    mscc_norm_locally,
    mscc_grouped,
    mscc_arrival,
    mscc_pre_barrier,
    mscc_transfers,
    mscc_net_transfers,
    mscc_net_pipeline,
    mscc_net_pairs,
    mscc_net_upload,
    mscc_copy_word,
    mscc_switch_float16, /* in the order of mscc_dtype */
    mscc_switch_bfloat16,
    mscc_switch_float32,
    mscc_switch_probe,
    MSCC_KERNELS,
} mscc_kernel;

typedef struct mscc_kernel_info {
    const char *name;
    mscc_protocols protocols;
    mscc_kernel_spec spec;
    uint32_t has; /* in one for plans: see MSCC_HAS_WORDS; for the norm, its form */
} mscc_kernel_info;

extern const mscc_kernel_info mscc_kernels[MSCC_KERNELS];

mscc_kernel mscc_kernel_for(const mscc_call *call);

/* For a plan that `needs` that code, and whose steps on words have at most `spec.ranks` chunks. */
mscc_kernel mscc_plan_kernel_for(uint32_t needs, mscc_kernel_spec spec);

/* For a sum that is fused with a norm, of which there is one for every form and dtype. */
mscc_kernel mscc_norm_kernel_for(const mscc_call *call, const mscc_norm *norm);

/* `work` is MSCC_MOVES for a dispatch, and the dtype for a combine. */
mscc_kernel mscc_moe_kernel_for(const mscc_call *call, int work);

static inline bool mscc_is_moe_kernel(mscc_kernel kernel) {
    return kernel >= mscc_moe_move && kernel < mscc_moe_locally;
}
