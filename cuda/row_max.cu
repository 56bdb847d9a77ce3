// The largest element of each row.
#include <cmath>

#include "common/rowwise.cuh"

namespace jaxops {
namespace {

template <class T>
struct RowMax {
  const T* x;
  T* y;

  struct State {
    float largest = -INFINITY;
  };

  __device__ bool prepare(int64_t) const { return false; }
  __device__ bool skips(bool) const { return false; }
  __device__ rowwise::Words<T> load(bool, auto site) const { return site.load(x); }
  __device__ void add(State& state, auto site, const rowwise::Words<T>& loaded) const {
    const Pack<float> values = loaded.floats();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (site.has(i)) state = merge(state, {values[i]});
    }
  }
  // Unlike fmaxf, this instruction passes a NaN on.
  __device__ State merge(State a, State b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a.largest) : "f"(b.largest));
    return a;
  }
  __device__ void finish(bool, int64_t row, State state) const { y[row] = T(state.largest); }
};

void row_max(Call& call) {
  const Buffer x = call.input("x"), y = call.output("y");
  const auto rows = rowwise::Rows::of(x);
  with_float_type(x, [&]<class T>(T) {
    const RowMax<T> op{data<T>(x, x.size), data<T>(y, x.size / rows.width)};
    rowwise::fold_rows<4>(call, rows, op);
  });
}

JAXOPS_REGISTER(row_max);

}  // namespace
}  // namespace jaxops
