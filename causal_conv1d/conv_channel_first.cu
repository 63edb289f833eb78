// The convolution where a channel's steps are adjacent.
//
// Each row is cut into spans of 8 steps. A warp owns one channel, and its lanes take consecutive
// spans of that channel through all batch rows, so short rows fill a warp too. Spans are cut where
// x's address is aligned, so any length gets vector accesses. A lane reads the steps around its
// span again, from L1, and so depends on no other lane.
#include "causal_conv1d/conv_spans.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kForwardRounds = 4, kBackwardRounds = 16;  // Spans for each lane.

PK_INLINE unsigned warps_along_row(unsigned row_spans, int rounds) {
  return row_spans < rounds * kWarp ? 1 : row_spans / (rounds * kWarp);
}

// A lane's place in the spans of its channel.
struct Cursor {
  __device__ Cursor(const pk_conv_params& p, unsigned row_spans, int rounds)
      : row_spans(row_spans) {
    const int64_t warp = global_thread() / kWarp;
    // Warps go in the order of memory: along a row, then across channels.
    const unsigned along = warps_along_row(row_spans, rounds);
    const int64_t run = warp / along, outer = run / p.channels;
    channel = run - outer * p.channels;
    share = outer * along + (warp - run * along);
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

// Steps outside the row read as zero. kWhole promises that every span is whole and aligned in all
// tensors, and that there are no initial states.
//
// Otherwise a vector that reaches past its row is still loaded whole, and masked. Spans are read
// element by element only where that would leave the tensor, or the tensors differ in alignment.
template <typename T, int kTaps, bool kWhole>
class Span {
 public:
  using Values = Neighbourhood<T, kTaps>;

  __device__ Span(const pk_conv_params& p, const Cursor& at, bool overreads)
      : batch(at.batch), channel(at.channel), start(int64_t{at.span} * kSpan) {
    if constexpr (kWhole) {
      has_before_ = at.span > 0;
      has_after_ = at.span + 1 < at.row_spans;
    } else {
      start -= reinterpret_cast<uintptr_t>(address<T>(p.x, batch, channel)) % 16 / sizeof(T);
      inside_ = steps_inside<kTaps>(start, p.length);
      const bool first_row = batch == 0 && channel == 0,
                 last_row = batch + 1 == p.batch && channel + 1 == p.channels;
      has_history_ = p.initial_states.data && start < kTaps;
      by_vectors = overreads && !has_history_ && !(first_row && start < kTaps) &&
                   !(last_row && start + kSpan + kTaps > p.length);
    }
  }

  __device__ T* in(const pk_tensor& tensor) const {
    return address<T>(tensor, 0, channel) + batch * tensor.stride[0] + start;
  }

  template <bool kBefore, bool kAfter, bool kVectors>
  __device__ Values load(const pk_tensor& tensor) const {
    Values values{};
    values.own = load_part<0, kSpan, kVectors>(in(tensor));
    if (kBefore) values.before = load_part<-kTaps, kTaps, kVectors>(in(tensor));
    if (kAfter) values.after = load_part<kSpan, kTaps, kVectors>(in(tensor));
    return values;
  }

  __device__ void add_history(const pk_conv_params& p, Values& x) const {
    if (!has_history_) return;
    x.before = with_history<kTaps>(p, -kTaps);
    x.own = with_history<kSpan>(p, 0);
  }

  __device__ void unpack(const Values& values, Window<kTaps>& steps) const {
    values.unpack(steps);
    const unsigned kept = by_vectors ? inside_ : ~0u;
#pragma unroll
    for (int i = 0; i < kSpan + 2 * kTaps && !kWhole; ++i)
      steps[i] = kept >> i & 1 ? steps[i] : 0.f;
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
  bool by_vectors = true;

 private:
  template <int kFirst, int kCount, bool kVectors>
  __device__ Pack<T, kCount> load_part(const T* span) const {
    using Part = Pack<T, kCount>;
    const unsigned wanted = steps<kFirst, kCount>();
    if (!kVectors) return Part::gather(span + kFirst, [&](int i) { return wanted >> i & 1; });
    const bool exists =
        kWhole ? kFirst == 0 || (kFirst < 0 ? has_before_ : has_after_) : wanted != 0;
    return exists ? Part::load(span + kFirst) : Part{};
  }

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

  bool has_before_ = false, has_after_ = false, has_history_ = false;
  unsigned inside_ = 0;  // A bit for each step from -kTaps on.
};

template <typename T, int kTaps, bool kGeneral, bool kWhole>
__global__ __launch_bounds__(kThreads) void conv_forward_channel_first(pk_conv_params p,
                                                                       unsigned row_spans,
                                                                       bool overreads) {
  Cursor cursor(p, row_spans, kForwardRounds);
  if (cursor.batch >= p.batch) return;
  cursor.prefetch<T>(p.x);
  const auto filter = Filter<kTaps>::load(p, cursor.channel);
#pragma unroll 1
  for (int round = 0; round < kForwardRounds && cursor.batch < p.batch; ++round) {
    const Span<T, kTaps, kWhole> span(p, cursor, overreads);
    cursor.advance();
    if (round + 1 < kForwardRounds && cursor.batch < p.batch) cursor.prefetch<T>(p.x);
    Neighbourhood<T, kTaps> x;
    if (span.by_vectors) {
      x = span.template load<true, false, true>(p.x);
    } else {
      x = span.template load<true, false, false>(p.x);
      span.add_history(p, x);
    }
    Window<kTaps> window;
    span.unpack(x, window);
    float values[kSpan];
    convolve<kTaps, kGeneral>(p, filter, span.batch, span.start, window, values);
    span.store(span.in(p.out), values);
  }
}

template <typename T, int kTaps, bool kGeneral, bool kWhole>
__global__ __launch_bounds__(kThreads, kGeneral ? 1 : 8) void conv_backward_channel_first(
    pk_conv_params p, unsigned row_spans, bool overreads, int64_t shares, float* partials) {
  Cursor cursor(p, row_spans, kBackwardRounds);
  if (cursor.share >= shares) return;
  const auto filter = Filter<kTaps>::load(p, cursor.channel);
  Filter<kTaps> sums{};
#pragma unroll 1
  for (int round = 0; round < kBackwardRounds && cursor.batch < p.batch; ++round) {
    const Span<T, kTaps, kWhole> span(p, cursor, overreads);
    cursor.advance();
    // fp32 has enough bytes in flight without.
    if (sizeof(T) == 2 && round + 1 < kBackwardRounds && cursor.batch < p.batch) {
      cursor.prefetch<T>(p.x);
      cursor.prefetch<T>(p.dout);
    }
    Neighbourhood<T, kTaps> x, dout;
    if (span.by_vectors) {
      x = span.template load<true, true, true>(p.x);
      dout = span.template load<false, true, true>(p.dout);
    } else {
      x = span.template load<true, true, false>(p.x);
      dout = span.template load<false, true, false>(p.dout);
      span.add_history(p, x);
    }
    Window<kTaps> window, douts;
    span.unpack(x, window);
    span.unpack(dout, douts);
    float dx[kSpan];
    convolve_backward<kTaps, kGeneral>(p, filter, span.batch, span.start, window, douts, dx, sums);
    span.store(span.in(p.dx), dx);
  }
  sums = sum_lanes(sums);
  if (threadIdx.x % kWarp == 0) write_partials(p, sums, partials, cursor.share, cursor.channel);
}

// A row that starts off alignment begins partway into its first span.
int64_t spans_per_row(const pk_conv_params& p) {
  return ceil_div(p.length + (can_pack(p.x, 2, kSpan) ? 0 : kSpan - 1), kSpan);
}

// Whether the aligned vectors round every row but the first and last lie inside x and dout, and
// hold the same steps in both.
bool can_overread(const pk_conv_params& p) {
  const int vector = p.x.dtype == PK_FLOAT32 ? 4 : 8;
  const auto allows = [&](const pk_tensor& tensor) {
    const auto apart = [&](int axis, int64_t size) {
      return size == 1 || (tensor.stride[axis] >= kSpan &&
                           (tensor.stride[axis] - p.x.stride[axis]) % vector == 0);
    };
    const auto distance = static_cast<char*>(tensor.data) - static_cast<char*>(p.x.data);
    return !tensor.data || (distance % 16 == 0 && apart(0, p.batch) && apart(1, p.channels));
  };
  return allows(p.x) && allows(p.dout);
}

int64_t warps_per_channel(const pk_conv_params& p, int rounds) {
  return ceil_div(p.batch * spans_per_row(p), rounds * kWarp);
}

Grid grid(const pk_conv_params& p, int rounds) {
  const int64_t along = warps_along_row(spans_per_row(p), rounds);
  return {ceil_div(p.channels * ceil_div(warps_per_channel(p, rounds), along) * along,
                   kThreads / kWarp),
          kThreads};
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
    Grid blocks = grid(p, kForwardRounds);
    // With every block resident, fp32 has so much in flight that memory runs 12% slower. Asking for
    // shared memory keeps it to five.
    if (sizeof(type) == 4 && whole())
      blocks.shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 6;
    return launch(conv_forward_channel_first<decltype(type), taps(), general(), whole()>, blocks,
                  context, p, spans_per_row(p), can_overread(p));
  });
}

int ChannelFirstConv::backward(const pk_conv_params& p, pk_launch* context) {
  const int64_t shares = warps_per_channel(p, kBackwardRounds);
  return with_partials(p, shares, context, [&](float* partials) {
    return dispatch_spans(p, [&](auto type, auto taps, auto general, auto whole) {
      return launch(conv_backward_channel_first<decltype(type), taps(), general(), whole()>,
                    grid(p, kBackwardRounds), context, p, spans_per_row(p), can_overread(p), shares,
                    partials);
    });
  });
}

}  // namespace pk::cuda
