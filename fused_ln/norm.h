// LayerNorm and RMSNorm over the rows of a matrix, with an optional residual and gate.
//
//   sum    = x + residual, rounded to sum's dtype
//   v      = sum, times silu(gate) if gate_before_norm
//   invvar = 1 / sqrt(mean((v - mean)^2) + epsilon)
//   y      = (scale + scale_offset) * round((v - mean) * invvar) + bias, where round converts to
//            y's dtype. A gate that comes after multiplies this by silu(gate), and nothing is
//            rounded before that.
#pragma once

#include "common/api.h"

typedef struct pk_norm_params {
  int64_t rows, width;
  double epsilon;
  pk_tensor x;            // (rows, width). In the backward, the sum if there was a residual.
  pk_tensor scale, bias;  // (width), each optional. An absent scale is 1, whatever its offset.
  pk_tensor mean;         // (rows) fp32. Absent for RMSNorm, whose mean is taken as 0.
  pk_tensor invvar;       // (rows) fp32. The forward writes both; the backward reads them.
  pk_tensor y;            // (rows, width)

  pk_tensor dy, dx;         // (rows, width)
  pk_tensor dscale, dbias;  // (width), overwritten; each optional.

  // If `groups` is more than 1, a row is that many lines of `width`, each normalised alone, and
  // every tensor has the group as a further, last axis. The scale, the bias and their gradients
  // have it only with weights_per_group.
  int64_t groups, weights_per_group;
  int64_t centered;  // For a forward that saves no statistics: LayerNorm, though `mean` is absent.
  double scale_offset;
  int64_t gate_before_norm;
  pk_tensor residual, sum;    // (rows, width), both or neither.
  pk_tensor dsum, dresidual;  // Each optional. dresidual gets the same values as dx.
  pk_tensor gate, dgate;      // (rows, width), optional; the backward takes both or neither.
} pk_norm_params;

PK_EXPORT int pk_norm_forward_cpu(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_forward_cuda(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_backward_cpu(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_backward_cuda(const pk_norm_params* params, pk_launch* launch);
