// The casts of arrays that exist: inputs, weights and cotangents.
#include <vector>

#include "fp8/sm90/rows.cuh"
#include "fp8/sm90/tiles.cuh"

namespace jaxops::fp8 {
namespace {

struct Arrays {
  static constexpr int kPlanes = 1, kJoined = 1, kRowsAtOnce = 8;
  static constexpr bool kSums = false, kShares = false;

  const bf16* arrays[kMostPlanes];

  struct Line {};
  __device__ Line line(const Spot&) const { return {}; }

  __device__ __forceinline__ uint4 load(const Spot& spot) const {
    if (!spot.exists()) return {};
    return __ldg(reinterpret_cast<const uint4*>(arrays[spot.part] + spot.in(spot.own)));
  }

  __device__ __forceinline__ Values<1> values(uint4 loaded, Line, const Spot&) const {
    return {widened(loaded)};
  }
};

struct Operands {
  Sheet sheet;
  Arrays source{};
  std::vector<int> widths;

  explicit Operands(Call& call) : sheet(Sheet::read(call)) {
    require(call.integer("parts") <= kMostPlanes, "there are too many arrays");
    for (int i = 0; i < call.integer("parts"); ++i) {
      const Buffer array = input(call, "array", i);
      widths.push_back(width_of(array));
      source.arrays[i] = data<bf16>(array, sheet.order ? array.size : sheet.all_rows() * widths[i]);
    }
  }
};

void fp8_rows(Call& call) {
  const Operands in(call);
  RowCast<Arrays>::run(call, in.source, in.sheet, in.widths[0], 0);
}

void fp8_maxima(Call& call) {
  const Operands in(call);
  find_maxima(call, in.source, in.sheet, in.widths);
}

void fp8_codes(Call& call) {
  const Operands in(call);
  write_codes(call, in.source, in.sheet, in.widths);
}

JAXOPS_REGISTER(fp8_rows);
JAXOPS_REGISTER(fp8_maxima);
JAXOPS_REGISTER(fp8_codes);

}  // namespace
}  // namespace jaxops::fp8
