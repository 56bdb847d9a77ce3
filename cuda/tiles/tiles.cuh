// Tiles in registers and in shared memory. mma.sync and wgmma lay them out alike.
#pragma once

#include "common/types.cuh"

namespace jaxops::tiles {

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int lane_row() { return lane() / 4; }
__device__ __forceinline__ int lane_column() { return lane() % 4 * 2; }

// A warp's 16 rows of accumulators. Element (j, h, c) of a lane lies in row lane_row() + 8 h and
// column lane_column() + 8 j + c.
template <int kColumns>
struct Tile {
  float values[kColumns / 2];

  __device__ __forceinline__ float& operator()(int j, int h, int c) {
    return values[4 * j + 2 * h + c];
  }

  // Calls `body(element, j, h, c)` for each of the lane's elements.
  template <class Body>
  __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) body(values[i], i / 4, i / 2 % 2, i % 2);
  }

  __device__ __forceinline__ void scale_rows(float2 factor) {
    each([&](float& x, int, int h, int) { x *= h ? factor.y : factor.x; });
  }
};

// Operands and shared tiles count their columns in 16 bits, so a float takes two.
template <class T>
constexpr int kSpan = sizeof(T) / 2;

// The same 16 rows as the left operand of a product. In 16 bits, pair 2 j + h holds (j, h, *).
// In float32, entry 4 j + 2 c + h holds (j, h, c).
template <int kColumns>
struct Operand {
  uint32_t pairs[kColumns / 4];
};

// Tensor cores cut a float short, which would shrink every product a little. So it is rounded.
__device__ __forceinline__ uint32_t to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// kResult: the floats are bound for memory and not for a product, and keep all their bits.
template <class T, bool kResult = false, int kColumns>
__device__ __forceinline__ auto to_operand(const Tile<kColumns>& tile) {
  Operand<kColumns * kSpan<T>> operand;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 pair{tile.values[2 * i], tile.values[2 * i + 1]};
    if constexpr (std::is_same_v<T, float>) {
      uint32_t* entries = operand.pairs + i / 2 * 4 + i % 2;
      entries[0] = kResult ? __float_as_uint(pair.x) : to_tf32(pair.x);
      entries[2] = kResult ? __float_as_uint(pair.y) : to_tf32(pair.y);
    } else if constexpr (std::is_same_v<T, bf16>) {
      const auto rounded = __float22bfloat162_rn(pair);
      memcpy(&operand.pairs[i], &rounded, 4);
    } else {
      const auto rounded = __float22half2_rn(pair);
      memcpy(&operand.pairs[i], &rounded, 4);
    }
  }
  return operand;
}

// The two 16-bit elements of a register.
template <class T>
__device__ __forceinline__ float2 from_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    __half2 halves;
    memcpy(&halves, &pair, 4);
    return __half22float2(halves);
  }
}

// A matrix of 16-bit elements in shared memory, cut into panels of 64 columns. Within a row the
// 16-byte chunks are permuted, so that a column of them spans all banks: TMA's 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kWidth = kColumns < 64 ? kColumns / 8 : 8;  // in chunks
  static constexpr int kPanels = kColumns / 8 / kWidth;

  uint4 chunks[kPanels][kRows][kWidth];

  __device__ __forceinline__ uint4& chunk(unsigned row, unsigned index) {
    return chunks[index / kWidth][row][index % kWidth ^ row * kWidth / 8 % kWidth];
  }
};

template <class T, int kRows, int kColumns>
using SharedTileOf = SharedTile<kRows, kColumns * kSpan<T>>;

// A (batch, length, heads, size) array in global memory.
struct Array {
  void* data;
  int length, heads, size;
};

}  // namespace jaxops::tiles
