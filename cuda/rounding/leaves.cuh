// The skeleton of kernels that round stochastically. One launch takes several arrays, the leaves of
// a tree, each with substreams of its own. An op is one leaf's pointers with three functions:
//
//   load(site)                           issues the site's loads and returns them unconverted
//   prepare(item)                        returns what a thread needs once
//   apply(prepared, site, loaded, draws) computes and stores; draws(n) is a block of eight draws
//                                        from the leaf's nth substream
//
// The blocks of its first `kEarlyDraws` substreams are computed together, which shares Philox's
// round keys and fills the wait for the loads. Others are computed only if they are asked for.
#pragma once

#include <algorithm>
#include <bit>
#include <string>

#include "common/divisor.cuh"
#include "rounding/packs.cuh"

namespace jaxops {

constexpr int kMaxLeaves = 14;

// The buffers of one leaf, whose names end in its number.
class LeafBuffers {
 public:
  LeafBuffers(Call& call, int number) : call_(call), suffix_(std::to_string(number)) {}

  Buffer input(const char* name) { return noted(name, call_.input((name + suffix_).c_str())); }
  Buffer output(const char* name) { return noted(name, call_.output((name + suffix_).c_str())); }
  std::span<const int64_t> integers(const char* name) const {
    return call_.integers((name + suffix_).c_str());
  }

  // Whether all that were taken allow accesses of 16 bytes.
  bool aligned() const { return addresses_ % 16 == 0; }

 private:
  Buffer noted(const char* name, Buffer buffer) {
    addresses_ |= reinterpret_cast<uintptr_t>(buffer.data);
    buffer.name = name;
    return buffer;
  }

  Call& call_;
  std::string suffix_;
  uintptr_t addresses_ = 0;
};

namespace leaves {

constexpr int kThreads = 256, kMaxGridHeight = 65535;

// Where the elements of a leaf's shard lie in the whole leaf.
struct Layout {
  static constexpr int kMaxRank = 4;

  int64_t size;
  int64_t whole;  // the first elements, whose packs are aligned in memory and are Philox blocks
  int rank;
  Divisor extents[kMaxRank - 1];  // innermost first
  int64_t strides[kMaxRank];

  static Layout read(const LeafBuffers& leaf) {
    const auto extents = leaf.integers("extents"), strides = leaf.integers("strides");
    Layout layout{1, 0, int(extents.size())};
    require(layout.rank >= 1 && layout.rank <= kMaxRank && strides.size() == extents.size(),
            "extents and strides must have the same length, from 1 to 4");
    for (int d = 0; d < layout.rank; ++d) {
      const int64_t extent = extents[layout.rank - 1 - d];
      require(extent > 0, "extents must be positive");
      if (d + 1 < layout.rank) layout.extents[d] = Divisor::of(extent);
      layout.strides[d] = strides[layout.rank - 1 - d], layout.size *= extent;
    }
    return layout;
  }

  __device__ __forceinline__ uint64_t position(uint64_t index) const {
    uint64_t position = 0;
#pragma unroll 1
    for (int d = 0; d + 1 < rank; ++d) {
      const auto [outer, inner] = extents[d].divide(index);
      position += inner * strides[d], index = outer;
    }
    return position + index * strides[rank - 1];
  }
};

// The operands and attributes that `leaves.for_cuda` makes, and an op for each leaf.
template <class Op, int kCapacity>
struct Launch {
  const uint32_t *seeds, *offsets;  // for each item: two words
  const uint32_t* substreams;       // for each item and leaf: the first of them
  const uint32_t* bases;  // for each item and leaf: the shard's first position. Null for all 0.
  int64_t batch;
  int count;
  uint32_t starts[std::bit_ceil<unsigned>(kCapacity)];  // each leaf's first block
  Layout layouts[kCapacity];
  Op ops[kCapacity];
};

// The draws of one item of one leaf.
struct Source {
  Stream stream;
  uint32_t substream;
  uint64_t base;

  __device__ __forceinline__ Source(const auto& launch, int64_t item, int leaf) {
    const uint32_t* offset = launch.offsets + 2 * item;
    const int64_t slot = item * launch.count + leaf;
    stream = Stream::from_key(launch.seeds + 2 * item, uint64_t{offset[1]} << 32 | offset[0]);
    substream = launch.substreams[slot];
    base = launch.bases ? uint64_t{launch.bases[2 * slot + 1]} << 32 | launch.bases[2 * slot] : 0;
  }

  __device__ __forceinline__ uint4 block(uint64_t position, int nth) const {
    return rounding_block(stream, position / kPack, substream + nth);
  }

  // For a pack that may take its draws from several blocks.
  __device__ __forceinline__ uint4 scattered(const Layout& layout, int64_t index, int nth) const {
    Pack<uint16_t> draws{};
    uint64_t last = UINT64_MAX;
    uint4 words{};
#pragma unroll 1
    for (int i = 0; i < kPack; ++i) {
      const uint64_t position = base + layout.position(index + i);
      if (position / kPack != last / kPack) words = block(last = position, nth);
      draws.shift_in(rounding_draw(words, position % kPack));
    }
    memcpy(&words, &draws, sizeof words);
    return words;
  }
};

// The leaf and the item of this block.
struct Place {
  int leaf;
  int64_t item, block;

  template <class Op, int kCapacity>
  __device__ __forceinline__ explicit Place(const Launch<Op, kCapacity>& launch) : leaf(0) {
#pragma unroll
    for (int half = sizeof launch.starts / sizeof *launch.starts / 2; half; half /= 2) {
      if (blockIdx.x >= launch.starts[leaf + half]) leaf += half;
    }
    // Early draws leave few registers, and the compiler would search again to free this one.
    if constexpr (kCapacity > 1 && Op::kEarlyDraws > 0) asm volatile("" : "+r"(leaf));
    item = blockIdx.z * kMaxGridHeight + blockIdx.y;
    block = blockIdx.x - launch.starts[leaf];
  }
};

// Keeps the compiler from moving the work on `words` down to their first use.
__device__ __forceinline__ uint4 pinned(uint4 words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  return words;
}

// Each thread does kRounds times kPacks whole packs, and loads kPacks of them at a time.
template <int kPacks, int kRounds, int kMinBlocks, class Op, int kCapacity>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    whole_kernel(const __grid_constant__ Launch<Op, kCapacity> launch) {
  constexpr int kStride = kThreads * kPack;
  const Place place(launch);
  if (place.item >= launch.batch) return;
  const Layout& layout = launch.layouts[place.leaf];
  const Op& op = launch.ops[place.leaf];
  const int64_t start = place.item * layout.size, end = layout.whole;
  const auto site = [&](int64_t at) { return Site<true>{place.item, at, start + at, kPack}; };
  const Source source(launch, place.item, place.leaf);
  const auto prepared = op.prepare(place.item);
  int64_t first = place.block * (kRounds * kPacks * kStride) + threadIdx.x * kPack;
#pragma unroll 1
  for (int round = 0; round < kRounds && first < end; ++round, first += kPacks * kStride) {
    decltype(op.load(site(0))) loaded[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (first + i * kStride < end) loaded[i] = op.load(site(first + i * kStride));
    }
    uint64_t positions[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) positions[i] = first + i * kStride;
    if (layout.rank > 1) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) positions[i] = layout.position(positions[i]);
    }
    const auto block = [&](int i, int nth) {
      return source.block(source.base + positions[i], nth);
    };
    uint4 early[kPacks][Op::kEarlyDraws + 1];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (int nth = 0; nth < Op::kEarlyDraws; ++nth) early[i][nth] = pinned(block(i, nth));
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (first + i * kStride >= end) return;
      op.apply(prepared, site(first + i * kStride), loaded[i],
               [&](int nth) { return nth < Op::kEarlyDraws ? early[i][nth] : block(i, nth); });
    }
  }
}

// Does the rest, an element at a time. In one kernel, it would take registers from the whole packs.
template <class Op, int kCapacity>
__global__ void __launch_bounds__(kThreads)
    ragged_kernel(const __grid_constant__ Launch<Op, kCapacity> launch) {
  const Place place(launch);
  const Layout& layout = launch.layouts[place.leaf];
  const Op& op = launch.ops[place.leaf];
  const int64_t index = layout.whole + (place.block * kThreads + threadIdx.x) * kPack;
  if (place.item >= launch.batch || index >= layout.size) return;
  const Site<false> site{place.item, index, place.item * layout.size + index,
                         int(min(layout.size - index, int64_t{kPack}))};
  const Source source(launch, place.item, place.leaf);
  op.apply(op.prepare(place.item), site, op.load(site),
           [&](int nth) { return source.scattered(layout, index, nth); });
}

// Launches `kernel` with `blocks(layout)` blocks for each leaf and item.
template <class Op, int kCapacity>
void run(Call& call, void (*kernel)(Launch<Op, kCapacity>), Launch<Op, kCapacity>& launch,
         auto blocks) {
  std::ranges::fill(launch.starts, UINT32_MAX);
  int64_t total = 0;
  for (int i = 0; i < launch.count; ++i)
    launch.starts[i] = total, total += blocks(launch.layouts[i]);
  require(total <= INT32_MAX && launch.batch <= INT32_MAX, "the arrays are too large to launch");
  const dim3 grid(total, std::min<int64_t>(launch.batch, kMaxGridHeight),
                  ceil_div(launch.batch, kMaxGridHeight));
  if (total) kernel<<<grid, kThreads, 0, call.stream()>>>(launch);
}

}  // namespace leaves

// Applies `make_op(buffers, size)` to every element of each leaf.
template <class Op, int kPacks, int kRounds, int kMinBlocks, int kCapacity = kMaxLeaves>
void map_leaves(Call& call, auto make_op) {
  using namespace leaves;
  const Buffer substreams = call.input("substreams");
  const int count = substreams.size;
  require(count >= 1 && count <= kCapacity, "the call has too many leaves, or none");
  Launch<Op, kCapacity> launch{data<const uint32_t>(call.input("seed"), 2),
                               data<const uint32_t>(call.input("offset"), 2),
                               data<const uint32_t>(substreams, count),
                               optional_data<const uint32_t>(call.input("bases"), 2 * count),
                               substreams.batch,
                               count};
  for (int i = 0; i < count; ++i) {
    LeafBuffers buffers(call, i);
    Layout& layout = launch.layouts[i] = Layout::read(buffers);
    launch.ops[i] = make_op(buffers, layout.size);
    const bool aligned = buffers.aligned() && (launch.batch == 1 || layout.size % kPack == 0);
    layout.whole = aligned && buffers.integers("packed")[0] ? layout.size / kPack * kPack : 0;
  }
  run(call, whole_kernel<kPacks, kRounds, kMinBlocks, Op, kCapacity>, launch,
      [](const Layout& l) { return ceil_div(l.whole, kRounds * kPacks * kThreads * kPack); });
  run(call, ragged_kernel<Op, kCapacity>, launch,
      [](const Layout& l) { return ceil_div(l.size - l.whole, kThreads * kPack); });
}

}  // namespace jaxops
