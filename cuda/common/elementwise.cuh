// The skeleton of elementwise kernels. An op is a struct of pointers with three device functions:
//
//   load(site)                    issues the site's loads and returns them unconverted
//   prepare(item)                 returns what a thread needs once, such as the key
//   apply(prepared, site, loaded) computes and stores; returns the Pack<float> to sum, if any
//
// The skeleton issues all of a thread's loads first, so that the rest hides behind their latency.
#pragma once

#include <algorithm>

#include "common/pack.cuh"

namespace jaxops {
namespace elementwise {

constexpr int kThreads = 256;
constexpr int kMinBlocks = 3;  // on each multiprocessor, which holds a thread to 80 registers
constexpr int kWarp = 32;
constexpr int kMaxGridHeight = 65535;
constexpr int64_t kSmall = 1 << 19;  // elements, too few to give each multiprocessor a full block

// Does kCount whole sites that are `stride` elements apart, and hands each result to `use`.
template <int kCount, class Op, class Prepare, class Use>
__device__ __forceinline__ void do_whole_sites(const Op& op, int64_t item, int64_t size,
                                               int64_t first, int64_t stride, Prepare prepare,
                                               Use use) {
  const auto site = [&](int i) {
    return Site<true>{item, first + i * stride, item * size + first + i * stride, kPack};
  };
  decltype(op.load(site(0))) loaded[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) loaded[i] = op.load(site(i));
  const auto prepared = prepare();
#pragma unroll
  for (int i = 0; i < kCount; ++i) use([&] { return op.apply(prepared, site(i), loaded[i]); });
}

// Does the sites from `first` up to `end` an element at a time: for tails and unaligned items.
template <class Op, class Prepared, class Use>
__device__ __forceinline__ void do_ragged_sites(const Op& op, int64_t item, int64_t size,
                                                int64_t first, int64_t stride, int64_t end,
                                                const Prepared& prepared, Use use) {
#pragma unroll 1
  for (int64_t index = first; index < end; index += stride) {
    const Site<false> site{item, index, item * size + index,
                           int(min(size - index, int64_t{kPack}))};
    use(site.count, [&] { return op.apply(prepared, site, op.load(site)); });
  }
}

// A warp's packs are consecutive, so that only the last warp of an item can be ragged.
template <int kPacks, class Op>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    map_kernel(const __grid_constant__ Op op, int64_t batch, int64_t size) {
  constexpr int kStride = kWarp * kPack;
  const int64_t item = int64_t{blockIdx.z} * kMaxGridHeight + blockIdx.y;
  const int64_t warp = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t first = warp * kPacks * kStride + threadIdx.x % kWarp * kPack;
  if (item >= batch) return;
  if (first + (kPacks - 1) * kStride + kPack <= size && item * size % kPack == 0) {
    do_whole_sites<kPacks>(
        op, item, size, first, kStride, [&] { return op.prepare(item); }, [](auto run) { run(); });
  } else if (first < size) {
    do_ragged_sites(op, item, size, first, kStride, min(first + kPacks * kStride, size),
                    op.prepare(item), [](int, auto run) { run(); });
  }
}

// The array is viewed as rows of `period` elements. A warp keeps to 256 columns, and a block's
// warps take turns through one group of rows. The order of the sums depends on the shapes alone.
template <int kPacks, class Op>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    sum_kernel(const __grid_constant__ Op op, int64_t size, float* sums, int groups, int64_t period,
               int64_t group_size) {
  constexpr int kWarps = kThreads / kWarp, kWidth = kWarp * kPack;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned across = ceil_div(period, kWidth), output_row = blockIdx.x / across;
  const int64_t item = output_row / groups, start = output_row % groups * group_size;
  const int64_t left = int64_t{blockIdx.x % across} * kWidth, column = left + lane * kPack;

  Pack<float> total{};
  const auto add = [&](int count, auto run) {
    const Pack<float> values = run();
    total = make_pack([&](int i) { return i < count ? total[i] + values[i] : total[i]; });
  };
  if (column < period) {
    const auto prepared = op.prepare(item);
    const int64_t stride = kWarps * period, end = min(start + group_size, size);
    int64_t index = start + warp * period + column;
    const auto do_rows = [&](auto count) {
      for (; index + (count - 1) * stride + kPack <= end; index += count * stride) {
        do_whole_sites<count>(
            op, item, size, index, stride, [&] { return prepared; },
            [&](auto run) { add(kPack, run); });
      }
    };
    if (item * size % kPack == 0) {
      do_rows(std::integral_constant<int, kPacks>{});
      do_rows(std::integral_constant<int, 1>{});
    }
    do_ragged_sites(op, item, size, index, stride, end, prepared, add);
  }

  __shared__ Pack<float> totals[kWarps][kWarp];
  totals[warp][lane] = total;
  __syncthreads();
  static_assert(kWidth == kThreads, "each thread finishes one column");
  float sum = 0.0f;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) sum += totals[w][threadIdx.x / kPack][threadIdx.x % kPack];
  if (left + threadIdx.x < period) sums[output_row * period + left + threadIdx.x] = sum;
}

}  // namespace elementwise

// From so many elements on, even threads of eight packs give every multiprocessor work.
constexpr int64_t kLarge = 1 << 21;

// Applies `op` to every element of an array shaped like `like`, with kPacks packs to a thread.
template <int kPacks = 2, class Op>
void map(const Call& call, const Buffer& like, const Op& op) {
  using namespace elementwise;
  const int threads = like.size < kSmall ? 2 * kWarp : kThreads;
  const int64_t blocks = ceil_div(like.size, kPacks * threads * kPack);
  require(blocks <= INT32_MAX, "the array is too large for one launch");
  const dim3 grid(blocks, std::min<int64_t>(like.batch, kMaxGridHeight),
                  ceil_div(like.batch, kMaxGridHeight));
  map_kernel<kPacks><<<grid, threads, 0, call.stream()>>>(op, like.batch, like.size);
}

// Also sums what `op.apply` returns down the columns, into a buffer from `partial_sums`.
template <int kPacks = 4, class Op>
void map_and_sum_columns(const Call& call, const Buffer& like, const Buffer& sums, const Op& op) {
  using namespace elementwise;
  const int64_t groups = sums.dim(0), period = sums.dim(1);
  float* const partial = data<float>(sums, groups * period);
  require(period % kPack == 0 && period % like.dim(-1) == 0,
          "the rows of the sums must hold whole packs and whole rows");
  const int64_t group_size = ceil_div(ceil_div(like.size, period), groups) * period;
  const int64_t blocks = like.batch * groups * ceil_div(period, kWarp * kPack);
  require(blocks <= INT32_MAX, "the array is too large for one launch");
  sum_kernel<kPacks>
      <<<blocks, kThreads, 0, call.stream()>>>(op, like.size, partial, groups, period, group_size);
}

}  // namespace jaxops
