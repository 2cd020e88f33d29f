/* Error messages for faults and calls. They name ranks by global rank, and docs/errors.md explains
 * each of them. Everything here is under the service lock. */
#pragma once

#include "base/text.h"
#include "comm/comm.h"

/* A call that was waiting. */
typedef struct mscc_stalled_call {
    mscc_engine engine;
    uint32_t kind;     /* of its signature */
    uint64_t number;   /* from 0 */
    mscc_ranks absent; /* the ranks that it waited for */
} mscc_stalled_call;

/* A set-up's wait, by what the absent ranks have yet to do. */
typedef enum mscc_stage {
    MSCC_JOINING,
    MSCC_SETTING_UP,
    MSCC_STARTING_GPU,
    MSCC_SUSPENDING,
    MSCC_PAIRING,
    MSCC_DELIVERING
} mscc_stage;

/* Such a wait as a call, whose number is its stage. */
mscc_stalled_call mscc_stalled_set_up(mscc_stage stage, mscc_ranks absent);

#define MSCC_NETWORK_ADVICE \
    "check the network and its firewall, or choose an interface with MSCC_SOCKET_IFNAME"

/* These set this thread's message and return its status. */
mscc_status mscc_describe_fault(const mscc_comm *comm, const mscc_fault *fault, mscc_engine engine);
mscc_status mscc_describe_time_out(const mscc_comm *comm, mscc_stalled_call wait,
                                   int64_t timeout_ms);
mscc_status mscc_describe_interrupt(const mscc_comm *comm, mscc_stalled_call wait);
mscc_status mscc_describe_early_gpu_call(const mscc_comm *comm, mscc_stalled_call barrier,
                                         int peer);
mscc_status mscc_describe_reset(const mscc_comm *comm, int peer);
mscc_status mscc_describe_gone_receiver(const mscc_comm *comm, int peer);
mscc_status mscc_describe_set_up_departure(const mscc_comm *comm, int peer, mscc_presence presence);
mscc_status mscc_describe_set_up_time_out(const mscc_comm *comm, mscc_stage stage,
                                          mscc_ranks absent);
mscc_status mscc_describe_set_up_interrupt(const mscc_comm *comm, mscc_ranks absent);

/* Appends the warning for a wait that has lasted `nanoseconds`. */
const char *mscc_say_long_wait(mscc_text *text, const mscc_comm *comm, mscc_stalled_call wait,
                               int64_t nanoseconds);

/* These append "all_reduce (CUDA call 7 of group 3, "tp")", and "group 3, "tp"". */
const char *mscc_say_call(mscc_text *text, const mscc_comm *comm, mscc_stalled_call wait);
const char *mscc_say_label(mscc_text *text, const mscc_comm *comm);

/* Whether a local peer has made the call that `wait` is, and its GPU has yet to reach it. */
bool mscc_gpu_is_behind(const mscc_comm *comm, int peer, const mscc_stalled_call *wait);

/* Fills in the reply to a peer's status query, but for its chain. */
void mscc_make_status_reply(const mscc_comm *comm, mscc_status_reply *status_reply);

/* Appends a line for each of this process's latest `most` calls, oldest first. */
void mscc_say_recent_calls(mscc_text *text, int most);

/* Appends "all_reduce(count=8, dtype=float32, op=SUM) as CUDA call 7 of group 0". */
const char *mscc_say_entry(mscc_text *text, const mscc_entry *entry);
