// The softmax of rows that arrive a tile at a time, and its gradient.
#pragma once

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

namespace jaxops::attention {

constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Combines a value over the four lanes that share a row.
template <class Combine>
__device__ __forceinline__ float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// How a row's maximum is taken off its scores.
enum class Shift {
  kFused,  // in the same instruction as the scale
  kExact,  // first, which stays exact under a bias of -1e30
  kLazy,   // fused, and an old maximum stands until it is exceeded 256-fold, which is rare
};

// The state of a lane's two rows. The logits are `scale` times the scores.
struct Softmax {
  float maximum[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0.0f, 0.0f};  // of this lane's columns alone, until `finish`

  // Turns scores into exponentials relative to the new maximum, and returns the factors by which
  // earlier results must shrink.
  template <Shift kShift, int kColumns>
  __device__ __forceinline__ float2 step(Tile<kColumns>& scores, float scale) {
    float highest[2][2] = {{maximum[0], scores(0, 0, 1)}, {maximum[1], scores(0, 1, 1)}};
    scores.each([&](float x, int j, int h, int c) {
      if (j > 0 || c == 0) highest[h][c] = fmaxf(highest[h][c], x);
    });
    const float factor = scale * kLog2E;
    float shift[2], shrink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float top = across_row(fmaxf(highest[h][0], highest[h][1]),
                             [](float a, float b) { return fmaxf(a, b); });
      if (kShift == Shift::kLazy && (top - maximum[h]) * factor <= 8.0f) top = maximum[h];
      shift[h] = top == -INFINITY ? 0.0f : top;
      shrink[h] = fast_exp2((maximum[h] - shift[h]) * factor);
      maximum[h] = top;
      sum[h] *= shrink[h];
    }
    scores.each([&](float& x, int, int h, int) {
      x = fast_exp2(kShift == Shift::kExact ? (x - shift[h]) * factor
                                            : fmaf(x, factor, -shift[h] * factor));
      sum[h] += x;
    });
    return {shrink[0], shrink[1]};
  }

  // Writes the log-sum-exp of the warp's rows, and returns `numerator` over each row's sum, or 0
  // for a row that saw nothing.
  __device__ __forceinline__ float2 finish(const Problem& p, const Work& work, int row, float scale,
                                           float numerator) const {
    float* lse = p.lse + (int64_t{work.batch} * p.heads + work.head) * p.queries;
    float factor[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total = across_row(sum[h], [](float a, float b) { return a + b; });
      const int query = row + lane_row() + 8 * h;
      if (lane_column() == 0 && query < p.queries) lse[query] = maximum[h] * scale + __logf(total);
      factor[h] = total == 0.0f ? 0.0f : __fdividef(numerator, total);
    }
    return {factor[0], factor[1]};
  }
};

// A lane's element (j, *, c) of a vector with one entry for each column of a tile.
__device__ __forceinline__ float at_column(const float* vector, int j, int c) {
  const float2 pair = reinterpret_cast<const float2*>(vector)[4 * j + lane() % 4];
  return c ? pair.y : pair.x;
}

// On a tile whose columns are queries: zeroes the dropped probabilities, and turns their gradient
// into that of the logits. `delta` is divided by dropout's scale, so both results still lack it.
template <int kColumns, class Keeps>
__device__ __forceinline__ void softmax_gradient(Tile<kColumns>& probabilities,
                                                 Tile<kColumns>& gradient, const float* delta,
                                                 Keeps keeps) {
  gradient.each([&](float& x, int j, int h, int c) {
    float& p = probabilities(j, h, c);
    if constexpr (std::is_null_pointer_v<Keeps>) {
      x = p * (x - at_column(delta, j, c));
    } else {
      const float shift = p * at_column(delta, j, c);
      p = keeps(j, h, c) ? p : 0.0f;
      x = fmaf(p, x, -shift);
    }
  });
}

}  // namespace jaxops::attention
