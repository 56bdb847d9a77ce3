// What the two passes of dropout, residual sum and norm share.
#pragma once

#include "common/rowwise.cuh"
#include "common/stream.cuh"

namespace jaxops::norm {

using namespace rowwise;

// The dropout and the attributes of both handlers.
struct Problem {
  DropoutArgs dropout;
  bool drops;
  bool centred;  // layer norm, as against RMS norm
  int64_t rows;  // in each item
  int width;
  int packs;

  static Problem read(const Call& call, const DropoutArgs& dropout, const Buffer& main) {
    const Rows rows = Rows::of(main);
    return {dropout,
            bool(call.integer("drops")),
            bool(call.integer("centred")),
            rows.count / main.batch,
            rows.width,
            rows.packs()};
  }

  // Whether every pack is whole, and is one Philox block.
  bool regular() const { return width % kPack == 0 && (!drops || dropout.stream.regular); }

  template <bool kRegular>
  __device__ __forceinline__ Row row(int64_t item, int64_t number) const {
    Row row = Row::at(item * rows + number, width, number < rows);
    if (kRegular) row.lead = 0;
    return row;
  }

  template <bool kRegular>
  __device__ __forceinline__ Pack<float> drop(const ItemDropout<kRegular>& item_dropout,
                                              int64_t item, RowSite<kRegular> site,
                                              const Pack<float>& x) const {
    return drops ? item_dropout.apply(site.offset - item * rows * width, x) : x;
  }
};

// A parameter's values at a site, or `absent` if there is no such parameter.
template <class T, bool kRegular>
__device__ __forceinline__ Pack<float> parameter(const RowVector<T>& vector, int64_t item,
                                                 RowSite<kRegular> site, float absent) {
  if (!vector) return make_pack([&](int) { return absent; });
  site.offset = item * vector.width + site.column;
  const bool is_float = std::is_same_v<T, float> || vector.is_float;
  const auto* floats = static_cast<const float*>(vector.values);
  if constexpr (kRegular) {
    return is_float ? site.load(floats).floats()
                    : site.load(static_cast<const T*>(vector.values)).floats();
  } else {
    if (!is_float || site.column + kPack + 4 > vector.width) return vector.load(item, site.column);
    // Three aligned loads and a shift cost the cache far less than eight single loads.
    const auto* words = reinterpret_cast<const float4*>(floats) + site.offset / 4;
    const float4 a = words[0], b = words[1], c = words[2];
    const float values[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z};
    const auto from = [&](int i) { return site.offset & 2 ? values[i + 2] : values[i]; };
    return make_pack([&](int i) { return site.offset & 1 ? from(i + 1) : from(i); });
  }
}

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
  __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

// Calls `body(T{}, Sum{}, regular)`. The residual stream has the activations' type, or float.
template <class Body>
void with_types(const Buffer& activations, const Buffer& stream, bool regular, Body body) {
  with_float_type_and_flag(activations, regular, [&]<class T>(T type, auto flag) {
    with_type<T, float>(stream, [&](auto sum) { body(type, sum, flag); });
  });
}

}  // namespace jaxops::norm
