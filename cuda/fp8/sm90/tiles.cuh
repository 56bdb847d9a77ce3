// The cast by rows and by columns, in two passes over tiles: one finds the maxima, and one writes
// both kinds of codes. Those by columns are transposed, as Hopper's 8-bit products need them.
//
// A source with one plane may have several arrays side by side. Those, or its first kJoined planes,
// share their rows' factors. With kSums it also wants those planes' sums down each tile, and
// with kShares the sums of its shares along each row.
#pragma once

#include "common/fast_math.cuh"
#include "fp8/sm90/sheet.cuh"

namespace jaxops::fp8 {

constexpr int kThreads = 256, kWarps = kThreads / 32;

struct Plane {
  int width;
  int first_tile;  // among the tiles across all parts
  // Before the cast by columns, each row is multiplied or divided by `power_of_two` of its entry.
  const float* evening;
  bool divides;
  bf16* maxima;  // by group and column
  uint8_t *by_row, *by_column;
  float* factors;  // of the columns, like `maxima`
  float* sums;     // by tile and column

  // Apart, so that a thread can start all its loads before it waits for one.
  __device__ float entry(const Spot& at) const {
    return evening && at.exists() ? __ldg(evening + at.row) : 1.0f;
  }
  __device__ float weight(float entry) const {
    return divides ? fast_reciprocal(power_of_two(entry)) : power_of_two(entry);
  }
};

template <class Source>
struct TileCast {
  static constexpr int kPlanes = Source::kPlanes, kJoined = Source::kJoined;

  Source source;
  Sheet sheet;
  Plane planes[kMostPlanes];
  int down, across;  // tiles
  uint32_t* row_maxima;
  float* row_factors;
  float* shares;  // by tile across and row before sorting
  int64_t unsorted;
  int stride;  // of the transposed codes
  bool column_powers;

  // The tile of a block.
  struct Place {
    int matrix, top, left, part, group, width;
  };

  __device__ __forceinline__ Place place(unsigned block, int columns) const {
    const unsigned y = block / across, matrix = sheet.matrices > 1 ? y / down : 0;
    const int x = block - y * across, top = (y - matrix * down) * kTileRows;
    const int part = kPlanes > 1 ? 0 : (x >= planes[1].first_tile) + (x >= planes[2].first_tile);
    return {int(matrix),
            top,
            (x - planes[part].first_tile) * columns,
            part,
            sheet.group_of(matrix, top),
            planes[part].width};
  }

  __device__ Spot spot(const Place& at, int row, int column) const {
    return sheet.spot(at.matrix, at.top + row, at.left + column, at.width, at.part, at.group);
  }

  // `maxima` holds those of the rows as float32, if `rows_too`, then those of each plane's columns.
  static TileCast of(Call& call, const Source& source, const Sheet& sheet, const Buffer& maxima,
                     std::span<const int> widths, int columns) {
    TileCast cast{source, sheet};
    const int64_t skipped = call.integer("rows_too") ? ceil_div(sheet.all_rows(), 4) * 8 : 0;
    int64_t size = skipped;
    for (const int width : widths) size += int64_t{sheet.groups} * width;
    bf16* next = data<bf16>(maxima, size);
    if (skipped) cast.row_maxima = reinterpret_cast<uint32_t*>(next), next += skipped;
    for (Plane& plane : cast.planes) plane.first_tile = INT32_MAX;
    for (int p = 0; p < widths.size(); ++p) {
      const Buffer evening = input(call, "evening", p);
      cast.planes[p] = {widths[p], cast.across, optional_data<float>(evening, sheet.all_rows()),
                        bool(call.integers("divides")[p]), next};
      next += int64_t{sheet.groups} * widths[p];
      if (kPlanes == 1 || p == 0) cast.across += ceil_div(widths[p], columns);
    }
    cast.down = ceil_div(sheet.rows, kTileRows);
    require(int64_t{cast.across} * cast.down * sheet.matrices <= INT32_MAX,
            "the arrays are too large to launch");
    return cast;
  }

  int blocks() const { return across * down * sheet.matrices; }
};

// A warp takes 16 rows of 256 columns.
constexpr int kMaximaColumns = 32 * kPack;

template <class Source>
__global__ void __launch_bounds__(kThreads, Source::kPlanes == 1 ? 4 : 2)
    maxima_kernel(const __grid_constant__ TileCast<Source> cast) {
  constexpr int kPlanes = Source::kPlanes, kJoined = Source::kJoined, kRows = Source::kRowsAtOnce;
  constexpr int kWarpRows = kTileRows / kWarps, kColumnwise = kPlanes + Source::kSums * kJoined;
  __shared__ float parts[kColumnwise][kWarps][kPack][32];
  // From the last tile, which is still in L2, to the first, which the next kernel starts with.
  const auto at = cast.place(gridDim.x - 1 - blockIdx.x, kMaximaColumns);
  if (at.group < 0) return;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int own_row = warp * kWarpRows + lane % kWarpRows;
  const Spot own = cast.spot(at, own_row, 0);
  const Plane* planes = cast.planes + at.part;
  // Each lane loads what one of its warp's rows needs, and waits for it behind the first packs.
  __shared__ typename Source::Line lines[kTileRows];
  const auto line = cast.source.line(own);
  float entries[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) entries[p] = planes[p].entry(own);

  Pack<float> columnwise[kColumnwise] = {};
  uint32_t row_size = 0;
  float row_share = 0.0f;
#pragma unroll 1
  for (int first = 0; first < kWarpRows; first += kRows) {
    const int top = warp * kWarpRows + first;
    const auto spots = each<kRows>([&](int r) { return cast.spot(at, top + r, lane * kPack); });
    const auto loaded = each<kRows>([&](int r) { return cast.source.load(spots[r]); });
    if (first == 0) {
      if (lane < kWarpRows) lines[own_row] = line;
#pragma unroll
      for (int p = 0; p < kPlanes; ++p) entries[p] = planes[p].weight(entries[p]);
      __syncwarp();
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      auto values = cast.source.values(loaded[r], lines[top + r], spots[r]);
      float size = 0.0f;
#pragma unroll
      for (int p = 0; p < kPlanes; ++p) {
        const Pack<float>& x = values.planes[p];
        const Pack<float> evened = x * (values.scale * __shfl_sync(~0u, entries[p], first + r));
        columnwise[p] = make_pack([&](int i) { return greater(columnwise[p][i], evened[i]); });
        if (p < kJoined) size = greater(size, x);
        if (p < kJoined && Source::kSums) {
          Pack<float>& sum = columnwise[(kPlanes + p) % kColumnwise];
          sum = make_pack([&](int i) { return fmaf(x[i], values.scale, sum[i]); });
        }
      }
      const uint32_t whole = greatest_in_warp(size * fabsf(values.scale));
      if (lane == first + r) row_size = whole;
      if (Source::kShares && cast.shares) {
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
          values.share += __shfl_xor_sync(~0u, values.share, step);
        }
        if (lane == first + r) row_share = values.share;
      }
    }
  }
  if (lane < kWarpRows && own.exists()) {
    if (cast.row_maxima) atomicMax(cast.row_maxima + own.row, row_size);
    if (cast.shares) cast.shares[at.left / kMaximaColumns * cast.unsorted + own.own] = row_share;
  }

#pragma unroll
  for (int i = 0; i < kColumnwise * kPack; ++i) {
    parts[i / kPack][warp][i % kPack][lane] = columnwise[i / kPack][i % kPack];
  }
  __syncthreads();
  const int column = at.left + lane * kPack;
  if (warp >= kColumnwise || column >= at.width) return;
  Pack<float> merged{};
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    merged = make_pack([&](int i) {
      const float part = parts[warp][w][i][lane];
      return warp < kPlanes ? greater(merged[i], part) : merged[i] + part;
    });
  }
  if (warp < kPlanes) {
    raise(planes[warp].maxima + int64_t{at.group} * at.width + column, merged);
  } else if (float* sums = planes[warp - kPlanes].sums) {
    store_global(sums + int64_t{at.top / kTileRows} * at.width + column, merged);
  }
}

// A thread takes 4 rows of 8 columns, which give it a word of each column's transposed codes.
constexpr int kCodesColumns = 64, kWordRows = 4;

__device__ __forceinline__ uint4 transposed_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab, cd, 0x5410), __byte_perm(ab, cd, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

template <class Source>
__global__ void __launch_bounds__(kThreads, Source::kPlanes == 1 ? 5
                                            : Source::kSums      ? 2
                                                                 : 3)
    codes_kernel(const __grid_constant__ TileCast<Source> cast) {
  constexpr int kPlanes = Source::kPlanes, kChunks = kTileRows / 16;
  __shared__ Pack<float> column_factors[kPlanes][kCodesColumns / kPack];
  __shared__ float row_factors[kTileRows], weights[kPlanes][kTileRows];
  __shared__ typename Source::Line lines[kTileRows];
  // A column's chunks are permuted by its pack's number, so that a warp's words span all banks.
  __shared__ uint4 turned[kPlanes][kCodesColumns][kChunks];
  const auto at = cast.place(blockIdx.x, kCodesColumns);
  if (at.group < 0) return;
  const Plane* planes = cast.planes + at.part;
  const int pack = threadIdx.x % 8, word = threadIdx.x / 8;
  const auto spots =
      each<kWordRows>([&](int r) { return cast.spot(at, word * kWordRows + r, pack * kPack); });

  // The first threads prepare a row each, and the next ones a column.
  const int own_row = threadIdx.x, own_column = own_row - kTileRows;
  const bool has_row = own_row < kTileRows && at.top + own_row < cast.sheet.rows;
  const bool has_column = unsigned(own_column) < min(kCodesColumns, at.width - at.left);
  const Spot line = cast.spot(at, has_row ? own_row : 0, 0);
  const int64_t index = int64_t{at.group} * at.width + at.left + own_column;
  const uint32_t row_maximum = has_row && cast.row_factors ? __ldg(cast.row_maxima + line.row) : 0;
  float entries[kPlanes];
  bf16 maxima[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    entries[p] = planes[p].entry(line);
    maxima[p] = has_column ? __ldg(planes[p].maxima + index) : bf16{};
  }
  const auto own_line = cast.source.line(line);
  const auto loaded = each<kWordRows>([&](int r) { return cast.source.load(spots[r]); });

  if (own_row < kTileRows) {
    lines[own_row] = own_line;
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) weights[p][own_row] = planes[p].weight(entries[p]);
    const float factor = row_factors[own_row] = factor_of(__uint_as_float(row_maximum), true);
    if (has_row && cast.row_factors && at.left == 0 && at.part == 0) {
      cast.row_factors[line.row] = factor;
    }
  } else if (has_column) {
    const bool leads = at.top == 0 || cast.sheet.group_of(at.matrix, at.top - 1) != at.group;
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      const float factor = factor_of(float(maxima[p]), cast.column_powers);
      column_factors[p][own_column / kPack][own_column % kPack] = factor;
      if (leads && planes[p].factors) planes[p].factors[index] = factor;
    }
  }
  __syncthreads();

  Codes codes[kPlanes][kWordRows];
#pragma unroll
  for (int r = 0; r < kWordRows; ++r) {
    const int row = word * kWordRows + r;
    asm volatile("" ::: "memory");  // or the columns' factors stay in registers for all rows
    const Spot& own = spots[r];
    const auto values = cast.source.values(loaded[r], lines[row], own);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (p < Source::kJoined && planes[p].by_row && at.top + row < cast.sheet.rows &&
          own.column < at.width) {
        *reinterpret_cast<Codes*>(planes[p].by_row + own.in(own.row)) =
            encoded(values.planes[p] * (values.scale * row_factors[row]));
      }
      const Pack<float> evened = values.planes[p] * (values.scale * weights[p][row]);
      const Pack<float> factors = load_aligned(&column_factors[p][pack][0]);
      codes[p][r] = encoded(make_pack([&](int i) { return evened[i] * factors[i]; }));
    }
  }
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const auto& [a, b, c, d] = codes[p];
    const uint4 low = transposed_bytes(a.x, b.x, c.x, d.x);
    const uint4 high = transposed_bytes(a.y, b.y, c.y, d.y);
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      reinterpret_cast<uint32_t*>(turned[p][pack * kPack + i])[word ^ pack * 4] = words[i];
    }
  }
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
#pragma unroll
    for (int first = 0; first < kCodesColumns; first += kThreads / kChunks) {
      const int c = first + threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
      const int row = at.top + 16 * chunk;
      if (!planes[p].by_column || at.left + c >= at.width || row >= cast.stride) continue;
      const int64_t to = int64_t{at.matrix} * at.width + at.left + c;
      *reinterpret_cast<uint4*>(planes[p].by_column + to * cast.stride + row) =
          turned[p][c][chunk ^ c / kPack];
    }
  }
}

template <class Source>
void find_maxima(Call& call, const Source& source, const Sheet& sheet, std::span<const int> widths,
                 int64_t unsorted = 0) {
  const Buffer maxima = call.output("maxima");
  auto cast = TileCast<Source>::of(call, source, sheet, maxima, widths, kMaximaColumns);
  if constexpr (Source::kShares) {
    cast.unsorted = unsorted;
    cast.shares = optional_data<float>(call.output("shares"), cast.across * unsorted);
    for (int p = 0; p < Source::kJoined; ++p) {
      const Buffer sums = output(call, "sums", p);
      cast.planes[p].sums = optional_data<float>(sums, int64_t{cast.down} * widths[p]);
    }
  }
  clear(call.stream(), maxima.data, 2 * maxima.size);
  maxima_kernel<<<cast.blocks(), kThreads, 0, call.stream()>>>(cast);
}

template <class Source>
void write_codes(Call& call, const Source& source, const Sheet& sheet,
                 std::span<const int> widths) {
  auto cast =
      TileCast<Source>::of(call, source, sheet, call.input("maxima"), widths, kCodesColumns);
  cast.row_factors = optional_data<float>(call.output("row_factors"), sheet.all_rows());
  require(!cast.row_factors || cast.row_maxima, "the cast by rows needs their maxima");
  cast.stride = ceil_div(sheet.rows, 16) * 16;
  cast.column_powers = call.integer("column_powers");
  for (int p = 0; p < widths.size(); ++p) {
    Plane& plane = cast.planes[p];
    plane.by_row = codes_of(output(call, "by_row", p), sheet.all_rows() * plane.width);
    plane.by_column =
        codes_of(output(call, "by_column", p), int64_t{sheet.matrices} * plane.width * cast.stride);
    plane.factors =
        optional_data<float>(output(call, "factors", p), int64_t{sheet.groups} * plane.width);
    require(!plane.by_row || cast.row_factors, "the cast by rows needs their factors");
  }
  codes_kernel<<<cast.blocks(), kThreads, 0, call.stream()>>>(cast);
}

}  // namespace jaxops::fp8
