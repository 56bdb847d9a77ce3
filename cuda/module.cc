// jaxops._cuda: hands Python the table of handlers, which it registers with XLA.
#include <nanobind/nanobind.h>

#include "common/call.h"

namespace nb = nanobind;

NB_MODULE(_cuda, module) {
  module.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, entry] : jaxops::handler_table()) {
      handlers[name.c_str()] = nb::capsule(reinterpret_cast<void*>(entry));
    }
    return handlers;
  });
  // Why the CUDA runtime cannot start, or "". The module itself imports without a driver.
  module.def("runtime_error", [] {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    return status == cudaSuccess ? "" : cudaGetErrorString(status);
  });
}
