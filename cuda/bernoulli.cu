// Bernoulli samples, with one probability or one for each element.
#include "common/elementwise.cuh"
#include "common/stream.cuh"

namespace jaxops {
namespace {

__device__ bool is_true(uint32_t draw, float p) { return float(draw) * 0x1p-32f + 0x1p-33f <= p; }
__device__ bool is_true(uint64_t draw, double p) { return double(draw >> 11) * 0x1p-53 < p; }

// The draws that are true for one p: all up to `last`, if any. It spares each draw a conversion.
template <class Draw>
struct Limit {
  Draw last;
  bool any;

  __device__ bool admits(Draw draw) const { return any && draw <= last; }
};

// A draw is rounded to float, so the last true one is half an ulp above p * 2^32, or one less.
__device__ Limit<uint32_t> limit_of(float p) {
  const float scaled = p * 0x1p32f;
  const float half_ulp = __uint_as_float(__float_as_uint(scaled) & 0x7F800000) * 0x1p-24f;
  const uint32_t guess = __float2uint_rz(scaled) + (p < 1.0f ? __float2uint_rz(half_ulp) : 0);
  return {guess - !is_true(guess, p), is_true(0u, p)};
}

__device__ Limit<uint64_t> limit_of(double p) {
  return {(__double2ull_ru(fmin(p, 1.0) * 0x1p53) << 11) - 1, p > 0.0};
}

template <class P>
using DrawFor = std::conditional_t<std::is_same_v<P, double>, uint64_t, uint32_t>;

// The dtype is chosen at run time, which keeps the build short.
struct AnySamples {
  void* values;
  DType dtype;

  __device__ void store(auto site, const Pack<bool>& hits) const {
    if (dtype == DType::kBool) return site.store(static_cast<bool*>(values), hits);
    const Pack<float> ones = convert<float>(hits);
    if (dtype == DType::kF32) return site.store(static_cast<float*>(values), ones);
    if (dtype == DType::kBF16) return site.store(static_cast<bf16*>(values), ones);
    site.store(static_cast<f16*>(values), ones);
  }
};

struct BoolSamples {
  bool* values;

  __device__ void store(auto site, const Pack<bool>& hits) const { site.store(values, hits); }
};

template <class P, bool kRegular, class Samples = AnySamples>
struct SampleShared {
  StreamArgs stream;
  const P* p;
  Samples samples;

  struct Prepared {
    ItemStream<kRegular> random;
    Limit<DrawFor<P>> limit;
  };

  __device__ bool load(auto) const { return false; }
  __device__ Prepared prepare(int64_t item) const { return {{stream, item}, limit_of(p[item])}; }
  __device__ void apply(const Prepared& item, auto site, bool) const {
    const auto draws = item.random.template draws<DrawFor<P>>(site.index);
    samples.store(site, make_pack([&](int i) { return item.limit.admits(draws[i]); }));
  }
};

template <class P, bool kRegular>
struct SampleEach {
  using Real = std::conditional_t<std::is_same_v<P, double>, double, float>;

  StreamArgs stream;
  const P* p;
  AnySamples samples;

  __device__ Pack<P> load(auto site) const { return site.load(p); }
  __device__ ItemStream<kRegular> prepare(int64_t item) const { return {stream, item}; }
  __device__ void apply(const auto& random, auto site, const Pack<P>& chance) const {
    const auto draws = random.template draws<DrawFor<P>>(site.index);
    samples.store(site, make_pack([&](int i) { return is_true(draws[i], Real(chance[i])); }));
  }
};

void bernoulli(Call& call) {
  const auto args = StreamArgs::read(call);
  const Buffer p = call.input("p"), out = call.output("samples");
  with_type<bool, float, bf16, f16>(out, [&]<class T>(T) { data<T>(out, out.size); });
  if (p.size == 1 && p.dtype == DType::kF32 && out.dtype == DType::kBool && args.regular &&
      out.size >= kLarge) {
    // Philox sets the time here, and long threads spread the cost of its key schedule.
    using Op = SampleShared<float, true, BoolSamples>;
    return map<8>(call, out, Op{args, data<float>(p, 1), {data<bool>(out, out.size)}});
  }
  const AnySamples samples{out.data, out.dtype};
  with_flag(args.regular, [&]<class Regular>(Regular) {
    if (p.size == 1) {
      with_type<float, double>(p, [&]<class P>(P) {
        map<1>(call, out, SampleShared<P, Regular::value>{args, data<P>(p, 1), samples});
      });
    } else {
      with_type<float, bf16, f16, double>(p, [&]<class P>(P) {
        map<1>(call, out, SampleEach<P, Regular::value>{args, data<P>(p, out.size), samples});
      });
    }
  });
}

JAXOPS_REGISTER(bernoulli);

}  // namespace
}  // namespace jaxops
