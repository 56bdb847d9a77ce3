#include <algorithm>

#include "common/clear.h"

namespace jaxops {
namespace {

constexpr int kThreads = 256, kMostBlocks = 1024;

__global__ void clear_kernel(uint32_t* words, int64_t count) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    words[i] = 0;
  }
}

}  // namespace

void clear(cudaStream_t stream, void* memory, int64_t bytes) {
  const int blocks = std::min<int64_t>(bytes / 4 / kThreads + 1, kMostBlocks);
  clear_kernel<<<blocks, kThreads, 0, stream>>>(static_cast<uint32_t*>(memory), bytes / 4);
}

}  // namespace jaxops
