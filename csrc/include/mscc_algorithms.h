/* The part of mscc.h for choosing a collective's algorithm, or supplying one. */
#ifndef MSCC_ALGORITHMS_H
#define MSCC_ALGORITHMS_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The algorithm of each mscc_collective but MSCC_REDUCE_TO_ROOT can be chosen. All ranks must make
 * the same choice. These are the arguments of such a call. */
typedef struct mscc_invocation {
    uint32_t struct_size;
    mscc_collective collective;
    const void *input;
    void *output;
    size_t count;
    mscc_dtype dtype;
    mscc_reduction reduction;
    int32_t root, device; /* a CUDA ordinal, or MSCC_CPU */
    void *stream;
    int32_t rank, world_size;
} mscc_invocation;

/* One of the library's, or the user's own. `run` enqueues its kernels on the stream or, on the
 * host, does the work, in turn with the communicator's other collectives, of which it may make
 * none. Its failure, whose message it sets with mscc_set_last_error, is final. Nothing checks that
 * ranks agree on its arguments. */
typedef struct mscc_algorithm {
    uint32_t struct_size;
    mscc_collective collective;
    const char *name;
    mscc_status (*run)(void *context, const mscc_invocation *call);
    void *context;
} mscc_algorithm;

/* The library's algorithm numbered `index`, from 0, or NULL past the last. */
MSCC_API const mscc_algorithm *mscc_algorithm_at(size_t index);

/* MSCC_OK unless `device` lacks what it needs; the message then names one to use instead. */
MSCC_API mscc_status mscc_algorithm_check(const mscc_algorithm *algorithm, int device);

/* Asked on the caller's thread in each such call, but not in those with MSCC_PREMUL_SUM. It may set
 * `*chosen`; its failure is the call's, and is not final. Set it, or NULL, between calls. */
typedef mscc_status (*mscc_selector)(void *context, const mscc_invocation *call,
                                     const mscc_algorithm **chosen);
MSCC_API mscc_status mscc_comm_set_selector(mscc_comm *comm, mscc_selector selector, void *context);

MSCC_API void mscc_set_last_error(const char *text);

/* Reads a plan (docs/plans.md) from a file or from memory, and verifies it. It stays loaded, and
 * loading it again gives the same algorithm. Messages call the text `origin`, which may be NULL. */
MSCC_API mscc_status mscc_plan_load(const char *path, const mscc_algorithm **out);
MSCC_API mscc_status mscc_plan_parse(const char *text, size_t bytes, const char *origin,
                                     const mscc_algorithm **out);

/* Whether MSCC_TUNING would accept a file. */
MSCC_API mscc_status mscc_tuning_check(const char *path);

/* Writes a JSON object of under 1 KiB with what a tuning table is keyed by ("device", "hardware",
 * "link" and "nodes") and the most "blocks" of a kernel. "nodes" is empty for more ranks than a
 * plan can have. For a GPU this first does mscc_comm_prepare. */
MSCC_API mscc_status mscc_comm_describe(mscc_comm *comm, int device, char *text, size_t capacity);

/* Writes a JSON object of under 4 KiB that says what joins this rank to those of its node:
 * "fabric", the slowest link of any pair, and "peers", each with its "rank", its "link" and, if
 * that is host memory, the "obstacle" to peer access and whether that is a "fault" of the machine.
 * A GPU also has its "bus_id", "socket" and "nvlinks". For a GPU this first does mscc_comm_prepare.
 */
MSCC_API mscc_status mscc_comm_describe_links(mscc_comm *comm, int device, char *text,
                                              size_t capacity);

/* The algorithm that the cost model picks for a sum or a copy of `count` elements, once its buffers
 * are mapped, and the time that it expects. MSCC_ERR_UNSUPPORTED over several nodes. */
MSCC_API mscc_status mscc_comm_predict(mscc_comm *comm, int device, mscc_collective collective,
                                       size_t count, mscc_dtype dtype, const char **algorithm,
                                       double *microseconds);

#ifdef __cplusplus
}
#endif

#endif
