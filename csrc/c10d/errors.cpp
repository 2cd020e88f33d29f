#include "errors.hpp"

#include <pybind11/pybind11.h>

#include "readers.hpp"

namespace mscc {

// torch turns each C++ exception into one Python class of its own choice, but passes this kind on.
void raiseArgumentError(const std::string &message) {
    const pybind11::gil_scoped_acquire gil;
    const auto kind = pybind11::module_::import("torch_mscc._errors").attr("ArgumentError");
    PyErr_Format(kind.ptr(), "mscc: %s", message.c_str());
    throw pybind11::error_already_set();
}

void raiseBackendError(const std::string &message) {
    C10_THROW_ERROR(DistBackendError, "mscc: " + message);
}

void raiseStatus(mscc_status status, const std::string &message) {
    if (status == MSCC_ERR_ARGUMENT) raiseArgumentError(message);
    noteTold(status, message);
    if (status != MSCC_ERR_INTERRUPTED) raiseBackendError(message);
    throw Interrupted({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, "mscc: " + message);
}

}  // namespace mscc
