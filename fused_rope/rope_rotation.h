// The arithmetic that the CPU and GPU kernels share.
#pragma once

#include <cmath>

#include "common/tensor.h"
#include "fused_rope/rope.h"

namespace pk::rope {

// The table's row for a token, or -1.
PK_INLINE int64_t position_of(const pk_rope_params& p, int64_t step, int64_t batch) {
  const int64_t position = p.position_ids.data ? read_integer(p.position_ids, step, batch) : step;
  return position >= 0 && position < p.positions ? position : -1;
}

// Turns two partners' sines into what each one's result takes of the other.
PK_INLINE void to_cross_factors(float& earlier, float& later, bool transposed) {
  const float minus_earlier = -earlier;
  earlier = transposed ? later : minus_earlier;
  later = transposed ? minus_earlier : later;
}

}  // namespace pk::rope
