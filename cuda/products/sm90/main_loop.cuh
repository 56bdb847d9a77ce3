// How a product's operands arrive and are multiplied.
#pragma once

#include "products/sm90/schedule.cuh"
#include "tiles/wgmma.cuh"

namespace jaxops::products::sm90 {

constexpr int kShare = kTileColumns / kPair;  // of the right operand, which a block loads for both
constexpr uint16_t kBothBlocks = 0b11;
constexpr auto kNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// Where a loader is. The warp that loads also multiplies, and each of its instructions delays the
// tensor cores. So all that holds for several steps is worked out once, and kept here.
struct Cursor {
  const CUtensorMap *left, *right;
  int steps;  // that it is good for
  int term;
  int column, offset;  // of the block's share of the right operand: in the array, and in a stage
};

// A main loop owns the operands' types and layouts. A step brings one Stage, and adds it to the
// Sums that a warp keeps in registers. One whose instructions round those coarsely has a Carry as
// well.
template <class L>
concept MainLoop =
    requires(const L loop, L::Stage stage, L::Sums sums, Work work, Cursor at, uint64_t* full) {
      { L::kStages } -> std::convertible_to<int>;
      { L::kStride } -> std::convertible_to<int>;  // what a step adds to a cursor's term
      loop.prefetch();
      { loop.seek(work, 0) } -> std::same_as<Cursor>;  // to a step of a tile
      loop.load(stage, full, work, at);  // by one thread; `full` expects all of the stage's bytes
      sums.add(loop, stage, 0, true);    // returns when the stage before this one has been read
      { sums.tile } -> std::same_as<Tile<kTileColumns>&>;
    };

// Up to kMost products. Either a tile sums them all, or its work names one.
template <int kMost>
struct Summands {
  int starts[kMost + 1];  // the first step of each in the sum

  Summands() { std::fill_n(starts + 1, kMost, INT32_MAX), starts[0] = 0; }

  struct Place {
    int product, step, steps;  // The last is how many that product has from there on.
  };

  // Of a step of the sum, from which a tile has so many `more`.
  __device__ __forceinline__ Place find(const Work& work, int step, int more) const {
    if constexpr (kMost == 1) return {0, step, more};
    int number = 0;
#pragma unroll
    for (int i = 1; i < kMost; ++i) number += step >= starts[i];
    return {work.part + number, step - starts[number], min(more, starts[number + 1] - step)};
  }
};

// In a cluster, a shared address holds the block's rank, which a descriptor must not.
__device__ __forceinline__ auto local(auto view) {
  view.address %= 1 << 14;
  return view;
}

// A warp's sums of 16-bit products, to which a main loop adds the `add` for its stages.
template <class T>
struct PlainSums {
  Tile<kTileColumns> tile{};

  template <int kTerms>
  __device__ __forceinline__ void start(auto left, auto right, bool first) {
    start_product<T, kTerms>(tile, local(left), local(right), !first);
  }
};

// Describes `count` matrices of 16-bit elements to TMA.
inline CUtensorMap matrix_map(const void* data, cuuint64_t count, cuuint64_t height,
                              cuuint64_t length, int box) {
  require(length % 8 == 0, "a product's widths must be multiples of 8");
  require(std::max(height, length) <= kMostRows, "a product's sizes must not exceed 2^30");
  const cuuint64_t row = 2 * length, matrix = count > 1 ? row * height : row;
  return tensor_map<3>(const_cast<void*>(data), {length, count, height}, {matrix, row}, box);
}

// `left` is (rows, terms). The terms and the length of each operand's rows are multiples of 8.
template <class T>
struct Factors {
  const T *left, *right;
  int64_t terms;
  const T* second = nullptr;  // with another right operand, a tile has 128 columns of each
  int64_t groups = 1;         // the matrices in each right operand
};

// How the right operands are stored.
enum class Right { kTermsByColumns, kColumnsByTerms };

inline Right right_operand(bool transposed) {
  return transposed ? Right::kColumnsByTerms : Right::kTermsByColumns;
}

// Products of 16-bit matrices. The right operands' layout is left to run time, where it costs a
// uniform branch for each step.
template <class T, int kMost = 1>
struct Dense {
  static constexpr int kTerms = 64, kStages = 4, kStride = kTerms;

  struct Stage {
    SharedTile<kTileRows, kTerms> left;
    union {
      SharedTile<kTerms, kTileColumns> right;
      SharedTile<kTileColumns, kTerms> turned;
    };
  };

  struct Maps {
    CUtensorMap left, right[2];  // for each half of the columns
  } maps[kMost];
  Summands<kMost> summands;
  int steps = 0;
  int width = kTileColumns;  // the columns of the result that a tile covers
  bool transposed;

  explicit Dense(Right right) : transposed(right == Right::kColumnsByTerms) {}

  void set(int number, int64_t rows, int64_t columns, const Factors<T>& product,
           bool summed = true) {
    const auto& [left, first, terms, second, groups] = product;
    maps[number].left = matrix_map(left, 1, rows, terms, kTileRows);
    for (int half = 0; half < 2; ++half) {
      const T* own = half && second ? second : first;
      maps[number].right[half] = transposed ? matrix_map(own, groups, columns, terms, kShare)
                                            : matrix_map(own, groups, terms, columns, kTerms);
    }
    if (second) width = kShare;
    if (summed || number == 0) summands.starts[number] = steps, steps += ceil_div(terms, kTerms);
  }

  static Dense of(int64_t rows, int64_t columns, const Factors<T>& product, Right right) {
    Dense loop(right);
    loop.set(0, rows, columns, product);
    return loop;
  }

  __device__ void prefetch() const { prefetch_maps(maps[0].left, maps[0].right[rank_in_pair()]); }

  __device__ __forceinline__ Cursor seek(const Work& work, int step) const {
    const auto [product, own, count] = summands.find(work, step, work.steps - step);
    const int half = work.alone ? 0 : rank_in_pair();
    return {&maps[product].left,
            &maps[product].right[half],
            count,
            own * kTerms,
            work.column + half * (width - kShare),
            half * kShare};
  }

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work,
                                       const Cursor& at, bool left_too = true) const {
    // Hands `copy(to, x, y)` the boxes of one half of the right operand.
    const auto share = [&](int offset, int column, auto copy) {
      if (transposed) return copy(stage.turned.chunks[0][offset], at.term, column);
      copy(stage.turned.chunks[0][offset], column, at.term);
      copy(stage.turned.chunks[0][offset + 64], column + 64, at.term);
    };
    if (left_too) {
      cute::SM90_TMA_LOAD_3D::copy(at.left, full, kNormal, &stage.left, at.term, 0, work.row);
    }
    if (!work.alone) {
      return share(at.offset, at.column, [&](void* to, int x, int y) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(at.right, full, kBothBlocks, kNormal, to, x,
                                               work.group, y);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      share(half * kShare, at.column + half * (width - kShare), [&](void* to, int x, int y) {
        cute::SM90_TMA_LOAD_3D::copy(at.right + half, full, kNormal, to, x, work.group, y);
      });
    }
  }

  struct Sums : PlainSums<T> {
    __device__ __forceinline__ void add(const Dense& loop, Stage& stage, int warp, bool first) {
      const auto left = rows_of(stage.left, warp / 4 * 64);
      if (loop.transposed) {
        this->template start<kTerms>(left, rows_of(stage.turned), first);
      } else {
        this->template start<kTerms>(left, columns_of(stage.right), first);
      }
      wait_for<1>();
    }
  };
};

// `left^T right` over the rows that a tile's work names, for one of up to kMost rights. It reads no
// other row.
template <class T, int kMost = 1>
struct OverRows {
  static constexpr int kTerms = 64, kStages = 4, kStride = kTerms, kRegisters = 184;

  struct Stage {
    SharedTile<kTerms, kTileRows> left;
    SharedTile<kTerms, kTileColumns> right;
  };

  CUtensorMap left, rights[kMost];

  // The result is (rows, columns), and those are the lengths of the operands' rows.
  OverRows(const T* data, int64_t rows) : left(map_of(data, rows)) {}
  void set(int number, const T* data, int64_t columns) { rights[number] = map_of(data, columns); }

  static CUtensorMap map_of(const T* data, int64_t length) {
    require(length % 8 == 0, "a product's widths must be multiples of 8");
    require(length <= kMostRows, "a product's sizes must not exceed 2^30");
    return load_map(const_cast<T*>(data), length, 1, kTerms);
  }

  __device__ void prefetch() const { prefetch_maps(left, rights[0]); }

  __device__ __forceinline__ Cursor seek(const Work& work, int) const {
    const int offset = rank_in_pair() * kShare;
    return {&left,
            &rights[kMost > 1 ? work.part : 0],
            work.steps,
            kFar - work.terms,
            work.column + offset,
            offset};
  }

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work,
                                       const Cursor& at) const {
    const int end = work.first_term + work.terms;
#pragma unroll
    for (int i = 0; i < kTileRows; i += 64) {
      cute::SM90_TMA_LOAD_5D::copy(at.left, full, kNormal, stage.left.chunks[i / 64], work.row + i,
                                   0, at.term, end, int{kFar});
    }
#pragma unroll
    for (int i = 0; i < kShare; i += 64) {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(at.right, full, kBothBlocks, kNormal,
                                             stage.right.chunks[0] + at.offset + i, at.column + i,
                                             0, at.term, end, int{kFar});
    }
  }

  struct Sums : PlainSums<T> {
    __device__ __forceinline__ void add(const OverRows&, Stage& stage, int warp, bool first) {
      this->template start<kTerms>(columns_of(stage.left, warp / 4 * 64), columns_of(stage.right),
                                   first);
      wait_for<1>();
    }
  };
};

}  // namespace jaxops::products::sm90
