// The casts of a hidden layer and of its gradients, which make the values as they go.
#include <array>

#include "activations.cuh"
#include "common/stream.cuh"
#include "fp8/sm90/rows.cuh"
#include "fp8/sm90/tiles.cuh"

namespace jaxops::fp8 {
namespace {

using activations::gated, activations::pull_gated;

// SwiGLU without biases or dropout.
struct Bare {
  static constexpr bool kGated = true, kBare = true;

  __device__ auto visit(auto body) const { return body(activations::Silu{}); }
  __device__ auto mask(const Spot&) const {
    return [](const Pack<float>& x) { return x; };
  }
};

// Any other layer.
template <bool kIsGated>
struct General {
  static constexpr bool kGated = kIsGated, kBare = false;

  std::conditional_t<kGated, activations::Gating, Activation> activation;
  DropoutArgs dropout;

  __device__ __forceinline__ auto visit(auto body) const { return activation.visit(body); }

  // The function that drops from a pack. It drops all of one that does not exist.
  __device__ __forceinline__ auto mask(const Spot& spot) const {
    Pack<bool> keep = make_pack([&](int) { return spot.exists(); });
    float scale = 1.0f;
    if (dropout.rates && spot.exists()) {
      const ItemDropout<false> own(dropout, 0);
      keep = own.keeps(own.stream.block(own.stream.position(spot.in(spot.own)) / kPack));
      scale = own.rule.apply(true, 1.0f);
    }
    return [keep, scale](const Pack<float>& x) {
      return make_pack([&](int i) { return keep[i] ? x[i] * scale : 0.0f; });
    };
  }
};

// The planes are the layer's value, then `z` and `g` with their biases.
template <class Layer>
struct Forward {
  static constexpr int kInputs = 1 + Layer::kGated, kPlanes = 1 + kInputs, kRowsAtOnce = 2;

  Layer layer;
  const bf16* products[2];
  const float* biases[2];  // by group and column; null if absent

  struct Line {};

  __device__ __forceinline__ auto load(const Spot& spot) const {
    std::array<uint4, kInputs> loaded{};
#pragma unroll
    for (int n = 0; n < kInputs; ++n) {
      if (!spot.exists()) continue;
      loaded[n] = __ldg(reinterpret_cast<const uint4*>(products[n] + spot.in(spot.row)));
    }
    return loaded;
  }

  __device__ __forceinline__ Values<kPlanes> values(const auto& loaded, Line,
                                                    const Spot& spot) const {
    Values<kPlanes> made;
#pragma unroll
    for (int n = 0; n < kInputs; ++n) {
      Pack<float>& x = made.planes[1 + n] = widened(loaded[n]);
      if (Layer::kBare || !biases[n] || !spot.exists()) continue;
      const Pack<float> bias = load_aligned(biases[n] + spot.in(spot.group));
      x = make_pack([&](int i) { return x[i] + bias[i]; });
    }
    const Pack<float>&up = made.planes[1], &gate = made.planes[kInputs];
    made.planes[0] = layer.mask(spot)(layer.visit([&](auto f) {
      return make_pack([&](int i) {
        if constexpr (Layer::kGated) {
          return gated(f, gate[i], up[i]);
        } else {
          return f(up[i]);
        }
      });
    }));
    return made;
  }
};

// The planes are the gradients of `z` and `g`, then the layer's value. With routing weights, all
// are multiplied by those, and the shares add up to their gradient.
template <class Layer>
struct Backward {
  static constexpr int kJoined = 1 + Layer::kGated, kPlanes = 1 + kJoined;
  static constexpr int kRowsAtOnce = Layer::kBare ? 4 : 2;
  static constexpr bool kSums = !Layer::kBare, kShares = true;

  Layer layer;
  const bf16* above;
  const uint8_t* codes[2];  // These three are in the order before sorting.
  const float* factors[2];
  const float* weights;  // or null

  struct alignas(16) Line {
    float factors[kJoined], weight;
  };

  __device__ __forceinline__ Line line(const Spot& spot) const {
    const auto entry = [&](const float* values) {
      return values && spot.exists() ? __ldg(values + spot.own) : 1.0f;
    };
    Line own{.weight = entry(weights)};
#pragma unroll
    for (int n = 0; n < kJoined; ++n) own.factors[n] = entry(factors[n]);
    return own;
  }

  struct Loaded {
    uint4 above;
    Codes codes[kJoined];
  };

  __device__ __forceinline__ Loaded load(const Spot& spot) const {
    Loaded loaded{};
    if (!spot.exists()) return loaded;
    loaded.above = __ldg(reinterpret_cast<const uint4*>(above + spot.in(spot.row)));
#pragma unroll
    for (int n = 0; n < kJoined; ++n) {
      loaded.codes[n] = __ldg(reinterpret_cast<const Codes*>(codes[n] + spot.in(spot.own)));
    }
    return loaded;
  }

  __device__ __forceinline__ Values<kPlanes> values(const Loaded& loaded, const Line& line,
                                                    const Spot& spot) const {
    const auto input = [&](int n) {
      return decoded(loaded.codes[n]) * fast_reciprocal(line.factors[n]);
    };
    const Pack<float> up = input(0), gate = input(kJoined - 1), dy = widened(loaded.above);
    Values<kPlanes> made = layer.visit([&](auto f) {
      Values<kPlanes> own{};
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if constexpr (Layer::kGated) {
          const float2 below = pull_gated(f, gate[i], up[i], dy[i]);
          own.planes[0][i] = below.y, own.planes[1][i] = below.x;
          own.planes[2][i] = gated(f, gate[i], up[i]);
        } else {
          own.planes[0][i] = f.pull(up[i], dy[i]), own.planes[1][i] = f(up[i]);
        }
      }
      return own;
    });
    const auto drop = layer.mask(spot);
#pragma unroll
    for (Pack<float>& plane : made.planes) plane = drop(plane);

#pragma unroll
    for (int i = 0; i < kPack; ++i) made.share = fmaf(made.planes[kJoined][i], dy[i], made.share);
    made.scale = line.weight;
    return made;
  }
};

void with_layer(Call& call, bool is_gated, auto body) {
  const bool drops = call.integer("drops");
  const auto dropout = drops ? DropoutArgs::read(call) : DropoutArgs{};
  const auto name = call.integers("activation");
  if (is_gated && !drops && !call.integer("biased") &&
      std::string(name.begin(), name.end()) == activations::Silu::kName) {
    return body(Bare{});
  }
  with_flag(is_gated, [&](auto flag) {
    using Layer = General<flag>;
    body(Layer{decltype(Layer::activation)::read(call), dropout});
  });
}

void fp8_hidden_rows(Call& call) {
  const Sheet sheet = Sheet::read(call);
  const Buffer z = call.input("z"), g = call.input("g");
  const int width = width_of(z);
  const int64_t size = sheet.all_rows() * width, biases = int64_t{sheet.groups} * width;
  with_layer(call, bool(g), [&]<class Layer>(const Layer& layer) {
    const Forward<Layer> source{layer,
                                {data<bf16>(z, size), optional_data<bf16>(g, size)},
                                {optional_data<float>(call.input("bias"), biases),
                                 optional_data<float>(call.input("gate_bias"), biases)}};
    RowCast<Forward<Layer>>::run(call, source, sheet, width, call.integer("unsorted"));
  });
}

// Calls `body(source, sheet, widths, unsorted)`.
void with_gradients(Call& call, auto body) {
  const Sheet sheet = Sheet::read(call);
  const Buffer above = call.input("above"), z = call.input("z"), g = call.input("g");
  const int width = width_of(above), widths[] = {width, width, width};
  const int64_t unsorted = sheet.order ? z.size / width : sheet.rows;
  require(bool(z), "z is missing");
  with_layer(call, bool(g), [&]<class Layer>(const Layer& layer) {
    const Backward<Layer> source{layer,
                                 data<bf16>(above, sheet.all_rows() * width),
                                 {codes_of(z, unsorted * width), codes_of(g, unsorted * width)},
                                 {data<float>(call.input("z_factors"), unsorted),
                                  g ? data<float>(call.input("g_factors"), unsorted) : nullptr},
                                 optional_data<float>(call.input("weights"), unsorted)};
    body(source, sheet, std::span(widths, source.kPlanes), unsorted);
  });
}

void fp8_hidden_maxima(Call& call) {
  with_gradients(call, [&](const auto&... arguments) { find_maxima(call, arguments...); });
}

void fp8_hidden_codes(Call& call) {
  with_gradients(call, [&](const auto& source, const Sheet& sheet, auto widths, int64_t) {
    write_codes(call, source, sheet, widths);
  });
}

JAXOPS_REGISTER(fp8_hidden_rows);
JAXOPS_REGISTER(fp8_hidden_maxima);
JAXOPS_REGISTER(fp8_hidden_codes);

}  // namespace
}  // namespace jaxops::fp8
