// The passes over the queries that come before and after the backward kernel.
#include "attention/dropout.cuh"
#include "common/pack.cuh"

namespace jaxops::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 2;  // for each thread

// A block takes consecutive queries of one head, and neighbouring blocks take neighbouring heads,
// which are adjacent in memory.
struct Rows {
  int batch, head, first, per_pack, query, column;

  __device__ explicit Rows(const Problem& p) {
    const unsigned lanes = p.padded_head_size / kPack;
    per_pack = kThreads / lanes;
    const unsigned tiles = p.padded_queries / (kPacks * per_pack), tile = blockIdx.x / p.heads;
    batch = tile / tiles, head = blockIdx.x % p.heads, first = tile % tiles * kPacks * per_pack;
    query = first + threadIdx.x / lanes, column = threadIdx.x % lanes * kPack;
  }

  __device__ bool holds(const Problem& p, int q) const {
    return q < p.queries && column < p.head_size;
  }
  __device__ int64_t offset(const Problem& p, int q, int packing = 1) const {
    return ((int64_t{batch} * p.queries + q) * packing * p.heads + head) * p.head_size + column;
  }

  static unsigned blocks(const Problem& p) {
    const int64_t count = int64_t{p.batch} * p.heads * p.padded_queries * p.padded_head_size /
                          (kThreads * kPacks * kPack);
    require(count <= INT32_MAX, "there are too many queries for one launch");
    return count;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(Problem p, Gradients g, float lse_factor) {
  const Rows rows(p);
  Pack<T> out[kPacks]{}, dout[kPacks]{};
  float lse[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int q = rows.query + i * rows.per_pack;
    lse[i] = -INFINITY;
    if (!rows.holds(p, q)) continue;
    out[i] = load_aligned(static_cast<const T*>(p.out) + rows.offset(p, q));
    dout[i] = load_aligned(static_cast<const T*>(g.dout) + rows.offset(p, q));
    lse[i] = p.lse[(int64_t{rows.batch} * p.heads + rows.head) * p.queries + q];
  }
  for (int split = 0; split < g.splits; ++split) {
    auto* sums =
        reinterpret_cast<float4*>(g.dquery_block(p, split, rows.batch, rows.head, rows.first, 0));
#pragma unroll
    for (int i = 0; i < 2 * kPacks; ++i) sums[i * kThreads + threadIdx.x] = float4{};
  }
  const float scale = dropout_rule(p, rows.batch).scale;
  float* statistics = g.head_statistics(p, rows.batch, rows.head);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    float delta = 0.0f;
#pragma unroll
    for (int e = 0; e < kPack; ++e) delta += float(out[i][e]) * float(dout[i][e]);
    for (int step = p.padded_head_size / kPack / 2; step > 0; step /= 2) {
      delta += __shfl_xor_sync(~0u, delta, step);
    }
    if (rows.column > 0) continue;
    // +inf makes every probability 0 in a row that saw nothing.
    const int q = rows.query + i * rows.per_pack;
    const bool empty = lse[i] == -INFINITY;
    statistics[q] = empty ? INFINITY : lse[i] * lse_factor;
    statistics[p.padded_queries + q] = empty || scale == 0.0f ? 0.0f : delta / scale;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) finish_kernel(Problem p, Gradients g) {
  const Rows rows(p);
  Pack<float> totals[kPacks]{};
  for (int split = 0; split < g.splits; ++split) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int q = rows.query + i * rows.per_pack;
      const float* block = g.dquery_block(p, split, rows.batch, rows.head, q & -16, rows.column);
      const auto* row = reinterpret_cast<const float4*>(block + q % 16 / 8 * 64) + q % 8;
      const float4 even = row[0], odd = row[8];
      const Pack<float> part{{even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w}};
      totals[i] = make_pack([&](int e) { return totals[i][e] + part[e]; });
    }
  }
  const float scale = p.scale * dropout_rule(p, rows.batch).scale;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int q = rows.query + i * rows.per_pack;
    if (!rows.holds(p, q)) continue;
    store_aligned(static_cast<T*>(g.dquery) + rows.offset(p, q, g.packing),
                  convert<T>(make_pack([&](int e) { return totals[i][e] * scale; })));
  }
}

}  // namespace

void prepare_gradients(const Problem& p, const Gradients& g, const Device& device,
                       float lse_factor) {
  with_element_type(p, [&]<class T>(T) {
    prepare_kernel<T><<<Rows::blocks(p), kThreads, 0, device.stream>>>(p, g, lse_factor);
  });
}

void finish_gradients(const Problem& p, const Gradients& g, const Device& device) {
  with_element_type(p, [&]<class T>(T) {
    finish_kernel<T><<<Rows::blocks(p), kThreads, 0, device.stream>>>(p, g);
  });
}

}  // namespace jaxops::attention
