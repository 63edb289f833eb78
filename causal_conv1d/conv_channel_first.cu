// The convolution where a channel's steps are adjacent.
//
// A warp owns a segment of one channel, and each lane a span of 8 steps at a time. Spans are cut
// where x's address is aligned, not at multiples of 8 steps, so any length gets vector accesses.
// A lane reads the steps around its span again, from L1, and so depends on no other lane.
#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {
namespace {

constexpr int kSpan = 8, kWarpSteps = kSpan * kWarp, kThreads = 128;
constexpr int kForwardSteps = 4 * kWarpSteps, kBackwardSteps = 8 * kWarpSteps;

// One channel of one tensor; steps count from the start of the warp's segment.
template <typename T>
class Row {
 public:
  __device__ Row(const pk_tensor& tensor, int64_t batch, int64_t channel, int64_t origin, int begin,
                 int end)
      : data_(address<T>(tensor, batch, channel, origin)),
        stride_(tensor.stride[2]),
        begin_(begin),
        end_(end),
        aligned_(stride_ == 1 && reinterpret_cast<uintptr_t>(data_) % 16 == 0) {}

  // Steps outside the row read as zero.
  template <int kCount>
  __device__ Pack<T, kCount> load(int step) const {
    if (is_whole(step, kCount)) return Pack<T, kCount>::load(data_ + step);
    if (step + kCount <= begin_ || step >= end_) return {};
    return Pack<T, kCount>::gather(data_ + step * stride_, stride_,
                                   [&](int i) { return contains(step + i); });
  }

  __device__ void store(int step, const float* values) const {
    const auto pack = Pack<T, kSpan>::rounded(values);
    if (is_whole(step, kSpan)) return pack.store(data_ + step);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      if (contains(step + i)) data_[(step + i) * stride_] = pack.element(i);
    }
  }

 private:
  __device__ bool contains(int step) const { return step >= begin_ && step < end_; }
  __device__ bool is_whole(int step, int count) const {
    return aligned_ && step >= begin_ && step + count <= end_;
  }

  T* data_;
  int64_t stride_;
  int begin_, end_;
  bool aligned_;
};

template <typename T>
struct Segment {
  __device__ Segment(const pk_conv_params& p, int segments, int steps) {
    const int64_t warp = global_thread() / kWarp, row = warp / segments;
    index = warp - row * segments;
    batch = row / p.channels;
    channel = row - batch * p.channels;
    const auto start = reinterpret_cast<uintptr_t>(address<T>(p.x, batch, channel));
    const int lead = p.x.stride[2] == 1 ? start % 16 / sizeof(T) : 0;
    origin = int64_t{index} * steps - lead;
    row_begin = -lesser(origin, steps);
    row_end = lesser(p.length - origin, 2 * steps);
    end = min(row_end, steps);
  }

  __device__ Row<T> of(const pk_tensor& tensor) const {
    return Row<T>(tensor, batch, channel, origin, row_begin, row_end);
  }

  // Unpacks the inputs from kTaps steps before a span to its end.
  template <int kTaps>
  __device__ void unpack(const pk_conv_params& p, int step, Pack<T, kTaps> before,
                         Pack<T, kSpan> span, float* window) const {
#pragma unroll
    for (int i = 0; i < kTaps + kSpan; ++i) window[i] = i < kTaps ? before[i] : span[i - kTaps];
    if (p.initial_states.data && step - kTaps < row_begin) {
#pragma unroll
      for (int i = 1; i < kTaps + kSpan; ++i) {
        const int t = step - kTaps + i - row_begin;
        if (t < 0) window[i] = conv::input_at(p, batch, channel, t);
      }
    }
  }

  int64_t batch, channel, origin;
  int index, row_begin, row_end, end;
};

template <typename T, int kTaps, bool kPacked>
__global__ __launch_bounds__(kThreads) void conv_forward_channel_first(pk_conv_params p,
                                                                       int segments) {
  constexpr int kInFlight = 2;
  const Segment<T> segment(p, segments, kForwardSteps);
  if (segment.batch >= p.batch) return;
  const Row<T> x = segment.of(p.x), out = segment.of(p.out);
  const auto filter = Filter<kTaps>::load(p, segment.channel);
  for (int first = threadIdx.x % kWarp * kSpan; first < segment.end;
       first += kInFlight * kWarpSteps) {
    Pack<T, kSpan> spans[kInFlight];
    Pack<T, kTaps> before[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      spans[j] = x.template load<kSpan>(first + j * kWarpSteps);
      before[j] = x.template load<kTaps>(first + j * kWarpSteps - kTaps);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int step = first + j * kWarpSteps;
      if (step >= segment.end) break;
      float window[kTaps + kSpan], values[kSpan];
      segment.unpack(p, step, before[j], spans[j], window);
      TapMasks<kTaps, kPacked> masks(p, segment.batch, segment.origin + step);
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const unsigned taps = masks.next(segment.origin + step + i);
        values[i] = masks.is_padding(taps) ? 0.f : filter(window + i + 1, taps);
        if (p.silu) values[i] = silu(values[i]);
      }
      out.store(step, values);
    }
  }
}

// With dy = dout * act'(output before activation), recomputed for the span and kTaps - 1 further:
//   dx[t] = sum over k of weight[k] * dy[t + kTaps - 1 - k]
//   dweight[k] = sum over t of dy[t] * x[t - (kTaps - 1) + k]
template <typename T, int kTaps, bool kPacked>
__global__ __launch_bounds__(kThreads) void conv_backward_channel_first(pk_conv_params p,
                                                                        int segments,
                                                                        float* partials) {
  const Segment<T> segment(p, segments, kBackwardSteps);
  if (segment.batch >= p.batch) return;
  const Row<T> x = segment.of(p.x), dout = segment.of(p.dout), dx = segment.of(p.dx);
  const auto filter = Filter<kTaps>::load(p, segment.channel);
  Filter<kTaps> sums{};
  for (int step = threadIdx.x % kWarp * kSpan; step < segment.end; step += kWarpSteps) {
    const auto span = x.template load<kSpan>(step), dspan = dout.template load<kSpan>(step);
    const auto before = x.template load<kTaps>(step - kTaps);
    const auto after = x.template load<kTaps>(step + kSpan);
    const auto dafter = dout.template load<kTaps>(step + kSpan);
    float window[kTaps + kSpan + kTaps], gradients[kSpan] = {};
    segment.unpack(p, step, before, span, window);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) window[kTaps + kSpan + i] = after[i];
    TapMasks<kTaps, kPacked> masks(p, segment.batch, segment.origin + step);
#pragma unroll
    for (int i = 0; i < kSpan + kTaps - 1; ++i) {
      const unsigned taps = masks.next(segment.origin + step + i);
      float dy = masks.is_padding(taps) ? 0.f : i < kSpan ? dspan[i] : dafter[i - kSpan];
      if (p.silu) dy *= silu_slope(filter(window + i + 1, taps));
      if (i < kSpan) sums.bias += dy;
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        if (!(taps >> k & 1)) continue;
        const int input = i - (kTaps - 1) + k;
        if (input >= 0 && input < kSpan) gradients[input] += filter.weight[k] * dy;
        if (i < kSpan) sums.weight[k] += dy * window[i + 1 + k];
      }
    }
    dx.store(step, gradients);
  }
  sums.bias = sum_lanes(sums.bias);
#pragma unroll
  for (int k = 0; k < kTaps; ++k) sums.weight[k] = sum_lanes(sums.weight[k]);
  if (threadIdx.x % kWarp == 0) {
    write_partials(p, sums, partials, segment.batch * segments + segment.index, segment.channel);
  }
}

// A row that starts off alignment begins partway into its first span.
int64_t segment_count(const pk_conv_params& p, int steps) {
  const bool aligned =
      p.x.dtype == PK_FLOAT32 ? can_pack<float>(p.x, 2, kSpan) : can_pack<Half>(p.x, 2, kSpan);
  return ceil_div(p.length + (aligned ? 0 : kSpan - 1), steps);
}

Grid warp_per_segment(const pk_conv_params& p, int64_t segments) {
  return {ceil_div(p.batch * p.channels * segments, kThreads / kWarp), kThreads};
}

}  // namespace

int ChannelFirstConv::forward(const pk_conv_params& p, const pk_launch* context) {
  const int64_t segments = segment_count(p, kForwardSteps);
  return dispatch_conv(p, [&](auto type, auto taps, auto packed) {
    return launch(conv_forward_channel_first<decltype(type), taps(), packed()>,
                  warp_per_segment(p, segments), context, p, segments);
  });
}

int64_t ChannelFirstConv::backward_segments(const pk_conv_params& p) {
  return segment_count(p, kBackwardSteps);
}

int ChannelFirstConv::backward(const pk_conv_params& p, float* partials, const pk_launch* context) {
  const int64_t segments = backward_segments(p);
  return dispatch_conv(p, [&](auto type, auto taps, auto packed) {
    return launch(conv_backward_channel_first<decltype(type), taps(), packed()>,
                  warp_per_segment(p, segments), context, p, segments, partials);
  });
}

}  // namespace pk::cuda
