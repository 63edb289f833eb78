// Scaled, masked softmax over the keys.
//
//   y  = softmax(scale * x + mask), and 0 where hidden; a row with nothing left is all 0
//   dx = scale * y * (dy - sum over keys of y * dy)
#pragma once

#include "common/api.h"

typedef struct pk_softmax_params {
  int64_t batch, heads, queries, keys;
  int64_t causal;  // Hides key j from query i if j > i + keys - queries. Those may hold anything.
  double scale;

  // All are (batch, heads, queries, keys); a stride of 0 broadcasts. All but the mask have one
  // dtype, and the one that is written has dense rows.
  pk_tensor x, y, dy, dx;
  pk_tensor mask;  // Optional, for the forward: floats to add, or bytes that hide if not 0.
} pk_softmax_params;

PK_EXPORT int pk_softmax_forward_cpu(const pk_softmax_params* params, pk_launch* launch);
PK_EXPORT int pk_softmax_backward_cpu(const pk_softmax_params* params, pk_launch* launch);
PK_EXPORT int pk_softmax_forward_cuda(const pk_softmax_params* params, pk_launch* launch);
PK_EXPORT int pk_softmax_backward_cuda(const pk_softmax_params* params, pk_launch* launch);
