// The main loop of products of e4m3 codes. Both operands lie along their terms.
#pragma once

#include "products/sm90/main_loop.cuh"

namespace jaxops::products::sm90 {

struct Coded {
  static constexpr int kTerms = 128, kStages = 4, kStride = kTerms / 2, kRegisters = 224;

  // Shared tiles and TMA count two codes as one element.
  struct Stage {
    SharedTile<kTileRows, kTerms / 2> left;
    SharedTile<kTileColumns, kTerms / 2> right;
  };

  struct Maps {
    CUtensorMap left, right;
  } maps[kMostParts];
  Summands<kMostParts> summands;
  bool stacked = false;  // whether each group has a right operand

  // `left` is (rows, terms), and `right` is (matrices, columns, terms).
  void set(int number, const void* left, const void* right, int64_t matrices, int64_t rows,
           int64_t columns, int64_t terms) {
    require(terms % 16 == 0, "fp8 needs widths that are multiples of 16");
    maps[number] = {matrix_map(left, 1, rows, terms / 2, kTileRows),
                    matrix_map(right, matrices, columns, terms / 2, kShare)};
    stacked = matrices > 1;
  }

  __device__ void prefetch() const { prefetch_maps(maps[0].left, maps[0].right); }

  __device__ __forceinline__ Cursor seek(const Work& work, int step) const {
    const auto [product, own, count] =
        summands.find(work, step + work.first_term / kTerms, work.steps - step);
    const int offset = work.alone ? 0 : rank_in_pair() * kShare;
    return {&maps[product].left, &maps[product].right, count,
            own * kStride,       work.column + offset, offset};
  }

  __device__ __forceinline__ void load(Stage& stage, uint64_t* full, const Work& work,
                                       const Cursor& at) const {
    const int matrix = stacked ? work.group : 0;
    cute::SM90_TMA_LOAD_3D::copy(at.left, full, kNormal, &stage.left, at.term, 0, work.row);
    if (!work.alone) {
      return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(at.right, full, kBothBlocks, kNormal,
                                                    stage.right.chunks[0][at.offset], at.term,
                                                    matrix, at.column);
    }
#pragma unroll
    for (int offset = 0; offset < kTileColumns; offset += kShare) {
      cute::SM90_TMA_LOAD_3D::copy(at.right, full, kNormal, stage.right.chunks[0][offset], at.term,
                                   matrix, at.column + offset);
    }
  }

  struct Sums {
    using Instruction = gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>;

    Tile<kTileColumns> tile{};

    __device__ __forceinline__ void add(const Coded&, Stage& stage, int warp, bool first) {
      const auto left = local(rows_of(stage.left, warp / 4 * 64));
      const auto right = local(rows_of(stage.right));
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kTerms / 32; ++k) {
        detail::issue<Instruction>(tile, !first || k > 0, left[k], right[k]);
      }
      cute::warpgroup_commit_batch();
      wait_for<1>();
    }
  };

  // The tensor cores keep about 14 bits of a running sum, and cut off the rest of each term. So
  // every four steps, a sum's top 16 bits move to a carry, and only what is left stays. That loses
  // nothing, in half the registers of a second tile. Sums of up to 1024 terms do without.
  __device__ static int first_run(int steps) { return steps <= 8 ? steps : 5; }

  struct Carry {
    // A word stands for two floats: itself, and itself shifted left. That spares a mask.
    uint32_t words[kTileColumns / 4];

    // A quarter of the columns before each step, while the other warpgroup multiplies. All at once
    // would hold up the loads, which have no time to spare.
    static constexpr int kParts = 4, kWords = kTileColumns / 4 / kParts;

    __device__ __forceinline__ void take_from(Tile<kTileColumns>& tile, int part) {
#pragma unroll
      for (int i = part * kWords; i < (part + 1) * kWords; ++i) {
        float &low = tile.values[2 * i], &high = tile.values[2 * i + 1];
        add(low, high, words[i], 1.0f);
        words[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        add(low, high, words[i], -1.0f);
      }
      pin(tile);
    }

    __device__ __forceinline__ void give_to(Tile<kTileColumns>& tile) const {
#pragma unroll
      for (int i = 0; i < kTileColumns / 4; ++i) {
        add(tile.values[2 * i], tile.values[2 * i + 1], words[i], 1.0f);
      }
    }

    // Where the high sum is zero, the word is a subnormal float, which must count as zero.
    __device__ __forceinline__ static void add(float& low, float& high, uint32_t word, float sign) {
      low += sign * __uint_as_float(word << 16);
      asm("add.ftz.f32 %0, %0, %1;" : "+f"(high) : "f"(sign * __uint_as_float(word)));
    }
  };
};

}  // namespace jaxops::products::sm90
