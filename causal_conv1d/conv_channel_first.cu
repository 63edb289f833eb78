// The convolution where a channel's steps are adjacent.
//
// Each row is cut into spans of 8 steps. A warp owns one channel, and its lanes take consecutive
// spans of that channel through all batch rows, so short rows fill a warp too. Spans are cut where
// x's address is aligned, so any length gets vector accesses. A lane reads the steps around its
// span again, from L1, and so depends on no other lane.
#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {
namespace {

constexpr int kSpan = 8, kThreads = 128;
constexpr int kForwardRounds = 4, kBackwardRounds = 16;  // Spans for each lane.

// A lane's place in the spans of its channel.
struct Cursor {
  __device__ Cursor(const pk_conv_params& p, unsigned row_spans, int rounds)
      : row_spans(row_spans) {
    const int64_t warp = global_thread() / kWarp;
    share = warp / p.channels;
    channel = warp - share * p.channels;
    const int64_t first = share * rounds * kWarp + threadIdx.x % kWarp;
    batch = first / row_spans;
    span = first - batch * row_spans;
  }

  __device__ void advance() {
    batch += kWarp / row_spans;
    span += kWarp % row_spans;
    if (span >= row_spans) span -= row_spans, ++batch;
  }

  template <typename T>
  __device__ void prefetch(const pk_tensor& tensor) const {
    prefetch_to_l2(address<T>(tensor, 0, channel) + batch * tensor.stride[0] +
                   int64_t{span} * kSpan);
  }

  int64_t share, channel, batch;
  unsigned span, row_spans;
};

// A span, and the kTaps steps on either side. Steps outside the row read as zero. kWhole promises
// that every span is whole and aligned in all tensors, and that there are no initial states.
template <typename T, int kTaps, bool kWhole>
class Span {
 public:
  __device__ Span(const pk_conv_params& p, const Cursor& at)
      : batch(at.batch), channel(at.channel), start(int64_t{at.span} * kSpan) {
    if constexpr (kWhole) {
      has_before_ = at.span > 0;
      has_after_ = at.span + 1 < at.row_spans;
    } else {
      start -= reinterpret_cast<uintptr_t>(address<T>(p.x, batch, channel)) % 16 / sizeof(T);
      const int begin = kTaps - lesser(start, kTaps);
      const int end = kTaps + lesser(p.length - start, kSpan + kTaps);
      inside_ = ((1u << max(end, 0)) - 1) >> begin << begin;
    }
  }

  __device__ T* in(const pk_tensor& tensor) const {
    return address<T>(tensor, 0, channel) + batch * tensor.stride[0] + start;
  }

  template <int kFirst, int kCount>
  __device__ Pack<T, kCount> load(const T* span) const {
    if constexpr (kWhole) {
      const bool exists = kFirst == 0 || (kFirst < 0 ? has_before_ : has_after_);
      return exists ? Pack<T, kCount>::load(span + kFirst) : Pack<T, kCount>{};
    }
    const unsigned wanted = steps<kFirst, kCount>();
    if (is_whole<kCount>(wanted, span)) return Pack<T, kCount>::load(span + kFirst);
    if (!wanted) return {};
    return Pack<T, kCount>::gather(span + kFirst, [&](int i) { return wanted >> i & 1; });
  }

  __device__ Pack<T, kTaps> load_before(const pk_conv_params& p) const {
    if (kWhole || !p.initial_states.data || start >= kTaps) return load<-kTaps, kTaps>(in(p.x));
    return with_history<kTaps>(p, -kTaps);
  }

  __device__ Pack<T, kSpan> load_inputs(const pk_conv_params& p) const {
    if (kWhole || !p.initial_states.data || start >= 0) return load<0, kSpan>(in(p.x));
    return with_history<kSpan>(p, 0);
  }

  __device__ void store(T* span, const float* values) const {
    const auto pack = Pack<T, kSpan>::rounded(values);
    const unsigned wanted = steps<0, kSpan>();
    if (kWhole || is_whole<kSpan>(wanted, span)) return pack.store(span);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      if (wanted >> i & 1) span[i] = pack.element(i);
    }
  }

  int64_t batch, channel, start;

 private:
  template <int kFirst, int kCount>
  __device__ unsigned steps() const {
    return inside_ >> (kTaps + kFirst) & ((1u << kCount) - 1);
  }

  template <int kCount>
  __device__ static bool is_whole(unsigned steps, const T* span) {
    return steps == (1u << kCount) - 1 && reinterpret_cast<uintptr_t>(span) % 16 == 0;
  }

  // A loop that stays rolled keeps this rare case from costing the common one registers.
  template <int kCount>
  __device__ Pack<T, kCount> with_history(const pk_conv_params& p, int first) const {
    float values[kCount] = {};
#pragma unroll 1
    for (int64_t t = start + first; t < start + first + kCount; ++t) {
#pragma unroll
      for (int i = 0; i + 1 < kCount; ++i) values[i] = values[i + 1];
      values[kCount - 1] = t < p.length ? conv::input_at(p, batch, channel, t) : 0;
    }
    return Pack<T, kCount>::rounded(values);
  }

  bool has_before_ = false, has_after_ = false;
  unsigned inside_ = 0;  // A bit for each step from -kTaps on.
};

template <typename T, int kTaps, bool kGeneral, bool kWhole>
__global__ __launch_bounds__(kThreads) void conv_forward_channel_first(pk_conv_params p,
                                                                       unsigned row_spans) {
  Cursor cursor(p, row_spans, kForwardRounds);
  if (cursor.batch >= p.batch) return;
  cursor.prefetch<T>(p.x);
  const auto filter = Filter<kTaps>::load(p, cursor.channel);
#pragma unroll 1
  for (int round = 0; round < kForwardRounds && cursor.batch < p.batch; ++round) {
    const Span<T, kTaps, kWhole> span(p, cursor);
    cursor.advance();
    if (round + 1 < kForwardRounds && cursor.batch < p.batch) cursor.prefetch<T>(p.x);
    const auto x = span.load_inputs(p);
    const auto before = span.load_before(p);
    float window[kTaps + kSpan], values[kSpan];
    before.unpack(window);
    x.unpack(window + kTaps);
    TapMasks<kTaps, kGeneral> masks(p, span.batch, span.start);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const unsigned taps = masks.next(span.start + i);
      values[i] = taps ? filter(window + i + 1, taps) : 0.f;
    }
    if (uses_silu<kGeneral>(p)) {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) values[i] = silu(values[i]);
    }
    span.store(span.in(p.out), values);
  }
}

// With dy = dout * act'(output before activation), recomputed for the span and kTaps - 1 further:
//   dx[t] = sum over k of weight[k] * dy[t + kTaps - 1 - k]
//   dweight[k] = sum over t of dy[t] * x[t - (kTaps - 1) + k]
template <typename T, int kTaps, bool kGeneral, bool kWhole>
__global__ __launch_bounds__(kThreads, kGeneral ? 1 : 8) void conv_backward_channel_first(
    pk_conv_params p, unsigned row_spans, int64_t shares, float* partials) {
  constexpr int kOutputs = kSpan + kTaps - 1;
  Cursor cursor(p, row_spans, kBackwardRounds);
  if (cursor.share >= shares) return;
  const auto filter = Filter<kTaps>::load(p, cursor.channel);
  Filter<kTaps> sums{};
#pragma unroll 1
  for (int round = 0; round < kBackwardRounds && cursor.batch < p.batch; ++round) {
    const Span<T, kTaps, kWhole> span(p, cursor);
    cursor.advance();
    if (round + 1 < kBackwardRounds && cursor.batch < p.batch) {
      cursor.prefetch<T>(p.x);
      cursor.prefetch<T>(p.dout);
    }
    const auto x = span.load_inputs(p);
    const auto dout = span.template load<0, kSpan>(span.in(p.dout));
    const auto before = span.load_before(p);
    const auto after = span.template load<kSpan, kTaps>(span.in(p.x));
    const auto dafter = span.template load<kSpan, kTaps>(span.in(p.dout));
    float window[kTaps + kSpan + kTaps], dy[kSpan + kTaps], dx[kSpan] = {};
    before.unpack(window);
    x.unpack(window + kTaps);
    after.unpack(window + kTaps + kSpan);
    dout.unpack(dy);
    dafter.unpack(dy + kSpan);
    TapMasks<kTaps, kGeneral> masks(p, span.batch, span.start);
    unsigned taps[kOutputs];
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) taps[i] = masks.next(span.start + i);
    if (uses_silu<kGeneral>(p)) {
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) dy[i] *= silu_slope(filter(window + i + 1, taps[i]));
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      if (i < kSpan && taps[i]) sums.bias += dy[i];
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        if (!(taps[i] >> k & 1)) continue;
        const int input = i - (kTaps - 1) + k;
        if (input >= 0 && input < kSpan) dx[input] += filter.weight[k] * dy[i];
        if (i < kSpan) sums.weight[k] += dy[i] * window[i + 1 + k];
      }
    }
    span.store(span.in(p.dx), dx);
  }
  sums.bias = sum_lanes(sums.bias);
#pragma unroll
  for (int k = 0; k < kTaps; ++k) sums.weight[k] = sum_lanes(sums.weight[k]);
  if (threadIdx.x % kWarp == 0) write_partials(p, sums, partials, cursor.share, cursor.channel);
}

// A row that starts off alignment begins partway into its first span.
int64_t spans_per_row(const pk_conv_params& p) {
  return ceil_div(p.length + (can_pack(p.x, 2, kSpan) ? 0 : kSpan - 1), kSpan);
}

int64_t warps_per_channel(const pk_conv_params& p, int rounds) {
  return ceil_div(p.batch * spans_per_row(p), rounds * kWarp);
}

Grid grid(const pk_conv_params& p, int rounds) {
  return {ceil_div(p.channels * warps_per_channel(p, rounds), kThreads / kWarp), kThreads};
}

template <typename Body>
int dispatch_spans(const pk_conv_params& p, const Body& body) {
  bool whole = p.length % kSpan == 0 && !p.initial_states.data;
  for (const pk_tensor& tensor : {p.x, p.out, p.dout, p.dx}) whole &= can_pack(tensor, 2, kSpan);
  return dispatch_conv(p, [&](auto type, auto taps, auto general) {
    if constexpr (!general()) {
      if (whole) return body(type, taps, general, std::true_type{});
    }
    return body(type, taps, general, std::false_type{});
  });
}

}  // namespace

int ChannelFirstConv::forward(const pk_conv_params& p, const pk_launch* context) {
  return dispatch_spans(p, [&](auto type, auto taps, auto general, auto whole) {
    return launch(conv_forward_channel_first<decltype(type), taps(), general(), whole()>,
                  grid(p, kForwardRounds), context, p, spans_per_row(p));
  });
}

int64_t ChannelFirstConv::partial_rows(const pk_conv_params& p) {
  return warps_per_channel(p, kBackwardRounds);
}

int ChannelFirstConv::backward(const pk_conv_params& p, float* partials, const pk_launch* context) {
  return dispatch_spans(p, [&](auto type, auto taps, auto general, auto whole) {
    return launch(conv_backward_channel_first<decltype(type), taps(), general(), whole()>,
                  grid(p, kBackwardRounds), context, p, spans_per_row(p), partial_rows(p),
                  partials);
  });
}

}  // namespace pk::cuda
