// The forward pass on Ampere and later. A block takes one tile of queries past the keys, loading
// the values during the first product and the next keys during the second.
#include "attention/dropout.cuh"
#include "attention/sm80/bias.cuh"
#include "attention/sm80/mma.cuh"
#include "attention/softmax.cuh"
#include "attention/visibility.cuh"

namespace jaxops::attention::sm80 {
namespace {

constexpr int kThreads = 128;

// kArrays: a bias or a mask may be present. Reading them takes registers, so the tiles shrink.
template <int kHead, bool kArrays>
struct Shared {
  static constexpr int kTiles = kArrays ? 1 : 2;  // of 16 queries, for each warp
  static constexpr int kQueries = kThreads / 2 * kTiles, kKeys = kHead <= 128 ? 64 : 32;

  SharedTile<kQueries, kHead> query;
  SharedTile<kKeys, kHead> key, value;
  MaskByQuery<kQueries, kKeys> mask;
  AttentionDropout dropout;  // kept out of the registers, which the products fill
};

template <class T, int kHead, bool kArrays>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const __grid_constant__ Problem p, const Schedule schedule) {
  using S = Shared<kHead, kArrays>;
  auto& shared = shared_memory<S>();
  constexpr int kTiles = S::kTiles, kQueries = S::kQueries;
  constexpr int kKeys = S::kKeys;
  const Work work = schedule[blockIdx.x];
  const int row = threadIdx.x / 32 * 16 * kTiles, kv_head = p.group.div(work.head);
  const Visibility visibility = Visibility::by_query(p, work.batch);
  const Range range = visibility.tiles<kQueries, kKeys>(work.start);
  const Matrix keys(p, p.key, p.keys, p.kv_heads, work.batch, kv_head);
  const Matrix values(p, p.value, p.keys, p.kv_heads, work.batch, kv_head);

  start_load<kThreads>(shared.query, {p, p.query, p.queries, p.heads, work.batch, work.head},
                       work.start);
  start_load<kThreads>(shared.key, keys, range.begin);
  if (p.rates && threadIdx.x == 0) shared.dropout = head_dropout(p, work.batch, work.head);

  Tile<kHead> out[kTiles]{};
  Softmax softmax[kTiles];
  for (int key = range.begin; key < range.end; key += kKeys) {
    await_loads();
    start_load<kThreads>(shared.value, values, key);
    if (p.rates)
      shared.mask.store(DrawnBits<kQueries, kKeys, kThreads>(shared.dropout, work.start, key));
    Tile<kKeys> scores[kTiles]{};
    multiply<T, kHead>(scores, left_rows(shared.query, row), right_rows(shared.key));

    await_loads();
    if (key + kKeys < range.end) start_load<kThreads>(shared.key, keys, key + kKeys);
    Operand<kKeys> weights[kTiles];
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      const int query = work.start + row + 16 * m;
      if (kArrays) ScoreTile<false>{p, work.batch, work.head, query, key}.apply<T>(scores[m]);
      visibility.apply(scores[m], query, key);
    }
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      out[m].scale_rows(softmax[m].template step<kArrays ? Shift::kExact : Shift::kFused>(
          scores[m], logit_scale(p)));
      weights[m] = to_operand<T>(scores[m]);
    }
    if (p.rates) {
#pragma unroll
      for (int m = 0; m < kTiles; ++m) shared.mask.load(row + 16 * m).drop(weights[m]);
    }
    multiply<T, kKeys>(out, left_registers(weights), right_columns(shared.value));
  }

  const Matrix results(p, p.out, p.queries, p.heads, work.batch, work.head);
  const float scale = dropout_rule(p, work.batch).scale;
#pragma unroll
  for (int m = 0; m < kTiles; ++m) {
    const int own = row + 16 * m;
    out[m].scale_rows(softmax[m].finish(p, work, work.start + own, logit_scale(p), scale));
    store_rows(results, work.start, 0, to_operand<T>(out[m]), shared.query, own);
  }
}

template <class T, int kHead, bool kArrays>
void launch_forward(const Problem& p, const Device& device) {
  using S = Shared<kHead, kArrays>;
  const auto schedule = Schedule::make(p, p.heads, p.queries, S::kQueries, 0, 0);
  launch<S>(forward_kernel<T, kHead, kArrays>, device, schedule.total, kThreads, p, schedule);
}

}  // namespace

void forward(const Problem& p, const Device& device) {
  with_element_type(p, [&]<class T>(T) {
    if (p.padded_head_size == 256) return launch_forward<T, 256, true>(p, device);
    with_flag(p.has_arrays(), [&]<class Arrays>(Arrays) {
      p.padded_head_size == 64 ? launch_forward<T, 64, Arrays::value>(p, device)
                               : launch_forward<T, 128, Arrays::value>(p, device);
    });
  });
}

}  // namespace jaxops::attention::sm80
