// The convolution where a step's channels are adjacent; with kVector = 1, for any strides.
//
// A thread owns kVector neighbouring channels and walks a segment of steps with a sliding window
// in registers. It loads kAhead steps before it uses the first, to keep enough bytes in flight.
#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128, kAhead = 8;
constexpr int kForwardVector = 4, kBackwardVector = 2;  // More would cost too many registers.
constexpr int kForwardSteps = 16, kBackwardSteps = 128;

template <typename T, int kTaps, int kVector>
struct Walker {
  using Values = Pack<T, kVector>;

  __device__ Walker(const pk_conv_params& p, int segments, int segment_steps) {
    const int64_t packs = p.channels / kVector;
    row = global_thread() / packs;
    channel = (global_thread() - row * packs) * kVector;
    batch = row / segments;
    start = (row - batch * segments) * segment_steps;
    steps = lesser(segment_steps, p.length - start);
  }

  __device__ void load_filters_and_history(const pk_conv_params& p) {
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
      const int64_t t = start - kTaps + k;
      const Values values = t >= 0 ? Values::load(address<T>(p.x, batch, channel, t)) : Values{};
#pragma unroll
      for (int v = 0; v < kVector; ++v) window[v][k] = values[v];
    }
#pragma unroll
    for (int v = 0; v < kVector; ++v) filters[v] = Filter<kTaps>::load(p, channel + v);
    if (start > 0 || !p.initial_states.data) return;
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
#pragma unroll
      for (int v = 0; v < kVector; ++v)
        window[v][k] = conv::input_at(p, batch, channel + v, k - kTaps);
    }
  }

  // Loads kAhead steps from `first`, and zeros from `end` on; both count from the segment's start.
  template <bool kInterior>
  __device__ void load(const pk_tensor& tensor, int first, int end, Values* ahead) const {
    const T* from = at(tensor, first);
#pragma unroll
    for (int i = 0; i < kAhead; ++i, from += tensor.stride[2]) {
      ahead[i] = kInterior || first + i < end ? Values::load(from) : Values{};
    }
    // Between them, eight neighbouring threads ask for the next eight steps of their channels.
    const int own = threadIdx.x % kAhead;
    if (first + kAhead + own < end) prefetch_to_l2(from + own * tensor.stride[2]);
  }

  __device__ T* at(const pk_tensor& tensor, int step) const {
    return address<T>(tensor, batch, channel, start + step);
  }

  __device__ void slide(Values next) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) {
#pragma unroll
      for (int k = 0; k + 1 < kTaps; ++k) window[v][k] = window[v][k + 1];
      window[v][kTaps - 1] = next[v];
    }
  }

  int64_t row, batch, channel, start;
  int steps;
  Filter<kTaps> filters[kVector];
  float window[kVector][kTaps];
};

template <typename T, int kTaps, bool kGeneral, int kVector>
__global__ __launch_bounds__(kThreads) void conv_forward_channel_last(pk_conv_params p,
                                                                      int segments) {
  Walker<T, kTaps, kVector> walker(p, segments, kForwardSteps);
  if (walker.batch >= p.batch) return;
  walker.load_filters_and_history(p);
  TapMasks<kTaps, kGeneral> masks(p, walker.batch, walker.start);
  T* out = walker.at(p.out, 0);
  for (int first = 0; first < walker.steps; first += kAhead) {
    Pack<T, kVector> x[kAhead];
    walker.template load<false>(p.x, first, walker.steps, x);
#pragma unroll
    for (int i = 0; i < kAhead; ++i, out += p.out.stride[2]) {
      walker.slide(x[i]);
      const unsigned taps = masks.next(walker.start + first + i);
      float values[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        values[v] = taps ? walker.filters[v](walker.window[v], taps) : 0.f;
        if (uses_silu<kGeneral>(p)) values[v] = silu(values[v]);
      }
      if (first + i < walker.steps) Pack<T, kVector>::rounded(values).store(out);
    }
  }
}

// Each step's dy = dout * act'(output before activation) is spread over a sliding window of dx,
// whose oldest entry is then complete. The walk runs kTaps - 1 steps past the segment to drain it.
template <typename T, int kTaps, bool kGeneral, int kVector>
__global__ __launch_bounds__(kThreads) void conv_backward_channel_last(pk_conv_params p,
                                                                       int segments,
                                                                       float* partials) {
  constexpr int kLag = kTaps - 1;
  Walker<T, kTaps, kVector> walker(p, segments, kBackwardSteps - kLag);
  if (walker.batch >= p.batch) return;
  walker.load_filters_and_history(p);
  TapMasks<kTaps, kGeneral> masks(p, walker.batch, walker.start);
  const int readable = lesser(kBackwardSteps, p.length - walker.start);
  Filter<kTaps> sums[kVector] = {};
  float pending[kVector][kTaps] = {};
  T* dx = walker.at(p.dx, -kLag);
  // Away from the segment's ends no step needs a test.
  const auto walk = [&](int first, auto interior) {
    Pack<T, kVector> x[kAhead], dout[kAhead];
    walker.template load<interior()>(p.x, first, readable, x);
    walker.template load<interior()>(p.dout, first, readable, dout);
#pragma unroll
    for (int i = 0; i < kAhead; ++i, dx += p.dx.stride[2]) {
      const int step = first + i;
      walker.slide(x[i]);
      const unsigned taps = masks.next(walker.start + step);
      float complete[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        float dy = taps ? dout[i][v] : 0.f;
        if (uses_silu<kGeneral>(p)) dy *= silu_slope(walker.filters[v](walker.window[v], taps));
        const float own_dy = interior() || step < walker.steps ? dy : 0.f;
        sums[v].bias += own_dy;
#pragma unroll
        for (int k = 0; k < kTaps; ++k) {
          pending[v][k] = k < kLag ? pending[v][(k + 1) % kTaps] : 0.f;
          if (!(taps >> k & 1)) continue;
          pending[v][k] += walker.filters[v].weight[k] * dy;
          sums[v].weight[k] += own_dy * walker.window[v][k];
        }
        complete[v] = pending[v][0];
      }
      if (interior() || (step >= kLag && step - kLag < walker.steps)) {
        Pack<T, kVector>::rounded(complete).store(dx);
      }
    }
  };
  for (int first = 0; first < walker.steps + kLag; first += kAhead) {
    if (!kGeneral && first > 0 && first + kAhead <= walker.steps) {
      walk(first, std::true_type{});
    } else {
      walk(first, std::false_type{});
    }
  }
#pragma unroll
  for (int v = 0; v < kVector; ++v)
    write_partials(p, sums[v], partials, walker.row, walker.channel + v);
}

// Calls body(T{}, taps, general, vector, grid).
template <int kVector, typename Body>
int dispatch_walkers(const pk_conv_params& p, int64_t segments, const Body& body) {
  return dispatch_conv(p, [&](auto type, auto taps, auto general) {
    const auto run = [&](auto vector) {
      const int64_t threads = p.batch * segments * (p.channels / vector());
      return body(type, taps, general, vector, Grid{ceil_div(threads, kThreads), kThreads});
    };
    const bool packs = p.channels % kVector == 0 && can_pack(p.x, 1, kVector) &&
                       can_pack(p.out, 1, kVector) && can_pack(p.dout, 1, kVector) &&
                       can_pack(p.dx, 1, kVector);
    return packs ? run(std::integral_constant<int, kVector>{})
                 : run(std::integral_constant<int, 1>{});
  });
}

int64_t backward_segments(const pk_conv_params& p) {
  return ceil_div(p.length, kBackwardSteps - (compiled_taps(p) - 1));
}

}  // namespace

int ChannelLastConv::forward(const pk_conv_params& p, const pk_launch* context) {
  const int64_t segments = ceil_div(p.length, kForwardSteps);
  return dispatch_walkers<kForwardVector>(
      p, segments, [&](auto type, auto taps, auto general, auto vector, Grid grid) {
        return launch(conv_forward_channel_last<decltype(type), taps(), general(), vector()>, grid,
                      context, p, segments);
      });
}

int64_t ChannelLastConv::partial_rows(const pk_conv_params& p) {
  return p.batch * backward_segments(p);
}

int ChannelLastConv::backward(const pk_conv_params& p, float* partials, const pk_launch* context) {
  const int64_t segments = backward_segments(p);
  return dispatch_walkers<kBackwardVector>(
      p, segments, [&](auto type, auto taps, auto general, auto vector, Grid grid) {
        return launch(conv_backward_channel_last<decltype(type), taps(), general(), vector()>, grid,
                      context, p, segments, partials);
      });
}

}  // namespace pk::cuda
