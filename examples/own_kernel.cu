// A CUDA kernel of your own that has the mask of jaxops' attention. It prints a corner of it.
//
//   nvcc -I "$(python -c 'import jaxops; print(jaxops.include_dir())')" own_kernel.cu -o own_kernel
//   ./own_kernel         on the GPU
//   ./own_kernel host    the same code on the CPU
#include <cstdio>
#include <jaxops/attention_dropout.cuh>

constexpr int kQueries = 8, kKeys = 64;

__host__ __device__ void print_mask() {
  const uint32_t key_data[2] = {0, 42};  // jax.random.key_data(jax.random.key(42))
  const jaxops::AttentionDropout dropout(jaxops::Stream::from_key(key_data, /*offset=*/7),
                                         jaxops::DropoutRule::from_rate(0.25f), /*batch=*/1,
                                         /*head=*/2);
  for (int query = 0; query < kQueries; ++query) {
    for (int word = 0; word < kKeys / 32; ++word) {
      const uint32_t kept = dropout.keep_bits(query, word);  // one call serves 32 keys
      for (int key = 0; key < 32; ++key) printf("%u", kept >> key & 1);
    }
    printf("\n");
  }
}

__global__ void kernel() { print_mask(); }

int main(int argc, char**) {
  if (argc > 1) return print_mask(), 0;
  kernel<<<1, 1>>>();
  const cudaError_t launched = cudaGetLastError();
  const cudaError_t status = launched ? launched : cudaDeviceSynchronize();
  if (status) fprintf(stderr, "%s\n", cudaGetErrorString(status));
  return status;
}
