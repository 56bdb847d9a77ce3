// Products of e4m3 codes, divided by the factors of their rows and columns.
#include "common/fast_math.cuh"
#include "common/numbered.h"
#include "products/sm90/fp8_loop.cuh"
#include "products/sm90/groups.cuh"
#include "products/sm90/kernel.cuh"

namespace jaxops::products::sm90 {
namespace {

// Results that lie side by side. Each has a matrix for each slice of the terms. The slices are
// equal, or else lie between `bounds`, which are multiples of a step.
struct Slices {
  SideBySide parts;
  int count;
  const int* bounds;
  Quotient by_tiles, by_count;

  __host__ __device__ int tiles() const { return count * parts.tiles(); }
  int most_tiles() const { return tiles(); }

  __device__ __forceinline__ Work operator[](int number) const {
    if (number >= tiles()) return {};
    const unsigned slice = by_tiles(number);
    Work work = parts[number - slice * parts.tiles()];
    const auto bound = [&](unsigned at) {
      return bounds ? __ldg(bounds + at) / Coded::kTerms : int(by_count(at * parts.all.steps));
    };
    // The shuffles tell the compiler that the main loop is uniform.
    const int first = __shfl_sync(~0u, bound(slice), 0);
    const int steps = __shfl_sync(~0u, bound(slice + 1), 0) - first;
    // An empty slice takes one step past the end, on zeros.
    work.group = slice, work.first_term = (steps ? first : parts.all.steps) * Coded::kTerms;
    work.terms = steps * Coded::kTerms, work.steps = max(steps, 1);
    return work;
  }
};

template <bool kSliced>
struct Unscale {
  using Rounded = bf16;
  static constexpr int kTeam = 32, kRows = 2;

  const float* row_factors;
  const float* column_factors[kMostParts];
  bf16* results[kMostParts];
  bool grouped;  // whether each group has factors of its own

  __device__ __forceinline__ void apply(const auto& band) const {
    const Work& work = band.work;
    const int64_t group = grouped ? work.group : 0, slice = kSliced ? work.group : 0;
    const bool empty = kSliced && work.terms == 0;  // and then its factors hold anything
    const auto inverse = [&](float factor) { return empty ? 0.0f : fast_reciprocal(factor); };
    const float* rows = row_factors + (kSliced ? group * work.rows : 0);
    const auto by_row = band.by_row([&](int row) { return inverse(rows[row]); });
    const Pack<float> factors = band.by_column(column_factors[work.part] + group * work.columns);
    const Pack<float> by_column = make_pack([&](int i) { return inverse(factors[i]); });
    bf16* const result = results[work.part] + slice * work.rows * work.columns;
    band.each_row([&](const auto& row) {
      const Pack<float> sums = row.sums();
      const float scale = row[by_row];
      row.store(result, make_pack([&](int i) { return sums[i] * scale * by_column[i]; }));
    });
  }
};

// The operands "left0" and "right0", and so on. There are as many lefts as rights, whose products
// are summed, or one left and a result for each right.
template <bool kSliced>
struct Operands {
  Coded loop;
  Unscale<kSliced> epilogue;
  int64_t rows, columns[kMostParts];
  int results = 0, steps = 0;

  Operands(Call& call, int64_t slices, int64_t groups) {
    const int64_t count = call.integer("rights"), matrices = kSliced ? 1 : groups;
    const bool summed = call.integer("summed");
    require(1 <= count && count <= kMostParts, "there must be 1 to 3 products");

    for (int i = 0; i < count; ++i) {
      const Buffer left = input(call, "left", summed ? i : 0);
      const Buffer right = input(call, "right", i);
      require(left.batch == 1, "a fused product takes one item");
      const int64_t terms = left.dim(-1), width = right.dim(-2);
      if (i == 0) rows = left.size / terms;
      require(width % kPack == 0 && (!summed || i == 0 || width == columns[0]),
              "the products' widths do not fit");
      loop.set(i, left.checked(DType::kF8E4M3, rows * terms),
               right.checked(DType::kF8E4M3, matrices * width * terms), matrices, rows, width,
               terms);
      if (summed) loop.summands.starts[i] = steps;
      if (summed || i == 0) steps += ceil_div(terms, Coded::kTerms);
      if (summed && i > 0) continue;
      columns[results++] = width;
      epilogue.column_factors[i] = data<float>(input(call, "factors", i), groups * width);
      epilogue.results[i] = data<bf16>(output(call, "result", i), slices * rows * width);
    }
    epilogue.row_factors = data<float>(call.input("row_factors"), (kSliced ? groups : 1) * rows);
    epilogue.grouped = groups > 1;
  }
};

void fp8_product(Call& call) {
  const int64_t count = call.integer("slices");
  const int* bounds = optional_data<int>(call.input("bounds"), count + 1);
  const Operands<true> in(call, count, bounds ? count : 1);
  const auto parts = SideBySide::of(in.rows, {in.columns, size_t(in.results)}, in.steps);
  require(count >= 1 && in.steps <= kMostRows / Coded::kTerms &&
              count * (bounds ? 0 : in.steps) <= INT32_MAX &&
              count * parts.tiles() <= INT32_MAX / 2,
          "the product is too large for one launch");
  const Slices slices{parts, int(count), bounds, Quotient::by(parts.tiles()), Quotient::by(count)};
  multiply(call.stream(), TileCounter::read(call), in.loop, slices, in.epilogue);
}

// Each group's rows times its own matrices.
void fp8_grouped_product(Call& call) {
  const Groups groups = Groups::read(call);
  const Operands<false> in(call, 1, groups.count);
  require(in.results == 1, "a grouped product has one result");
  multiply(call.stream(), TileCounter::read(call), in.loop,
           RowGroups::plan(call, groups, in.rows, in.columns[0], kTileColumns, in.steps),
           in.epilogue);
}

JAXOPS_REGISTER(fp8_product);
JAXOPS_REGISTER(fp8_grouped_product);

}  // namespace
}  // namespace jaxops::products::sm90
