// Depthwise causal convolution.
//
//   out[b, c, t] = act(bias[c] + sum over k of weight[c, k] * x[b, c, t - (width - 1) + k])
//
// Before step 0, x is initial_states, or zero. With seq_idx, a tap counts only if its id equals
// the output step's, and a step with a negative id is padding, whose output is 0.
#pragma once

#include "common/api.h"

#define PK_CONV_MAX_WIDTH 8

typedef struct pk_conv_params {
  int64_t batch, channels, length, width;
  int64_t silu;
  pk_tensor x;               // (batch, channels, length)
  pk_tensor weight;          // (channels, width)
  pk_tensor bias;            // (channels), optional.
  pk_tensor seq_idx;         // (batch, length) integers, optional; not with initial_states.
  pk_tensor initial_states;  // (batch, channels, width - 1), in x's dtype, optional.
  pk_tensor out;             // Like x, in its dtype.
  pk_tensor final_states;    // Optional: the last width - 1 inputs. May be initial_states.

  pk_tensor dout, dx;                        // In x's dtype; fastest in its layout.
  pk_tensor dfinal_states, dinitial_states;  // Optional.
  pk_tensor dweight, dbias;                  // Overwritten; dbias is optional.
} pk_conv_params;

// Decoding: the history comes from `state`, which then takes in x.
typedef struct pk_conv_update_params {
  int64_t batch, channels, length, width;
  int64_t slots, state_length;
  int64_t silu;
  pk_tensor x, weight, bias, out;  // As above.
  pk_tensor state;                 // (slots, channels, state_length), newest entry last.
  pk_tensor cache_seqlens;         // (batch), optional: makes the state a ring, next written there.
  pk_tensor state_indices;  // (batch), optional: each row's slot. Outside the pool, out is 0.
} pk_conv_update_params;

PK_EXPORT int pk_conv_forward_cpu(const pk_conv_params* params, pk_launch* launch);
PK_EXPORT int pk_conv_forward_cuda(const pk_conv_params* params, pk_launch* launch);
PK_EXPORT int pk_conv_backward_cpu(const pk_conv_params* params, pk_launch* launch);
PK_EXPORT int pk_conv_backward_cuda(const pk_conv_params* params, pk_launch* launch);
PK_EXPORT int pk_conv_update_cpu(const pk_conv_update_params* params, pk_launch* launch);
PK_EXPORT int pk_conv_update_cuda(const pk_conv_update_params* params, pk_launch* launch);
