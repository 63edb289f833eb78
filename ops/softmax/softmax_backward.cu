// dx = scale * y * (dy - sum of y * dy). A row's lanes (softmax_lanes.cuh) hold y and dy in
// registers. A row that is too long for that is read once for the sum, and again for dx.
#include "ops/softmax/softmax_dense.cuh"
#include "ops/softmax/softmax_lanes.cuh"
#include "ops/softmax/valid_dtypes.h"

namespace pk::softmax {
namespace {

template <typename T, typename Own>
struct Inputs {
  static constexpr bool kHasEnds = Own::kEnds;

  const Own lane;
  float y[Own::kSize], dy[Own::kSize];  // dy is 0 where y is.

  __device__ Inputs(const Problem& p, int round) : lane(p, p.dx, round) {
    const auto given_y = lane.load_visible(p.y), given_dy = lane.template load<T>(p.dy);
#pragma unroll
    for (int n = 0; n < Own::kSize; ++n)
      y[n] = given_y.value(n), dy[n] = y[n] == 0 ? 0 : given_dy.value(n);
  }

  __device__ float product() const {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < Own::kSize; ++n) sum += y[n] * dy[n];
    return sum;
  }

  __device__ void store_dx(float mean, float scale) const {
    if (isfinite(mean)) return lane.store([&](int n) { return scale * y[n] * (dy[n] - mean); });
    lane.store([&](int n) { return weighted(scale * y[n], dy[n] - mean); });
  }
};

// Speed follows the rows in flight, and two more registers would cost a fifth of them.
template <typename Held>
#if CUDART_VERSION >= 12040
__maxnreg__(Held::kHasEnds ? 64 : 48)
#else
__launch_bounds__(kMostLanes)
#endif
    __global__ void held_backward_kernel(const Problem p) {
  const Held inputs(p, 0);
  inputs.store_dx(sum_over_row(inputs.product()), p.scale);
}

template <typename Held>
__global__ __launch_bounds__(kMostLanes) void streamed_backward_kernel(const Problem p) {
  float sum = 0;
  for (int round = 0; round < p.rounds; ++round) sum += Held(p, round).product();
  const float mean = sum_over_row(sum);
  for (int round = p.rounds - 1; round >= 0; --round)  // What was read last is likeliest in L2.
    Held(p, round).store_dx(mean, p.scale);
}

template <typename T, bool kRagged>
int launch_backward(const pk_softmax_params& p, const pk_launch* context) {
  using Own = Lane<T, 2, kRagged>;
  return launch_on_rows<Own>(held_backward_kernel<Inputs<T, Own>>,
                             streamed_backward_kernel<Inputs<T, Own>>, p, p.dx, context);
}

}  // namespace

PK_EXPORT int pk_softmax_backward_cuda(const pk_softmax_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_softmax_params& p = *params;
  return dispatch(p.dx.dtype, [&](auto type) {
    using T = decltype(type);
    if (is_ragged<T>(p)) return launch_backward<T, true>(p, launch);
    if (dense::serves_backward<T>(p)) return dense::launch_backward<T>(p, launch);
    return launch_backward<T, false>(p, launch);
  });
}

}  // namespace pk::softmax
