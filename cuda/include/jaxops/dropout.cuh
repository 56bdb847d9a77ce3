// The rule of jaxops.dropout, for use in any kernel.
#pragma once

#include <cmath>

#include "jaxops/philox.cuh"

namespace jaxops {

struct DropoutRule {
  uint32_t threshold;  // an element is kept if its 16-bit draw reaches this
  float scale;

  // Clamps the rate to [0, 1], and takes NaN for 0.
  __host__ __device__ static DropoutRule from_rate(float rate) {
    rate = fminf(fmaxf(rate, 0.0f), 1.0f);
    return {uint32_t(rintf(rate * 65536.0f)), rate < 1.0f ? 1.0f / (1.0f - rate) : 0.0f};
  }

  __host__ __device__ bool keeps(uint32_t draw) const { return draw >= threshold; }

  // A select and not a product, so that a dropped inf or NaN becomes 0 too.
  __host__ __device__ float apply(bool keep, float x) const { return keep ? x * scale : 0.0f; }
};

// The draw of element 8 * n + lane in row-major order, where `block` is stream.block(n).
__host__ __device__ __forceinline__ uint32_t dropout_draw(uint4 block, int lane) {
  const uint32_t word = lane < 4 ? (lane < 2 ? block.x : block.y) : (lane < 6 ? block.z : block.w);
  return lane % 2 ? word >> 16 : word & 0xFFFF;
}

}  // namespace jaxops
