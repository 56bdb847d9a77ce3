// Loads that run a row ahead of their use, into shared memory, and so cost no registers.
// A thread reads only what it fetched itself, so there are no barriers.
#pragma once

#include "common/rowwise.cuh"

namespace jaxops::norm {

template <class T>
constexpr int kWords = rowwise::Words<T>::kCount;

// One thread's room for one row. Threads' words alternate, which avoids bank conflicts.
struct Stage {
  static constexpr int kWordBytes = sizeof(uint4);

  uint4* first;
  int stride;

  // Copies the aligned pack that holds the site, with zeros after the site's end.
  template <class T, bool kWhole>
  __device__ __forceinline__ void fetch(int word, rowwise::RowSite<kWhole> site,
                                        const T* buffer) const {
    const int lead = kWhole ? 0 : site.offset % kPack;
    const int bytes = (lead + site.count) * sizeof(T);
#pragma unroll
    for (int i = 0; i < kWords<T>; ++i) {
      const int size = min(max(bytes - i * kWordBytes, 0), kWordBytes);
      const auto* from =
          reinterpret_cast<const uint4*>(buffer + site.offset - lead) + (size ? i : 0);
      const uint32_t to = __cvta_generic_to_shared(first + (word + i) * stride);
      if constexpr (kWords<T> == 1) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                     : "memory");
      } else {
        // Each copy takes half of a sector, so these go through L1, where the second one finds it.
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                     : "memory");
      }
    }
  }

  // Shifts the earlier row's elements out of a row's first pack, which leaves what `load` gives.
  template <class T>
  __device__ __forceinline__ void drop_lead(int word, int lead) const {
    constexpr unsigned kPerWord = kWordBytes / sizeof(T);
    const auto element = [&](unsigned i) -> T& {
      return reinterpret_cast<T*>(first + (word + i / kPerWord) * stride)[i % kPerWord];
    };
    const auto pack = make_pack([&](int i) { return lead + i < kPack ? element(lead + i) : T{}; });
#pragma unroll
    for (int i = 0; i < kPack; ++i) element(i) = pack[i];
    asm volatile("" ::: "memory");  // `read` takes these bytes as another type
  }

  template <class T>
  __device__ __forceinline__ Pack<float> read(int word) const {
    rowwise::Words<T> pack;
#pragma unroll
    for (int i = 0; i < kWords<T>; ++i) pack.words[i] = first[(word + i) * stride];
    return pack.floats();
  }

  template <class T>
  __device__ __forceinline__ void write(int word, const rowwise::Words<T>& pack) const {
#pragma unroll
    for (int i = 0; i < kWords<T>; ++i) first[(word + i) * stride] = pack.words[i];
  }
};

// Ends the fetches of one row.
__device__ __forceinline__ void commit_fetches() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending rows are on their way.
template <int kPending>
__device__ __forceinline__ void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxops::norm
