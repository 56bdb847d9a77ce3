// Adapts XLA's foreign function interface to the Call that handlers take.
#include <stdexcept>

#include "common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

DType to_dtype(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return DType::kBool;
    case ffi::U8:
      return DType::kU8;
    case ffi::S32:
      return DType::kI32;
    case ffi::U32:
      return DType::kU32;
    case ffi::S64:
      return DType::kI64;
    case ffi::F8E4M3FN:
      return DType::kF8E4M3;
    case ffi::F8E5M2:
      return DType::kF8E5M2;
    case ffi::F16:
      return DType::kF16;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    default:
      return DType::kOther;
  }
}

template <class T>
T value_of(ffi::ErrorOr<T> found, const char* name) {
  if (!found.has_value()) fail(std::string(name) + " is missing: " + found.error().message());
  return *found;
}

class XlaCall final : public Call {
 public:
  XlaCall(cudaStream_t stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
          ffi::Dictionary attributes)
      : stream_(stream), inputs_(inputs), outputs_(outputs), attributes_(attributes) {}

  cudaStream_t stream() const override { return stream_; }
  Buffer input(const char* name) override {
    return describe(name, value_of(inputs_.get<ffi::AnyBuffer>(next_input_++), name));
  }
  Buffer output(const char* name) override {
    return describe(name, *value_of(outputs_.get<ffi::AnyBuffer>(next_output_++), name));
  }
  int64_t integer(const char* name) const override { return attribute<int64_t>(name); }
  float real(const char* name) const override { return attribute<float>(name); }
  std::span<const int64_t> integers(const char* name) const override {
    const auto values = attribute<ffi::Span<const int64_t>>(name);
    return {values.begin(), values.size()};
  }

 private:
  template <class T>
  T attribute(const char* name) const {
    return value_of(attributes_.get<T>(name), name);
  }

  Buffer describe(const char* name, ffi::AnyBuffer buffer) {
    const auto dims = buffer.dimensions();
    if (batch_ == 0 && dims.size() > 0) batch_ = dims[0];
    if (batch_ == 0 || dims.size() == 0 || dims[0] != batch_) {
      fail(std::string(name) + " must lead with the same batch dimension as every other buffer");
    }
    const int64_t size = buffer.element_count() / batch_;
    return {name,   size ? buffer.untyped_data() : nullptr, to_dtype(buffer.element_type()),
            batch_, {dims.begin() + 1, dims.size() - 1},    size};
  }

  cudaStream_t stream_;
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  ffi::Dictionary attributes_;
  size_t next_input_ = 0, next_output_ = 0;
  int64_t batch_ = 0;
};

thread_local Handler* current_handler;  // lets all handlers share one binding

ffi::Error run_current(cudaStream_t stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                       ffi::Dictionary attributes) {
  try {
    XlaCall call(stream, inputs, outputs, attributes);
    current_handler(call);
    check(cudaGetLastError());
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxops: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxops: ") + error.what());
  }
}

}  // namespace

void fail(const std::string& message) { throw std::invalid_argument(message); }

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int64_t Buffer::dim(int index) const {
  const int rank = shape.size();
  if (index < -rank || index >= rank) fail(std::string(name) + " has too few dimensions");
  return shape[index < 0 ? index + rank : index];
}

void* Buffer::checked(DType expected_dtype, int64_t expected_size) const {
  if (!data || size != expected_size) {
    fail(std::string(name) + " must have " + std::to_string(expected_size) + " elements, got " +
         std::to_string(size));
  }
  if (dtype != expected_dtype) fail(std::string(name) + " has the wrong dtype");
  return data;
}

XLA_FFI_Error* run_handler(Handler* handler, XLA_FFI_CallFrame* frame) {
  static const auto* binding = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(run_current, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  current_handler = handler;
  return binding->Call(frame);
}

std::map<std::string, EntryPoint*>& handler_table() {
  static std::map<std::string, EntryPoint*> table;
  return table;
}

}  // namespace jaxops
