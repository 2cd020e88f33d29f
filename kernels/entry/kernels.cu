/* The CUDA engine's entries to the algorithms. The core loads them by name. */
#include "kernels/entry/shared_gpu.h"
#include "kernels/fused/group.h"
#include "kernels/fused/norm_ll.h"
#include "kernels/fused/norm_local.h"
#include "kernels/fused/norm_simple.h"
#include "kernels/internode/pairs.h"
#include "kernels/internode/pipeline.h"
#include "kernels/moe/local.h"
#include "kernels/moe/node.h"
#include "kernels/nvls/all_reduce.h"
#include "kernels/p2p/transfers.h"
#include "kernels/plan/executor.h"

/* Two blocks fit on a multiprocessor. */
#define KERNEL extern "C" __global__ void __launch_bounds__(MSCC_BLOCK_THREADS, 2)

/* The first word of line number `line` of the arguments from `start` to `end`. A warp for which
 * there is none takes the very first, which costs it no further miss. */
MSCC_FN uint32_t word_of_line(const mscc_call *call, uint32_t start, uint32_t end, uint32_t line) {
    constexpr uint32_t kLine = 64;
    const uint32_t at = start + line * kLine;
    return *reinterpret_cast<const uint32_t *>(reinterpret_cast<const char *>(call) +
                                               (at < end ? at : 0));
}

/* A launch costs by the byte, so a kernel takes only as much of its argument as it can need. */
template <uint32_t kBytes>
struct alignas(mscc_plan_call) StartOf {
    char bytes[kBytes];
};

#define CALL_BYTES(ranks) (offsetof(mscc_call, route) + (ranks) * sizeof(mscc_route))

/* Brings the arguments into the cache side by side: a line of the call in each of the warps that
 * small calls leave idle, and one of what follows it, up to `bytes`. The comparison only keeps the
 * loads alive. */
MSCC_FN void fetch_arguments(const mscc_call *call, uint32_t ranks, uint32_t bytes) {
    constexpr uint32_t kLastIdleWarp = MSCC_BLOCK_WARPS - 3;
    const uint32_t warp = threadIdx.x / MSCC_WARP;
    uint32_t word = word_of_line(call, 0, CALL_BYTES(ranks), kLastIdleWarp - warp);
    if (bytes > sizeof *call) word &= word_of_line(call, sizeof *call, bytes, warp);
    if (word == MSCC_POISON) block_shared.peer_flags = 0;
}

/* The collectives wait for the stream themselves; any other kernel does so first. */
MSCC_FN mscc_team this_block(const mscc_call *call, mscc_kernel_spec spec) {
    return {call, &block_shared, spec, blockIdx.x, 0, 0, false};
}

#define MSCC_KERNEL(name, protocols, work, ranks, level)                         \
    KERNEL name(const __grid_constant__ StartOf<CALL_BYTES(ranks)> arguments) {  \
        const mscc_call *call = reinterpret_cast<const mscc_call *>(&arguments); \
        if (MSCC_SERVES_##protocols != MSCC_SERVES_ALL)                          \
            fetch_arguments(call, ranks, sizeof arguments);                      \
        mscc_team team = this_block(call, {work, ranks, level});                 \
        mscc_run(&team, MSCC_SERVES_##protocols);                                \
    }
#include "kernels/args/kernels.def"

/* A kernel for packets alone has short bytecode, and no port. */
template <uint32_t kHas>
struct PlanSize {
    static constexpr bool kShort = kHas == MSCC_HAS_WORDS;
    static constexpr uint32_t kWords = kShort ? MSCC_SHORT_BYTECODE_WORDS : MSCC_BYTECODE_WORDS;
    static constexpr uint32_t kBytes =
        kShort ? offsetof(mscc_plan_call, bytecode.code) + kWords * sizeof(uint32_t)
               : sizeof(mscc_plan_call);
};

#define MSCC_PLAN_KERNEL(name, has, work, width, level)                                            \
    KERNEL name(const __grid_constant__ StartOf<PlanSize<MSCC_HAS_##has>::kBytes> arguments) {     \
        __shared__ mscc_operand table[MSCC_TABLE_FOR(PlanSize<MSCC_HAS_##has>::kWords)];           \
        const mscc_plan_call *plan = reinterpret_cast<const mscc_plan_call *>(&arguments);         \
        if (MSCC_HAS_##has == MSCC_HAS_WORDS)                                                      \
            fetch_arguments(&plan->call, width, sizeof arguments);                                 \
        const mscc_run_of_plan run =                                                               \
            mscc_lay_out_bytecode(plan, blockIdx.x, (MSCC_HAS_##has & MSCC_HAS_PORT) != 0, table); \
        mscc_await_stream();                                                                       \
        mscc_team team = this_block(&plan->call, {work, width, level});                            \
        mscc_run_plan(&team, run, MSCC_HAS_##has);                                                 \
    }
#include "kernels/args/plan_kernels.def"

/* How a kernel with a second argument begins: it fetches both, as fetch_arguments does. */
template <uint32_t kBytes, class Second>
MSCC_FN mscc_team begin_with(const StartOf<kBytes> &arguments, const Second &second,
                             mscc_kernel_spec spec) {
    const mscc_call *call = reinterpret_cast<const mscc_call *>(&arguments);
    const mscc_call *start = reinterpret_cast<const mscc_call *>(&second);
    fetch_arguments(call, spec.ranks, sizeof arguments);
    if (word_of_line(start, 0, sizeof second, threadIdx.x / MSCC_WARP) == MSCC_POISON)
        block_shared.peer_flags = 0;
    return this_block(call, spec);
}

#define MSCC_NORM_KERNEL(name, form, work, ranks, level)                                   \
    KERNEL name(const __grid_constant__ StartOf<CALL_BYTES(ranks)> arguments,              \
                const __grid_constant__ mscc_norm norm) {                                  \
        __shared__ mscc_norm_shared shared;                                                \
        mscc_team team = begin_with(arguments, norm, {work, ranks, level});                \
        if (MSCC_NORM_##form == MSCC_NORM_PACKETS) return mscc_run_norm_ll(&team, &norm);  \
        mscc_run_norm_simple(&team, &norm, MSCC_NORM_##form == MSCC_NORM_SLICED, &shared); \
    }
#include "kernels/args/norm_kernels.def"

KERNEL mscc_norm_locally(const __grid_constant__ mscc_local_norm step) {
    __shared__ mscc_norm_shared shared;
    mscc_await_stream();
    mscc_run_local_norm(&step, blockIdx.x, &shared);
}

KERNEL mscc_grouped(const __grid_constant__ StartOf<CALL_BYTES(MSCC_GROUP_RANKS)> arguments,
                    const __grid_constant__ mscc_group_table table) {
    mscc_team team = begin_with(arguments, table, {MSCC_MOVES, MSCC_GROUP_RANKS, MSCC_RAGGED});
    mscc_run_group(&team, &table);
}

#define MSCC_MOE_KERNEL(name, work, ranks)                                       \
    KERNEL name(const __grid_constant__ StartOf<CALL_BYTES(ranks)> arguments,    \
                const __grid_constant__ mscc_moe moe) {                          \
        __shared__ mscc_moe_shared shared;                                       \
        mscc_team team = begin_with(arguments, moe, {work, ranks, MSCC_RAGGED}); \
        mscc_run_moe(&team, &moe, &shared);                                      \
    }
#include "kernels/args/moe_kernels.def"

KERNEL mscc_moe_locally(const __grid_constant__ mscc_local_moe step) {
    __shared__ mscc_route_table table;
    mscc_await_stream();
    mscc_run_local_moe(&step, blockIdx.x, &table);
}

KERNEL mscc_arrival(const __grid_constant__ mscc_call call,
                    const __grid_constant__ mscc_stream_barriers barriers) {
    mscc_team team = this_block(&call, MSCC_ANY_SPEC);
    mscc_run_arrival(&team, &barriers);
}

KERNEL mscc_pre_barrier(const __grid_constant__ mscc_call call) {
    mscc_team team = this_block(&call, MSCC_ANY_SPEC);
    mscc_run_pre_barrier(&team);
}

KERNEL mscc_transfers(const __grid_constant__ mscc_batch_call batch) {
    __shared__ mscc_batch_shared shared;
    mscc_await_stream();
    mscc_run_batch(&batch, &shared, blockIdx.x, false);
}

KERNEL mscc_net_transfers(const __grid_constant__ mscc_batch_call batch) {
    __shared__ mscc_batch_shared shared;
    mscc_await_stream();
    mscc_run_batch(&batch, &shared, blockIdx.x, true);
}

KERNEL mscc_net_pipeline(const __grid_constant__ mscc_pipeline pipeline) {
    __shared__ mscc_pipeline_shared shared;
    fetch_arguments(&pipeline.call, MSCC_MAX_RANKS, sizeof pipeline);
    mscc_await_stream();
    mscc_team team = this_block(&pipeline.call, MSCC_ANY_SPEC);
    mscc_run_pipeline(&team, &pipeline, &shared);
}

KERNEL mscc_net_pairs(const __grid_constant__ mscc_pairs_call pairs) {
    __shared__ mscc_pairs_shared shared;
    mscc_await_stream();
    mscc_team team = this_block(&pairs.call, MSCC_ANY_SPEC);
    mscc_run_pairs(&team, &pairs, &shared);
}

KERNEL mscc_net_upload(const __grid_constant__ mscc_list_upload upload) {
    mscc_await_stream();
    mscc_upload_list(&upload);
}

/* Set-up's test of peer access, which copies words to and from peers as the algorithms would. */
extern "C" __global__ void mscc_copy_word(uint64_t *to, const uint64_t *from) {
    mscc_store_release(to, mscc_load_acquire(from));
}

#define MSCC_SWITCH_KERNEL(name, dtype)                                                   \
    KERNEL name(const __grid_constant__ mscc_switch_call step) {                          \
        mscc_await_stream();                                                              \
        mscc_team team = this_block(&step.call, {dtype, MSCC_SWITCH_RANKS, MSCC_RAGGED}); \
        mscc_run_switch(&team, &step);                                                    \
    }
MSCC_SWITCH_KERNEL(mscc_switch_float16, MSCC_FLOAT16)
MSCC_SWITCH_KERNEL(mscc_switch_bfloat16, MSCC_BFLOAT16)
MSCC_SWITCH_KERNEL(mscc_switch_float32, MSCC_FLOAT32)

extern "C" __global__ void mscc_switch_probe(mscc_switch_channel channel, uint64_t offset) {
    mscc_probe_switch(&channel, offset);
}
