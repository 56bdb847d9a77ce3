// The kernels of jaxops.math. Dtypes and ops are chosen at run time, so an op is one line.
#include "common/elementwise.cuh"

namespace jaxops {
namespace {

// An operand: an array, or one 32-bit value for each item.
struct Input {
  const void* values;
  DType dtype;
  bool is_scalar;

  static Input read(const Buffer& buffer, int64_t size) {
    const bool is_scalar =
        buffer.size == 1 && (buffer.dtype == DType::kF32 || buffer.dtype == DType::kI32);
    with_type<float, bf16, f16, int32_t>(
        buffer, [&]<class T>(T) { data<T>(buffer, is_scalar ? 1 : size); });
    return {buffer.data, buffer.dtype, is_scalar};
  }

  // The bits of a pack. Those of a 16-bit type fill the first half.
  __device__ Pack<uint32_t> load(auto site) const {
    const auto* words = static_cast<const uint32_t*>(values);
    if (is_scalar) return make_pack([&](int) { return words[site.item]; });
    if (dtype == DType::kF32 || dtype == DType::kI32) return site.load(words);
    const Pack<uint16_t> halves = site.load(static_cast<const uint16_t*>(values));
    Pack<uint32_t> bits{};
    memcpy(&bits, &halves, sizeof halves);
    return bits;
  }

  __device__ Pack<float> decode(const Pack<uint32_t>& bits) const {
    if (dtype == DType::kF32) return decode_as<float>(bits);
    if (dtype == DType::kBF16) return decode_as<bf16>(bits);
    return dtype == DType::kF16 ? decode_as<f16>(bits) : decode_as<int32_t>(bits);
  }

  template <class T>
  __device__ static Pack<float> decode_as(const Pack<uint32_t>& bits) {
    Pack<T> pack;
    memcpy(&pack, &bits, sizeof pack);
    return convert<float>(pack);
  }
};

struct Output {
  void* values;
  DType dtype;

  static Output read(const Buffer& buffer) {
    with_type<float, bf16, f16, int32_t, bool>(buffer,
                                               [&]<class T>(T) { data<T>(buffer, buffer.size); });
    return {buffer.data, buffer.dtype};
  }

  __device__ void store(auto site, const Pack<float>& y) const {
    if (dtype == DType::kF32) return site.store(static_cast<float*>(values), y);
    if (dtype == DType::kBF16) return site.store(static_cast<bf16*>(values), y);
    if (dtype == DType::kF16) return site.store(static_cast<f16*>(values), y);
    if (dtype == DType::kBool) return site.store(static_cast<bool*>(values), y);
    site.store(static_cast<int32_t*>(values),
               make_pack([&](int i) { return __float2int_rz(y[i]); }));  // saturates; NaN is 0
  }
};

template <class Ops>
struct Evaluate {
  static constexpr int kArity = Ops::kArity;

  Input inputs[kArity];
  Output output;
  int chosen;

  struct Loaded {
    Pack<uint32_t> bits[kArity];
  };

  static void launch(Call& call, int chosen) {
    const char* const names[] = {"x", "y", "z"};
    const Buffer out = call.output("out");
    Evaluate op{{}, Output::read(out), chosen};
    for (int n = 0; n < kArity; ++n) op.inputs[n] = Input::read(call.input(names[n]), out.size);
    map<kArity == 1 ? 2 : 1>(call, out, op);
  }

  __device__ Loaded load(auto site) const {
    Loaded loaded;
#pragma unroll
    for (int n = 0; n < kArity; ++n) loaded.bits[n] = inputs[n].load(site);
    return loaded;
  }
  __device__ bool prepare(int64_t) const { return false; }
  __device__ void apply(bool, auto site, const Loaded& loaded) const {
    Pack<float> x[3] = {};
#pragma unroll
    for (int n = 0; n < kArity; ++n) x[n] = inputs[n].decode(loaded.bits[n]);
    const auto each = [&](auto function) {
      return make_pack([&](int i) { return function(x[0][i], x[1][i], x[2][i]); });
    };
    output.store(site, Ops::choose(chosen, each));
  }
};

// fmaxf and fminf would swallow a NaN.
__device__ float larger(float x, float y) { return x != x || x > y ? x : y; }
__device__ float smaller(float x, float y) { return x != x || x < y ? x : y; }

// Each op is an expression in x, y and z. Those of a list share a kernel, and so its registers:
// the short ones, which run at memory speed, are kept apart from the long ones.
// clang-format off
#define SHORT_UNARY(OP) \
  OP(abs, fabsf(x)) \
  OP(sign, x > 0 ? 1 : x < 0 ? -1 : x) \
  OP(square, (x * x)) \
  OP(sqrt, sqrtf(x)) \
  OP(exp, expf(x)) \
  OP(log, logf(x)) \
  OP(ceil, ceilf(x)) \
  OP(floor, floorf(x)) \
  OP(round, roundf(x)) \
  OP(round_even, rintf(x)) \
  OP(relu, larger(x, 0)) \
  OP(cast, x)

#define LONG_UNARY(OP) \
  OP(erf, erff(x)) \
  OP(sigmoid, (x < 0 ? expf(-fabsf(x)) : 1) / (1 + expf(-fabsf(x)))) \
  OP(softplus, larger(x, 0) + log1pf(expf(-fabsf(x)))) \
  OP(softsign, isinf(x) ? copysignf(1, x) : x / (1 + fabsf(x))) \
  OP(sin, sinf(x)) \
  OP(cos, cosf(x)) \
  OP(tan, tanf(x)) \
  OP(asin, asinf(x)) \
  OP(acos, acosf(x)) \
  OP(atan, atanf(x)) \
  OP(sinh, sinhf(x)) \
  OP(cosh, coshf(x)) \
  OP(tanh, tanhf(x)) \
  OP(asinh, asinhf(x)) \
  OP(acosh, acoshf(x)) \
  OP(atanh, atanhf(x))

#define SHORT_BINARY(OP) \
  OP(add, x + y) \
  OP(subtract, x - y) \
  OP(multiply, (x * y)) \
  OP(greater, x > y) \
  OP(greater_equal, x >= y) \
  OP(less, x < y) \
  OP(less_equal, x <= y) \
  OP(equal, x == y) \
  OP(relu_backward, y > 0 ? x : 0)

#define LONG_BINARY(OP) \
  OP(divide, x / y) \
  OP(power, powf(x, y))

#define TERNARY(OP) \
  OP(clamp, smaller(larger(x, y), z))
// clang-format on

#define ENUMERATOR(name, ...) name##_op,
#define CASE(name, ...) \
  case name##_op:       \
    return each([](float x, float y, float z) -> float { return (__VA_ARGS__); });
#define HANDLER(name, ...)                                                 \
  void math_##name(Call& call) { Evaluate<Ops>::launch(call, name##_op); } \
  JAXOPS_REGISTER(math_##name);

// Defines one kernel, and the handler math_NAME for each op in the list.
#define KERNEL(family, arity, LIST)                           \
  namespace family {                                          \
  enum { LIST(ENUMERATOR) };                                  \
  struct Ops {                                                \
    static constexpr int kArity = arity;                      \
    __device__ static Pack<float> choose(int op, auto each) { \
      switch (op) { LIST(CASE) }                              \
      __builtin_unreachable();                                \
    }                                                         \
  };                                                          \
  LIST(HANDLER)                                               \
  }

KERNEL(short_unary, 1, SHORT_UNARY)
KERNEL(long_unary, 1, LONG_UNARY)
KERNEL(short_binary, 2, SHORT_BINARY)
KERNEL(long_binary, 2, LONG_BINARY)
KERNEL(ternary, 3, TERNARY)

}  // namespace
}  // namespace jaxops
