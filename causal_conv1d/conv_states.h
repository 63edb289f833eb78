// The convolution's work on states: a few steps of each channel, one element at a time. The CPU
// and the GPU share it. `row` is batch * channels + channel.
#pragma once

#include "causal_conv1d/conv.h"
#include "common/functions.h"
#include "common/tensor.h"

namespace pk::conv {

// x, continued to the left by the initial states and then by zeros.
PK_INLINE float input_at(const pk_conv_params& p, int64_t b, int64_t c, int64_t t) {
  if (t >= 0) return read(p.x, b, c, t);
  return t > -p.width ? read_or_zero(p.initial_states, b, c, t + p.width - 1) : 0.f;
}

PK_INLINE bool tap_counts(const pk_conv_params& p, int64_t b, int64_t output, int64_t input) {
  if (!p.seq_idx.data) return true;
  const int64_t id = read_integer(p.seq_idx, b, output);
  return id >= 0 && input >= 0 && read_integer(p.seq_idx, b, input) == id;
}

// Reads ahead of where it writes, so the final states may overwrite the initial ones.
PK_INLINE void write_final_states(const pk_conv_params& p, int64_t row) {
  const int64_t b = row / p.channels, c = row % p.channels, kept = p.width - 1;
  for (int64_t k = 0; k < kept; ++k) {
    write(input_at(p, b, c, p.length - kept + k), p.final_states, b, c, k);
  }
}

// The whole gradient of input_at(t), through the outputs and through the final states.
PK_INLINE float input_gradient(const pk_conv_params& p, int64_t b, int64_t c, int64_t t) {
  const int64_t kept = p.width - 1, slot = t - (p.length - kept);
  float sum = slot >= 0 ? read_or_zero(p.dfinal_states, b, c, slot) : 0.f;
  for (int64_t output = t < 0 ? 0 : t; output < lesser(t + p.width, p.length); ++output) {
    if (!tap_counts(p, b, output, t)) continue;
    float gradient = read(p.dout, b, c, output);
    if (p.silu) {
      float value = read_or_zero(p.bias, c);
      for (int64_t k = 0; k < p.width; ++k) {
        const int64_t input = output - kept + k;
        if (tap_counts(p, b, output, input))
          value += read(p.weight, c, k) * input_at(p, b, c, input);
      }
      gradient *= silu_slope(value);
    }
    sum += gradient * read(p.weight, c, kept - (output - t));
  }
  return sum;
}

// Runs after the main backward, and replaces those entries of dx that the final states hold.
PK_INLINE void write_state_gradients(const pk_conv_params& p, int64_t row) {
  const int64_t b = row / p.channels, c = row % p.channels, kept = p.width - 1;
  for (int64_t k = 0; k < kept; ++k) {
    if (p.dinitial_states.data)
      write(input_gradient(p, b, c, k - kept), p.dinitial_states, b, c, k);
    const int64_t t = p.length - kept + k;
    if (p.dfinal_states.data && t >= 0) write(input_gradient(p, b, c, t), p.dx, b, c, t);
  }
}

// Partial sums of the parameters' gradients are rows of (width + 1, channels), the bias last.
PK_INLINE void write_parameter_gradient(const pk_conv_params& p, int64_t column, float sum) {
  const int64_t k = column / p.channels, c = column % p.channels;
  if (k < p.width) return write(sum, p.dweight, c, k);
  write(sum, p.dbias, c);
}

// Where a ring is written next.
PK_INLINE int64_t ring_position(const pk_conv_update_params& p, int64_t b) {
  const int64_t position = read_integer(p.cache_seqlens, b) % p.state_length;
  return position < 0 ? position + p.state_length : position;
}

PK_INLINE void update(const pk_conv_update_params& p, int64_t row) {
  constexpr int kTaps = PK_CONV_MAX_WIDTH;
  const int64_t b = row / p.channels, c = row % p.channels, size = p.state_length;
  const int64_t slot = pool_slot(p.state_indices, b, p.slots);
  if (slot < 0) {
    for (int64_t t = 0; t < p.length; ++t) write(0.f, p.out, b, c, t);
    return;
  }
  const bool ring = p.cache_seqlens.data && size > 0;
  int64_t next = ring ? ring_position(p, b) : 0;

  // Entry `age` is the input of that many steps ago, and its weight.
  float window[kTaps] = {}, weights[kTaps] = {};
  PK_UNROLL
  for (int age = 0; age < kTaps; ++age) {
    if (age >= p.width) break;
    weights[age] = read(p.weight, c, p.width - 1 - age);
    if (age > 0) window[age] = read(p.state, slot, c, next >= age ? next - age : next - age + size);
  }
  const float bias = read_or_zero(p.bias, c);
  if (!ring) {
    for (; next + p.length < size; ++next) {
      write(read(p.state, slot, c, next + p.length), p.state, slot, c, next);
    }
    next = size - p.length;
  }
  for (int64_t t = 0; t < p.length; ++t) {
    window[0] = read(p.x, b, c, t);
    if (next >= 0) write(window[0], p.state, slot, c, next);
    if (++next == size && ring) next = 0;
    float value = bias;
    PK_UNROLL
    for (int age = kTaps - 1; age >= 0; --age) {
      if (age < p.width) value += weights[age] * window[age];
      if (age > 0) window[age] = window[age - 1];
    }
    write(p.silu ? silu(value) : value, p.out, b, c, t);
  }
}

}  // namespace pk::conv
