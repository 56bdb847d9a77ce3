// A matrix product on Hopper whose sums go to an epilogue, and never to global memory.
//
// It joins three parts: a main loop (main_loop.cuh), a schedule (schedule.cuh) and an epilogue
// (epilogue.cuh). Pairs of persistent blocks take the schedule's tiles from a counter. Two
// warpgroups multiply, and one of their warps starts the loads, since a fourth warpgroup would
// leave too few registers for a wgmma of 256 columns. The third finishes the previous tile
// meanwhile. It gets that tile through shared memory, rounded to 16 bits and as packs, so an
// epilogue is elementwise code with registers of its own.
#pragma once

#include "products/sm90/epilogue.cuh"
#include "products/sm90/main_loop.cuh"
#include "products/sm90/schedule.cuh"
#include "tiles/launch.cuh"

namespace jaxops::products::sm90 {

template <MainLoop Loop, Schedule Tiles, class Epilogue>
struct Product {
  Loop loop;
  Tiles schedule;
  Epilogue epilogue;
  TileCounter counter;

  static constexpr int kLoadingWarp = kConsumerWarps - 1;
  static constexpr bool kCarries = requires { typename Loop::Carry; };
  static constexpr bool kCanGather = requires { typename Loop::Gatherer; };
  static constexpr int kMultiplyingRegisters = [] {
    if constexpr (requires { Loop::kRegisters; }) return Loop::kRegisters;
    return 184;
  }();

  using Stages = Ring<typename Loop::Stage, Loop::kStages>;
  // Beside four stages there is room for half of a tile. The other half waits in registers. Each of
  // a band's two warps has a slot, which it refills while the epilogue reads the other's.
  using Quarters = Ring<Quarter, 2, true>;

  struct Shared {
    Loop::Stage stage_slots[Loop::kStages];
    Quarter quarter_slots[kBands][2];
    Stages::Barriers stage_barriers;
    Quarters::Barriers quarter_barriers[kBands];
    Tickets tickets;

    __device__ Stages stages() { return {stage_slots, stage_barriers}; }
    __device__ Quarters quarters(int band) { return {quarter_slots[band], quarter_barriers[band]}; }
  };

  __device__ bool takes_tickets() const {
    return rank_in_pair() == 0 && threadIdx.x == 32 * kLoadingWarp;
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

  // Goes through the pair's steps ahead of its products. One warp has one, or all if they gather.
  struct Loader {
    Work work;
    int step, ticket;
    unsigned turn;
    decltype(gatherer()) rows;
  };

  __device__ __forceinline__ void load(Shared& shared, Loader& at, int warp, unsigned use) const {
    if (at.work.steps == 0) return;
    auto& stage = shared.stages()[use];
    auto& full = shared.stage_barriers.full[use % Loop::kStages];
    if (gathers()) {
      at.rows.copy(loop, stage, at.step);
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    }
    if (!gathers() || warp == kLoadingWarp) {
      shared.stages().wait_empty(use);
      const int bytes = sizeof stage - gathers() * sizeof stage.left;
      if (cute::elect_one_sync()) full.arrive_and_expect_tx(bytes);
      loop.load(stage, reinterpret_cast<uint64_t*>(&full), at.work, at.step);
      __syncwarp();
    }
    const int left = at.work.steps - ++at.step, most = at.work.steps - 1;
    if (left > 3) return;
    // As late as hides the counter's delay, since a tile that is taken early may wait for long.
    if (takes_tickets()) {
      if (left == min(3, most)) at.ticket = counter.take();
      if (left == min(1, most)) shared.tickets.publish(at.turn + 1, at.ticket);
    }
    __syncwarp();
    if (left > 0) return;
    at.work = schedule[shared.tickets.wait(++at.turn)], at.step = 0;
    if (gathers() && at.work.steps) at.rows.find(loop, at.work);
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
    const auto release = [&](unsigned use) {  // in both blocks, since both write to the stage
      shared.stage_barriers.empty[use % Loop::kStages].arrive(lane(), lane() < kPair);
    };
    Work work = schedule[shared.tickets.wait(0)];
    Loader loader{gathers() || warp == kLoadingWarp ? work : Work{}};
    if (gathers() && work.steps) loader.rows.find(loop, work);
#pragma unroll 1
    for (int use = 0; use < Loop::kStages - 1; ++use) load(shared, loader, warp, use);

    typename Loop::Sums sums;
    Rounded held{};
    unsigned use = 0, turn = 0;
    for (; work.steps; work = schedule[shared.tickets.wait(++turn)]) {
      // Adds some steps to the sums, and waits for them. `after(last)` follows each.
      const auto run = [&](int from, int end, auto after) {
        int step = from;
#pragma unroll 1
        do {
          auto& stage = shared.stages().wait_full(use);
          if (gathers()) cutlass::arch::fence_view_async_shared();
          sums.add(loop, stage, warp, step == 0);
          if (step > from) release(use - 1);
          load(shared, loader, warp, use + Loop::kStages - 1);
          ++use, after(++step == end);
        } while (step < end);
        wait_for<0>(sums.tile);
        release(use - 1);
      };
      int end = work.steps;
      if constexpr (kCarries) end = Loop::first_run(end);
      bool holds = turn > 0;
      run(0, end, [&](bool last) {
        if (holds && (last || shared.quarters(warp / 2).is_empty(use_of(warp, 2 * turn - 1)))) {
          hand_over(shared, warp, 2 * turn - 1, held);
          holds = false;
        }
      });
      auto& total = sums.tile;
      if constexpr (kCarries)
        if (end < work.steps) {  // It has the registers that `held` has left.
          typename Loop::Carry carry{};
#pragma unroll 1
          while (end < work.steps) {
#pragma unroll
            for (int part = 0; part < Loop::Carry::kParts; ++part) {
              if (end == work.steps) break;
              carry.take_from(total, part);
              run(end, end + 1, [](bool) {});
              ++end;
            }
          }
          carry.give_to(total);
        }
      hand_over(shared, warp, 2 * turn, round(total, 0));
      held = round(total, 1);
    }
    if (turn > 0) hand_over(shared, warp, 2 * turn - 1, held);
  }

  __device__ __forceinline__ void finish(Shared& shared, int band) const {
    const auto each_band = [&](const auto&... prepared) {
      for (unsigned turn = 0;; ++turn) {
        const Work work = schedule[shared.tickets.wait(turn)];
        if (work.steps == 0) break;
        const Band<Epilogue, Quarters> rows{
            {work}, work.row + band * kBandRows, shared.quarters(band), turn};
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
    const int ticket = takes_tickets() ? counter.take() : 0;
    if (threadIdx.x == 32) loop.prefetch();
    if (threadIdx.x == 0) {
      shared.stage_barriers.init(1 + gathers() * 32 * kConsumerWarps, 0, kPair * kConsumerWarps);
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
      finish(shared, warp - kConsumerWarps);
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
  counter.reset(stream);
  kKernel<<<kPair * std::min(pairs, schedule.most_tiles()), kThreads, kBytes, stream>>>(
      Parts{loop, schedule, epilogue, counter});
}

// The usual case: all of a (rows, columns) result. `factors` is one `Factors`, or a span of them.
template <MainLoop Loop, class Epilogue>
void multiply(cudaStream_t stream, TileCounter counter, int64_t rows, int64_t columns,
              const auto& factors, Right right, const Epilogue& epilogue) {
  const Loop loop = Loop::of(rows, columns, factors, right);
  multiply(stream, counter, loop, Rectangle::of(rows, columns, loop.width, loop.steps), epilogue);
}

}  // namespace jaxops::products::sm90
