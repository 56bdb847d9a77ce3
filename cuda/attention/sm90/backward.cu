// The backward pass on Hopper. A persistent block holds 128 keys at a time, with their gradients
// in registers, and the queries of all heads that use them stream past.
//
// Tiles are transposed, with a key to a row, so that the probabilities and their gradient feed the
// products for dvalue and dkey straight from registers. dquery needs both consumers' gradients,
// through shared memory. It is computed a step late, so that neither consumer waits for the other
// and one's arithmetic meets the other's products.
#include "attention/dropout.cuh"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/wgmma.cuh"
#include "attention/softmax.cuh"
#include "attention/visibility.cuh"

namespace jaxops::attention::sm90 {
namespace {

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

// As many as the registers hold. Each consumer's part of dquery is then 64 x 64.
constexpr int queries_per_step(int head_size) { return 64 * 128 / head_size; }

struct Arguments {
  CUtensorMap query, key, value, dout, dkey, dvalue;
  Problem problem;
  Gradients gradients;
  Schedule schedule;
};

template <int kHead, bool kDropout>
struct Shared {
  static constexpr int kQueries = queries_per_step(kHead), kKeyStages = 128 / kHead;
  struct Step {
    SharedTile<kQueries, kHead> query, dout;
  };
  struct Statistics {
    alignas(16) float lse[kQueries], delta[kQueries];
  };
  using Keys = Ring<SharedTile<kBlockRows, kHead>, kKeyStages>;
  using Values = Ring<SharedTile<kBlockRows, kHead>, 1>;
  using Steps = Ring<Step, 2, true>;
  using Exchange = Ring<SharedTile<kBlockRows, kQueries>, 2>;

  SharedTile<kBlockRows, kHead> key[kKeyStages], value[1];
  Step step[2];
  SharedTile<kBlockRows, kQueries> dscores[2];
  Outbox::Buffer outboxes[kConsumerWarps][2];
  Statistics statistics[2];                  // each travels with its step
  MaskByKey<kQueries, kBlockRows> masks[2];  // likewise
  Keys::Barriers key_barriers;
  Values::Barriers value_barriers;
  Steps::Barriers step_barriers;
  Exchange::Barriers exchange_barriers;

  __device__ Keys keys() { return {key, key_barriers}; }
  __device__ Values values() { return {value, value_barriers}; }
  __device__ Steps steps() { return {step, step_barriers}; }
  __device__ Exchange exchange() { return {dscores, exchange_barriers}; }
};

template <int kHead, bool kDropout>
__device__ __forceinline__ void produce(const Arguments& args, Shared<kHead, kDropout>& shared,
                                        int warp) {
  constexpr int kQueries = Shared<kHead, kDropout>::kQueries;
  const Problem& p = args.problem;
  const auto steps = shared.steps();
  unsigned step = 0, item = 0;
  for (int i = args.schedule.first(); i < args.schedule.total; i = args.schedule.after(i), ++item) {
    const Work work = args.schedule[i];
    const Range range = Visibility::by_key(p, work.batch).tiles<kBlockRows, kQueries>(work.start);
    const unsigned first_step = step;
    for (int head = work.head * p.group; head < (work.head + 1) * p.group; ++head) {
      const auto dropout = maybe_head_dropout<kDropout>(p, work.batch, head);
      for (int query = range.begin; query < range.end; query += kQueries, ++step) {
        if constexpr (kDropout) {
          const DrawnBits<kQueries, kBlockRows, kWarpgroup> bits(dropout, query, work.start);
          steps.wait_empty(step);
          shared.masks[step % 2].store(bits);
          steps.publish(step);
        }
        if (warp != 0) continue;
        auto& slot = steps.wait_empty(step);
        if (cute::elect_one_sync()) {
          auto& to = shared.statistics[step % 2];
          const float* from = args.gradients.head_statistics(p, work.batch, head) + query;
          uint64_t* barrier = steps.expect(step, sizeof slot + sizeof to);
          load_tile(slot.query, args.query, barrier, {work.batch, query, head});
          load_tile(slot.dout, args.dout, barrier, {work.batch, query, head});
          cute::SM90_BULK_COPY_G2S::copy(from, barrier, to.lse, sizeof to.lse);
          cute::SM90_BULK_COPY_G2S::copy(from + p.padded_queries, barrier, to.delta,
                                         sizeof to.delta);
        }
        if (step > first_step) continue;
        // In the order in which the previous keys' slots come free.
        load_into(shared.values(), item, args.value, {work.batch, work.start, work.head});
        load_into(shared.keys(), item, args.key, {work.batch, work.start, work.head});
      }
    }
  }
}

template <class T, int kHead, bool kDropout>
__device__ __forceinline__ void consume(const Arguments& args, Shared<kHead, kDropout>& shared,
                                        int warp) {
  constexpr int kQueries = Shared<kHead, kDropout>::kQueries;
  const Problem& p = args.problem;
  const auto steps = shared.steps();
  const auto exchange = shared.exchange();
  Outbox outbox(shared.outboxes[warp]);
  const int group = warp / 4;
  // The consumers split dquery by queries or by columns, whichever there are 128 of.
  const int query_panel = kQueries == 128 ? group : 0, column_panel = kHead == 128 ? group : 0;

  unsigned step = 0, item = 0;
  for (int i = args.schedule.first(); i < args.schedule.total; i = args.schedule.after(i), ++item) {
    const Work work = args.schedule[i];
    const Visibility visibility = Visibility::by_key(p, work.batch);
    const Range range = visibility.tiles<kBlockRows, kQueries>(work.start);
    const int last_head = (work.head + 1) * p.group - 1;
    int head = work.head * p.group, query = range.begin;
    auto& key = shared.keys().wait_full(item);
    auto& value = shared.values().wait_full(item);

    Tile<kHead> dkey{}, dvalue{};
    Tile<64> dquery;
    float* dquery_sums;  // where the previous step's belongs
    const auto start_dquery = [&] {
      auto& dscores = exchange.wait_full(step - 1);
      start_product<T, kBlockRows>(dquery, columns_of(dscores, query_panel),
                                   columns_of(key, column_panel));
    };
    const auto add_dquery = [&] {
      exchange.release(step - 1);
      outbox.add(dquery, dquery_sums);
    };

    // Returns whether another step follows.
    const auto do_step = [&](auto is_first) {
      const bool is_last = query + kQueries >= range.end && head == last_head;
      auto& slot = steps.wait_full(step);
      const auto& statistics = shared.statistics[step % 2];
      Tile<kQueries> scores, gradient;
      start_product<T, kHead>(scores, rows_of(key, 64 * group), rows_of(slot.query));
      start_product<T, kHead>(gradient, rows_of(value, 64 * group), rows_of(slot.dout));

      wait_for<1>(scores);
      visibility.apply(scores, work.start + 16 * warp, query);
      scores.each([&](float& x, int j, int, int c) {
        x = fast_exp2(fmaf(x, p.scale * kLog2E, -at_column(statistics.lse, j, c)));
      });
      wait_for<0>(gradient);
      if (is_last) shared.values().release(item);
      if constexpr (kDropout) {
        const auto bits = shared.masks[step % 2].load(16 * warp);
        softmax_gradient(scores, gradient, statistics.delta,
                         [&](int j, int h, int c) { return bits.keeps(j, h, c); });
      } else {
        softmax_gradient(scores, gradient, statistics.delta, nullptr);
      }
      Operand<kQueries> weights = to_operand<T>(scores), dscores = to_operand<T>(gradient);

      auto& outgoing = exchange.wait_empty(step);
#pragma unroll
      for (int panel = 0; panel < kQueries / 64; ++panel) {
        store_panel(outgoing, 16 * warp, panel, dscores, 64 * panel);
      }
      cutlass::arch::fence_view_async_shared();
      exchange.publish(step);

      if constexpr (!is_first) start_dquery();
      start_sum<T>(dvalue, weights, columns_of(slot.dout));
      start_sum<T>(dkey, dscores, columns_of(slot.query));
      if constexpr (!is_first) wait_for<2>(dquery), add_dquery();
      wait_for<0>(dvalue, dkey);
      steps.release(step++);

      dquery_sums =
          args.gradients.dquery_block(p, work.split, work.batch, head,
                                      query + 64 * query_panel + warp % 4 * 16, 64 * column_panel);
      query += kQueries;
      if (query >= range.end) query = range.begin, ++head;
      return !is_last;
    };
    for (bool more = do_step(std::true_type{}); more;) more = do_step(std::false_type{});

    const float scale = kDropout ? dropout_rule(p, work.batch).scale : 1.0f;
    const Coordinates rows{work.batch, work.start + 16 * warp, work.head};
    dvalue.scale_rows({scale, scale});
    outbox.store(to_operand<T>(dvalue), args.dvalue, rows);
    start_dquery();
    wait_for<0>(dquery);
    shared.keys().release(item);
    dkey.scale_rows({scale * p.scale, scale * p.scale});
    outbox.store(to_operand<T>(dkey), args.dkey, rows);
    add_dquery();
    if (args.gradients.reproducible) outbox.flush();  // TMA orders additions no other way
  }
  outbox.flush();
}

template <class T, int kHead, bool kDropout>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ Arguments args) {
  auto& shared = shared_memory<Shared<kHead, kDropout>>();
  if (threadIdx.x == 0) {
    shared.key_barriers.init(1);
    shared.value_barriers.init(1);
    shared.step_barriers.init(1, kDropout ? kProducerWarps : 0);
    shared.exchange_barriers.init(0, kConsumerWarps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  const int warp = warp_number();
  if (warp < kProducerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (kDropout || warp == 0) produce<kHead, kDropout>(args, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    consume<T, kHead, kDropout>(args, shared, warp - kProducerWarps);
  }
}

}  // namespace

void backward(const Problem& p, const Gradients& g, const Device& device) {
  const int queries = queries_per_step(p.padded_head_size);
  const Arguments args{tensor_map(p, p.query, p.queries, p.heads, queries),
                       tensor_map(p, p.key, p.keys, p.kv_heads, kBlockRows),
                       tensor_map(p, p.value, p.keys, p.kv_heads, kBlockRows),
                       tensor_map(p, g.dout, p.queries, p.heads, queries),
                       tensor_map(p, g.dkey, p.keys, g.packing * p.kv_heads, 16),
                       tensor_map(p, g.dvalue, p.keys, g.packing * p.kv_heads, 16),
                       p,
                       g,
                       Schedule::make(p, p.kv_heads, p.keys, kBlockRows, device.multiprocessors,
                                      g.reproducible ? g.splits : 0)};
  const int blocks = std::min(args.schedule.runs(), device.multiprocessors);
  prepare_gradients(p, g, device, kLog2E);
  with_variant(p, [&]<class T, int kHead, bool kDropout>(Variant<T, kHead, kDropout>) {
    launch<Shared<kHead, kDropout>>(backward_kernel<T, kHead, kDropout>, device, blocks, kThreads,
                                    args);
  });
  finish_gradients(p, g, device);
}

}  // namespace jaxops::attention::sm90
