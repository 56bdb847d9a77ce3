// The kernels of jaxops.math. Dtypes are chosen at run time, so an op is one kernel and one line.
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

template <class Function, int kArity>
struct Evaluate {
  Input inputs[kArity];
  Output output;

  struct Loaded {
    Pack<uint32_t> bits[kArity];
  };

  static void launch(Call& call) {
    const char* const names[] = {"x", "y", "z"};
    const Buffer out = call.output("out");
    Evaluate op{{}, Output::read(out)};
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
    output.store(site, make_pack([&](int i) { return Function::at(x[0][i], x[1][i], x[2][i]); }));
  }
};

// Defines the handler math_NAME, which evaluates an expression in x, y and z.
#define OP(name, arity, ...)                                                        \
  struct name##_function {                                                          \
    __device__ static float at(float x, float y, float z) { return (__VA_ARGS__); } \
  };                                                                                \
  void math_##name(Call& call) { Evaluate<name##_function, arity>::launch(call); }  \
  JAXOPS_REGISTER(math_##name)

// fmaxf and fminf would swallow a NaN.
__device__ float larger(float x, float y) { return x != x || x > y ? x : y; }
__device__ float smaller(float x, float y) { return x != x || x < y ? x : y; }

OP(abs, 1, fabsf(x));
OP(sign, 1, x > 0 ? 1 : x < 0 ? -1 : x);
OP(square, 1, (x * x));
OP(sqrt, 1, sqrtf(x));
OP(exp, 1, expf(x));
OP(log, 1, logf(x));
OP(erf, 1, erff(x));
OP(ceil, 1, ceilf(x));
OP(floor, 1, floorf(x));
OP(round, 1, roundf(x));
OP(round_even, 1, rintf(x));
OP(sigmoid, 1, (x < 0 ? expf(-fabsf(x)) : 1) / (1 + expf(-fabsf(x))));
OP(softplus, 1, larger(x, 0) + log1pf(expf(-fabsf(x))));
OP(softsign, 1, isinf(x) ? copysignf(1, x) : x / (1 + fabsf(x)));
OP(relu, 1, larger(x, 0));
OP(sin, 1, sinf(x));
OP(cos, 1, cosf(x));
OP(tan, 1, tanf(x));
OP(asin, 1, asinf(x));
OP(acos, 1, acosf(x));
OP(atan, 1, atanf(x));
OP(sinh, 1, sinhf(x));
OP(cosh, 1, coshf(x));
OP(tanh, 1, tanhf(x));
OP(asinh, 1, asinhf(x));
OP(acosh, 1, acoshf(x));
OP(atanh, 1, atanhf(x));
OP(cast, 1, x);
OP(add, 2, x + y);
OP(subtract, 2, x - y);
OP(multiply, 2, (x * y));
OP(divide, 2, x / y);
OP(power, 2, powf(x, y));
OP(greater, 2, x > y);
OP(greater_equal, 2, x >= y);
OP(less, 2, x < y);
OP(less_equal, 2, x <= y);
OP(equal, 2, x == y);
OP(relu_backward, 2, y > 0 ? x : 0);
OP(clamp, 3, smaller(larger(x, y), z));

}  // namespace
}  // namespace jaxops
