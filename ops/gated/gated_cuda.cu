// y = activation(gate) * up, dgate = dy * up * activation'(gate) and dup = dy * activation(gate).
// A thread owns one pack of a row: 16 bytes, or one element if some tensor's layout has no packs.
// A thread block owns part of one row, or several short ones.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "ops/gated/problem.h"

namespace pk::gated {
namespace {

using namespace pk::cuda;

constexpr int kThreads = 256;

template <typename T, int kCount, typename Activation, bool kIsBackward>
__global__ __launch_bounds__(kThreads) void gated_kernel(const pk_gated_params p,
                                                         unsigned row_blocks) {
  using Values = Pack<T, kCount>;
  const int64_t index = int64_t{blockIdx.x / row_blocks} * blockDim.y + threadIdx.y;
  const int64_t column = (int64_t{blockIdx.x % row_blocks} * blockDim.x + threadIdx.x) * kCount;
  if (index >= p.shape[0] * p.shape[1] * p.shape[2] || column >= p.shape[3]) return;
  const Row row(p, index);
  const auto own = [&](const pk_tensor& t) { return address<T>(t, row.i, row.j, row.k, column); };
  const Values gate = Values::load(own(p.gate)), up = Values::load(own(p.up));
  if constexpr (kIsBackward) {
    const Values dy = Values::load(own(p.dy));
    float dgate[kCount], dup[kCount], y[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Activated activated = Activation::at(gate[i]);
      dgate[i] = dy[i] * up[i] * activated.slope;
      dup[i] = dy[i] * activated.value;
      y[i] = activated.value * up[i];
    }
    Values::rounded(dgate).store(own(p.dgate));
    Values::rounded(dup).store(own(p.dup));
    if (p.recomputed_y.data) Values::rounded(y).store(own(p.recomputed_y));
  } else {
    float y[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) y[i] = Activation::at(gate[i]).value * up[i];
    Values::rounded(y).store(own(p.y));
  }
}

template <bool kIsBackward>
int run(const pk_gated_params& p, const pk_launch* context) {
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  return dispatch(p.gate.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kCount = 16 / sizeof(T);
    bool packs = p.shape[3] % kCount == 0;
    for (const pk_tensor& t : {p.gate, p.up, p.y, p.dy, p.dgate, p.dup, p.recomputed_y})
      packs &= can_pack(t, 3, kCount);
    const int64_t columns = p.shape[3] / (packs ? kCount : 1);
    dim3 block(kThreads);
    while (block.x / 2 >= columns && block.x > 1) block.x /= 2, block.y *= 2;
    const int64_t row_blocks = ceil_div(columns, block.x);
    const Grid grid{ceil_div(p.shape[0] * p.shape[1] * p.shape[2], block.y) * row_blocks, block};
    return with_activation(p, [&](auto activation) {
      using A = decltype(activation);
      return launch(
          packs ? gated_kernel<T, kCount, A, kIsBackward> : gated_kernel<T, 1, A, kIsBackward>,
          grid, context, p, row_blocks);
    });
  });
}

}  // namespace

PK_EXPORT int pk_gated_forward_cuda(const pk_gated_params* p, pk_launch* launch) {
  return run<false>(*p, launch);
}

PK_EXPORT int pk_gated_backward_cuda(const pk_gated_params* p, pk_launch* launch) {
  return run<true>(*p, launch);
}

}  // namespace pk::gated
