// How a Hopper block moves data: TMA copies, and rings of barriers between its warpgroups.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cute/arch/copy_sm90.hpp>
// clang-format off: this header needs the one above
#include <cutlass/arch/barrier.h>
// clang-format on
#include <cutlass/arch/reg_reconfig.h>

#include "attention/problem.cuh"
#include "attention/tiles.cuh"

namespace jaxops::attention::sm90 {

// Warpgroup 0 is the producer: it starts the loads and draws the dropout mask. The two others are
// consumers, each with 64 rows of the block's tile.
constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kProducerWarps = 4, kConsumerWarps = 8;
constexpr int kBlockRows = 16 * kConsumerWarps;

template <class T, int kHead, bool kDropout>
struct Variant {};

// Calls `body` with the Variant that the problem needs.
template <class Body>
void with_variant(const Problem& p, Body&& body) {
  with_element_type(p, [&]<class T>(T) {
    with_flag(p.rates, [&]<class Dropout>(Dropout) {
      p.padded_head_size == 64 ? body(Variant<T, 64, Dropout::value>{})
                               : body(Variant<T, 128, Dropout::value>{});
    });
  });
}

// Through a shuffle, so that the compiler knows it to be uniform.
__device__ __forceinline__ int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Describes a (batch, length, heads, head_size) array to TMA, in boxes of `rows` x 64. What lies
// outside the array reads as zero and is not written, which pads lengths and head sizes for free.
inline CUtensorMap tensor_map(const Problem& p, const void* data, int length, int heads, int rows) {
  static const auto encode = [] {
    void* function = nullptr;  // from the driver, to which the module is not linked
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[4] = {cuuint64_t(p.head_size), cuuint64_t(heads), cuuint64_t(length),
                               cuuint64_t(p.batch)};
  const cuuint64_t strides[3] = {2 * sizes[0], 2 * sizes[0] * heads, 2 * sizes[0] * heads * length};
  const cuuint32_t box[4] = {64, 1, cuuint32_t(rows), 1}, steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "TMA cannot address an array of this size or alignment");
  return map;
}

// kStages slots that pass from writers to the consumer warps and back. Both sides number their
// uses of the ring from 0. One lane signals for its warp, unless kEveryLane: racecheck does not
// follow such a signal, and reports races on data that threads read themselves, not by wgmma.
template <class Slot, int kStages, bool kEveryLane = false>
class Ring {
 public:
  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];

    // For each use, so many threads call `expect` and so many warps `publish`.
    __device__ void init(int loaders, int writing_warps = 0) {
      constexpr int kLanes = kEveryLane ? 32 : 1;
      for (int i = 0; i < kStages; ++i) {
        full[i].init(loaders + writing_warps * kLanes);
        empty[i].init(kConsumerWarps * kLanes);
      }
    }
  };

  __device__ Ring(Slot (&slots)[kStages], Barriers& barriers)
      : slots_(slots), barriers_(barriers) {}

  __device__ Slot& operator[](unsigned use) const { return slots_[use % kStages]; }

  __device__ Slot& wait_empty(unsigned use) const {
    barriers_.empty[use % kStages].wait((use / kStages & 1) ^ 1);
    return (*this)[use];
  }
  __device__ Slot& wait_full(unsigned use) const {
    barriers_.full[use % kStages].wait(use / kStages & 1);
    return (*this)[use];
  }

  // Called by one thread. Returns the barrier for the copies to signal.
  __device__ uint64_t* expect(unsigned use, int bytes) const {
    barriers_.full[use % kStages].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&barriers_.full[use % kStages]);
  }

  // Each is called by a whole warp.
  __device__ void publish(unsigned use) const { arrive(barriers_.full[use % kStages]); }
  __device__ void release(unsigned use) const { arrive(barriers_.empty[use % kStages]); }

 private:
  __device__ static void arrive(cutlass::arch::ClusterBarrier& barrier) {
    __syncwarp();
    if (kEveryLane || lane() == 0) barrier.arrive();
  }

  Slot* slots_;
  Barriers& barriers_;
};

struct Coordinates {
  int batch, row, head;
};

template <int kRows, int kColumns>
__device__ __forceinline__ void load_tile(SharedTile<kRows, kColumns>& tile, const CUtensorMap& map,
                                          uint64_t* barrier, Coordinates at) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 tile.chunks[panel], 64 * panel, at.head, at.row, at.batch);
  }
}

// For a ring of plain tiles: the first warp waits for the slot, and one of its threads fills it.
__device__ __forceinline__ void load_into(const auto& ring, unsigned use, const CUtensorMap& map,
                                          Coordinates at) {
  auto& tile = ring.wait_empty(use);
  if (cute::elect_one_sync()) load_tile(tile, map, ring.expect(use, sizeof tile), at);
}

// Writes 64 columns of a warp's operand, from `column` on, to the rows of a tile from `row` on.
template <int kRows, int kColumns, int kWide>
__device__ __forceinline__ void store_panel(SharedTile<kRows, kColumns>& tile, int row, int panel,
                                            const Operand<kWide>& operand, int column) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t* pairs = operand.pairs + column / 4 + 4 * k;
    uint4& chunk = tile.chunk(row + lane() % 16, 8 * panel + 2 * k + lane() / 16);
    cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  reinterpret_cast<cute::uint128_t&>(chunk));
  }
}

// A warp's way out to global memory: two buffers that TMA empties in turn. No other warp is
// involved, so results leave without a barrier.
class Outbox {
 public:
  using Buffer = SharedTile<16, 64>;

  __device__ explicit Outbox(Buffer (&buffers)[2]) : buffers_(buffers) {}

  template <int kColumns>
  __device__ __forceinline__ void store(const Operand<kColumns>& rows, const CUtensorMap& map,
                                        Coordinates at) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 64) {
      send([&](Buffer& buffer) { store_panel(buffer, 0, 0, rows, column); },
           [&](Buffer& buffer) {
             cute::SM90_TMA_STORE_4D::copy(&map, &buffer, column, at.head, at.row, at.batch);
           });
    }
  }

  // Adds a tile to global memory in the order of the accumulators.
  __device__ __forceinline__ void add(const Tile<64>& tile, float* destination) {
    constexpr int kCount = sizeof(Buffer) / sizeof(float) / 32;
#pragma unroll
    for (int first = 0; first < 32; first += kCount) {
      send(
          [&](Buffer& buffer) {
#pragma unroll
            for (int i = 0; i < kCount; ++i) {
              reinterpret_cast<float*>(&buffer)[32 * i + lane()] = tile.values[first + i];
            }
          },
          [&](Buffer& buffer) {
            asm volatile(
                "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                :
                : "l"(destination + 32 * first), "r"(cute::cast_smem_ptr_to_uint(&buffer)),
                  "n"(sizeof(Buffer))
                : "memory");
          });
    }
  }

  // Waits until everything sent has arrived.
  __device__ void flush() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

 private:
  template <class Fill, class Copy>
  __device__ __forceinline__ void send(Fill fill, Copy copy) {
    Buffer& buffer = buffers_[sent_++ % 2];
    cute::tma_store_wait<1>();
    __syncwarp();
    fill(buffer);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) copy(buffer), cute::tma_store_arrive();
    __syncwarp();  // or ptxas takes the enclosing loops for divergent, and shuns uniform registers
  }

  Buffer* buffers_;
  unsigned sent_ = 0;
};

}  // namespace jaxops::attention::sm90
