// Magnitudes as integers, and the step of a radix selection that narrows a range of them.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/types.cuh"

namespace jaxops::sparsify {

constexpr uint32_t kNaN = 0x7f800001;  // the one magnitude of every NaN, just above infinity's

// The bits of a float without its sign order as its magnitude does.
template <class T>
__device__ __forceinline__ uint32_t magnitude(T value) {
  return min(__float_as_uint(float(value)) & 0x7fffffff, kNaN);
}

constexpr int kThreads = 256;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kDigits = ceil_div(31, kDigitBits);

// The magnitudes from `low` to `high`, both included, cut into at most kBins equal bins.
struct Range {
  uint32_t low, high;

  __device__ bool holds(uint32_t magnitude) const { return magnitude - low <= high - low; }
  __device__ int shift() const { return max(32 - __clz(high - low) - kDigitBits, 0); }
  __device__ uint32_t bin_of(uint32_t magnitude) const { return (magnitude - low) >> shift(); }
  __device__ Range bin(uint32_t index) const {
    const uint32_t first = low + (index << shift());
    return {first, min(first + (1u << shift()) - 1, high)};
  }
};

// The `rank`-th largest magnitude within `range`, counted from 1.
struct Target {
  Range range;
  uint32_t rank;
};

__device__ __forceinline__ void clear(uint32_t* histogram) {
#pragma unroll
  for (int i = 0; i < kBins; i += kThreads) histogram[i + threadIdx.x] = 0;
}

// The same target within the one bin that holds it. The whole block calls this, with a barrier
// between one call and the next. `count_in(bin)` reads the range's histogram.
template <class CountIn>
__device__ Target narrow(Target target, CountIn count_in) {
  constexpr int kOwned = kBins / kThreads;
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ Target found;

  const int top = kBins - 1 - threadIdx.x * kOwned;
  uint32_t counts[kOwned], larger[kOwned];
#pragma unroll
  for (int i = 0; i < kOwned; ++i) counts[i] = count_in(top - i);
  Scan(storage).ExclusiveSum(counts, larger);
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    if (larger[i] < target.rank && target.rank <= larger[i] + counts[i]) {
      found = {target.range.bin(top - i), target.rank - larger[i]};
    }
  }
  __syncthreads();
  return found;
}

}  // namespace jaxops::sparsify
