/* libmscc: collective communication for CPU and CUDA memory. This file has communicators,
 * collectives and transfers, and at its end includes the rest of the host's interface.
 *
 * Errors. A function that fails returns a status and leaves a message for mscc_last_error. After
 * MSCC_ERR_ARGUMENT or MSCC_ERR_UNSUPPORTED nothing was touched and the communicator still works.
 * Any other failure of a call is final for the communicator, on every rank.
 *
 * A CUDA call fails when it runs. It then holds its stream, so that nothing reads its output, until
 * a function has returned the failure or the communicator is aborted. If neither happens within ten
 * seconds the process ends (MSCC_EXIT_ON_ERROR). So to survive faults, wait with mscc_comm_drain,
 * or poll mscc_comm_check beside the stream.
 *
 * Threads. Any thread may call any function, but nothing may overlap mscc_comm_destroy. All ranks
 * must make a communicator's host collectives in one order, and its CUDA collectives in one order.
 * They must also agree on which host barriers come before its first CUDA collective.
 *
 * Structs that start with `struct_size` can grow. Set it to the struct's sizeof and zero the fields
 * that you do not use: zero is always the default. */
#ifndef MSCC_H
#define MSCC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MSCC_API __attribute__((visibility("default")))

#define MSCC_VERSION "0.1.0"

/* ---- Status ---------------------------------------------------------------------------------- */

typedef enum mscc_status {
    MSCC_OK = 0,
    MSCC_ERR_ARGUMENT = 1,     /* bad input on this rank */
    MSCC_ERR_UNSUPPORTED = 2,  /* this build or machine cannot do it */
    MSCC_ERR_SYSTEM = 3,       /* the operating system or the store refused */
    MSCC_ERR_CUDA = 4,         /* the CUDA driver refused */
    MSCC_ERR_TIMEOUT = 5,      /* a peer stayed absent */
    MSCC_ERR_PEER = 6,         /* a peer died, left or gave up */
    MSCC_ERR_MISMATCH = 7,     /* ranks disagree on a call or a setting */
    MSCC_ERR_OVERLAP = 8,      /* two collectives of one communicator ran at once */
    MSCC_ERR_ABORTED = 9,      /* mscc_comm_abort was called */
    MSCC_ERR_INTERRUPTED = 10, /* mscc_interrupt was called */
} mscc_status;

/* The message of this thread's latest failure. Valid until its next one. */
MSCC_API const char *mscc_last_error(void);

/* Writes this process's latest calls, oldest first, and the errors of its failed communicators. As
 * with snprintf, the result is the length of the whole text, which is cut to `capacity`. */
MSCC_API size_t mscc_dump(char *text, size_t capacity);

/* Writes, as mscc_dump does, a JSON object with this process's communicators: their calls, bytes,
 * the time that they have waited for each rank, and what they wait for now (docs/status.md). */
MSCC_API size_t mscc_process_report(char *text, size_t capacity);

/* For a SIGINT handler: async-signal-safe. Each wait for a peer that has begun by now, on the host
 * or on a GPU, fails its communicator unless it ends within 0.1 s. Later waits are left alone. */
MSCC_API void mscc_interrupt(void);

/* MSCC_VERSION of the library that is loaded. */
MSCC_API const char *mscc_version(void);

/* Whether it was built with nvcc, and so has the CUDA engine. */
MSCC_API int mscc_has_cuda(void);

/* ---- Data ------------------------------------------------------------------------------------ */

typedef enum mscc_dtype {
    MSCC_UINT8 = 0,
    MSCC_INT8 = 1,
    MSCC_UINT16 = 2,
    MSCC_INT16 = 3,
    MSCC_UINT32 = 4,
    MSCC_INT32 = 5,
    MSCC_UINT64 = 6,
    MSCC_INT64 = 7,
    MSCC_BOOL = 8,
    MSCC_FLOAT16 = 9,
    MSCC_BFLOAT16 = 10,
    MSCC_FLOAT32 = 11,
    MSCC_FLOAT64 = 12,
    MSCC_FLOAT8_E4M3FN = 13,
    MSCC_FLOAT8_E5M2 = 14,
    MSCC_FLOAT8_E4M3FNUZ = 15,
    MSCC_FLOAT8_E5M2FNUZ = 16,
    MSCC_COMPLEX32 = 17,
    MSCC_COMPLEX64 = 18,
    MSCC_COMPLEX128 = 19,
} mscc_dtype;

/* Inputs are combined in rank order, 8- and 16-bit floats in float32, and rounded once. */
typedef enum mscc_reduction {
    MSCC_SUM = 0,        /* on bool: or */
    MSCC_AVG = 1,        /* integers: the exact sum, divided and rounded towards zero */
    MSCC_PRODUCT = 2,    /* on bool: and */
    MSCC_MIN = 3,        /* a NaN wins */
    MSCC_MAX = 4,        /* a NaN wins */
    MSCC_PREMUL_SUM = 5, /* each rank's input times that rank's factor (mscc_call_options) */
    MSCC_BAND = 6,
    MSCC_BOR = 7,
    MSCC_BXOR = 8,
    MSCC_WRAPPING_AVG = 9, /* integers only: MSCC_SUM's result, divided, as in NCCL */
} mscc_reduction;

/* `count` elements at `data`. */
typedef struct mscc_block {
    void *data;
    size_t count;
} mscc_block;

/* ---- Communicators --------------------------------------------------------------------------- */

typedef struct mscc_comm mscc_comm;

/* A key-value store that all ranks reach. Both functions return 0 on success. Keys that an earlier
 * communicator left in it do no harm. It is used only during mscc_comm_create. */
typedef struct mscc_store {
    void *context;
    int (*set)(void *context, const char *key, const void *value, size_t bytes);
    /* Never waits. Copies at most `capacity` bytes, and sets `*bytes` to the value's size, or to 0
     * if the key is absent. */
    int (*get)(void *context, const char *key, void *value, size_t capacity, size_t *bytes);
} mscc_store;

/* Names one communicator that is about to start. Whoever holds it can join: treat it as secret. */
typedef struct mscc_unique_id {
    unsigned char bytes[128];
} mscc_unique_id;

/* One process makes the id and hands it to all ranks. It must live until they have joined. */
MSCC_API mscc_status mscc_unique_id_create(mscc_unique_id *out);

/* An id that names this process instead, and serves any number of communicators whose rank 0 it is:
 * see mscc_comm_options.root. No two calls give the same bytes. */
MSCC_API mscc_status mscc_root_id_create(mscc_unique_id *out);

typedef struct mscc_comm_options {
    uint32_t struct_size;
    int32_t rank;
    int32_t world_size;
    int32_t high_priority;    /* nonzero: mscc_comm_stream is a high-priority stream */
    int64_t timeout_ms;       /* how long to wait for a peer; default: MSCC_TIMEOUT */
    const mscc_store *store;  /* give this, */
    const mscc_unique_id *id; /* or this, or `address`, `root` or `parent` */

    /* What messages call the communicator. They show its first 31 characters. */
    const char *name;
    /* For a communicator within a larger job: each rank's global rank, which messages then use.
     * Creating it fails at once if another communicator has seen one of them die. */
    const int32_t *job_ranks;

    /* For a group that spans nodes. A process takes the network interface that routes to the
     * rendezvous host of its first communicator; the default is MASTER_ADDR. */
    const char *rendezvous_host;
    const char *host_id; /* in place of MSCC_HOST_ID */

    /* Where rank 0 listens for the others: "host:port" or "interface:host:port", with a name, an
     * IPv4 address or [an IPv6 address]. An address authenticates nobody: whoever reaches it can
     * join, unless all ranks also give a `token` of at most 127 bytes, which travels in the clear.
     */
    const char *address, *token;

    /* Entries such as "MSCC_PAIR_BYTES=32M", and then NULL. They take the place of the defaults, so
     * the environment still wins. Settings whose value is free text cannot be given. */
    const char *const *defaults;

    /* Another thread may store a nonzero value here, atomically, to make creation fail on all ranks
     * with MSCC_ERR_PEER. It is not read afterwards. */
    const int *cancel;

    /* Nonzero: its ranks are not numbered as in this process's job, and may belong to other jobs.
     */
    int64_t beyond_job;

    /* What it is for, in the user's words. Messages show it beside the name. */
    const char *description;

    /* Rank 0's mscc_root_id_create. */
    const mscc_unique_id *root;

    /* A communicator that has all of the new one's ranks, and each one's rank in it. Its other
     * ranks take no part, and may have died; it may have failed or been aborted. Without
     * `job_ranks`, the child of a whole job is the whole job from then on. */
    mscc_comm *parent;
    const int32_t *parent_ranks;

    /* With `root` or `parent`: the same on all ranks, and not that of another communicator which is
     * being made from it at the same time. */
    uint64_t key;

    /* 1 + a GPU. If all ranks of this node give one, creation ends with mscc_comm_prepare. */
    int64_t prepare_device;

    /* Nonzero on all ranks: the new communicator takes the place of `parent`, from which nothing
     * more is made. If a rank dies meanwhile, creation may succeed on only some survivors. Each
     * then replaces the one that it has, with the same `key`, and all get one communicator. */
    int64_t replaces_parent;
} mscc_comm_options;

/* Waits until all ranks have joined. By default it touches no GPU. Sets `*out` only on success. A
 * rank that fails before it has reached the others can tell them only through a store. */
MSCC_API mscc_status mscc_comm_create(const mscc_comm_options *options, mscc_comm **out);

/* Promises that this rank makes no more calls, and waits for at most `limit_ms` (negative: no limit
 * of its own) until its pending ones are over. Peers are told, so calls that can never match fail
 * without waiting for the timeout. A receive that nobody has waited for is given up once it alone
 * is left and a second has passed. Returns whether all is over, or the communicator has failed. */
MSCC_API int mscc_comm_close(mscc_comm *comm, int64_t limit_ms);

/* Closes the communicator and frees it. Ranks need not do this together. Objects of mscc_channels.h
 * put it off until they are gone too. Accepts NULL. */
MSCC_API void mscc_comm_destroy(mscc_comm *comm);

/* Fails the communicator on this rank: its pending calls give up. Never waits for a peer. */
MSCC_API void mscc_comm_abort(mscc_comm *comm);

/* MSCC_OK, or why the communicator failed. A CUDA call reports a fault here once it has run. */
MSCC_API mscc_status mscc_comm_check(mscc_comm *comm);

/* Waits for at most `limit_ms` (negative: no limit of its own) until this rank's pending calls are
 * over, then does mscc_comm_check. Running into the limit is MSCC_ERR_TIMEOUT, and is not final. */
MSCC_API mscc_status mscc_comm_drain(mscc_comm *comm, int64_t limit_ms);

/* Writes, cut to `capacity`, the ranks that are known to have ended, or to have destroyed the
 * communicator while it worked and not replaced it, and returns how many there are. After a failure
 * it waits a moment, until the news has reached every rank. */
MSCC_API size_t mscc_comm_lost_ranks(mscc_comm *comm, int32_t *ranks, size_t capacity);

/* Suspending waits for pending CUDA calls and gives the communicator's GPU memory back. Until it is
 * resumed a CUDA call is refused, and replaying a graph fails it; afterwards its graphs work again.
 * All ranks make both calls. */
MSCC_API mscc_status mscc_comm_suspend(mscc_comm *comm);
MSCC_API mscc_status mscc_comm_resume(mscc_comm *comm);

typedef struct mscc_gpu_memory {
    uint64_t suspendable, persistent; /* bytes that suspending gives back, or has; and the rest */
    uint64_t suspended;               /* 0 or 1 */
} mscc_gpu_memory;

MSCC_API mscc_gpu_memory mscc_comm_gpu_memory(const mscc_comm *comm);

/* Whether none of this rank's calls is pending. Never waits. */
MSCC_API int mscc_comm_is_idle(mscc_comm *comm);

/* A random number that is the same on all ranks. */
MSCC_API uint64_t mscc_comm_hash(const mscc_comm *comm);

MSCC_API int mscc_comm_rank(const mscc_comm *comm);
MSCC_API int mscc_comm_world_size(const mscc_comm *comm);
MSCC_API int mscc_comm_ranks_on_node(const mscc_comm *comm); /* this rank's */

/* A timeout counts the time that a call is blocked without progress. */
MSCC_API void mscc_comm_set_timeout(mscc_comm *comm, int64_t timeout_ms);

/* Lengthens all of this rank's timeouts, until the same amount is given with a minus sign. */
MSCC_API void mscc_comm_extend_timeout(mscc_comm *comm, int64_t change_ms);

/* Lengthens them until the next call is over. */
MSCC_API void mscc_comm_add_ephemeral_timeout(mscc_comm *comm, int64_t extra_ms);

/* A CUDA stream that only this communicator uses, for calls that should overlap computation. It is
 * never destroyed, and passes to a later communicator after this one. */
MSCC_API mscc_status mscc_comm_stream(mscc_comm *comm, int device, void **stream);

/* Does now what the first CUDA collective otherwise does: it waits for all ranks, and makes scratch
 * on `device`. Afterwards calls only enqueue, so one thread can make those of several ranks. */
MSCC_API mscc_status mscc_comm_prepare(mscc_comm *comm, int device);

/* The device of this thread's CUDA context, or 0 if it has none, as cudaGetDevice would say. */
MSCC_API mscc_status mscc_current_device(int *device);

/* Makes `stream` wait for what `other` holds now. Either may be capturing. */
MSCC_API mscc_status mscc_stream_wait(int device, void *stream, void *other);

/* Sets `*capturing` to whether a CUDA graph is being captured on `stream`. */
MSCC_API mscc_status mscc_stream_is_capturing(int device, void *stream, int *capturing);

/* ---- Calls ----------------------------------------------------------------------------------- */

typedef enum mscc_engine { MSCC_HOST = 0, MSCC_CUDA = 1 } mscc_engine;

/* What the program is doing about a pending send or receive on the host. */
typedef enum mscc_interest {
    MSCC_MAYBE_AWAITED = 0, /* its timeout starts again whenever its thread makes another call */
    MSCC_NOT_AWAITED = 1,   /* it has no timeout, and a receive may outlast its sender's group */
    MSCC_POLLED = 2,  /* no timeout either. Store it at each poll, since the library may reset it */
    MSCC_AWAITED = 3, /* a thread is blocked until it is over */
    MSCC_AWAITED_A_WHILE = 4, /* the same, with a limit of its own in place of the timeout */
} mscc_interest;

/* Where and how a call runs. NULL means host memory, and that the call returns when it is over.
 * Buffers, and `factor_at`, must stay valid until the call is over. */
typedef struct mscc_call_options {
    uint32_t struct_size;
    mscc_engine engine;

    /* MSCC_CUDA: the call is enqueued on `stream`, which may be capturing. A communicator stays
     * with the device of its first call, and its first collective waits for all ranks. */
    void *stream;
    int64_t device;

    /* MSCC_HOST: with `done` set, the call returns at once. If it returns MSCC_OK, `done` is called
     * once, on any thread and perhaps before that, with mscc_last_error set. It must not wait for
     * any call, or destroy the communicator: it may be holding up the thread that runs them. */
    void (*done)(void *context, mscc_status status);
    void *context;
    int64_t timeout_ms; /* MSCC_HOST: in place of the communicator's */

    /* MSCC_PREMUL_SUM: the factor, or, if `factor_at` is set, one real element of the call's dtype
     * in the engine's memory, which is read when the call runs. Integers need such an element, and
     * their products wrap. */
    double factor;
    const void *factor_at;

    /* Nonzero: the call checks its arguments and does nothing more. */
    int64_t check_only;

    /* In place of the one that the selector or the library would choose. */
    const struct mscc_algorithm *algorithm;

    /* In place of `factor`: an element in host memory, which is read before the call returns. */
    const void *factor_on_host;

    /* With `algorithm`, on a GPU: the most thread blocks, if that is fewer than the communicator's
     * limit. Ranks must agree on it. */
    int64_t blocks;

    /* Transfers with `done`: NULL, or a value that any thread may change, atomically, until then.
     */
    mscc_interest *interest;

    /* Transfers on a GPU: NULL, or where to put a ticket for mscc_await_transfers. Until that is
     * called their outputs count as unused, so a failure does not hold the stream. */
    uint64_t *ticket;

    /* Collectives on a GPU: the caching allocator's blocks that hold the call's buffers, with their
     * sizes in bytes. mscc_note_memory must be told when each is freed. */
    const mscc_block *storages;
    size_t storage_count;
} mscc_call_options;

/* In what follows `count` is the number of elements in one rank's block. A buffer named `inputs`
 * or `outputs` holds one block for each rank, in rank order. Any alignment works. A call is in
 * place when the input is the output, or this rank's block of it. Inputs that overlap an output in
 * any other way are copied first. Outputs may not overlap each other. */

MSCC_API mscc_status mscc_barrier(mscc_comm *comm, const mscc_call_options *options);

MSCC_API mscc_status mscc_all_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                                     mscc_dtype dtype, mscc_reduction reduction,
                                     const mscc_call_options *options);

/* `output` matters only on the root. */
MSCC_API mscc_status mscc_reduce(mscc_comm *comm, const void *input, void *output, size_t count,
                                 mscc_dtype dtype, mscc_reduction reduction, int root,
                                 const mscc_call_options *options);

/* `input` matters only on the root. */
MSCC_API mscc_status mscc_broadcast(mscc_comm *comm, const void *input, void *output, size_t count,
                                    mscc_dtype dtype, int root, const mscc_call_options *options);

MSCC_API mscc_status mscc_reduce_scatter(mscc_comm *comm, const void *inputs, void *output,
                                         size_t count, mscc_dtype dtype, mscc_reduction reduction,
                                         const mscc_call_options *options);

MSCC_API mscc_status mscc_all_gather(mscc_comm *comm, const void *input, void *outputs,
                                     size_t count, mscc_dtype dtype,
                                     const mscc_call_options *options);

/* `outputs` matters only on the root. */
MSCC_API mscc_status mscc_gather(mscc_comm *comm, const void *input, void *outputs, size_t count,
                                 mscc_dtype dtype, int root, const mscc_call_options *options);

/* `inputs` matters only on the root. */
MSCC_API mscc_status mscc_scatter(mscc_comm *comm, const void *inputs, void *output, size_t count,
                                  mscc_dtype dtype, int root, const mscc_call_options *options);

MSCC_API mscc_status mscc_all_to_all(mscc_comm *comm, const void *inputs, void *outputs,
                                     size_t count, mscc_dtype dtype,
                                     const mscc_call_options *options);

/* The same operations on blocks that lie anywhere: `inputs` and `outputs` are arrays with an entry
 * for each rank, and are read before the call returns. Counts may differ from block to block,
 * except in gather and scatter. Ranks may mix the two forms in one call. */

MSCC_API mscc_status mscc_reduce_scatter_blocks(mscc_comm *comm, const mscc_block *inputs,
                                                mscc_block output, mscc_dtype dtype,
                                                mscc_reduction reduction,
                                                const mscc_call_options *options);

MSCC_API mscc_status mscc_all_gather_blocks(mscc_comm *comm, mscc_block input,
                                            const mscc_block *outputs, mscc_dtype dtype,
                                            const mscc_call_options *options);

MSCC_API mscc_status mscc_gather_blocks(mscc_comm *comm, mscc_block input,
                                        const mscc_block *outputs, mscc_dtype dtype, int root,
                                        const mscc_call_options *options);

MSCC_API mscc_status mscc_scatter_blocks(mscc_comm *comm, const mscc_block *inputs,
                                         mscc_block output, mscc_dtype dtype, int root,
                                         const mscc_call_options *options);

MSCC_API mscc_status mscc_all_to_all_blocks(mscc_comm *comm, const mscc_block *inputs,
                                            const mscc_block *outputs, mscc_dtype dtype,
                                            const mscc_call_options *options);

/* ---- Groups of collectives ------------------------------------------------------------------- */

/* The functions that can be grouped. */
typedef enum mscc_collective {
    MSCC_ALL_REDUCE = 1,
    MSCC_REDUCE_TO_ROOT = 2, /* mscc_reduce */
    MSCC_BROADCAST = 3,
    MSCC_REDUCE_SCATTER = 4,
    MSCC_ALL_GATHER = 5,
} mscc_collective;

typedef struct mscc_grouped_call {
    mscc_collective collective;
    const void *input;
    void *output;
    size_t count;
    mscc_dtype dtype;
    mscc_reduction reduction; /* these two are ignored where the function has none */
    int32_t root;
} mscc_grouped_call;

/* Makes the calls in their order, in few launches. All ranks must group them alike. Neighbouring
 * small calls are merged, and so are neighbouring broadcasts, or reduces, with different roots,
 * unless their buffers overlap, which must then be so on all ranks. The array is read before the
 * call returns. */
MSCC_API mscc_status mscc_group(mscc_comm *comm, const mscc_grouped_call *calls, size_t count,
                                const mscc_call_options *options);

/* ---- Point to point -------------------------------------------------------------------------- */

/* Transfers concern only their two ranks, which may be the same one. They hold up neither
 * collectives nor other pairs, nor the opposite direction. A send is over when its data has left
 * the buffer: with no receiver, as long as it fits in what is free of MSCC_PAIR_BYTES. A send and
 * its receive must agree on count and dtype. A send to a rank that is known to have gone fails.
 *
 * On the host a receive takes the sender's oldest message with its tag. On a GPU messages are
 * received in the order sent, and a send and its receive must agree on the tag too. */

typedef enum mscc_direction { MSCC_SEND = 0, MSCC_RECV = 1 } mscc_direction;

enum { MSCC_ANY_RANK = -1 }; /* the peer of a receive on the host */

typedef struct mscc_transfer {
    mscc_block block;
    mscc_dtype dtype;
    mscc_direction direction;
    int32_t peer, tag;
    int *sender; /* NULL, or where a receive on the host puts its sender's rank */
} mscc_transfer;

/* Runs the transfers side by side, so that their order between different peers and directions does
 * not matter. The array is read before the call returns. A send whose data a receive of the batch
 * overwrites sends what was there before, from a temporary copy. */
MSCC_API mscc_status mscc_batch(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                                const mscc_call_options *options);

/* Batches of one, with tag 0. */
MSCC_API mscc_status mscc_send(mscc_comm *comm, const void *input, size_t count, mscc_dtype dtype,
                               int peer, const mscc_call_options *options);
MSCC_API mscc_status mscc_recv(mscc_comm *comm, void *output, size_t count, mscc_dtype dtype,
                               int peer, const mscc_call_options *options);

/* Does now what the first GPU transfer with `peer` in that direction otherwise does: it pins
 * memory, which may wait for running kernels. A thread that drives several GPUs calls it for all
 * before it launches on any. It does not wait for the peer to make a call. */
MSCC_API mscc_status mscc_comm_connect(mscc_comm *comm, int device, int peer,
                                       mscc_direction direction);

/* Like mscc_comm_stream, but only for transfers with one peer in one direction. */
MSCC_API mscc_status mscc_comm_transfer_stream(mscc_comm *comm, int device, int peer,
                                               mscc_direction direction, void **stream);

#ifdef __cplusplus
}
#endif

#include "mscc_algorithms.h"
#include "mscc_bindings.h"
#include "mscc_cache.h"
#include "mscc_channels.h"
#include "mscc_fused.h"
#include "mscc_info.h"
#include "mscc_moe.h"

#endif
