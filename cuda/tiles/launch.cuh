// Launching a kernel whose shared memory is one struct.
#pragma once

#include "common/types.cuh"

namespace jaxops::tiles {

constexpr int kLeastSharedBytes = 99 * 1024;  // what sm_86 and sm_89 give a block

struct Device {
  cudaStream_t stream;
  int multiprocessors, shared_bytes;
};

template <class Shared, class Kernel, class... Args>
void launch(Kernel kernel, const Device& device, dim3 grid, int threads, const Args&... args) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  kernel<<<grid, threads, sizeof(Shared), device.stream>>>(args...);
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

}  // namespace jaxops::tiles
