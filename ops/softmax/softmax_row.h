// One query's scores.
#pragma once

#include <cmath>

#include "common/tensor.h"
#include "ops/softmax/softmax.h"

namespace pk::softmax {

struct Row {
  int64_t batch, head, query;

  PK_INLINE int64_t in(const pk_tensor& tensor) const { return offset(tensor, batch, head, query); }

  // The keys before this one are not hidden by the causal rule.
  PK_INLINE int64_t visible(const pk_softmax_params& p) const {
    const int64_t end = p.causal ? query + 1 + p.keys - p.queries : p.keys;
    return end < 0 ? 0 : end;
  }
};

// What to subtract from the scores. With nothing left in a row, -inf would make NaN of it.
PK_INLINE float pivot(float largest) { return largest == -INFINITY ? 0.f : largest; }

PK_INLINE float reciprocal_or_zero(float total) { return total == 0 ? 0.f : 1 / total; }

// A hidden place has no weight, so it neither gives nor gets a gradient, even an infinite one.
PK_INLINE float weighted(float weight, float gradient) {
  return weight == 0 ? 0.f : weight * gradient;
}

}  // namespace pk::softmax
