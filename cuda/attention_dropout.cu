// Attention's dropout mask, alone or applied to stored probabilities.
//
// Each lane makes one word of the mask, for 32 elements of a row. The warp then deals its words out
// a byte at a time, so that neighbouring lanes move neighbouring packs.
#include <cuda_fp8.h>

#include "common/pack.cuh"
#include "jaxops/attention_dropout.cuh"

namespace jaxops {
namespace {

constexpr int kWord = 32, kWarps = 8, kThreads = kWord * kWarps, kPacksPerWord = kWord / kPack;
constexpr uint32_t kAllLanes = ~0u;

struct Args {
  const uint32_t* seeds;   // for each item: a key's two words
  const uint32_t* places;  // for each item: the offset's two words, then batch, head, query and key
  const float* rates;
  const void* probs;
  void* out;
  int64_t items, batch, heads, rows, columns;
  bool transposed, in_sign_bit;

  __host__ __device__ int64_t all_heads() const { return items * batch * heads; }
  __host__ __device__ int64_t words_per_row() const { return ceil_div(columns, kWord); }

  // A warp takes 32 consecutive words or, if transposed, the same word of 32 consecutive rows.
  __host__ __device__ int64_t warps_per_head() const {
    return transposed ? ceil_div(rows, kWord) * words_per_row()
                      : ceil_div(rows * words_per_row(), kWord);
  }
};

// A format has the unsigned type that stores an element, and scales such an element.
template <class T, class Unsigned>
struct Float {
  using Bits = Unsigned;
  static __device__ Bits scaled(Bits bits, float scale) {
    T value;
    memcpy(&value, &bits, sizeof bits);
    value = T(float(value) * scale);
    memcpy(&bits, &value, sizeof bits);
    return bits;
  }
};

// Overflow is not saturated, as in XLA's conversion.
template <__nv_fp8_interpretation_t kKind>
struct Float8 {
  using Bits = uint8_t;
  static __device__ Bits scaled(Bits bits, float scale) {
    const float value = __half2float(__nv_cvt_fp8_to_halfraw(bits, kKind));
    return __nv_cvt_float_to_fp8(value * scale, __NV_NOSAT, kKind);
  }
};

struct Mask {
  using Bits = uint8_t;
};

// Bit i is set if the score of `query` and `key + i` is kept.
__device__ uint32_t keep_bits_from(const AttentionDropout& dropout, uint32_t query, uint32_t key) {
  const uint32_t bits = dropout.keep_bits(query, key / kWord);
  if (key % kWord == 0) return bits;
  return __funnelshift_r(bits, dropout.keep_bits(query, key / kWord + 1), key % kWord);
}

// Transposes the 32 x 32 bits of a warp, by swapping off-diagonal blocks of each size.
__device__ uint32_t transpose_bits(uint32_t bits, int lane) {
  uint32_t low = 0xFFFF;
#pragma unroll
  for (int size = 16; size > 0; size /= 2, low ^= low << size) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, size);
    bits =
        lane & size ? (bits & ~low) | (other >> size & low) : (bits & low) | (other & low) << size;
  }
  return bits;
}

template <class Format, bool kWhole>
__global__ void __launch_bounds__(kThreads) drop(const __grid_constant__ Args args) {
  using Bits = typename Format::Bits;
  constexpr bool kMask = std::is_same_v<Format, Mask>;
  const int lane = threadIdx.x;
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  const int64_t head = int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
  if (warp >= args.warps_per_head() || head >= args.all_heads()) return;

  const int64_t index = args.transposed ? warp : warp * kWord + lane;
  const int64_t outer = index / args.words_per_row();
  const int64_t row = args.transposed ? outer * kWord + lane : outer;
  const int64_t column = (index - outer * args.words_per_row()) * kWord;
  const int64_t offset = (head * args.rows + row) * args.columns + column;
  const int count = row < args.rows ? min(args.columns - column, int64_t{kWord}) : 0;

  // The loads come first, so that Philox runs while they are in flight.
  const int skipped = lane % kPacksPerWord * kPack;
  const auto owner = [&](int turn) { return (turn * kWord + lane) / kPacksPerWord; };
  Site<kWhole> sites[kPacksPerWord];
  Pack<Bits> packs[kPacksPerWord] = {};
#pragma unroll
  for (int turn = 0; turn < kPacksPerWord; ++turn) {
    sites[turn].offset = __shfl_sync(kAllLanes, offset, owner(turn)) + skipped;
    sites[turn].count = __shfl_sync(kAllLanes, count, owner(turn)) - skipped;
    if (!kMask && sites[turn].count > 0) {
      packs[turn] = sites[turn].load(static_cast<const Bits*>(args.probs));
    }
  }

  const int64_t entry = head / args.heads, item = entry / args.batch;
  const uint32_t* place = args.places + 6 * item;
  const auto rule = DropoutRule::from_rate(args.rates[item]);
  const AttentionDropout dropout(
      Stream::from_key(args.seeds + 2 * item, uint64_t{place[1]} << 32 | place[0]), rule,
      place[2] + (entry - item * args.batch), place[3] + (head - entry * args.heads));
  uint32_t word = keep_bits_from(dropout, place[4] + (args.transposed ? column + lane : row),
                                 place[5] + (args.transposed ? row - lane : column));
  if (args.transposed) word = transpose_bits(word, lane);

#pragma unroll
  for (int turn = 0; turn < kPacksPerWord; ++turn) {
    const uint32_t keep = __shfl_sync(kAllLanes, word, owner(turn)) >> skipped;
    if (sites[turn].count <= 0) continue;
    const auto result = make_pack([&](int i) -> Bits {
      const bool kept = keep >> i & 1;
      if constexpr (kMask) {
        return kept;
      } else {
        constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
        if (args.in_sign_bit) return packs[turn][i] ^ (kept ? 0 : kSign);
        return kept ? Format::scaled(packs[turn][i], rule.scale) : 0;
      }
    });
    sites[turn].store(static_cast<Bits*>(args.out), result);
  }
}

template <class Format>
void launch(Call& call, const Args& args) {
  const int64_t blocks = ceil_div(args.warps_per_head(), kWarps);
  const int64_t layers = ceil_div(args.all_heads(), 65535);
  require(blocks <= INT32_MAX && layers <= 65535, "there are too many heads for one launch");
  const dim3 grid(blocks, ceil_div(args.all_heads(), layers), layers);
  const auto addresses = uintptr_t(args.probs) | uintptr_t(args.out);
  with_flag(args.columns % kPack == 0 && addresses % 16 == 0, [&]<class Whole>(Whole) {
    drop<Format, Whole::value><<<grid, dim3(kWord, kWarps), 0, call.stream()>>>(args);
  });
}

// Without probabilities, the result is the mask.
void attention_dropout(Call& call) {
  const Buffer seed = call.input("seed"), place = call.input("place"), rate = call.input("rate");
  const Buffer probs = call.input("probs"), out = call.output("out");
  require(out.shape.size() == 4, "the result must have four dimensions");
  if (!out) return;
  const Args args{.seeds = data<uint32_t>(seed, 2),
                  .places = data<uint32_t>(place, 6),
                  .rates = data<float>(rate, 1),
                  .probs = out.dtype == DType::kBool ? nullptr : probs.checked(out.dtype, out.size),
                  .out = out.data,
                  .items = out.batch,
                  .batch = out.dim(0),
                  .heads = out.dim(1),
                  .rows = out.dim(2),
                  .columns = out.dim(3),
                  .transposed = call.integer("transposed") != 0,
                  .in_sign_bit = call.integer("in_sign_bit") != 0};
  switch (out.dtype) {
    case DType::kBool:
      return launch<Mask>(call, args);
    case DType::kF32:
      return launch<Float<float, uint32_t>>(call, args);
    case DType::kBF16:
      return launch<Float<bf16, uint16_t>>(call, args);
    case DType::kF16:
      return launch<Float<f16, uint16_t>>(call, args);
    case DType::kF8E4M3:
      return launch<Float8<__NV_E4M3>>(call, args);
    case DType::kF8E5M2:
      return launch<Float8<__NV_E5M2>>(call, args);
    default:
      fail("probs has a dtype that this kernel does not take");
  }
}

JAXOPS_REGISTER(attention_dropout);

}  // namespace
}  // namespace jaxops
