// A norm's parameters with every default filled in, as the CPU and GPU kernels read them.
#pragma once

#include <algorithm>

#include "common/functions.h"
#include "common/tensor.h"
#include "fused_ln/norm.h"

namespace pk::norm {

enum Direction { kForward, kBackward };

// A line is what is normalised together: one group of one row.
struct Problem : pk_norm_params {
  Problem(const pk_norm_params& params, Direction direction)
      : pk_norm_params(params), is_backward(direction == kBackward) {
    // A caller may fill one struct for both directions.
    if (is_backward) y = residual = sum = {};
    if (!is_backward) dy = dx = dscale = dbias = dsum = dresidual = dgate = {};
    groups = std::max<int64_t>(groups, 1);
    weight_groups = weights_per_group ? groups : 1;
    lines = rows * groups;
    centered = mean.data || (centered && !is_backward);
    gates_before = gate.data && gate_before_norm;
    gates_after = gate.data && !gate_before_norm;
    per_width = 1.0 / std::max<int64_t>(width, 1);
    added_to_variance = epsilon;
    added_to_scale = scale.data ? scale_offset : 1;
    for (pk_tensor* weights : {&scale, &bias, &dscale, &dbias})
      weights->stride[1] *= weight_groups > 1;
  }

  // Partial sums of the weights' gradients are rows of (weight_groups, dscale then dbias, width).
  PK_INLINE int64_t partial_width() const { return width * (dbias.data ? 2 : 1); }
  PK_INLINE bool has_weight_gradients() const { return dscale.data || dbias.data; }

  int64_t lines, weight_groups;
  bool is_backward, gates_before, gates_after;
  float per_width, added_to_variance, added_to_scale;
};

// Stores one column of the summed partials.
struct StoreWeightGradient {
  explicit StoreWeightGradient(const Problem& p)
      : dscale(p.dscale), dbias(p.dbias), width(p.width), partial_width(p.partial_width()) {}

  PK_INLINE void operator()(int64_t column, float sum) const {
    const int64_t group = column < partial_width ? 0 : column / partial_width;
    column -= group * partial_width;
    column < width ? write(sum, dscale, column, group) : write(sum, dbias, column - width, group);
  }

  pk_tensor dscale, dbias;
  int64_t width, partial_width;
};

}  // namespace pk::norm
