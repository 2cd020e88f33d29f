/* What the core hands to an engine: one call, and the memory that its teams work in.
 * Both the host compiler and nvcc read this file. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

#include "mscc.h"

#ifdef __CUDACC__
#define MSCC_FN static __device__ __forceinline__
#define MSCC_COLD static __device__ __noinline__
#define MSCC_OUTLINED MSCC_COLD
#define MSCC_UNROLLED _Pragma("unroll")
#define MSCC_ROLLED _Pragma("unroll 1")
#else
#define MSCC_FN static inline __attribute__((always_inline, unused))
#define MSCC_COLD static __attribute__((noinline, cold, unused))
#define MSCC_OUTLINED static __attribute__((noinline, unused))
#define MSCC_UNROLLED
#define MSCC_ROLLED
#endif

#define MSCC_RARELY(condition) __builtin_expect(!!(condition), 0)
#define MSCC_USUALLY(condition) __builtin_expect(!!(condition), 1)

#define MSCC_FOR_RANKS(rank, mask)                                                               \
    MSCC_ROLLED                                                                                  \
    for (uint32_t rank##_rest = (mask), rank = 0; rank##_rest != 0; rank##_rest >>= 1, (rank)++) \
        if (rank##_rest & 1)

enum {
    MSCC_MAX_RANKS = 16, /* of a node, and of one step between nodes */
    MSCC_MAX_TEAMS = 128,
    MSCC_BLOCK_WARPS = MSCC_MAX_RANKS, /* every peer needs at least one */
    MSCC_BLOCK_THREADS = 32 * MSCC_BLOCK_WARPS,
    MSCC_CACHE_SLOTS = 4096,
    MSCC_HDR_WORDS = 8,
};

/* ---- Scratch: memory that every rank owns and all its peers map ------------------------------
 *
 *   doorbell | LL buffer 0 | LL buffer 1 | unpacked | early staging | staging
 *
 * Only packets ever lie in an LL buffer, and calls use the two in turn. No offset depends on the
 * size of a message.
 *
 * Scratch is in the GPU, or in pinned host memory if no peer has access to that. In a mixed group,
 * where only some pairs have peer access, a rank has one of each, and a peer writes to one. */

/* Four bytes of data under the call's flag. Eight-byte stores are atomic on every link, so whoever
 * sees the flag has the data. Flag 0 is never used. */
typedef uint64_t mscc_packet;

/* Flags repeat after this many calls, and the LL buffers are zeroed first. Tests shrink it. */
#ifndef MSCC_FLAG_PERIOD
#define MSCC_FLAG_PERIOD 0x80000000u
#endif

/* The start of an LL buffer. An LL slot for each sender follows. One shot may fill a whole slot;
 * two shot uses half of it for each shot. */
typedef struct mscc_ll_buffer {
    mscc_packet header[MSCC_MAX_RANKS][MSCC_HDR_WORDS][2]; /* by sender */
    mscc_packet signal[MSCC_MAX_TEAMS][MSCC_MAX_RANKS];    /* by team and sender */
} mscc_ll_buffer;

enum { MSCC_DOORBELL_BYTES = 512 }; /* its first word is set while a host team sleeps */

typedef struct mscc_layout {
    uint32_t ll_buffer_bytes;
    uint32_t packet_slot;  /* the data bytes of half an LL slot */
    uint32_t unpacked_at;  /* private room for the data of all LL slots */
    uint32_t staging_at;   /* slots by team, set (see staged.h) and receiver */
    uint32_t staging_slot; /* bytes */
} mscc_layout;

/* ---- Algorithms ------------------------------------------------------------------------------ */

typedef enum mscc_algo {
    MSCC_ALGO_AUTO,
#define MSCC_ALGORITHM(id, ...) MSCC_ALGO_##id,
#include "kernels/args/algorithms.def"
#undef MSCC_ALGORITHM
    /* These have kernels of their own, and run only when they are asked for by name. */
    MSCC_ALGO_NVLS_PACKETS,
    MSCC_ALGO_NVLS_COPY,
    MSCC_ALGO_NVLS_IN_PLACE,
    MSCC_ALGO_PLAN,
    MSCC_ALGOS,
} mscc_algo;

typedef enum mscc_protocol { MSCC_LL, MSCC_SIMPLE } mscc_protocol;

typedef enum mscc_trait {
    MSCC_MAPS_TENSORS = 1, /* it reads or writes peers' own tensors, through the channel cache */
    MSCC_SPECIALISED = 2,  /* it is also in the kernels for exactly 2, 4 and 8 ranks */
    MSCC_READS_PEERS = 4,  /* that is slow on PCIe, and impossible in a mixed group */
    MSCC_PIPELINED = 8,    /* a staging slot holds a tile of terms and one of results */
    MSCC_IN_HALVES = 16,   /* see two_level.h */
} mscc_trait;

/* ---- Memory that only this rank's teams and host see ----------------------------------------- */

/* Where one peer has mapped some of our memory. A `ref` names that memory, and its remainder by
 * MSCC_CACHE_SLOTS is its slot; 0 is none. */
typedef struct __attribute__((aligned(16))) mscc_mapping {
    uint64_t ref;
    uint64_t shift; /* the peer's address minus ours */
} mscc_mapping;

typedef mscc_mapping mscc_mappings[MSCC_CACHE_SLOTS][MSCC_MAX_RANKS];

/* The teams of one call together add MSCC_EPOCH_UNIT to `entered`, and later to `left`. */
enum { MSCC_EPOCH_UNIT = 256 };

enum { MSCC_FAILED = 1, MSCC_CLOSED = 2 /* destroyed or suspended, but graphs may be replayed */ };

/* What only the teams can count: the calls of graphs, and how long they waited for each rank. */
typedef struct mscc_tallies {
    uint64_t replayed_calls, replayed_bytes;
    uint64_t waited[MSCC_MAX_RANKS]; /* nanoseconds */
} mscc_tallies;

/* In the engine's own memory. Whatever changes from one replay to the next is here. */
typedef struct mscc_state {
    uint64_t left;
    uint64_t failed; /* 0, MSCC_FAILED or MSCC_CLOSED; one load gets it and `left` */
    uint64_t entered;
    uint64_t calls[MSCC_ALGOS];
    uint64_t nan_filled; /* 1 + the latest call whose outputs a single team has filled with NaN */
    uint64_t checked;    /* 1 + the latest call whose headers team 0 has checked for the others */
    uint32_t drawn;      /* the tile scheduler's counter (direct.h); 0 after a successful call */
    uint32_t sealed;     /* scratch has been freed, though a graph may still have the kernels */
    mscc_tallies tallies;
} mscc_state;

typedef enum mscc_fault_kind {
    MSCC_FAULT_NONE,
    MSCC_FAULT_ABORTED,  /* the host set the abort word */
    MSCC_FAULT_MISMATCH, /* the peer made another call */
    MSCC_FAULT_GONE,     /* the peer has gone, and this call needs it */
    MSCC_FAULT_POISONED, /* the peer gave up on this call */
    MSCC_FAULT_OVERLAP,  /* another call was still running */
    MSCC_FAULT_OFFSETS,  /* the peer's buffers lie elsewhere in a switch's bindings */
    /* Of users' channels. The first has the offset as `number`, and two sizes as counts. */
    MSCC_FAULT_RANGE,
    MSCC_FAULT_UNALIGNED,
    MSCC_FAULT_NOT_OURS, /* a kernel has signalled where the host should */
    /* Of dispatch and combine. */
    MSCC_FAULT_EXPERT_ID,   /* our count has the token, theirs the id, and their kind the experts */
    MSCC_FAULT_ROUTES,      /* their count has the rank of the group whose copy differs from ours */
    MSCC_FAULT_LAYOUT = 64, /* a user's kernel has the MSCC_LAYOUT_VERSION in `number` */
} mscc_fault_kind;

/* What all ranks must agree on. `kind` has a byte each for the operation, the dtype, the reduction
 * and the root. */
enum { MSCC_KIND_DTYPE_AT = 8 };
typedef struct mscc_signature {
    uint64_t count;
    uint32_t kind;
} mscc_signature;

typedef struct mscc_fault {
    uint64_t kind; /* an mscc_fault_kind, written last */
    uint64_t number;
    mscc_signature ours, theirs;
    uint32_t peer;
    int32_t our_tag, their_tag; /* these three are a transfer's */
    uint64_t ticket;
} mscc_fault;

/* The ticket of a call whose output is in use from the start: every call but some transfers. */
#define MSCC_IN_USE UINT64_MAX

/* What teams and the service thread tell each other. It is in host memory, pinned for a GPU, and
 * teams touch it only in slow paths. */
typedef struct mscc_status_block {
    uint64_t abort;                   /* from the host: give up */
    uint64_t gone;                    /* from the host: a mask of ranks that will send no more */
    uint64_t awaited[MSCC_MAX_RANKS]; /* from the teams: 1 + the call that is waiting for a rank */
    uint64_t waiting_kind;            /* from the teams: that call's mscc_signature.kind */
    uint64_t waiting_ticket;          /* from the teams: its ticket, if it is a batch */
    uint64_t progressed;              /* from the teams: a new wait has begun */
    mscc_fault fault;                 /* from the teams: the first reason to give up */
    uint64_t holds_from; /* from the host: 0, or the least ticket that must hold its stream */
    uint64_t held;       /* from the teams: the ticket of a call that is doing so */

    /* The rank of the group that each index above stands for. In exchanges between nodes the teams
     * write that, and the host answers with 1 + the rank if it has gone. */
    uint64_t ranks[MSCC_MAX_RANKS], gone_ranks[MSCC_MAX_RANKS];
} mscc_status_block;

/* Users' kernels inline the structs of this folder and the code of kernels/protocol/, so a change
 * to those needs a new MSCC_LAYOUT_VERSION. A kernel of another version still reports that through
 * these fields, which therefore never move. */
static_assert(offsetof(mscc_status_block, fault) == 168 && offsetof(mscc_fault, ticket) == 64 &&
                  offsetof(mscc_status_block, holds_from) == 240 &&
                  offsetof(mscc_status_block, held) == 248,
              "kernels of every layout write here");

/* In host memory too. */
typedef struct mscc_control {
    mscc_status_block status_block;
    mscc_mappings *mappings; /* from the service thread; NULL once the group has been freed */
    mscc_tallies tallies;    /* from the host: a copy of the state's */
} mscc_control;

/* In host memory that all ranks map, if they are time-sliced on a GPU: see shared_gpu.h. */
typedef struct mscc_stream_barrier {
    uint64_t open;    /* the stream waits for its low half to be 1 */
    uint64_t arrived; /* 1 + the latest call that this rank has arrived at */
} mscc_stream_barrier;

typedef struct mscc_stream_barriers {
    mscc_stream_barrier *of[MSCC_MAX_RANKS];
} mscc_stream_barriers;

/* ---- One call -------------------------------------------------------------------------------- */

/* Every collective is one of three patterns over its routes. */
typedef enum mscc_pattern {
    MSCC_MOVE,   /* what a rank sends to a peer lands in the peer's range for that rank */
    MSCC_REDUCE, /* what all ranks send to a rank is reduced into that rank's own range */
    MSCC_RSAG,   /* each rank reduces a slice, or takes it from the root, and passes it on */
} mscc_pattern;

/* What this rank sends to and receives from one rank, which may be itself. */
typedef struct mscc_route {
    char *scratch;
    const char *send;
    char *recv;
    uint64_t send_bytes, recv_bytes;
    uint32_t send_ref, recv_ref; /* the allocations that hold them, if they may be mapped */
} mscc_route;

typedef struct mscc_call {
    mscc_state *state;
    mscc_control *control;
    mscc_signature signature;
    mscc_layout layout;
    uint8_t rank, world, teams;
    uint8_t algo, protocol, pattern, dtype, reduction;
    uint8_t root;      /* MSCC_RSAG: the only source, unless `reduces` */
    bool reduces;      /* all ranks are sources */
    bool same_send;    /* all ranks get the range that this one sends to itself */
    bool may_map;      /* headers say where peers have mapped the tensors */
    bool captured;     /* this is a graph's node */
    bool overlaps;     /* the next kernel may launch before this one ends (PDL) */
    bool counted;      /* false for the later pieces of a call that was cut up */
    bool pre_entered;  /* an earlier kernel took the epoch, and sent the header and any one shot */
    bool early;        /* the first staged tile is posted before the headers have come */
    bool gathers;      /* MSCC_RSAG: each rank has its own slice to begin with, and is its `root` */
    bool announces;    /* ranks tell each other when all their teams have started */
    bool via_host;     /* some headers lie in host memory, so only team 0 polls them */
    bool all_via_host; /* all scratch does, so what several ranks read is written once */
    bool per_pair;     /* signatures hold each pair's own count */
    bool one_round;    /* it may be direct, and then takes one round of whole vectors */
    bool regular;      /* all packet routes are as long, and are aligned, whole words */
    uint8_t element_shift; /* from a count to bytes */
    uint8_t nan;           /* what to fill the outputs with on giving up; 0 leaves them */

    /* Masks of the routes that use LL packets and of those that use the SIMPLE protocol. */
    uint16_t packet_sends, packet_recvs, simple_sends, simple_recvs;
    uint16_t targets;  /* MSCC_RSAG: the ranks that get the slices */
    uint16_t in_other; /* the ranks that write to `other_scratch`, and not to `own.scratch` */

    /* With `per_pair`: a hash of each size that this rank sends, minus that of each that it
     * expects. All ranks' add up to 0 if every pair agrees. */
    uint32_t balance;

    uint32_t packet_bytes; /* of the longest packet route */
    uint32_t packet_tile;  /* team t takes this many bytes of each packet route, from t times it */
    uint32_t tile;         /* and of each SIMPLE route, and again after every `stride` bytes */
    uint32_t
        scheduled_tiles; /* the tiles of a direct call, if they take several rounds; or else 0 */
    uint64_t stride;
    uint64_t longest; /* the bytes of the longest SIMPLE route; in RSAG, of the longest slice */
    uint64_t slice;   /* the bytes that this rank reduces or forwards */
    uint64_t
        replayed; /* in the first kernel of a captured call, 1 + that call's bytes; or else 0 */

    /* If not 0, the result is exactly the sum times this: a sum, or a mean of 2, 4, 8 or 16. */
    float scale;
    uint64_t factor; /* MSCC_PREMUL_SUM: as from mscc_read_factor */
    const void *factor_at;

    mscc_mappings *mappings; /* what the teams have seen of mscc_control.mappings */
    char *other_scratch;     /* this rank's second, in a mixed group; or else NULL */

    mscc_route own; /* route[rank] again, but for its refs: a GPU is slow to index its arguments */
    mscc_route route[MSCC_MAX_RANKS];
} mscc_call;

/* The first argument of a user's collective kernel. It begins like an mscc_semaphore_handle. */
typedef struct mscc_collective_handle {
    uint64_t layout;
    mscc_status_block *status_block;
    mscc_call call;
} mscc_collective_handle;

/* What a kernel is built for. These are constants on a GPU, where a small call's time goes into its
 * instructions, and the compiler drops those that the kernel cannot need. */
enum { MSCC_ANY_WORK = -1, MSCC_MOVES = -2 };

typedef enum mscc_protocols {
    MSCC_SERVES_LL = 1,
    MSCC_SERVES_SIMPLE = 2,
    MSCC_SERVES_ALL = 3,
} mscc_protocols;

/* How specialised a kernel is. Each level also assumes what those before it do. */
typedef enum mscc_spec_level {
    MSCC_RAGGED,
    MSCC_REGULAR,     /* as in mscc_call, and all peers write to one scratch */
    MSCC_FULL,        /* exactly that many ranks, a sum with a `scale`, and no empty route */
    MSCC_SINGLE_WORD, /* a packet tile has at most MSCC_SINGLE_WORD_TILE bytes */
} mscc_spec_level;

/* A word for each of a block's threads, except in the control warp and the leader's warp. */
enum { MSCC_SINGLE_WORD_TILE = (MSCC_BLOCK_THREADS - 64) * 8 };

typedef struct mscc_kernel_spec {
    int work;       /* MSCC_ANY_WORK, MSCC_MOVES, or the dtype of the sums that are all it does */
    uint32_t ranks; /* at most */
    mscc_spec_level level;
} mscc_kernel_spec;

#define MSCC_ANY_SPEC {MSCC_ANY_WORK, MSCC_MAX_RANKS, MSCC_RAGGED}
