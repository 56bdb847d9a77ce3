// What the attention kernels are given, and how their work is dealt out.
#pragma once

#include <cutlass/fast_math.h>

#include "common/types.cuh"

namespace jaxops::attention {

// Scratch arrays hold a multiple of this many queries, so that no tile overhangs them.
constexpr int kQueryPadding = 128;

// Short sequences start a new tile every few steps, and real divisions then cost several percent.
using Divisor = cutlass::FastDivmod;

// An array that broadcasts to (batch, heads, queries, keys).
struct Broadcast {
  void* data;  // null if absent
  DType dtype;
  int64_t item_stride, batch_stride, head_stride, query_stride, key_stride;
};

// Arrays are (batch, length, heads, head_size). The items of a vmap are folded into the batch.
struct Problem {
  DType dtype;
  Divisor item_batch, group;  // the batch entries of a vmap item, and the heads of a key head
  int batch, queries, keys, heads, kv_heads, head_size;
  int padded_queries, padded_head_size;
  const void *query, *key, *value;
  float scale;      // positive
  int left, right;  // query q sees the keys from q - left to q + right

  // Each may be null.
  const int32_t *query_lengths, *key_lengths, *query_segments, *key_segments;
  Broadcast bias, mask;

  // For each item, or null without dropout. A place is the offset's two words, then the global
  // numbers of the first batch entry and head.
  const uint32_t *seeds, *places;
  const float* rates;
  bool broadcast_dropout;

  void* out;
  float* lse;  // (batch, heads, queries)

  bool has_arrays() const { return bias.data || mask.data; }

  // Whether rows differ in length, as they do under a causal mask.
  bool is_banded() const { return left < queries || right < keys; }
};

struct Gradients {
  const void* dout;
  void *dquery, *dkey, *dvalue;
  int packing;  // 3 if those interleave as (batch, length, 3, heads, head_size), and otherwise 1
  Broadcast dbias;

  // (batch, heads, 2, padded_queries): each row's log-sum-exp, then its sum of out * dout.
  float* statistics;

  // Every key tile adds its part of dquery to one of `splits` copies. In a reproducible pass each
  // copy of a head has a single writer. A head is stored as 16 x 8 blocks in the order of the
  // accumulators, register first and lane second, so that the additions coalesce.
  float* dquery_sums;
  int splits;
  bool reproducible;

  __device__ float* dquery_block(const Problem& p, int split, int batch, int head, int query,
                                 int column) const {
    const int64_t row = ((int64_t{split} * p.batch + batch) * p.heads + head) * p.padded_queries;
    return dquery_sums + (row + query) * p.padded_head_size + column * 16;
  }
  __device__ float* head_statistics(const Problem& p, int batch, int head) const {
    return statistics + (int64_t{batch} * p.heads + head) * 2 * p.padded_queries;
  }
};

// One tile of queries in the forward pass, or of keys in the backward pass.
struct Work {
  int batch, head, start, split;
};

// Deals runs of consecutive tiles to the blocks in turn, so that neighbouring blocks share a head
// and its place in the L2 cache. A run alternates between the two ends of the sequence, which
// evens out the work under a causal mask.
struct Schedule {
  Divisor heads, tiles, run;
  int tile, total;
  bool owns_splits;

  // With `splits` above 0, each head is cut into that many runs.
  static Schedule make(const Problem& p, int heads, int length, int tile, int blocks, int splits) {
    int64_t tiles = ceil_div(length, tile);
    int run = p.is_banded() && tiles * heads * p.batch > blocks ? 2 : 1;
    if (splits) run = ceil_div(tiles, splits), tiles = run * splits;
    require(tiles * heads * p.batch < INT32_MAX / 4, "there are too many tiles for one launch");
    return {heads, int(tiles), run, tile, int(tiles * heads * p.batch), splits > 0};
  }

  int runs() const { return ceil_div(total, run); }

  __device__ int first() const { return blockIdx.x * run; }
  __device__ int after(int index) const {
    return run.rem(index + 1) ? index + 1 : index + 1 + (gridDim.x - 1) * run;
  }
  __device__ Work operator[](int index) const {
    const int sequence = tiles.div(index);
    const unsigned i = tiles.rem(index);
    const int number = run == 1 ? i : i % 2 ? i / 2 : tiles - 1 - i / 2;
    return {heads.div(sequence), heads.rem(sequence), number * tile, owns_splits ? run.div(i) : 0};
  }
};

constexpr int kLeastSharedBytes = 99 * 1024;  // what sm_86 and sm_89 give a block

struct Device {
  cudaStream_t stream;
  int multiprocessors, shared_bytes;
};

// Launches a kernel whose dynamic shared memory is one `Shared`.
template <class Shared, class Kernel, class... Args>
void launch(Kernel kernel, const Device& device, dim3 grid, int threads, const Args&... args) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  kernel<<<grid, threads, sizeof(Shared), device.stream>>>(args...);
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Calls `body(T{})` with the problem's element type.
template <class Body>
void with_element_type(const Problem& p, Body&& body) {
  p.dtype == DType::kBF16 ? body(bf16{}) : body(f16{});
}

// The steps before and after either backward kernel, in gradients.cu.
void prepare_gradients(const Problem&, const Gradients&, const Device&, float lse_factor);
void finish_gradients(const Problem&, const Gradients&, const Device&);

namespace sm80 {
void forward(const Problem&, const Device&);
void backward(const Problem&, const Gradients&, const Device&);
}  // namespace sm80

// For head sizes up to 128, without a bias or a mask array.
namespace sm90 {
void forward(const Problem&, const Device&);
void backward(const Problem&, const Gradients&, const Device&);
}  // namespace sm90

}  // namespace jaxops::attention
