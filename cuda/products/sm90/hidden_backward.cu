// The gradient of a hidden layer, as the epilogue of `dy down^T`.
#include "products/sm90/hidden.cuh"

namespace jaxops::products::sm90 {
namespace {

template <class Layer>
struct GatedBackward : Layer {
  using T = Layer::Rounded;
  static constexpr int kTeam = 32, kRows = Layer::kBare ? 4 : 2;

  const T *z, *g;
  T *dz, *dg;  // may be z and g
  T* y;        // the layer's value, made again; null if not wanted

  __device__ __forceinline__ void apply(const auto& band, const auto& dropout) const {
    const auto shift = this->shift(band, this->bias);
    const auto shift_gate = this->shift(band, this->gate_bias);
    const auto masks = masks_of(band, dropout);
    this->activation.visit([&](auto f) {
      band.each_row(Loads{z, g}, [&](const auto& row, Pack<float> up, Pack<float> gate) {
        const auto drop = masks(row);
        const Pack<float> above = row.sums();
        up = shift(up), gate = shift_gate(gate);
        row.store(dg, drop(make_pack([&](int i) { return f.pull(gate[i], above[i] * up[i]); })));
        row.store(dz, drop(make_pack([&](int i) { return above[i] * f(gate[i]); })));
        row.store(y, drop(make_pack([&](int i) { return f(gate[i]) * up[i]; })));
      });
    });
  }
};

template <class Layer>
struct PlainBackward : Layer {
  using T = Layer::Rounded;
  static constexpr int kTeam = 32, kRows = 4;

  const T* z;
  T* dz;        // may be z
  float* sums;  // of dz down each band's columns; null if not wanted

  __device__ __forceinline__ void apply(const auto& band, const auto& dropout) const {
    const auto shift = this->shift(band, this->bias);
    const auto masks = masks_of(band, dropout);
    Pack<float> total{};
    this->activation.visit([&](auto f) {
      band.each_row(Loads{z}, [&](const auto& row, const Pack<float>& product) {
        const Pack<float> above = row.sums(), up = shift(product);
        const Pack<float> below =
            masks(row)(make_pack([&](int i) { return f.pull(up[i], above[i]); }));
        row.store(dz, below);
        total = make_pack([&](int i) { return total[i] + below[i]; });
      });
    });
    band.store_by_band(sums, total);
  }
};

void hidden_layer_backward(Call& call) {
  const Buffer dy = call.input("dy"), down = call.input("down");
  const Buffer z = call.input("z"), g = call.input("g");
  const Buffer dz = call.output("dz"), dg = call.output("dg"), sums = call.output("sums");
  const Buffer y = call.output("y");
  require(g ? !sums : !y, "only a plain layer has sums, and only a gated one a value");
  const int64_t terms = dy.dim(-1), columns = z.dim(-1), rows = z.size / columns, size = z.size;
  const Right right = right_operand(!call.integer("transposed"));
  with_hidden<Activation, bf16, f16>(call, z, bool(g), 1, [&]<class Layer>(const Layer& layer) {
    using T = Layer::Rounded;
    const Factors<T> factors{data<T>(dy, rows * terms), data<T>(down, columns * terms), terms};
    const auto finish_with = [&](const auto& epilogue) {
      multiply<Dense<T>>(call.stream(), TileCounter::read(call), rows, columns, factors, right,
                         epilogue);
    };
    if constexpr (Layer::kGated) {
      finish_with(GatedBackward<Layer>{layer, data<T>(z, size), data<T>(g, size), data<T>(dz, size),
                                       data<T>(dg, size), optional_data<T>(y, size)});
    } else {
      float* by_band = optional_data<float>(sums, ceil_div(rows, kBandRows) * columns);
      finish_with(PlainBackward<Layer>{layer, data<T>(z, size), data<T>(dz, size), by_band});
    }
  });
}

JAXOPS_REGISTER(hidden_layer_backward);

}  // namespace
}  // namespace jaxops::products::sm90
