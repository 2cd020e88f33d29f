/* The part of mscc.h for the bindings of other languages, such as the PyTorch backend. */
#ifndef MSCC_BINDINGS_H
#define MSCC_BINDINGS_H

#include "mscc.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Runs `function` in turn with the communicator's collectives, as if it were one that needs no
 * peer. On the host it does its work then. For a GPU it is called at once, and what it enqueues on
 * the stream runs then. It may make no call, and its failure is final. */
MSCC_API mscc_status mscc_run_in_turn(mscc_comm *comm, mscc_status (*function)(void *context),
                                      void *context, const mscc_call_options *options);

/* Says that this thread is about to use the batch that got `ticket`. One transfer for each of its
 * peers and directions is enough. Returns whether it has failed already, and let its stream go on.
 */
MSCC_API int mscc_await_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                                  uint64_t ticket);

/* The same answer, without saying so. */
MSCC_API int mscc_transfers_have_failed(mscc_comm *comm, const mscc_transfer *transfers,
                                        size_t count, uint64_t ticket);

/* Says that this thread is polling it. Returns whether it should count as pending though its stream
 * has gone on: its sender has left, and the program does not seem to need the message. */
MSCC_API int mscc_poll_transfers(mscc_comm *comm, const mscc_transfer *transfers, size_t count,
                                 uint64_t ticket);

typedef struct mscc_unused_failures {
    uint64_t count, first_ticket;
} mscc_unused_failures;

/* The batches with a ticket that have failed before anybody used them, and so held no stream. */
MSCC_API mscc_unused_failures mscc_comm_unused_failures(mscc_comm *comm);

/* Says that this thread is not blocked, as any call does: see MSCC_MAYBE_AWAITED. */
MSCC_API void mscc_note_progress(void);

/* mscc_comm_check, for a watchdog: the failure does not count as having reached the program. */
MSCC_API mscc_status mscc_comm_peek(mscc_comm *comm);

/* Says that the program may read a failed call's output without having been told. The process ends
 * unless a function returns the failure within ten seconds, and before mscc_comm_destroy. */
MSCC_API void mscc_comm_require_check(mscc_comm *comm);

/* Tells the program of a failure that holds a stream. The library's own thread calls it every 20 ms
 * until it returns nonzero, and only then lets the streams go on. It may neither wait nor call the
 * library. `unseen` is nonzero if graphs or users' kernels may be among what has failed. */
typedef int (*mscc_failure_handler)(void *context, mscc_status status, const char *text,
                                    int unseen);
MSCC_API void mscc_comm_set_failure_handler(mscc_comm *comm, mscc_failure_handler handler,
                                            void *context);

/* Once its streams have been released, a communicator's later failures no longer hold them. This
 * undoes that, for a program that is about to replay a graph. */
MSCC_API void mscc_hold_streams_again(void);

/* These two go around the launch of a graph that may hold calls, on one thread. The first waits
 * while a peer's memory is being unmapped, which would otherwise wait for the graph. */
MSCC_API void mscc_begin_launch(void);
MSCC_API void mscc_end_launch(void);

/* Gives a communicator that has made no call another name and description. Either may be NULL. */
MSCC_API mscc_status mscc_comm_rename(mscc_comm *comm, const char *name, const char *description);

typedef enum mscc_notice {
    MSCC_COMM_HAS_FAILED = 0, /* some communicator, and not by mscc_comm_abort */
    MSCC_IS_ROOT_CAUSE = 1,   /* this process has held up a call until it timed out */
} mscc_notice;

/* For diagnostics, such as printing stacks. `observer` may neither wait nor call the library. */
MSCC_API void mscc_set_observer(void (*observer)(mscc_notice notice));

/* Lets this thread query CUDA events, for good, while other threads capture graphs. */
MSCC_API mscc_status mscc_relax_capture_mode(int device);

/* Communicators that end from now on tell their peers that this process has exited. */
MSCC_API void mscc_announce_exit(void);

/* Where else to look for a relative MSCC_PLANS or MSCC_TUNING. The default is the working directory
 * in which the library was loaded. */
MSCC_API void mscc_set_start_folder(const char *path);

#ifdef __cplusplus
}
#endif

#endif
