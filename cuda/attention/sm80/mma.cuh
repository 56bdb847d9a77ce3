// A warp's matrix products with mma.sync, and a block's copies with cp.async.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

namespace jaxops::attention::sm80 {

// One head's rows in a (batch, length, heads, head_size) array.
struct Matrix {
  uint4* chunks;
  int64_t stride;  // in chunks
  int rows, width;

  __device__ Matrix(const Problem& p, const void* data, int length, int heads, int batch, int head)
      : stride(int64_t{heads} * (p.head_size / 8)), rows(length), width(p.head_size / 8) {
    chunks = static_cast<uint4*>(const_cast<void*>(data)) + int64_t{batch} * length * stride +
             int64_t{head} * width;
  }
};

// Starts to copy the rows from `first` on. What lies outside the matrix becomes zero.
template <int kThreads, int kRows, int kColumns>
__device__ __forceinline__ void start_load(SharedTile<kRows, kColumns>& tile, const Matrix& from,
                                           int first) {
  constexpr int kChunks = kColumns / 8, kAtOnce = kThreads / kChunks;
  const int row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
  const uint4* source = from.chunks + (first + row) * from.stride + chunk;
  const int present = chunk < from.width ? from.rows - first - row : 0;
#pragma unroll
  for (int r = 0; r < kRows; r += kAtOnce, source += kAtOnce * from.stride) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*source, tile.chunk(row + r, chunk),
                                                       r < present);
  }
}

// Waits for this thread's copies, and then for the block.
__device__ __forceinline__ void await_loads() {
  cute::cp_async_fence();
  cute::cp_async_wait<0>();
  __syncthreads();
}

// Writes a warp's operand to the 16 rows of a tile from `row` on.
template <int kRows, int kColumns, int kWide>
__device__ __forceinline__ void store_operand(SharedTile<kRows, kColumns>& tile, int row,
                                              const Operand<kWide>& operand) {
#pragma unroll
  for (int i = 0; i < kWide / 4; ++i) {
    uint4& chunk = tile.chunk(row + lane_row() + i % 2 * 8, i / 2);
    reinterpret_cast<uint32_t*>(&chunk)[lane() % 4] = operand.pairs[i];
  }
}

// Writes a warp's results to the matrix, by way of its own rows of `staging` so that they coalesce.
template <int kRows, int kColumns, int kWide>
__device__ __forceinline__ void store_rows(const Matrix& to, int first, int column,
                                           const Operand<kWide>& operand,
                                           SharedTile<kRows, kColumns>& staging, int row) {
  store_operand(staging, row, operand);
  __syncwarp();
  constexpr int kChunks = kWide / 8;
#pragma unroll
  for (int i = 0; i < 16 * kChunks; i += 32) {
    const int r = row + (i + lane()) / kChunks, chunk = (i + lane()) % kChunks;
    if (first + r < to.rows && column / 8 + chunk < to.width) {
      to.chunks[(first + r) * to.stride + column / 8 + chunk] = staging.chunk(r, chunk);
    }
  }
}

// Reads a 16 x 16 block as four 8 x 8 ones, down first or across first, each transposed or not.
template <bool kAcrossFirst, bool kTransposed, int kRows, int kColumns>
__device__ __forceinline__ Operand<16> load_block(SharedTile<kRows, kColumns>& tile, unsigned row,
                                                  unsigned column) {
  // As tile.chunk, but in a form of which the compiler can keep the lane's part and fold the rest.
  constexpr unsigned kWidth = SharedTile<kRows, kColumns>::kWidth;
  const unsigned first = threadIdx.x / 8 % 2, second = threadIdx.x / 16 % 2;
  const unsigned r = threadIdx.x % 8 + 8 * (kAcrossFirst ? second : first);
  const unsigned own = r * kWidth + ((kAcrossFirst ? first : second) ^ r * kWidth / 8 % kWidth);
  char* corner = reinterpret_cast<char*>(tile.chunks[column / 8 / kWidth][row]);
  char& chunk = corner[16 * own ^ column / 8 % kWidth * 16];
  using Load = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Operand<16> block;
  Load::copy(reinterpret_cast<cute::uint128_t&>(chunk), block.pairs[0], block.pairs[1],
             block.pairs[2], block.pairs[3]);
  return block;
}

// sums[m] += a(m, k) b(k, n) over kTerms terms, where `a` and `b` give 16 x 16 blocks. Each block
// of `b` serves all kTiles tiles, since shared memory is what limits mma.sync.
template <class T, int kTerms, int kTiles, int kColumns, class A, class B>
__device__ __forceinline__ void multiply(Tile<kColumns> (&sums)[kTiles], A a, B b) {
  using Mma = std::conditional_t<std::is_same_v<T, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
#pragma unroll
  for (int k = 0; k < kTerms; k += 16) {
    Operand<16> left[kTiles];
#pragma unroll
    for (int m = 0; m < kTiles; ++m) left[m] = a(m, k);
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      const Operand<16> right = b(k, n);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float* d = sums[i / 2].values + n / 2 + i % 2 * 4;
        const uint32_t *x = left[i / 2].pairs, *y = right.pairs + i % 2 * 2;
        Mma::fma(d[0], d[1], d[2], d[3], x[0], x[1], x[2], x[3], y[0], y[1], d[0], d[1], d[2],
                 d[3]);
      }
    }
  }
}

// Left operands for `multiply`: tiles in registers, rows of a shared tile, or its columns.
template <int kTerms>
__device__ __forceinline__ auto left_registers(const Operand<kTerms>* operands) {
  return [=](int m, int k) {
    const uint32_t* pairs = operands[m].pairs + k / 4;
    return Operand<16>{{pairs[0], pairs[1], pairs[2], pairs[3]}};
  };
}
__device__ __forceinline__ auto left_rows(auto& tile, int row) {
  return [&tile, row](int m, int k) { return load_block<false, false>(tile, row + 16 * m, k); };
}
__device__ __forceinline__ auto left_columns(auto& tile, int column) {
  return [&tile, column](int m, int k) { return load_block<true, true>(tile, k, column + 16 * m); };
}

// Right operands: a result's columns are the rows of a shared tile, or its columns.
__device__ __forceinline__ auto right_rows(auto& tile) {
  return [&tile](int k, int n) { return load_block<true, false>(tile, n, k); };
}
__device__ __forceinline__ auto right_columns(auto& tile, int column = 0) {
  return [&tile, column](int k, int n) { return load_block<false, true>(tile, k, column + n); };
}

}  // namespace jaxops::attention::sm80
