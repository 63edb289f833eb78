// How the norm kernels share rows among threads: threadIdx.x runs along a row, threadIdx.y
// across the rows of a block.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "fused_ln/norm.h"

namespace pk::cuda {

// Elements per 16-byte access of the wider type.
template <typename X, typename Y>
constexpr int kNormVector = 16 / std::max(sizeof(X), sizeof(Y));

// A row gets `wanted` threads, rounded up to a power of two or to whole warps; short rows share
// a block of about `block_threads`.
inline dim3 row_block(int64_t wanted, int block_threads) {
  int threads = 1;
  while (threads < wanted && threads < kWarp) threads *= 2;
  if (wanted > kWarp) threads = ceil_div(wanted, kWarp) * kWarp;
  return dim3(threads, std::max(1, block_threads / threads));
}

// Sums over the threads of a row. The whole block must call.
class RowSum {
 public:
  template <int kCount>
  __device__ void operator()(float (&values)[kCount]) {
    // Calls alternate between two buffers, which saves a barrier before each reuse.
    __shared__ float warp_sums[2][kCount][kWarp];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sum_lanes(values[i], blockDim.x);
    if (blockDim.x <= kWarp) return;
    const int warps = blockDim.x / kWarp, first = threadIdx.y * warps, lane = threadIdx.x % kWarp;
    buffer_ ^= 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane == 0) warp_sums[buffer_][i][first + threadIdx.x / kWarp] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = sum_lanes(lane < warps ? warp_sums[buffer_][i][first + lane] : 0.f);
    }
  }

  __device__ float operator()(float value) {
    float values[] = {value};
    (*this)(values);
    return values[0];
  }

 private:
  int buffer_ = 0;
};

// Calls body(X{}, Y{}, vector), where vector is the widest access that the tensors allow.
template <typename Body>
int dispatch_norm(const pk_norm_params& p, const Body& body) {
  return dispatch(p.x.dtype, [&](auto x) {
    return dispatch(p.scale.dtype, [&](auto y) {
      using X = decltype(x);
      using Y = decltype(y);
      constexpr int kVector = kNormVector<X, Y>;
      // No model pairs fp16 with bf16, so that pair is not worth its compile time.
      if constexpr (std::is_same_v<X, Y> || sizeof(X) != sizeof(Y)) {
        if (p.width % kVector == 0 && can_pack(p.x, 1, kVector) && can_pack(p.dx, 1, kVector) &&
            can_pack(p.y, 1, kVector) && can_pack(p.dy, 1, kVector) &&
            can_pack(p.scale, 0, kVector) && can_pack(p.bias, 0, kVector)) {
          return body(x, y, std::integral_constant<int, kVector>{});
        }
      }
      return body(x, y, std::integral_constant<int, 1>{});
    });
  });
}

}  // namespace pk::cuda
