// The dtypes and their storage types, and conversion to and from the fp32 in which all arithmetic
// is done.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/api.h"

#ifdef __CUDACC__
#define PK_INLINE __host__ __device__ __forceinline__
#define PK_UNROLL _Pragma("unroll")
#define PK_ON_DEVICE __device__  // Marks a lambda that runs on whichever device is compiled for.
#else
#define PK_INLINE inline __attribute__((always_inline))
#define PK_UNROLL
#define PK_ON_DEVICE
#endif

namespace pk {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

struct Complex {
  float re, im;
};

// Every pk_dtype: its storage type, its size in bits, and Paddle's name for it.
#define PK_FOR_EACH_DTYPE(ROW)              \
  ROW(PK_FLOAT32, float, 32, FLOAT32)       \
  ROW(PK_FLOAT16, Half, 16, FLOAT16)        \
  ROW(PK_BFLOAT16, BFloat16, 16, BFLOAT16)  \
  ROW(PK_COMPLEX64, Complex, 64, COMPLEX64) \
  ROW(PK_INT32, int32_t, 32, INT32)         \
  ROW(PK_INT64, int64_t, 64, INT64)         \
  ROW(PK_UINT8, uint8_t, 8, UINT8)

template <typename T>
struct DtypeOf;  // A type that is not in the table does not compile.

#define PK_ROW(code, T, bits, paddle)      \
  template <>                              \
  struct DtypeOf<T> {                      \
    static constexpr int64_t kCode = code; \
  };
PK_FOR_EACH_DTYPE(PK_ROW)
#undef PK_ROW

template <typename T>
constexpr int64_t kDtype = DtypeOf<T>::kCode;

// 0 for a code that is not in the table.
PK_INLINE constexpr int dtype_bits(int64_t dtype) {
#define PK_ROW(code, T, bits, paddle) dtype == code ? bits:
  return PK_FOR_EACH_DTYPE(PK_ROW) 0;
#undef PK_ROW
}

PK_INLINE constexpr int dtype_bytes(int64_t dtype) { return dtype_bits(dtype) / 8; }

constexpr bool is_float(int64_t dtype) {
  return dtype == PK_FLOAT32 || dtype == PK_FLOAT16 || dtype == PK_BFLOAT16;
}

constexpr bool is_index(int64_t dtype) { return dtype == PK_INT32 || dtype == PK_INT64; }

// Returns body(T{}) for the one of the types that stores `dtype`, or else PK_UNSUPPORTED_DTYPE.
template <typename T, typename... Others, typename Body>
int dispatch_among(int64_t dtype, const Body& body) {
  if (dtype == kDtype<T>) return body(T{});
  if constexpr (sizeof...(Others) > 0) return dispatch_among<Others...>(dtype, body);
  return PK_UNSUPPORTED_DTYPE;
}

template <typename To, typename From>
PK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

PK_INLINE float to_float(float value) { return value; }

PK_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

PK_INLINE float to_float(Half value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude * 0x1p-24f);
  const uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (exponent_shift << 23);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (value.bits & 0x8000u) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <typename T>
PK_INLINE T from_float(float value);

template <>
PK_INLINE float from_float<float>(float value) {
  return value;
}

template <>
PK_INLINE BFloat16 from_float<BFloat16>(float value) {
#if __CUDA_ARCH__ >= 800
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {
      static_cast<uint16_t>(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
PK_INLINE Half from_float<Half>(float value) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  // The last place of 0.5f is 2^-24, a subnormal half's, so adding it does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
  const uint32_t infinite_or_nan = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const uint32_t result = magnitude < 0x47800000 ? finite : infinite_or_nan;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000))};
#endif
}

template <typename T>
PK_INLINE float round_to(float value) {
  return to_float(from_float<T>(value));
}

}  // namespace pk
