// Mamba-2's scan. Each head has a state S of (head size, states), and at each step:
//
//   delta = clamp(softplus(dt + dt_bias), least_delta, most_delta)
//   S = exp(delta A) S + delta x B^T
//   y = (S C + D x) silu(z)
//
// S restarts from zero where seq_idx changes. Before the first step the index is 0. The heads use
// the groups of B and C in equal runs.
#pragma once

#include "common/api.h"

typedef struct pk_ssd_params {
  int64_t batch, length, heads, head_size, groups, states;
  int64_t softplus;
  int64_t clamps;
  double least_delta, most_delta;
  pk_tensor x, dx, y, dy;       // (batch, length, heads, head size)
  pk_tensor z, dz;              // The same, optional.
  pk_tensor dt, ddt;            // (batch, length, heads)
  pk_tensor A, dA;              // (heads)
  pk_tensor dt_bias, ddt_bias;  // (heads), optional.
  pk_tensor B, dB, C, dC;       // (batch, length, groups, states)
  pk_tensor D, dD;              // (heads, head size), optional. With a last stride of 0, (heads).
  pk_tensor initial, dinitial;  // (batch, heads, head size, states), optional.
  pk_tensor last, dlast;        // The same, optional.
  pk_tensor seq_idx;            // (batch, length) integers, optional.
  // With a batch of 1, the state after each of these runs of steps. An empty run's is zeros.
  int64_t sequences;
  pk_tensor cu_seqlens;         // (sequences + 1) integers that never decrease.
  pk_tensor last_of_sequences;  // (sequences, heads, head size, states)
  int64_t as_sm;                // 80 or 86 runs that GPU's kernels on a newer one, for tests.
} pk_ssd_params;

// The backward needs nothing of the forward's. The GPU needs sm_80 and an x of half precision, and
// rounds B, C, z and dy to x's dtype.
PK_EXPORT int pk_ssd_forward_cuda(const pk_ssd_params* params, pk_launch* launch);
PK_EXPORT int pk_ssd_backward_cuda(const pk_ssd_params* params, pk_launch* launch);
PK_EXPORT int pk_ssd_forward_cpu(const pk_ssd_params* params, pk_launch* launch);
PK_EXPORT int pk_ssd_backward_cpu(const pk_ssd_params* params, pk_launch* launch);
