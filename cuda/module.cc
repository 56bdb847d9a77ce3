// jaxops._cuda: hands Python the table of handlers, which it registers with XLA, and loads kernels.
#include <nanobind/nanobind.h>

#include <thread>
#include <vector>

#include "common/call.h"

namespace nb = nanobind;

namespace {

// Every kernel in the module, by the address that the runtime knows it by.
std::vector<const void*>& kernels() {
  static std::vector<const void*> all;
  return all;
}

// Loads the kernels on one GPU, and returns how many it could. Those built for another
// architecture fail here, and are never launched there.
int load_kernels(int device) {
  int loaded = 0;
  // In a thread of its own, so that the caller's current device and last error stay as they are.
  std::thread([&] {
    if (cudaSetDevice(device) != cudaSuccess) return;
    for (const void* kernel : kernels()) {
      cudaFuncAttributes attributes;  // Asking for them is CUDA's way to load a kernel.
      loaded += cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess;
    }
  }).join();
  return loaded;
}

}  // namespace

// nvcc announces each kernel to the runtime through __cudaRegisterFunction, and the linker's --wrap
// sends those calls here first. So the list is complete without any kernel file's help.
extern "C" {
using RegisterFunction = void(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*,
                              dim3*, int*);
RegisterFunction __real___cudaRegisterFunction, __wrap___cudaRegisterFunction;

void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* symbol,
                                   const char* name, int thread_limit, uint3* thread, uint3* block,
                                   dim3* block_size, dim3* grid_size, int* warp_size) {
  kernels().push_back(kernel);
  __real___cudaRegisterFunction(binary, kernel, symbol, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}
}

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
  module.def("load_kernels", load_kernels, nb::call_guard<nb::gil_scoped_release>());
  module.attr("KERNELS") = kernels().size();
  module.attr("CUDA_MAJOR") = CUDART_VERSION / 1000;
}
