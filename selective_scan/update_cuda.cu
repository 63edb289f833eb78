// state = exp(dt * A) * state + dt * x * B,  out = (sum over states of C * state + D * x) * silu(z)
//
// The state is nearly all of the traffic, so a warp reads it in one dense run: `lanes` lanes share
// a channel, a pack of states each. A thread serves kRows batch rows, which share A and keep
// several loads in flight.
#include "common/functions.h"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "selective_scan/scan.h"

namespace pk::cuda {
namespace {

constexpr int kThreads = 128, kRows = 4;

// Reads kVector neighbours along the last axis; with kVector > 1 they are dense and aligned.
template <int kVector>
__device__ void read_run(const pk_tensor& tensor, int64_t at, float* values) {
  const auto read_as = [&](auto type) {
    using T = decltype(type);
    Pack<T, kVector>::load(static_cast<const T*>(tensor.data) + at).unpack(values);
  };
  if (tensor.dtype == PK_FLOAT32) return read_as(float{});
  if (tensor.dtype == PK_FLOAT16) return read_as(Half{});
  read_as(BFloat16{});
}

template <typename State, int kVector>
__global__ __launch_bounds__(kThreads) void scan_update(pk_scan_update_params p, int lanes,
                                                        unsigned channel_blocks) {
  const unsigned heads = p.heads, outer = blockIdx.x / channel_blocks;
  const int64_t head = outer % heads, first_row = int64_t{outer / heads} * kRows;
  const int64_t group = unsigned(head) / (heads / unsigned(p.groups));
  const int64_t channel =
      int64_t{blockIdx.x % channel_blocks} * (kThreads / lanes) + threadIdx.x / lanes;
  const int lane = threadIdx.x % lanes;
  const bool active = channel < p.channels;

  State* state[kRows];
  float x[kRows], dt[kRows], y[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t b = first_row + r;
    const int64_t slot = active && b < p.batch ? pool_slot(p.state_indices, b, p.slots) : -1;
    state[r] = slot < 0 ? nullptr : address<State>(p.state, slot, head, channel);
    if (!state[r]) continue;
    prefetch_to_l2(state[r] + lesser(lane * kVector, p.states - 1) * p.state.stride[3]);
    x[r] = read(p.x, b, head, channel);
    dt[r] = read(p.dt, b, head, channel);
  }
  const float bias = active ? read_or_zero(p.dt_bias, head, channel) : 0.f;
#pragma unroll
  for (int r = 0; r < kRows; ++r) dt[r] = p.dt_softplus ? softplus(dt[r] + bias) : dt[r] + bias;

  for (int64_t n = lane * kVector; active && n < p.states; n += lanes * kVector) {
    Pack<State, kVector> packs[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (state[r]) packs[r] = packs[r].load(state[r] + n * p.state.stride[3]);
    }
    float A[kVector];
    read_run<kVector>(p.A, offset(p.A, head, channel, n), A);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!state[r]) continue;
      float B[kVector], C[kVector], h[kVector];
      read_run<kVector>(p.B, offset(p.B, first_row + r, group, n), B);
      read_run<kVector>(p.C, offset(p.C, first_row + r, group, n), C);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        h[i] = power_of_two(kLog2E * dt[r] * A[i]) * packs[r][i] + dt[r] * x[r] * B[i];
        y[r] += C[i] * h[i];
      }
      packs[r].rounded(h).store(state[r] + n * p.state.stride[3]);
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) y[r] = sum_lanes(y[r], lanes);
  if (!active || lane > 0) return;
  const float D = read_or_zero(p.D, head, channel);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first_row + r >= p.batch) break;
    const float gate = p.z.data ? silu(read(p.z, first_row + r, head, channel)) : 1.f;
    write(state[r] ? (y[r] + D * x[r]) * gate : 0.f, p.out, first_row + r, head, channel);
  }
}

template <typename State, int kVector>
int update(const pk_scan_update_params& p, const pk_launch* context) {
  int lanes = 1;
  while (lanes < kWarp && lanes * kVector < p.states) lanes *= 2;
  const int64_t channel_blocks = ceil_div(p.channels, kThreads / lanes);
  return launch(scan_update<State, kVector>,
                {channel_blocks * p.heads * ceil_div(p.batch, kRows), kThreads}, context, p, lanes,
                channel_blocks);
}

}  // namespace

PK_EXPORT int pk_scan_update_cuda(const pk_scan_update_params* params, pk_launch* launch) {
  const pk_scan_update_params& p = *params;
  return dispatch(p.state.dtype, [&](auto type) {
    using State = decltype(type);
    constexpr int kVector = 16 / sizeof(State);
    const bool packs = p.states % kVector == 0 && can_pack(p.state, 3, kVector) &&
                       can_pack(p.A, 2, kVector) && can_pack(p.B, 2, kVector) &&
                       can_pack(p.C, 2, kVector);
    return packs ? update<State, kVector>(p, launch) : update<State, 1>(p, launch);
  });
}

}  // namespace pk::cuda
