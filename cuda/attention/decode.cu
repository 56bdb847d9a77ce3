// The forward pass for a few queries, on any GPU. Its time is that of reading the keys and values.
//
// So a tile's 16 rows are queries of all the heads that share a key head, and the keys are dealt
// out to as many warps as fill the GPU. A second kernel merges their results.
#include "attention/dropout.cuh"
#include "attention/logits.cuh"
#include "attention/softmax.cuh"
#include "common/pack.cuh"
#include "tiles/mma.cuh"

namespace jaxops::attention {
namespace {

constexpr int kStages = 3;

template <int kHead>
struct Shared {
  static constexpr int kKeys = kHead == 64 ? 32 : 16;
  SharedTile<kKeys, kHead> key[kStages], value[kStages];
};

// A tile of keys on its way in. A negative `key` ends the walk.
struct Loading {
  int key;
  Seen seen;
};

// A block is one warp. Neighbouring blocks take neighbouring key heads, adjacent in memory.
template <class T, int kHead>
__global__ void __launch_bounds__(32)
    decode_kernel(const __grid_constant__ Problem p, const Partials partials, const int row_tiles) {
  constexpr int kKeys = Shared<kHead>::kKeys;
  auto& shared = shared_memory<Shared<kHead>>();
  const int row_tile = blockIdx.x % row_tiles, kv_head = blockIdx.x / row_tiles % p.key.heads;
  const int sequence = blockIdx.x / row_tiles / p.key.heads;
  const int part = sequence % partials.parts, batch = sequence / partials.parts;
  int query[2], head[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = 16 * row_tile + lane_row() + 8 * h;
    query[h] = p.group.div(row), head[h] = kv_head * p.group + p.group.rem(row);
  }

  const Visibility<false> visibility(p, batch);
  const Range range = visibility.reach(0, p.query.length);
  const Matrix keys = Matrix::of<T>(p.key, batch, kv_head, key_length(p, batch));
  const Matrix values = Matrix::of<T>(p.value, batch, kv_head, keys.rows);
  int next = (range.begin & -kKeys) + part * kKeys;
  const auto start_next = [&](int stage) {
    Loading found{-1, {}};
    for (; next < range.end && found.key < 0; next += partials.parts * kKeys) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int h = i % 2, bit = i / 2, key = next + lane_column() + bit / 2 * 8 + bit % 2;
        found.seen.bits[h] |= uint32_t{visibility.score(head[h], query[h], key)} << bit;
      }
      if (__any_sync(~0u, found.seen.bits[0] | found.seen.bits[1])) found.key = next;
    }
    if (found.key >= 0) {
      start_load<32>(shared.key[stage], keys, found.key);
      start_load<32>(shared.value[stage], values, found.key);
    }
    cute::cp_async_fence();
    return found;
  };
  static_assert(kStages == 3);
  Loading now = start_next(0), soon = start_next(1);

  Operand<kHead> queries;
#pragma unroll
  for (int i = 0; i < kHead / 4; ++i) {
    const int h = i % 2, column = i / 2 * 8 + lane_column();
    const int64_t row = (int64_t{batch} * p.query.length + query[h]) * p.query.heads + head[h];
    const T* from = static_cast<T*>(p.query.data) + row * p.query.size + column;
    const bool exists = query[h] < p.query.length && column < p.query.size;
    queries.pairs[i] = exists ? __ldg(reinterpret_cast<const uint32_t*>(from)) : 0;
  }

  Tile<kHead> out[1]{};
  Softmax softmax;
  for (int stage = 0; now.key >= 0; stage = (stage + 1) % kStages) {
    __syncwarp();
    const Loading later = start_next((stage + 2) % kStages);
    cute::cp_async_wait<kStages - 1>();
    __syncwarp();
    Tile<kKeys> scores[1]{};
    multiply<T, kHead>(scores, left_registers(&queries), right_rows(shared.key[stage]));
    if (p.soft_cap > 0) cap_scores(p, *scores);
    if (p.bias.data) {
      scores->each([&](float& x, int j, int h, int c) {
        const int q = min(query[h], p.query.length - 1);
        const int k = min(now.key + lane_column() + 8 * j + c, p.key.length - 1);
        x = add_bias(p, x,
                     p.bias.dtype == DType::kF32
                         ? *p.element<float>(p.bias, batch, head[h], q, k)
                         : float(*p.element<T>(p.bias, batch, head[h], q, k)));
      });
    }
    now.seen.hide_rest(*scores);
    out->scale_rows(softmax.step<false>(*scores, p.logit_scale));
    if (p.rates) {
      uint32_t kept[2][1];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        HeadDropout::of(p, batch, head[h]).draw(kept[h], query[h], now.key);
      }
      scores->each([&](float& x, int j, int h, int c) {
        x = kept[h][0] >> (lane_column() + 8 * j + c) & 1 ? x : 0.0f;
      });
    }
    const Operand<kKeys> weights = to_operand<T>(*scores);
    multiply<T, kKeys>(out, left_registers(&weights), right_columns(shared.value[stage]));
    now = soon, soon = later;
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = softmax.total(h);
    if (query[h] >= p.query.length) continue;
    const int64_t row = p.row(batch, head[h], query[h]) * partials.parts + part;
    if (lane_column() == 0) partials.statistics[row] = {softmax.maximum[h], total};
    auto* to = reinterpret_cast<float2*>(partials.out + row * p.out.size) + lane() % 4;
#pragma unroll
    for (int j = 0; j < kHead / 8; ++j) {
      if (8 * j < p.out.size) to[4 * j] = {(*out)(j, h, 0), (*out)(j, h, 1)};
    }
  }
}

constexpr int kMostMergeWarps = 16;

// A block takes one query of one head. Its warps share out the parts, and a lane has 8 columns.
template <class T>
__global__ void __launch_bounds__(32 * kMostMergeWarps)
    merge_kernel(const __grid_constant__ Problem p, const Partials partials) {
  __shared__ Pack<float> sums[kMostMergeWarps][32];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, column = lane() * kPack;
  const int64_t first = int64_t{blockIdx.x} * partials.parts;
  const float2* statistics = partials.statistics + first;
  const auto over_lanes = [](float x, auto combine) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
  };

  float maximum = -INFINITY, total = 0.0f;
#pragma unroll 8
  for (int i = lane(); i < partials.parts; i += 32) maximum = fmaxf(maximum, statistics[i].x);
  maximum = over_lanes(maximum, [](float a, float b) { return fmaxf(a, b); });
  Pack<float> sum{};
  if (column < p.out.size) {
#pragma unroll 8
    for (int i = warp; i < partials.parts; i += warps) {
      const Pack<float> x = load_aligned(partials.out + (first + i) * p.out.size + column);
      const float weight = relative_exp(statistics[i].x, maximum);
      sum = make_pack([&](int e) { return fmaf(x[e], weight, sum[e]); });
    }
  }
  sums[warp][lane()] = sum;
  __syncthreads();
  if (warp > 0) return;

  for (int w = 1; w < warps; ++w)
    sum = make_pack([&](int e) { return sum[e] + sums[w][lane()][e]; });
  for (int i = lane(); i < partials.parts; i += 32) {
    total = fmaf(statistics[i].y, relative_exp(statistics[i].x, maximum), total);
  }
  total = over_lanes(total, [](float a, float b) { return a + b; });
  const int query = blockIdx.x % p.out.length, sequence = blockIdx.x / p.out.length;
  const int head = sequence % p.out.heads, batch = sequence / p.out.heads;
  const float factor =
      finish_row(p, batch, head, query, maximum, total, dropout_scale(p, batch), lane() == 0);
  if (column >= p.out.size) return;
  const int64_t row = (int64_t{batch} * p.out.length + query) * p.out.heads + head;
  store_aligned(static_cast<T*>(p.out.data) + row * p.out.size + column,
                convert<T>(make_pack([&](int e) { return sum[e] * factor; })));
}

}  // namespace

void decode(const Problem& p, const Partials& partials, const Device& device) {
  const int64_t rows = int64_t{p.batch} * p.query.heads * p.query.length;
  require(rows * partials.parts <= INT32_MAX, "there are too many queries for one launch");
  const int row_tiles = ceil_div(int64_t{p.query.length} * p.group, 16);
  const int blocks = p.batch * partials.parts * p.key.heads * row_tiles;
  with_half_type(p, [&]<class T>(T) {
    const auto run = [&]<int kHead>(Shared<kHead>*) {
      launch<Shared<kHead>>(decode_kernel<T, kHead>, device, blocks, 32, p, partials, row_tiles);
    };
    p.padded_size == 64    ? run(static_cast<Shared<64>*>(nullptr))
    : p.padded_size == 128 ? run(static_cast<Shared<128>*>(nullptr))
                           : run(static_cast<Shared<256>*>(nullptr));
    const int warps = std::min<int>(ceil_div(partials.parts, 4), kMostMergeWarps);
    merge_kernel<T><<<rows, 32 * warps, 0, device.stream>>>(p, partials);
  });
}

}  // namespace jaxops::attention
