// The rule of jaxops/stochastic_round.cuh for a whole pack. Shifts, masks and permutations share a
// pipe of half rate, which would bound these kernels, so they work on words and not on elements.
#pragma once

#include "common/pack.cuh"
#include "jaxops/stochastic_round.cuh"

namespace jaxops {

// `x + weight * rounding_draw(block, lane)`, for a weight under 256, as one dot product.
__device__ __forceinline__ uint32_t add_draw(uint32_t x, uint4 block, int lane,
                                             uint32_t weight = 1) {
  const uint32_t words[] = {block.x, block.y, block.z, block.w};
  return __dp2a_lo(words[lane / 2], weight << lane % 2 * 8, x);
}

__device__ __forceinline__ uint32_t high_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

// The pack of T whose bytes are `word(0)`, `word(1)` and so on.
template <class T>
__device__ __forceinline__ Pack<T> pack_of_words(auto word) {
  uint32_t words[sizeof(Pack<T>) / 4];
#pragma unroll
  for (int i = 0; i < sizeof words / 4; ++i) words[i] = word(i);
  Pack<T> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

// Each element's nth byte.
template <class T>
__device__ __forceinline__ Pack<T> bytes_at(const Pack<uint32_t>& x, int nth) {
  const auto pair = [&](int i) { return __byte_perm(x[i], x[i + 1], 0x40 + 0x11 * nth); };
  return pack_of_words<T>([&](int i) { return __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410); });
}

// The bits of `x` rounded to T, which covers all of it.
template <class T>
__device__ __forceinline__ auto round_covered(const Pack<float>& x, uint4 block) {
  if constexpr (std::is_same_v<T, bf16>) {
    const auto sum = [&](int i) { return add_draw(__float_as_uint(x[i]), block, i); };
    return pack_of_words<uint16_t>([&](int i) { return high_halves(sum(2 * i), sum(2 * i + 1)); });
  } else if constexpr (sizeof(T) == 1) {
    constexpr int kMantissa = std::is_same_v<T, __nv_fp8_e4m3> ? 3 : 2;
    constexpr int kBias = (1 << (6 - kMantissa)) - 1;
    const auto sum = [&](int i) {
      // This product gives a float the exponent of T, and lays T's subnormals on its own.
      const float rebiased = __fmul_rz(x[i], __uint_as_float(kBias << 23));
      return add_draw(__float_as_uint(rebiased), block, i, 1 << (7 - kMantissa));
    };
    return pack_of_words<uint8_t>([&](int i) {
      const uint32_t low = high_halves(sum(4 * i), sum(4 * i + 1));
      const uint32_t high = high_halves(sum(4 * i + 2), sum(4 * i + 3));
      const auto tops = [&](int shift) { return __byte_perm(low << shift, high << shift, 0x7531); };
      return tops(1 + kMantissa) | (tops(0) & 0x80808080);
    });
  } else {
    return make_pack([&](int i) { return Rounding<T>::between(x[i], rounding_draw(block, i)); });
  }
}

// Each branch has its own store, or the compiler would part the words into elements between them.
template <class T>
__device__ __forceinline__ void store_rounded(auto site, typename Rounding<T>::Code* codes,
                                              const Pack<float>& x, uint4 block) {
  bool covered = true;
#pragma unroll
  for (int i = 0; i < kPack; ++i) covered &= Rounding<T>::covers(x[i]);
  if (__builtin_expect(covered, true)) return site.store(codes, round_covered<T>(x, block));
  site.store(codes,
             make_pack([&](int i) { return Rounding<T>::round(x[i], rounding_draw(block, i)); }));
}

}  // namespace jaxops
