// A segment is a run of the input that one warp owns. Its few large entries are copied, in order,
// to a shortlist, and later passes read only that. If they do not fit, those read the run again.
#pragma once

#include "sparsify/magnitude.cuh"

namespace jaxops::sparsify {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

// The shuffle shows the compiler that all lanes agree, so it drops its checks for divergence.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// Keeps a pointer in registers. The compiler would otherwise rebuild it at every store.
template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The lanes of a warp for which a condition holds.
struct Vote {
  uint32_t lanes;

  __device__ explicit Vote(bool condition) : lanes(__ballot_sync(kAllLanes, condition)) {}
  __device__ int count() const { return __popc(lanes); }
  __device__ int before_me() const { return __popc(lanes & ((1u << threadIdx.x % kWarp) - 1)); }
};

template <class T>
struct alignas(2 * sizeof(T)) Entry {
  T value;
  std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t> position;  // within the segment
};

// Calls `visit(from[i], i, i < count)` on all lanes for each row of 32 positions, in order, until
// `enough()`. One element to a lane makes a vote a prefix sum and suits any alignment. The loads
// of kRows rows are in flight together.
template <int kRows, class Element, class Visit, class Enough>
__device__ __forceinline__ void for_each_row(const Element* from, int count, Visit visit,
                                             Enough enough) {
  const int lane = threadIdx.x % kWarp;
  int start = 0;
#pragma unroll 1
  for (; start + kRows * kWarp <= count; start += kRows * kWarp) {
    const Element* column = from + start + lane;
    Element held[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) held[row] = column[row * kWarp];
#pragma unroll
    for (int row = 0; row < kRows; ++row) visit(held[row], start + lane + row * kWarp, true);
    if (enough()) return;
  }
  constexpr int kLastRows = 4;
#pragma unroll 1
  for (; start < count; start += kLastRows * kWarp) {
    Element held[kLastRows];
#pragma unroll
    for (int row = 0; row < kLastRows; ++row) {
      held[row] = from[min(start + lane + row * kWarp, count - 1)];
    }
#pragma unroll
    for (int row = 0; row < kLastRows; ++row) {
      const int position = start + lane + row * kWarp;
      visit(held[row], position, position < count);
    }
  }
}

// What a pass leaves behind about one segment.
struct alignas(16) Record {
  uint32_t above, inside;  // the entries above the pass's range, and within it
  uint32_t floor;          // the shortlist holds every magnitude from here up, or is kUnlisted
  uint32_t listed;
};

constexpr uint32_t kUnlisted = kNaN + 1;

template <class T>
struct Segment {
  const T* values;
  int size;
  Entry<T>* shortlist;
  int room;

  // Lists the entries of at least this magnitude, and gives up once they overflow.
  __device__ __forceinline__ Record list(uint32_t floor) const {
    int listed = 0;
    const auto append = [&](Entry<T> entry, bool present) {
      const bool large = present && magnitude(entry.value) >= floor;
      const Vote vote(large);
      if (!vote.lanes) return;
      const int slot = listed + vote.before_me();
      if (large && slot < room) shortlist[slot] = entry;
      listed += vote.count();
    };
    for_each_input(append, [&] { return listed > room; });
    __syncwarp();  // Lanes go on to read what other lanes listed.
    return {0, 0, listed > room ? kUnlisted : floor, uint32_t(listed)};
  }

  // Visits, in order, at least the entries from the record's floor up.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Record& record, Visit visit) const {
    const auto never = [] { return false; };
    if (record.floor == kUnlisted) return for_each_input(visit, never);
    const auto forward = [&](Entry<T> entry, int, bool present) { visit(entry, present); };
    for_each_row<8>(shortlist, record.listed, forward, never);
  }

 private:
  template <class Visit, class Enough>
  __device__ __forceinline__ void for_each_input(Visit visit, Enough enough) const {
    using Position = decltype(Entry<T>::position);
    const auto forward = [&](T value, int position, bool present) {
      visit(Entry<T>{value, Position(position)}, present);
    };
    for_each_row<16>(values, size, forward, enough);
  }
};

}  // namespace jaxops::sparsify
