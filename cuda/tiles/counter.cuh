// Hands a launch's tiles to its persistent blocks as they become free.
//
// A kernel on another stream, such as a collective, may hold some multiprocessors. The blocks meant
// for those start only when the others end, so no block may own a tile beforehand, not even its
// first. Which block takes a tile differs between runs, so no result may depend on that.
#pragma once

#include "common/clear.h"
#include "common/types.cuh"

namespace jaxops::tiles {

class TileCounter {
 public:
  // The handler's result "counter", which is one int32 of scratch memory for each item.
  static TileCounter read(Call& call) { return TileCounter(data<int>(call.output("counter"), 1)); }

  // Before each launch that uses it.
  void reset(cudaStream_t stream) const { clear(stream, next_, sizeof(int)); }

  // 0, 1, 2 and so on, each to one caller. The answer takes about a microsecond, and the thread
  // waits only where it uses it. It would wait at once for an atomicAdd, which the compiler merges
  // across the warp.
  __device__ __forceinline__ int take() const {
    return atomicInc(reinterpret_cast<unsigned*>(next_), INT32_MAX);
  }

 private:
  explicit TileCounter(int* next) : next_(next) {}

  int* next_;
};

}  // namespace jaxops::tiles
