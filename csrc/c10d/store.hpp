// A c10d store as libmscc wants one: it never waits for long. A TCPStore whose host is stopped
// would wait for ever, and keep a set-up from noticing its time-out or Ctrl-C.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

#include "mscc.h"

namespace mscc {

// The host of a TCPStore, through any prefixes. Empty for other stores.
inline std::string hostOf(c10d::Store &store) {
    if (auto *prefixed = dynamic_cast<c10d::PrefixStore *>(&store)) {
        return hostOf(*prefixed->getUnderlyingNonPrefixStore());
    }
    const auto *tcp = dynamic_cast<const c10d::TCPStore *>(&store);
    return tcp != nullptr ? tcp->getHost() : "";
}

class StoreAdapter {
  public:
    explicit StoreAdapter(c10d::Store *store)
        : store_(c10::intrusive_ptr<c10d::Store>::reclaim_copy(store)) {}

    mscc_store callbacks() { return {this, set, get}; }

    // The store's own exception, which says more than libmscc can.
    const std::string &failure() const { return failure_; }

  private:
    using Value = std::vector<uint8_t>;
    static constexpr auto kStoreWait = std::chrono::milliseconds(200);

    // Runs it on a detached thread, or on this one if no thread can be started.
    static std::future<Value> startDetached(std::function<Value()> action) {
        const auto task = std::make_shared<std::packaged_task<Value()>>(std::move(action));
        auto answer = task->get_future();
        try {
            std::thread([task] { (*task)(); }).detach();
        } catch (const std::system_error &) {
            (*task)();
        }
        return answer;
    }

    static int set(void *context, const char *key, const void *value, size_t bytes) {
        auto *self = static_cast<StoreAdapter *>(context);
        const auto *first = static_cast<const uint8_t *>(value);
        Value copy(first, first + bytes);
        auto answer = startDetached([store = self->store_, name = std::string(key), copy] {
            store->set(name, copy);
            return Value();
        });
        return self->await(answer, copy);
    }

    static int get(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
        auto *self = static_cast<StoreAdapter *>(context);
        auto &answer = self->questions_[key];
        if (!answer.valid()) {
            answer = startDetached([store = self->store_, name = std::string(key)] {
                return store->check({name}) ? store->get(name) : Value();
            });
        }
        Value found;
        const int outcome = self->await(answer, found);
        std::copy_n(found.begin(), std::min(found.size(), capacity), static_cast<uint8_t *>(value));
        *bytes = found.size();
        return outcome;
    }

    // Leaves `value` alone while the answer is outstanding.
    int await(std::future<Value> &answer, Value &value) {
        try {
            if (answer.wait_for(kStoreWait) == std::future_status::ready) value = answer.get();
            return 0;
        } catch (const std::exception &error) {
            failure_ = c10::GetExceptionString(error);
            return 1;
        }
    }

    c10::intrusive_ptr<c10d::Store> store_;
    std::map<std::string, std::future<Value>> questions_;  // by key; the next get takes them up
    std::string failure_;
};

}  // namespace mscc
