// A communicator as a backend and its Works share it. Either may outlive the other.
#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "mscc.h"

namespace mscc {

// A wait that Ctrl-C ended.
struct Interrupted : c10::DistBackendError {
    using DistBackendError::DistBackendError;
};

// The exception for a status and this thread's message: ValueError for bad input, otherwise
// DistBackendError.
std::exception_ptr errorFor(mscc_status status);
void raiseUnlessOk(mscc_status status);

class Handle {
  public:
    // Fills in the options' store.
    Handle(c10d::Store &store, mscc_comm_options options);
    ~Handle();

    // Both keep the communicator alive for the caller. Once it is closed, find() returns null and
    // get() throws.
    std::shared_ptr<mscc_comm> find() const;
    std::shared_ptr<mscc_comm> get() const;

    // Throws the communicator's verdict, if it has one.
    void check() const;

    // Destroys the communicator once its calls are over. May be called again.
    void close() noexcept;
    void abort();

    // Making a CUDA event costs more than recording one.
    c10::Event takeEvent();
    void returnEvent(c10::Event event);

  private:
    mutable std::mutex mutex_;
    std::shared_ptr<mscc_comm> comm_;
    std::exception_ptr aborted_;
    std::vector<c10::Event> events_;
};

}  // namespace mscc
