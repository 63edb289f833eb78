// The convolution where a step's channels are adjacent; with kVector = 1, for any strides.
//
// A thread owns kVector neighbouring channels and walks a segment of steps with a sliding window
// in registers. It loads several steps before it uses the first, to keep enough bytes in flight.
#include <algorithm>

#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128, kAhead = 8;
constexpr int kForwardVector = 4, kBackwardVector = 2;  // More would cost too many registers.
constexpr int kForwardSteps = 16;

template <typename T, int kTaps, int kVector>
struct Walker {
  using Values = Pack<T, kVector>;

  __device__ explicit Walker(const pk_conv_params& p) {
    const int64_t packs = p.channels / kVector;
    row = global_thread() / packs;
    channel = (global_thread() - row * packs) * kVector;
  }

  __device__ void load_filters(const pk_conv_params& p) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) filters[v] = Filter<kTaps>::load(p, channel + v);
  }

  __device__ void load_history(const pk_conv_params& p) {
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
      const int64_t t = start - kTaps + k;
      const Values values = t >= 0 ? Values::load(address<T>(p.x, batch, channel, t)) : Values{};
#pragma unroll
      for (int v = 0; v < kVector; ++v) window[v][k] = values[v];
    }
    if (start >= kTaps - 1 || !p.initial_states.data) return;
#pragma unroll
    for (int k = 1; k < kTaps; ++k) {
#pragma unroll
      for (int v = 0; v < kVector; ++v)
        window[v][k] = conv::input_at(p, batch, channel + v, start + k - kTaps);
    }
  }

  // Loads steps from `first`, and zeros from `end` on; both count from the segment's start.
  template <bool kInterior, int kSteps>
  __device__ void load(const pk_tensor& tensor, const T* segment, int first, int end,
                       Values (&ahead)[kSteps]) const {
    const T* from = later(tensor, segment, first);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      ahead[i] = kInterior || first + i < end ? Values::load(later(tensor, from, i)) : Values{};
    }
  }

  __device__ T* segment_in(const pk_tensor& tensor) const {
    return address<T>(tensor, batch, channel, start);
  }

  // With packs the stride is known to be small, and this is one instruction.
  __device__ static T* later(const pk_tensor& tensor, const T* from, int steps) {
    if constexpr (kVector == 1) return const_cast<T*>(from) + steps * tensor.stride[2];
    T* result;
    asm("mad.wide.s32 %0, %1, %2, %3;"
        : "=l"(result)
        : "r"(int(tensor.stride[2])), "r"(steps * int{sizeof(T)}), "l"(from));
    __builtin_assume(__isGlobal(result));
    return result;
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
  Walker<T, kTaps, kVector> walker(p);
  walker.batch = walker.row / segments;
  walker.start = (walker.row - walker.batch * segments) * kForwardSteps;
  walker.steps = lesser(kForwardSteps, p.length - walker.start);
  if (walker.batch >= p.batch) return;
  walker.load_history(p);
  walker.load_filters(p);
  TapMasks<kTaps, kGeneral> masks(p, walker.batch, walker.start);
  const T *x_segment = walker.segment_in(p.x), *out_segment = walker.segment_in(p.out);
  for (int first = 0; first < walker.steps; first += kAhead) {
    Pack<T, kVector> x[kAhead];
    walker.template load<false>(p.x, x_segment, first, walker.steps, x);
    // Between them, eight neighbouring threads ask for the next eight steps of their channels.
    if (const int step = first + kAhead + threadIdx.x % kAhead; step < walker.steps) {
      prefetch_to_l2(walker.later(p.x, x_segment, step));
    }
    const T* out = walker.later(p.out, out_segment, first);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      walker.slide(x[i]);
      const unsigned taps = masks.next(walker.start + first + i);
      float values[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        values[v] = taps ? walker.filters[v](walker.window[v], taps) : 0.f;
        if (uses_silu<kGeneral>(p)) values[v] = silu(values[v]);
      }
      if (first + i < walker.steps)
        Pack<T, kVector>::rounded(values).store(walker.later(p.out, out, i));
    }
  }
}

// Each step's dy = dout * act'(output before activation) is spread over a sliding window of dx,
// whose oldest entry is then complete. The walk runs kTaps - 1 steps past the segment to drain it.
template <bool kGeneral, typename T, int kTaps, int kVector>
__device__ void walk_backward(const pk_conv_params& p, Walker<T, kTaps, kVector>& walker,
                              Filter<kTaps> (&sums)[kVector]) {
  constexpr int kLag = kTaps - 1, kSteps = 2 * kAhead / sizeof(T);
  walker.load_history(p);
  TapMasks<kTaps, kGeneral> masks(p, walker.batch, walker.start);
  const int readable = lesser(walker.steps + kLag, p.length - walker.start);
  float pending[kVector][kTaps] = {};
  const T *x_segment = walker.segment_in(p.x), *dout_segment = walker.segment_in(p.dout);
  const T* dx_segment = walker.segment_in(p.dx);
  Pack<T, kVector> next_x[kSteps], next_dout[kSteps];
  const auto load = [&](int first, auto interior) {
    walker.template load<interior()>(p.x, x_segment, first, readable, next_x);
    walker.template load<interior()>(p.dout, dout_segment, first, readable, next_dout);
  };
  // Takes kSteps steps while the next are loaded. Away from the segment's ends none needs a test.
  const auto walk = [&](int first, auto interior) {
    Pack<T, kVector> x[kSteps], dout[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) x[i] = next_x[i], dout[i] = next_dout[i];
    load(first + kSteps, interior);
    const T* dx = walker.later(p.dx, dx_segment, first - kLag);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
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
        Pack<T, kVector>::rounded(complete).store(walker.later(p.dx, dx, i));
      }
    }
  };
  load(0, std::false_type{});
  for (int first = 0; first < walker.steps + kLag; first += kSteps) {
    if (!kGeneral && first > 0 && first + 2 * kSteps <= readable) {
      walk(first, std::true_type{});
    } else {
      walk(first, std::false_type{});
    }
  }
}

// With the batch rows laid end to end, each thread takes the same number of steps.
template <typename T, int kTaps, bool kGeneral, int kVector>
__global__ __launch_bounds__(kThreads,
                             kGeneral ? 1 : 4) void conv_backward_channel_last(pk_conv_params p,
                                                                               int steps_each,
                                                                               float* partials) {
  Walker<T, kTaps, kVector> walker(p);
  walker.batch = walker.row * steps_each / p.length;
  walker.start = walker.row * steps_each - walker.batch * p.length;
  if (walker.batch >= p.batch) return;
  walker.load_filters(p);
  Filter<kTaps> sums[kVector] = {};
#pragma unroll 1
  for (int left = steps_each; left > 0 && walker.batch < p.batch; left -= walker.steps) {
    walker.steps = lesser(left, p.length - walker.start);
    walk_backward<kGeneral>(p, walker, sums);
    ++walker.batch, walker.start = 0;
  }
#pragma unroll
  for (int v = 0; v < kVector; ++v)
    write_partials(p, sums[v], partials, walker.row, walker.channel + v);
}

// Calls body(T{}, taps, general, vector).
template <int kVector, typename Body>
int dispatch_walkers(const pk_conv_params& p, const Body& body) {
  bool packs = p.channels % kVector == 0;
  for (const pk_tensor& tensor : {p.x, p.out, p.dout, p.dx}) {
    packs &= can_pack(tensor, 1, kVector) && std::abs(tensor.stride[2]) <= INT_MAX;
  }
  return dispatch_conv(p, [&](auto type, auto taps, auto general) {
    return packs ? body(type, taps, general, std::integral_constant<int, kVector>{})
                 : body(type, taps, general, std::integral_constant<int, 1>{});
  });
}

Grid grid(int64_t threads) { return {ceil_div(threads, kThreads), kThreads}; }

// Whole waves of threads, as few as keep the rounding of a thread's sums small.
int backward_steps(const pk_conv_params& p, int64_t packs, int64_t resident_threads) {
  constexpr int kFewest = 32, kMost = 2048;
  const int64_t steps = p.batch * p.length,
                waves = std::max<int64_t>(ceil_div(steps * packs, kMost * resident_threads), 1);
  const int64_t rows = std::max<int64_t>(waves * resident_threads / std::max<int64_t>(packs, 1), 1);
  return std::max<int64_t>(ceil_div(steps, rows), kFewest);
}

}  // namespace

int ChannelLastConv::forward(const pk_conv_params& p, const pk_launch* context) {
  const int64_t segments = ceil_div(p.length, kForwardSteps);
  return dispatch_walkers<kForwardVector>(p, [&](auto type, auto taps, auto general, auto vector) {
    return launch(conv_forward_channel_last<decltype(type), taps(), general(), vector()>,
                  grid(p.batch * segments * p.channels / vector()), context, p, segments);
  });
}

int ChannelLastConv::backward(const pk_conv_params& p, pk_launch* context) {
  return dispatch_walkers<kBackwardVector>(p, [&](auto type, auto taps, auto general, auto vector) {
    const auto kernel = conv_backward_channel_last<decltype(type), taps(), general(), vector()>;
    const int64_t packs = p.channels / vector();
    const int steps_each = backward_steps(p, packs, resident_threads(kernel, kThreads));
    const int64_t rows = ceil_div(p.batch * p.length, steps_each);
    return with_partials(p, rows, context, [&](float* partials) {
      return launch(kernel, grid(rows * packs), context, p, steps_each, partials);
    });
  });
}

}  // namespace pk::cuda
