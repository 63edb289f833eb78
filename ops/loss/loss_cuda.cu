// Cross-entropy on the GPU (loss.h). A thread block owns one token, and its threads take the
// 16-byte packs of the logits in turn, each with a running peak and sum. Elements before the first
// whole pack and after the last go one by one, so an odd vocabulary is as fast as any. Where one
// kernel runs both passes, the last packs wait in shared memory, and the first come back from L2.
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "ops/loss/token.h"

namespace pk::loss {
namespace {

using namespace pk::cuda;

constexpr int kMostThreads = 1024, kInFlight = 4;

enum Pass { kOnlyPass, kFirstPass, kSecondPass };

// Calls body(logits, first column) with an array of floats for each of this thread's parts. Between
// two passes, the last `held` packs stay in shared memory.
template <typename T, bool kExtras, Pass kPass, typename Body>
__device__ void for_each_part(const Params& p, const Token& token, bool packs, int held,
                              const Body& body) {
  extern __shared__ uint4 kept[];
  constexpr int kCount = 16 / sizeof(T);
  const T* row = address<T>(p.logits, token.batch, token.index);
  const int64_t lead = packs && p.width <= INT_MAX
                           ? lesser(p.width, -reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T))
                           : p.width;
  const int count = (p.width - lead) / kCount, threads = blockDim.x, first_kept = count - held;
  const auto* from = reinterpret_cast<const uint4*>(row + lead);
  for (int first = threadIdx.x; first < count; first += kInFlight * threads) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0, n = first; i < kInFlight; ++i, n += threads) {
      const bool is_kept = kPass != kOnlyPass && n >= first_kept;
      if (n < count && !is_kept) loaded[i] = from[n];
      if (n < count && is_kept)
        loaded[i] = kPass == kFirstPass ? __ldcs(from + n) : kept[n - first_kept];
    }
#pragma unroll
    for (int i = 0, n = first; i < kInFlight && n < count; ++i, n += threads) {
      if (kPass == kFirstPass && n >= first_kept) kept[n - first_kept] = loaded[i];
      const int64_t column = lead + int64_t{n} * kCount;
      float logits[kCount];
      bit_cast<Pack<T, kCount>>(loaded[i]).unpack(logits);
      if (kExtras && p.bias.data) {
#pragma unroll
        for (int j = 0; j < kCount; ++j) logits[j] += read(p.bias, column + j);
      }
      body(logits, column);
    }
  }
  const int64_t end = lead + int64_t{count} * kCount;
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

template <typename T, bool kExtras, Pass kPass>
__device__ void forward(const Params& p, const Token& token, int held) {
  __shared__ float shared[3][kWarp];
  const bool caps = p.softcap;
  Sums sums;
  if (!token.is_ignored) {
    for_each_part<T, kExtras, kPass>(
        p, token, p.logits.stride[2] == 1, held, [&](auto& logits, int64_t) {
          float peak = -INFINITY;
          for (float& x : logits)
            peak = fmaxf(peak, x = kExtras && caps ? capped(x, p.softcap) : x);
          const float base = sums.raise_peak(peak);
          for (float x : logits)
            sums.weights += power_of_two((x - base) * kLog2E), sums.logits += kExtras ? x : -0.f;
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

template <typename T, bool kExtras, Pass kPass>
__device__ void backward(const Params& p, const Token& token, int held) {
  T* to = address<T>(p.dlogits, token.batch, token.index);
  if (token.is_ignored) {
    for (int64_t i = threadIdx.x; i < p.width; i += blockDim.x) to[i * p.dlogits.stride[2]] = T{};
    return;
  }
  const Gradient gradient(p, token);
  const bool caps = p.softcap;
  const auto apart = reinterpret_cast<uintptr_t>(to) -
                     reinterpret_cast<uintptr_t>(address<T>(p.logits, token.batch, token.index));
  const bool packs = p.logits.stride[2] == 1 && p.dlogits.stride[2] == 1 && apart % 16 == 0;
  for_each_part<T, kExtras, kPass>(p, token, packs, held, [&](auto& logits, int64_t first) {
    constexpr int kCount = sizeof(logits) / sizeof(float);
    const uint64_t label = token.column - first;
    const auto apply = [&](const auto& of) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) logits[i] = of(logits[i], i);
    };
    if (kExtras && caps) {
      apply([&](float x, int i) { return gradient.of<true>(x, i == label); });
    } else if (label < kCount) {
      apply([&](float x, int i) { return gradient.of<false>(x, i == label); });
    } else {
      apply([&](float x, int) { return gradient.of<false>(x, false); });
    }
    Pack<T, kCount>::rounded(logits).store(to + (kCount > 1 ? first : first * p.dlogits.stride[2]));
  });
}

template <typename T, bool kExtras>
__global__ __launch_bounds__(kMostThreads) void forward_kernel(const Params p) {
  forward<T, kExtras, kOnlyPass>(p, Token(p, blockIdx.x), 0);
}

template <typename T, bool kExtras>
__global__ __launch_bounds__(kMostThreads) void backward_kernel(const Params p) {
  backward<T, kExtras, kOnlyPass>(p, Token(p, blockIdx.x), 0);
}

template <typename T, bool kExtras>
__global__ __launch_bounds__(kMostThreads) void forward_backward_kernel(const Params p, int held) {
  const Token token(p, blockIdx.x);
  forward<T, kExtras, kFirstPass>(p, token, held);
  __syncthreads();  // For the token's lse.
  backward<T, kExtras, kSecondPass>(p, token, held);
}

bool has_extras(const Params& p) { return p.softcap || p.bias.data || p.label_smoothing; }

Grid grid_for(const Params& p, unsigned most_threads = kMostThreads) {
  unsigned threads = kWarp;
  while (threads < most_threads && threads * kInFlight * 8 < p.width) threads *= 2;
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
    // Two thread blocks on a multiprocessor hide each other's last sums.
    return launch(has_extras(p) ? forward_kernel<T, true> : forward_kernel<T, false>,
                  grid_for(p, kMostThreads / 2), context, p);
  }));
  return launch(reduce_kernel, {p.loss.data || p.divisor.data ? 1 : 0, kMostThreads}, context, p);
}

PK_EXPORT int pk_cross_entropy_backward_cuda(const Params* params, pk_launch* context) {
  const Params& p = *params;
  if (!has_valid_dtypes(p)) return PK_UNSUPPORTED_DTYPE;
  return dispatch(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    return launch(has_extras(p) ? backward_kernel<T, true> : backward_kernel<T, false>, grid_for(p),
                  context, p);
  });
}

PK_EXPORT int pk_cross_entropy_forward_backward_cuda(const Params* params, pk_launch* context) {
  const Params& p = *params;
  PK_RETURN_IF_FAILED(status_of_both_passes(p));
  return dispatch(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    Grid grid = grid_for(p);
    constexpr int kStaticBytes = 1024;
    const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticBytes;
    const int held = lesser(p.width * int64_t{sizeof(T)}, room) / sizeof(uint4);
    grid.shared_bytes = held * sizeof(uint4);
    return launch(
        has_extras(p) ? forward_backward_kernel<T, true> : forward_backward_kernel<T, false>, grid,
        context, p, held);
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
