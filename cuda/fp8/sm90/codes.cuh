// e4m3 codes and their factors, as jaxops/_ops/fp8/recipe.py defines them.
#pragma once

#include <cuda_fp8.h>

#include "common/pack.cuh"

namespace jaxops::fp8 {

// The codes of a pack.
using Codes = uint2;

inline uint8_t* codes_of(const Buffer& buffer, int64_t size) {
  return buffer ? static_cast<uint8_t*>(buffer.checked(DType::kF8E4M3, size)) : nullptr;
}

// The greater of a size and that of x, or NaN.
__device__ __forceinline__ float greater(float size, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(size) : "f"(fabsf(x)));
  return size;
}

__device__ __forceinline__ float greater(float size, const Pack<float>& x) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) size = greater(size, x[i]);
  return size;
}

// Sizes order as their bits do, with NaN last.
__device__ __forceinline__ uint32_t greatest_in_warp(float size) {
  return __reduce_max_sync(~0u, __float_as_uint(size));
}

// Raises eight maxima in global memory. They are bfloat16, which is all of them that a factor
// depends on. The instruction would pass over a NaN, so that becomes infinity.
__device__ __forceinline__ void raise(bf16* maxima, const Pack<float>& sizes) {
  const auto pack = convert<bf16>(make_pack([&](int i) { return fminf(sizes[i], INFINITY); }));
  uint4 words;
  memcpy(&words, &pack, sizeof words);
  asm volatile("red.global.max.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};"
               :
               : "l"(maxima), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

// Rounds down.
__device__ __forceinline__ float power_of_two(float factor) {
  return factor == factor ? __uint_as_float(__float_as_uint(factor) & 0x7F800000) : factor;
}

__device__ __forceinline__ float factor_of(float largest, bool power) {
  if (!(largest < INFINITY)) return NAN;
  // No quotient is near a tie, so the approximate one rounds alike. It takes divisors up to 2^126.
  const float quarter = float(bf16(fmaxf(largest, 0x1p-116f))) / 4;
  const float factor = float(bf16(__fdividef(448.0f / 4, quarter)));
  return power ? power_of_two(factor) : factor;
}

__device__ __forceinline__ Codes encoded(const Pack<float>& x) {
  const auto word = [&](int i) {
    uint32_t codes;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
        : "=r"(codes)
        : "f"(x[i]), "f"(x[i + 1]), "f"(x[i + 2]), "f"(x[i + 3]));
    return codes;
  };
  return {word(0), word(4)};
}

__device__ __forceinline__ Pack<float> decoded(Codes codes) {
  return make_pack([&](int i) {
    const __nv_fp8x2_storage_t pair = (i < 4 ? codes.x : codes.y) >> i % 4 / 2 * 16;
    const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
    return i % 2 ? __high2float(halves) : __low2float(halves);
  });
}

// One instruction an element.
__device__ __forceinline__ Pack<float> widened(uint4 bf16s) {
  const uint32_t words[] = {bf16s.x, bf16s.y, bf16s.z, bf16s.w};
  return make_pack([&](int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
  });
}

__device__ __forceinline__ Pack<float> operator*(const Pack<float>& x, float factor) {
  return make_pack([&](int i) { return x[i] * factor; });
}

}  // namespace jaxops::fp8
