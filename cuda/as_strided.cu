// A dense copy of a strided view. With strides of zero, it fills an array with one value.
#include "common/elementwise.cuh"

namespace jaxops {
namespace {

constexpr int kMaxRank = 8;

template <class Bits>
struct Gather {
  const Bits* x;
  int64_t x_size;
  Bits* y;
  int rank;
  int64_t extents[kMaxRank], strides[kMaxRank];  // innermost first

  struct Run {
    const Bits* source;
    int64_t length;  // the elements left in the innermost dimension
  };

  __device__ Run locate(int64_t item, uint64_t index) const {
    Run run{x + item * x_size, kPack};
#pragma unroll 1
    for (int d = 0; d + 1 < rank; ++d) {
      const uint64_t outer = index / extents[d], inner = index - outer * extents[d];
      run.source += inner * strides[d];
      if (d == 0) run.length = extents[0] - inner;
      index = outer;
    }
    run.source += index * strides[rank - 1];
    return run;
  }

  __device__ Pack<Bits> load(auto site) const {
    const Run run = locate(site.item, site.index);
    if (site.count == kPack && run.length >= kPack) {
      return make_pack([&](int i) { return run.source[i * strides[0]]; });
    }
    Pack<Bits> pack{};
#pragma unroll 1
    for (int i = 0; i < kPack; ++i) {
      pack.shift_in(i < site.count ? *locate(site.item, site.index + i).source : Bits{});
    }
    return pack;
  }
  __device__ bool prepare(int64_t) const { return false; }
  __device__ void apply(bool, auto site, const Pack<Bits>& pack) const { site.store(y, pack); }
};

void as_strided(Call& call) {
  const Buffer x = call.input("x"), y = call.output("y");
  const auto extents = call.integers("extents"), strides = call.integers("strides");
  const int rank = extents.size();
  require(rank >= 1 && rank <= kMaxRank && strides.size() == extents.size(),
          "extents and strides must have the same length, from 1 to 8");
  with_type<float, bf16, f16, int32_t>(x, [&]<class T>(T) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    Gather<Bits> op{reinterpret_cast<Bits*>(data<T>(x, x.size)), x.size,
                    reinterpret_cast<Bits*>(data<T>(y, y.size)), rank};
    int64_t room = x.size - 1, unplaced = y.size;
    for (int d = 0; d < rank; ++d) {
      const int64_t extent = op.extents[d] = extents[rank - 1 - d];
      const int64_t stride = op.strides[d] = strides[rank - 1 - d];
      require(extent > 0 && unplaced % extent == 0, "the extents must make up y");
      require(extent == 1 || (stride >= 0 && stride <= room / (extent - 1)),
              "the strides must stay within x");
      room -= (extent - 1) * stride, unplaced /= extent;
    }
    require(unplaced == 1, "the extents must make up y");
    map<2>(call, y, op);
  });
}

JAXOPS_REGISTER(as_strided);

}  // namespace
}  // namespace jaxops
