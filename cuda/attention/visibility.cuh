// Which scores count: lengths, the causal mask, windows and segments.
#pragma once

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

namespace jaxops::attention {

struct Range {
  int begin, end;
};

// Rows are queries and columns keys in the forward pass, and the reverse in the backward pass.
struct Visibility {
  int rows, columns;
  int before, after;  // row r sees the columns from r - before to r + after
  const int32_t *row_segments, *column_segments;

  __device__ static Visibility by_query(const Problem& p, int batch) {
    const auto length = [&](const int32_t* lengths, int most) {
      return lengths ? min(max(__ldg(lengths + batch), 0), most) : most;
    };
    const auto row = [&](const int32_t* ids, int64_t size) {
      return ids ? ids + batch * size : nullptr;
    };
    return {length(p.query_lengths, p.queries), length(p.key_lengths, p.keys), p.left, p.right,
            row(p.query_segments, p.queries),   row(p.key_segments, p.keys)};
  }

  __device__ static Visibility by_key(const Problem& p, int batch) {
    const Visibility v = by_query(p, batch);
    return {v.columns, v.rows, v.after, v.before, v.column_segments, v.row_segments};
  }

  // The starts of the column tiles that kRows rows can see. Rows that see nothing get one tile,
  // wholly hidden, which spares the pipelines a special case.
  template <int kRows, int kColumns>
  __device__ Range tiles(int row) const {
    const int last = min(row + kRows, rows) - 1;
    const int begin = max(row - before, 0), end = min(last + after + 1, columns);
    return last < row || end <= begin ? Range{0, 1} : Range{begin & -kColumns, end};
  }

  // Sets the hidden scores of a warp's tile to -inf. Few tiles have any, so the code is kept short:
  // it sits in the middle of the kernels' loops.
  template <int kColumns>
  __device__ __forceinline__ void apply(Tile<kColumns>& scores, int row, int column) const {
    const bool whole = row + 16 <= rows && column + kColumns <= columns &&
                       column >= row + 15 - before && column + kColumns - 1 <= row + after;
    if (whole && !row_segments) return;
    uint32_t seen[2];  // bit 2 j + c for each of the lane's rows
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int r = row + lane_row() + 8 * h, first = column + lane_column();
      const int end = r < rows ? min(r + after + 1, columns) : 0;
      seen[h] = bits_before(end - first) & ~bits_before(r - before - first);
    }
    if (row_segments) hide_other_segments<kColumns>(seen, row, column);
    scores.each(
        [&](float& x, int j, int h, int c) { x = seen[h] >> (2 * j + c) & 1 ? x : -INFINITY; });
  }

 private:
  // The bits of a lane's elements that lie less than `distance` columns after its first.
  __device__ static uint32_t bits_before(int distance) {
    const unsigned n = max(distance, 0);
    return __funnelshift_lc(~0u, 0, n / 8 * 2 + min(n % 8, 2u));
  }

  template <int kColumns>
  __device__ __forceinline__ void hide_other_segments(uint32_t (&seen)[2], int row,
                                                      int column) const {
    const auto id = [](const int32_t* ids, int i, int size) {
      return __ldg(ids + max(min(i, size - 1), 0));
    };
    const int own[2] = {id(row_segments, row + lane_row(), rows),
                        id(row_segments, row + lane_row() + 8, rows)};
    // Mostly the rows are of one segment, and the columns all inside it or all outside.
    const int common = __shfl_sync(~0u, own[0], 0);
    bool inside = own[0] == common && own[1] == common, outside = inside;
#pragma unroll
    for (int i = 0; i < kColumns; i += 32) {
      const bool same = id(column_segments, column + i + lane(), columns) == common;
      inside &= same, outside &= !same;
    }
    if (__all_sync(~0u, inside)) return;
    if (__all_sync(~0u, outside)) {
      seen[0] = seen[1] = 0;
      return;
    }
#pragma unroll 2
    for (int bit = 0; bit < kColumns / 4; ++bit) {
      const int other =
          id(column_segments, column + lane_column() + bit / 2 * 8 + bit % 2, columns);
      seen[0] &= ~(uint32_t{other != own[0]} << bit),
          seen[1] &= ~(uint32_t{other != own[1]} << bit);
    }
  }
};

}  // namespace jaxops::attention
