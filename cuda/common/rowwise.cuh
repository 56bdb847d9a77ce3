// The skeleton of row-wise kernels. A team of threads shares a row: threadIdx.x is a thread's place
// in its team, and threadIdx.y is the team's place in its block.
//
// Ops that pass over a row once are structs of pointers with device functions:
//
//   prepare(row)                      returns what a thread needs once for each row
//   load(prepared, site)              issues the site's loads and returns them unconverted
//   apply(prepared, site, loaded)     for map_rows: computes and stores
//
// and for fold_rows, whose State starts as its default value:
//
//   skips(prepared)                   whether the row can go unread
//   add(state, site, loaded)          takes in one site
//   merge(state, state)               joins two threads' states, in either order
//   finish(prepared, row, state)      stores the row's result
//
// Kernels that keep a row between passes use Row, team_block and TeamReducer directly.
#pragma once

#include <algorithm>
#include <bit>

#include "common/pack.cuh"

namespace jaxops::rowwise {

constexpr int kWarp = 32;
constexpr int kMaxWidth = 1 << 30;

// A pack as memory holds it. A Pack of a 16-bit type that crosses a branch is split into a register
// for each element, and the split waits for the load. These words pass through untouched.
template <class T>
struct Words {
  static constexpr int kCount = sizeof(Pack<T>) / sizeof(uint4);
  uint4 words[kCount];

  __device__ __forceinline__ static Words of(const Pack<T>& pack) {
    Words result;
    memcpy(&result, &pack, sizeof pack);
    return result;
  }

  __device__ __forceinline__ static Words rounded(const Pack<float>& values) {
    return of(convert<T>(values));
  }

  __device__ __forceinline__ Pack<T> pack() const {
    Pack<T> result;
    memcpy(&result, this, sizeof result);
    return result;
  }

  __device__ __forceinline__ Pack<float> floats() const {
    if constexpr (std::is_same_v<T, bf16>) {
      // One instruction for each element, where a conversion takes two for the high half.
      const uint32_t pairs[] = {words[0].x, words[0].y, words[0].z, words[0].w};
      return make_pack([&](int i) {
        return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
      });
    } else {
      return convert<float>(pack());
    }
  }
};

// Up to eight elements of a row. Eight are always aligned. kWhole promises that there are eight.
template <bool kWhole>
struct RowSite {
  int64_t offset;  // of the first element, within the buffer
  int column;
  int count;

  __device__ __forceinline__ bool whole() const { return kWhole || count == kPack; }
  __device__ __forceinline__ bool has(int i) const { return kWhole || i < count; }

  // Missing elements read as zero.
  template <class T>
  __device__ __forceinline__ Words<T> load(const T* buffer) const {
    if (whole()) return *reinterpret_cast<const Words<T>*>(buffer + offset);
    return Words<T>::of(Site<false>{0, 0, offset, count}.load(buffer));
  }

  template <class T>
  __device__ __forceinline__ void store(T* buffer, const Words<T>& values) const {
    if (whole()) {
      // An ordinary store, but one that the compiler cannot split into four.
#pragma unroll
      for (int i = 0; i < values.kCount; ++i) {
        __stwb(reinterpret_cast<uint4*>(buffer + offset) + i, values.words[i]);
      }
    } else {
      Site<false>{0, 0, offset, count}.store(buffer, values.pack());
    }
  }

  template <class T>
  __device__ __forceinline__ void store(T* buffer, const Pack<float>& values) const {
    store(buffer, Words<T>::rounded(values));
  }
};

// A row is cut where the buffer's packs begin, so at any width only its two ends are unaligned.
struct Row {
  int64_t offset;
  int width;  // 0 for a team that has no row
  int lead;   // the elements of the first pack that belong to earlier rows

  __device__ __forceinline__ static Row at(int64_t number, int width, bool exists = true) {
    return {number * width, exists ? width : 0, exists ? int(number * width % kPack) : 0};
  }

  __device__ __forceinline__ bool has(int pack) const { return pack * kPack - lead < width; }

  template <bool kWhole>
  __device__ __forceinline__ RowSite<kWhole> site(int pack) const {
    const int start = pack * kPack - lead, column = kWhole ? start : max(start, 0);
    return {offset + column, column, kWhole ? kPack : min(start + kPack, width) - column};
  }
};

// The width of an array's rows, and their number over all of its items.
struct Rows {
  int64_t count;
  int width;

  static Rows of(const Buffer& buffer) {
    require(buffer && buffer.dim(-1) <= kMaxWidth, "rows must have from 1 to 2^30 elements");
    return {buffer.batch * buffer.size / buffer.dim(-1), int(buffer.dim(-1))};
  }

  // The most packs that a row touches.
  int packs() const { return ceil_div(width % kPack ? width + kPack - 1 : width, kPack); }
};

// The block for teams of at least `wanted` threads: a power of two within a warp, or whole warps.
// Small teams share a block of up to `threads`.
inline dim3 team_block(int wanted, int threads) {
  const int size =
      wanted < kWarp ? std::bit_ceil<unsigned>(wanted) : ceil_div(wanted, kWarp) * kWarp;
  return dim3(size, std::max(threads / size, 1));
}

inline unsigned checked_grid(int64_t blocks) {
  require(blocks <= INT32_MAX, "the array is too large for one launch");
  return blocks;
}

// Merges a value over each team, in an order that the block's shape fixes, and gives every thread
// the result. All threads of a block must call it together, through one reducer for each type.
template <class Value>
class TeamReducer {
 public:
  template <class Merge>
  __device__ __forceinline__ Value operator()(Value value, Merge merge) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance < blockDim.x) value = merge(value, exchange(value, distance));
    }
    if (blockDim.x <= kWarp) return value;

    // Calls alternate between two buffers, so that one barrier is enough for each.
    __shared__ alignas(Value) char storage[2][kWarp * sizeof(Value)];
    const int warps = blockDim.x / kWarp;
    Value* const values = reinterpret_cast<Value*>(storage[turn_ ^= 1]) + threadIdx.y * warps;
    if (threadIdx.x % kWarp == 0) values[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = values[0];
#pragma unroll 2
    for (int warp = 1; warp < warps; ++warp) value = merge(value, values[warp]);
    return value;
  }

 private:
  __device__ __forceinline__ static Value exchange(Value value, int distance) {
    uint32_t words[sizeof(Value) / sizeof(uint32_t)];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
  }

  int turn_ = 0;
};

// Calls `use(site, load(site))` on this thread's sites of a row that `parts` teams share. A thread
// issues kPacks loads before it uses the first.
template <int kPacks, class Load, class Use>
__device__ __forceinline__ void walk(const Row& row, int part, int parts, Load load, Use use) {
  const int begin = row.lead > 0, end = (row.lead + row.width) / kPack, team = blockDim.x;
  // In a long row, each warp starts at a cache line.
  const int skew = team > kWarp ? row.offset / kPack % 8 : 0;
#pragma unroll 1
  for (int first = part * kPacks * team + int(threadIdx.x) - skew; first < end;
       first += parts * kPacks * team) {
    decltype(load(row.site<true>(0))) loaded[kPacks];
#pragma unroll
    for (int i = 0, pack = first; i < kPacks; ++i, pack += team) {
      if (begin <= pack && pack < end) loaded[i] = load(row.site<true>(pack));
    }
#pragma unroll
    for (int i = 0, pack = first; i < kPacks; ++i, pack += team) {
      if (begin <= pack && pack < end) use(row.site<true>(pack), loaded[i]);
    }
  }
  if (part > 0) return;
#pragma unroll 1
  for (int side = threadIdx.x; side < 2; side += team) {
    if (side == 0 ? begin : end >= begin && row.has(end)) {
      const auto site = row.site<false>(side == 0 ? 0 : end);
      use(site, load(site));
    }
  }
}

constexpr int kMaxFoldTeam = 1024;
constexpr int kWalkThreads = 256;

template <int kPacks, class Op>
__global__ void __launch_bounds__(kMaxFoldTeam) fold_kernel(const Op op, Rows rows) {
  const int64_t number = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto prepared = op.prepare(min(number, rows.count - 1));
  using State = typename Op::State;
  State state{};
  walk<kPacks>(
      Row::at(number, rows.width, number < rows.count && !op.skips(prepared)), 0, 1,
      [&](auto site) { return op.load(prepared, site); },
      [&](auto site, const auto& loaded) { op.add(state, site, loaded); });
  state = TeamReducer<State>{}(state, [&](State a, State b) { return op.merge(a, b); });
  if (threadIdx.x == 0 && number < rows.count) op.finish(prepared, number, state);
}

template <int kPacks, class Op>
__global__ void __launch_bounds__(kWalkThreads) map_kernel(const Op op, Rows rows, unsigned parts) {
  const int64_t number = int64_t{blockIdx.x / parts} * blockDim.y + threadIdx.y;
  if (number >= rows.count) return;
  const auto prepared = op.prepare(number);
  walk<kPacks>(
      Row::at(number, rows.width), blockIdx.x % parts, parts,
      [&](auto site) { return op.load(prepared, site); },
      [&](auto site, const auto& loaded) { op.apply(prepared, site, loaded); });
}

// Reduces each row to one result.
template <int kPacks, class Op>
void fold_rows(const Call& call, Rows rows, const Op& op) {
  constexpr int kManyRows = 1024;  // fewer need larger teams to fill the GPU
  const int limit = rows.count < kManyRows ? kMaxFoldTeam : kWalkThreads;
  const dim3 block = team_block(std::min<int>(ceil_div(rows.packs(), kPacks), limit), kWalkThreads);
  const unsigned grid = checked_grid(ceil_div(rows.count, block.y));
  fold_kernel<kPacks><<<grid, block, 0, call.stream()>>>(op, rows);
}

// Applies `op` to every site. A long row is shared among blocks.
template <int kPacks, class Op>
void map_rows(const Call& call, Rows rows, const Op& op) {
  constexpr int kRounds = 4;  // of kPacks loads for each thread, which spread the cost of `prepare`
  const int threads = ceil_div(rows.packs(), kPacks);
  const dim3 block = team_block(std::min(threads, +kWalkThreads), kWalkThreads);
  const int parts = ceil_div(threads, kRounds * block.x);
  const unsigned grid = checked_grid(ceil_div(rows.count, block.y) * parts);
  map_kernel<kPacks><<<grid, block, 0, call.stream()>>>(op, rows, parts);
}

}  // namespace jaxops::rowwise
