// Stochastic rounding of one array, and of the sums of parameters and their updates.
#include "rounding/floats.cuh"

namespace jaxops {
namespace {

template <class From, class To>
struct Round {
  static constexpr int kEarlyDraws = 1;

  const From* x;
  typename Rounding<To>::Code* y;

  __device__ Pack<From> load(auto site) const { return site.load(x); }
  __device__ bool prepare(int64_t) const { return false; }
  __device__ void apply(bool, auto site, const Pack<From>& loaded, auto draws) const {
    store_rounded<To>(site, y, convert<float>(loaded), draws(0));
  }
};

struct AddAndRound {
  static constexpr int kEarlyDraws = 0;

  Floats param, update;

  struct Loaded {
    Floats::Loaded param, update;
  };

  __device__ Loaded load(auto site) const { return {param.load(site), update.load(site)}; }
  __device__ bool prepare(int64_t) const { return false; }
  __device__ void apply(bool, auto site, const Loaded& loaded, auto draws) const {
    const Pack<float> p = param.values(loaded.param), u = update.values(loaded.update);
    param.store(site, make_pack([&](int i) { return p[i] + u[i]; }), draws, 0);
  }
};

template <class To>
void round_to(Call& call, DType dtype) {
  with_float_type(call.input("x0"), [&]<class From>(From) {
    if constexpr (std::is_same_v<From, To>) {
      fail("x must not have the result's dtype");
    } else {
      const auto make = [&](LeafBuffers& leaf, int64_t size) {
        void* const y = leaf.output("y").checked(dtype, size);
        return Round<From, To>{data<From>(leaf.input("x"), size),
                               static_cast<typename Rounding<To>::Code*>(y)};
      };
      map_leaves<Round<From, To>, 8 / sizeof(From), 1, 4, 1>(call, make);
    }
  });
}

void stochastic_round(Call& call) {
  const DType dtype = call.output("y0").dtype;
  if (dtype == DType::kBF16) return round_to<bf16>(call, dtype);
  if (dtype == DType::kF16) return round_to<f16>(call, dtype);
  if (dtype == DType::kF8E4M3) return round_to<__nv_fp8_e4m3>(call, dtype);
  round_to<__nv_fp8_e5m2>(call, DType::kF8E5M2);
}

void apply_updates(Call& call) {
  map_leaves<AddAndRound, 2, 1, 4>(call, [](LeafBuffers& leaf, int64_t size) {
    return AddAndRound{Floats::read(leaf.input("param"), leaf.output("param"), size),
                       Floats::read(leaf.input("update"), size)};
  });
}

JAXOPS_REGISTER(stochastic_round);
JAXOPS_REGISTER(apply_updates);

}  // namespace
}  // namespace jaxops
