// The bias and mask arrays, which hold a value for every score.
#pragma once

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

namespace jaxops::attention::sm80 {

// Where a warp's tile lies among the scores. With kByKey its rows are keys.
template <bool kByKey>
struct ScoreTile {
  const Problem& p;
  int batch, head, row, column;

  // Calls `body(score, element of the array, whether the score exists)`.
  template <class Element, int kColumns, class Body>
  __device__ __forceinline__ void visit(const Broadcast& array, Tile<kColumns>& scores,
                                        Body body) const {
    const int64_t down = kByKey ? array.key_stride : array.query_stride;
    const int64_t across = kByKey ? array.query_stride : array.key_stride;
    const int r = row + lane_row(), c = column + lane_column();
    const int rows = (kByKey ? p.keys : p.queries) - r, columns = (kByKey ? p.queries : p.keys) - c;
    Element* element = static_cast<Element*>(array.data) +
                       p.item_batch.div(batch) * array.item_stride +
                       p.item_batch.rem(batch) * array.batch_stride + head * array.head_stride +
                       r * down + c * across;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const bool present = i / 2 * 8 + i % 2 < columns;
      body(scores(i / 2, 0, i % 2), element, present && rows > 0);
      body(scores(i / 2, 1, i % 2), element + 8 * down, present && rows > 8);
      element += i % 2 ? 7 * across : across;
      asm("" : "+l"(element));  // or the compiler keeps a register for every element's offset
    }
  }

  // With a bias, the scores become logits. `logit_scale` is what they lack afterwards.
  template <class T, int kColumns>
  __device__ __forceinline__ void apply(Tile<kColumns>& scores) const {
    const auto add = [&]<class Bias>(float& x, Bias* bias, bool exists) {
      x = fmaf(x, p.scale, float(exists ? __ldg(bias) : Bias{}));
    };
    const auto hide = [](float& x, uint8_t* seen, bool exists) {
      x = (exists ? __ldg(seen) : 0) ? x : -INFINITY;
    };
    if (p.bias.data) {
      p.bias.dtype == DType::kF32 ? visit<float>(p.bias, scores, add)
                                  : visit<T>(p.bias, scores, add);
    }
    if (p.mask.data) visit<uint8_t>(p.mask, scores, hide);
  }
};

__device__ __forceinline__ float logit_scale(const Problem& p) {
  return p.bias.data ? 1.0f : p.scale;
}

}  // namespace jaxops::attention::sm80
