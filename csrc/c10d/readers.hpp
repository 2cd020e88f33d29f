// Raises a failed CUDA call's error in the threads that could read its output.
//
// The call has long returned, and such a thread may be inside torch.cuda.synchronize() or
// Tensor.cpu(), which know nothing of us. But the failed kernel holds its stream until we say so,
// and by then the exception is pending: Python raises it as soon as that function returns, as it
// does KeyboardInterrupt. A thread that gets the error from one of our own functions first is
// spared it.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "mscc.h"

namespace mscc {

struct Thread;

// The threads that have given one communicator work on a GPU.
class Readers {
  public:
    // It must outlive the communicator.
    void watch(mscc_comm *comm);

    // For a communicator that only graphs and users' kernels use.
    static void watchAnyThread(mscc_comm *comm);

  private:
    friend class Reading;

    struct Use {
        std::weak_ptr<Thread> thread;
        uint64_t at;
    };

    void noteUse(mscc_comm *comm);
    static int onFailure(void *context, mscc_status status, const char *text, int unseen);

    uint64_t watchedSince_ = 1;  // what was launched earlier is not this communicator's
    std::vector<Use> uses_;
    std::atomic<uint64_t> latestThread_{0}, latestAt_{0};
    std::atomic<uint64_t> begun_{0}, ended_{0};  // Readings
};

// Exists while this thread makes a CUDA call, or has its stream wait for one. `comm` may be null.
class Reading {
  public:
    Reading(Readers &readers, mscc_comm *comm) : readers_(readers) {
        readers_.begun_++;
        if (comm != nullptr) readers_.noteUse(comm);
    }
    ~Reading() { readers_.ended_++; }

  private:
    Readers &readers_;
};

// With the GIL, before all else.
void startRaising();

// Without the GIL, before the interpreter goes down.
void stopRaising();

// Before this thread replays a graph or launches a user's kernel, whichever communicator's.
void noteLaunch();

// This thread is being given an error by one of our functions.
void noteTold(mscc_status status, const std::string &text);

// Whether this thread has had this error before, or the loss of a rank for another such loss.
bool wasTold(mscc_status status, const std::string &text);

// The main thread is about to get KeyboardInterrupt. Async-signal-safe.
void noteInterrupt();

}  // namespace mscc
