/* The part of mscc.h for those who write their own communication kernels: memory that peers can
 * reach, connections, semaphores, and the handles that kernels use through mscc_device.h.
 *
 * Ownership. Each object keeps alive those that it was made from, the communicator too, so they may
 * be destroyed in any order. Destroying accepts NULL. Like cudaFree it may wait for the GPU, and so
 * must not happen during a graph capture. A handle is good as long as its objects are.
 *
 * Devices. `device` is a CUDA ordinal, or MSCC_CPU for host memory and host threads.
 *
 * Faults. Every wait has the communicator's time-out, and ends if its peer has gone. It then fails
 * the communicator, as a put outside registered memory does. */
#ifndef MSCC_CHANNELS_H
#define MSCC_CHANNELS_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MSCC_CPU = -1 };

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Zeroed memory that the ranks of a node can map. Each allocation takes a file descriptor, and on a
 * GPU whole pages of 2 MiB. It lasts until it has been freed and is no longer registered. */
MSCC_API mscc_status mscc_alloc(int device, size_t bytes, void **data);
MSCC_API mscc_status mscc_free(void *data);

/* The same for torch's CUDAPluggableAllocator. The first returns NULL on failure. */
MSCC_API void *mscc_pool_alloc(size_t bytes, int device, void *stream);
MSCC_API void mscc_pool_free(void *data, size_t bytes, int device, void *stream);

/* Where `bytes` bytes at `data` are. Fails if the process has no such memory. */
MSCC_API mscc_status mscc_locate(const void *data, size_t bytes, int *device);

/* Bits of a mask. The first two work within a node; the others anywhere. */
typedef enum mscc_medium {
    MSCC_CUDA_IPC = 1 << 0,      /* GPU memory from cudaMalloc or mscc_alloc */
    MSCC_SHARED_MEMORY = 1 << 1, /* host memory from mscc_alloc */
    MSCC_ETHERNET = 1 << 2,      /* any memory, over TCP */
    MSCC_IB0 = 1 << 3,           /* any memory, over verbs; port k of 0 to 7 is MSCC_IB0 << k */
    MSCC_ALL_MEDIA = (MSCC_IB0 << 8) - 1,
} mscc_medium;

/* A range of this rank's memory that peers may write to, or a peer's. */
typedef struct mscc_memory mscc_memory;

/* `media` is a mask of the transports that may reach it: 0 if it is only a source. The caller keeps
 * the range allocated for as long as it is registered here, or received by a peer of this node. */
MSCC_API mscc_status mscc_memory_register(mscc_comm *comm, void *data, size_t bytes, unsigned media,
                                          mscc_memory **out);

/* Never waits. A peer receives memories with the same tag in the order sent, and maps them for
 * `device` if it can. These tags are separate from those of sends and receives. */
MSCC_API mscc_status mscc_memory_send(mscc_memory *memory, int peer, int tag);
MSCC_API mscc_status mscc_memory_recv(mscc_comm *comm, int peer, int tag, int device,
                                      mscc_memory **out);

/* Its address in this process, or NULL for a peer's that is not mapped. */
MSCC_API void *mscc_memory_data(const mscc_memory *memory);
MSCC_API size_t mscc_memory_size(const mscc_memory *memory);
MSCC_API void mscc_memory_destroy(mscc_memory *memory);

/* ---- Connections ----------------------------------------------------------------------------- */

typedef struct mscc_connection mscc_connection;

/* Both ends open it with one tag, which never waits, and then finish it, which waits for the peer
 * to have opened. Finish those with the same peer and tag in the order of their opening. It serves
 * host memory and, unless that is MSCC_CPU, the memory and kernels of `device`. */
MSCC_API mscc_status mscc_connection_open(mscc_comm *comm, int peer, int tag, mscc_medium medium,
                                          int device, mscc_connection **out);
MSCC_API mscc_status mscc_connection_finish(mscc_connection *connection);

/* Copies from this rank's memory to the peer's, by a copy engine or over the network. It is not
 * stream-ordered: the source must be ready, and stay so until a flush, which waits until all is
 * there. */
MSCC_API mscc_status mscc_connection_write(mscc_connection *connection, mscc_memory *to,
                                           uint64_t to_offset, mscc_memory *from,
                                           uint64_t from_offset, uint64_t bytes);
MSCC_API mscc_status mscc_connection_flush(mscc_connection *connection);
MSCC_API void mscc_connection_destroy(mscc_connection *connection);

/* ---- Semaphores ------------------------------------------------------------------------------ */

/* Each wait at one end takes one signal of the other, and then sees what preceded that signal. */
typedef struct mscc_semaphore mscc_semaphore;

/* Who signals, and who waits. Kernels run on the connection's device. */
typedef enum mscc_semaphore_kind {
    MSCC_HOST_TO_HOST = 0,
    MSCC_HOST_TO_KERNEL = 1,   /* for port channels, whose proxy signals */
    MSCC_KERNEL_TO_KERNEL = 2, /* for memory channels */
} mscc_semaphore_kind;

/* The nth of a kind on a connection pairs with the peer's nth; there can be 4,096. Creating never
 * waits, but the first signal or handle waits until the peer has made one of that kind. */
MSCC_API mscc_status mscc_semaphore_create(mscc_connection *connection, mscc_semaphore_kind kind,
                                           mscc_semaphore **out);

/* From the host. A signal follows the connection's earlier writes. One thread at a time may wait or
 * poll; polling takes a signal if there is one. */
MSCC_API mscc_status mscc_semaphore_signal(mscc_semaphore *semaphore);
MSCC_API mscc_status mscc_semaphore_wait(mscc_semaphore *semaphore);
MSCC_API mscc_status mscc_semaphore_poll(mscc_semaphore *semaphore, int *signalled);
MSCC_API void mscc_semaphore_destroy(mscc_semaphore *semaphore);

/* ---- Handles for kernels --------------------------------------------------------------------- */

typedef struct mscc_span {
    char *data;
    uint64_t bytes;
} mscc_span;

/* Of the memory behind handles. A kernel that was compiled with another version than the library's
 * touches none of it, and fails the communicator with an error that says so. */
#define MSCC_LAYOUT_VERSION 2

typedef struct mscc_semaphore_handle {
    uint64_t layout;
    struct mscc_channel_status *channel_status;
    struct mscc_semaphore_state *own, *peer;
} mscc_semaphore_handle;

MSCC_API mscc_status mscc_semaphore_get_handle(mscc_semaphore *semaphore,
                                               mscc_semaphore_handle *out);

/* A kernel loads from and stores to the peer's memory itself. */
typedef struct mscc_memory_channel {
    mscc_semaphore_handle semaphore;
    mscc_span remote, local, scratch;
} mscc_memory_channel;

/* `scratch`, which may be NULL, is this rank's memory that the peer puts packets in. */
MSCC_API mscc_status mscc_memory_channel_get(mscc_semaphore *semaphore, mscc_memory *remote,
                                             mscc_memory *local, mscc_memory *scratch,
                                             mscc_memory_channel *out);

/* A thread that carries out what kernels ask of port channels, in order. It keeps what is added to
 * it until it is destroyed. Stopping first finishes what has been asked. */
typedef struct mscc_proxy_service mscc_proxy_service;

MSCC_API mscc_status mscc_proxy_service_create(mscc_proxy_service **out);
MSCC_API mscc_status mscc_proxy_service_start(mscc_proxy_service *service);
MSCC_API void mscc_proxy_service_stop(mscc_proxy_service *service);
MSCC_API mscc_status mscc_proxy_service_add_memory(mscc_proxy_service *service, mscc_memory *memory,
                                                   uint32_t *id);
MSCC_API mscc_status mscc_proxy_service_add_semaphore(mscc_proxy_service *service,
                                                      mscc_semaphore *semaphore, uint32_t *id);
MSCC_API void mscc_proxy_service_destroy(mscc_proxy_service *service);

typedef struct mscc_port_channel {
    mscc_semaphore_handle semaphore;
    struct mscc_fifo *fifo;
    struct mscc_port_state *state;
    uint64_t semaphore_id;
    uint32_t remote_id, local_id; /* a kernel may set these in its copy */
} mscc_port_channel;

#define MSCC_NO_MEMORY UINT32_MAX /* as both ids: the kernel sets them */

MSCC_API mscc_status mscc_port_channel_get(mscc_proxy_service *service, uint32_t semaphore_id,
                                           uint32_t remote_id, uint32_t local_id,
                                           mscc_port_channel *out);

/* ---- Switch channels (NVLS) ------------------------------------------------------------------ */

/* One address for a buffer of each of several GPUs. */
typedef struct mscc_switch_channel {
    char *multicast;
    mscc_span local;
} mscc_switch_channel;

typedef struct mscc_switch_binding mscc_switch_binding;

/* These two are collectives of `ranks`, which share a node. All of them get the same answer, and
 * MSCC_ERR_UNSUPPORTED says which has no multicast, or found wrong data in it. Binding checks that
 * first, and takes the first `bytes` bytes of an allocation of mscc_alloc. */
MSCC_API mscc_status mscc_switch_check(mscc_comm *comm, const int *ranks, int count, int device);
MSCC_API mscc_status mscc_switch_bind(mscc_comm *comm, const int *ranks, int count, int device,
                                      void *data, size_t bytes, mscc_switch_binding **binding,
                                      mscc_switch_channel *channel);
MSCC_API void mscc_switch_unbind(mscc_switch_binding *binding);

/* ---- Running a kernel without the CUDA runtime ----------------------------------------------- */

/* `image` is a cubin, a fatbin or PTX, and stays loaded. Loading waits for the GPU. */
MSCC_API mscc_status mscc_kernel_load(int device, const void *image, const char *name,
                                      void **kernel);

typedef struct mscc_launch_options {
    uint32_t struct_size;
    int32_t device;
    void *stream;
    uint32_t blocks, threads, shared_bytes;
    uint32_t overlap; /* nonzero for a kernel that begins with mscc_await_stream */
} mscc_launch_options;

/* `arguments` holds a pointer to each of the kernel's arguments. */
MSCC_API mscc_status mscc_kernel_launch(void *kernel, const mscc_launch_options *options,
                                        void **arguments);

#ifdef __cplusplus
}
#endif

#endif
