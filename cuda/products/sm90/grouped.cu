// Grouped products with no more than a store for their epilogue: `ragged_dot` and its gradients.
#include "products/sm90/groups.cuh"
#include "products/sm90/kernel.cuh"

namespace jaxops::products::sm90 {
namespace {

// Each group's rows of `left0 right0 + left1 right1`, of which the second product is optional.
void grouped_product(Call& call) {
  const Buffer lefts[] = {call.input("left0"), call.input("left1")};
  const Buffer rights[] = {call.input("right0"), call.input("right1")};
  const Buffer sum = call.output("sum");
  const Groups groups = Groups::read(call);
  const int64_t columns = sum.dim(-1), rows = sum.size / columns;
  require(columns % kPack == 0, "a product's widths must be multiples of 8");
  Dense<bf16, 2> loop(right_operand(call.integer("transposed")));
  for (int i = 0; i < 2 && lefts[i]; ++i) {
    const int64_t terms = lefts[i].dim(-1);
    loop.set(i, rows, columns,
             {data<bf16>(lefts[i], rows * terms),
              data<bf16>(rights[i], groups.count * columns * terms), terms, nullptr, groups.count});
  }
  bf16* const result = data<bf16>(sum, sum.size);
  if (call.integer("clears")) groups.clear_rest(call.stream(), result, rows, columns);
  multiply(call.stream(), TileCounter::read(call), loop,
           RowGroups::plan(call, groups, rows, columns, loop.width, loop.steps),
           Store<bf16>{result});
}

// `left^T right` over each group's rows.
void grouped_outer_product(Call& call) {
  const Buffer left = call.input("left"), right = call.input("right");
  const Groups groups = Groups::read(call);
  const int64_t rows = left.dim(-1), columns = right.dim(-1), terms = left.size / rows;
  require(terms <= kMostRows, "a product's sizes must not exceed 2^30");
  using Loop = OverRows<bf16>;
  Loop loop(data<bf16>(left, left.size), rows);
  loop.set(0, data<bf16>(right, terms * columns), columns);
  const Store<bf16> store{data<bf16>(call.output("sums"), groups.count * rows * columns),
                          rows * columns};
  multiply(call.stream(), TileCounter::read(call), loop,
           TermGroups<Loop>::of(groups, rows, columns), store);
}

JAXOPS_REGISTER(grouped_product);
JAXOPS_REGISTER(grouped_outer_product);

}  // namespace
}  // namespace jaxops::products::sm90
