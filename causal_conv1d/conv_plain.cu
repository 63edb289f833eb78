// The forward that Mamba's models call: width 4 with SiLU, in half precision, on aligned tensors.
//
// A prompt's time is mostly latency, so these kernels have few parameters and little code, and
// start all their loads at once. A thread has 8 steps of one channel or, if channels are adjacent,
// kSteps of four.
#include "causal_conv1d/conv_filter.cuh"
#include "common/cuda/divisor.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128, kTaps = 4, kSpan = 8, kChannels = 4;

// The inner axis is the dense one. Threads go in the order of memory.
template <typename T, typename W>
struct Plain {
  const T* x;
  T* out;
  const W *weight, *bias;
  int x_batch, x_outer, out_batch, out_outer, length;
  unsigned threads;
  Divisor by_inner, by_outer;

  struct Place {
    int batch, outer, inner;
  };

  __device__ Place place(uint64_t thread) const {
    const int inner = by_inner.split(thread), outer = by_outer.split(thread);
    return {int(thread), outer, inner};
  }
};

template <typename T, typename W>
__global__ __launch_bounds__(kThreads) void conv_plain_channel_first(const Plain<T, W> p) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  const auto [batch, channel, span] = p.place(thread);
  const T* from = p.x + (batch * p.x_batch + channel * p.x_outer + span * kSpan);
  const auto own = Pack<T, kSpan>::load(from);
  const auto before = span ? Pack<T, kTaps>::load(from - kTaps) : Pack<T, kTaps>{};
  const auto weight = Pack<W, kTaps>::load(p.weight + channel * kTaps);
  const float bias = to_float(p.bias ? p.bias[channel] : W{});
  float x[kTaps + kSpan], out[kSpan];
  before.unpack(x), own.unpack(x + kTaps);
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    float value = bias;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) value += weight[k] * x[i + 1 + k];
    out[i] = silu(value);
  }
  Pack<T, kSpan>::rounded(out).store(p.out +
                                     (batch * p.out_batch + channel * p.out_outer + span * kSpan));
}

template <typename T, typename W, int kSteps>
__global__ __launch_bounds__(kThreads) void conv_plain_channel_last(const Plain<T, W> p) {
  using Values = Pack<T, kChannels>;
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  const auto [batch, segment, pack] = p.place(thread);
  const int channel = pack * kChannels, start = segment * kSteps;
  Values x[kTaps - 1 + kSteps];
#pragma unroll
  for (int i = 0; i < kTaps - 1 + kSteps; ++i) {
    const int step = start + i - (kTaps - 1);
    x[i] = unsigned(step) < p.length
               ? Values::load(p.x + (batch * p.x_batch + step * p.x_outer + channel))
               : Values{};
  }
  const auto weights = Pack<W, kChannels * kTaps>::load(p.weight + channel * kTaps);
  const auto biases = p.bias ? Pack<W, kChannels>::load(p.bias + channel) : Pack<W, kChannels>{};
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    float out[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float value = biases[c];
#pragma unroll
      for (int k = 0; k < kTaps; ++k) value += weights[c * kTaps + k] * x[i + k][c];
      out[c] = silu(value);
    }
    if (start + i < p.length)
      Values::rounded(out).store(p.out +
                                 (batch * p.out_batch + (start + i) * p.out_outer + channel));
  }
}

template <typename T, typename W>
int run(const pk_conv_params& p, bool is_first, const pk_launch* context) {
  // Short segments read x up to 2.5 times, but until the GPU is full only their latency counts.
  const bool is_short = p.batch * p.channels * p.length <= 1024 * 8 * multiprocessor_count();
  const unsigned inner = is_first ? p.length / kSpan : p.channels / kChannels;
  const unsigned outer = is_first ? p.channels : ceil_div(p.length, is_short ? 2 : 8);
  const int outer_axis = is_first ? 1 : 2;
  const Plain<T, W> plain{address<T>(p.x, 0),      address<T>(p.out, 0),
                          address<W>(p.weight, 0), address<W>(p.bias, 0),
                          int(p.x.stride[0]),      int(p.x.stride[outer_axis]),
                          int(p.out.stride[0]),    int(p.out.stride[outer_axis]),
                          int(p.length),           unsigned(p.batch) * outer * inner,
                          Divisor(inner),          Divisor(outer)};
  const auto kernel = is_first   ? conv_plain_channel_first<T, W>
                      : is_short ? conv_plain_channel_last<T, W, 2>
                                 : conv_plain_channel_last<T, W, 8>;
  return launch(kernel, {ceil_div(plain.threads, kThreads), kThreads}, context, plain);
}

}  // namespace

std::optional<int> forward_plain(const pk_conv_params& p, const pk_launch* context) {
  const int64_t elements = p.batch * p.channels * p.length;
  const auto is_near = [&](const pk_tensor& t) {
    return std::abs(t.stride[0]) * p.batch + std::abs(t.stride[1]) * p.channels +
               std::abs(t.stride[2]) * p.length <=
           INT_MAX;
  };
  const auto packs = [&](int axis, int64_t size, int count) {
    return size % count == 0 && can_pack(p.x, axis, count) && can_pack(p.out, axis, count);
  };
  const bool is_first = packs(2, p.length, kSpan);
  const bool has_dense_filters = can_pack(p.weight, 1, kTaps) && p.weight.stride[0] == kTaps &&
                                 reinterpret_cast<uintptr_t>(p.weight.data) % 16 == 0 &&
                                 can_pack(p.bias, 0, kChannels) && are_of(p.weight.dtype, p.bias) &&
                                 (p.weight.dtype == p.x.dtype || p.weight.dtype == PK_FLOAT32);
  if (!is_plain(p) || p.initial_states.data || elements == 0 || elements > INT_MAX ||
      !has_dense_filters || !is_near(p.x) || !is_near(p.out) ||
      !(is_first || packs(1, p.channels, kChannels))) {
    return {};
  }
  std::optional<int> status;
  dispatch(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) == 2)
      status = (p.weight.dtype == PK_FLOAT32 ? run<T, float> : run<T, T>)(p, is_first, context);
    return PK_OK;
  });
  return status;
}

}  // namespace pk::cuda
