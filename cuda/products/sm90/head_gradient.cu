// What the head's gradients need before and after the products with the stored exponentials.
// jaxops/_ops/linear_cross_entropy/sm90.py has the rest.
#include "common/rowwise.cuh"

namespace jaxops::products::sm90 {
namespace {

using rowwise::Words;

// Makes each row of exponentials a multiple of the gradient of its logits.
struct Rows {
  int columns;
  const int* labels;
  const float* entries;  // what replaces the label's exponential
  const float* scales;   // of the others: 1 in all but extreme rows, and 0 clears even a NaN
  const bf16* from;
  bf16* to;  // may be `from`
};

constexpr int kRowThreads = 128;

__global__ void __launch_bounds__(kRowThreads) row_kernel(Rows r) {
  const int row = blockIdx.x, label = r.labels[row];
  const int64_t start = int64_t{row} * r.columns;
  const float scale = r.scales[row], entry = r.entries[row];
  if (scale != 1.0f || r.from != r.to) {
#pragma unroll 4
    for (int column = threadIdx.x * kPack; column < r.columns; column += kRowThreads * kPack) {
      const Pack<float> terms = convert<float>(load_aligned(r.from + start + column));
      const auto scaled = make_pack([&](int i) { return scale == 0.0f ? 0.0f : scale * terms[i]; });
      store_global(r.to + start + column, convert<bf16>(scaled));
    }
    __syncthreads();
  }
  if (threadIdx.x == 0 && unsigned(label) < r.columns) r.to[start + label] = bf16(entry);
}

void head_gradient_rows(Call& call) {
  const Buffer values = call.input("values"), mended = call.output("mended");
  const int64_t rows = values.dim(0), columns = values.dim(1);
  require(values.batch == 1, "a fused product takes one item");
  require(columns % kPack == 0, "the classes must be padded to a multiple of 8");
  require(std::max(rows, columns) <= 1 << 30, "the sizes must not exceed 2^30");
  row_kernel<<<rows, kRowThreads, 0, call.stream()>>>(
      {int(columns), data<int>(call.input("labels"), rows),
       data<float>(call.input("entries"), rows), data<float>(call.input("scales"), rows),
       data<bf16>(values, rows * columns), data<bf16>(mended, rows * columns)});
}

// The kernel's gradient got `entry * rounded(factor * x)` from each row, at its label.
struct Residuals {
  int rows, width, classes;
  const int* labels;    // sorted
  const int* order;     // the row of each
  const float2* terms;  // by row: the entry and the factor
  const bf16* x;
  float* gradient;  // (classes, width)
};

// One block takes all the rows that have one label, so that their sum has a fixed order.
// threadIdx.x is a pack of the width, and threadIdx.y shares out the rows of a frequent label.
constexpr int kResidualPacks = 32, kResidualRows = 4, kRowsInFlight = 8;

__global__ void __launch_bounds__(kResidualPacks* kResidualRows) residual_kernel(Residuals r) {
  const int first = blockIdx.x, label = r.labels[first];
  if (unsigned(label) >= r.classes || (first > 0 && r.labels[first - 1] == label)) return;
  __shared__ Pack<float> sums[kResidualRows][kResidualPacks];
  const int column = (blockIdx.y * kResidualPacks + threadIdx.x) * kPack;
  Pack<float> sum{};
  bool more = column < r.width;
  for (int at = first + threadIdx.y; more; at += kRowsInFlight * kResidualRows) {
    int rows[kRowsInFlight];  // -1 past the label's last
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int place = at + k * kResidualRows, inside = min(place, r.rows - 1);
      const int row = r.order[inside];
      more = r.labels[inside] == label && place == inside;
      rows[k] = more ? row : -1;
    }
    float2 terms[kRowsInFlight];
    Words<bf16> packs[kRowsInFlight];
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      terms[k] = rows[k] >= 0 ? r.terms[rows[k]] : float2{};
      packs[k] = Words<bf16>::of(load_aligned(r.x + int64_t{max(rows[k], 0)} * r.width + column));
    }
#pragma unroll
    for (int k = 0; k < kRowsInFlight && rows[k] >= 0; ++k) {
      const auto [entry, factor] = terms[k];
      const Pack<float> x = packs[k].floats();
      sum = make_pack([&](int i) {
        const float exact = __fmul_rn(factor, x[i]);
        return sum[i] + entry * (exact - float(bf16(exact)));
      });
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= r.width) return;
  float* const to = r.gradient + int64_t{label} * r.width + column;
  sum = load_aligned(to);
  for (const auto& others : sums)
    sum = make_pack([&](int i) { return sum[i] + others[threadIdx.x][i]; });
  store_global(to, sum);
}

void head_label_residuals(Call& call) {
  const Buffer x = call.input("x"), terms = call.input("terms"), labels = call.input("labels");
  const Buffer order = call.input("order"), mended = call.output("mended");
  const int64_t rows = labels.size, classes = mended.dim(0), width = mended.dim(1);
  require(x.batch == 1, "a fused product takes one item");
  require(width % kPack == 0, "the width must be a multiple of 8");
  require(std::max({rows, classes, width}) <= 1 << 30, "the sizes must not exceed 2^30");
  const float* gradient = data<float>(call.input("gradient"), classes * width);
  if (gradient != mended.data) {  // XLA parts the two where one is a slice, as in a scan.
    check(cudaMemcpyAsync(mended.data, gradient, classes * width * sizeof(float),
                          cudaMemcpyDeviceToDevice, call.stream()));
  }
  const dim3 grid(rows, ceil_div(width, kResidualPacks * kPack));
  residual_kernel<<<grid, dim3(kResidualPacks, kResidualRows), 0, call.stream()>>>(
      {int(rows), int(width), int(classes), data<int>(labels, rows), data<int>(order, rows),
       reinterpret_cast<float2*>(data<float>(terms, 2 * rows)), data<bf16>(x, rows * width),
       data<float>(mended, classes * width)});
}

JAXOPS_REGISTER(head_gradient_rows);
JAXOPS_REGISTER(head_label_residuals);

}  // namespace
}  // namespace jaxops::products::sm90
