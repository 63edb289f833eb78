// The channel-first convolution for many rows of an odd length that lie end to end.
// A batch row is then one run of aligned spans, some of which straddle two channels.
//
// A thread keeps one span's position while it visits batch rows, so its filter and masks never
// change. A warp's first lanes take consecutive spans, each for the channel that it starts in. The
// last lanes help: each takes the second channel of a straddling span, and hands its part over.
#include <algorithm>

#include "causal_conv1d/conv_spans.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128, kTaps = 4, kForwardBatches = 8;

struct Division {
  int spans;          // Of one batch row.
  int warp_spans;     // The lanes that are not helpers.
  int warps;          // For one batch row.
  int channel_warps;  // The most that share a channel.
  int batches;        // That each thread visits.
};

template <typename T>
class Seat {
  using Values = Neighbourhood<T, kTaps>;

 public:
  __device__ Seat(const pk_conv_params& p, const Division& division) {
    const int length = p.length, lane = threadIdx.x % kWarp, own_warp = global_thread() / kWarp;
    share = own_warp / division.warps;
    warp = own_warp - share * division.warps;
    const int begin = warp * division.warp_spans * kSpan;
    const int end = min(begin + division.warp_spans * kSpan, division.spans * kSpan);
    first_channel = begin / length;
    last_channel = (end - 1) / length;
    const bool helps = lane >= division.warp_spans;
    channel =
        helps ? first_channel + 1 + lane - division.warp_spans : (begin + lane * kSpan) / length;
    offset_ = helps ? channel * length / kSpan * kSpan : begin + lane * kSpan;
    start = offset_ - channel * length;
    if (offset_ >= end || (helps && start == 0)) channel = -1;
    stores_ = !helps && channel >= 0;
    helper_ = division.warp_spans + channel - first_channel;
    const unsigned inside = channel < 0 ? 0 : steps_inside<kTaps>(start, length);
    reads_before_ = inside & 1 << (kTaps - 1);
    reads_after_ = inside & 1 << (kTaps + kSpan);
    masks_ = {mask<kTaps>(inside), mask<kTaps>(inside >> (kTaps + kSpan)),
              mask<kSpan>(inside >> kTaps)};
  }

  __device__ T* in(const pk_tensor& tensor, int64_t batch) const {
    return address<T>(tensor, batch) + offset_;
  }

  template <bool kBefore, bool kAfter>
  __device__ Values load(const T* span) const {
    Values values{};
    if (channel >= 0) values.own = values.own.load(span);
    if (kBefore && reads_before_) values.before = values.before.load(span - kTaps);
    if (kAfter && reads_after_) values.after = values.after.load(span + kSpan);
    return values;
  }

  // Steps of other channels become zero.
  __device__ void unpack(const Values& values, Window<kTaps>& window) const {
    Values{values.before.blend(masks_.before, {}), values.after.blend(masks_.after, {}),
           values.own.blend(masks_.own, {})}
        .unpack(window);
  }

  // The whole warp must call.
  __device__ void store(T* span, const float* values) const {
    const auto own = Pack<T, kSpan>::rounded(values);
    auto helped = own;
    for (auto& word : helped.words) word = __shfl_sync(kAllLanes, word, helper_);
    if (stores_) own.blend(masks_.own, helped).store(span);
  }

  int share, warp, first_channel, last_channel, channel, start;

 private:
  template <int kCount>
  __device__ static Pack<T, kCount> mask(unsigned steps) {
    Pack<T, kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; i += 4 / sizeof(T)) {
      const uint32_t low = -(steps >> i & 1), high = -(steps >> (i + 2 / sizeof(T)) & 1);
      uint32_t word = (low & 0xffff) | (high & 0xffff0000);
      asm("" : "+r"(word));  // Or the compiler works it out again for each batch row.
      result.words[i * sizeof(T) / 4] = bit_cast<typename Pack<T, kCount>::Word>(word);
    }
    return result;
  }

  int offset_, helper_;
  bool stores_, reads_before_, reads_after_;
  Values masks_;
};

template <typename T>
__global__ __launch_bounds__(kThreads) void conv_forward_dense_rows(pk_conv_params p,
                                                                    Division division) {
  const Seat<T> seat(p, division);
  const int64_t first = int64_t{seat.share} * division.batches;
  const int batches = lesser(division.batches, p.batch - first);
  if (batches <= 0) return;
  const T* x = seat.in(p.x, first);
  T* out = seat.in(p.out, first);
  auto next = seat.template load<true, false>(x);
  const auto filter = Filter<kTaps>::load(p, max(seat.channel, 0));
#pragma unroll 1
  for (int left = batches - 1; left >= 0; --left, out += p.out.stride[0]) {
    Window<kTaps> window;
    seat.unpack(next, window);
    x += p.x.stride[0];
    if (left > 0) next = seat.template load<true, false>(x);
    if (left > 1 && seat.channel >= 0) prefetch_to_l2(x + p.x.stride[0]);
    float values[kSpan];
    convolve<kTaps, false>(p, filter, 0, seat.start, window, values);
    seat.store(out, values);
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads) void conv_backward_dense_rows(pk_conv_params p,
                                                                     Division division,
                                                                     float* partials) {
  const Seat<T> seat(p, division);
  const int64_t first = int64_t{seat.share} * division.batches;
  const int batches = lesser(division.batches, p.batch - first);
  if (batches <= 0) return;
  const T *x = seat.in(p.x, first), *dout = seat.in(p.dout, first);
  T* dx = seat.in(p.dx, first);
  auto next_x = seat.template load<true, true>(x),
       next_dout = seat.template load<false, true>(dout);
  const auto filter = Filter<kTaps>::load(p, max(seat.channel, 0));
  Filter<kTaps> sums{};
#pragma unroll 1
  for (int left = batches - 1; left >= 0; --left, dx += p.dx.stride[0]) {
    Window<kTaps> window, douts;
    seat.unpack(next_x, window);
    seat.unpack(next_dout, douts);
    x += p.x.stride[0], dout += p.dout.stride[0];
    if (left > 0)
      next_x = seat.template load<true, true>(x), next_dout = seat.template load<false, true>(dout);
    if (left > 1 && seat.channel >= 0)
      prefetch_to_l2(x + p.x.stride[0]), prefetch_to_l2(dout + p.dout.stride[0]);
    float values[kSpan];
    convolve_backward<kTaps, false>(p, filter, 0, seat.start, window, douts, values, sums);
    seat.store(dx, values);
  }
  // Each channel has channel_warps rows of partials. Its last warp clears those that are left over.
  const int warp_steps = division.warp_spans * kSpan, length = p.length, lane = threadIdx.x % kWarp;
  Filter<kTaps> own{};
  for (int channel = seat.first_channel; channel <= seat.last_channel; ++channel) {
    const Filter<kTaps> total = sum_lanes(seat.channel == channel ? sums : Filter<kTaps>{});
    if (channel == seat.first_channel + lane) own = total;
  }
  const int channel = seat.first_channel + lane;
  if (channel > seat.last_channel) return;
  const int place = seat.warp - channel * length / warp_steps;
  const bool is_last = seat.warp == ((channel + 1) * length - 1) / warp_steps;
  for (int row = place; row < (is_last ? division.channel_warps : place + 1); ++row, own = {}) {
    write_partials(p, own, partials, int64_t{seat.share} * division.channel_warps + row, channel);
  }
}

Division divide(const pk_conv_params& p, int64_t batches) {
  int warp_spans = kWarp;
  while (warp_spans + ceil_div(warp_spans * kSpan, p.length) > kWarp) --warp_spans;
  const int spans = p.channels * p.length / kSpan;
  return {spans, warp_spans, ceil_div(spans, warp_spans),
          int(ceil_div(p.length - 1, warp_spans * kSpan) + 1), int(batches)};
}

// A small problem runs as one full wave, which has no tail, and a large one as many short waves.
int backward_batches(const pk_conv_params& p, int64_t resident_warps) {
  constexpr int kShortWave = 16, kLongestWave = 48;
  const int64_t shares = resident_warps / divide(p, 1).warps;
  return shares > 0 && p.batch <= shares * kLongestWave ? ceil_div(p.batch, shares) : kShortWave;
}

Grid grid(const pk_conv_params& p, const Division& division) {
  return {ceil_div(division.warps * ceil_div(p.batch, division.batches), kThreads / kWarp),
          kThreads};
}

}  // namespace

bool DenseRowsConv::serves(const pk_conv_params& p) {
  constexpr int kFewestBatches = 8;  // To repay working out the masks.
  bool serves = is_plain(p) && !p.initial_states.data && p.batch >= kFewestBatches &&
                p.channels > 0 && p.length >= 2 * kSpan && p.length % kSpan != 0 &&
                p.channels * p.length % kSpan == 0 &&
                (p.channels + kWarp) * p.length < INT_MAX / 2 &&
                p.batch * p.channels * p.length < int64_t{INT_MAX} * kSpan;
  for (pk_tensor tensor : {p.x, p.out, p.dout, p.dx}) {
    serves &= !tensor.data || tensor.stride[1] == p.length;
    tensor.stride[1] = 0;
    serves &= can_pack(tensor, 2, kSpan);
  }
  return serves;
}

int DenseRowsConv::forward(const pk_conv_params& p, const pk_launch* context) {
  const Division division = divide(p, kForwardBatches);
  return dispatch(p.x.dtype, [&](auto type) {
    return launch(conv_forward_dense_rows<decltype(type)>, grid(p, division), context, p, division);
  });
}

int DenseRowsConv::backward(const pk_conv_params& p, pk_launch* context) {
  return dispatch(p.x.dtype, [&](auto type) {
    const auto kernel = conv_backward_dense_rows<decltype(type)>;
    const Division division =
        divide(p, backward_batches(p, resident_threads(kernel, kThreads) / kWarp));
    return with_partials(p, ceil_div(p.batch, division.batches) * division.channel_warps, context,
                         [&](float* partials) {
                           return launch(kernel, grid(p, division), context, p, division, partials);
                         });
  });
}

}  // namespace pk::cuda
