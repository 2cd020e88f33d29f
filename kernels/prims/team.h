/* A team runs one share of a call: a thread block on a GPU, a thread on the host. Its members are
 * called lanes. These types and helpers are the same for both engines.
 *
 * An engine's primitives.h then supplies, under the same names:
 *
 *   lanes       mscc_lane, mscc_lanes, mscc_any, mscc_any_apart, mscc_all, mscc_in_control_warp,
 *               mscc_sum_over_peers, mscc_first_warp_group, mscc_next_warp_group
 *   words       mscc_load_relaxed and _acquire, mscc_store_relaxed, _release and _after_reads,
 *               mscc_add, mscc_add_ordered, mscc_tally, mscc_draw, mscc_atomic_exchange,
 *               mscc_compare_exchange, mscc_fence
 *   packets     mscc_ll16_store, _if and _on_entry, mscc_ll16_load, _if and _acquire,
 *               mscc_read_word, mscc_write_word, mscc_sum_some
 *   streams     mscc_await_stream, mscc_launch_dependents
 *   waiting     mscc_pause, mscc_slow_since and _for, mscc_notify, mscc_wake,
 *               mscc_port_pause, mscc_port_nudge
 *   ranges      mscc_copy, mscc_copy_by, mscc_copy_both_ways, mscc_fill, mscc_combine,
 *               mscc_copy_batch, mscc_open_copy_batch, mscc_collect, mscc_close_copy_batch
 *   lists       mscc_list, mscc_entry_lane and _lanes, mscc_open_list, mscc_combine_list,
 *               mscc_reduce_list, mscc_copy_list */
#pragma once

#include "kernels/args/call.h"

/* The fields of a header. */
enum {
    MSCC_HDR_KIND,
    MSCC_HDR_COUNT,
    MSCC_HDR_SEND,
    MSCC_HDR_RECV,
    MSCC_HDR_FACTOR,
    MSCC_HDR_FIELDS,
    MSCC_HDR_STARTED = MSCC_HDR_FIELDS /* has only its flag, and nobody depends on it */
};

/* Peer flags: what rules out a direct call, its fastest loop, and letting dependents launch. Each
 * is a byte that counts ranks. */
enum { MSCC_UNMAPPED = 1, MSCC_UNALIGNED = 1 << 8, MSCC_UNSTARTED = 1 << 16 };

enum {
    MSCC_VECTOR = 16,                            /* the bytes of a GPU's widest access */
    MSCC_ROW = MSCC_BLOCK_THREADS * MSCC_VECTOR, /* what a block moves with one for each thread */
};

/* The state's words, as a team found them on entering a call. */
typedef struct mscc_epoch {
    uint64_t entered, left, failed;
} mscc_epoch;

/* What all lanes of a team share. */
typedef struct __attribute__((aligned(16))) mscc_team_shared {
    mscc_epoch epoch;
    uint32_t flag, ll_buffer_at;
    uint32_t peer_flags; /* all that mscc_wait_peer_flags found */
    uint32_t drawn[2];   /* see direct.h */
    uint64_t scratch[MSCC_MAX_RANKS];
    uint64_t unpacked[MSCC_MAX_RANKS];
    uint64_t peer_ptr[2][MSCC_MAX_RANKS]; /* our send and recv ranges, as a peer maps them */
    uint64_t peer_header[MSCC_HDR_FIELDS][MSCC_MAX_RANKS]; /* the headers */
} mscc_team_shared;

/* Each lane has its own copy. */
typedef struct mscc_team {
    const mscc_call *call;
    mscc_team_shared *shared;
    mscc_kernel_spec spec;
    uint32_t index;
    uint32_t flag;         /* of this call's packets */
    uint32_t ll_buffer_at; /* the offset of this call's LL buffer in every scratch */
    uint32_t failed;       /* 1: this lane has given up; mscc_sync tells the others */
} mscc_team;

/* Eight bytes for each rank of a batch: the ranks that a lane deals with at once. */
enum { MSCC_WIDEST_BATCH = 8 };
typedef struct mscc_words {
    uint64_t of[MSCC_WIDEST_BATCH];
} mscc_words;

/* The lanes of a team that deal with one peer. A GPU serves all peers at once, with a group of
 * warps for each. The host serves them in turn. */
typedef struct mscc_warp_group {
    uint32_t peer, lane, lanes;
    uint32_t rest; /* the peers that are still to come */
} mscc_warp_group;

/* All lanes, as one warp group. */
#define MSCC_WHOLE_TEAM mscc_warp_group_of(mscc_lane(), mscc_lanes())

MSCC_FN mscc_warp_group mscc_warp_group_of(uint32_t lane, uint32_t lanes) {
    const mscc_warp_group group = {0, lane, lanes, 0};
    return group;
}

/* One range on each of several ranks: `offset` past the rank's `base`, but `own`, if that is set,
 * on this rank. A GPU sums fastest if just the `staged` sets have an `own`, and a staged set of
 * targets has no other rank. */
typedef struct mscc_pointer_set {
    const uint64_t *base;
    uint64_t offset;
    const char *own;
    uint32_t ranks;
    bool aligned; /* all but `own` are known to start at a multiple of MSCC_VECTOR */
    bool staged;  /* all but `own` are in scratch: see mscc_cache_hint */
} mscc_pointer_set;

/* What a list of ranges has. */
typedef struct mscc_listed {
    uint32_t sources, targets;
    uint32_t ranks; /* what a mean divides by */
    bool leaves;    /* the first target is not in scratch: see mscc_cache_hint */
} mscc_listed;

/* Staging scratch is used again and again, and should stay in a GPU's cache. So what a copy has
 * read on its way into or out of scratch, and what it writes elsewhere, is marked to leave the
 * cache first. */
typedef enum mscc_cache_hint {
    MSCC_UNSTAGED,
    MSCC_INTO_STAGING,
    MSCC_OUT_OF_STAGING
} mscc_cache_hint;

typedef struct mscc_copying {
    char *to;
    const char *from;
    uint32_t bytes;
} mscc_copying;

/* How long one wait has lasted. */
typedef struct mscc_spin {
    uint32_t spins;
    uint32_t gone;    /* the ranks that had gone before the latest poll */
    bool armed;       /* host: the doorbell is set */
    uint8_t restarts; /* host: see mscc_restart_spin */
    int64_t since;    /* see mscc_slow_since */
} mscc_spin;

MSCC_FN mscc_spin mscc_new_spin(void) {
    const mscc_spin spin = {0, 0, false, 0, 0};
    return spin;
}

#define MSCC_FOR_LANES(i, count) for (uint32_t i = mscc_lane(); (i) < (count); (i) += mscc_lanes())

/* A lane of the control warp for each rank. On a GPU this is no loop. */
#define MSCC_FOR_PEERS(peer, team)                             \
    for (uint32_t peer = mscc_lanes() - 1 - mscc_lane();       \
         (peer) < mscc_world(team) && (peer) < MSCC_MAX_RANKS; \
         (peer) = mscc_lanes() == 1 ? (peer) + 1 : (uint32_t)MSCC_MAX_RANKS)

/* Shares up to a few dozen entries among the lanes of a list, or of the control warp. */
#define MSCC_FOR_ENTRIES(i, count) \
    for (uint32_t i = mscc_entry_lane(); (i) < (count); (i) += mscc_entry_lanes())

#define MSCC_FOR_WARP_GROUPS(group, mask)                                         \
    for (mscc_warp_group group = mscc_first_warp_group(mask); (group).lanes != 0; \
         mscc_next_warp_group(&(group)))

/* The offsets of this team's tiles within the first `bytes` bytes of a SIMPLE route. */
#define MSCC_FOR_TILES(at, team, bytes)                                              \
    for (uint64_t at = (uint64_t)(team)->index * (team)->call->tile; (at) < (bytes); \
         (at) += (team)->call->stride)

/* How many of `total` bytes lie in the `most` bytes from `at` on. */
MSCC_FN uint32_t mscc_clip(uint64_t total, uint64_t at, uint32_t most) {
    if (at >= total) return 0;
    return total - at < most ? (uint32_t)(total - at) : most;
}

/* The call's epoch, from 0. For after mscc_enter. */
MSCC_FN uint64_t mscc_number(const mscc_team *team) {
    return team->shared->epoch.entered / MSCC_EPOCH_UNIT;
}

MSCC_FN uint32_t mscc_everyone(const mscc_call *call) {
    return (1u << (uint32_t)call->world) - 1;
}

MSCC_FN uint32_t mscc_self(const mscc_call *call) {
    return 1u << call->rank;
}

MSCC_FN bool mscc_is_full(const mscc_team *team) {
    return team->spec.level >= MSCC_FULL;
}

MSCC_FN uint32_t mscc_world(const mscc_team *team) {
    return mscc_is_full(team) ? team->spec.ranks : team->call->world;
}

/* `ranks`, one of the call's masks of routes. */
MSCC_FN uint32_t mscc_routes(const mscc_team *team, uint32_t ranks) {
    return mscc_is_full(team) ? (1u << team->spec.ranks) - 1 : ranks;
}

MSCC_FN bool mscc_reduces(const mscc_team *team) {
    return team->spec.work == MSCC_ANY_WORK ? team->call->reduces : team->spec.work != MSCC_MOVES;
}

MSCC_FN bool mscc_only_moves(const mscc_team *team) {
    return !mscc_reduces(team) && team->call->pattern == MSCC_MOVE;
}

MSCC_FN char *mscc_pointer_of(mscc_pointer_set pointers, uint32_t rank, uint32_t own_rank) {
    const bool own = pointers.own && rank == own_rank;
    return own ? (char *)pointers.own : (char *)(pointers.base[rank] + pointers.offset);
}

MSCC_FN mscc_packet mscc_pack(uint32_t data, uint32_t flag) {
    return (uint64_t)flag << 32 | data;
}

MSCC_FN uint32_t mscc_flag_of(mscc_packet packet) {
    return (uint32_t)(packet >> 32);
}

/* An LL16 packet: two packets side by side, which carry eight bytes. */
typedef struct mscc_ll16 {
    mscc_packet low, high;
} mscc_ll16;

MSCC_FN mscc_ll16 mscc_ll16_of(uint64_t data, uint32_t flag) {
    const mscc_ll16 packet = {mscc_pack((uint32_t)data, flag),
                              mscc_pack((uint32_t)(data >> 32), flag)};
    return packet;
}

/* 0 if both have the flag. */
MSCC_FN uint32_t mscc_ll16_lacks(mscc_ll16 packet, uint32_t flag) {
    return (mscc_flag_of(packet.low) ^ flag) | (mscc_flag_of(packet.high) ^ flag);
}

MSCC_FN bool mscc_ll16_has(mscc_ll16 packet, uint32_t flag) {
    return mscc_ll16_lacks(packet, flag) == 0;
}

MSCC_FN uint64_t mscc_ll16_data(mscc_ll16 packet) {
    return packet.high << 32 | (uint32_t)packet.low;
}
