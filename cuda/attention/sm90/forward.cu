// The forward pass on Hopper. A persistent block takes 128 queries at a time past the keys.
//
// Three things overlap. A consumer's softmax runs while its own previous product does. The two
// consumers take turns at the tensor cores. And the producer draws the dropout mask in the issue
// slots that both leave free, so that a consumer only has to apply it.
#include "attention/dropout.cuh"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/wgmma.cuh"
#include "attention/softmax.cuh"
#include "attention/visibility.cuh"

namespace jaxops::attention::sm90 {
namespace {

constexpr int kKeys = 128;
constexpr int kProducerRegisters = 72, kConsumerRegisters = 216;

struct Arguments {
  CUtensorMap query, key, value, out;
  Problem problem;
  Schedule schedule;
};

template <int kHead, bool kDropout>
struct Shared {
  static constexpr int kStages = 256 / kHead, kQueryStages = 128 / kHead;
  using Queries = Ring<SharedTile<kBlockRows, kHead>, kQueryStages>;
  using Keys = Ring<SharedTile<kKeys, kHead>, kStages, kDropout>;
  using Values = Ring<SharedTile<kKeys, kHead>, kStages>;

  SharedTile<kBlockRows, kHead> query[kQueryStages];
  SharedTile<kKeys, kHead> key[kStages], value[kStages];
  Outbox::Buffer outboxes[kConsumerWarps][2];
  MaskByQuery<kBlockRows, kKeys> masks[kStages];  // each travels with its keys
  Queries::Barriers query_barriers;
  Keys::Barriers key_barriers;
  Values::Barriers value_barriers;

  __device__ Queries queries() { return {query, query_barriers}; }
  __device__ Keys keys() { return {key, key_barriers}; }
  __device__ Values values() { return {value, value_barriers}; }
};

template <int kHead, bool kDropout>
__device__ __forceinline__ void produce(const Arguments& args, Shared<kHead, kDropout>& shared,
                                        int warp) {
  const Problem& p = args.problem;
  const auto keys = shared.keys();
  unsigned step = 0, item = 0;
  Coordinates previous{};  // values are needed a step later than their keys
  for (int i = args.schedule.first(); i < args.schedule.total; i = args.schedule.after(i), ++item) {
    const Work work = args.schedule[i];
    const Range range = Visibility::by_query(p, work.batch).tiles<kBlockRows, kKeys>(work.start);
    const int kv_head = p.group.div(work.head);
    const auto dropout = maybe_head_dropout<kDropout>(p, work.batch, work.head);
    for (int key = range.begin; key < range.end; key += kKeys, ++step) {
      if constexpr (kDropout) {
        const DrawnBits<kBlockRows, kKeys, kWarpgroup> bits(dropout, work.start, key);
        keys.wait_empty(step);
        shared.masks[step % shared.kStages].store(bits);
        keys.publish(step);
      }
      if (warp != 0) continue;
      const Coordinates at{work.batch, key, kv_head};
      load_into(keys, step, args.key, at);
      if (step > 0) load_into(shared.values(), step - 1, args.value, previous);
      previous = at;
      if (key > range.begin) continue;
      load_into(shared.queries(), item, args.query, {work.batch, work.start, work.head});
    }
  }
  if (warp == 0) load_into(shared.values(), step - 1, args.value, previous);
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

template <class T, int kHead, bool kDropout>
__device__ __forceinline__ void consume(const Arguments& args, Shared<kHead, kDropout>& shared,
                                        int warp) {
  const Problem& p = args.problem;
  const auto queries = shared.queries();
  const auto keys = shared.keys();
  const auto values = shared.values();
  constexpr bool kLazy = kHead == 128;  // where rescaling costs more than the branch round it
  const Turns turns(warp / 4);
  Outbox outbox(shared.outboxes[warp]);

  unsigned step = 0, item = 0;
  Work work;
  Visibility visibility;
  Range range;
  float dropout_scale;
  Softmax softmax;
  Tile<kKeys> scores;
  typename MaskByQuery<kBlockRows, kKeys>::LaneBits bits;
  Operand<kKeys> weights;  // of the previous step
  Tile<kHead> out{};

  const auto begin_work = [&](int index) {
    work = args.schedule[index];
    visibility = Visibility::by_query(p, work.batch);
    range = visibility.tiles<kBlockRows, kKeys>(work.start);
    dropout_scale = kDropout ? dropout_rule(p, work.batch).scale : 1.0f;
    softmax = {};
    queries.wait_full(item);
  };
  const auto start_scores = [&] {
    auto& key = keys.wait_full(step);
    turns.take();
    start_product<T, kHead>(scores, rows_of(queries[item], warp / 4 * 64), rows_of(key));
  };
  const auto start_out = [&] {
    start_sum<T>(out, weights, columns_of(values.wait_full(step - 1)));
  };
  const auto exponentiate = [&](int key) {
    if constexpr (kDropout) bits = shared.masks[step % shared.kStages].load(16 * warp);
    keys.release(step);
    if (key + kKeys >= range.end) queries.release(item++);
    visibility.apply(scores, work.start + 16 * warp, key);
    return softmax.step<kLazy ? Shift::kLazy : Shift::kFused>(scores, p.scale);
  };
  const auto await_out = [&] {
    pin(scores);
    // ptxas hoists the wait above the exponentials, to mix them with what follows. That pays unless
    // the tensor cores are the limit. There a barrier that is long since open holds it in place.
    if (kHead == 128 && !kDropout) values.wait_full(step - 1);
    wait_for<0>(out);
    values.release(step - 1);
  };
  const auto make_weights = [&] {
    weights = to_operand<T>(scores);
    if constexpr (kDropout) bits.drop(weights);
    ++step;
  };
  const auto store_out = [&](const Work& done, float2 factors) {
    out.scale_rows(factors);
    outbox.store(to_operand<T>(out), args.out, {done.batch, done.start + 16 * warp, done.head});
    out = {};
  };

  int index = args.schedule.first();
  begin_work(index);
  start_scores();
  turns.pass();
  wait_for<0>(scores);
  exponentiate(range.begin);
  make_weights();
  const auto do_remaining_keys = [&] {
    for (int key = range.begin + kKeys; key < range.end; key += kKeys) {
      start_scores(), start_out();
      turns.pass();
      wait_for<1>(scores);
      const float2 shrink = exponentiate(key);
      await_out();
      make_weights();
      if (!kLazy || __any_sync(~0u, shrink.x != 1.0f || shrink.y != 1.0f)) out.scale_rows(shrink);
    }
    return softmax.finish(p, work, work.start + 16 * warp, p.scale, dropout_scale);
  };
  float2 factors;
  while (factors = do_remaining_keys(),
         (index = args.schedule.after(index)) < args.schedule.total) {
    // The pipeline runs on into the next queries, which matters for short sequences.
    const Work done = work;
    begin_work(index);
    start_scores(), start_out();
    turns.pass();
    wait_for<1>(scores);
    exponentiate(range.begin);
    await_out();
    make_weights();
    store_out(done, factors);
  }
  start_out(), await_out();
  store_out(work, factors);
  outbox.flush();
}

template <class T, int kHead, bool kDropout>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Arguments args) {
  auto& shared = shared_memory<Shared<kHead, kDropout>>();
  if (threadIdx.x == 0) {
    shared.query_barriers.init(1);
    shared.key_barriers.init(1, kDropout ? kProducerWarps : 0);
    shared.value_barriers.init(1);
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

void forward(const Problem& p, const Device& device) {
  const Arguments args{
      tensor_map(p, p.query, p.queries, p.heads, kBlockRows),
      tensor_map(p, p.key, p.keys, p.kv_heads, kKeys),
      tensor_map(p, p.value, p.keys, p.kv_heads, kKeys),
      tensor_map(p, p.out, p.queries, p.heads, 16),
      p,
      Schedule::make(p, p.heads, p.queries, kBlockRows, device.multiprocessors, 0)};
  const int blocks = std::min(args.schedule.runs(), device.multiprocessors);
  with_variant(p, [&]<class T, int kHead, bool kDropout>(Variant<T, kHead, kDropout>) {
    launch<Shared<kHead, kDropout>>(forward_kernel<T, kHead, kDropout>, device, blocks, kThreads,
                                    args);
  });
}

}  // namespace jaxops::attention::sm90
