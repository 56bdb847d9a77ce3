// An array of float, bfloat16 or float16, whose type is known only at run time. A block's threads
// all take the same branch, and one kernel serves leaves and operands of every type.
#pragma once

#include "rounding/leaves.cuh"

namespace jaxops {

struct Floats {
  const void* in;
  void* out;  // null if the array is only read
  DType dtype;

  static Floats read(const Buffer& in, int64_t size) {
    with_float_type(in, [](auto) {});
    return {in.checked(in.dtype, size), nullptr, in.dtype};
  }

  static Floats read(const Buffer& in, const Buffer& out, int64_t size) {
    return {read(in, size).in, out.checked(in.dtype, size), in.dtype};
  }

  // The bytes of a pack. One of 16-bit values fills `low`.
  struct Loaded {
    uint4 low, high;
  };

  __device__ __forceinline__ bool wide() const { return dtype == DType::kF32; }

  __device__ __forceinline__ Loaded load(Site<true> site) const {
    const auto* words = static_cast<const uint4*>(in) + (uint64_t(site.offset) / kPack << wide());
    Loaded loaded;
    loaded.low = words[0];
    if (wide()) loaded.high = words[1];
    return loaded;
  }

  __device__ __forceinline__ Loaded load(Site<false> site) const {
    Loaded loaded{};
    const auto fill = [&](const auto& pack) { memcpy(&loaded, &pack, sizeof pack); };
    wide() ? fill(site.load(static_cast<const float*>(in)))
           : fill(site.load(static_cast<const uint16_t*>(in)));
    return loaded;
  }

  __device__ __forceinline__ Pack<float> values(const Loaded& loaded) const {
    const uint32_t words[] = {loaded.low.x,  loaded.low.y,  loaded.low.z,  loaded.low.w,
                              loaded.high.x, loaded.high.y, loaded.high.z, loaded.high.w};
    if (dtype == DType::kBF16) {
      return make_pack([&](int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
      });
    }
    if (wide()) return make_pack([&](int i) { return __uint_as_float(words[i]); });
    return make_pack([&](int i) { return float(__ushort_as_half(words[i / 2] >> i % 2 * 16)); });
  }

  // Rounds to a 16-bit type by the draws of the leaf's nth substream.
  __device__ __forceinline__ void store(auto site, const Pack<float>& x, auto draws,
                                        int nth) const {
    if (wide()) return site.store(static_cast<float*>(out), x);
    const uint4 block = draws(nth);
    auto* const codes = static_cast<uint16_t*>(out);
    dtype == DType::kBF16 ? store_rounded<bf16>(site, codes, x, block)
                          : store_rounded<f16>(site, codes, x, block);
  }
};

}  // namespace jaxops
