// The one place where a score is hidden: by lengths, a window, segments or the mask.
//
// A kernel walks only the tiles in which something may be visible, and works out single scores
// only in those that are partly hidden.
#pragma once

#include "attention/problem.cuh"

namespace jaxops::attention {

// Which of a lane's scores are visible: bit 2 j + c for each of its two rows.
struct Seen {
  uint32_t bits[2];

  template <int kColumns>
  __device__ __forceinline__ void hide_rest(Tile<kColumns>& scores) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int h = i / (kColumns / 4), bit = i % (kColumns / 4);
      float& x = scores(bit / 2, h, bit % 2);
      x = bits[h] >> bit & 1 ? x : -INFINITY;
    }
  }
};

// How many queries or keys of a batch entry count. Kernels read the others as zeros.
__device__ __forceinline__ int length_of(const int32_t* lengths, int batch, int most) {
  return lengths ? min(max(__ldg(lengths + batch), 0), most) : most;
}
__device__ __forceinline__ int query_length(const Problem& p, int batch) {
  return length_of(p.query_lengths, batch, p.query.length);
}
__device__ __forceinline__ int key_length(const Problem& p, int batch) {
  return length_of(p.key_lengths, batch, p.key.length);
}

__device__ __forceinline__ int offset_of(const int32_t* offsets, int batch) {
  return offsets ? __ldg(offsets + batch) : 0;
}

struct Range {
  int begin, end;
};

// For one batch entry. Rows are queries and columns keys, or with kByKey the reverse.
template <bool kByKey>
class Visibility {
 public:
  __device__ __forceinline__ Visibility(const Problem& p, int batch) : p_(p), batch_(batch) {
    int left = p.left, right = p.right;
    if (p.window_moves()) {
      if (p.windows) {
        const int32_t* window = p.windows + 2 * p.item_batch.div(batch);
        left = min(left, __ldg(window)), right = min(right, __ldg(window + 1));
      }
      const int64_t ahead =
          int64_t{offset_of(p.query_offsets, batch)} - offset_of(p.key_offsets, batch);
      left = moved(left, -ahead, p.key.length, p.query.length);
      right = moved(right, ahead, p.query.length, p.key.length);
    }
    orient(query_length(p, batch), key_length(p, batch), left, right);
  }

  // The columns that the lengths and the window leave to `count` rows.
  __device__ __forceinline__ Range reach(int row, int count) const {
    const int last = min(row + count, rows_) - 1;
    const int begin = max(row - before_, 0), end = min(last + after_ + 1, columns_);
    return last < row || end <= begin ? Range{0, 0} : Range{begin, end};
  }

  // Whether a tile within reach may show scores, and whether it may hide some.
  template <int kRows, int kColumns>
  __device__ __forceinline__ int classify(int head, int row, int column) const {
    constexpr int kCell = Survey::kCell, kBoth = Survey::kShows | Survey::kHides;
    const Survey& s = p_.survey;
    const bool whole = row + kRows <= rows_ && column + kColumns <= columns_ &&
                       column >= row + kRows - 1 - before_ && column + kColumns - 1 <= row + after_;
    int kind = whole ? Survey::kShows : kBoth;
    const auto combine = [&](auto kind_of_cell) {
      int found = 0;
#pragma unroll
      for (int r = 0; r < kRows; r += kCell) {
#pragma unroll
        for (int c = 0; c < kColumns; c += kCell) {
          found |= kind_of_cell(unsigned(row + r) / kCell, unsigned(column + c) / kCell);
        }
      }
      kind = (kind & found & Survey::kShows) | ((kind | found) & Survey::kHides);
    };
    if (p_.mask.data) {
      const unsigned down = s.mask_rows / kCell, across = s.mask_columns / kCell;
      const uint8_t* cells = s.mask_cells + p_.plane(p_.mask, batch_, head) * down * across;
      combine([&](unsigned r, unsigned c) {
        return __ldg(cells + uint64_t{min(r, down - 1)} * across + min(c, across - 1));
      });
    }
    if (p_.query_segments) {
      const auto ids = [&](const Survey::Ids* all, int length, unsigned cell) {
        return all[int64_t{batch_} * (padded(length) / kCell) + cell];
      };
      combine([&](unsigned r, unsigned c) {
        const Survey::Ids a = ids(s.query_ids, p_.query.length, kByKey ? c : r);
        const Survey::Ids b = ids(s.key_ids, p_.key.length, kByKey ? r : c);
        if (a.most < b.least || b.most < a.least || !(a.residues & b.residues)) {
          return int{Survey::kHides};
        }
        return a.least == b.most && a.most == b.least ? Survey::kShows : kBoth;
      });
    }
    return kind;
  }

  // For a warp's 16 rows of a tile. The commonest call, a causal one, has a shorter way.
  template <int kColumns>
  __device__ __forceinline__ static Seen of_tile(const Problem& p, int batch, int head, int row,
                                                 int column) {
    if (!p.has_only_fixed_window) return Visibility(p, batch).tile<kColumns>(head, row, column);
    Seen seen{{~0u, ~0u}};
    Visibility(p, batch, p.query.length, p.key.length, p.left, p.right)
        .keep_within_limits(seen, row, column);
    return seen;
  }

  // For a single score, from the arrays as they were given.
  __device__ __forceinline__ bool score(int head, int query, int key) const {
    static_assert(!kByKey);
    if (query >= rows_ || key >= columns_ || key < query - before_ || key > query + after_) {
      return false;
    }
    bool visible = true;
    if (p_.mask.data) visible = __ldg(p_.element<uint8_t>(p_.mask, batch_, head, query, key));
    if (p_.query_segments) visible &= segment<false>(query) == segment<true>(key);
    return visible;
  }

 private:
  __device__ Visibility(const Problem& p, int batch, int queries, int keys, int left, int right)
      : p_(p), batch_(batch) {
    orient(queries, keys, left, right);
  }

  __device__ __forceinline__ void orient(int queries, int keys, int left, int right) {
    rows_ = kByKey ? keys : queries, columns_ = kByKey ? queries : keys;
    before_ = kByKey ? right : left, after_ = kByKey ? left : right;
  }

  template <int kColumns>
  __device__ __forceinline__ Seen tile(int head, int row, int column) const {
    Seen seen{{~0u, ~0u}};
    if (p_.mask.data) {
      const Survey& s = p_.survey;
      const int groups = s.mask_columns / 128;
      const int64_t group =
          p_.plane(p_.mask, batch_, head) * groups + min(column / 128, groups - 1);
      const uint32_t* bits = s.mask_bits + (group * s.mask_rows + min(row, s.mask_rows - 16)) * 4;
      const int shift = kColumns < 128 ? column % 128 / 4 : 0;
      seen = {{__ldg(bits + lane()) >> shift, __ldg(bits + 32 + lane()) >> shift}};
    }
    if (p_.query_segments) keep_own_segments<kColumns>(seen, row, column);
    keep_within_limits(seen, row, column);
    return seen;
  }

  __device__ __forceinline__ void keep_within_limits(Seen& seen, int row, int column) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int r = row + lane_row() + 8 * h, first = column + lane_column();
      const int end = r < rows_ ? min(r + after_ + 1, columns_) : 0;
      seen.bits[h] &= bits_before(end - first) & ~bits_before(r - before_ - first);
    }
  }

  __device__ static int moved(int reach, int64_t by, int least, int most) {
    return reach == kOpen ? most : min(max(reach + by, int64_t{-least}), int64_t{most});
  }

  // The bits of a lane's elements that lie less than `distance` columns after its first.
  __device__ static uint32_t bits_before(int distance) {
    const unsigned n = max(distance, 0);
    return __funnelshift_lc(~0u, 0, n / 8 * 2 + min(n % 8, 2u));
  }

  template <bool kOfKey>
  __device__ __forceinline__ int segment(int position) const {
    const int length = kOfKey ? p_.key.length : p_.query.length;
    const int32_t* ids = kOfKey ? p_.key_segments : p_.query_segments;
    return __ldg(ids + int64_t{batch_} * length + min(position, length - 1));
  }

  // Takes the ids among the rows one by one: there are seldom more than two. The lanes hold the
  // columns' ids in such an order that ballot i gives the bits of the lanes with lane % 4 == i.
  template <int kColumns>
  __device__ __forceinline__ void keep_own_segments(Seen& seen, int row, int column) const {
    const int first = column + min(lane() / 2 * 8, kColumns - 8) + lane() % 2;
    const int theirs[4] = {segment<!kByKey>(first), segment<!kByKey>(first + 2),
                           segment<!kByKey>(first + 4), segment<!kByKey>(first + 6)};
    const int own = segment<kByKey>(row + lane() % 16);
#pragma unroll 1
    for (uint32_t left = 0xFFFF; left;) {
      const int id = __shfl_sync(~0u, own, __ffs(left) - 1);
      const uint32_t rows = __ballot_sync(~0u, own == id);
      uint32_t same = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t found = __ballot_sync(~0u, theirs[i] == id);
        if (lane() % 4 == i) same = found;
      }
      if (rows >> lane_row() & 1) seen.bits[0] &= same;
      if (rows >> lane_row() & 256) seen.bits[1] &= same;
      left &= ~rows;
    }
  }

  const Problem& p_;
  int batch_, rows_, columns_;
  int before_, after_;  // row r sees the columns from r - before_ to r + after_
};

// A tile on a walk, in one word.
struct Step {
  static constexpr int kPartial = 1, kLast = 2;
  int word;

  __device__ int start() const { return word & ~(kPartial | kLast); }
  __device__ bool partial() const { return word & kPartial; }
  __device__ bool last() const { return word & kLast; }
};

// The tiles of columns that kRows rows must visit. A whole warp walks, and classes 32 tiles at a
// time. Rows that see nothing get one tile, wholly hidden, which spares the pipelines a special
// case.
template <bool kByKey, int kRows, int kColumns>
class Walk {
 public:
  __device__ __forceinline__ Walk(const Problem& p, int batch, int head, int row) {
    const Visibility<kByKey> visibility(p, batch);
    const Range range = visibility.reach(row, kRows);
    first_ = (range.begin & -kColumns) - kStride, end_ = range.end;
    look_ahead(visibility, head, row);
    if (!shown_) first_ = end_ = 0, shown_ = partial_ = 1;
  }

  // Takes the constructor's arguments again, which spares the registers to hold them.
  __device__ __forceinline__ Step next(const Problem& p, int batch, int head, int row) {
    const int i = __ffs(shown_) - 1;
    const int word = first_ + i * kColumns + (partial_ >> i & Step::kPartial);
    shown_ &= shown_ - 1;
    if (!shown_ && first_ + kStride < end_) look_ahead({p, batch}, head, row);
    return {shown_ ? word : word | Step::kLast};
  }

 private:
  static constexpr int kStride = 32 * kColumns;

  __device__ __forceinline__ void look_ahead(const Visibility<kByKey>& visibility, int head,
                                             int row) {
#pragma unroll 1
    while (!shown_ && first_ + kStride < end_) {
      first_ += kStride;
      const int column = first_ + lane() * kColumns;
      const int kind = visibility.template classify<kRows, kColumns>(
          head, row, min(column, (end_ - 1) & -kColumns));
      shown_ = __ballot_sync(~0u, column < end_ && kind & Survey::kShows);
      partial_ = __ballot_sync(~0u, kind & Survey::kHides);
    }
  }

  int first_, end_;
  uint32_t shown_ = 0, partial_ = 0;  // a bit for each tile from `first_` on
};

}  // namespace jaxops::attention
