// Schedules for groups of rows whose sizes are device data. Group g has the rows from bounds[g] up
// to bounds[g + 1]. The bounds start at 0, never fall, and end within the rows.
#pragma once

#include "products/sm90/schedule.cuh"

namespace jaxops::products::sm90 {

constexpr int kMostGroups = 1024;

struct Groups {
  const int* bounds;
  int count;

  // The operand "bounds".
  static Groups read(Call& call) {
    const Buffer bounds = call.input("bounds");
    require(bounds.batch == 1, "a grouped product takes one item");
    require(2 <= bounds.size && bounds.size <= kMostGroups + 1, "there must be 1 to 1024 groups");
    return {data<int>(bounds, bounds.size), int(bounds.size - 1)};
  }

  // Zeroes the rows after the last group. With `order`, it zeroes the rows that those name.
  void clear_rest(cudaStream_t stream, void* array, int64_t rows, int64_t columns,
                  const int* order = nullptr) const;
};

// Each group's rows times its own matrix. A group's tiles start at its first row. The two tiles of
// a pair may be of different groups, so that a group wastes half a tile on average, not one.
struct RowGroups {
  struct alignas(16) Entry {
    int group, row, end;
    int pairs;  // of entries in the list. Only the first says so.
  };

  const Entry* list;
  Rectangle most;

  // Launches the kernel that lists the tiles of rows, in the handler's result "list".
  static RowGroups plan(Call& call, Groups groups, int64_t rows, int64_t columns, int width,
                        int steps);

  __device__ int tiles() const { return __ldg(&list->pairs) * most.across; }
  int most_tiles() const { return most.tiles(); }

  __device__ __forceinline__ Work operator[](int number) const {
    const int down = __ldg(&list->pairs), rank = rank_in_pair();
    if (number >= down * most.across) return {};
    const auto [y, x] = most.place(number, down);
    const int4 own = __ldg(reinterpret_cast<const int4*>(list + kPair * y + rank));
    const int other = __ldg(&list[kPair * y + 1 - rank].group);
    return {own.y, x * most.width, own.z, most.columns, most.steps, own.x, own.x != other};
  }
};

// A whole result for each group, summed over its rows. An empty group takes one step, on zeros.
template <class Loop>
struct TermGroups {
  Groups groups;
  Rectangle each;
  Quotient by_tiles;

  static TermGroups of(Groups groups, int64_t rows, int64_t columns) {
    const auto each = Rectangle::of(rows, columns, kTileColumns, 1);
    require(each.tiles() <= INT32_MAX / 2 / groups.count,
            "the product is too large for one launch");
    return {groups, each, Quotient::by(each.tiles())};
  }

  __host__ __device__ int tiles() const { return groups.count * each.tiles(); }
  int most_tiles() const { return tiles(); }

  __device__ __forceinline__ Work operator[](int number) const {
    if (number >= tiles()) return {};
    const unsigned group = by_tiles(number);
    Work work = each[number - group * each.tiles()];
    work.group = group, work.first_term = __ldg(groups.bounds + group);
    work.terms = __ldg(groups.bounds + group + 1) - work.first_term;
    // The shuffle tells the compiler that the main loop's length is uniform.
    work.steps = __shfl_sync(~0u, max(1, (work.terms + Loop::kTerms - 1) / Loop::kTerms), 0);
    return work;
  }
};

}  // namespace jaxops::products::sm90
