// The forward pass on Hopper. A persistent block takes 128 queries at a time past the keys.
//
// Three things overlap. A consumer's softmax runs while its own previous product does. The two
// consumers take turns at the tensor cores. And the producer draws the dropout mask in the issue
// slots that both leave free, so that a consumer only has to apply it.
#include "attention/sm90/variant.cuh"
#include "common/clear.h"

namespace jaxops::attention::sm90 {
namespace {

constexpr int kQueries = 16 * kConsumerWarps;

struct Arguments {
  CUtensorMap query, key, value, out;
  Problem problem;
  Schedule schedule;
};

template <class V>
struct Shared {
  static constexpr int kKeys = V::kHead <= 128 ? 128 : 64;
  static constexpr int kStages = 512 * 128 / kKeys / (V::kHead + V::kValue);
  static constexpr int kQueryStages = V::kHead == 64 ? 2 : 1;
  static constexpr int kConsumerRegisters = V::kChanges || V::kValue > 128 ? 232 : 216;
  using Queries = Ring<SharedTile<kQueries, V::kHead>, kQueryStages>;
  using Keys = Ring<SharedTile<kKeys, V::kHead>, kStages, V::kMayDrop>;
  using Values = Ring<SharedTile<kKeys, V::kValue>, kStages>;

  SharedTile<kQueries, V::kHead> query[kQueryStages];
  SharedTile<kKeys, V::kHead> key[kStages];
  SharedTile<kKeys, V::kValue> value[kStages];
  Outbox::Buffer outboxes[kConsumerWarps][2];
  MaskByQuery<kQueries, kKeys> masks[kStages];  // each travels with its keys
  Step steps[kStages];                          // likewise
  Queries::Barriers query_barriers;
  Keys::Barriers key_barriers;
  Values::Barriers value_barriers;
  Queue queue;

  __device__ Queries queries() { return {query, query_barriers}; }
  __device__ Keys keys() { return {key, key_barriers}; }
  __device__ Values values() { return {value, value_barriers}; }
};

template <class V>
__device__ __forceinline__ void produce(const Arguments& args, Shared<V>& shared, int warp) {
  constexpr int kKeys = Shared<V>::kKeys;
  const Problem& p = args.problem;
  const auto keys = shared.keys();
  unsigned use = 0;
  Rows previous{};  // values are needed a step later than their keys
  for (unsigned item = 0;; ++item) {
    const int index = shared.queue.take(p, args.schedule, item, warp, V::drops(p));
    if (index >= args.schedule.total) break;
    const auto [batch, head, start, split] = args.schedule[index];
    const int present = key_length(p, batch), kv_head = p.group.div(head);
    const auto dropout = V::drops(p) ? HeadDropout::of(p, batch, head) : HeadDropout{};
    Walk<false, kQueries, kKeys> walk(p, batch, head, start);
    const unsigned first_use = use;
    for (Step step{}; !step.last(); ++use) {
      step = walk.next(p, batch, head, start);
      const Rows rows = Rows::of(p.key, {batch, step.start(), kv_head}, present);
      if constexpr (V::kChanges) {
        if (warp == 0) prefetch_bias<kQueries, kKeys>(p, batch, head, start, step.start());
      }
      if (V::drops(p)) {
        const DrawnBits<kQueries, kKeys, kWarpgroup> bits(V::kChanges ? dropout.afresh() : dropout,
                                                          start, step.start());
        keys.wait_empty(use);
        shared.masks[use % shared.kStages].store(bits);
        keys.publish(use);
      }
      if (warp != 0) continue;
      if (!V::drops(p)) keys.wait_empty(use);
      if (cute::elect_one_sync()) {
        shared.steps[use % shared.kStages] = step;
        load_tile(keys[use], args.key, keys.expect(use, sizeof shared.key[0]), rows);
      }
      if (use > 0) load_into(shared.values(), use - 1, args.value, previous);
      previous = rows;
      if (use > first_use) continue;
      load_into(shared.queries(), item, args.query,
                Rows::of(p.query, {batch, start, head}, query_length(p, batch)));
    }
  }
  if (warp == 0 && use > 0) load_into(shared.values(), use - 1, args.value, previous);
}

// The two consumers start their products in turn, so that one's softmax meets the other's products.
struct Turns {
  int group;

  __device__ explicit Turns(int group) : group(group) {
    if (group == 1) pass();
  }
  __device__ void take() const { cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, group); }
  __device__ void pass() const { cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, 1 - group); }
};

template <class V>
__device__ __forceinline__ void consume(const Arguments& args, Shared<V>& shared, int warp) {
  using T = V::T;
  constexpr int kKeys = Shared<V>::kKeys;
  const Problem& p = args.problem;
  const auto queries = shared.queries();
  const auto keys = shared.keys();
  const auto values = shared.values();

  unsigned use = 0, item = 0;
  int index = shared.queue.get(item);
  if (index >= args.schedule.total) return;
  const Turns turns(warp / 4);
  Outbox outbox(shared.outboxes[warp]);
  Work work;
  Step step;
  float scale;
  Softmax softmax;
  Operand<kKeys> weights;  // of the previous step
  Tile<V::kValue> out{};

  const auto begin_work = [&] {
    work = args.schedule[index];
    scale = V::kMayDrop ? dropout_scale(p, work.batch) : 1.0f;
    softmax = {};
    queries.wait_full(item);
  };
  const auto start_out = [&] { start_sum<T>(out, weights, columns_of(values.wait_full(use - 1))); };
  const auto await_out = [&] {
    wait_for<0>(out);
    values.release(use - 1);
  };

  // Makes one tile's weights, and meanwhile adds the previous tile's values, if there is one.
  const auto do_step = [&](auto is_first, auto has_previous) {
    const int row = work.start + 16 * warp;
    auto& key = keys.wait_full(use);
    if constexpr (V::kChanges) step = read_step(shared.steps[use % shared.kStages]);
    MaybeChanges<V::kChanges, T, kKeys> changes(p, work.batch, work.head, row, step.start());
    Tile<kKeys> scores;
    turns.take();
    start_product<T, V::kHead>(scores, rows_of(queries[item], warp / 4 * 64), rows_of(key));
    if constexpr (has_previous) start_out();
    turns.pass();
    if constexpr (!V::kChanges) step = read_step(shared.steps[use % shared.kStages]);

    wait_for<has_previous ? 1 : 0>(scores);
    typename MaskByQuery<kQueries, kKeys>::LaneBits bits{};
    if (V::drops(p)) bits = shared.masks[use % shared.kStages].load(16 * warp);
    keys.release(use);
    if (step.last()) queries.release(item++);
    changes.apply(p, scores);
    if (step.partial()) {
      Visibility<false>::of_tile<kKeys>(p, work.batch, work.head, row, step.start())
          .hide_rest(scores);
    }
    const Shrink shrink = softmax.step<is_first>(scores, p.logit_scale);

    if constexpr (has_previous) {
      pin(scores);
      // ptxas hoists the wait above the exponentials, to mix them with what follows. That pays
      // unless the tensor cores are the limit. There a barrier long since open holds it in place.
      if (V::kHead > 128 || (V::kHead == 128 && !V::kMayDrop)) values.wait_full(use - 1);
      await_out();
    }
    weights = to_operand<T>(scores);
    if (V::drops(p)) bits.drop(weights);
    ++use;
    return shrink;
  };
  const auto do_remaining_keys = [&] {
    while (!step.last()) do_step(std::false_type{}, std::true_type{}).apply(out);
    return softmax.finish(p, work.batch, work.head, work.start + 16 * warp, scale);
  };
  const auto store_out = [&](const Work& done, float2 factors) {
    out.scale_rows(factors);
    outbox.store(to_operand<T>(out), args.out, {done.batch, done.start + 16 * warp, done.head});
    out = {};
  };

  begin_work();
  do_step(std::true_type{}, std::false_type{});
  float2 factors;
  while (factors = do_remaining_keys(), (index = shared.queue.get(item)) < args.schedule.total) {
    // The pipeline runs on into the next queries, which matters for short sequences.
    const Work done = work;
    begin_work();
    do_step(std::true_type{}, std::true_type{});
    store_out(done, factors);
  }
  start_out(), await_out();
  store_out(work, factors);
  outbox.flush();
}

template <class V>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Arguments args) {
  auto& shared = shared_memory<Shared<V>>();
  const bool drops = V::drops(args.problem);
  if (threadIdx.x == 32) prefetch_maps(args.query, args.key, args.value, args.out);
  if (threadIdx.x == 0) {
    shared.query_barriers.init(1);
    shared.key_barriers.init(1, drops ? kProducerWarps : 0);
    shared.value_barriers.init(1);
    shared.queue.init(drops);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  const int warp = warp_number();
  if (warp < kProducerWarps) {
    become_producer<Shared<V>::kConsumerRegisters>();
    if (drops || warp == 0) produce(args, shared, warp);
  } else {
    become_consumer<Shared<V>::kConsumerRegisters>();
    consume(args, shared, warp - kProducerWarps);
  }
}

}  // namespace

void forward(const Problem& p, const Device& device) {
  const auto run = [&]<class V>(V) {
    Arguments args{load_map(p.query, kQueries),
                   load_map(p.key, Shared<V>::kKeys),
                   load_map(p.value, Shared<V>::kKeys),
                   store_map(p.out, p.batch),
                   p,
                   Schedule::of_queries(p, kQueries, device)};
    const int blocks = blocks_for(args.schedule, device, args.problem);
    if (args.problem.counter) clear(device.stream, p.counter, sizeof *p.counter);
    launch<Shared<V>>(forward_kernel<V>, device, blocks, kThreads, args);
  };
  p.padded_size <= 128 ? with_narrow_variant(p, run) : with_wide_variant(p, run);
}

}  // namespace jaxops::attention::sm90
