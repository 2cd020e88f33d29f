/* Lanes, words and packets in CUDA form. Whatever a peer or the host may see is accessed at system
 * scope, since the peer may be another GPU. */
#pragma once

#include "kernels/args/fifo.h"
#include "kernels/prims/team.h"

constexpr uint32_t MSCC_WARP = 32;

/* ---- Lanes ----------------------------------------------------------------------------------- */

MSCC_FN uint32_t mscc_lane() {
    return threadIdx.x;
}

MSCC_FN uint32_t mscc_lanes() {
    return MSCC_BLOCK_THREADS;
}

/* A barrier of the block that also tells every lane whether any said true. */
MSCC_FN bool mscc_any(bool mine) {
    return __syncthreads_or(mine) != 0;
}

/* The same for lanes that come to it at different places, which an aligned barrier forbids. */
MSCC_FN bool mscc_any_apart(bool mine) {
    uint32_t any;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"((uint32_t)mine)
        : "memory");
    return any != 0;
}

MSCC_FN bool mscc_all(bool mine) {
    return __syncthreads_and(mine) != 0;
}

/* The last warp, which small messages leave idle. */
MSCC_FN bool mscc_in_control_warp() {
    return threadIdx.x >= MSCC_BLOCK_THREADS - MSCC_WARP;
}

MSCC_FN uint32_t mscc_sum_over_peers(uint32_t mine) {
    return __reduce_add_sync(~0U, mine);
}

/* Deals the warps out to the peers of `mask`. Warps that are left over get no warp group. */
MSCC_FN mscc_warp_group mscc_first_warp_group(uint32_t mask) {
    if (mask == 0) return {0, 0, 0, 0};
    const float per_peer = __frcp_rn((float)__popc(mask)); /* exact enough for numbers up to 16 */
    const uint32_t warp = threadIdx.x / MSCC_WARP;
    const uint32_t warps = (uint32_t)((MSCC_BLOCK_WARPS + 0.5F) * per_peer);
    const uint32_t round = (uint32_t)(((float)warp + 0.5F) * per_peer);
    if (round >= warps) return {0, 0, 0, 0};
#pragma unroll 1
    for (uint32_t skip = warp - round * __popc(mask); skip != 0; skip--) mask &= mask - 1;
    return {(uint32_t)__ffs((int)mask) - 1, round * MSCC_WARP + threadIdx.x % MSCC_WARP,
            warps * MSCC_WARP, 0};
}

MSCC_FN void mscc_next_warp_group(mscc_warp_group *group) {
    group->lanes = 0;
}

/* ---- Words ----------------------------------------------------------------------------------- */

MSCC_FN uint64_t mscc_load_relaxed(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

MSCC_FN uint64_t mscc_load_acquire(const uint64_t *at) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
    return value;
}

MSCC_FN void mscc_store_relaxed(uint64_t *at, uint64_t value) {
    asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

MSCC_FN void mscc_store_release(uint64_t *at, uint64_t value) {
    asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

/* Says that the block has finished reading, after a barrier. That takes no fence: each lane has
 * used what it loaded in a store before the barrier, so the loads have been performed. */
MSCC_FN void mscc_store_after_reads(uint64_t *at, uint64_t value) {
    mscc_store_relaxed(at, value);
}

/* These work only on the GPU's own memory, so no link needs to support atomics. */
MSCC_FN uint64_t mscc_add(uint64_t *at, uint64_t value) {
    uint64_t earlier; /* for atomicAdd the compiler would first gather the warp's additions */
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(earlier)
                 : "l"(at), "l"(value)
                 : "memory");
    return earlier;
}

MSCC_FN void mscc_tally(uint64_t *at, uint64_t value) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

MSCC_FN uint32_t mscc_draw(uint32_t *at, uint32_t last) {
    __builtin_assume(__isGlobal(at));
    return atomicInc(at, last);
}

MSCC_FN uint64_t mscc_atomic_exchange(uint64_t *at, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long *>(at), value);
}

MSCC_FN bool mscc_compare_exchange(uint64_t *at, uint64_t expected, uint64_t value) {
    return atomicCAS(reinterpret_cast<unsigned long long *>(at), expected, value) == expected;
}

MSCC_FN uint64_t mscc_add_ordered(uint64_t *at, uint64_t value) {
    uint64_t earlier;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(earlier)
                 : "l"(at), "l"(value)
                 : "memory");
    return earlier;
}

MSCC_FN void mscc_fence() {
    __threadfence_system();
}

/* ---- Packets: a 16-byte access is two atomic 8-byte ones ------------------------------------- */

MSCC_FN void mscc_ll16_store(mscc_packet *at, mscc_ll16 packet) {
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(at), "l"(packet.low),
                 "l"(packet.high)
                 : "memory");
}

MSCC_FN mscc_ll16 mscc_ll16_load(const mscc_packet *at) {
    mscc_ll16 packet;
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(at)
                 : "memory");
    return packet;
}

/* These two are predicated by hand: the compiler would put a branch round each access.
 * `wanted` is any word but 0, so that testing a mask's bit takes one instruction. */
MSCC_FN void mscc_ll16_store_if(uint32_t wanted, mscc_packet *at, mscc_ll16 packet) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.sys.global.v2.b64 [%1], {%2, %3}; }" ::
            "r"(wanted),
        "l"(at), "l"(packet.low), "l"(packet.high)
        : "memory");
}

MSCC_FN void mscc_ll16_load_if(uint32_t wanted, const mscc_packet *at, mscc_ll16 *packet) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global.v2.b64 {%0, %1}, [%3]; }"
        : "+l"(packet->low), "+l"(packet->high)
        : "r"(wanted), "l"(at)
        : "memory");
}

/* Publishes whatever this rank did before the call. That takes no fence: a kernel gets past
 * mscc_await_stream only when the accesses of the work before it have been performed in this GPU's
 * memory, which is where a peer's accesses are served. */
MSCC_FN void mscc_ll16_store_on_entry(mscc_packet *at, mscc_ll16 packet) {
    mscc_ll16_store(at, packet);
}

MSCC_FN mscc_ll16 mscc_ll16_load_acquire(const mscc_packet *at) {
    mscc_ll16 packet;
    asm volatile("ld.acquire.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(at)
                 : "memory");
    return packet;
}

/* ---- Streams --------------------------------------------------------------------------------- */

/* From sm_90 on a kernel may start while the one before it in the stream runs. This waits for the
 * end of that, and so comes before any access to what that may read or write. */
MSCC_FN void mscc_await_stream() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The PDL trigger: the next kernel may start once each block has called this or ended. It may be
 * any kernel and fill the GPU, so no kernel that this one waits for may still need room. */
MSCC_FN void mscc_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* ---- Waiting --------------------------------------------------------------------------------- */

/* True when it is time to look for faults: after some hundreds of microseconds, since that look
 * crosses the bus to host memory. */
MSCC_FN bool mscc_pause(void *, mscc_spin *spin) {
    return ++spin->spins % 1024 == 0;
}

MSCC_FN int64_t mscc_gpu_nanoseconds() {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* When the wait became slow, on the GPU's clock, and how long ago. */
MSCC_FN int64_t mscc_slow_since(mscc_spin *spin) {
    if (spin->since == 0) spin->since = mscc_gpu_nanoseconds();
    return spin->since;
}

/* Starts that clock after some microseconds of polling, long before mscc_pause would. */
MSCC_FN void mscc_start_clock(mscc_spin *spin) {
    enum { UNTIMED_POLLS = 16 };
    if (MSCC_RARELY(spin->spins == UNTIMED_POLLS)) mscc_slow_since(spin);
}

MSCC_FN int64_t mscc_slow_for(mscc_spin *spin) {
    const int64_t since = mscc_slow_since(spin);
    return mscc_gpu_nanoseconds() - since;
}

/* Kernels poll, so nobody needs waking. */
MSCC_FN void mscc_notify(const mscc_call *, uint32_t) {}
MSCC_FN void mscc_wake(uint32_t *) {}

/* Each poll of a proxy's words crosses the bus. */
MSCC_FN bool mscc_port_pause(const mscc_proxy_port *, void *, mscc_spin *spin) {
    return ++spin->spins % 128 == 0;
}

/* A GPU's proxy polls. */
MSCC_FN void mscc_port_nudge(const mscc_proxy_port *) {}
