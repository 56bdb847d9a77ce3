// Hands a launch's tiles to its persistent blocks as they become free.
//
// A kernel on another stream, such as a collective, may hold some multiprocessors. The blocks meant
// for those start only when the others end, so no block may own a tile beforehand, not even its
// first. Which block takes a tile differs between runs, so no result may depend on that.
//
// A launch leaves its counter at zero. So one that lasts from call to call needs no clearing, which
// would cost a launch. Calls that run at the same time have different scratch memory, and each
// address of that gets a lasting counter to itself.
#pragma once

#include <mutex>
#include <unordered_map>

#include "common/clear.h"
#include "common/types.cuh"

namespace jaxops::tiles {

constexpr int kLastingCounters = 4096;
static __device__ unsigned lasting_counters[kLastingCounters];

class TileCounter {
 public:
  // From the handler's result "counter", which is one int32 of scratch memory. That does the
  // counting itself once the lasting counters are all given out.
  static TileCounter read(Call& call) {
    static std::mutex mutex;
    static std::unordered_map<int*, int> numbers;
    int* const scratch = data<int>(call.output("counter"), 1);
    const std::lock_guard lock(mutex);
    if (numbers.size() < kLastingCounters) numbers.try_emplace(scratch, numbers.size());
    if (const auto found = numbers.find(scratch); found != numbers.end()) {
      return {nullptr, found->second};
    }
    clear(call.stream(), scratch, sizeof(int));
    return {reinterpret_cast<unsigned*>(scratch), 0};
  }

  // 0, 1, 2 and so on, each to one caller. A launch must take exactly `total` numbers. The answer
  // takes about a microsecond, and the thread waits only where it uses it.
  __device__ __forceinline__ int take(int total) const {
    return atomicInc(scratch_ ? scratch_ : lasting_counters + number_, total - 1);
  }

 private:
  TileCounter(unsigned* scratch, int number) : scratch_(scratch), number_(number) {}

  unsigned* scratch_;
  int number_;
};

}  // namespace jaxops::tiles
