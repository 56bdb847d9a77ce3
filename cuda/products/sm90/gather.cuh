// A main loop that can gather its left operand's rows by their numbers.
#pragma once

#include "products/sm90/main_loop.cuh"

namespace jaxops::products::sm90 {

// Hopper's TMA cannot gather, so each warp copies the 16 rows that it multiplies, and waits for no
// other warp to do so. That slows the product by about 8%.
template <class T>
struct Gathering : Dense<T> {
  using Stage = Dense<T>::Stage;
  static constexpr int kRegisters = 192;

  // Row `i` of the operand is row `numbers[i]` of `left`. Without them, TMA brings row `i`.
  const int* numbers;
  const T* left;
  unsigned terms;

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work,
                                       const Cursor& at) const {
    Dense<T>::load(stage, full, work, at, !numbers);
  }

  // A thread has one chunk of every fourth of its warp's rows.
  struct Gatherer {
    static constexpr int kRows = 4;

    unsigned found[kRows];

    __device__ static int row(int i) { return threadIdx.x / 32 * 16 + lane() / 8 + 4 * i; }

    __device__ __forceinline__ void find(const Gathering& loop, const Work& work) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        found[i] = __ldg(loop.numbers + min(work.row + row(i), work.rows - 1));
      }
    }

    // What lies after a row's end becomes zero.
    __device__ __forceinline__ void copy(const Gathering& loop, Stage& stage, int first) const {
      const unsigned chunk = lane() % 8, term = first + 8 * chunk;
      const bool inside = term < loop.terms;
      const T* const column = loop.left + (inside ? term : 0);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(cute::cast_smem_ptr_to_uint(&stage.left.chunk(row(i), chunk))),
                       "l"(column + uint64_t{found[i]} * loop.terms), "r"(inside ? 16 : 0));
      }
    }
  };
};

}  // namespace jaxops::products::sm90
