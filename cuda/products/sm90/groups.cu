// The small kernels round a grouped product: its list of tiles, and the passes that move its rows.
// A row is one choice of one token, and `order` names the choice in each sorted row.
#include <cub/block/block_scan.cuh>

#include "common/pack.cuh"
#include "products/sm90/groups.cuh"

namespace jaxops::products::sm90 {
namespace {

__global__ void __launch_bounds__(kMostGroups) list_kernel(Groups groups, RowGroups::Entry* list) {
  using Scan = cub::BlockScan<int, kMostGroups>;
  __shared__ Scan::TempStorage storage;
  const int group = threadIdx.x;
  const int start = groups.bounds[min(group, groups.count)];
  const int end = groups.bounds[min(group + 1, groups.count)];
  int own = ceil_div(end - start, kTileRows), first, total;
  Scan(storage).ExclusiveSum(own, first, total);
  // The last pair is filled up with a tile that lies past its group's end.
  if (own > 0 && first + own == total) own += total % 2;
  if (total == 0 && group == 0) *list = {};
  for (int i = 0; i < own; ++i)
    list[first + i] = {group, start + i * kTileRows, end, (total + 1) / 2};
}

// The next three kernels give a warp a row.
constexpr int kWarps = 8, kAcross = 32 * kPack;

__device__ int64_t row_of_warp() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

__global__ void clear_kernel(Groups groups, bf16* array, int rows, int columns, const int* order) {
  for (int64_t row = groups.bounds[groups.count] + row_of_warp(); row < rows;
       row += gridDim.x * kWarps) {
    bf16* const to = array + (order ? order[row] : row) * columns;
    for (int at = lane() * kPack; at < columns; at += kAcross) store_global(to + at, Pack<bf16>{});
  }
}

// A token's row is read once and written for each of its choices. -1 is no place.
__global__ void __launch_bounds__(32 * kWarps)
    spread_kernel(const bf16* x, const int* places, bf16* rows, int tokens, int k, int columns) {
  const int64_t token = row_of_warp();
  if (token >= tokens) return;
  const int* own = places + token * k;
  for (int at = lane() * kPack; at < columns; at += kAcross) {
    const Pack<bf16> pack = load_aligned(x + token * columns + at);
#pragma unroll 4
    for (int j = 0; j < k; ++j) {
      const int64_t place = __ldg(own + j);
      if (place >= 0) store_global(rows + place * columns + at, pack);
    }
  }
}

// Each token's sum of `weight * (row + its expert's bias)`, in the order of its choices.
struct Choices {
  const bf16* rows;
  const int *places, *experts;
  const float *weights, *bias;  // null if absent
  const float* factors;         // of each token's sum
  bf16* sums;
  int tokens, k, columns;
};

__global__ void __launch_bounds__(32 * kWarps) choices_kernel(const Choices c) {
  constexpr int kAtOnce = 4;
  const int64_t token = row_of_warp(), first = token * c.k;
  const int at = blockIdx.y * kAcross + lane() * kPack;
  if (token >= c.tokens || at >= c.columns) return;
  Pack<float> sum{};
  for (int start = 0; start < c.k; start += kAtOnce) {
    Pack<bf16> packs[kAtOnce]{};
    bool counts[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int64_t place = start + j < c.k ? __ldg(c.places + first + start + j) : -1;
      if ((counts[j] = place >= 0)) packs[j] = load_aligned(c.rows + place * c.columns + at);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (!counts[j]) continue;
      const float weight = c.weights ? __ldg(c.weights + first + start + j) : 1.0f;
      Pack<float> bias{};
      if (c.bias)
        bias = load_aligned(c.bias + int64_t{c.experts[first + start + j]} * c.columns + at);
      sum = make_pack([&](int i) { return sum[i] + weight * (float(packs[j][i]) + bias[i]); });
    }
  }
  const float factor = c.factors[token];
  store_global(c.sums + token * c.columns + at,
               convert<bf16>(make_pack([&](int i) { return sum[i] * factor; })));
}

// A block sums 64 columns down one group's rows, in a fixed order.
constexpr int kSumPacks = 8, kSumRows = 64;

__global__ void __launch_bounds__(kSumPacks* kSumRows)
    sums_kernel(Groups groups, const bf16* rows, const float* weights, float* sums, int columns) {
  __shared__ Pack<float> parts[kSumRows][kSumPacks];
  const int group = blockIdx.y, at = (blockIdx.x * kSumPacks + threadIdx.x) * kPack;
  const int end = at < columns ? groups.bounds[group + 1] : 0;
  Pack<float> sum{};
#pragma unroll 4
  for (int row = groups.bounds[group] + threadIdx.y; row < end; row += kSumRows) {
    const Pack<bf16> pack = load_aligned(rows + int64_t{row} * columns + at);
    const float weight = weights ? weights[row] : 1.0f;
    sum = make_pack([&](int i) { return sum[i] + weight * float(pack[i]); });
  }
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || at >= columns) return;
  for (int y = 1; y < kSumRows; ++y) {
    sum = make_pack([&](int i) { return sum[i] + parts[y][threadIdx.x][i]; });
  }
  store_global(sums + int64_t{group} * columns + at, sum);
}

int width_of(const Buffer& rows) {
  require(rows.batch == 1, "a grouped product takes one item");
  require(rows.dim(-1) % kPack == 0, "a product's widths must be multiples of 8");
  require(std::max(rows.dim(-1), rows.size / rows.dim(-1)) <= kMostRows,
          "a product's sizes must not exceed 2^30");
  return rows.dim(-1);
}

void spread_tokens(Call& call) {
  const Buffer x = call.input("x"), places = call.input("places"), rows = call.output("rows");
  const int columns = width_of(rows), k = places.dim(-1), tokens = places.size / k;
  spread_kernel<<<ceil_div(tokens, kWarps), 32 * kWarps, 0, call.stream()>>>(
      data<bf16>(x, int64_t{tokens} * columns), data<int>(places, places.size),
      data<bf16>(rows, places.size * columns), tokens, k, columns);
}

void sum_choices(Call& call) {
  const Buffer rows = call.input("rows"), places = call.input("places"), bias = call.input("bias");
  const int columns = width_of(rows), k = places.dim(-1), tokens = places.size / k;
  require(columns <= 65535 * kAcross && (!bias || bias.dim(-1) == columns),
          "the rows' width does not fit");
  require(rows.size >= places.size * columns, "there must be a row for each choice");
  const Choices choices{data<bf16>(rows, rows.size),
                        data<int>(places, places.size),
                        data<int>(call.input("experts"), places.size),
                        optional_data<float>(call.input("weights"), places.size),
                        optional_data<float>(bias, bias.size),
                        data<float>(call.input("factors"), tokens),
                        data<bf16>(call.output("sums"), int64_t{tokens} * columns),
                        tokens,
                        k,
                        columns};
  const dim3 grid(ceil_div(tokens, kWarps), ceil_div(columns, kAcross));
  choices_kernel<<<grid, 32 * kWarps, 0, call.stream()>>>(choices);
}

void sum_groups(Call& call) {
  const Buffer rows = call.input("rows");
  const Groups groups = Groups::read(call);
  const int columns = width_of(rows);
  const dim3 grid(ceil_div(columns, kSumPacks * kPack), groups.count);
  sums_kernel<<<grid, dim3(kSumPacks, kSumRows), 0, call.stream()>>>(
      groups, data<bf16>(rows, rows.size),
      optional_data<float>(call.input("weights"), rows.size / columns),
      data<float>(call.output("sums"), int64_t{groups.count} * columns), columns);
}

JAXOPS_REGISTER(spread_tokens);
JAXOPS_REGISTER(sum_choices);
JAXOPS_REGISTER(sum_groups);

}  // namespace

void Groups::clear_rest(cudaStream_t stream, void* array, int64_t rows, int64_t columns,
                        const int* order) const {
  const int blocks = std::min<int64_t>(ceil_div(rows, kWarps), 512);
  clear_kernel<<<blocks, 32 * kWarps, 0, stream>>>(*this, static_cast<bf16*>(array), rows, columns,
                                                   order);
}

RowGroups RowGroups::plan(Call& call, Groups groups, int64_t rows, int64_t columns, int width,
                          int steps) {
  const int64_t entries = rows / kTileRows + groups.count + 1;
  auto* const list = reinterpret_cast<Entry*>(data<int>(call.output("list"), 4 * entries));
  list_kernel<<<1, kMostGroups, 0, call.stream()>>>(groups, list);
  return {list, Rectangle::of(entries * kTileRows, columns, width, steps)};
}

}  // namespace jaxops::products::sm90
