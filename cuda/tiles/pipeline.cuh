// How a Hopper block moves data: TMA copies, and rings of barriers between its warpgroups.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cute/arch/copy_sm90.hpp>
// clang-format off: this header needs the one above
#include <cutlass/arch/barrier.h>
// clang-format on
#include <cutlass/arch/reg_reconfig.h>

#include "tiles/tiles.cuh"

namespace jaxops::tiles {

// Warpgroup 0 is the producer, which starts the loads. The two others are consumers, which
// multiply.
constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kProducerWarps = 4, kConsumerWarps = 8;

// A block starts with 168 registers a thread. The producer gives up those that the consumers take.
template <int kConsumerRegisters>
__device__ __forceinline__ void become_producer() {
  cutlass::arch::warpgroup_reg_dealloc<3 * 168 - 2 * kConsumerRegisters>();
}
template <int kConsumerRegisters>
__device__ __forceinline__ void become_consumer() {
  cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
}

// Through a shuffle, so that the compiler knows it to be uniform.
__device__ __forceinline__ int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Describes an array of 16-bit elements or floats to TMA, in boxes of `rows` x 128 bytes. The
// dimensions are the columns, the heads, the rows and any others. What lies outside reads as zero
// and is not written.
template <int kRank, class T = uint16_t>
CUtensorMap tensor_map(void* data, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], cuuint32_t rows) {
  static const auto encode = [] {
    void* function = nullptr;  // from the driver, to which the module is not linked
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t box[5] = {128 / sizeof(T), 1, rows, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
  const auto type =
      std::is_same_v<T, float> ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, kRank, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "TMA cannot address an array of this size or alignment");
  return map;
}

// For `Outbox::store`.
inline CUtensorMap store_map(const Array& array, cuuint64_t batch) {
  const cuuint64_t size = array.size, heads = array.heads, length = array.length;
  return tensor_map<4>(array.data, {size, heads, length, batch},
                       {2 * size, 2 * size * heads, 2 * size * heads * length}, 16);
}

// For `load_tile`, which reads any number of rows and fills the rest of its tile with zeros. A box
// starts that many rows before the end of a dimension of kFar rows. The next dimension moves it to
// the rows wanted, and the last takes the kFar rows off again, as addresses wrap round at 2^64.
constexpr int kFar = 1 << 30;
inline CUtensorMap load_map(void* data, cuuint64_t size, cuuint64_t heads, int rows) {
  const cuuint64_t row = 2 * size * heads;
  return tensor_map<5>(data, {size, heads, kFar, INT32_MAX, kFar + 1},
                       {2 * size, row, row, (cuuint64_t{1} << 34) - row}, rows);
}
inline CUtensorMap load_map(const Array& array, int rows) {
  return load_map(array.data, array.size, array.heads, rows);
}

__device__ __forceinline__ void prefetch_maps(const auto&... maps) {
  (cute::prefetch_tma_descriptor(&maps), ...);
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

    // For each use, so many threads call `expect` and so many warps `publish` and `release`.
    __device__ void init(int loaders, int writing_warps = 0, int reading_warps = kConsumerWarps) {
      constexpr int kLanes = kEveryLane ? 32 : 1;
      for (int i = 0; i < kStages; ++i) {
        full[i].init(loaders + writing_warps * kLanes);
        empty[i].init(reading_warps * kLanes);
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
  // Each is called by a whole warp, which gets one answer.
  __device__ bool is_full(unsigned use) const {
    return __all_sync(~0u, barriers_.full[use % kStages].test_wait(use / kStages & 1));
  }
  __device__ bool is_empty(unsigned use) const {
    return __all_sync(~0u, barriers_.empty[use % kStages].test_wait((use / kStages & 1) ^ 1));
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

// Rows of one head, numbered through all batch entries.
struct Rows {
  int first, count, head;

  // Those from `at` on that lie within the first `present` of their batch entry.
  __device__ static Rows of(const Array& array, Coordinates at, int present) {
    return {at.batch * array.length + min(at.row, present), max(present - at.row, 0), at.head};
  }
};

template <int kRows, int kColumns>
__device__ __forceinline__ void load_tile(SharedTile<kRows, kColumns>& tile, const CUtensorMap& map,
                                          uint64_t* barrier, Rows rows) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    cute::SM90_TMA_LOAD_5D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 tile.chunks[panel], 64 * panel, rows.head, kFar - rows.count,
                                 rows.first + rows.count, int{kFar});
  }
}

// For a ring of plain tiles: the first warp waits for the slot, and one of its threads fills it.
__device__ __forceinline__ void load_into(const auto& ring, unsigned use, const CUtensorMap& map,
                                          Rows rows) {
  auto& tile = ring.wait_empty(use);
  if (cute::elect_one_sync()) load_tile(tile, map, ring.expect(use, sizeof tile), rows);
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

// Adds a tile to global memory, as blocks of 16 x 8 in which each lane's elements are adjacent.
template <int kColumns>
__device__ __forceinline__ void add_directly(const Tile<kColumns>& tile, float* destination) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4) {
    const float* x = tile.values + i;
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(destination + 4 * lane() + 32 * i), "f"(x[0]), "f"(x[1]), "f"(x[2]),
                   "f"(x[3]));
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

  // Adds a tile to global memory, in the order of `add_directly`.
  template <int kColumns>
  __device__ __forceinline__ void add(const Tile<kColumns>& tile, float* destination) {
    constexpr int kCount = sizeof(Buffer) / sizeof(float) / 32;
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += kCount) {
      send(
          [&](Buffer& buffer) {
#pragma unroll
            for (int i = 0; i < kCount; i += 4) {
              const float* x = tile.values + first + i;
              reinterpret_cast<float4*>(&buffer)[8 * i + lane()] = {x[0], x[1], x[2], x[3]};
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

}  // namespace jaxops::tiles
