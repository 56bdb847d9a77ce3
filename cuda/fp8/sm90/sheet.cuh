// What the casts work on. A source makes values, and never stores them. It is a struct with:
//
//   kPlanes               how many values it makes for each element
//   line(spot)                  loads what is the same along a row
//   load(spot)                  issues the loads of one pack, and returns them unconverted
//   values(loaded, line, spot)  returns a `Values<kPlanes>`, which is zero if the pack does not
//   exist
#pragma once

#include <array>

#include "common/clear.h"
#include "common/numbered.h"
#include "fp8/sm90/codes.cuh"

namespace jaxops::fp8 {

constexpr int kMostPlanes = 3;
constexpr int kTileRows = 128;  // Sorted rows are padded, so that so many have one group.

// The array of `element(0)` and so on. A thread finds all its spots before it loads from one, since
// its wait for a spot would also be one for the loads before.
template <int kCount>
__device__ __forceinline__ auto each(auto element) {
  std::array<decltype(element(0)), kCount> all;
#pragma unroll
  for (int i = 0; i < kCount; ++i) all[i] = element(i);
  return all;
}

// Where a pack lies.
struct Spot {
  int row;  // counted through all matrices
  int column, width;
  int part;   // which of several arrays that lie side by side
  int group;  // its matrix, or the expert of its row
  int own;    // its row before sorting, or -1 if it does not exist

  __device__ bool exists() const { return own >= 0; }
  __device__ uint64_t in(unsigned row) const {
    return uint64_t{row} * unsigned(width) + unsigned(column);
  }
};

template <int kPlanes>
struct Values {
  Pack<float> planes[kPlanes];
  float scale = 1.0f;  // of all the planes, which the casts fold into the row's other factors
  float share;         // of a sum along the row, if the source has one
};

// The rows of a stack of matrices, or of one matrix whose rows are sorted into groups.
struct Sheet {
  int matrices, rows, groups;
  const int* order;        // each sorted row's token or choice, or -1 for padding
  const int* tile_groups;  // of each 128 sorted rows, or -1 after the last group

  static Sheet read(Call& call) {
    const Buffer order = call.input("order");
    const int64_t matrices = call.integer("matrices"), rows = call.integer("rows");
    require(order.batch == 1, "a cast takes one item");
    require(matrices * rows <= 1 << 30, "a cast takes at most 2^30 rows");
    return {int(matrices), int(rows), int(order ? call.integer("groups") : matrices),
            optional_data<int>(order, rows),
            optional_data<int>(call.input("tile_groups"), ceil_div(rows, kTileRows))};
  }

  __host__ __device__ int64_t all_rows() const { return int64_t{matrices} * rows; }

  __device__ int group_of(int matrix, int row) const {
    return order ? __ldg(tile_groups + row / kTileRows) : matrix;
  }

  __device__ __forceinline__ Spot spot(int matrix, int row, int column, int width, int part,
                                       int group) const {
    const int whole = matrix * rows + row;
    int own = row < rows && column < width ? whole : -1;
    if (order) own = own < 0 ? own : __ldg(order + row);
    return {whole, column, width, part, group, own};
  }
};

inline int width_of(const Buffer& array) {
  const int64_t width = array.dim(-1);
  require(width % 16 == 0 && width <= 1 << 23, "fp8 needs widths that are multiples of 16");
  return width;
}

}  // namespace jaxops::fp8
