// A step of AdamW in one pass, with moments in floats or in 8 bits.
#include "common/fast_math.cuh"
#include "rounding/floats.cuh"

namespace jaxops {
namespace {

// A leaf's substreams.
constexpr int kParam = 0, kFirst = 1, kSecond = 2;

struct Moments {
  Pack<float> first, second;
};

__device__ __forceinline__ float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal_sqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct FloatMoments {
  static constexpr int kEarlyDraws = 0;

  Floats mu, nu;

  static FloatMoments read(LeafBuffers& leaf, int64_t size) {
    return {Floats::read(leaf.input("mu"), leaf.output("mu"), size),
            Floats::read(leaf.input("nu"), leaf.output("nu"), size)};
  }

  struct Loaded {
    Floats::Loaded mu, nu;
  };

  __device__ Loaded load(auto site) const { return {mu.load(site), nu.load(site)}; }
  __device__ Moments values(const Loaded& in) const { return {mu.values(in.mu), nu.values(in.nu)}; }
  __device__ void store(auto site, const Moments& moments, auto draws) const {
    mu.store(site, moments.first, draws, kFirst);
    nu.store(site, moments.second, draws, kSecond);
  }
};

// The code that jaxops/_ops/adamw/codes.py defines. A group is a pack, so it lies in one thread.
struct CodedMoments {
  static constexpr int kEarlyDraws = 3;
  static constexpr float kTiny = 0x1p-126f, kLargestRatio = 2032.0f;

  const int8_t* mu;
  const uint8_t* nu;
  const uint16_t* scales;
  int8_t* new_mu;
  uint8_t* new_nu;
  uint16_t* new_scales;

  static CodedMoments read(LeafBuffers& leaf, int64_t size) {
    require(size % kPack == 0, "8-bit moments must be whole groups");
    return {data<int8_t>(leaf.input("mu"), size),
            data<uint8_t>(leaf.input("nu"), size),
            data<uint16_t>(leaf.input("scales"), size / kPack),
            data<int8_t>(leaf.output("mu"), size),
            data<uint8_t>(leaf.output("nu"), size),
            data<uint16_t>(leaf.output("scales"), size / kPack)};
  }

  struct Loaded {
    Pack<int8_t> mu;
    Pack<uint8_t> nu;
    uint32_t scale;
  };

  __device__ Loaded load(auto site) const {
    return {site.load(mu), site.load(nu), scales[uint64_t(site.offset) / kPack]};
  }

  __device__ Moments values(const Loaded& in) const {
    const uint32_t floor = in.scale >> 8 << 23, unit = 0x10000 << (in.scale >> 5 & 7);
    const float step = __uint_as_float(((in.scale & 31) + 100) << 23);
    uint32_t mus[2], nus[2];
    memcpy(mus, &in.mu, sizeof mus), memcpy(nus, &in.nu, sizeof nus);
    const auto second = make_pack([&](int i) {
      return __uint_as_float(floor + __byte_perm(nus[i / 4], 0, 0x4440 + i % 4) * unit);
    });
    const auto first = make_pack([&](int i) {
      // As a float, this is 2^23 + 128 + mu. A conversion would take a turn from the square roots.
      const uint32_t biased = __byte_perm(mus[i / 4] ^ 0x80808080, 0x4B000000, 0x7440 + i % 4);
      const float ratio = fmaf(__uint_as_float(biased), step, -(0x1p23f + 128) * step);
      return ratio * fast_sqrt(fmaxf(second[i], kTiny));
    });
    return {first, second};
  }

  __device__ void store(auto site, const Moments& moments, auto draws) const {
    const auto bits = make_pack([&](int i) { return __float_as_uint(moments.second[i]); });
    uint32_t least = bits[0], most = bits[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i) least = min(least, bits[i]), most = max(most, bits[i]);
    uint16_t* const scale = new_scales + uint64_t(site.offset) / kPack;
    if (most >= 0x7F800000) {
      site.store(new_mu, Pack<int8_t>{}), site.store(new_nu, Pack<uint8_t>{});
      *scale = 0xFF00;
      return;
    }

    const uint32_t exponent = max(int(least >> 23), int((most + 0xFFFFF) >> 23) - 31);
    const uint32_t floor = exponent << 23, span = max(most, floor) - floor;
    int coarseness = 0;
#pragma unroll
    for (int shift = 16; shift < 20; ++shift) coarseness += span > 255u << shift;
    const uint4 second_draws = draws(kSecond);
    const auto codes = make_pack([&](int i) {
      const uint32_t above = max(int(bits[i] - floor), 0);
      return add_draw(above, second_draws, i, 1 << coarseness) >> (16 + coarseness);
    });
    site.store(new_nu, bytes_at<uint8_t>(codes, 0));

    auto ratios = make_pack([&](int i) {
      const float stored = __uint_as_float(floor + codes[i] * (0x10000 << coarseness));
      return moments.first[i] * fast_reciprocal_sqrt(fmaxf(stored, kTiny));
    });
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, fabsf(ratios[i]));
    if (__builtin_expect(largest > kLargestRatio, false)) {
      largest = kLargestRatio;
      ratios = make_pack([&](int i) { return fminf(fmaxf(ratios[i], -largest), largest); });
    }
    const int power = max(int((__float_as_uint(largest) + 0x1FFFF) >> 23) - 106, 0);
    const float to_fixed_point = __uint_as_float((170 - power) << 23);
    const uint4 first_draws = draws(kFirst);
    const auto sums =
        make_pack([&](int i) { return add_draw(int(ratios[i] * to_fixed_point), first_draws, i); });
    site.store(new_mu, bytes_at<int8_t>(sums, 2));
    *scale = exponent << 8 | coarseness << 5 | power;
  }
};

// In the order of `_coefficients` in jaxops/_ops/adamw/cuda.py.
struct Coefficients {
  float b1, rest1, b2, rest2;
  float of_first, of_gradient, of_second;  // these undo the moments' bias
  float eps, eps_root, weight_decay, learning_rate;
};

template <class Stored>
struct AdamW {
  static constexpr int kEarlyDraws = Stored::kEarlyDraws;

  const Coefficients* coefficients;
  Floats gradient, param;
  Stored stored;
  bool decays;
  bool adds;  // or else the update is stored in the parameter's place

  struct Loaded {
    Floats::Loaded gradient, param;
    typename Stored::Loaded stored;
  };

  __device__ Loaded load(auto site) const {
    return {gradient.load(site), param.load(site), stored.load(site)};
  }

  __device__ Coefficients prepare(int64_t item) const {
    Coefficients c = coefficients[item];
    if (!decays) c.weight_decay = 0.0f;
    return c;
  }

  __device__ void apply(const Coefficients& c, auto site, const Loaded& loaded, auto draws) const {
    const Pack<float> g = gradient.values(loaded.gradient), p = param.values(loaded.param);
    Moments moments = stored.values(loaded.stored);
    const float kept = adds;
    const auto result = make_pack([&](int i) {
      const float m = moments.first[i] = fmaf(c.b1, moments.first[i], c.rest1 * g[i]);
      const float v = moments.second[i] = fmaf(c.b2, moments.second[i], c.rest2 * (g[i] * g[i]));
      const float root = fast_sqrt(fmaf(v, c.of_second, c.eps_root)) + c.eps;
      const float adam = fmaf(m, c.of_first, g[i] * c.of_gradient) * fast_reciprocal(root);
      // The update is rounded before the sum, as it is where the caller adds it.
      return fmaf(kept, p[i], -c.learning_rate * fmaf(c.weight_decay, p[i], adam));
    });
    param.store(site, result, draws, kParam);
    stored.store(site, moments, draws);
  }
};

template <class Stored>
void step(Call& call) {
  constexpr int kCount = sizeof(Coefficients) / sizeof(float);
  const auto* coefficients =
      reinterpret_cast<const Coefficients*>(data<float>(call.input("coefficients"), kCount));
  const bool decays = call.integer("decays"), adds = call.integer("adds");
  const auto make = [&](LeafBuffers& leaf, int64_t size) {
    return AdamW<Stored>{coefficients,
                         Floats::read(leaf.input("gradient"), size),
                         Floats::read(leaf.input("param"), leaf.output("param"), size),
                         Stored::read(leaf, size),
                         decays,
                         adds};
  };
  map_leaves<AdamW<Stored>, 1, 1, 4>(call, make);
}

void adamw(Call& call) {
  call.input("nu0").dtype == DType::kU8 ? step<CodedMoments>(call) : step<FloatMoments>(call);
}

JAXOPS_REGISTER(adamw);

}  // namespace
}  // namespace jaxops
