// A run of one head's steps in fp32, and the recurrence over it.
#pragma once

#include <algorithm>

#include "common/cpu/cpu.h"
#include "ops/mamba2/steps.h"

namespace pk::ssd {

constexpr int64_t kChunk = 32;

// One head's (head size, states) of a tensor of states.
inline cpu::Window state_of(const pk_ssd_params& p, const pk_tensor& states, int64_t row,
                            int64_t head) {
  return {states,   offset(states, row, head), p.head_size, states.stride[2],
          p.states, states.stride[3]};
}

inline void load_or_zero(const cpu::Window& window, float* state) {
  std::fill_n(state, window.rows * window.columns, 0.f);
  cpu::load(window, state, window.columns);
}

struct Chunk {
  static int64_t floats(const pk_ssd_params& p) { return kChunk * (p.head_size + 2 * p.states); }

  Chunk(const pk_ssd_params& p, int64_t row, int64_t head, float* scratch)
      : p(p),
        row(row),
        head(head),
        x(scratch),
        B(x + kChunk * p.head_size),
        C(B + kChunk * p.states) {}

  const pk_ssd_params& p;
  const int64_t row, head;
  float *const x, *const B, *const C;  // Each has a row for each step.
  int64_t first = 0, steps = 0;
  float delta[kChunk], delta_slope[kChunk], decay[kChunk];
  bool restarts[kChunk];

  // These steps of a tensor like x, or like B.
  cpu::Window window(const pk_tensor& t, int64_t third, int64_t width) const {
    return {t, offset(t, row, first, third), steps, t.stride[1], width, t.stride[3]};
  }
  cpu::Window of_head(const pk_tensor& t) const { return window(t, head, p.head_size); }

  void load(int64_t from, int64_t end) {
    first = from, steps = lesser(kChunk, end - from);
    const int64_t group = head / (p.heads / p.groups);
    cpu::load(of_head(p.x), x, p.head_size);
    cpu::load(window(p.B, group, p.states), B, p.states);
    cpu::load(window(p.C, group, p.states), C, p.states);
    for (int64_t t = 0; t < steps; ++t) {
      const Delta own = delta_at(p, row, first + t, head);
      delta[t] = own.value, delta_slope[t] = own.slope;
      decay[t] = expf(delta[t] * read(p.A, head));
      restarts[t] = restarts_at(p, row, first + t);
    }
  }

  // One row of the state, from before step t to after it; the two may be one. Returns S C.
  float step(int64_t t, int64_t channel, const float* before, float* after) const {
    const int64_t states = p.states;
    const float *into = B + t * states, *out_of = C + t * states;
    const float input = delta[t] * x[t * p.head_size + channel], kept = decay[t];
    if (restarts[t]) before = std::fill_n(after, states, 0.f) - states;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t n = 0; n < states; ++n) {
      after[n] = kept * before[n] + input * into[n];
      sum += after[n] * out_of[n];
    }
    return sum;
  }

  // Takes the state through the chunk, and gives S C in `sums`, which is like x.
  void run(float* state, float* sums) const {
    for (int64_t t = 0; t < steps; ++t) {
      for (int64_t channel = 0; channel < p.head_size; ++channel) {
        float* own = state + channel * p.states;
        sums[t * p.head_size + channel] = step(t, channel, own, own);
      }
    }
  }
};

}  // namespace pk::ssd
