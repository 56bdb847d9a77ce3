// The softmax of rows that arrive a tile at a time, and its gradient.
#pragma once

#include "attention/problem.cuh"
#include "common/fast_math.cuh"

namespace jaxops::attention {

// One instruction scales a score and takes off the row's maximum, with an error of a rounding of
// that maximum. Beyond this size the maximum comes off first, exactly, as a mask of -1e9 needs.
constexpr float kLargeLogit = 256.0f;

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

// The end of a query's softmax.
struct RowSums {
  float maximum, total;

  // Adds the sink. Returns `numerator` times what normalises the exponentials, or 0 if there are
  // none.
  __device__ __forceinline__ float close(const Problem& p, int batch, int head, float numerator) {
    if (p.sinks) {
      const float sink = __ldg(p.sinks + p.item_batch.div(batch) * p.query.heads + head);
      const float top = fmaxf(maximum, sink), shrink = relative_exp(maximum, top);
      total = fmaf(total, shrink, relative_exp(sink, top));
      maximum = top, numerator *= shrink;
    }
    return total == 0.0f ? 0.0f : __fdividef(numerator, total);
  }

  __device__ __forceinline__ void save(const Problem& p, int64_t row) const {
    p.maximum[row] = maximum == -INFINITY ? 0.0f : maximum, p.total[row] = total;
  }
};

// The factors by which the earlier results of a lane's two rows must shrink.
struct Shrink {
  bool needed;  // by any row of the warp
  float2 factors;

  template <int kColumns>
  __device__ __forceinline__ void apply(Tile<kColumns>& results) const {
    if (needed) results.scale_rows(factors);
  }
};

// The state of a lane's two rows. A maximum stands until a row of the warp exceeds its own
// 256-fold. That is rare, so most tiles need no exchange between lanes, and nothing has to shrink.
struct Softmax {
  float maximum[2] = {-INFINITY, -INFINITY};  // of the logits
  float sum[2] = {0.0f, 0.0f};                // of this lane's columns alone
  int limit[2] = {INT32_MIN, INT32_MIN};      // the bits of the highest score that lets it stand

  // What still has to be done to a tile's scores, and to the earlier results.
  struct Shift {
    float factor, by[2];
    Shrink shrink;
  };

  // Raises the maximum if the scores, which are logits over `scale`, call for it.
  template <bool kFirst = false, int kColumns>
  __device__ __forceinline__ Shift follow(Tile<kColumns>& scores, float scale) {
    Shift shift{scale * kLog2E, {maximum[0], maximum[1]}, {kFirst || exceeds_limit(scores), {}}};
    if (!shift.shrink.needed) return shift;
    shift.shrink.factors = raise_maximum(scores, scale, shift.by);
    if (!__any_sync(~0u, fmaxf(fabsf(shift.by[0]), fabsf(shift.by[1])) > kLargeLogit)) return shift;
    scores.each([&](float& x, int, int h, int) { x = __fmul_rn(x, scale) - shift.by[h]; });
    limit[0] = INT32_MIN;
    return {kLog2E, {}, shift.shrink};
  }

  template <int kColumns>
  __device__ __forceinline__ void exponentiate(Tile<kColumns>& scores, const Shift& shift) {
    scores.each([&](float& x, int, int h, int) {
      x = fast_exp2(fmaf(x, shift.factor, -shift.by[h] * kLog2E));
      sum[h] += x;
    });
  }

  // Both: turns scores into exponentials relative to the maximum.
  template <bool kFirst = false, int kColumns>
  __device__ __forceinline__ Shrink step(Tile<kColumns>& scores, float scale) {
    const Shift shift = follow<kFirst>(scores, scale);
    exponentiate(scores, shift);
    return shift.shrink;
  }

  __device__ __forceinline__ RowSums row(int h) const {
    return {maximum[h], across_row(sum[h], [](float a, float b) { return a + b; })};
  }

  // Closes and saves the warp's queries from `first` on.
  __device__ __forceinline__ float2 finish(const Problem& p, int batch, int head, int first,
                                           float numerator) const {
    RowSums upper = row(0), lower = row(1);
    const float2 factors{upper.close(p, batch, head, numerator),
                         lower.close(p, batch, head, numerator)};
    const int h = lane() % 4, query = first + lane_row() + 8 * h;
    const RowSums own{h ? lower.maximum : upper.maximum, h ? lower.total : upper.total};
    if (h < 2 && query < p.query.length) own.save(p, p.row(batch, head, query));
    return factors;
  }

 private:
  // Floats compare with a positive one as their bits do, and Hopper takes the maximum of three
  // integers at once.
  template <int kColumns>
  __device__ __forceinline__ bool exceeds_limit(Tile<kColumns>& scores) const {
    int highest[2][2] = {{INT32_MIN, INT32_MIN}, {INT32_MIN, INT32_MIN}};
    scores.each([&](float x, int j, int h, int c) {
      int& best = highest[h][j % 2];
      if (c) best = __vimax3_s32(best, __float_as_int(scores(j, h, 0)), __float_as_int(x));
    });
    return __any_sync(~0u, max(highest[0][0], highest[0][1]) >= limit[0] ||
                               max(highest[1][0], highest[1][1]) >= limit[1]);
  }

  // `shift` becomes the new maximum, or 0 while nothing has been seen.
  template <int kColumns>
  __device__ __forceinline__ float2 raise_maximum(Tile<kColumns>& scores, float scale,
                                                  float (&shift)[2]) {
    float highest[2][2] = {{scores(0, 0, 0), scores(0, 0, 1)}, {scores(0, 1, 0), scores(0, 1, 1)}};
    scores.each([&](float x, int j, int h, int c) {
      if (j > 0) highest[h][c] = fmaxf(highest[h][c], x);
    });
    float shrink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float best = across_row(fmaxf(highest[h][0], highest[h][1]),
                                    [](float a, float b) { return fmaxf(a, b); });
      const float top = fmaxf(maximum[h], __fmul_rn(best, scale));
      const float most = __fdividef(top + 8.0f / kLog2E, scale);
      limit[h] = most > 0.0f ? __float_as_int(most) : INT32_MIN;
      shift[h] = top == -INFINITY ? 0.0f : top;
      shrink[h] = fast_exp2((maximum[h] - shift[h]) * kLog2E);
      maximum[h] = top, sum[h] *= shrink[h];
    }
    return {shrink[0], shrink[1]};
  }
};

// What the backward pass knows of kCount queries.
template <int kCount>
struct alignas(16) QueryStatistics {
  float large[kCount];  // the maximum if it exceeds kLargeLogit in size, and otherwise 0
  float lse[kCount];    // the rest of the log-sum-exp, to base 2; inf if nothing was seen
  float delta[kCount];  // divided by dropout's scale
};

// Those of the queries that are a tile's columns.
template <int kQueries>
struct Statistics {
  static constexpr int kCount = kQueries < kStatisticsBlock ? kQueries : kStatisticsBlock;
  using Block = QueryStatistics<kCount>;
  Block blocks[kQueries / kCount];

  // The entry of a lane's element (j, *, c).
  __device__ __forceinline__ float at(float (Block::*vector)[kCount], int j, int c) const {
    const auto* pairs = reinterpret_cast<const float2*>(blocks[8 * j / kCount].*vector);
    const float2 pair = pairs[4 * (j % (kCount / 8)) + lane() % 4];
    return c ? pair.y : pair.x;
  }

  __device__ __forceinline__ bool any_large() const {
    bool found = false;
#pragma unroll
    for (const Block& block : blocks) {
      const float2 pair = reinterpret_cast<const float2*>(block.large)[lane() % (kCount / 2)];
      found |= pair.x != 0.0f || pair.y != 0.0f;
    }
    return __any_sync(~0u, found);
  }

  // Turns scores, which are logits over `scale`, into probabilities.
  __device__ __forceinline__ void exponentiate(Tile<kQueries>& scores, float scale,
                                               bool any_large) const {
    float factor = scale * kLog2E;
    if (any_large) {
      scores.each(
          [&](float& x, int j, int, int c) { x = __fmul_rn(x, scale) - at(&Block::large, j, c); });
      factor = kLog2E;
    }
    scores.each([&](float& x, int j, int, int c) {
      x = fast_exp2(fmaf(x, factor, -at(&Block::lse, j, c)));
    });
  }

  // Turns the probabilities' gradient into the logits'.
  __device__ __forceinline__ void differentiate(Tile<kQueries>& probabilities,
                                                Tile<kQueries>& gradient) const {
    gradient.each([&](float& x, int j, int h, int c) {
      x = probabilities(j, h, c) * (x - at(&Block::delta, j, c));
    });
  }

  // The same with dropout, which also zeroes probabilities. Both results still lack its scale.
  __device__ __forceinline__ void differentiate(Tile<kQueries>& probabilities,
                                                Tile<kQueries>& gradient, const auto& bits) const {
    gradient.each([&](float& x, int j, int h, int c) {
      float& p = probabilities(j, h, c);
      const float shift = p * at(&Block::delta, j, c);
      p = bits.keeps(j, h, c) ? p : 0.0f;
      x = fmaf(p, x, -shift);
    });
  }
};

}  // namespace jaxops::attention
