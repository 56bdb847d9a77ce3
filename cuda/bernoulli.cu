// Bernoulli samples, with one probability or one for each element.
#include "common/elementwise.cuh"
#include "common/stream.cuh"

namespace jaxops {
namespace {

__device__ bool is_true(uint32_t draw, float p) { return float(draw) * 0x1p-32f + 0x1p-33f <= p; }
__device__ bool is_true(uint64_t draw, double p) { return double(draw >> 11) * 0x1p-53 < p; }

template <class P, bool kShared, bool kRegular>
struct Sample {
  using Real = std::conditional_t<std::is_same_v<P, double>, double, float>;
  using Draw = std::conditional_t<std::is_same_v<P, double>, uint64_t, uint32_t>;

  StreamArgs stream;
  const P* p;
  void* samples;
  DType dtype;  // chosen at run time: the kernel is bound by Philox, not by this branch

  __device__ Pack<P> load(auto site) const {
    return kShared ? make_pack([&](int) { return p[site.item]; }) : site.load(p);
  }
  __device__ ItemStream<kRegular> prepare(int64_t item) const { return {stream, item}; }
  __device__ void apply(const auto& random, auto site, const Pack<P>& chance) const {
    const auto draws = random.template draws<Draw>(site.index);
    const auto hits = make_pack([&](int i) { return is_true(draws[i], Real(chance[i])); });
    if (dtype == DType::kBool) return site.store(static_cast<bool*>(samples), hits);
    const Pack<float> ones = convert<float>(hits);
    if (dtype == DType::kF32) return site.store(static_cast<float*>(samples), ones);
    if (dtype == DType::kBF16) return site.store(static_cast<bf16*>(samples), ones);
    site.store(static_cast<f16*>(samples), ones);
  }
};

void bernoulli(Call& call) {
  const auto args = StreamArgs::read(call);
  const Buffer p = call.input("p"), samples = call.output("samples");
  with_type<bool, float, bf16, f16>(samples, [&]<class T>(T) { data<T>(samples, samples.size); });
  with_flag(args.regular, [&]<class Regular>(Regular) {
    const auto launch = [&]<bool kShared, class P>(std::bool_constant<kShared>, const P* chances) {
      using Op = Sample<P, kShared, Regular::value>;
      map<kShared ? 2 : 1>(call, samples, Op{args, chances, samples.data, samples.dtype});
    };
    if (p.size == 1) {
      with_type<float, double>(p, [&]<class P>(P) { launch(std::true_type{}, data<P>(p, 1)); });
    } else {
      with_type<float, bf16, f16, double>(
          p, [&]<class P>(P) { launch(std::false_type{}, data<P>(p, samples.size)); });
    }
  });
}

JAXOPS_REGISTER(bernoulli);

}  // namespace
}  // namespace jaxops
