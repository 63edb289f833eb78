// The selective scan.
//
//   dt_t  = delta_t + delta_bias, through softplus if delta_softplus
//   h_t   = exp(dt_t * A) * h_{t-1} + dt_t * u_t * B_t
//   y_t   = sum over states of C_t * h_t, plus D * u_t; with complex A the sum is 2 * Re(sum)
//   out_t = y_t * silu(z_t), or y_t without z
//
// h starts from initial_state or zero, and from zero again wherever seq_idx changes.
#pragma once

#include "common/api.h"

// chunk_states has an entry for every PK_SCAN_CHUNK steps.
#define PK_SCAN_CHUNK 2048

typedef struct pk_scan_params {
  int64_t batch, channels, length, states;
  int64_t groups;                  // Channel c uses group c / (channels / groups); at least 1.
  int64_t B_constant, C_constant;  // Whether B and C are per channel instead of per step.
  int64_t delta_softplus;
  int64_t reverse;  // Whether to scan from the last step to the first.

  pk_tensor u, delta, z;  // (batch, channels, length), in one dtype; z is optional.
  pk_tensor A;            // (channels, states), real or PK_COMPLEX64.
  // Constant: like A. Per step: (batch, groups, states, length), real; with complex A the last
  // axis is twice as long and holds real and imaginary parts in turn.
  pk_tensor B, C;
  pk_tensor D, delta_bias;  // (channels), optional.
  pk_tensor initial_state;  // (batch, channels, states), optional; complex if A is.
  pk_tensor seq_idx;        // (batch, length) integers, optional.

  pk_tensor out;         // Like u. Optional in the backward, which computes it again.
  pk_tensor ungated;     // Like delta, optional: y.
  pk_tensor last_state;  // Like initial_state, optional.
  // (batch, channels, chunks, 2 * states), optional, not with reverse. For each state at each
  // chunk's end: the product of all decays so far, then h.
  pk_tensor chunk_states;
  // Optional, of pk_scan_checkpoint_floats_cuda floats. If the forward was given it, the backward
  // can be too, and then saves a pass over the sequence.
  void* checkpoints;

  // The backward reads these two (dlast_state is optional) and overwrites the others, which are
  // like their inputs and present if those are.
  pk_tensor dout, dlast_state;
  pk_tensor du, ddelta, dz, dA, dB, dC, dD, ddelta_bias, dinitial_state;
} pk_scan_params;

// One step of the scan with real A, updating the state in place.
typedef struct pk_scan_update_params {
  int64_t batch, heads, channels, states;
  int64_t groups;  // Head h uses group h / (heads / groups).
  int64_t slots;
  int64_t dt_softplus;
  pk_tensor state;          // (slots, heads, channels, states)
  pk_tensor x, dt, z, out;  // (batch, heads, channels); z is optional.
  pk_tensor A;              // (heads, channels, states)
  pk_tensor B, C;           // (batch, groups, states)
  pk_tensor D, dt_bias;     // (heads, channels), optional.
  pk_tensor state_indices;  // (batch), optional: each row's slot. Outside the pool, out is 0.
} pk_scan_update_params;

PK_EXPORT int pk_scan_forward_cpu(const pk_scan_params* params, pk_launch* launch);
PK_EXPORT int pk_scan_forward_cuda(const pk_scan_params* params, pk_launch* launch);
PK_EXPORT int pk_scan_backward_cpu(const pk_scan_params* params, pk_launch* launch);
PK_EXPORT int pk_scan_backward_cuda(const pk_scan_params* params, pk_launch* launch);
PK_EXPORT int pk_scan_update_cpu(const pk_scan_update_params* params, pk_launch* launch);
PK_EXPORT int pk_scan_update_cuda(const pk_scan_update_params* params, pk_launch* launch);

// 0 where checkpoints would take more memory than an output in half precision.
PK_EXPORT int64_t pk_scan_checkpoint_floats_cuda(const pk_scan_params* params);
