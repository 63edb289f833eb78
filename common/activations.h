// The activations, each of which is x times a probability.
#pragma once

#include "common/functions.h"

namespace pk {

struct Activated {
  float value, slope;
};

struct Silu {
  PK_INLINE static Activated at(float x) {
    const float share = sigmoid(x);
    return {x * share, silu_slope(x, share)};
  }
};

// The normal distribution's tail is its density times a smooth factor, so it keeps its relative
// accuracy where 1 + erf would cancel.
struct Gelu {
  PK_INLINE static Activated at(float x) {
    const float bell = power_of_two(-0.5f * kLog2E * x * x), t = reciprocal(1 + 0.25f * fabsf(x));
    float series = 0.0238534007f;  // Least-squares fit for |x| up to 14, within 4e-7.
    series = series * t - 0.144319519f;
    series = series * t + 0.27980724f;
    series = series * t - 0.18849507f;
    series = series * t + 0.190737247f;
    series = series * t + 0.0372458883f;
    series = series * t + 0.102733262f;
    series = series * t + 0.0986469463f;
    const float tail = (series * t + 0.0997904912f) * t * bell, share = x < 0 ? tail : 1 - tail;
    return {x * share, share + 0.398942280f * x * bell};
  }
};

// (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  PK_INLINE static Activated at(float x) {
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
    const float square = x * x < 1e4f ? x * x : 1e4f;  // Long saturated, and it must not overflow.
    const float share = sigmoid(x * (kLinear + kCubic * square));
    return {x * share, share + x * (share - share * share) * (kLinear + 3 * kCubic * square)};
  }
};

}  // namespace pk
