// A matrix product on Hopper whose sums go to an epilogue.
//
// It joins three parts: a main loop (main_loop.cuh), a schedule (schedule.cuh) and an epilogue
// (epilogue.cuh). Pairs of persistent blocks take the schedule's tiles from a counter. Two
// warpgroups multiply, and one of their warps starts the loads, since a fourth warpgroup would
// leave too few registers for a wgmma of 256 columns. The third finishes the previous tile
// meanwhile. It gets that tile through shared memory, rounded to 16 bits and as packs, so an
// epilogue is elementwise code with registers of its own. Only float32 results skip it
// (floats.cuh).
#pragma once

#include "products/sm90/epilogue.cuh"
#include "products/sm90/floats.cuh"
#include "products/sm90/main_loop.cuh"
#include "products/sm90/schedule.cuh"
#include "tiles/launch.cuh"

namespace jaxops::products::sm90 {

// On a barrier of any block of the cluster.
__device__ __forceinline__ void arrive_if(bool wanted, uint32_t address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }"
      :
      : "r"(uint32_t{wanted}), "r"(address));
}

template <MainLoop Loop, Schedule Tiles, class Epilogue>
struct Product {
  Loop loop;
  Tiles schedule;
  Epilogue epilogue;
  TileCounter counter;

  // Their chores hold up their warpgroups, so each has one.
  static constexpr int kTicketWarp = 2, kLoadingWarp = 7;
  static constexpr int kStages = Loop::kStages;
  static constexpr bool kSends = std::is_same_v<Epilogue, SendFloats>;
  static constexpr bool kCarries = requires { typename Loop::Carry; };
  static constexpr bool kCanGather = requires { typename Loop::Gatherer; };
  static constexpr int kMultiplyingRegisters = [] {
    if constexpr (requires { Loop::kRegisters; }) return Loop::kRegisters;
    return 176;
  }();

  // Step `use`, counted through all tiles, has the gate and the stage `use % kStages`.
  struct Gate {
    cutlass::arch::ClusterTransactionBarrier full;
    cutlass::arch::ClusterBarrier passed;  // Both blocks have read the stage before this one.
  };
  // Beside four stages there is room for half of a tile. The other half waits in registers. Each of
  // a band's two warps has a slot, which it refills while the epilogue reads the other's.
  using Quarters = Ring<Quarter, 2, true>;

  struct Shared {
    Loop::Stage stages[kStages];
    union {
      Quarter quarter_slots[kBands][2];
      SendFloats::Buffers outboxes[kConsumerWarps];
    };
    Gate gates[kStages];
    Quarters::Barriers quarter_barriers[kBands];
    Tickets tickets;

    __device__ Quarters quarters(int band) { return {quarter_slots[band], quarter_barriers[band]}; }
  };

  __device__ bool takes_tickets() const {
    return rank_in_pair() == 0 && threadIdx.x == 32 * kTicketWarp;
  }

  // Each pair takes numbers until it gets one that is no tile's.
  __device__ __forceinline__ int take_ticket() const {
    return counter.take(schedule.tiles() + gridDim.x / kPair);
  }

  // Stands in for the Gatherer of a main loop that has none.
  struct Idle {
    __device__ void find(const Loop&, const Work&) {}
    __device__ void copy(const Loop&, Loop::Stage&, int) {}
  };
  static auto gatherer() {
    if constexpr (kCanGather)
      return typename Loop::Gatherer{};
    else
      return Idle{};
  }

  __device__ bool gathers() const {
    if constexpr (kCanGather) return loop.numbers;
    return false;
  }

  // Goes through the pair's steps ahead of its products. The two warps with chores have one, or all
  // if they gather.
  struct Scout {
    Work work;
    Cursor at;
    int later;  // the tile's steps after the cursor's
    int ticket;
    unsigned turn;
    decltype(gatherer()) rows;
  };

  __device__ __forceinline__ void move_on(Shared& shared, Scout& scout) const {
    if (scout.later == 0) {
      scout.work = schedule[shared.tickets.wait(scout.turn++)];
      scout.later = scout.work.steps;
      if (gathers() && scout.later) scout.rows.find(loop, scout.work);
    }
    scout.at = loop.seek(scout.work, scout.work.steps - scout.later);
    scout.later -= scout.at.steps;
  }

  // Starts the loads for step `use`, once `wait()` has returned.
  __device__ __forceinline__ void load(Shared& shared, Scout& scout, int warp, unsigned use,
                                       auto wait) const {
    if (scout.at.steps == 0) return;
    auto& stage = shared.stages[use % kStages];
    auto& full = shared.gates[use % kStages].full;
    if (gathers()) {
      scout.rows.copy(loop, stage, scout.at.term);
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    }
    --scout.at.steps;
    if (warp == kLoadingWarp) {
      wait();
      if (cute::elect_one_sync()) {
        full.arrive_and_expect_tx(sizeof stage - gathers() * sizeof stage.left);
        loop.load(stage, reinterpret_cast<uint64_t*>(&full), scout.work, scout.at);
      }
      __syncwarp();
    } else if (const int left = scout.at.steps + scout.later; left <= 3) {
      // As late as hides the counter's delay, since a tile that is taken early may wait for long.
      if (takes_tickets()) {
        if (left == min(3, scout.work.steps - 1)) scout.ticket = take_ticket();
        if (left == min(1, scout.work.steps - 1)) shared.tickets.publish(scout.turn, scout.ticket);
      }
      __syncwarp();
    }
    scout.at.term += Loop::kStride;
    if (scout.at.steps == 0) [[unlikely]]
      move_on(shared, scout);
  }

  // A warp's rows 0 to 7, or 8 to 15.
  struct Rounded {
    uint32_t pairs[kTileColumns / 8];
  };

  __device__ __forceinline__ static Rounded round(Tile<kTileColumns>& sums, int half) {
    const auto both = to_operand<typename Epilogue::Rounded>(sums);
    Rounded rows;
#pragma unroll
    for (int j = 0; j < kTileColumns / 8; ++j) rows.pairs[j] = both.pairs[2 * j + half];
    return rows;
  }

  // A warp counts the `Rounded` that it has `sent`.
  __device__ static unsigned use_of(int warp, unsigned sent) { return 2 * sent + warp % 2; }

  __device__ __forceinline__ static void hand_over(Shared& shared, int warp, unsigned sent,
                                                   const Rounded& rows) {
    const Quarters quarters = shared.quarters(warp / 2);
    Quarter& quarter = quarters.wait_empty(use_of(warp, sent));
#pragma unroll
    for (int j = 0; j < kTileColumns / 8; j += 4) {
      uint4& chunk = quarter.chunk(lane() % 8, j / 8 * 8 + (j % 8 + lane() / 8) % 8);
      cute::SM90_U32x4_STSM_N::copy(rows.pairs[j], rows.pairs[j + 1], rows.pairs[j + 2],
                                    rows.pairs[j + 3], reinterpret_cast<cute::uint128_t&>(chunk));
    }
    quarters.publish(use_of(warp, sent));
  }

  __device__ __forceinline__ void multiply(Shared& shared, int warp) const {
    Scout scout{};
    if (gathers() || warp == kLoadingWarp || (warp == kTicketWarp && rank_in_pair() == 0)) {
      move_on(shared, scout);
    }
#pragma unroll 1
    for (int use = 0; use < kStages - 1; ++use) load(shared, scout, warp, use, [] {});

    // A lane signals to each block, since both write to a stage.
    const uint32_t passed =
        cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.gates[0].passed), lane() % kPair);
    typename Loop::Sums sums;
    unsigned use = 0, turn = 0;
    const auto step = [&](bool first) {
      Gate& gate = shared.gates[use % kStages];
      const unsigned phase = use / kStages % 2;
      gate.full.wait(phase);
      if (gathers()) cutlass::arch::fence_view_async_shared();
      sums.add(loop, shared.stages[use % kStages], warp, first);
      arrive_if(lane() < kPair, passed + use % kStages * sizeof(Gate));
      load(shared, scout, warp, use + kStages - 1, [&] { gate.passed.wait(phase); });
      ++use;
    };

    Rounded held{};
    for (Work work = schedule[shared.tickets.wait(0)]; work.steps;) {
      int end = work.steps;
      if constexpr (kCarries) end = Loop::first_run(end);
      const unsigned start = use, stop = use + end;
      const bool holds = !kSends && turn > 0;
#pragma unroll 1
      do {
        step(use == start);
      } while (holds && use != stop &&
               !shared.quarters(warp / 2).is_empty(use_of(warp, 2 * turn - 1)));
      if (holds) hand_over(shared, warp, 2 * turn - 1, held);
#pragma unroll 1
      while (use != stop) step(false);
      auto& total = sums.tile;
      wait_for<0>(total);
      if constexpr (kCarries)
        if (end < work.steps) {  // It has the registers that `held` has left.
          typename Loop::Carry carry{};
#pragma unroll 1
          while (end < work.steps) {
#pragma unroll
            for (int part = 0; part < Loop::Carry::kParts; ++part) {
              if (end == work.steps) break;
              carry.take_from(total, part);
              step(false);
              wait_for<0>(total);
              ++end;
            }
          }
          carry.give_to(total);
        }
      if constexpr (kSends) {
        epilogue.send(shared.outboxes[warp], total, work.row + 16 * warp, work.column);
      } else {
        hand_over(shared, warp, 2 * turn, round(total, 0));
        held = round(total, 1);
      }
      work = schedule[shared.tickets.wait(++turn)];
    }
    if constexpr (kSends) {
      epilogue.finish();
    } else if (turn > 0) {
      hand_over(shared, warp, 2 * turn - 1, held);
    }
  }

  __device__ __forceinline__ void finish(Shared& shared, int band) const {
    const auto each_band = [&](const auto&... prepared) {
      for (unsigned turn = 0;; ++turn) {
        const Work work = schedule[shared.tickets.wait(turn)];
        if (work.steps == 0) break;
        const auto upcoming = [&] { return schedule[shared.tickets.wait(turn + 1)]; };
        const Band<Epilogue, Quarters, decltype(upcoming)> rows{
            {work}, work.row + band * kBandRows, shared.quarters(band), turn, upcoming};
        epilogue.apply(rows, prepared...);
      }
    };
    if constexpr (requires { epilogue.prepare(); }) {
      each_band(epilogue.prepare());
    } else {
      each_band();
    }
  }

  __device__ __forceinline__ void run() const {
    Shared& shared = shared_memory<Shared>();
    const int ticket = takes_tickets() ? take_ticket() : 0;
    if (threadIdx.x == 32) loop.prefetch();
    if (threadIdx.x == 0) {
      for (Gate& gate : shared.gates) {
        gate.full.init(1 + gathers() * 32 * kConsumerWarps);
        gate.passed.init(kPair * kConsumerWarps);
      }
      for (auto& barriers : shared.quarter_barriers) barriers.init(0, 1, 1);
      shared.tickets.init();
      cutlass::arch::fence_barrier_init();
    }
    cute::cluster_sync();
    if (takes_tickets()) shared.tickets.publish(0, ticket);
    __syncwarp();
    const int warp = warp_number();
    if (warp < kConsumerWarps) {
      become_consumer<kMultiplyingRegisters>();
      multiply(shared, warp);
    } else {
      become_producer<kMultiplyingRegisters>();
      if constexpr (!kSends) finish(shared, warp - kConsumerWarps);
    }
    cute::cluster_sync();  // The other block may still signal to this one.
  }
};

template <class Parts>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kPair)
    parts_kernel(const __grid_constant__ Parts parts) {
  parts.run();
}

template <MainLoop Loop, Schedule Tiles, class Epilogue>
void multiply(cudaStream_t stream, TileCounter counter, const Loop& loop, const Tiles& schedule,
              const Epilogue& epilogue) {
  using Parts = Product<Loop, Tiles, Epilogue>;
  constexpr auto kKernel = parts_kernel<Parts>;
  constexpr int kBytes = sizeof(typename Parts::Shared);
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  // A pair needs two multiprocessors of one group, and some GPUs have groups of odd size.
  const cudaLaunchConfig_t one{kPair, kThreads, kBytes};
  int pairs = 0;
  check(cudaOccupancyMaxActiveClusters(&pairs, kKernel, &one));
  kKernel<<<kPair * std::min(pairs, schedule.most_tiles()), kThreads, kBytes, stream>>>(
      Parts{loop, schedule, epilogue, counter});
}

// The usual case: all of a (rows, columns) result.
template <MainLoop Loop, class Epilogue>
void multiply(cudaStream_t stream, TileCounter counter, int64_t rows, int64_t columns,
              const auto& factors, Right right, const Epilogue& epilogue) {
  const Loop loop = Loop::of(rows, columns, factors, right);
  multiply(stream, counter, loop, Rectangle::of(rows, columns, loop.width, loop.steps), epilogue);
}

}  // namespace jaxops::products::sm90
