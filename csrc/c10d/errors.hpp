// The exceptions that Python sees.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include <string>

#include "readers.hpp"

namespace mscc {

// A wait that Ctrl-C ended.
struct Interrupted : c10::DistBackendError {
    using DistBackendError::DistBackendError;
};

// Bad input is a torch_mscc.ArgumentError. It takes the GIL.
// torch turns each C++ exception into one Python class of its own choice, but passes this kind on.
[[noreturn]] inline void raiseArgumentError(const std::string &message) {
    const pybind11::gil_scoped_acquire gil;
    const auto kind = pybind11::module_::import("torch_mscc._errors").attr("ArgumentError");
    PyErr_Format(kind.ptr(), "mscc: %s", message.c_str());
    throw pybind11::error_already_set();
}

template <class... Words>
void require(bool condition, const Words &...words) {
    if (!condition) raiseArgumentError(c10::str(words...));
}

[[noreturn]] inline void raiseBackendError(const std::string &message) {
    C10_THROW_ERROR(DistBackendError, "mscc: " + message);
}

// For a status and this thread's message. All but bad input is a DistBackendError.
[[noreturn]] inline void raiseStatus(mscc_status status, const std::string &message) {
    if (status == MSCC_ERR_ARGUMENT) raiseArgumentError(message);
    noteTold(status, message);
    if (status != MSCC_ERR_INTERRUPTED) raiseBackendError(message);
    throw Interrupted({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, "mscc: " + message);
}

inline void raiseUnlessOk(mscc_status status) {
    if (status != MSCC_OK) raiseStatus(status, mscc_last_error());
}

}  // namespace mscc
