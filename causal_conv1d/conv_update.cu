// out = act(bias + sum over k of weight[k] * input k steps ago), and the state takes in x.
//
// A thread owns one channel of one batch row. Decoding one step is all latency, so that case has a
// kernel that issues every load before it uses the first.
#include "causal_conv1d/conv_states.h"
#include "causal_conv1d/valid_dtypes.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"

namespace pk::cuda {
namespace {

constexpr int kThreads = 256, kTaps = 4;

// With kPacked, a channel's weights and its state are each kTaps adjacent, aligned elements.
template <typename T, typename Weight, bool kPacked>
__global__ __launch_bounds__(kThreads) void conv_update_one_step(const pk_conv_update_params p,
                                                                 unsigned row_blocks) {
  const unsigned b = blockIdx.x / row_blocks,
                 c = (blockIdx.x - b * row_blocks) * kThreads + threadIdx.x;
  if (c >= p.channels) return;
  const int width = kPacked ? kTaps : p.width, size = kPacked ? kTaps : p.state_length;
  // Entry `age` is the input of that many steps ago, and its weight.
  T inputs[kTaps] = {*address<T>(p.x, b, c)};
  Weight weights[kTaps] = {};
  const Weight bias = p.bias.data ? *address<Weight>(p.bias, c) : Weight{};
  const Weight* taps = address<Weight>(p.weight, c);
  const auto packed_taps = kPacked ? Pack<Weight, kTaps>::load(taps) : Pack<Weight, kTaps>{};
#pragma unroll
  for (int age = 0; age < kTaps; ++age) {
    const int k = width - 1 - age;
    if (k >= 0) weights[age] = kPacked ? packed_taps.element(k) : taps[k * p.weight.stride[1]];
  }
  T* out = address<T>(p.out, b, c);
  const int64_t slot = pool_slot(p.state_indices, b, p.slots);
  if (slot < 0) return void(*out = T{});

  const bool ring = !kPacked && p.cache_seqlens.data;
  const int next = ring ? conv::ring_position(p, b) : size;
  T* state = address<T>(p.state, slot, c);
  struct Entries {
    T entries[kTaps];
  } packed{};
  if (kPacked) packed = bit_cast<Entries>(Pack<T, kTaps>::load(state));
  const auto entry = [&](int index) -> T& {
    return kPacked ? packed.entries[index] : state[index * p.state.stride[2]];
  };
#pragma unroll
  for (int age = 1; age < kTaps; ++age) {
    if (age <= size) inputs[age] = entry(next >= age ? next - age : next - age + size);
  }
  float value = to_float(bias);
#pragma unroll
  for (int age = kTaps - 1; age >= 0; --age) {
    if (age < width) value += to_float(weights[age]) * to_float(inputs[age]);
    if (!ring && age < size) entry(size - 1 - age) = inputs[age];
  }
  if (ring) entry(next) = inputs[0];
  if (kPacked) bit_cast<Pack<T, kTaps>>(packed).store(state);
  *out = from_float<T>(p.silu ? silu(value) : value);
}

bool is_one_step(const pk_conv_update_params& p) {
  const int64_t longest = p.cache_seqlens.data ? INT_MAX : kTaps;
  return p.length == 1 && p.width <= kTaps && p.state_length > 0 && p.state_length <= longest &&
         p.channels <= INT_MAX && p.state.dtype == p.x.dtype &&
         (p.weight.dtype == p.x.dtype || p.weight.dtype == PK_FLOAT32) &&
         (!p.bias.data || p.bias.dtype == p.weight.dtype);
}

}  // namespace

PK_EXPORT int pk_conv_update_cuda(const pk_conv_update_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_update_params p = *params;
  if (!is_one_step(p)) {
    return for_each(p.batch * p.channels, launch,
                    [=] __device__(int64_t row) { conv::update(p, row); });
  }
  return dispatch(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const bool packed = p.width == kTaps && p.state_length == kTaps && !p.cache_seqlens.data &&
                        can_pack(p.weight, 1, kTaps) && can_pack(p.state, 2, kTaps);
    const auto for_weights = [&](auto weight) {
      return packed ? conv_update_one_step<T, decltype(weight), true>
                    : conv_update_one_step<T, decltype(weight), false>;
    };
    const auto kernel = p.weight.dtype == PK_FLOAT32 ? for_weights(float{}) : for_weights(type);
    const int64_t row_blocks = ceil_div(p.channels, kThreads);
    return cuda::launch(kernel, {p.batch * row_blocks, kThreads}, launch, p, row_blocks);
  });
}

}  // namespace pk::cuda
