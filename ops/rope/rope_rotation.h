// The arithmetic that the CPU and GPU kernels share.
#pragma once

#include <cmath>

#include "common/tensor.h"
#include "ops/rope/rope.h"

namespace pk::rope {

// The table's row for a token, or -1.
PK_INLINE int64_t position_of(const pk_rope_params& p, int64_t step, int64_t batch) {
  const int64_t position = p.position_ids.data ? read_integer(p.position_ids, step, batch) : step;
  return position >= 0 && position < p.positions ? position : -1;
}

// What a feature's result takes of its partner, given the sine at each.
PK_INLINE float cross_factor(float sine, float partner_sine, bool is_later, bool transposed) {
  const float factor = transposed ? partner_sine : sine;
  return is_later == transposed ? -factor : factor;
}

}  // namespace pk::rope
