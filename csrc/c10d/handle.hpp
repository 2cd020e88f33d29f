// A communicator as a backend and its Works share it. Either may outlive the other.
#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "callbacks.hpp"
#include "errors.hpp"
#include "readers.hpp"

namespace mscc {

class Handle {
  public:
    // Fills in the options' store, if there is one.
    Handle(c10d::Store *store, mscc_comm_options options);

    // One that has no communicator, for this reason.
    explicit Handle(const std::string &reason);
    ~Handle();

    // Both keep the communicator alive for the caller. get() throws once closing has begun, and
    // find() returns null once that is over.
    std::shared_ptr<mscc_comm> find() const;
    std::shared_ptr<mscc_comm> get() const;

    // Throws the group's error, if there is one.
    void check() const;

    // Follows a wait for the whole GPU, which is also one for transfers whose Works nobody has
    // used.
    void checkUnusedTransfers();

    // Throws if closing may have given up the receive that has this ticket.
    void checkAfterClosing(uint64_t ticket) const;

    // Of a call, once the communicator has gone. A collective's ticket is 0.
    mscc_status statusAfterClosing(uint64_t ticket) const;

    // Whether this process is a fork of the one that made it, and so has none of its threads.
    bool isInherited() const;
    void refuseIfInherited() const;

    // Destroys the communicator once its calls are over. May be called again.
    void close() noexcept;
    void abort();

    // Gives up the pending calls, or not, and counts the group's error as known to the program.
    void acknowledge(bool abort);

    // Once, if the group has failed other than by abort().
    void startFailureHooks();
    void setFailureHook(int64_t id, std::function<void()> hook);  // null removes it
    void takeFailureHooks(Handle &from);

    // Closes them side by side, since a peer may be waiting in any of them.
    static void closeAll(const std::vector<std::shared_ptr<Handle>> &handles);

    // Making a CUDA event costs more than recording one.
    c10::Event takeEvent();
    void returnEvent(c10::Event event);

    Readers readers;
    const std::shared_ptr<CallbackQueue> callbacks = std::make_shared<CallbackQueue>();

  private:
    std::shared_ptr<mscc_comm> beginClosing();
    void endClosing(std::shared_ptr<mscc_comm> &comm);

    const unsigned generation_;
    mutable std::mutex mutex_;
    std::shared_ptr<mscc_comm> comm_;
    bool isClosing_ = false;
    std::optional<std::pair<mscc_status, std::string>> commError_;  // these two once it is closed
    uint64_t firstGivenUp_ = 0;
    std::atomic<uint64_t> unusedFailuresSeen_{0};
    std::vector<c10::Event> events_;
    std::map<int64_t, std::function<void()>> failureHooks_;
    bool haveHooksStarted_ = false;
};

}  // namespace mscc
