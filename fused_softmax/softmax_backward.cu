// dx = scale * y * (dy - sum of y * dy). A row's lanes (softmax_lanes.cuh) hold y and dy in
// registers. A row that is too long for that is read once for the sum, and again for dx.
#include "fused_softmax/softmax_lanes.cuh"

namespace pk::softmax {
namespace {

#ifndef PACKS
#define PACKS 2
#endif
constexpr int kPacks = PACKS;

template <typename T>
struct Inputs {
  static constexpr int kCount = Lane<T>::kCount;
  Pack<T, kCount> y[kPacks], dy[kPacks];

  __device__ Inputs(const Problem& p, const Lane<T>& lane, int round) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      y[k] = lane.template load<T>(p.y, round * kPacks + k);
      dy[k] = lane.template load<T>(p.dy, round * kPacks + k);
    }
  }

  __device__ float product() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPacks * kCount; ++i)
      sum += y[i / kCount][i % kCount] * dy[i / kCount][i % kCount];
    return sum;
  }

  __device__ void store_dx(const Lane<T>& lane, int round, float mean, float scale) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      float dx[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) dx[i] = scale * y[k][i] * (dy[k][i] - mean);
      lane.store(round * kPacks + k, dx);
    }
  }
};

template <typename T>
__global__ __launch_bounds__(kMostLanes) void held_backward_kernel(const Problem p) {
  const Lane<T> lane(p, p.dx);
  Inputs<T> inputs(p, lane, 0);
  inputs.store_dx(lane, 0, sum_over_row(inputs.product()), p.scale);
}

template <typename T>
__global__ __launch_bounds__(kMostLanes) void streamed_backward_kernel(const Problem p) {
  const Lane<T> lane(p, p.dx);
  float sum = 0;
  for (int round = 0; round < p.rounds; ++round) sum += Inputs<T>(p, lane, round).product();
  const float mean = sum_over_row(sum);
  for (int round = p.rounds - 1; round >= 0; --round)  // What was read last is likeliest in L2.
    Inputs<T>(p, lane, round).store_dx(lane, round, mean, p.scale);
}

}  // namespace

PK_EXPORT int pk_softmax_backward_cuda(const pk_softmax_params* params, pk_launch* launch) {
  return dispatch(params->dx.dtype, [&](auto type) {
    using T = decltype(type);
    return launch_on_rows(held_backward_kernel<T>, streamed_backward_kernel<T>, kPacks, *params,
                          params->dx, launch);
  });
}

}  // namespace pk::softmax
