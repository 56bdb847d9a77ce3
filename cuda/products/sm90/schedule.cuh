// Which tiles a product has, and how a pair of blocks learns its next one.
#pragma once

#include <bit>
#include <concepts>
#include <cute/arch/cluster_sm90.hpp>

#include "tiles/counter.cuh"
#include "tiles/pipeline.cuh"

namespace jaxops::products::sm90 {

using namespace tiles;

// Blocks work in pairs, on tiles that lie one above the other. Clusters of four are slower, since
// an H100 has room for only 30 of them.
constexpr int kPair = 2;
constexpr int kTileRows = 128, kTileColumns = 256;
constexpr int kMostRows = 1 << 30;
constexpr int kMostParts = 3;  // the products in one launch

__device__ __forceinline__ int rank_in_pair() { return blockIdx.x % kPair; }

// One block's tile.
struct Work {
  int row, column;    // its corner in the result
  int rows, columns;  // where the result ends, for this tile
  int steps;          // of the main loop. 0 says that no tile is left.
  // Only some schedules give these.
  int group;
  bool alone;             // whether the pair's tiles are of different groups
  int first_term, terms;  // of a group of terms
  int part;               // which of several results
};

// Maps the numbers from 0 on to the pairs' tiles. Only the device asks, so the answers may come
// from device memory. The host needs just a bound, to size the grid.
template <class S>
concept Schedule = requires(const S schedule, int number) {
  { schedule[number] } -> std::same_as<Work>;
  { schedule.tiles() } -> std::same_as<int>;
  { schedule.most_tiles() } -> std::same_as<int>;
};

// Divides numbers under 2^31 in two instructions. The warps that multiply also find the tiles, and
// the tensor cores would wait through a true division.
struct Quotient {
  unsigned factor, shift;

  static Quotient by(uint64_t divisor) {
    const unsigned shift = 31 + std::bit_width(divisor - 1);
    return {unsigned(((uint64_t{1} << shift) - 1) / divisor + 1), shift};
  }

  __device__ __forceinline__ unsigned operator()(unsigned number) const {
    return uint64_t{number} * factor >> shift;
  }
};

// All of one result. The numbers run down groups of rows, so that the tiles in work at one time
// share their operands in L2.
struct Rectangle {
  static constexpr int kGroup = 8;
  int rows, columns, width, steps, down, across;
  Quotient by_group;

  // A tile covers `width` columns of the result.
  static Rectangle of(int64_t rows, int64_t columns, int width, int steps) {
    const int64_t down = ceil_div(rows, kPair * kTileRows), across = ceil_div(columns, width);
    require(std::max<int64_t>(down, kGroup) * across <= INT32_MAX / 2,
            "the product is too large for one launch");
    return {int(rows),
            int(columns),
            width,
            steps,
            int(down),
            int(across),
            Quotient::by(kGroup * across)};
  }

  __host__ __device__ int tiles() const { return down * across; }
  int most_tiles() const { return tiles(); }

  __device__ __forceinline__ Work operator[](int number) const {
    if (number >= tiles()) return {};
    const auto [y, x] = place(number, down);
    return {(y * kPair + rank_in_pair()) * kTileRows, x * width, rows, columns, steps};
  }

  // How far down and across a pair's tile lies, if there are so many `pairs` down.
  __device__ __forceinline__ int2 place(unsigned number, int pairs) const {
    const unsigned top = by_group(number) * kGroup, rest = number - top * across;
    const unsigned height = pairs - top;
    if (height >= kGroup) return {int(top + rest % kGroup), int(rest / kGroup)};
    return {int(top + rest % height), int(rest / height)};
  }
};

// Several results with the same rows, as one rectangle. A tile's `part` says which it lies in.
struct SideBySide {
  Rectangle all;
  int starts[kMostParts], columns[kMostParts];  // of each result in `all`
  int terms;                                    // for a main loop that asks for them

  static SideBySide of(int64_t rows, std::span<const int64_t> columns, int steps, int terms = 0) {
    SideBySide parts{.starts = {0, INT32_MAX, INT32_MAX}, .terms = terms};
    int64_t end = 0;
    for (int i = 0; const int64_t own : columns) {
      parts.starts[i] = end, parts.columns[i++] = own;
      end += ceil_div(own, kTileColumns) * kTileColumns;
      require(end <= kMostRows, "a product's sizes must not exceed 2^30");
    }
    parts.all = Rectangle::of(rows, end, kTileColumns, steps);
    return parts;
  }

  __host__ __device__ int tiles() const { return all.tiles(); }
  int most_tiles() const { return tiles(); }

  __device__ __forceinline__ Work operator[](int number) const {
    Work work = all[number];
    work.part = (work.column >= starts[1]) + (work.column >= starts[2]);
    work.column -= starts[work.part], work.columns = columns[work.part], work.terms = terms;
    return work;
  }
};

// Carries the numbers that a pair takes from the counter to all of its warps, which count their
// turns from 0. No slot needs releasing: the other rings keep the warps within 8 turns.
class Tickets {
 public:
  __device__ void init() {
    for (auto& barrier : full_) barrier.init(1);
  }

  // Called by one thread of the pair.
  __device__ __forceinline__ void publish(unsigned turn, int number) {
#pragma unroll
    for (int rank = 0; rank < kPair; ++rank) {
      auto& barrier = full_[turn % kSlots];
      barrier.arrive_and_expect_tx(sizeof number, rank);
      cute::store_shared_remote(number, cute::cast_smem_ptr_to_uint(numbers_ + turn % kSlots),
                                cute::cast_smem_ptr_to_uint(&barrier), rank);
    }
  }

  // Called by a whole warp. The shuffle tells the compiler that the result is uniform.
  __device__ __forceinline__ int wait(unsigned turn) {
    full_[turn % kSlots].wait(turn / kSlots & 1);
    return __shfl_sync(~0u, numbers_[turn % kSlots], 0);
  }

 private:
  static constexpr int kSlots = 16;

  cutlass::arch::ClusterTransactionBarrier full_[kSlots];
  int numbers_[kSlots];
};

}  // namespace jaxops::products::sm90
