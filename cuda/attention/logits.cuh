// The one place where a score is changed: by the soft cap, then the bias. A logit is
// `p.logit_scale` times what comes out. Only the kernels for `p.changes_scores()` hold this code.
#pragma once

#include "attention/problem.cuh"

namespace jaxops::attention {

template <int kColumns>
__device__ __forceinline__ void cap_scores(const Problem& p, Tile<kColumns>& scores) {
  scores.each([&](float& x, int, int, int) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(x * p.tanh_scale));
  });
}

__device__ __forceinline__ float add_bias(const Problem& p, float score, float bias) {
  return fmaf(score, p.soft_cap > 0 ? p.soft_cap : p.scale, bias);
}

// Where the bias of 16 rows lies in the survey, from `column` on.
__device__ __forceinline__ const uint4* bias_units(const Problem& p, int batch, int head, int row,
                                                   int column) {
  const Survey& s = p.survey;
  const int64_t block = (p.plane(p.bias, batch, head) * s.bias_rows + min(row, s.bias_rows - 16));
  const int unit = s.bias_columns == 16 ? 0 : column >> (p.bias.dtype == DType::kF32 ? 3 : 4);
  return s.bias + (block / 16 * s.bias_units + unit) * 32;
}

// The soft cap's derivative at each of a warp's scores.
template <int kColumns>
struct Slopes {
  Operand<kColumns> halves{};

  __device__ __forceinline__ void apply(const Problem& p, Tile<kColumns>& gradient) const {
    if (p.soft_cap == 0) return;
    gradient.each([&](float& x, int j, int h, int c) {
      const float2 pair = from_pair<f16>(halves.pairs[2 * j + h]);
      x *= c ? pair.y : pair.x;
    });
  }
};

// The changes to a warp's tile. The constructor starts to load the bias, so that it can arrive
// while the scores are multiplied.
template <class T, int kColumns>
class Changes {
 public:
  __device__ __forceinline__ Changes(const Problem& p, int batch, int head, int row, int column) {
    if (!p.bias.data) return;
    from_ = bias_units(p, batch, head, row, column) + lane();
    load(p, 0);
  }

  __device__ __forceinline__ void apply(const Problem& p, Tile<kColumns>& scores,
                                        Slopes<kColumns>* slopes = nullptr) {
    if (p.soft_cap > 0) {
      cap_scores(p, scores);
      if (slopes) {
        Tile<kColumns> exact = scores;
        exact.each([](float& x, int, int, int) { x = fmaf(-x, x, 1.0f); });
        slopes->halves = to_operand<f16>(exact);
      }
    }
    if (!p.bias.data) return;
    if (is_float(p)) {
#pragma unroll
      for (int first = 0; first < kColumns / 8; first += kHeld) {
        if (first > 0) load(p, first);
#pragma unroll
        for (int i = 0; i < 4 * kHeld; ++i) {
          float& x = scores.values[4 * first + i];
          x = add_bias(p, x, __uint_as_float(words_[i]));
        }
      }
    } else if constexpr (sizeof(T) == 2) {
      scores.each([&](float& x, int j, int h, int c) {
        const float2 pair = from_pair<T>(words_[2 * j + h]);
        x = add_bias(p, x, c ? pair.y : pair.x);
      });
    }
  }

 private:
  static constexpr int kHeld = kColumns / 16;  // units: a tile in 16 bits, or half of one in 32

  __device__ static bool is_float(const Problem& p) {
    return sizeof(T) == 4 || p.bias.dtype == DType::kF32;
  }

  __device__ __forceinline__ void load(const Problem& p, int first) {
    const int stride = p.survey.bias_columns == 16 ? 0 : 32;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint4 unit = __ldg(from_ + (first + i) * stride);
      memcpy(words_ + 4 * i, &unit, sizeof unit);
    }
  }

  // ptxas takes a register that only some paths set to be in use throughout the loop.
  const uint4* from_ = nullptr;
  uint32_t words_[4 * kHeld]{};
};

// Stands in for `Changes` in the other kernels.
struct NoChanges {
  __device__ NoChanges(const Problem&, int, int, int, int) {}
  __device__ void apply(const auto&...) {}
};

template <bool kChanges, class T, int kColumns>
using MaybeChanges = std::conditional_t<kChanges, Changes<T, kColumns>, NoChanges>;

// Adds the gradient of a warp's logits, times `scale`, to the bias's. Its rows are keys.
template <int kColumns>
__device__ __forceinline__ void add_bias_gradient(const Problem& p, const Broadcast& dbias,
                                                  int batch, int head, int key, int query,
                                                  Tile<kColumns>& gradient, float scale) {
  const int k = key + lane_row(), q = query + lane_column();
  const int keys = p.key.length - k, queries = p.query.length - q;
  const int64_t down = 8 * dbias.key_stride(), across = dbias.query_stride();
  float* to = p.element<float>(dbias, batch, head, q, k);
  const auto add = [&](int h, float x, bool exists) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}"
                 :
                 : "l"(to + h * down), "f"(x * scale), "r"(int(exists && keys > 8 * h)));
  };
  if (across == 0) {  // Atomics on one address would queue.
    float sums[2] = {};
    gradient.each([&](float x, int, int h, int) { sums[h] += x; });
    add(0, sums[0], true), add(1, sums[1], true);
    return;
  }
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const bool exists = i / 2 * 8 + i % 2 < queries;
    add(0, gradient(i / 2, 0, i % 2), exists), add(1, gradient(i / 2, 1, i % 2), exists);
    to += i % 2 ? 7 * across : across;
    asm("" : "+l"(to));  // or the compiler keeps a register for every element's offset
  }
}

}  // namespace jaxops::attention
