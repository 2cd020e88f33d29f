// The exceptions that Python sees.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "mscc.h"

namespace mscc {

// A wait that Ctrl-C ended.
struct Interrupted : c10::DistBackendError {
    using DistBackendError::DistBackendError;
};

// Bad input is a torch_mscc.ArgumentError. It takes the GIL.
[[noreturn]] void raiseArgumentError(const std::string &message);

template <class... Words>
void require(bool condition, const Words &...words) {
    if (!condition) raiseArgumentError(c10::str(words...));
}

[[noreturn]] void raiseBackendError(const std::string &message);

// For a status and this thread's message. All but bad input is a DistBackendError.
[[noreturn]] void raiseStatus(mscc_status status, const std::string &message);

inline void raiseUnlessOk(mscc_status status) {
    if (status != MSCC_OK) raiseStatus(status, mscc_last_error());
}

}  // namespace mscc
