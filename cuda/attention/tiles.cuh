// Tiles in registers and in shared memory. mma.sync and wgmma lay them out alike.
#pragma once

#include "common/types.cuh"

namespace jaxops::attention {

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

// The same 16 rows in 16 bits, as the left operand of a product. Pair 2 j + h holds (j, h, *).
template <int kColumns>
struct Operand {
  uint32_t pairs[kColumns / 4];
};

template <class T, int kColumns>
__device__ __forceinline__ Operand<kColumns> to_operand(const Tile<kColumns>& tile) {
  Operand<kColumns> operand;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 pair{tile.values[2 * i], tile.values[2 * i + 1]};
    if constexpr (std::is_same_v<T, bf16>) {
      const auto rounded = __float22bfloat162_rn(pair);
      memcpy(&operand.pairs[i], &rounded, 4);
    } else {
      const auto rounded = __float22half2_rn(pair);
      memcpy(&operand.pairs[i], &rounded, 4);
    }
  }
  return operand;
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

}  // namespace jaxops::attention
