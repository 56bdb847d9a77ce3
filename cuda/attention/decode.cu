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
__global__ void __launch_bounds__(32, 1)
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
    softmax.step(*scores, p.logit_scale).apply(*out);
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
    const RowSums sums = softmax.row(h);
    if (query[h] >= p.query.length) continue;
    const int64_t row = p.row(batch, head[h], query[h]) * partials.parts + part;
    if (lane_column() == 0) partials.statistics[row] = {sums.maximum, sums.total};
    auto* to = reinterpret_cast<float2*>(partials.out + row * p.out.size) + lane() % 4;
#pragma unroll
    for (int j = 0; j < kHead / 8; ++j) {
      if (8 * j < p.out.size) to[4 * j] = {(*out)(j, h, 0), (*out)(j, h, 1)};
    }
  }
}

constexpr int kMostMergeWarps = 32;

// A lane's 8 columns of the results over some of the keys.
struct Part {
  RowSums sums{-INFINITY, 0.0f};
  Pack<float> out{};
};

// The kCount parts that `get(i)` gives, merged into `whole`. All are loaded before any is used.
template <int kCount, class Get>
__device__ __forceinline__ void merge(Part& whole, Get get) {
  Part parts[kCount];
  float top = whole.sums.maximum;
#pragma unroll
  for (int i = 0; i < kCount; ++i) parts[i] = get(i), top = fmaxf(top, parts[i].sums.maximum);
  Part merged{{top, 0.0f}};
#pragma unroll
  for (int i = 0; i <= kCount; ++i) {
    const Part& part = i < kCount ? parts[i] : whole;
    const float weight = relative_exp(part.sums.maximum, top);
    merged.sums.total = fmaf(part.sums.total, weight, merged.sums.total);
    merged.out = make_pack([&](int e) { return fmaf(part.out[e], weight, merged.out[e]); });
  }
  whole = merged;
}

// A block takes one query of one head, and its warps share out the parts.
template <class T>
__global__ void __launch_bounds__(32 * kMostMergeWarps)
    merge_kernel(const __grid_constant__ Problem p, const Partials partials) {
  __shared__ float2 sums[kMostMergeWarps];
  __shared__ Pack<float> outs[kMostMergeWarps][32];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, column = lane() * kPack;
  Part whole;
  for (int first = 4 * warp; first < partials.parts; first += 4 * warps) {
    merge<4>(whole, [&](int i) {
      if (first + i >= partials.parts) return Part{};
      const int64_t part = int64_t{blockIdx.x} * partials.parts + first + i;
      const float2 found = partials.statistics[part];
      const float* out = partials.out + part * p.out.size + min(column, p.out.size - kPack);
      return Part{{found.x, found.y}, load_aligned(out)};
    });
  }
  if (lane() == 0) sums[warp] = {whole.sums.maximum, whole.sums.total};
  outs[warp][lane()] = whole.out;
  __syncthreads();
  if (warp > 0) return;
  for (int first = 1; first < warps; first += 4) {
    merge<4>(whole, [&](int i) {
      const int w = first + i;
      return w < warps ? Part{{sums[w].x, sums[w].y}, outs[w][lane()]} : Part{};
    });
  }

  const int query = blockIdx.x % p.out.length, sequence = blockIdx.x / p.out.length;
  const int head = sequence % p.out.heads, batch = sequence / p.out.heads;
  const float factor = whole.sums.close(p, batch, head, dropout_scale(p, batch));
  if (lane() == 0) whole.sums.save(p, blockIdx.x);
  if (column >= p.out.size) return;
  const int64_t row = (int64_t{batch} * p.out.length + query) * p.out.heads + head;
  store_aligned(static_cast<T*>(p.out.data) + row * p.out.size + column,
                convert<T>(make_pack([&](int e) { return whole.out[e] * factor; })));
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
