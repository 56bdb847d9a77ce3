// Zeroing scratch memory between two kernels.
#pragma once

#include "common/call.h"

namespace jaxops {

// `bytes` is a multiple of 4. A kernel does it, since a stream takes some 3 microseconds longer to
// pass through a memset.
void clear(cudaStream_t stream, void* memory, int64_t bytes);

}  // namespace jaxops
