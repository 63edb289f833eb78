// Cross-entropy on the GPU (loss.h). A thread block owns one token, and its threads take the
// 16-byte packs of the logits in turn, each with a running peak and sum. Elements before the first
// whole pack and after the last go one by one, so an odd vocabulary is as fast as any.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "ops/loss/token.h"

namespace pk::loss {
namespace {

using namespace pk::cuda;

constexpr int kMostThreads = 512, kInFlight = 4;

// Calls body(logits, first column) with an array of floats for each of this thread's parts.
template <typename T, typename Body>
__device__ void for_each_part(const Params& p, const Token& token, bool packs, const Body& body) {
  constexpr int kCount = 16 / sizeof(T);
  const T* row = address<T>(p.logits, token.batch, token.index);
  const int64_t lead =
      packs ? lesser(p.width, -reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)) : p.width;
  const int64_t end = lead + (p.width - lead) / kCount * kCount, step = blockDim.x * kCount;
  for (int64_t first = lead + threadIdx.x * kCount; first < end; first += kInFlight * step) {
    Pack<T, kCount> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step < end) loaded[i] = Pack<T, kCount>::load(row + first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step >= end) break;
      float logits[kCount];
      loaded[i].unpack(logits);
      if (p.bias.data) {
#pragma unroll
        for (int j = 0; j < kCount; ++j) logits[j] += read(p.bias, first + i * step + j);
      }
      body(logits, first + i * step);
    }
  }
  for (int64_t i = threadIdx.x; i < p.width - (end - lead); i += blockDim.x) {
    const int64_t column = i < lead ? i : i - lead + end;
    float logit[1] = {to_float(row[column * p.logits.stride[2]]) + read_or_zero(p.bias, column)};
    body(logit, column);
  }
}

__device__ Sums over_warp(Sums sums) {
  sums.raise_peak(warp_reduce(sums.peak, [](float a, float b) { return fmaxf(a, b); }));
  return {sums.peak, sum_lanes(sums.weights), sum_lanes(sums.logits)};
}

template <typename T, bool kCaps>
__global__ __launch_bounds__(kMostThreads) void forward_kernel(const Params p) {
  __shared__ float shared[3][kWarp];
  const Token token(p, blockIdx.x);
  Sums sums;
  if (!token.is_ignored) {
    for_each_part<T>(p, token, p.logits.stride[2] == 1, [&](auto& logits, int64_t) {
      float peak = -INFINITY;
      for (float& x : logits) peak = fmaxf(peak, x = kCaps ? capped(x, p.softcap) : x);
      const float base = sums.raise_peak(peak);
      for (float x : logits) sums.weights += power_of_two((x - base) * kLog2E), sums.logits += x;
    });
  }
  sums = over_warp(sums);
  if (const int warp = threadIdx.x / kWarp; lane() == 0)
    shared[0][warp] = sums.peak, shared[1][warp] = sums.weights, shared[2][warp] = sums.logits;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const bool has_warp = lane() < blockDim.x / kWarp;
  sums =
      over_warp(has_warp ? Sums{shared[0][lane()], shared[1][lane()], shared[2][lane()]} : Sums{});
  if (threadIdx.x == 0) token.write_loss(p, sums);
}

// One thread block.
__global__ __launch_bounds__(kMostThreads) void reduce_kernel(const Params p) {
  __shared__ double totals[kMostThreads];
  __shared__ int counts[kMostThreads];
  const int own = threadIdx.x;
  double total = 0;
  int count = 0;
  for (int64_t row = own; row < p.batch * p.tokens; row += kMostThreads) {
    const Token token(p, row);
    total += read(p.losses, token.batch, token.index), count += !token.is_ignored;
  }
  for (int half = kMostThreads / 2; half > 0; half /= 2) {
    if (own >= half && own < 2 * half) totals[own] = total, counts[own] = count;
    __syncthreads();
    if (own < half) total += totals[own + half], count += counts[own + half];
  }
  if (own == 0) write_reduced(p, total, count);
}

template <typename T, bool kCaps>
__global__ __launch_bounds__(kMostThreads) void backward_kernel(const Params p) {
  const Token token(p, blockIdx.x);
  T* to = address<T>(p.dlogits, token.batch, token.index);
  if (token.is_ignored) {
    for (int64_t i = threadIdx.x; i < p.width; i += blockDim.x) to[i * p.dlogits.stride[2]] = T{};
    return;
  }
  const Gradient gradient(p, token);
  const auto apart = reinterpret_cast<uintptr_t>(to) -
                     reinterpret_cast<uintptr_t>(address<T>(p.logits, token.batch, token.index));
  const bool packs = p.logits.stride[2] == 1 && p.dlogits.stride[2] == 1 && apart % 16 == 0;
  for_each_part<T>(p, token, packs, [&](auto& logits, int64_t first) {
    constexpr int kCount = sizeof(logits) / sizeof(float);
    const int label = token.column < first ? -1 : lesser(token.column - first, kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits[i] = gradient.of<kCaps>(logits[i], i == label);
    Pack<T, kCount>::rounded(logits).store(to + first * p.dlogits.stride[2]);
  });
}

Grid grid_for(const Params& p) {
  unsigned threads = kWarp;
  while (threads < kMostThreads && threads * kInFlight * 8 < p.width) threads *= 2;
  return {p.batch * p.tokens, threads};
}

template <typename Sum, typename Term>
int accumulate(const pk_accumulate_params p, const pk_launch* context) {
  const int64_t packs = p.columns / 8;
  return for_each(p.rows * packs, context, [=] __device__(int64_t index) {
    const int64_t row = index / packs, column = index % packs * 8;
    Sum* to = address<Sum>(p.sums, row) + column;
    const auto terms = Pack<Term, 8>::load(address<Term>(p.terms, row) + column);
    float sums[8];
    Pack<Sum, 8>::load(to).unpack(sums);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += terms[i];
    Pack<Sum, 8>::rounded(sums).store(to);
  });
}

}  // namespace

PK_EXPORT int pk_cross_entropy_forward_cuda(const Params* params, pk_launch* context) {
  const Params& p = *params;
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  PK_RETURN_IF_FAILED(dispatch(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    return launch(p.softcap ? forward_kernel<T, true> : forward_kernel<T, false>, grid_for(p),
                  context, p);
  }));
  return launch(reduce_kernel, {p.loss.data || p.divisor.data ? 1 : 0, kMostThreads}, context, p);
}

PK_EXPORT int pk_cross_entropy_backward_cuda(const Params* params, pk_launch* context) {
  const Params& p = *params;
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  return dispatch(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    return launch(p.softcap ? backward_kernel<T, true> : backward_kernel<T, false>, grid_for(p),
                  context, p);
  });
}

PK_EXPORT int pk_accumulate_cuda(const pk_accumulate_params* params, pk_launch* context) {
  const pk_accumulate_params p = *params;
  if (!are_floats(p.sums, p.terms)) return PK_UNSUPPORTED_DTYPE;
  const bool packs = p.columns % 8 == 0 && can_pack(p.sums, 1, 8) && can_pack(p.terms, 1, 8);
  if (packs && (p.sums.dtype == p.terms.dtype || p.sums.dtype == PK_FLOAT32)) {
    return dispatch(p.terms.dtype, [&](auto type) {
      using T = decltype(type);
      return p.sums.dtype == PK_FLOAT32 ? accumulate<float, T>(p, context)
                                        : accumulate<T, T>(p, context);
    });
  }
  return for_each(p.rows * p.columns, context, [=] __device__(int64_t index) {
    const int64_t row = index / p.columns, column = index % p.columns;
    write(read(p.sums, row, column) + read(p.terms, row, column), p.sums, row, column);
  });
}

}  // namespace pk::loss
