/* The primitives in host form: a team is one thread. kernels/prims/team.h lists them. */
#pragma once

#include <string.h>

#include "kernels/args/fifo.h"
#include "kernels/prims/host/copy.h"
#include "kernels/prims/team.h"

/* A test build calls this before every access that another thread may see, to add delays. */
#ifdef MSCC_TEST_JITTER
void mscc_test_jitter(void);
#else
#define mscc_test_jitter() ((void)0)
#endif

/* Another calls these for every access that may be to a peer's memory, to count bytes. The second
 * is for the atomic words: flags and packets. */
#ifdef MSCC_TEST_TRAFFIC
void mscc_test_traffic(const void *at, uint64_t bytes, bool writes);
void mscc_test_word_traffic(const void *at, bool writes);
#else
#define mscc_test_traffic(at, bytes, writes) ((void)0)
#define mscc_test_word_traffic(at, writes) ((void)0)
#endif

/* ---- Lanes ----------------------------------------------------------------------------------- */

MSCC_FN uint32_t mscc_lane(void) {
    return 0;
}

MSCC_FN uint32_t mscc_lanes(void) {
    return 1;
}

MSCC_FN bool mscc_any(bool mine) {
    return mine;
}

MSCC_FN bool mscc_any_apart(bool mine) {
    return mine;
}

MSCC_FN bool mscc_all(bool mine) {
    return mine;
}

/* The control warp handles headers and signals, and includes the lanes of MSCC_FOR_PEERS. */
MSCC_FN bool mscc_in_control_warp(void) {
    return true;
}

/* Adds up what the control warp's lanes have. All of them call it. */
MSCC_FN uint32_t mscc_sum_over_peers(uint32_t mine) {
    return mine;
}

MSCC_FN mscc_warp_group mscc_first_warp_group(uint32_t mask) {
    if (mask == 0) return (mscc_warp_group){0};
    return (mscc_warp_group){
        .peer = (uint32_t)__builtin_ctz(mask), .lanes = 1, .rest = mask & (mask - 1)};
}

MSCC_FN void mscc_next_warp_group(mscc_warp_group *group) {
    *group = mscc_first_warp_group(group->rest);
}

/* ---- Words ----------------------------------------------------------------------------------- */

MSCC_FN uint64_t mscc_load_relaxed(const uint64_t *at) {
    mscc_test_word_traffic(at, false);
    return __atomic_load_n(at, __ATOMIC_RELAXED);
}

MSCC_FN uint64_t mscc_load_acquire(const uint64_t *at) {
    mscc_test_jitter();
    mscc_test_word_traffic(at, false);
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

MSCC_FN void mscc_store_relaxed(uint64_t *at, uint64_t value) {
    mscc_test_word_traffic(at, true);
    __atomic_store_n(at, value, __ATOMIC_RELAXED);
}

MSCC_FN void mscc_store_release(uint64_t *at, uint64_t value) {
    mscc_test_jitter();
    mscc_test_word_traffic(at, true);
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}

/* Says that the team has finished reading, and nothing about what it wrote. */
MSCC_FN void mscc_store_after_reads(uint64_t *at, uint64_t value) {
    mscc_store_release(at, value);
}

/* These two return the earlier value. They and the next four work only on an engine's own memory.
 */
MSCC_FN uint64_t mscc_add(uint64_t *at, uint64_t value) {
    mscc_test_jitter();
    return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}

MSCC_FN uint64_t mscc_atomic_exchange(uint64_t *at, uint64_t value) {
    return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}

/* True if the word was `expected`, and now is `value`. */
MSCC_FN bool mscc_compare_exchange(uint64_t *at, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
}

/* mscc_add, for a caller that needs no answer. */
MSCC_FN void mscc_tally(uint64_t *at, uint64_t value) {
    mscc_add(at, value);
}

/* Counts from 0 to `last`, and then starts again. Returns the earlier value. */
MSCC_FN uint32_t mscc_draw(uint32_t *at, uint32_t last) {
    uint32_t earlier = __atomic_load_n(at, __ATOMIC_RELAXED);
    mscc_test_jitter();
    while (!__atomic_compare_exchange_n(at, &earlier, earlier >= last ? 0 : earlier + 1, true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
        continue;
    }
    return earlier;
}

/* mscc_add that both releases and acquires. */
MSCC_FN uint64_t mscc_add_ordered(uint64_t *at, uint64_t value) {
    return __atomic_fetch_add(at, value, __ATOMIC_ACQ_REL);
}

MSCC_FN void mscc_fence(void) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

/* ---- Packets --------------------------------------------------------------------------------- */

MSCC_FN void mscc_ll16_store(mscc_packet *at, mscc_ll16 packet) {
    mscc_store_relaxed(at, packet.low);
    mscc_store_relaxed(at + 1, packet.high);
}

MSCC_FN mscc_ll16 mscc_ll16_load(const mscc_packet *at) {
    return (mscc_ll16){mscc_load_relaxed(at), mscc_load_relaxed(at + 1)};
}

MSCC_FN void mscc_ll16_store_if(uint32_t wanted, mscc_packet *at, mscc_ll16 packet) {
    if (wanted) mscc_ll16_store(at, packet);
}

MSCC_FN void mscc_ll16_load_if(uint32_t wanted, const mscc_packet *at, mscc_ll16 *packet) {
    if (wanted) *packet = mscc_ll16_load(at);
}

/* Publishes whatever this rank did before the call. */
MSCC_FN void mscc_ll16_store_on_entry(mscc_packet *at, mscc_ll16 packet) {
    mscc_store_relaxed(at, packet.low);
    mscc_store_release(at + 1, packet.high);
}

MSCC_FN mscc_ll16 mscc_ll16_load_acquire(const mscc_packet *at) {
    return (mscc_ll16){mscc_load_relaxed(at), mscc_load_acquire(at + 1)};
}

/* The first `bytes` bytes at `at`, or the first eight, at any alignment. `whole` promises an
 * aligned word. */
MSCC_FN uint64_t mscc_read_word(const char *at, uint32_t bytes, bool whole) {
    uint64_t word = 0;
    mscc_test_traffic(at, whole || bytes >= sizeof word ? sizeof word : bytes, false);
    if (whole || bytes >= sizeof word) {
        memcpy(&word, at, sizeof word);
    } else {
        memcpy(&word, at, bytes);
    }
    return word;
}

MSCC_FN void mscc_write_word(char *at, uint64_t word, uint32_t bytes, bool whole) {
    mscc_test_traffic(at, whole || bytes >= sizeof word ? sizeof word : bytes, true);
    if (whole || bytes >= sizeof word) {
        memcpy(at, &word, sizeof word);
    } else {
        memcpy(at, &word, bytes);
    }
}

/* ---- Streams: on the host a call starts when the one before it is over ------------------------
 */

MSCC_FN void mscc_await_stream(void) {}
MSCC_FN void mscc_launch_dependents(void) {}

/* ---- Waiting --------------------------------------------------------------------------------- */

#ifdef __cplusplus
extern "C" { /* users' host kernels may be C++ */
#endif

/* Lets a little time pass: spins, then yields the core, then sleeps on `doorbell`. True when it is
 * time to look for faults. The caller polls again between any two calls. */
MSCC_API bool mscc_host_pause(uint32_t *doorbell, mscc_spin *spin);

/* Wakes whoever sleeps on `doorbell`. An mscc_fence must lie between the news and this. */
MSCC_API void mscc_host_ring(uint32_t *doorbell);

MSCC_API int64_t mscc_host_time_since(int64_t moment);

#ifdef __cplusplus
}
#endif

MSCC_FN bool mscc_pause(void *doorbell, mscc_spin *spin) {
    return mscc_host_pause((uint32_t *)doorbell, spin);
}

/* When a wait became slow, and how long ago. For after an mscc_pause that says to look for faults.
 */
MSCC_FN int64_t mscc_slow_since(const mscc_spin *spin) {
    return spin->since;
}

/* mscc_pause starts that clock by itself, after a few microseconds. */
MSCC_FN void mscc_start_clock(const mscc_spin *spin) {
    (void)spin;
}

MSCC_FN int64_t mscc_slow_for(const mscc_spin *spin) {
    return mscc_host_time_since(spin->since);
}

/* Follows a store that whoever sleeps on `doorbell` may be waiting for. */
MSCC_FN void mscc_wake(uint32_t *doorbell) {
    mscc_fence();
    mscc_host_ring(doorbell);
}

/* Follows stores that the ranks of `mask` may be waiting for. */
MSCC_FN void mscc_notify(const mscc_call *call, uint32_t mask) {
    mscc_fence();
    MSCC_FOR_RANKS (peer, mask) {
        mscc_host_ring((uint32_t *)call->route[peer].scratch);
    }
}

/* In place of mscc_pause, when something has moved that may not be what is awaited. The wait stays
 * at full speed, but traffic that never pauses must not keep it from looking for faults. */
MSCC_FN bool mscc_restart_spin(mscc_spin *spin) {
    enum { LOOK_EVERY = 64 };
    *spin = (mscc_spin){.gone = spin->gone, .restarts = (uint8_t)(spin->restarts + 1)};
    return spin->restarts % LOOK_EVERY == 0;
}

/* mscc_pause, in a wait for what a proxy brings. It rings its FIFO's doorbell, and that of the
 * rank's scratch. */
MSCC_FN bool mscc_port_pause(const mscc_proxy_port *port, void *doorbell, mscc_spin *spin) {
    return port->help(port->proxy, spin->armed) ? mscc_restart_spin(spin)
                                                : mscc_pause(doorbell, spin);
}

/* Follows posts. */
MSCC_FN void mscc_port_nudge(const mscc_proxy_port *port) {
    port->help(port->proxy, false);
}

/* ---- Ranges ---------------------------------------------------------------------------------- */

MSCC_FN void mscc_copy(mscc_warp_group group, char *to, const char *from, uint32_t bytes,
                       mscc_cache_hint hint) {
    (void)group;
    mscc_test_jitter();
    mscc_test_traffic(from, bytes, false);
    mscc_test_traffic(to, bytes, true);
    if (to == from || bytes == 0) return;
    if (hint == MSCC_UNSTAGED) {
        memcpy(to, from, bytes);
    } else {
        mscc_copy_lines(to, from, bytes, hint == MSCC_INTO_STAGING);
    }
}

/* A copy out of a staging slot, and one into another. */
MSCC_FN void mscc_copy_both_ways(mscc_warp_group group, mscc_copying in, mscc_copying out) {
    if (in.bytes != 0) mscc_copy(group, in.to, in.from, in.bytes, MSCC_OUT_OF_STAGING);
    if (out.bytes != 0) mscc_copy(group, out.to, out.from, out.bytes, MSCC_INTO_STAGING);
}

/* A copy batch has a copy out of staging for each of several warp groups, all done when it is
 * closed. No copy may write what another reads. */
MSCC_FN void mscc_open_copy_batch(mscc_copy_batch *copies) {
    copies->count = 0;
}

MSCC_FN void mscc_collect(mscc_copy_batch *copies, mscc_warp_group group, char *to,
                          const char *from, uint32_t bytes) {
    (void)group;
    mscc_test_traffic(from, bytes, false);
    mscc_test_traffic(to, bytes, true);
    const mscc_load load = {to, from, bytes};
    if (to != from && bytes != 0) copies->of[copies->count++] = load;
}

MSCC_FN void mscc_close_copy_batch(const mscc_copy_batch *copies) {
    mscc_test_jitter();
    mscc_batch_lines(copies);
}

/* One share of a copy, for each of any number of threads. */
MSCC_FN void mscc_copy_by(uint32_t lane, uint32_t lanes, char *to, const char *from,
                          uint64_t bytes) {
    const uint64_t share = (bytes + lanes - 1) / lanes, at = share * lane;
    if (at < bytes) memmove(to + at, from + at, bytes - at < share ? bytes - at : share);
}

MSCC_FN void mscc_fill(char *to, uint8_t byte, uint32_t bytes) {
    memset(to, byte, bytes);
}

void mscc_host_combine(const mscc_team *team, mscc_pointer_set to, char *also,
                       mscc_pointer_set from, uint32_t bytes);

/* Reduces the ranges of `from` in rank order, or takes its only one, and writes the result to each
 * range of `to`, and to `also` if that is set. A target may be one of the sources. */
MSCC_FN void mscc_combine(const mscc_team *team, mscc_pointer_set to, char *also,
                          mscc_pointer_set from, uint32_t bytes) {
    mscc_test_jitter();
    MSCC_FOR_RANKS (rank, from.ranks) {
        mscc_test_traffic(mscc_pointer_of(from, rank, team->call->rank), bytes, false);
    }
    MSCC_FOR_RANKS (rank, to.ranks) {
        mscc_test_traffic(mscc_pointer_of(to, rank, team->call->rank), bytes, true);
    }
    mscc_test_traffic(also, also ? bytes : 0, true);
    mscc_host_combine(team, to, also, from, bytes);
}

/* ---- Lists ----------------------------------------------------------------------------------- */

typedef mscc_ranges mscc_list;

MSCC_FN uint32_t mscc_entry_lane(void) {
    return 0;
}

MSCC_FN uint32_t mscc_entry_lanes(void) {
    return 1;
}

/* The list for the next mscc_combine_list, which may be `spare`. */
MSCC_FN mscc_list *mscc_open_list(mscc_list *spare) {
    return spare;
}

void mscc_host_reduce(const mscc_ranges *work, uint32_t dtype, uint32_t bytes);

/* Reduces the list's sources in their order into each of its targets. One may be a source. A
 * pre-multiplied sum takes the factors of the headers. */
MSCC_FN void mscc_reduce_list(const mscc_team *team, mscc_list *list, mscc_listed listed,
                              uint32_t reduction, uint32_t bytes) {
    mscc_test_jitter();
    list->slots = listed.leaves ? 0 : 1;
    list->factors = team->shared->peer_header[MSCC_HDR_FACTOR];
    list->sources = listed.sources;
    list->targets = listed.targets;
    list->ranks = listed.ranks;
    list->reduction = reduction;
    for (uint32_t i = 0; i < listed.sources; i++) mscc_test_traffic(list->from[i], bytes, false);
    for (uint32_t i = 0; i < listed.targets; i++) mscc_test_traffic(list->to[i], bytes, true);
    mscc_host_reduce(list, team->call->dtype, bytes);
}

/* The same with the call's reduction, in a kernel that may be built for it. */
MSCC_FN void mscc_combine_list(const mscc_team *team, mscc_list *list, mscc_listed listed,
                               uint32_t bytes) {
    mscc_reduce_list(team, list, listed, team->call->reduction, bytes);
}

/* Copies the list's only source to its `targets` targets. All are aligned slots. */
MSCC_FN void mscc_copy_list(const mscc_list *list, uint32_t targets, uint32_t bytes) {
    for (uint32_t i = 0; i < targets; i++)
        mscc_copy(mscc_first_warp_group(1), list->to[i], list->from[0], bytes, MSCC_INTO_STAGING);
}

/* The sum of the first `count` words times `scale`, which is 1 over a power of two. */
MSCC_FN uint64_t mscc_sum_some(const mscc_team *team, mscc_words words, uint32_t count,
                               float scale) {
    uint64_t sum = 0;
    mscc_list list;
    for (uint32_t i = 0; i < count; i++) list.from[i] = (const char *)&words.of[i];
    list.to[0] = (char *)&sum;
    const mscc_listed listed = {count, 1, (uint32_t)(1 / scale), true};
    mscc_combine_list(team, &list, listed, sizeof sum);
    return sum;
}
