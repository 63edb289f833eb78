// The convolution of a span: 8 adjacent steps of one channel, in one thread. A window holds a
// span's values and those of the kTaps steps on either side.
#pragma once

#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {

constexpr int kSpan = 8;

template <int kTaps>
using Window = float[kTaps + kSpan + kTaps];

// A window as it is loaded.
template <typename T, int kTaps>
struct Neighbourhood {
  __device__ void unpack(Window<kTaps>& window) const {
    before.unpack(window);
    own.unpack(window + kTaps);
    after.unpack(window + kTaps + kSpan);
  }

  Pack<T, kTaps> before, after;
  Pack<T, kSpan> own;
};

// A bit for each step of a window that lies in the row, given the step at which the span starts.
template <int kTaps>
__device__ unsigned steps_inside(int64_t start, int64_t length) {
  const int begin = kTaps - lesser(start, kTaps);
  const int end = kTaps + lesser(length - start, kSpan + kTaps);
  return ((1u << max(end, 0)) - 1) >> begin << begin;
}

template <int kTaps, bool kGeneral>
__device__ void convolve(const pk_conv_params& p, const Filter<kTaps>& filter, int64_t batch,
                         int64_t start, const Window<kTaps>& x, float (&out)[kSpan]) {
  TapMasks<kTaps, kGeneral> masks(p, batch, start);
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    const unsigned taps = masks.next(start + i);
    out[i] = taps ? filter(x + i + 1, taps) : 0.f;
  }
  if (uses_silu<kGeneral>(p)) {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) out[i] = silu(out[i]);
  }
}

// With dy = dout * act'(output before activation), recomputed for the span and kTaps - 1 further:
//   dx[t] = sum over k of weight[k] * dy[t + kTaps - 1 - k]
//   dweight[k] = sum over t of dy[t] * x[t - (kTaps - 1) + k]
template <int kTaps, bool kGeneral>
__device__ void convolve_backward(const pk_conv_params& p, const Filter<kTaps>& filter,
                                  int64_t batch, int64_t start, const Window<kTaps>& x,
                                  Window<kTaps>& dout, float (&dx)[kSpan], Filter<kTaps>& sums) {
  constexpr int kOutputs = kSpan + kTaps - 1;
  float* dy = dout + kTaps;
  TapMasks<kTaps, kGeneral> masks(p, batch, start);
  unsigned taps[kOutputs];
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) taps[i] = masks.next(start + i);
  if (uses_silu<kGeneral>(p)) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) dy[i] *= silu_slope(filter(x + i + 1, taps[i]));
  }
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    if (i < kSpan) dx[i] = 0;
    if (i < kSpan && taps[i]) sums.bias += dy[i];
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (!(taps[i] >> k & 1)) continue;
      const int input = i - (kTaps - 1) + k;
      if (input >= 0 && input < kSpan) dx[input] += filter.weight[k] * dy[i];
      if (i < kSpan) sums.weight[k] += dy[i] * x[i + 1 + k];
    }
  }
}

// Over the whole warp.
template <int kTaps>
__device__ Filter<kTaps> sum_lanes(Filter<kTaps> sums) {
  sums.bias = sum_lanes(sums.bias);
#pragma unroll
  for (int k = 0; k < kTaps; ++k) sums.weight[k] = sum_lanes(sums.weight[k]);
  return sums;
}

}  // namespace pk::cuda
