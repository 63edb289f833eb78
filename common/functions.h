// Elementary functions: one instruction each on the GPU, branch-free and vectorisable on the CPU.
#pragma once

#include <cmath>

#include "common/dtypes.h"

namespace pk {

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.693147181f;

// 2^x to about one unit in the last place; subnormal results are flushed to zero.
PK_INLINE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  x = x < -127.f ? -127.f : x;
  x = x > 128.f ? 128.f : x;
  const float rounded = x + kRounder;
  const float f = x - (rounded - kRounder);
  float series = 0.000153952526f;  // Least-squares fit on [-1/2, 1/2].
  series = series * f + 0.00133907003f;
  series = series * f + 0.00961826276f;
  series = series * f + 0.055503577f;
  series = series * f + 0.240226492f;
  series = series * f + 0.693147182f;
  return (series * f + 1.f) * bit_cast<float>(bit_cast<uint32_t>(rounded) << 23);
#endif
}

PK_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.f / x;
#endif
}

PK_INLINE float sigmoid(float x) { return reciprocal(1.f + power_of_two(-kLog2E * x)); }

PK_INLINE float silu(float x) { return x * sigmoid(x); }

PK_INLINE float silu_slope(float x, float sigmoid_of_x) {
  return sigmoid_of_x + sigmoid_of_x * (x - x * sigmoid_of_x);
}

PK_INLINE float silu_slope(float x) { return silu_slope(x, sigmoid(x)); }

// The GPU's own instruction is off by 2^-11, which a cap of 50 would make 2% of a weight.
PK_INLINE float hyperbolic_tangent(float x) {
  const float square = x * x;
  float series = 62.f / 2835;
  series = series * square - 17.f / 315;
  series = series * square + 2.f / 15;
  series = series * square - 1.f / 3;
  const float far = 1 - 2 * reciprocal(1 + power_of_two(2 * kLog2E * x));
  return square < 0.0625f ? x + x * square * series : far;
}

// max(x, 0) + log1p(e^-|x|). The polynomial keeps tiny results accurate, which a hardware
// logarithm would not, and leaves the special-function units to the scan's exponentials.
PK_INLINE float softplus(float x) {
  const float e = power_of_two(-kLog2E * fabsf(x));
  float series = 0.00521900365f;  // Least-squares fit of log1p(e) / e on [0, 1].
  series = series * e - 0.0294781085f;
  series = series * e + 0.0782420039f;
  series = series * e - 0.136717275f;
  series = series * e + 0.191149443f;
  series = series * e - 0.248473048f;
  series = series * e + 0.33320114f;
  series = series * e - 0.499995977f;
  return (series * e + 1.f) * e + (x > 0.f ? x : 0.f);
}

}  // namespace pk
