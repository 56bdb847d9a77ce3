// The heads of a student and a teacher. The first product stores its sums, and the second compares
// its own with them. jaxops/_ops/linear_kl_divergence/cuda.py has the rest.
#include "divergence.cuh"
#include "products/sm90/kernel.cuh"

namespace jaxops::products::sm90 {
namespace {

using divergence::Comparison;

// As in head.cu, sums are float16, and each row of x comes divided by its gain.
struct Compare {
  using Rounded = f16;
  static constexpr int kTeam = 32, kRows = 4;

  divergence::Sides sides;
  const f16* student;
  f16* teacher;  // null if not wanted
  float* parts;  // by field of Comparison, tile and row
  int64_t field_size;

  __device__ __forceinline__ void apply(const auto& band) const {
    // One branch for the whole band, so that the rows in work can mix.
    if (sides.student.cap.cap > 0 || sides.teacher.cap.cap > 0) return compare<false>(band, sides);
    divergence::Sides plain = sides;
    plain.student.cap = plain.teacher.cap = {};
    const bool whole = band.work.column + kTileColumns <= sides.classes;
    if (whole && !sides.student.bias && !sides.teacher.bias) return compare<true>(band, plain);
    compare<false>(band, plain);
  }

  // A bare logit takes one product. Gains are powers of two, so it is rounded as the others are.
  template <bool kBare>
  __device__ __forceinline__ void compare(const auto& band, const divergence::Sides& both) const {
    const auto sharpness = band.by_row([&](int row) { return both.sharpness[row]; });
    const auto student_gains = band.by_row([&](int row) { return both.student.gains[row]; });
    const auto teacher_gains = band.by_row([&](int row) { return both.teacher.gains[row]; });
    const Pack<float> student_bias = band.by_column(both.student.bias);
    const Pack<float> teacher_bias = band.by_column(both.teacher.bias);
    const int count = both.classes - band.column();
    // Each of a team's first lanes writes one field.
    float* const field =
        parts + lane() * field_size + int64_t{band.work.column / kTileColumns} * band.work.rows;
    band.each_row(Loads{student}, [&](const auto& row, const Pack<float>& sums) {
      row.store(teacher, row.rounded());
      const float scale = row[sharpness];
      const auto logits = [&](const divergence::Side& side, const Pack<float>& x, float gain,
                              const Pack<float>& bias) {
        if (kBare) return divergence::logits(x, gain * scale, kPack);
        return divergence::logits(side.capped(x, gain, bias), scale, count);
      };
      const Pack<float> s = logits(both.student, sums, row[student_gains], student_bias);
      const Pack<float> t = logits(both.teacher, row.sums(), row[teacher_gains], teacher_bias);
      const Pack<float> p = make_pack([&](int i) { return both.reverse ? s[i] : t[i]; });
      const Pack<float> q = make_pack([&](int i) { return both.reverse ? t[i] : s[i]; });
      const auto peak = [&](const Pack<float>& x) { return over_warp(Comparison::largest(x)); };
      const Comparison own = Comparison::of(p, q, peak(p), peak(q));
      // Each exchange halves the values that a lane sums, so the three take 6 in place of 15.
      const bool odd = lane() & 1, high = lane() & 2;
      const float masses =
          (odd ? own.q_mass : own.p_mass) + exchanged(odd ? own.p_mass : own.q_mass, 1);
      const float excess = own.excess + exchanged(own.excess, 1);
      float sum = (high ? masses : excess) + exchanged(high ? excess : masses, 2);
#pragma unroll
      for (int step = 4; step < 32; step *= 2) sum += exchanged(sum, step);
      const float value = lane() == 0 ? own.p_peak : lane() == 1 ? own.q_peak : sum;
      if (lane() < divergence::kComparison && row.exists()) field[row.index] = value;
    });
  }

  __device__ static float exchanged(float x, int step) { return __shfl_xor_sync(~0u, x, step); }

  // The largest of a warp's floats, none of which is NaN, in one exchange of integers.
  __device__ __forceinline__ static float over_warp(float x) {
    const auto in_order = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(in_order(__reduce_max_sync(~0u, in_order(__float_as_int(x)))));
  }
};

// The operands of a head's product.
struct Head {
  int64_t rows, columns;
  Factors<bf16> factors;
  Right right;

  static Head read(Call& call) {
    const Buffer x = call.input("x"), kernel = call.input("kernel");
    const bool transposed = call.integer("transposed");
    const int64_t rows = x.dim(0), width = x.dim(1), columns = kernel.dim(transposed ? 0 : 1);
    require(x.batch == 1, "a fused product takes one item");
    require(columns % kPack == 0, "a product's widths must be multiples of 8");
    return {rows,
            columns,
            {data<bf16>(x, rows * width), data<bf16>(kernel, width * columns), width},
            right_operand(transposed)};
  }

  // Arrays of sums are called bfloat16, like the gradient that overwrites one.
  f16* sums(const Buffer& buffer) const {
    return reinterpret_cast<f16*>(optional_data<bf16>(buffer, rows * columns));
  }

  void run(Call& call, const auto& epilogue) const {
    multiply<Dense<bf16>>(call.stream(), TileCounter::read(call), rows, columns, factors, right,
                          epilogue);
  }
};

void head_sums(Call& call) {
  const Head head = Head::read(call);
  head.run(call, Store<f16>{head.sums(call.output("sums"))});
}

void head_comparison(Call& call) {
  const Head head = Head::read(call);
  const auto sides = divergence::Sides::read(call, head.rows, head.columns);
  const f16* student = head.sums(call.input("student_sums"));
  require(student && sides.student.gains && sides.teacher.gains, "an operand is missing");
  const int64_t field_size = ceil_div(head.columns, kTileColumns) * head.rows;
  float* const parts = data<float>(call.output("tiles"), divergence::kComparison * field_size);
  head.run(call, Compare{sides, student, head.sums(call.output("sums")), parts, field_size});
}

JAXOPS_REGISTER(head_sums);
JAXOPS_REGISTER(head_comparison);

}  // namespace
}  // namespace jaxops::products::sm90
