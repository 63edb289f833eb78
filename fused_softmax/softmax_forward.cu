// y = softmax(scale * x + mask). A row's lanes (softmax_lanes.cuh) hold its scores in registers. A
// row that is too long for that is read once for its maximum and sum, and again for y.
#include "common/functions.h"
#include "fused_softmax/softmax_lanes.cuh"

namespace pk::softmax {
namespace {

#ifndef PACKS
#define PACKS 4
#endif
constexpr int kPacks = PACKS;

struct NoMask {};

// M is the mask's element.
template <typename T, typename M>
struct Scores {
  static constexpr int kCount = Lane<T>::kCount;
  float values[kPacks][kCount];

  __device__ Scores(const Problem& p, const Lane<T>& lane, int round) {
    constexpr bool kMasked = !std::is_same_v<M, NoMask>;
    Pack<T, kCount> x[kPacks];
    Pack<std::conditional_t<kMasked, M, T>, kCount> mask[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      x[k] = lane.template load<T>(p.x, round * kPacks + k);
      if constexpr (kMasked) mask[k] = lane.template load<M>(p.mask, round * kPacks + k);
    }
    const float scale = p.scale;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[k][i] = x[k][i] * scale;
        if constexpr (std::is_same_v<M, uint8_t>) {
          if (mask[k].element(i)) values[k][i] = -INFINITY;
        } else if constexpr (kMasked) {
          values[k][i] += mask[k][i];
        }
      }
      if (lane.is_whole(round * kPacks + k)) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (!lane.is_visible(round * kPacks + k, i)) values[k][i] = -INFINITY;
      }
    }
  }

  __device__ float largest() const {
    float result = -INFINITY;
#pragma unroll
    for (int i = 0; i < kPacks * kCount; ++i)
      result = fmaxf(result, values[i / kCount][i % kCount]);
    return result;
  }

  // Returns their sum.
  __device__ float exponentiate(float largest) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPacks * kCount; ++i) {
      float& value = values[i / kCount][i % kCount];
      sum += value = power_of_two((value - pivot(largest)) * kLog2E);
    }
    return sum;
  }

  __device__ void store(const Lane<T>& lane, int round, float factor) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[k][i] *= factor;
      lane.store(round * kPacks + k, values[k]);
    }
  }
};

__device__ float largest_of_row(float value) {
  return over_row(value, [](float a, float b) { return fmaxf(a, b); });
}

template <typename T, typename M>
__global__ __launch_bounds__(kMostLanes) void held_forward_kernel(const Problem p) {
  const Lane<T> lane(p, p.y);
  Scores<T, M> scores(p, lane, 0);
  const float total = sum_over_row(scores.exponentiate(largest_of_row(scores.largest())));
  scores.store(lane, 0, reciprocal_or_zero(total));
}

template <typename T, typename M>
__global__ __launch_bounds__(kMostLanes) void streamed_forward_kernel(const Problem p) {
  const Lane<T> lane(p, p.y);
  float largest = -INFINITY, sum = 0;
  const auto raise_to = [&](float value) {
    sum *= power_of_two((largest - pivot(value)) * kLog2E);
    largest = value;
  };
  for (int round = 0; round < p.rounds; ++round) {
    Scores<T, M> scores(p, lane, round);
    raise_to(fmaxf(largest, scores.largest()));
    sum += scores.exponentiate(largest);
  }
  raise_to(largest_of_row(largest));
  const float factor = reciprocal_or_zero(sum_over_row(sum));
  for (int round = p.rounds - 1; round >= 0; --round) {  // What was read last is likeliest in L2.
    Scores<T, M> scores(p, lane, round);
    scores.exponentiate(largest);
    scores.store(lane, round, factor);
  }
}

}  // namespace

PK_EXPORT int pk_softmax_forward_cuda(const pk_softmax_params* params, pk_launch* launch) {
  const pk_softmax_params& p = *params;
  return dispatch(p.y.dtype, [&](auto type) {
    const auto with_mask = [&](auto element) {
      using T = decltype(type);
      using M = decltype(element);
      return launch_on_rows(held_forward_kernel<T, M>, streamed_forward_kernel<T, M>, kPacks, p,
                            p.y, launch);
    };
    if (!p.mask.data) return with_mask(NoMask{});
    return p.mask.dtype == PK_UINT8 ? with_mask(uint8_t{}) : dispatch(p.mask.dtype, with_mask);
  });
}

}  // namespace pk::softmax
