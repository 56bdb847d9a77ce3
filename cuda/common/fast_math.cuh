// The special-function unit's approximations. Each is one instruction, and good to 2 ulps.
#pragma once

namespace jaxops {

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jaxops
