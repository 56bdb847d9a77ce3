// What an epilogue is written with. It is a struct with:
//
//   Rounded                the 16-bit type in which the sums reach it
//   kTeam                  so many lanes share a row: 8, 16 or 32. Each has 32 / kTeam packs of it.
//   kRows                  a lane has so many rows in work at one time
//   prepare()              optional: returns what a thread needs once, such as the key
//   apply(band, prepared)  is called by a whole warp, for its 32 rows of each tile
//
// `apply` reads what is the same down the band, and calls `band.each_row(loads, arithmetic)` once.
// That does all the waiting, prefetching, addressing and checking of bounds.
#pragma once

#include <array>

#include "common/pack.cuh"
#include "products/sm90/main_loop.cuh"

namespace jaxops::products::sm90 {

constexpr int kBandRows = 32, kBands = kTileRows / kBandRows;

// A band passes through shared memory in four quarters, which two warps send in turn.
constexpr int kQuarterRows = kBandRows / 4;
using Quarter = SharedTile<kQuarterRows, kTileColumns>;

// One instruction an element, where `convert` takes up to two.
template <class T>
__device__ __forceinline__ Pack<float> widened(uint4 words) {
  const float2 a = from_pair<T>(words.x), b = from_pair<T>(words.y);
  const float2 c = from_pair<T>(words.z), d = from_pair<T>(words.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

// Global memory, under a predicate. A branch would stop the compiler from mixing the work on
// several packs, which is all that hides latency from a warp that has its scheduler to itself.
namespace streamed {

// Each element is touched once, so it should leave L2 before the operands do.
constexpr auto kSoonGone = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

__device__ __forceinline__ void store_if(bool wanted, void* to, uint4 words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
      "@p st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%1], {%2, %3, %4, %5}, %6; }"
      :
      : "r"(uint32_t{wanted}), "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w),
        "l"(kSoonGone));
}

__device__ __forceinline__ uint4 load_or_zero(bool wanted, const void* from) {
  uint4 words{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "r"(uint32_t{wanted}), "l"(from), "l"(kSoonGone));
  return words;
}

__device__ __forceinline__ void prefetch_if(bool wanted, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1]; }"
               :
               : "r"(uint32_t{wanted}), "l"(from));
}

}  // namespace streamed

// A lane's column of a band, in any array of 16-bit elements that is shaped like the result.
struct Strip {
  int64_t corner;
  unsigned stride;  // in bytes
  int rows;         // how many exist

  __device__ Strip(const Work& work, int top, int column)
      : corner(int64_t{top} * work.columns + column),
        stride(2u * work.columns),
        rows(column < work.columns ? min(work.rows - top, kBandRows) : 0) {}

  // The same lane and bounds, with places that count from the array's first row.
  __device__ Strip from_start(int column) const {
    Strip whole = *this;
    whole.corner = column;
    return whole;
  }

  template <class T>
  __device__ __forceinline__ T* at(T* array, int place) const {
    static_assert(sizeof(T) == 2);
    const auto start = reinterpret_cast<uintptr_t>(array + corner);
    return reinterpret_cast<T*>(start + uint64_t{unsigned(place)} * stride);
  }
};

// Arrays of 16-bit elements, shaped like the result, that an epilogue reads.
template <class T, int kCount>
struct Loads {
  std::array<const T*, kCount> arrays;
};
template <class T, class... More>
Loads(const T*, More...) -> Loads<T, 1 + sizeof...(More)>;

// A value for each row of a band, kept by the lane with that row's number.
template <class V>
struct ByRow {
  V own;
};

// A lane's place in the columns of a tile.
template <int kTeam>
struct Columns {
  static constexpr int kPacks = kTileColumns / kPack / kTeam;

  Work work;

  // Pack `p` of the lane: its number in the tile, and its first column in the result.
  __device__ static int pack(int p) { return p * kTeam + lane() % kTeam; }
  __device__ int column(int p = 0) const { return work.column + pack(p) * kPack; }
  __device__ bool has_column(int p = 0) const { return column(p) < work.columns; }
};

// A lane's share of one row. Outside the arrays, sums and loads are zero and stores do nothing.
template <class Rounded, int kTeam>
struct Row : Columns<kTeam> {
  int place;    // in the band
  int index;    // in the result
  Strip strip;  // of the lane's first pack
  Quarter& quarter;
  int slot;  // its row there

  __device__ bool exists() const { return index < this->work.rows; }

  __device__ __forceinline__ Pack<Rounded> rounded(int p = 0) const {
    return load_aligned(reinterpret_cast<const Rounded*>(&quarter.chunk(slot, this->pack(p))));
  }
  __device__ __forceinline__ Pack<float> sums(int p = 0) const {
    return widened<Rounded>(quarter.chunk(slot, this->pack(p)));
  }
  // Any one sum of the row, by its column within the tile.
  __device__ __forceinline__ float sum_at(unsigned column) const {
    return float(
        reinterpret_cast<const Rounded*>(&quarter.chunk(slot, column / kPack))[column % kPack]);
  }

  // To an array of 16-bit elements that is shaped like the result, or null.
  template <class T, class From>
  __device__ __forceinline__ void store(T* array, const Pack<From>& values, int p = 0) const {
    write(array && this->has_column(p), strip.at(array, place) + p * kTeam * kPack, values);
  }
  // The same for the lane's first pack, to another row of the array.
  template <class T, class From>
  __device__ __forceinline__ void store_in(T* array, int row, const Pack<From>& values) const {
    write(array, strip.from_start(this->column()).at(array, row), values);
  }

  // The whole warp calls these two.
  template <class V>
  __device__ __forceinline__ V operator[](ByRow<V> values) const {
    return __shfl_sync(~0u, values.own, place);
  }
  // Merges a value from each lane of the team, in a fixed order. All of them get the result.
  __device__ __forceinline__ float reduce(float value, auto merge) const {
#pragma unroll
    for (int step = 1; step < kTeam; step *= 2) {
      value = merge(value, __shfl_xor_sync(~0u, value, step));
    }
    return value;
  }
  // True in one lane of the team, if the row exists: the lane to write what `reduce` gave.
  __device__ bool leads() const { return lane() % kTeam == 0 && exists(); }

 private:
  template <class T, class From>
  __device__ __forceinline__ void write(bool wanted, T* to, const Pack<From>& values) const {
    uint4 words;
    static_assert(sizeof(Pack<T>) == sizeof words);
    const Pack<T> pack = convert<T>(values);
    memcpy(&words, &pack, sizeof words);
    streamed::store_if(place < (wanted ? strip.rows : 0), to, words);
  }
};

// A warp's 32 rows of a tile. They may lie partly or wholly outside the result.
template <class Epilogue, class Ring, class Upcoming>
struct Band : Columns<Epilogue::kTeam> {
  static constexpr int kTeam = Epilogue::kTeam, kRows = Epilogue::kRows;
  static constexpr int kTeams = 32 / kTeam, kAtOnce = kRows * kTeams;
  static_assert(8 % kAtOnce == 0);
  static constexpr int kAhead = 8;  // rows, by which the prefetches lead
  using Columns<kTeam>::work, Columns<kTeam>::kPacks;

  int top;  // the first row
  Ring quarters;
  unsigned turn;
  Upcoming upcoming;  // gives the work of the next turn

  // `value(row)` for each row. Rows outside the result repeat its last.
  __device__ __forceinline__ auto by_row(auto value) const {
    return ByRow<decltype(value(0))>{value(min(top + lane(), work.rows - 1))};
  }

  // The lane's pack `p` of a vector along the columns. It is zero if that is null.
  __device__ __forceinline__ Pack<float> by_column(const float* vector, int p = 0) const {
    return vector && this->has_column(p) ? load_aligned(vector + this->column(p)) : Pack<float>{};
  }

  // To a float array with a row for each band, or null.
  __device__ __forceinline__ void store_by_band(float* array, const Pack<float>& values) const {
    static_assert(kTeams == 1);
    if (!array || top >= work.rows || !this->has_column()) return;
    store_global(array + int64_t{top / kBandRows} * work.columns + this->column(), values);
  }

  __device__ __forceinline__ void each_row(auto arithmetic) const {
    each_row(Loads<bf16, 0>{}, arithmetic);
  }

  // Calls `arithmetic(row, packs...)` in every lane, with a float pack from each of the loads.
  // Those are read before the row is stored, so a result may overwrite them.
  template <class T, int kCount>
  __device__ __forceinline__ void each_row(Loads<T, kCount> loads, auto arithmetic) const {
    each_row(loads, nullptr, arithmetic);
  }

  // With a `ByRow<int>` as `sources`, it loads those rows of the arrays.
  template <class T, int kCount, class Sources>
  __device__ __forceinline__ void each_row(Loads<T, kCount> loads, Sources sources,
                                           auto arithmetic) const {
    static_assert(kCount == 0 || kPacks == 1);
    const Strip strip(work, top, this->column());
    const auto address = [&](const Strip& own, int column, int i, int at) {
      if constexpr (std::is_null_pointer_v<Sources>) {
        return own.at(loads.arrays[i], at);
      } else {
        return own.from_start(column).at(loads.arrays[i], __shfl_sync(~0u, sources.own, at));
      }
    };
    using Fetched = std::array<std::array<uint4, kCount>, kRows>;
    Fetched next;
    const auto fetch = [&](int first) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int at = place(first, r);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          next[r][i] =
              streamed::load_or_zero(at < strip.rows, address(strip, this->column(), i, at));
        }
      }
    };
    // One instruction brings all kRows rows into L2, which takes whole sectors.
    constexpr int kSharers = 32 / kRows;
    const int across = lane() % kSharers * kRows * kPack;
    const auto prefetch_in = [&](const Work& tile, int first) {
      const Strip sectors(tile, tile.row + top - work.row, tile.column + across);
      const int at = place(first, lane() / kSharers);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        streamed::prefetch_if(at < sectors.rows, address(sectors, tile.column + across, i, at));
      }
    };
    const auto prefetch = [&](int first) { prefetch_in(work, first); };
    // An epilogue that has fallen behind will have no time to wait for its next band's first rows.
    if (kCount && std::is_null_pointer_v<Sources> && quarters.is_full(4 * turn)) {
      const Work tile = upcoming();
#pragma unroll 1
      for (int first = 0; first < kAhead; first += kAtOnce) prefetch_in(tile, first);
    }
    fetch(0);
#pragma unroll 1
    for (int first = kAtOnce; kCount && first < kAhead; first += kAtOnce) prefetch(first);
    // The inner loop has no branch, so that the compiler can mix the work on all of its rows.
#pragma unroll 1
    for (int first = 0; first < kBandRows;) {
      const unsigned use = 4 * turn + first / kQuarterRows;
      Quarter& quarter = quarters.wait_full(use);
#pragma unroll 1
      do {
        const Fetched fetched = next;
        fetch(first + kAtOnce);
        prefetch(first + kAhead);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int at = place(first, r), slot = first % kQuarterRows + within(r);
          const Row<typename Epilogue::Rounded, kTeam> row{{work}, at,      top + at,
                                                           strip,  quarter, slot};
          [&]<int... i>(std::integer_sequence<int, i...>) {
            arithmetic(row, widened<T>(fetched[r][i])...);
          }(std::make_integer_sequence<int, kCount>{});
        }
        first += kAtOnce;
      } while (first % kQuarterRows);
      quarters.release(use);
    }
  }

 private:
  __device__ static int within(int r) { return r * kTeams + lane() / kTeam; }

  // The rows come in the order of the quarters: 0 to 7, 16 to 23, 8 to 15, 24 to 31.
  __device__ static int place(unsigned first, int r) {
    return (first & ~24) + (first & 8) * 2 + (first & 16) / 2 + within(r);
  }
};

// The epilogue that only stores. Each group's result lies `step` elements after the one before.
template <class T>
struct Store {
  using Rounded = T;
  static constexpr int kTeam = 32, kRows = 8;

  T* result;  // may be null
  int64_t step = 0;

  __device__ __forceinline__ void apply(const auto& band) const {
    T* const own = result + band.work.group * step;
    band.each_row([&](const auto& row) { row.store(own, row.rounded()); });
  }
};

}  // namespace jaxops::products::sm90
