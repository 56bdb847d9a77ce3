// The random stream of jaxops: Philox4x32-10, addressed by a seed, an offset and a block number.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jaxops {

__host__ __device__ __forceinline__ uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x;
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key.x, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key.y, uint32_t(first)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return counter;
}

struct Stream {
  uint2 seed;    // low word, high word
  uint2 offset;  // low word, high word

  // `key_data` is the two words of jax.random.key_data(key), which has the high word first.
  __host__ __device__ static Stream from_key(const uint32_t* key_data, uint64_t offset = 0) {
    return {{key_data[1], key_data[0]}, {uint32_t(offset), uint32_t(offset >> 32)}};
  }

  // What cuRAND gives for curand_init(seed, number, 4 * offset, &state); curand4(&state).
  __host__ __device__ __forceinline__ uint4 block(uint64_t number) const {
    return philox({offset.x, offset.y, uint32_t(number), uint32_t(number >> 32)}, seed);
  }
};

}  // namespace jaxops
