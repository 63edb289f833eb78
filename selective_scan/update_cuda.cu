// state = exp(dt * A) * state + dt * x * B,  out = (sum over states of C * state + D * x) * silu(z)
//
// A warp owns 32 channels, in a few batch rows in turn. For dt and the output each lane has one
// channel. The state is nearly all of the traffic, so there kLanes lanes share a channel, a pack
// each, and the warp covers its channels in kLanes dense accesses. A block's warps take the same
// channels, and so find A in L1.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "common/functions.h"
#include "selective_scan/scan.h"
#include "selective_scan/valid_dtypes.h"

namespace pk::cuda {
namespace {

constexpr int kWarps = 4, kRowsEach = 4;
constexpr int kUsualStates = 16;  // One trip covers this many; then A stays in registers.

// kCount neighbouring elements of type T; with T = void, one element of any float dtype.
template <typename T, int kCount>
__device__ auto fetch(const pk_tensor& tensor, int64_t at, bool wanted) {
  if constexpr (std::is_void_v<T>) {
    return Pack<float, 1>{{wanted ? read({tensor.data, tensor.dtype, {1}}, at) : 0.f}};
  } else {
    return wanted ? Pack<T, kCount>::load(static_cast<T*>(tensor.data) + at) : Pack<T, kCount>{};
  }
}

// Input is the type of x, dt, z, B, C and out, and A is then fp32; or it is void, and they are
// free.
template <typename State, typename Input, int kVector, int kLanes, bool kOneTrip>
__global__ __launch_bounds__(kWarps* kWarp, 6) void scan_update(pk_scan_update_params p,
                                                                unsigned channel_blocks) {
  using Rate = std::conditional_t<std::is_void_v<Input>, void, float>;
  constexpr int kAtOnce = kWarp / kLanes;
  const unsigned heads = p.heads, outer = blockIdx.x / channel_blocks, lane = threadIdx.x;
  const unsigned first_row = (outer / heads * kWarps + threadIdx.y) * kRowsEach,
                 head = outer % heads;
  const unsigned group = p.groups == 1 ? 0 : head / (heads / unsigned(p.groups));
  const unsigned first = blockIdx.x % channel_blocks * kWarp, own = first + lane;
  const unsigned channel = first + lane / kLanes;
  const unsigned channels = p.channels, states = kOneTrip ? kLanes * kVector : p.states,
                 rows = lesser(first_row + kRowsEach, p.batch);
  const bool active = own < channels;
  const auto exists = [&](int round, unsigned n) {
    return channel + round * kAtOnce < channels && n < states;
  };
  // With kVector > 1 the states of a channel are adjacent.
  const auto along = [](const pk_tensor& tensor, int axis, unsigned n) {
    return kVector > 1 ? n : n * tensor.stride[axis];
  };
  const auto state_at = [&](int64_t slot, int round, unsigned n) {
    return address<State>(p.state, slot, head, channel + round * kAtOnce) + along(p.state, 3, n);
  };
  const auto prefetch_row = [&](unsigned b) {
    const int64_t slot = b < rows && active ? pool_slot(p.state_indices, b, p.slots) : -1;
    if (slot < 0) return;
    prefetch_to_l2(address<State>(p.state, slot, head, own));
    if constexpr (!std::is_void_v<Input>) {
      prefetch_to_l2(address<Input>(p.x, b, head, own));
      prefetch_to_l2(address<Input>(p.dt, b, head, own));
      if (p.z.data) prefetch_to_l2(address<Input>(p.z, b, head, own));
    }
  };
  decltype(fetch<Rate, kVector>(p.A, 0, false)) A[kLanes];
  const auto load_rates = [&](unsigned n) {
#pragma unroll
    for (int round = 0; round < kLanes; ++round) {
      const int64_t at = offset(p.A, head, channel + round * kAtOnce) + along(p.A, 2, n);
      A[round] = fetch<Rate, kVector>(p.A, at, exists(round, n));
    }
  };
  prefetch_row(first_row);
  if (kOneTrip) load_rates(lane % kLanes * kVector);
  const float D = active ? read_or_zero(p.D, head, own) : 0.f;
  const float bias = active ? read_or_zero(p.dt_bias, head, own) : 0.f;

#pragma unroll 1
  for (unsigned b = first_row; b < rows; ++b) {
    const int64_t slot = pool_slot(p.state_indices, b, p.slots);
    if (slot < 0) {
      if (active) write(0.f, p.out, b, head, own);
      continue;
    }
    const auto x = fetch<Input, 1>(p.x, offset(p.x, b, head, own), active);
    const auto delta = fetch<Input, 1>(p.dt, offset(p.dt, b, head, own), active);
    const auto z = fetch<Input, 1>(p.z, offset(p.z, b, head, own), active && p.z.data);
    prefetch_row(b + 1);
    float y = 0;
#pragma unroll 1
    for (unsigned start = 0; start < states; start += kLanes * kVector) {
      const unsigned n = start + lane % kLanes * kVector;
      Pack<State, kVector> old[kLanes] = {};
#pragma unroll
      for (int round = 0; round < kLanes; ++round) {
        if (exists(round, n)) old[round] = old[round].load(state_at(slot, round, n));
      }
      if (!kOneTrip) load_rates(n);
      const auto B =
          fetch<Input, kVector>(p.B, offset(p.B, b, group) + along(p.B, 2, n), n < states);
      const auto C =
          fetch<Input, kVector>(p.C, offset(p.C, b, group) + along(p.C, 2, n), n < states);
      const float dt = p.dt_softplus ? softplus(delta[0] + bias) : delta[0] + bias;
#pragma unroll
      for (int round = 0; round < kLanes; ++round) {
        const int owner = round * kAtOnce + lane / kLanes;
        const float scale = __shfl_sync(kAllLanes, dt * kLog2E, owner);
        const float input = __shfl_sync(kAllLanes, dt * x[0], owner);
        float h[kVector], sum = 0;
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          h[i] = power_of_two(scale * A[round][i]) * old[round][i] + input * B[i];
          sum += C[i] * h[i];
        }
        if (exists(round, n)) old[round].rounded(h).store(state_at(slot, round, n));
        sum = __shfl_sync(kAllLanes, sum_lanes(n < states ? sum : 0.f, kLanes),
                          lane % kAtOnce * kLanes);
        if (lane / kAtOnce == round) y += sum;
      }
    }
    y += D * x[0];
    if (p.z.data) y *= silu(z[0]);
    if constexpr (std::is_void_v<Input>) {
      if (active) write(y, p.out, b, head, own);
    } else {
      if (active) *address<Input>(p.out, b, head, own) = from_float<Input>(y);
    }
  }
}

template <typename State, typename Input, int kVector, int kLanes, bool kOneTrip>
int update(const pk_scan_update_params& p, const pk_launch* context) {
  const int64_t channel_blocks = ceil_div(p.channels, kWarp);
  return launch(
      scan_update<State, Input, kVector, kLanes, kOneTrip>,
      {channel_blocks * p.heads * ceil_div(p.batch, kWarps * kRowsEach), dim3(kWarp, kWarps)},
      context, p, channel_blocks);
}

}  // namespace

PK_EXPORT int pk_scan_update_cuda(const pk_scan_update_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_scan_update_params& p = *params;
  return dispatch(p.state.dtype, [&](auto type) {
    using State = decltype(type);
    constexpr int kVector = 16 / sizeof(State);
    const bool packs = p.states % kVector == 0 && can_pack(p.state, 3, kVector) &&
                       can_pack(p.A, 2, kVector) && can_pack(p.B, 2, kVector) &&
                       can_pack(p.C, 2, kVector);
    bool one_dtype = p.A.dtype == PK_FLOAT32;
    for (const pk_tensor& tensor : {p.dt, p.z, p.B, p.C, p.out})
      one_dtype &= !tensor.data || tensor.dtype == p.x.dtype;
    if (!packs || !one_dtype) return update<State, void, 1, 4, false>(p, launch);
    return dispatch(p.x.dtype, [&](auto input) {
      constexpr int kLanes = kUsualStates / kVector;
      if (p.states == kUsualStates)
        return update<State, decltype(input), kVector, kLanes, true>(p, launch);
      return update<State, decltype(input), kVector, kLanes, false>(p, launch);
    });
  });
}

}  // namespace pk::cuda
