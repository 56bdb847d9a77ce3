// The rule of jaxops.stochastic_round, for use in any kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>

#include "jaxops/dropout.cuh"

namespace jaxops {

// The draws of elements 8 * number to 8 * number + 7. Only jaxops.optax has other substreams.
__host__ __device__ __forceinline__ uint4 rounding_block(const Stream& stream, uint64_t number,
                                                         uint32_t substream = 0) {
  return stream.block(number + (uint64_t{0x80000000 + (substream << 8)} << 32));
}

// The draw of element 8 * n + lane in row-major order, where `block` is rounding_block(stream, n).
__host__ __device__ __forceinline__ uint32_t rounding_draw(uint4 block, int lane) {
  return dropout_draw(block, lane);
}

// Rounds to a float type's bits, which are an unsigned `Code`. kLargest is the largest finite one.
template <class CodeType, int kMantissa, uint32_t kLargest, uint32_t kNaN>
class RoundingRule {
 public:
  using Code = CodeType;

  // Whether x lies within the type's finite values.
  __host__ __device__ __forceinline__ static bool covers(float x) {
    return fabsf(x) <= from_bits(kLargestBits);
  }

  // For an x that the type covers.
  __host__ __device__ __forceinline__ static Code between(float x, uint32_t draw) {
    if constexpr (kBias == 127) {
      return (to_bits(x) + draw) >> 16;
    } else {
      return sign(x) | (fixed_point(fabsf(x)) + draw) >> 16;
    }
  }

  __host__ __device__ __forceinline__ static Code round(float x, uint32_t draw) {
    if (covers(x)) return between(x, draw);
    if (x != x) return kNaN;
    // To nearest, and a tie to the even code.
    const uint32_t halfway = kLargestBits + (1u << (22 - kMantissa));
    return sign(x) | (kLargest + ((to_bits(x) << 1) + kLargest % 2 > halfway << 1));
  }

 private:
  static constexpr int kWidth = 8 * sizeof(Code);
  static constexpr int kBias = (1 << (kWidth - 2 - kMantissa)) - 1;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kLargestBits = (kLargest << (23 - kMantissa)) + kRebias;

  __host__ __device__ __forceinline__ static uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
  }

  __host__ __device__ __forceinline__ static float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
  }

  __host__ __device__ __forceinline__ static uint32_t sign(float x) {
    return to_bits(x) >> 31 << (kWidth - 1);
  }

  // The code of the neighbour below, then 16 bits of the way to the one above.
  __host__ __device__ __forceinline__ static uint32_t fixed_point(float magnitude) {
#ifdef __CUDA_ARCH__
    if constexpr (kMantissa <= 7) {  // One product lays the type's subnormals on those of float.
      asm("mul.rz.f32 %0, %0, %1;" : "+f"(magnitude) : "f"(from_bits(kBias << 23)));
      return to_bits(magnitude) >> (7 - kMantissa);
    }
#endif
    if (magnitude < from_bits(kRebias + (1 << 23))) {
      return uint32_t(magnitude * from_bits((126 + 16 + kBias + kMantissa) << 23));
    }
    return uint64_t{to_bits(magnitude) - kRebias} << kMantissa >> 7;
  }
};

template <class T>
struct Rounding;
template <>
struct Rounding<__nv_bfloat16> : RoundingRule<uint16_t, 7, 0x7F7F, 0x7FC0> {};
template <>
struct Rounding<__half> : RoundingRule<uint16_t, 10, 0x7BFF, 0x7E00> {};
template <>
struct Rounding<__nv_fp8_e4m3> : RoundingRule<uint8_t, 3, 0x7E, 0x7F> {};
template <>
struct Rounding<__nv_fp8_e5m2> : RoundingRule<uint8_t, 2, 0x7B, 0x7E> {};

// One of the two neighbours of x in T, which is one of the four types above.
template <class T>
__host__ __device__ __forceinline__ T stochastic_round(float x, uint32_t draw) {
  const auto code = Rounding<T>::round(x, draw);
  T rounded;
  memcpy(static_cast<void*>(&rounded), &code, sizeof code);
  return rounded;
}

}  // namespace jaxops
