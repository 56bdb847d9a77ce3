// The dropout mask of jaxops.dot_product_attention, for use in any kernel.
#pragma once

#include "jaxops/dropout.cuh"

namespace jaxops {

// The mask of one head of one batch entry. It comes in words of one query by 32 keys.
class AttentionDropout {
 public:
  AttentionDropout() = default;
  __host__ __device__ __forceinline__ AttentionDropout(Stream stream, DropoutRule rule,
                                                       uint32_t batch, uint32_t head) {
    const uint4 block = stream.block(uint64_t{batch} << 32 | head);
    stream_ = {stream.seed, {block.x, block.y}};
    high_ = rule.threshold < 65536 ? rule.threshold >> 8 : 255;
    low_ = rule.threshold - (high_ << 8);
  }

  // Bit i is set if the score of `query` and key 32 * word + i is kept.
  //
  // Two Philox blocks are the eight bit planes of the scores' high bytes, so eight logic
  // operations compare all 32 with the threshold. The scores share a low byte, which settles ties.
  __host__ __device__ __forceinline__ uint32_t keep_bits(uint32_t query, uint32_t word) const {
    const uint4 a = stream_.block(uint64_t{2 * word} << 32 | query);
    const uint4 b = stream_.block(uint64_t{2 * word + 1} << 32 | query);
    const uint32_t planes[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    uint32_t keep = ((a.x ^ a.x >> 8) & 255) >= low_ ? ~0u : 0u;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const uint32_t clear = (high_ >> bit & 1) - 1;  // all ones where the threshold has a 0
      keep = (planes[bit] & keep) | (clear & (planes[bit] | keep));
    }
    return keep;
  }

  __host__ __device__ bool keeps(uint32_t query, uint32_t key) const {
    return keep_bits(query, key / 32) >> key % 32 & 1;
  }

 private:
  Stream stream_;
  uint32_t high_, low_;  // the threshold's bytes; low_ is 256 when nothing is kept
};

}  // namespace jaxops
