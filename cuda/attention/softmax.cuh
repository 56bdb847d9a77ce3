// The softmax of rows that arrive a tile at a time, and its gradient.
#pragma once

#include "attention/problem.cuh"

namespace jaxops::attention {

constexpr float kLog2E = 1.4426950408889634f;

// One instruction scales a score and takes off the row's maximum, with an error of a rounding of
// that maximum. Beyond this size the maximum comes off first, exactly, as a mask of -1e9 needs.
constexpr float kLargeLogit = 256.0f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// exp(x - top), but 0 and not NaN where both are -inf.
__device__ __forceinline__ float relative_exp(float x, float top) {
  return fast_exp2((x - (top == -INFINITY ? 0.0f : top)) * kLog2E);
}

// Combines a value over the four lanes that share a row.
template <class Combine>
__device__ __forceinline__ float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// Adds the sink to a query's softmax, and if `writes`, saves it. Returns `numerator` times what
// normalises its exponentials, or 0 if it saw nothing.
__device__ __forceinline__ float finish_row(const Problem& p, int batch, int head, int query,
                                            float maximum, float total, float numerator,
                                            bool writes) {
  if (p.sinks) {
    const float sink = __ldg(p.sinks + p.item_batch.div(batch) * p.query.heads + head);
    const float top = fmaxf(maximum, sink), shrink = relative_exp(maximum, top);
    total = fmaf(total, shrink, relative_exp(sink, top));
    maximum = top, numerator *= shrink;
  }
  if (writes) {
    const int64_t row = p.row(batch, head, query);
    p.maximum[row] = maximum == -INFINITY ? 0.0f : maximum, p.total[row] = total;
  }
  return total == 0.0f ? 0.0f : __fdividef(numerator, total);
}

// The state of a lane's two rows.
struct Softmax {
  float maximum[2] = {-INFINITY, -INFINITY};  // of the logits
  float sum[2] = {0.0f, 0.0f};                // of this lane's columns alone

  // Turns scores, which are logits over `scale`, into exponentials relative to the new maximum.
  // Returns the factors by which earlier results must shrink. With kLazy an old maximum stands
  // until it is exceeded 256-fold, which is rare.
  template <bool kLazy, int kColumns>
  __device__ __forceinline__ float2 step(Tile<kColumns>& scores, float scale) {
    float highest[2][2] = {{scores(0, 0, 0), scores(0, 0, 1)}, {scores(0, 1, 0), scores(0, 1, 1)}};
    scores.each([&](float x, int j, int h, int c) {
      if (j > 0) highest[h][c] = fmaxf(highest[h][c], x);
    });
    float factor = scale * kLog2E, shift[2], shrink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float best = across_row(fmaxf(highest[h][0], highest[h][1]),
                                    [](float a, float b) { return fmaxf(a, b); });
      float top = fmaxf(maximum[h], __fmul_rn(best, scale));
      if (kLazy && top - maximum[h] <= 8.0f / kLog2E) top = maximum[h];
      shift[h] = top == -INFINITY ? 0.0f : top;
      shrink[h] = fast_exp2((maximum[h] - shift[h]) * kLog2E);
      maximum[h] = top;
      sum[h] *= shrink[h];
    }
    if (__builtin_expect(__any_sync(~0u, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kLargeLogit),
                         0)) {
      scores.each([&](float& x, int, int h, int) { x = __fmul_rn(x, scale) - shift[h]; });
      factor = kLog2E, shift[0] = shift[1] = 0.0f;
    }
    scores.each([&](float& x, int, int h, int) {
      x = fast_exp2(fmaf(x, factor, -shift[h] * kLog2E));
      sum[h] += x;
    });
    return {shrink[0], shrink[1]};
  }

  __device__ __forceinline__ float total(int h) const {
    return across_row(sum[h], [](float a, float b) { return a + b; });
  }

  // `finish_row` for the warp's queries from `row` on.
  __device__ __forceinline__ float2 finish(const Problem& p, int batch, int head, int row,
                                           float numerator) const {
    float factor[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int query = row + lane_row() + 8 * h;
      factor[h] = finish_row(p, batch, head, query, maximum[h], total(h), numerator,
                             lane_column() == 0 && query < p.query.length);
    }
    return {factor[0], factor[1]};
  }
};

// A lane's element (j, *, c) of a vector with one entry for each column of a tile.
__device__ __forceinline__ float at_column(const float* vector, int j, int c) {
  const float2 pair = reinterpret_cast<const float2*>(vector)[4 * j + lane() % 4];
  return c ? pair.y : pair.x;
}

// What the backward pass knows of the queries that are a tile's columns.
template <int kQueries>
struct alignas(16) Statistics {
  float large[kQueries];  // the maximum if it exceeds kLargeLogit in size, and otherwise 0
  float lse[kQueries];    // the rest of the log-sum-exp, to base 2; inf if nothing was seen
  float delta[kQueries];  // divided by dropout's scale

  __device__ __forceinline__ bool any_large() const {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kQueries; i += 64) {
      const float2 pair = reinterpret_cast<const float2*>(large + i)[lane() % (kQueries / 2)];
      found |= pair.x != 0.0f || pair.y != 0.0f;
    }
    return __any_sync(~0u, found);
  }

  // Turns scores, which are logits over `scale`, into probabilities.
  __device__ __forceinline__ void exponentiate(Tile<kQueries>& scores, float scale,
                                               bool any_large) const {
    float factor = scale * kLog2E;
    if (__builtin_expect(any_large, 0)) {
      scores.each(
          [&](float& x, int j, int, int c) { x = __fmul_rn(x, scale) - at_column(large, j, c); });
      factor = kLog2E;
    }
    scores.each([&](float& x, int j, int, int c) {
      x = fast_exp2(fmaf(x, factor, -at_column(lse, j, c)));
    });
  }

  // Turns the probabilities' gradient into the logits'.
  __device__ __forceinline__ void differentiate(Tile<kQueries>& probabilities,
                                                Tile<kQueries>& gradient) const {
    gradient.each([&](float& x, int j, int h, int c) {
      x = probabilities(j, h, c) * (x - at_column(delta, j, c));
    });
  }

  // The same with dropout, which also zeroes probabilities. Both results still lack its scale.
  __device__ __forceinline__ void differentiate(Tile<kQueries>& probabilities,
                                                Tile<kQueries>& gradient, const auto& bits) const {
    gradient.each([&](float& x, int j, int h, int c) {
      float& p = probabilities(j, h, c);
      const float shift = p * at_column(delta, j, c);
      p = bits.keeps(j, h, c) ? p : 0.0f;
      x = fmaf(p, x, -shift);
    });
  }
};

}  // namespace jaxops::attention
