// The backward pass on Ampere and later. A block holds one tile of keys, 16 to a warp, with their
// gradients in registers, and the queries of all heads that use them stream past.
#include "attention/dropout.cuh"
#include "attention/sm80/bias.cuh"
#include "attention/sm80/mma.cuh"
#include "attention/softmax.cuh"
#include "attention/visibility.cuh"

namespace jaxops::attention::sm80 {
namespace {

template <int kHeadSize, int kKeysHeld, int kQueriesPerStep>
struct Shared {
  static constexpr int kHead = kHeadSize, kKeys = kKeysHeld, kQueries = kQueriesPerStep;
  static constexpr int kThreads = 2 * kKeys;
  static constexpr bool kArrays = kKeys == 64;  // the large layouts have no registers for a bias
  // The registers hold 128 columns of the gradients. Wider heads take two blocks.
  static constexpr int kColumns = kHead < 128 ? kHead : 128;

  SharedTile<kKeys, kHead> key, value;
  SharedTile<kQueries, kHead> query[2], dout[2];
  SharedTile<kKeys, kQueries> dscores;
  alignas(16) float statistics[2][2][kQueries];
  MaskByKey<kQueries, kKeys> mask;
  AttentionDropout dropout[2];
};

struct Step {
  int head, query;
};

template <class T, class S>
__device__ __forceinline__ void do_keys(const Problem& p, const Gradients& g, const Work& work) {
  constexpr int kQueries = S::kQueries, kThreads = S::kThreads;
  auto& shared = shared_memory<S>();
  const int warp = threadIdx.x / 32, row = 16 * warp,
            column = S::kHead > S::kColumns ? blockIdx.y * S::kColumns : 0;
  const Visibility visibility = Visibility::by_key(p, work.batch);
  const Range range = visibility.tiles<S::kKeys, kQueries>(work.start);
  const auto by_key = [&](const void* data, int packing = 1) {
    return Matrix(p, data, p.keys, packing * p.kv_heads, work.batch, work.head);
  };
  const auto start_step = [&](Step step, int stage) {
    const auto by_query = [&](const void* data) {
      return Matrix(p, data, p.queries, p.heads, work.batch, step.head);
    };
    start_load<kThreads>(shared.query[stage], by_query(p.query), step.query);
    start_load<kThreads>(shared.dout[stage], by_query(g.dout), step.query);
    if (threadIdx.x < kQueries / 2) {
      const int which = threadIdx.x / (kQueries / 4), i = threadIdx.x % (kQueries / 4) * 4;
      const float* from = g.head_statistics(p, work.batch, step.head) + which * p.padded_queries;
      cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(
          reinterpret_cast<const uint4&>(from[step.query + i]),
          reinterpret_cast<uint4&>(shared.statistics[stage][which][i]));
    }
    if (p.rates && step.query == range.begin && threadIdx.x == 0) {
      shared.dropout[step.head % 2] = head_dropout(p, work.batch, step.head);
    }
  };

  Step step{work.head * p.group, range.begin};
  const int end_head = step.head + p.group;
  start_load<kThreads>(shared.key, by_key(p.key), work.start);
  start_load<kThreads>(shared.value, by_key(p.value), work.start);
  start_step(step, 0);
  __syncthreads();

  Tile<S::kColumns> dkey[1]{}, dvalue[1]{};
  for (int stage = 0; step.head < end_head; stage ^= 1) {
    if (p.rates) {
      const AttentionDropout& dropout = shared.dropout[step.head % 2];
      shared.mask.store(DrawnBits<kQueries, S::kKeys, kThreads>(dropout, step.query, work.start));
    }
    await_loads();
    const Step next = step.query + kQueries < range.end ? Step{step.head, step.query + kQueries}
                                                        : Step{step.head + 1, range.begin};
    if (next.head < end_head) start_step(next, stage ^ 1);

    const ScoreTile<true> place{p, work.batch, step.head, work.start + row, step.query};
    const auto& [lse, delta] = shared.statistics[stage];
    Tile<kQueries> scores[1]{}, gradient[1]{};
    multiply<T, S::kHead>(scores, left_rows(shared.key, row), right_rows(shared.query[stage]));
    if (S::kArrays) place.apply<T>(*scores);
    visibility.apply(*scores, place.row, place.column);
    scores->each([&](float& x, int j, int, int c) {
      x = fast_exp2(fmaf(x, logit_scale(p), -at_column(lse, j, c)) * kLog2E);
    });
    multiply<T, S::kHead>(gradient, left_rows(shared.value, row), right_rows(shared.dout[stage]));
    if (p.rates) {
      const auto bits = shared.mask.load(row);
      softmax_gradient(*scores, *gradient, delta,
                       [&](int j, int h, int c) { return bits.keeps(j, h, c); });
    } else {
      softmax_gradient(*scores, *gradient, delta, nullptr);
    }
    if (S::kArrays && g.dbias.data && column == 0) {
      const float scale = dropout_rule(p, work.batch).scale;
      place.visit<float>(g.dbias, *gradient, [&](float x, float* to, bool exists) {
        if (exists) atomicAdd(to, x * scale);
      });
    }

    const Operand<kQueries> weights = to_operand<T>(*scores), dscores = to_operand<T>(*gradient);
    store_operand(shared.dscores, row, dscores);
    multiply<T, kQueries>(dvalue, left_registers(&weights),
                          right_columns(shared.dout[stage], column));
    multiply<T, kQueries>(dkey, left_registers(&dscores),
                          right_columns(shared.query[stage], column));
    __syncthreads();

    // The warps share out dquery, first by queries and then by columns.
    constexpr int kDown = kQueries / 16, kWide = S::kColumns * kDown / (kThreads / 32);
    const int down = warp % kDown * 16, across = column + warp / kDown * kWide;
    Tile<kWide> dquery[1]{};
    multiply<T, S::kKeys>(dquery, left_columns(shared.dscores, down),
                          right_columns(shared.key, across));
    float* sums =
        g.dquery_block(p, work.split, work.batch, step.head, step.query + down, across) + lane();
    asm("" : "+l"(sums));  // or the compiler computes each address apart
    __builtin_assume(__isGlobal(sums));
#pragma unroll
    for (int i = 0; i < kWide / 2; ++i) atomicAdd(sums + 32 * i, dquery->values[i]);
    step = next;
  }

  __syncthreads();
  const float scale = dropout_rule(p, work.batch).scale;
  dvalue->scale_rows({scale, scale});
  dkey->scale_rows({scale * p.scale, scale * p.scale});
  store_rows(by_key(g.dvalue, g.packing), work.start, column, to_operand<T>(*dvalue), shared.value,
             row);
  store_rows(by_key(g.dkey, g.packing), work.start, column, to_operand<T>(*dkey), shared.key, row);
  __syncthreads();
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads)
    backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                    const Schedule schedule) {
  for (int i = schedule.first(); i < schedule.total; i = schedule.after(i)) {
    do_keys<T, S>(p, g, schedule[i]);
  }
}

// Launches the first of the layouts that suits the GPU and the problem.
template <class T, class S, class... Smaller>
void launch_backward(const Problem& p, const Gradients& g, const Device& device) {
  if constexpr (sizeof...(Smaller) > 0) {
    const bool suits = sizeof(S) <= device.shared_bytes && (S::kArrays || !p.has_arrays());
    if (!suits) return launch_backward<T, Smaller...>(p, g, device);
  } else {
    static_assert(sizeof(S) <= kLeastSharedBytes && S::kArrays);
  }
  const auto schedule = Schedule::make(p, p.kv_heads, p.keys, S::kKeys, device.multiprocessors,
                                       g.reproducible ? g.splits : 0);
  const dim3 grid(schedule.runs(), S::kHead / S::kColumns);
  launch<S>(backward_kernel<T, S>, device, grid, S::kThreads, p, g, schedule);
}

}  // namespace

void backward(const Problem& p, const Gradients& g, const Device& device) {
  prepare_gradients(p, g, device, 1.0f);
  with_element_type(p, [&]<class T>(T) {
    if (p.padded_head_size == 64) {
      launch_backward<T, Shared<64, 128, 128>, Shared<64, 64, 64>>(p, g, device);
    } else if (p.padded_head_size == 128) {
      launch_backward<T, Shared<128, 128, 64>, Shared<128, 64, 32>>(p, g, device);
    } else {
      launch_backward<T, Shared<256, 64, 16>>(p, g, device);
    }
  });
  finish_gradients(p, g, device);
}

}  // namespace jaxops::attention::sm80
