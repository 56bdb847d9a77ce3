// Checks the buffers of an attention call, and chooses the kernels for the GPU at hand.
#include <algorithm>

#include "attention/problem.cuh"

namespace jaxops::attention {
namespace {

constexpr int64_t kMaxLength = 1 << 29;  // so that a position plus a window fits an int

Broadcast read_broadcast(const Buffer& buffer, const Problem& p) {
  if (!buffer) return {};
  require(buffer.shape.size() == 4, "a bias or mask must have four dimensions");
  const int64_t full[4] = {p.item_batch, p.heads, p.queries, p.keys};
  int64_t strides[4], size = 1;
  for (int d = 3; d >= 0; size *= buffer.dim(d--)) {
    require(buffer.dim(d) == 1 || buffer.dim(d) == full[d], "a bias or mask must broadcast");
    strides[d] = buffer.dim(d) == 1 ? 0 : size;
  }
  return {buffer.data, buffer.dtype, size, strides[0], strides[1], strides[2], strides[3]};
}

int64_t query_size(const Problem& p) {
  return int64_t{p.item_batch} * p.queries * p.heads * p.head_size;
}
int64_t key_size(const Problem& p) {
  return int64_t{p.item_batch} * p.keys * p.kv_heads * p.head_size;
}

void read_results(Problem& p, const Buffer& out, const Buffer& lse) {
  p.out = out.checked(p.dtype, query_size(p));
  p.lse = data<float>(lse, query_size(p) / p.head_size);
}

Problem read_problem(Call& call) {
  const Buffer query = call.input("query"), key = call.input("key");
  require(query.dtype == DType::kBF16 || query.dtype == DType::kF16,
          "query must be bfloat16 or float16");
  require(query && key && query.shape.size() == 4, "query and key must have four dimensions");
  require(
      std::max({query.batch * query.dim(0), query.dim(1), key.dim(1), query.dim(2)}) <= kMaxLength,
      "the batch, the lengths and the heads must not exceed 2^29");
  require(query.dim(3) % 8 == 0 && query.dim(3) <= 256,
          "the head size must be a multiple of 8, up to 256");
  require(query.dim(2) % key.dim(2) == 0, "the key heads must divide the query heads");

  Problem p{};
  p.dtype = query.dtype;
  p.item_batch = query.dim(0), p.batch = query.batch * p.item_batch;
  p.queries = query.dim(1), p.heads = query.dim(2), p.head_size = query.dim(3);
  p.keys = key.dim(1), p.kv_heads = key.dim(2), p.group = p.heads / p.kv_heads;
  p.padded_queries = ceil_div(p.queries, kQueryPadding) * kQueryPadding;
  p.padded_head_size = p.head_size <= 64 ? 64 : p.head_size <= 128 ? 128 : 256;
  p.query = query.data;
  p.key = key.checked(p.dtype, key_size(p));
  p.value = call.input("value").checked(p.dtype, key_size(p));
  p.scale = call.real("scale");
  require(p.scale > 0, "scale must be positive");
  p.left = std::clamp<int64_t>(call.integer("left"), -p.keys, p.queries);
  p.right = std::clamp<int64_t>(call.integer("right"), -p.queries, p.keys);

  p.bias = read_broadcast(call.input("bias"), p);
  require(!p.bias.data || p.bias.dtype == p.dtype || p.bias.dtype == DType::kF32,
          "bias must be float32 or have the dtype of query");
  p.mask = read_broadcast(call.input("mask"), p);
  require(!p.mask.data || p.mask.dtype == DType::kBool, "mask must be bool");
  const auto for_each_entry = [&](const char* name, int64_t count) {
    return optional_data<int32_t>(call.input(name), p.item_batch * count);
  };
  p.query_lengths = for_each_entry("query_lengths", 1);
  p.key_lengths = for_each_entry("key_lengths", 1);
  p.query_segments = for_each_entry("query_segments", p.queries);
  p.key_segments = for_each_entry("key_segments", p.keys);
  require(!p.query_segments == !p.key_segments, "queries and keys must both have segments");

  p.seeds = optional_data<uint32_t>(call.input("seed"), 2);
  p.places = optional_data<uint32_t>(call.input("place"), 4);
  p.rates = optional_data<float>(call.input("rate"), 1);
  require(!p.seeds == !p.rates && !p.places == !p.rates,
          "dropout needs a seed, a place and a rate");
  p.broadcast_dropout = call.integer("broadcast_dropout");
  return p;
}

// The attribute `kernels` is 0, or 80 or 86 to behave as that architecture would.
Device read_device(const Call& call) {
  const int shared = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {call.stream(), device_attribute(cudaDevAttrMultiProcessorCount),
          call.integer("kernels") == 86 ? std::min(shared, kLeastSharedBytes) : shared};
}

bool suits_sm90(const Call& call, const Problem& p) {
  return call.integer("kernels") == 0 && p.head_size <= 128 && !p.has_arrays() &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

void attention(Call& call) {
  Problem p = read_problem(call);
  const Buffer out = call.output("out"), lse = call.output("lse");
  read_results(p, out, lse);
  (suits_sm90(call, p) ? sm90::forward : sm80::forward)(p, read_device(call));
}

void attention_backward(Call& call) {
  Problem p = read_problem(call);
  const Buffer out = call.input("out"), lse = call.input("lse");
  read_results(p, out, lse);

  Gradients g{};
  g.dout = call.input("dout").checked(p.dtype, query_size(p));
  const Buffer dquery = call.output("dquery");
  const Buffer dkey = call.output("dkey"), dvalue = call.output("dvalue");
  g.packing = dkey ? 1 : 3;
  g.dquery = dquery.checked(p.dtype, g.packing * query_size(p));
  if (dkey) {
    g.dkey = dkey.checked(p.dtype, key_size(p));
    g.dvalue = dvalue.checked(p.dtype, key_size(p));
  } else {
    require(p.keys == p.queries && p.group == 1, "packed gradients must have one shape");
    const int64_t row = int64_t{p.heads} * p.head_size;
    g.dkey = static_cast<uint16_t*>(g.dquery) + row;
    g.dvalue = static_cast<uint16_t*>(g.dquery) + 2 * row;
  }
  const Buffer dbias = call.output("dbias");
  g.dbias = read_broadcast(dbias, p);
  const int64_t rows = int64_t{p.item_batch} * p.heads * p.padded_queries;
  g.statistics = data<float>(call.output("statistics"), 2 * rows);
  const Buffer sums = call.output("dquery_sums");
  g.splits = sums.dim(0);
  g.dquery_sums = data<float>(sums, g.splits * rows * p.padded_head_size);
  g.reproducible = call.integer("reproducible");

  if (dbias) {
    require(p.bias.data, "a bias gradient needs a bias");
    const size_t bytes = dbias.batch * dbias.size * sizeof(float);
    check(cudaMemsetAsync(data<float>(dbias, dbias.size), 0, bytes, call.stream()));
  }
  (suits_sm90(call, p) ? sm90::backward : sm80::backward)(p, g, read_device(call));
}

JAXOPS_REGISTER(attention);
JAXOPS_REGISTER(attention_backward);

}  // namespace
}  // namespace jaxops::attention
