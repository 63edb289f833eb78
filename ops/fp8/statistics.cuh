// A norm's mean and invvar, within the first pass of its cast (cast_sm89.cu).
//
// Some of that pass's thread blocks take a row with each warp. They come a few bands of 128 rows
// before the squares of those rows, which then find x in L2, and wait only for blocks that have
// started.
#pragma once

#include "ops/fp8/cast_problem.cuh"

namespace pk::fp8 {

constexpr int kBlocksOfStatistics = kBlock / (kThreads / kWarp);  // For each band.

// One word, so it needs no fence. It is 0 until it is stored, as no invvar has all its bits set.
struct alignas(8) RowStatistics {
  float mean, invvar;

  __device__ void publish(uint64_t* to) const {
    *static_cast<volatile uint64_t*>(to) = ~bit_cast<uint64_t>(*this);
  }

  __device__ static RowStatistics await(const uint64_t* from) {
    uint64_t word;
    while (!(word = *static_cast<const volatile uint64_t*>(from))) continue;
    return bit_cast<RowStatistics>(~word);
  }
};

// Reads the row again from the caches if it is centred.
template <typename T>
__device__ void measure_row(const Problem& p, int64_t row) {
  constexpr int kInFlight = 16 / sizeof(T);
  if (row >= p.rows) return;
  const T* x = address<T>(p.x, row);
  const auto mean_of = [&](const auto& term) {
    const int64_t packed = p.reads_packs ? p.columns / kSide * kSide : 0;
    float total = 0;
    for (int64_t first = lane() * kSide; first < packed; first += kInFlight * kWarp * kSide) {
      Pack<T, kSide> packs[kInFlight];
      const int count = lesser(kInFlight, ceil_div(packed - first, kWarp * kSide));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (j < count) packs[j] = Pack<T, kSide>::load(x + first + j * kWarp * kSide);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (j >= count) break;
#pragma unroll
        for (int i = 0; i < kSide; ++i) total += term(packs[j][i]);
      }
    }
    for (int64_t column = packed + lane(); column < p.columns; column += kWarp)
      total += term(to_float(x[column * p.x.stride[1]]));
    return sum_lanes(total) / p.columns;
  };
  float mean = 0, variance;
  if (p.mean.data) {
    mean = mean_of([](float value) { return value; });
    variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
  } else {
    variance = mean_of([](float value) { return value * value; });
  }
  if (lane() > 0) return;
  const RowStatistics own{mean, rsqrtf(variance + float(p.epsilon))};
  own.publish(p.statistics + row);
  write(own.mean, p.mean, row), write(own.invvar, p.invvar, row);
}

// The index of this thread block's square, or -1 once it has done other work.
template <typename T>
__device__ int square_or_statistics(const Problem& p) {
  const unsigned band = blockIdx.x / (kBlocksOfStatistics + p.across);
  const int square = blockIdx.x % (kBlocksOfStatistics + p.across) - kBlocksOfStatistics;
  if (square >= 0) return band < p.lead ? -1 : int((band - p.lead) * p.across) + square;
  const int within = (square + kBlocksOfStatistics) * (kThreads / kWarp) + threadIdx.x / kWarp;
  measure_row<T>(p, int64_t{band} * kBlock + within);
  return -1;
}

}  // namespace pk::fp8
