// Results in float32. They are too large to pass to the third warpgroup, so the warps that multiply
// send them out themselves, through TMA. That holds up the next tile, which long sums can afford.
#pragma once

#include "products/sm90/schedule.cuh"

namespace jaxops::products::sm90 {

struct SendFloats {
  static constexpr int kColumns = 32;  // of one copy
  using Buffer = SharedTileOf<float, 16, kColumns>;
  using Buffers = Buffer[2];  // of one warp

  CUtensorMap map;
  bool adds;  // to what the result holds, once for each element

  static SendFloats to(float* result, cuuint64_t rows, cuuint64_t columns, bool adds) {
    return {tensor_map<3, float>(result, {columns, 1, rows}, {4 * columns, 4 * columns}, 16), adds};
  }

  __device__ __forceinline__ void send(Buffers& buffers, Tile<kTileColumns>& sums, int row,
                                       int column) const {
#pragma unroll
    for (int first = 0; first < kTileColumns; first += kColumns) {
      Buffer& buffer = buffers[first / kColumns % 2];
      cute::tma_store_wait<1>();
      __syncwarp();
      fill(buffer, sums, first / 8);
      cute::tma_store_fence();
      __syncwarp();
      if (lane() == 0) {
        if (adds) {
          cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, &buffer, column + first, 0, row);
        } else {
          cute::SM90_TMA_STORE_3D::copy(&map, &buffer, column + first, 0, row);
        }
        cute::tma_store_arrive();
      }
      __syncwarp();
    }
  }

  // Before the block ends, and its shared memory with it.
  __device__ static void finish() { cute::tma_store_wait<0>(); }

 private:
  // Odd rows take their blocks of 8 columns in another order, which avoids bank conflicts.
  __device__ __forceinline__ static void fill(Buffer& buffer, Tile<kTileColumns>& sums, int block) {
    const bool odd = lane() / 4 % 2;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int j = i / 2, half = i % 2;
      const auto pair = [&](int at) {
        return float2{sums(block + at, half, 0), sums(block + at, half, 1)};
      };
      uint4& chunk = buffer.chunk(8 * half + lane() / 4, 2 * (j ^ 2 * odd) + lane() % 4 / 2);
      reinterpret_cast<float2*>(&chunk)[lane() % 2] = odd ? pair(j ^ 2) : pair(j);
    }
  }
};

}  // namespace jaxops::products::sm90
