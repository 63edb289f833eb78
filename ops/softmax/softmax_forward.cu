// y = softmax(scale * x + mask). A row's lanes (softmax_lanes.cuh) hold its scores in registers. A
// row that is too long for that is read once for its maximum and sum, and again for y.
#include "common/functions.h"
#include "ops/softmax/softmax_dense.cuh"
#include "ops/softmax/softmax_lanes.cuh"
#include "ops/softmax/valid_dtypes.h"

namespace pk::softmax {
namespace {

// M is the mask's element.
template <typename T, typename M, bool kRagged>
struct Scores {
  using Own = Lane<T, 4, kRagged>;
  const Own lane;
  float values[Own::kSize];

  __device__ Scores(const Problem& p, int round) : lane(p, p.y, round) {
    constexpr bool kMasked = !std::is_same_v<M, NoMask>;
    const auto x = lane.template load<T>(p.x);
    typename Own::template Elements<std::conditional_t<kMasked, M, T>> mask;
    if constexpr (kMasked) mask = lane.template load<M>(p.mask);
    const float scale = p.scale;
#pragma unroll
    for (int n = 0; n < Own::kSize; ++n) {
      values[n] = x.value(n) * scale;
      if constexpr (std::is_same_v<M, uint8_t>) {
        if (mask[n]) values[n] = -INFINITY;
      } else if constexpr (kMasked) {
        values[n] += mask.value(n);
      }
      if (!lane.is_visible(n)) values[n] = -INFINITY;
    }
  }

  __device__ float largest() const {
    float result = -INFINITY;
#pragma unroll
    for (const float value : values) result = fmaxf(result, value);
    return result;
  }

  // Returns their sum.
  __device__ float exponentiate(float largest) {
    float sum = 0;
#pragma unroll
    for (float& value : values) sum += value = power_of_two((value - pivot(largest)) * kLog2E);
    return sum;
  }

  __device__ void store(float factor) const {
    lane.store([&](int n) { return values[n] * factor; });
  }
};

template <typename Held>
__global__ __launch_bounds__(kMostLanes) void held_forward_kernel(const Problem p) {
  Held scores(p, 0);
  const float total = sum_over_row(scores.exponentiate(largest_of_row(scores.largest())));
  scores.store(reciprocal_or_zero(total));
}

template <typename Held>
__global__ __launch_bounds__(kMostLanes) void streamed_forward_kernel(const Problem p) {
  float largest = -INFINITY, sum = 0;
  const auto raise_to = [&](float value) {
    sum *= power_of_two((largest - pivot(value)) * kLog2E);
    largest = value;
  };
  for (int round = 0; round < p.rounds; ++round) {
    Held scores(p, round);
    raise_to(fmaxf(largest, scores.largest()));
    sum += scores.exponentiate(largest);
  }
  raise_to(largest_of_row(largest));
  const float factor = reciprocal_or_zero(sum_over_row(sum));
  for (int round = p.rounds - 1; round >= 0; --round) {  // What was read last is likeliest in L2.
    Held scores(p, round);
    scores.exponentiate(largest);
    scores.store(factor);
  }
}

template <typename Held>
int launch_forward(const pk_softmax_params& p, const pk_launch* context) {
  return launch_on_rows<typename Held::Own>(held_forward_kernel<Held>,
                                            streamed_forward_kernel<Held>, p, p.y, context);
}

}  // namespace

PK_EXPORT int pk_softmax_forward_cuda(const pk_softmax_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_softmax_params& p = *params;
  return dispatch(p.y.dtype, [&](auto type) {
    const auto with_mask = [&](auto element) {
      using T = decltype(type);
      using M = decltype(element);
      if (is_ragged<T>(p)) return launch_forward<Scores<T, M, true>>(p, launch);
      if (dense::serves_forward<T, M>(p)) return dense::launch_forward<T, M>(p, launch);
      return launch_forward<Scores<T, M, false>>(p, launch);
    };
    if (!p.mask.data) return with_mask(NoMask{});
    return p.mask.dtype == PK_UINT8 ? with_mask(uint8_t{}) : dispatch(p.mask.dtype, with_mask);
  });
}

}  // namespace pk::softmax
