// Merges the results of split keys: out = the sum over the splits of exp(their lse - lse) times
// their out.
#pragma once

#include "common/cuda/pack.cuh"
#include "ops/attention/forward_problem.cuh"

namespace pk::attention::forward {

constexpr int kSplitsInFlight = 4;

// 8 features of one row. A group of `lanes` lanes shares out the splits.
template <typename T>
__device__ void merge_splits(const Problem& p, int batch, int head, int query, int feature,
                             int lanes, bool stores) {
  const int first = threadIdx.x % lanes;
  const int rows = p.batch * p.heads * p.queries,
            row = (batch * p.heads + head) * p.queries + query;
  float peak = -INFINITY, total = 0, sums[8] = {};
  const auto raise_peak = [&](float raised) {
    const float factor = raised > peak ? power_of_two((peak - raised) * kLog2E) : 1;
    peak = fmaxf(peak, raised), total *= factor;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= factor;
  };
  for (int split = first; split < p.splits; split += kSplitsInFlight * lanes) {
    float lse[kSplitsInFlight];
    Pack<float, 8> values[kSplitsInFlight];
#pragma unroll
    for (int n = 0; n < kSplitsInFlight; ++n) {
      const int64_t own = (split + n * lanes) * rows + row;
      lse[n] = -INFINITY, values[n] = {};
      if (split + n * lanes >= p.splits) continue;
      lse[n] = p.split_lse[own];
      values[n] = Pack<float, 8>::load(p.split_out + own * p.value_size + feature);
    }
#pragma unroll
    for (int n = 0; n < kSplitsInFlight; ++n) {
      raise_peak(lse[n]);
      const float weight = lse[n] == -INFINITY ? 0 : power_of_two((lse[n] - peak) * kLog2E);
      total += weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += weight * values[n][i];
    }
  }
  raise_peak(warp_reduce(peak, [](float a, float b) { return fmaxf(a, b); }, lanes));
  total = sum_lanes(total, lanes);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = sum_lanes(sums[i], lanes) * (total == 0 ? 0 : 1 / total);
  if (first > 0 || !stores) return;
  Pack<T, 8>::rounded(sums).store(address<T>(p.out, batch, query, head) + feature);
  if (feature == 0) *address<float>(p.lse, batch, head, query) = peak + __logf(total);
}

}  // namespace pk::attention::forward
