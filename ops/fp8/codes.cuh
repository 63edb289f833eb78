// A thread's 8 x 8 codes of a cast (cast_sm89.cu), in registers.
#pragma once

#include "ops/fp8/cast_problem.cuh"

namespace pk::fp8 {

// Four values as bytes.
template <int kFormat>
__device__ uint32_t encoded(const float* values) {
  uint16_t pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float low = values[2 * i], high = values[2 * i + 1];
#if PK_FP8
    if (kFormat == PK_E4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
    }
#else
    pairs[i] = Format::of(kFormat).encoded(low) | Format::of(kFormat).encoded(high) << 8;
#endif
  }
  return pairs[0] | uint32_t{pairs[1]} << 16;
}

struct Codes {
  uint2 lines[kSide];

  // Neighbouring columns share the first step.
  __device__ uint2 column(int index) const {
    const auto word = [&](int line) { return index < 4 ? lines[line].x : lines[line].y; };
    const auto interleaved = [&](int top) {
      return __byte_perm(word(top), word(top + 1), index & 2 ? 0x7362 : 0x5140);
    };
    const auto four = [&](int top) {
      return __byte_perm(interleaved(top), interleaved(top + 2), index & 1 ? 0x7632 : 0x5410);
    };
    return {four(0), four(4)};
  }
};

}  // namespace pk::fp8
