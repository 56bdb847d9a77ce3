// How a product's operands arrive and are multiplied.
#pragma once

#include "products/sm90/schedule.cuh"
#include "tiles/wgmma.cuh"

namespace jaxops::products::sm90 {

constexpr int kShare = kTileColumns / kPair;  // of the right operand, which a block loads for both
constexpr uint16_t kBothBlocks = 0b11;
constexpr auto kNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// A main loop owns the operands' types and layouts. A step brings one Stage, and adds it to the
// Sums that a warp keeps in registers. One whose instructions round those coarsely has a Carry as
// well.
template <class L>
concept MainLoop = requires(const L loop, L::Stage stage, L::Sums sums, Work work, uint64_t* full) {
  { L::kStages } -> std::convertible_to<int>;
  loop.prefetch();
  loop.load(stage, full, work, 0);  // by a whole warp; `full` expects all of the stage's bytes
  sums.add(loop, stage, 0, true);   // returns when the stage before this one has been read
  { sums.tile } -> std::same_as<Tile<kTileColumns>&>;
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

// The sum of up to kMost products of 16-bit matrices. The right operands' layout is left to run
// time, where it costs a uniform branch for each step.
template <class T, int kMost = 1>
struct Dense {
  static constexpr int kTerms = 64, kStages = 4;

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
  int starts[kMost];  // the first step of each product
  int steps;
  int width;  // the columns of the result that a tile covers
  bool transposed;

  static Dense of(int64_t rows, int64_t columns, std::span<const Factors<T>> products,
                  Right right) {
    require(products.size() >= 1 && products.size() <= kMost, "there are too many products");
    Dense loop{.width = products[0].second ? kShare : kTileColumns,
               .transposed = right == Right::kColumnsByTerms};
    std::fill_n(loop.starts, kMost, INT32_MAX);
    for (int i = 0; const auto& [left, first, terms, second, groups] : products) {
      loop.maps[i].left = matrix_map(left, 1, rows, terms, kTileRows);
      for (int half = 0; half < 2; ++half) {
        const T* own = half && second ? second : first;
        loop.maps[i].right[half] = loop.transposed
                                       ? matrix_map(own, groups, columns, terms, kShare)
                                       : matrix_map(own, groups, terms, columns, kTerms);
      }
      loop.starts[i++] = loop.steps;
      loop.steps += ceil_div(terms, kTerms);
    }
    return loop;
  }
  static Dense of(int64_t rows, int64_t columns, const Factors<T>& product, Right right) {
    return of(rows, columns, {&product, 1}, right);
  }

  __device__ void prefetch() const { prefetch_maps(maps[0].left, maps[0].right[rank_in_pair()]); }

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work, int step,
                                       bool left_too = true) const {
    int which = 0;
#pragma unroll
    for (int i = 1; i < kMost; ++i) which += step >= starts[i];
    const int term = (kMost > 1 ? step - starts[which] : step) * kTerms;
    // Hands `copy(map, to, x, y)` the boxes of one half of the right operand.
    const auto share = [&](int half, auto copy) {
      const int offset = half * kShare, column = work.column + half * (width - kShare);
      const CUtensorMap* map = &maps[which].right[half];
      if (transposed) return copy(map, stage.turned.chunks[0][offset], term, column);
      copy(map, stage.turned.chunks[0][offset], column, term);
      copy(map, stage.turned.chunks[0][offset + 64], column + 64, term);
    };
    if (!cute::elect_one_sync()) return;
    if (left_too) {
      cute::SM90_TMA_LOAD_3D::copy(&maps[which].left, full, kNormal, &stage.left, term, 0,
                                   work.row);
    }
    if (!work.alone) {
      return share(rank_in_pair(), [&](auto* map, void* to, int x, int y) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, full, kBothBlocks, kNormal, to, x, work.group,
                                               y);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      share(half, [&](auto* map, void* to, int x, int y) {
        cute::SM90_TMA_LOAD_3D::copy(map, full, kNormal, to, x, work.group, y);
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

// `left^T right` over the rows that a tile's work names. It reads no other row.
template <class T>
struct OverRows {
  static constexpr int kTerms = 64, kStages = 4;

  struct Stage {
    SharedTile<kTerms, kTileRows> left;
    SharedTile<kTerms, kTileColumns> right;
  };

  CUtensorMap left, right;

  // The result is (rows, columns), and those are the lengths of the operands' rows.
  static OverRows of(const T* left, const T* right, int64_t rows, int64_t columns) {
    require(rows % 8 == 0 && columns % 8 == 0, "a product's widths must be multiples of 8");
    require(std::max(rows, columns) <= kMostRows, "a product's sizes must not exceed 2^30");
    return {load_map(const_cast<T*>(left), rows, 1, kTerms),
            load_map(const_cast<T*>(right), columns, 1, kTerms)};
  }

  __device__ void prefetch() const { prefetch_maps(left, right); }

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work,
                                       int step) const {
    const int from = kFar - work.terms + step * kTerms, end = work.first_term + work.terms;
    const int own = rank_in_pair() * kShare;
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int i = 0; i < kTileRows; i += 64) {
      cute::SM90_TMA_LOAD_5D::copy(&left, full, kNormal, stage.left.chunks[i / 64], work.row + i, 0,
                                   from, end, int{kFar});
    }
#pragma unroll
    for (int i = 0; i < kShare; i += 64) {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&right, full, kBothBlocks, kNormal,
                                             stage.right.chunks[(own + i) / 64],
                                             work.column + own + i, 0, from, end, int{kFar});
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
