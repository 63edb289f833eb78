// LayerNorm and RMSNorm over the rows of a matrix.
//
//   invvar = 1 / sqrt(mean((x - mean)^2) + epsilon)
//   y      = scale * round((x - mean) * invvar) + bias, where round converts to y's dtype
#pragma once

#include "common/api.h"

typedef struct pk_norm_params {
  int64_t rows, width;
  double epsilon;
  pk_tensor x;            // (rows, width)
  pk_tensor scale, bias;  // (width), both in y's dtype; bias is optional.
  pk_tensor mean;         // (rows) fp32. Absent for RMSNorm, whose mean is taken as 0.
  pk_tensor invvar;       // (rows) fp32. The forward writes both; the backward reads them.
  pk_tensor y;            // (rows, width)

  pk_tensor dy;             // (rows, width), in scale's dtype.
  pk_tensor dx;             // (rows, width), in x's dtype.
  pk_tensor dscale, dbias;  // (width), overwritten; dbias is optional.
} pk_norm_params;

PK_EXPORT int pk_norm_forward_cpu(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_forward_cuda(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_backward_cpu(const pk_norm_params* params, pk_launch* launch);
PK_EXPORT int pk_norm_backward_cuda(const pk_norm_params* params, pk_launch* launch);
