// What a handler sees of XLA. The FFI headers are slow to compile, so only call.cu includes them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jaxops {

enum class DType {
  kBool,
  kU8,
  kI32,
  kU32,
  kI64,
  kF8E4M3,
  kF8E5M2,
  kF16,
  kBF16,
  kF32,
  kF64,
  kOther
};

// These throw. The exception reaches the caller as an ffi::Error.
[[noreturn]] void fail(const std::string& message);
void check(cudaError_t status);
inline void require(bool condition, const char* rule) {
  if (!condition) fail(rule);
}

// Of the GPU that the call runs on.
int device_attribute(cudaDeviceAttr attribute);

// An operand or result: `batch` dense items, one for each index that vmap maps over.
struct Buffer {
  const char* name;
  void* data;  // null if the buffer is absent or empty
  DType dtype;
  int64_t batch;
  std::span<const int64_t> shape;  // of one item
  int64_t size;                    // the elements in one item

  explicit operator bool() const { return data != nullptr; }

  // A dimension's size. Negative numbers count from the end.
  int64_t dim(int index) const;

  // The data, after checking that the buffer is present and its items have this type and size.
  void* checked(DType expected_dtype, int64_t expected_size) const;
};

// One call of a handler. Buffers are taken in any order, by the names that `extension.call` gave
// them, and all have the same `batch`. The call fails if the handler asks for a buffer that was not
// passed, or returns without having asked for one that was.
class Call {
 public:
  virtual cudaStream_t stream() const = 0;
  virtual Buffer input(const char* name) = 0;
  virtual Buffer output(const char* name) = 0;
  virtual int64_t integer(const char* attribute) const = 0;
  virtual float real(const char* attribute) const = 0;
  virtual std::span<const int64_t> integers(const char* attribute) const = 0;

 protected:
  ~Call() = default;
};

// A handler launches kernels on the call's stream. It neither allocates nor synchronises, so that
// it can be captured in a CUDA graph. Launch errors are collected when it returns.
using Handler = void(Call&);
using EntryPoint = XLA_FFI_Error*(XLA_FFI_CallFrame*);

XLA_FFI_Error* run_handler(Handler* handler, XLA_FFI_CallFrame* frame);
std::map<std::string, EntryPoint*>& handler_table();

// Offers a handler to Python under its own name.
#define JAXOPS_REGISTER(handler)             \
  const bool handler##_is_registered =       \
      (::jaxops::handler_table()[#handler] = \
           +[](XLA_FFI_CallFrame* frame) { return ::jaxops::run_handler(handler, frame); })

}  // namespace jaxops
