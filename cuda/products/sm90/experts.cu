// The hidden layer of experts and its gradient, as epilogues of grouped products.
//
// The products' rows are sorted by expert, and `order` names the choice that each one is. What
// outlives a pass stays in the order of the choices: `z`, `g`, the masks and the routing weights.
#include "products/sm90/gather.cuh"
#include "products/sm90/groups.cuh"
#include "products/sm90/hidden.cuh"

namespace jaxops::products::sm90 {
namespace {

using activations::gated, activations::pull_gated;

template <class Layer>
struct Forward : Layer {
  static constexpr bool kGated = Layer::kGated;
  // In a gated layer, a lane's second pack is the gate of its first.
  static constexpr int kTeam = kGated ? 16 : 32, kRows = kGated && !Layer::kBare ? 2 : 4;

  const int* order;
  bf16 *y, *z, *g;  // z and g are null unless the backward pass needs them

  __device__ __forceinline__ void apply(const auto& band, const auto& dropout) const {
    const auto choices = band.by_row([&](int row) { return order[row]; });
    const auto shift = this->shift(band, this->bias);
    const auto shift_gate = this->shift(band, kGated ? this->gate_bias : nullptr);
    const auto masks = masks_of(band, dropout, order);
    this->activation.visit([&](auto f) {
      band.each_row([&](const auto& row) {
        const auto drop = masks(row);
        const int choice = row[choices];
        const Pack<float> up = shift(row.sums());
        row.store_in(z, choice, row.rounded());
        if constexpr (kGated) {
          const Pack<float> gate = shift_gate(row.sums(1));
          row.store_in(g, choice, row.rounded(1));
          row.store(y, drop(make_pack([&](int i) { return gated(f, gate[i], up[i]); })));
        } else {
          row.store(y, drop(make_pack([&](int i) { return f(up[i]); })));
        }
      });
    });
  }
};

// The sums are `dy down^T`, without the routing weight. So their product with the layer's value is
// that weight's gradient, and no expert's output has to be saved.
template <class Layer>
struct Backward : Layer {
  static constexpr bool kGated = Layer::kGated;
  static constexpr int kTeam = 32, kRows = 2;

  const int* order;
  const float* weights;
  const bf16 *z, *g;
  bf16 *dz, *dg;
  bf16* y;       // the layer's value times the weight; null if not wanted
  float* parts;  // of the weights' gradient, by tile of columns and choice
  int64_t rows;

  __device__ __forceinline__ void apply(const auto& band, const auto& dropout) const {
    const auto choices = band.by_row([&](int row) { return order[row]; });
    const ByRow<float> row_weights{weights[choices.own]};
    const auto shift = this->shift(band, this->bias);
    const auto shift_gate = this->shift(band, kGated ? this->gate_bias : nullptr);
    const auto masks = masks_of(band, dropout, order);
    float* const own_parts = parts + band.work.column / kTileColumns * rows;
    const auto finish = [&](const auto& row, const Pack<float>& value, const Pack<float>& above,
                            float weight) {
      row.store(y, make_pack([&](int i) { return value[i] * weight; }));
      float part = 0.0f;
#pragma unroll
      for (int i = 0; i < kPack; ++i) part = fmaf(value[i], above[i], part);
      part = row.reduce(row.has_column() ? part : 0.0f, [](float a, float b) { return a + b; });
      const int choice = row[choices];
      if (row.leads()) own_parts[choice] = part;
    };
    this->activation.visit([&](auto f) {
      if constexpr (kGated) {
        band.each_row(Loads{z, g}, choices, [&](const auto& row, Pack<float> up, Pack<float> gate) {
          const auto drop = masks(row);
          const float weight = row[row_weights];
          const Pack<float> above = row.sums();
          up = shift(up), gate = shift_gate(gate);
          const auto below =
              make_pack([&](int i) { return pull_gated(f, gate[i], up[i], above[i] * weight); });
          row.store(dg, drop(make_pack([&](int i) { return below[i].x; })));
          row.store(dz, drop(make_pack([&](int i) { return below[i].y; })));
          finish(row, drop(make_pack([&](int i) { return gated(f, gate[i], up[i]); })), above,
                 weight);
        });
      } else {
        band.each_row(Loads{z}, choices, [&](const auto& row, const Pack<float>& product) {
          const auto drop = masks(row);
          const float weight = row[row_weights];
          const Pack<float> above = row.sums(), up = shift(product);
          row.store(dz, drop(make_pack([&](int i) { return f.pull(up[i], above[i] * weight); })));
          finish(row, drop(make_pack([&](int i) { return f(up[i]); })), above, weight);
        });
      }
    });
  }
};

// Each group's rows times its matrices, with the epilogue that `make(layer)` gives.
void run(Call& call, Groups groups, const Buffer& like, bool is_gated, const auto& loop,
         auto make) {
  const int64_t columns = like.dim(-1), rows = like.size / columns;
  const auto schedule = RowGroups::plan(call, groups, rows, columns, loop.width, loop.steps);
  with_hidden<activations::Gating, bf16>(
      call, like, is_gated, groups.count, [&](const auto& layer) {
        multiply(call.stream(), TileCounter::read(call), loop, schedule, make(layer));
      });
}

void experts_hidden_layer(Call& call) {
  const Buffer x = call.input("x"), up = call.input("up"), gate = call.input("gate");
  const Buffer tokens = call.input("tokens");  // of each row, unless `x` has a row for each
  const Buffer y = call.output("y"), z = call.output("z"), g = call.output("g");
  const Groups groups = Groups::read(call);
  const int64_t terms = x.dim(-1), columns = y.dim(-1), size = y.size, rows = size / columns;
  const int* order = data<int>(call.input("order"), rows);
  const int64_t matrices = groups.count * terms * columns;
  const Factors<bf16> factors{data<bf16>(x, tokens ? x.size : rows * terms),
                              data<bf16>(up, matrices), terms, optional_data<bf16>(gate, matrices),
                              groups.count};
  bf16* const saved[] = {optional_data<bf16>(z, size), z && gate ? data<bf16>(g, size) : nullptr};
  const Gathering<bf16> loop{Dense<bf16>::of(rows, columns, factors, Right::kTermsByColumns),
                             optional_data<int>(tokens, rows), factors.left, unsigned(terms)};
  run(call, groups, y, bool(gate), loop, [&]<class Layer>(const Layer& layer) {
    return Forward<Layer>{layer, order, data<bf16>(y, size), saved[0], saved[1]};
  });
  for (bf16* array : saved) {
    if (array) groups.clear_rest(call.stream(), array, rows, columns, order);
  }
}

void experts_hidden_layer_backward(Call& call) {
  const Buffer dy = call.input("dy"), down = call.input("down");
  const Buffer z = call.input("z"), g = call.input("g"), dg = call.output("dg");
  const Groups groups = Groups::read(call);
  const int64_t terms = dy.dim(-1), columns = z.dim(-1), size = z.size, rows = size / columns;
  const Factors<bf16> factors{data<bf16>(dy, rows * terms),
                              data<bf16>(down, groups.count * columns * terms), terms, nullptr,
                              groups.count};
  run(call, groups, z, bool(g), Dense<bf16>::of(rows, columns, factors, Right::kColumnsByTerms),
      [&]<class Layer>(const Layer& layer) {
        return Backward<Layer>{
            layer,
            data<int>(call.input("order"), rows),
            data<float>(call.input("weights"), rows),
            data<bf16>(z, size),
            optional_data<bf16>(g, size),
            data<bf16>(call.output("dz"), size),
            g ? data<bf16>(dg, size) : nullptr,
            optional_data<bf16>(call.output("y"), size),
            data<float>(call.output("parts"), ceil_div(columns, kTileColumns) * rows),
            rows};
      });
}

JAXOPS_REGISTER(experts_hidden_layer);
JAXOPS_REGISTER(experts_hidden_layer_backward);

}  // namespace
}  // namespace jaxops::products::sm90
