// The cast by rows in one pass. A block sweeps its rows twice, and the second sweep finds them in
// its registers or in the cache.
#pragma once

#include <bit>

#include "fp8/sm90/sheet.cuh"

namespace jaxops::fp8 {

// The first plane is an operand of the forward product. Any others are saved for the backward
// pass: their factors are powers of two, and their rows are in the order before sorting.
template <class Source>
struct RowCast {
  static constexpr int kPlanes = Source::kPlanes, kRows = Source::kRowsAtOnce;
  static constexpr int kMostThreads = 512;

  Source source;
  Sheet sheet;
  int width;
  // Where devices share a row, one launch stops after it has `found` its part's largest sizes, and
  // another is `given` the whole row's. Both are (planes, rows), or null.
  uint32_t* found;
  const uint32_t* given;
  uint8_t* codes[kPlanes];  // null if not wanted
  float* factors[kPlanes];
  bf16* plain;   // the first plane without a cast, or null
  bf16* maxima;  // by group and column, of the first plane times `power_of_two` of its factors

  // `unsorted` is the number of rows before sorting.
  static void run(Call& call, const Source& source, const Sheet& sheet, int width,
                  int64_t unsorted) {
    const int64_t rows = sheet.rows;
    const Buffer maxima = call.output("maxima");
    RowCast cast{source, sheet, width,
                 optional_data<uint32_t>(call.output("found"), kPlanes * rows),
                 optional_data<uint32_t>(call.input("given"), kPlanes * rows)};
    for (int p = 0; p < kPlanes; ++p) {
      const int64_t count = p ? unsorted : rows;
      cast.codes[p] = codes_of(output(call, "codes", p), count * width);
      cast.factors[p] = optional_data<float>(output(call, "factors", p), count);
    }
    cast.plain = optional_data<bf16>(call.output("plain"), rows * width);
    cast.maxima = optional_data<bf16>(maxima, int64_t{sheet.groups} * width);
    if (maxima) clear(call.stream(), maxima.data, 2 * maxima.size);
    const int packs = width / kPack, sweeps = ceil_div(packs, kMostThreads);
    // Narrow rows share a block, in bands, or its atomics would queue on a few lines of L2.
    const unsigned across = 32 * ceil_div(packs, 32 * sweeps);
    const unsigned bands = cast.maxima ? std::bit_floor(kMostThreads / across) : 1;
    cast.launch(ceil_div(rows, kRows * bands), {across, bands}, call.stream());
  }

  void launch(int blocks, dim3 threads, cudaStream_t stream) const;

  __device__ __forceinline__ void cast() const {
    constexpr int kWarps = kMostThreads / 32;
    __shared__ uint32_t all_sizes[kWarps][kPlanes][kRows];
    __shared__ float all_factors[kWarps][kPlanes][kRows];
    const int band = kPlanes == 1 ? threadIdx.y : 0, bands = kPlanes == 1 ? blockDim.y : 1;
    const auto sizes = all_sizes + band * (blockDim.x / 32);
    const auto shared_factors = all_factors[band];
    // From the last rows, which are still in L2, to the first, which the next kernel starts with.
    const int first_row = (gridDim.x - 1 - blockIdx.x) * bands * kRows;
    const int top = first_row + band * kRows, group = sheet.group_of(0, first_row);
    if (group < 0) return;
    const auto starts =
        each<kRows>([&](int r) { return sheet.spot(0, top + r, 0, width, 0, group); });
    const auto spot = [&](int r, int column) {
      return Spot{top + r, column, width, 0, group, column < width ? starts[r].own : -1};
    };
    decltype(source.load(Spot{})) loaded[kRows];
    const auto load = [&](int column) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) loaded[r] = source.load(spot(r, column));
    };

    const int stride = blockDim.x * kPack, first = threadIdx.x * kPack;
    const int last = first + (width - 1) / stride * stride;
    float largest[kPlanes][kRows] = {};
#pragma unroll 1
    for (int column = given ? last : first; column <= last; column += stride) {
      load(column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto values = source.values(loaded[r], {}, spot(r, column));
#pragma unroll
        for (int p = 0; p < kPlanes; ++p) largest[p][r] = greater(largest[p][r], values.planes[p]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPlanes * kRows; ++i) {
      const uint32_t size = greatest_in_warp(largest[i / kRows][i % kRows]);
      if (threadIdx.x % 32 == 0) sizes[threadIdx.x / 32][i / kRows][i % kRows] = size;
    }
    __syncthreads();
    if (threadIdx.x < kPlanes * kRows) {
      const int p = threadIdx.x / kRows, r = threadIdx.x % kRows;
      uint32_t size = 0;
      for (int warp = 0; warp < blockDim.x / 32; ++warp) size = max(size, sizes[warp][p][r]);
      const bool inside = top + r < sheet.rows;
      const int64_t at = int64_t{p} * sheet.rows + top + r,
                    to = p ? sheet.spot(0, top + r, 0, width, 0, group).own : top + r;
      if (given && inside) size = given[at];
      if (found && inside) found[at] = size;
      const float factor = shared_factors[p][r] = factor_of(__uint_as_float(size), p > 0);
      if (factors[p] && inside && to >= 0) factors[p][to] = factor;
    }
    if (found) return;
    __syncthreads();

    Pack<float> down{};
    const auto raise_maxima = [&](int column) {
      if (maxima) raise(maxima + int64_t{group} * width + column, down);
    };
#pragma unroll 1
    for (int column = last; column >= 0; column -= stride) {
      if (column >= width) continue;
      if (column != last) load(column);
      down = {};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Spot at = spot(r, column);
        const auto values = source.values(loaded[r], {}, at);
#pragma unroll
        for (int p = 0; p < kPlanes; ++p) {
          if (!codes[p] || (p ? !at.exists() : at.row >= sheet.rows)) continue;
          *reinterpret_cast<Codes*>(codes[p] + at.in(p ? at.own : at.row)) =
              encoded(values.planes[p] * shared_factors[p][r]);
        }
        if constexpr (kPlanes == 1) {
          const Pack<float> evened = values.planes[0] * power_of_two(shared_factors[0][r]);
          down = make_pack([&](int i) { return greater(down[i], evened[i]); });
        } else if (plain && at.exists()) {
          store_global(plain + at.in(at.row), convert<bf16>(values.planes[0]));
        }
      }
      if (kPlanes == 1 && bands == 1) raise_maxima(column);
    }
    if constexpr (kPlanes == 1) {
      __shared__ Pack<bf16> others[kMostThreads];
      if (bands == 1) return;
      others[band * blockDim.x + threadIdx.x] = convert<bf16>(down);
      __syncthreads();
      if (band > 0 || first >= width) return;
      for (int other = 1; other < bands; ++other) {
        const Pack<bf16> more = others[other * blockDim.x + threadIdx.x];
        down = make_pack([&](int i) { return greater(down[i], float(more[i])); });
      }
      raise_maxima(first);
    }
  }
};

template <class Source>
__global__ void __launch_bounds__(RowCast<Source>::kMostThreads, 2)
    rows_kernel(const __grid_constant__ RowCast<Source> cast) {
  cast.cast();
}

template <class Source>
void RowCast<Source>::launch(int blocks, dim3 threads, cudaStream_t stream) const {
  rows_kernel<<<blocks, threads, 0, stream>>>(*this);
}

}  // namespace jaxops::fp8
