// The sparsifying ops whose result is dense.
#include "common/elementwise.cuh"
#include "sparsify/magnitude.cuh"

namespace jaxops::sparsify {
namespace {

template <class T>
struct ZeroBelow {
  const int32_t* bounds;
  const T* x;
  T* y;

  __device__ Pack<T> load(auto site) const { return site.load(x); }
  __device__ uint32_t prepare(int64_t item) const { return bounds[item]; }
  __device__ void apply(uint32_t bound, auto site, const Pack<T>& in) const {
    site.store(y, make_pack([&](int i) { return magnitude(in[i]) >= bound ? in[i] : T{}; }));
  }
};

// Adds one row of each item's entries. Indices within a row are distinct, and a launch for each
// row fixes the order of the sums.
template <class T>
__global__ void scatter_row(const T* values, const int32_t* indices, T* dense, int64_t items,
                            int64_t rows, int64_t slots, int64_t size, int64_t row) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, item = thread / slots;
  if (item >= items) return;
  const int64_t entry = (item * rows + row) * slots + thread % slots, index = indices[entry];
  if (index < 0 || index >= size) return;
  T& target = dense[item * size + index];
  target = row == 0 ? values[entry] : T(float(target) + float(values[entry]));
}

void sparsify_zero_below(Call& call) {
  const Buffer x = call.input("x"), y = call.output("y");
  const int32_t* bounds = data<int32_t>(call.input("bound"), 1);
  with_float_type(x, [&]<class T>(T) {
    const ZeroBelow<T> op{bounds, data<T>(x, x.size), data<T>(y, x.size)};
    map<sizeof(float) / sizeof(T)>(call, x, op);
  });
}

void sparsify_scatter(Call& call) {
  const Buffer values = call.input("values"), dense = call.output("dense");
  const int32_t* indices = data<int32_t>(call.input("indices"), values.size);
  const int64_t slots = values.dim(-1), rows = values.size / slots;
  const int64_t blocks = ceil_div(values.batch * slots, kThreads);
  require(blocks <= INT32_MAX, "values has too many elements");
  with_float_type(values, [&]<class T>(T) {
    T* out = data<T>(dense, dense.size);
    check(cudaMemsetAsync(out, 0, dense.batch * dense.size * sizeof(T), call.stream()));
    for (int64_t row = 0; row < rows; ++row) {
      scatter_row<<<blocks, kThreads, 0, call.stream()>>>(
          data<T>(values, values.size), indices, out, values.batch, rows, slots, dense.size, row);
    }
  });
}

JAXOPS_REGISTER(sparsify_zero_below);
JAXOPS_REGISTER(sparsify_scatter);

}  // namespace
}  // namespace jaxops::sparsify
