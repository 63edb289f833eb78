// What the convolution's kernels for both layouts share: one channel's filter, and which of its
// taps count at a step.
#pragma once

#include <optional>

#include "causal_conv1d/conv_states.h"
#include "common/cuda/pack.cuh"
#include "common/cuda/reduce.cuh"

namespace pk::cuda {

// Kernels are compiled for kTaps = 4 and 8; a narrower filter fills the last taps. Bit k of a tap
// mask says that tap k counts. Taps are skipped, not multiplied by zero, so infinities stay put.
template <int kTaps>
struct Filter {
  float weight[kTaps], bias;

  __device__ static Filter load(const pk_conv_params& p, int64_t channel) {
    Filter filter;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      const int own = k - (kTaps - int(p.width));
      filter.weight[k] = own >= 0 ? read(p.weight, channel, own) : 0.f;
    }
    filter.bias = read_or_zero(p.bias, channel);
    return filter;
  }

  // The output before activation, from the kTaps inputs that end at its step.
  __device__ float operator()(const float* window, unsigned taps) const {
    float value = bias;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (taps >> k & 1) value += weight[k] * window[k];
    }
    return value;
  }
};

// Without kGeneral a kernel is compiled for what Mamba models use: kTaps taps, SiLU and no seq_idx.
template <bool kGeneral>
__device__ bool uses_silu(const pk_conv_params& p) {
  return !kGeneral || p.silu;
}

// Gives the tap masks of consecutive steps. A mask of 0 marks padding, or a step outside the
// row, whose zero gradient would turn a NaN beside it into one of taps that never read it.
template <int kTaps, bool kGeneral>
class TapMasks {
 public:
  __device__ TapMasks(const pk_conv_params& p, int64_t batch, int64_t first_step)
      : p_(p), batch_(batch) {
    if (!kGeneral || !p.seq_idx.data) return;
#pragma unroll
    for (int k = 1; k < kTaps; ++k) ids_[k] = id(first_step - kTaps + k);
  }

  __device__ unsigned next(int64_t step) {
    const unsigned all = (1u << kTaps) - (kGeneral ? 1u << (kTaps - p_.width) : 1);
    if (!kGeneral) return all;  // Through SiLU, such a NaN reaches every tap anyway.
    if (!p_.seq_idx.data) return step >= 0 && step < p_.length ? all : 0;
    const int64_t own = id(step);
    unsigned same = 0;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      ids_[k] = k + 1 < kTaps ? ids_[(k + 1) % kTaps] : own;
      same |= unsigned{ids_[k] == own} << k;
    }
    return own < 0 ? 0 : same & all;
  }

 private:
  __device__ int64_t id(int64_t step) const {
    return step >= 0 && step < p_.length ? read_integer(p_.seq_idx, batch_, step) : -1;
  }

  const pk_conv_params& p_;
  int64_t batch_, ids_[kTaps];
};

// Stores one thread's sums into a row of partials, as write_parameter_gradient reads them.
template <int kTaps>
__device__ void write_partials(const pk_conv_params& p, const Filter<kTaps>& sums, float* partials,
                               int64_t row, int64_t channel) {
  float* bias = partials + (row * (p.width + 1) + p.width) * p.channels + channel;
  *bias = sums.bias;
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    if (kTaps - k <= p.width) bias[-(kTaps - k) * p.channels] = sums.weight[k];
  }
}

inline bool is_plain(const pk_conv_params& p) { return p.width == 4 && p.silu && !p.seq_idx.data; }

inline int compiled_taps(const pk_conv_params& p) { return p.width <= 4 ? 4 : PK_CONV_MAX_WIDTH; }

// Calls body(T{}, taps, general) with the compile-time form of the call.
template <typename Body>
int dispatch_conv(const pk_conv_params& p, const Body& body) {
  return dispatch(p.x.dtype, [&](auto type) {
    const std::integral_constant<int, 4> four;
    if (is_plain(p)) return body(type, four, std::false_type{});
    if (compiled_taps(p) == 4) return body(type, four, std::true_type{});
    return body(type, std::integral_constant<int, PK_CONV_MAX_WIDTH>{}, std::true_type{});
  });
}

int sum_parameter_gradients(const pk_conv_params& p, const float* partials, int64_t rows,
                            const pk_launch* context);

// Runs backward(partials), which writes `rows` rows of them, and adds those up.
template <typename Backward>
int with_partials(const pk_conv_params& p, int64_t rows, pk_launch* context,
                  const Backward& backward) {
  Workspace workspace(context);
  float* partials = workspace.take(rows * (p.width + 1) * p.channels);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(backward(partials));
  return sum_parameter_gradients(p, partials, rows, context);
}

// Nothing unless conv_plain.cu serves the call.
std::optional<int> forward_plain(const pk_conv_params& p, const pk_launch* context);

// Each layout's kernels.
struct ChannelFirstConv {
  static int forward(const pk_conv_params& p, const pk_launch* context);
  static int backward(const pk_conv_params& p, pk_launch* context);
};

struct DenseRowsConv {
  static bool serves(const pk_conv_params& p);
  static int forward(const pk_conv_params& p, const pk_launch* context);
  static int backward(const pk_conv_params& p, pk_launch* context);
};

struct ChannelLastConv {
  static int forward(const pk_conv_params& p, const pk_launch* context);
  static int backward(const pk_conv_params& p, pk_launch* context);
};

}  // namespace pk::cuda
