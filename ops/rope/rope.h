// The rotary embedding. Each of the first `rotary` features has a partner: the feature half of that
// count away, or if `interleaved` its neighbour. For a feature a and its later partner b,
//
//   y[a] = t[a] * cos[a] - t[b] * sin[a]      y[b] = t[b] * cos[b] + t[a] * sin[b]
//
// and the other features are copied. The backward is the same call with `transposed` set.
#pragma once

#include "common/api.h"

typedef struct pk_rope_params {
  int64_t length, batch, heads, features;
  int64_t rotary;  // Even, and at most `features`.
  int64_t interleaved, transposed;

  pk_tensor t, y;  // (length, batch, heads, features)

  // Optional: a second tensor to rotate, like the first but for its heads.
  int64_t other_heads;
  pk_tensor other_t, other_y;

  // (positions, rotary): either angles, or cos and sin, which then share a dtype.
  int64_t positions;
  pk_tensor angles, cos, sin;

  // Optional: (length, batch) integers. One outside the table gives NaN in the rotated features.
  pk_tensor position_ids;
} pk_rope_params;

PK_EXPORT int pk_rope_cpu(const pk_rope_params* params, pk_launch* launch);
PK_EXPORT int pk_rope_cuda(const pk_rope_params* params, pk_launch* launch);
