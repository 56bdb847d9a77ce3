// From the dtypes of buffers to C++ types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/call.h"

namespace jaxops {

using bf16 = __nv_bfloat16;
using f16 = __half;

template <class T>
constexpr DType kDType = DType::kOther;
template <>
constexpr inline DType kDType<bool> = DType::kBool;
template <>
constexpr inline DType kDType<uint8_t> = DType::kU8;
template <>
constexpr inline DType kDType<int32_t> = DType::kI32;
template <>
constexpr inline DType kDType<uint32_t> = DType::kU32;
template <>
constexpr inline DType kDType<int64_t> = DType::kI64;
template <>
constexpr inline DType kDType<f16> = DType::kF16;
template <>
constexpr inline DType kDType<bf16> = DType::kBF16;
template <>
constexpr inline DType kDType<float> = DType::kF32;
template <>
constexpr inline DType kDType<double> = DType::kF64;

// A buffer's data, checked to be `size` elements of T for each item.
template <class T>
T* data(const Buffer& buffer, int64_t size) {
  return static_cast<T*>(buffer.checked(kDType<std::remove_const_t<T>>, size));
}

// The same, or null if the buffer is absent.
template <class T>
T* optional_data(const Buffer& buffer, int64_t size) {
  return buffer ? data<T>(buffer, size) : nullptr;
}

// Calls `body(T{})` for the one of `Types` that the buffer holds.
template <class... Types, class Body>
void with_type(const Buffer& buffer, Body&& body) {
  const bool found = ((buffer.dtype == kDType<Types> && (body(Types{}), true)) || ...);
  if (!found) fail(std::string(buffer.name) + " has a dtype that this kernel does not take");
}

template <class Body>
void with_float_type(const Buffer& buffer, Body&& body) {
  with_type<float, bf16, f16>(buffer, body);
}

// Calls `body(std::true_type{})` or `body(std::false_type{})`.
template <class Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class Body>
void with_float_type_and_flag(const Buffer& buffer, bool flag, Body&& body) {
  with_float_type(buffer, [&](auto type) { with_flag(flag, [&](auto on) { body(type, on); }); });
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace jaxops
