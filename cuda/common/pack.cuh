// Eight consecutive elements: one Philox block of dropout draws, and one 16-byte access of
// bfloat16.
#pragma once

#include "common/types.cuh"

namespace jaxops {

constexpr int kPack = 8;

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Pack {
  T values[kPack];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }

  // Fills the pack from a rolled loop, where a run-time index would move it out of registers.
  __device__ __forceinline__ void shift_in(T value) {
#pragma unroll
    for (int i = 0; i + 1 < kPack; ++i) values[i] = values[i + 1];
    values[kPack - 1] = value;
  }
};

// The pack of `element(0)` to `element(7)`.
template <class Element>
__device__ __forceinline__ auto make_pack(Element element) {
  Pack<decltype(element(0))> pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = element(i);
  return pack;
}

// Rounds to nearest. The 16-bit types convert two elements in one instruction.
template <class T, class From>
__device__ __forceinline__ Pack<T> convert(const Pack<From>& from) {
  Pack<T> to;
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    if constexpr (std::is_same_v<From, float> && std::is_same_v<T, bf16>) {
      const auto pair = __floats2bfloat162_rn(from[i], from[i + 1]);
      memcpy(&to[i], &pair, sizeof pair);
    } else if constexpr (std::is_same_v<From, float> && std::is_same_v<T, f16>) {
      const auto pair = __floats2half2_rn(from[i], from[i + 1]);
      memcpy(&to[i], &pair, sizeof pair);
    } else {
      to[i] = T(from[i]), to[i + 1] = T(from[i + 1]);
    }
  }
  return to;
}

// Copies a pack between registers and aligned memory, in the widest accesses that there are.
template <class T>
using PackWord = std::conditional_t<sizeof(T) == 1, uint2, uint4>;

template <class T>
__device__ __forceinline__ Pack<T> load_aligned(const T* from) {
  PackWord<T> words[sizeof(Pack<T>) / sizeof(PackWord<T>)];
#pragma unroll
  for (int i = 0; i < sizeof words / sizeof *words; ++i) {
    words[i] = reinterpret_cast<const PackWord<T>*>(from)[i];
  }
  Pack<T> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <class T>
__device__ __forceinline__ void store_aligned(T* to, const Pack<T>& pack) {
  PackWord<T> words[sizeof(Pack<T>) / sizeof(PackWord<T>)];
  memcpy(words, &pack, sizeof pack);
#pragma unroll
  for (int i = 0; i < sizeof words / sizeof *words; ++i) {
    reinterpret_cast<PackWord<T>*>(to)[i] = words[i];
  }
}

// The same for global memory. Left to itself, the compiler splits many such stores into four.
template <class T>
__device__ __forceinline__ void store_global(T* to, const Pack<T>& pack) {
  if constexpr (sizeof(T) == 1) {
    store_aligned(to, pack);
  } else {
    uint4 words[sizeof pack / sizeof(uint4)];
    memcpy(words, &pack, sizeof pack);
#pragma unroll
    for (int i = 0; i < sizeof words / sizeof *words; ++i) {
      asm volatile(
          "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<uint4*>(to) + i),
          "r"(words[i].x), "r"(words[i].y), "r"(words[i].z), "r"(words[i].w)
          : "memory");
    }
  }
}

// Sets each byte with one predicated instruction, where the compiler would select, shift and merge.
__device__ __forceinline__ void store_global(bool* to, const Pack<bool>& pack) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p or.b32 %0, %0, %2; }"
        : "+r"(words[i / 4])
        : "r"(uint32_t{pack[i]}), "r"(1u << i % 4 * 8));
  }
  *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
}

// Where one pack lies in the arrays of an op. A whole site has eight elements and is aligned.
template <bool kWhole>
struct Site {
  int64_t item;    // the index that vmap maps over
  int64_t index;   // of the first element, within the item
  int64_t offset;  // of the first element, within the buffer
  int count;       // the elements that exist

  // Missing elements read as zero.
  template <class T>
  __device__ __forceinline__ Pack<T> load(const T* buffer) const {
    if (kWhole) return load_aligned(buffer + offset);
    return make_pack([&](int i) { return i < count ? buffer[offset + i] : T{}; });
  }

  template <class T, class From>
  __device__ __forceinline__ void store(T* buffer, const Pack<From>& values) const {
    const Pack<T> pack = convert<T>(values);
    if constexpr (kWhole) {
      store_global(buffer + offset, pack);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < count) buffer[offset + i] = pack[i];
      }
    }
  }
};

// A vector that is repeated along the rows of an op's main array, such as a bias. It holds T or
// float. It is small and stays in cache, so its type and alignment are left to run time.
template <class T>
struct RowVector {
  const void* values;  // null if absent
  uint32_t width;
  bool is_float;
  uint64_t reciprocal;  // of the width, times 2^64

  static RowVector read(const Buffer& buffer, int64_t width) {
    require(width <= INT32_MAX, "a row vector must have under 2^31 elements");
    const bool is_float = buffer.dtype == DType::kF32;
    const void* values =
        buffer ? buffer.checked(is_float ? DType::kF32 : kDType<T>, width) : nullptr;
    return {values, uint32_t(width), is_float, UINT64_MAX / (width ? width : 1)};
  }

  __device__ explicit operator bool() const { return values != nullptr; }

  // `index % width`, without the dozens of instructions that a division takes.
  __device__ __forceinline__ uint32_t column_of(int64_t index) const {
    const uint32_t rest = uint32_t(index) - uint32_t(__umul64hi(index, reciprocal)) * width;
    return rest < width ? rest : rest - width;
  }

  // `x` plus the vector, if there is one.
  __device__ __forceinline__ Pack<float> added_to(const Pack<float>& x, auto site) const {
    if (!values) return x;
    const Pack<float> shift = load(site.item, column_of(site.index));
    return make_pack([&](int i) { return x[i] + shift[i]; });
  }

  // The eight values from `column` on, wrapping round at the end of the row.
  __device__ __forceinline__ Pack<float> load(int64_t item, uint32_t column) const {
    return std::is_same_v<T, float> || is_float ? load_as<float>(item, column)
                                                : load_as<T>(item, column);
  }

 private:
  template <class Stored>
  __device__ __forceinline__ Pack<float> load_as(int64_t item, uint32_t column) const {
    const Stored* row = static_cast<const Stored*>(values) + item * width;
    if ((width | column) % kPack == 0) return convert<float>(load_aligned(row + column));
    row += column;
    if (column + kPack <= width) return make_pack([&](int i) { return float(row[i]); });
    Pack<float> pack{};
#pragma unroll 1
    for (int i = 0; i < kPack; ++i, ++row, ++column) {
      if (column == width) row -= width, column = 0;
      pack.shift_in(*row);
    }
    return pack;
  }
};

}  // namespace jaxops
