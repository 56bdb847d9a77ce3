// A warp's matrix products with mma.sync, and a block's copies with cp.async. Floats multiply as
// TF32.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "tiles/tiles.cuh"

namespace jaxops::tiles {

// The first `rows` rows of one head of an array.
struct Matrix {
  uint4* chunks;
  int64_t stride;  // in chunks
  int rows, width;

  template <class T>
  __device__ static Matrix of(const Array& array, int batch, int head, int rows) {
    const int width = array.size * sizeof(T) / 16;
    const int64_t stride = int64_t{array.heads} * width;
    uint4* entry = static_cast<uint4*>(array.data) + int64_t{batch} * array.length * stride;
    return {entry + int64_t{head} * width, stride, rows, width};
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

// Starts to copy 16 bytes, without a branch.
__device__ __forceinline__ void start_copy_if(bool copies, void* to, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
               :
               : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(int(copies)));
}

// Rounds the floats that this thread copied to TF32, once, for all the products that read them.
template <int kThreads, int kRows, int kColumns>
__device__ __forceinline__ void round_loaded(SharedTile<kRows, kColumns>& tile) {
  constexpr int kChunks = kColumns / 8;
#pragma unroll
  for (int r = 0; r < kRows; r += kThreads / kChunks) {
    uint4& chunk = tile.chunk(threadIdx.x / kChunks + r, threadIdx.x % kChunks);
    const float4 x = reinterpret_cast<float4&>(chunk);
    chunk = {to_tf32(x.x), to_tf32(x.y), to_tf32(x.z), to_tf32(x.w)};
  }
}

// Waits for this thread's copies, which fill `tiles`, and then for the block.
template <class T, int kThreads>
__device__ __forceinline__ void await_loads(auto&... tiles) {
  cute::cp_async_fence();
  cute::cp_async_wait<0>();
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("" ::: "memory");
    (round_loaded<kThreads>(tiles), ...);
  }
  __syncthreads();
}

// Writes a warp's operand to the 16 rows of a tile from `row` on.
template <class T, int kRows, int kColumns, int kWide>
__device__ __forceinline__ void store_operand(SharedTile<kRows, kColumns>& tile, int row,
                                              const Operand<kWide>& operand) {
#pragma unroll
  for (int i = 0; i < kWide / 4 / kSpan<T>; ++i) {
    const int r = row + lane_row() + i % 2 * 8;
    if constexpr (std::is_same_v<T, float>) {
      const uint32_t* entries = operand.pairs + i / 2 * 4 + i % 2;
      uint4& chunk = tile.chunk(r, i / 2 * 2 + lane() % 4 / 2);
      reinterpret_cast<uint2*>(&chunk)[lane() % 2] = {entries[0], entries[2]};
    } else {
      reinterpret_cast<uint32_t*>(&tile.chunk(r, i / 2))[lane() % 4] = operand.pairs[i];
    }
  }
}

// Writes a warp's results to the matrix, by way of its own rows of `staging` so that they coalesce.
template <class T, int kRows, int kColumns, int kWide>
__device__ __forceinline__ void store_rows(const Matrix& to, int first, int column,
                                           const Tile<kWide>& results,
                                           SharedTile<kRows, kColumns>& staging, int row) {
  store_operand<T>(staging, row, to_operand<T, true>(results));
  __syncwarp();
  constexpr int kChunks = kWide * kSpan<T> / 8;
  const int left = column * kSpan<T> / 8;
#pragma unroll
  for (int i = 0; i < 16 * kChunks; i += 32) {
    const int r = row + (i + lane()) / kChunks, chunk = (i + lane()) % kChunks;
    if (first + r < to.rows && left + chunk < to.width) {
      to.chunks[(first + r) * to.stride + left + chunk] = staging.chunk(r, chunk);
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

// ldmatrix cannot transpose floats. A lane takes the terms 2 t and 2 t + 1 in place of t and t + 4,
// as it holds them in an accumulator. Both operands do so, and the sum is the same.
template <bool kLeft, class T, int kRows, int kColumns>
__device__ __forceinline__ Operand<16> load_transposed(SharedTile<kRows, kColumns>& tile,
                                                       unsigned row, unsigned column) {
  if constexpr (std::is_same_v<T, float>) {
    constexpr unsigned kWidth = SharedTile<kRows, kColumns>::kWidth;
    Operand<16> block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // As in load_block, the lane's part of the address is kept apart.
      const unsigned r = threadIdx.x % 4 * 2 + (kLeft ? i / 2 : i % 2), c = threadIdx.x / 4 % 8;
      const unsigned own = 16 * (r * kWidth + (c / 4 ^ r * kWidth / 8 % kWidth)) + c % 4 * 4;
      const unsigned chunk = column / 4 + 2 * (kLeft ? i % 2 : i / 2);
      char* corner = reinterpret_cast<char*>(tile.chunks[chunk / kWidth][row]);
      block.pairs[i] = reinterpret_cast<uint32_t&>(corner[own ^ chunk % kWidth * 16]);
    }
    return block;
  } else {
    return load_block<kLeft, true>(tile, row, column);
  }
}

// sums[m] += a(m, k) b(k, n) over kTerms terms, where `a` and `b` give blocks of 16 by 32 bytes of
// terms. Each block of `b` serves all kTiles tiles, since shared memory is what limits mma.sync.
template <class T, int kTerms, int kTiles, int kColumns, class A, class B>
__device__ __forceinline__ void multiply(Tile<kColumns> (&sums)[kTiles], A a, B b) {
  using Mma = std::conditional_t<
      std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
      std::conditional_t<std::is_same_v<T, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x16_F32F16F16F32_TN>>;
#pragma unroll
  for (int k = 0; k < kTerms; k += 16 / kSpan<T>) {
    Operand<16> left[kTiles];
#pragma unroll
    for (int m = 0; m < kTiles; ++m) left[m] = a(T{}, m, k);
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      const Operand<16> right = b(T{}, k, n);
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
  return [=]<class T>(T, int m, int k) {
    const uint32_t* pairs = operands[m].pairs + k * kSpan<T> / 4;
    return Operand<16>{{pairs[0], pairs[1], pairs[2], pairs[3]}};
  };
}
__device__ __forceinline__ auto left_rows(auto& tile, int row) {
  return [&tile, row]<class T>(T, int m, int k) {
    return load_block<false, false>(tile, row + 16 * m, k * kSpan<T>);
  };
}
__device__ __forceinline__ auto left_columns(auto& tile, int column) {
  return [&tile, column]<class T>(T, int m, int k) {
    return load_transposed<true, T>(tile, k, column + 16 * m);
  };
}

// Right operands: a result's columns are the rows of a shared tile, or its columns. Rows go with
// `left_rows`, and columns with the two others.
__device__ __forceinline__ auto right_rows(auto& tile) {
  return
      [&tile]<class T>(T, int k, int n) { return load_block<true, false>(tile, n, k * kSpan<T>); };
}
__device__ __forceinline__ auto right_columns(auto& tile, int column = 0) {
  return [&tile, column]<class T>(T, int k, int n) {
    return load_transposed<false, T>(tile, k, column + n);
  };
}

}  // namespace jaxops::tiles
