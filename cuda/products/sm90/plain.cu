// Products that are only stored. Unlike cuBLAS's, they keep their speed beside a collective.
#include <vector>

#include "common/numbered.h"
#include "products/sm90/kernel.cuh"

namespace jaxops::products::sm90 {
namespace {

template <class T>
struct StoreParts {
  using Rounded = T;
  static constexpr int kTeam = 32, kRows = 8;

  T* results[kMostParts];

  __device__ __forceinline__ void apply(const auto& band) const {
    Store<T>{results[band.work.part]}.apply(band);
  }
};

// The results "result0" and so on, which have the same rows. One that is float32 comes alone, and
// is added to the operand "total" if that is present.
struct Results {
  std::vector<Buffer> buffers;
  std::vector<int64_t> columns;
  Buffer total;
  int64_t rows;

  Results(Call& call, int64_t count) : total(call.input("total")) {
    require(1 <= count && count <= kMostParts, "there must be 1 to 3 results");
    for (int i = 0; i < count; ++i) {
      buffers.push_back(output(call, "result", i));
      columns.push_back(buffers[i].dim(-1));
      require(buffers[i].batch == 1, "a fused product takes one item");
      require(columns[i] % kPack == 0, "a product's widths must be multiples of 8");
    }
    rows = buffers[0].size / columns[0];
    require(wide() ? count == 1 : !total,
            "only a float32 result takes a total, and it comes alone");
  }

  bool wide() const { return buffers[0].dtype == DType::kF32; }

  template <class T>
  void fill(Call& call, const auto& loop, int steps, int terms = 0) const {
    const auto run = [&](const auto& epilogue) {
      multiply(call.stream(), TileCounter::read(call), loop,
               SideBySide::of(rows, columns, steps, terms), epilogue);
    };
    if constexpr (std::is_same_v<T, bf16>) {
      if (wide()) {
        const int64_t size = buffers[0].size;
        float *const to = data<float>(buffers[0], size), *from = optional_data<float>(total, size);
        if (from && from != to) {
          check(cudaMemcpyAsync(to, from, size * sizeof(float), cudaMemcpyDeviceToDevice,
                                call.stream()));
        }
        return run(SendFloats::to(to, rows, columns[0], from));
      }
    }
    StoreParts<T> store{};
    for (size_t i = 0; i < buffers.size(); ++i) {
      store.results[i] = data<T>(buffers[i], rows * columns[i]);
    }
    run(store);
  }
};

// Either the sum `left0 right0 + left1 right1 + ...`, or `left0` times each right.
void product(Call& call) {
  const int64_t count = call.integer("rights");
  const bool summed = call.integer("summed");
  require(1 <= count && count <= kMostParts, "there must be 1 to 3 products");
  const Results results(call, summed ? 1 : count);
  with_type<bf16, f16>(call.input("left0"), [&]<class T>(T) {
    Dense<T, kMostParts> loop(right_operand(call.integer("transposed")));
    for (int i = 0; i < count; ++i) {
      const Buffer left = input(call, "left", summed ? i : 0), right = input(call, "right", i);
      const int64_t terms = left.dim(-1), columns = results.columns[summed ? 0 : i];
      loop.set(i, results.rows, columns,
               {data<T>(left, results.rows * terms), data<T>(right, terms * columns), terms},
               summed);
    }
    results.fill<T>(call, loop, loop.steps);
  });
}

// `left^T` times each right.
void outer_product(Call& call) {
  const Results results(call, call.integer("rights"));
  const Buffer left = call.input("left");
  const int64_t terms = left.size / results.rows;
  require(terms <= kMostRows, "a product's sizes must not exceed 2^30");
  with_type<bf16, f16>(left, [&]<class T>(T) {
    OverRows<T, kMostParts> loop(data<T>(left, terms * results.rows), results.rows);
    for (int i = 0; const int64_t columns : results.columns) {
      loop.set(i, data<T>(input(call, "right", i), terms * columns), columns);
      ++i;
    }
    results.fill<T>(call, loop, ceil_div(terms, loop.kTerms), terms);
  });
}

JAXOPS_REGISTER(product);
JAXOPS_REGISTER(outer_product);

}  // namespace
}  // namespace jaxops::products::sm90
