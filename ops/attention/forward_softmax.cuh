// The online softmax of a row tile: 16 rows of a warp's accumulators, whose layout mma.sync and
// wgmma share. Of each 8 keys, a lane holds keys 2 * (lane % 4) and the next, first in row lane / 4
// and then 8 rows below. Scores stay as q k^T gave them; the scale goes into the exponential.
#pragma once

#include "common/cuda/pack.cuh"
#include "ops/attention/dropout.h"
#include "ops/attention/forward_problem.cuh"

namespace pk::attention::forward {

// A row tile's place in its job.
struct Rows {
  const Problem& p;
  const Job& job;
  unsigned first, tile_heads;

  __device__ unsigned row(int half) const { return first + lane() / 4 + 8 * half; }
  __device__ int query(int half) const { return job.first_query + row(half) / tile_heads; }
  __device__ int head(int half) const { return job.first_head + row(half) % tile_heads; }
  __device__ bool exists(int half) const { return query(half) < p.end_query(job); }
  __device__ int64_t split_row(int half) const {
    return ((job.split * p.batch + job.sequence.batch) * p.heads + head(half)) * p.queries +
           query(half);
  }
};

// Of accumulator i, from the lane's first key.
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <typename M, int kCount>
__device__ void add_mask(float (&scores)[kCount], const Rows& rows, int first_key) {
  const Problem& p = rows.p;
  const float unscale = 1 / p.scale;
  const int key = first_key + lane() % 4 * 2, last_key = int(p.keys) - 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const M* row = address<M>(p.mask, rows.job.sequence.batch, rows.head(half),
                              min(rows.query(half), int(p.queries) - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 != half) continue;
      const float term = mask_term(row[min(key + column_of(i), last_key) * p.mask.stride[3]]);
      scores[i] = term == -INFINITY ? term : scores[i] + term * unscale;
    }
  }
}

template <int kCount>
__device__ void hide_outside_band(float (&scores)[kCount], const Rows& rows, int first_key) {
  static_assert(kCount <= 64);
  // A bit for each of the lane's keys in a row, set from `key` on.
  const auto from = [&](int key) {
    const unsigned column = max(key - first_key - lane() % 4 * 2, 0);
    return __funnelshift_lc(0, ~0u, column / 8 * 2 + min(column % 8, 2u));
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto seen = rows.job.sequence.keys_seen_by(rows.query(half), rows.query(half));
    const uint32_t hidden = ~from(seen.begin) | from(seen.end);
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      if (hidden >> bit & 1) scores[bit / 2 * 4 + 2 * half + bit % 2] = -INFINITY;
    }
  }
}

// Each lane turns the ranges of two keys into 16 bits each, one for a query, and hands them round.
template <int kCount>
__device__ void hide_in_ranges(float (&scores)[kCount], const Rows& rows, const Ranges* hidden) {
  const int first_query = rows.job.first_query + rows.first / rows.tile_heads;
  const int bits[2] = {rows.query(0) - first_query, rows.query(1) - first_query};
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (i % kWarp == 0) {
      const Ranges* pair = hidden + 2 * min(i + lane(), kCount - 1);
      own = (bits_of(Ranges(pair[0]), first_query) & 0xffff) | bits_of(Ranges(pair[1]), first_query)
                                                                   << 16;
    }
    const uint32_t word = __shfl_sync(kAllLanes, own, i % kWarp + lane() % 4);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (word >> bits[j / 2] & 1 << j % 2 * 16) scores[i + j] = -INFINITY;
    }
  }
}

template <int kCount>
__device__ void apply_dropout(float (&weights)[kCount], const Rows& rows, int first_key) {
  const Problem& p = rows.p;
  const uint64_t seed = Dropout::seed_of(p);
  const uint32_t threshold = Dropout::threshold_of(p.dropout), key = first_key + lane() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Dropout dropout(p, seed, rows.job.sequence.batch, rows.head(half), rows.query(half));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 == half && !dropout.keeps(key + column_of(i), threshold)) weights[i] = 0;
    }
  }
}

// Caps and masks a block's q k^T. With `has_ranges`, its keys' `hidden` replace the band.
template <bool kExtras, int kCount>
__device__ void mask_scores(float (&scores)[kCount], const Rows& rows, int first_key,
                            bool is_masked, bool has_ranges, const Ranges* hidden) {
  const Problem& p = rows.p;
  if (kExtras && p.softcap) {
    const float cap = float(p.softcap) / p.scale, inverse = 1 / cap;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = cap * hyperbolic_tangent(scores[i] * inverse);
  }
  if (!is_masked) return;
  if (kExtras && p.mask.data)
    with_mask_type(p.mask, [&](auto type) { add_mask<decltype(type)>(scores, rows, first_key); });
  has_ranges ? hide_in_ranges(scores, rows, hidden) : hide_outside_band(scores, rows, first_key);
}

// What turns a row tile's sums into its outputs.
struct Normalizer {
  float factors[2];  // 0 for a row that saw nothing.

  template <typename T, int kCount>
  __device__ void store(const float (&out)[kCount], const Rows& rows) const {
    const Problem& p = rows.p;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = factors[half];
      const int features = rows.exists(half) ? p.value_size : 0;
      if (p.splits > 1) {
        float* to = p.split_out + rows.split_row(half) * p.value_size + lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          const float2 pair{out[i + 2 * half] * factor, out[i + 2 * half + 1] * factor};
          if (2 * i < features)
            *reinterpret_cast<float2*>(to + 2 * i) = factor == 0 ? float2{} : pair;
        }
        continue;
      }
      T* to = address<T>(p.out, rows.job.sequence.batch, rows.query(half), rows.head(half));
#pragma unroll
      for (int first = 0; first < kCount; first += 16) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = out[first + i / 2 * 4 + i % 2 + 2 * half] * factor;
        auto pack = factor == 0 ? Pack<T, 8>{} : Pack<T, 8>::rounded(values);
        transpose_in_fours(pack.words);
        const int feature = 2 * first + lane() % 4 * 8;
        if (feature < features) pack.store(to + feature);
      }
    }
  }
};

// A row's peak follows its largest score only once that is far above it, so the outputs are seldom
// rescaled. Each row decides alone, and so does not depend on its neighbours.
class Softmax {
 public:
  // If it returns true, the outputs must be rescaled before this block's are added.
  template <int kCount>
  __device__ bool raise_peaks(const float (&scores)[kCount], float scale) {
    float chains[8], most[2];  // Four for each row, which hides the latency.
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      chains[i % 8] = i < 8 ? scores[i] : fmaxf(chains[i % 8], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = chains + 2 * half;
      most[half] = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])) * scale;
    }
    if (!__any_sync(kAllLanes, most[0] > peaks_[0] + kSlack || most[1] > peaks_[1] + kSlack))
      return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = warp_reduce(most[half], [](float a, float b) { return fmaxf(a, b); }, 4);
      const bool rises = peak > peaks_[half] + kSlack;
      factors_[half] = rises ? power_of_two(peaks_[half] - peak) : 1;
      totals_[half] *= factors_[half];
      peaks_[half] = rises ? peak : peaks_[half];
    }
    return true;
  }

  template <bool kExtras, int kCount>
  __device__ void to_weights(float (&scores)[kCount], const Rows& rows, int first_key) {
    const float scale = rows.p.scale_in_base_2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float peak = peaks_[i / 2 % 2], base = peak == -INFINITY ? 0 : peak;
      totals_[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], scale, -base));
    }
    asm volatile("" : "+f"(totals_[0]), "+f"(totals_[1]));  // Adds between the exponentials.
    if (kExtras && rows.p.dropout) apply_dropout(scores, rows, first_key);
  }

  template <int kCount>
  __device__ void rescale(float (&out)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= factors_[i / 2 % 2];
  }

  // Stores the rows' lse.
  __device__ Normalizer finish(const Rows& rows) const {
    const Problem& p = rows.p;
    Normalizer normalizer;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own_total = sum_lanes(totals_[half], 4);
      const float total = rows.job.sequence.is_valid ? own_total : NAN;
      normalizer.factors[half] = total == 0 ? 0 : reciprocal(total * (1 - float(p.dropout)));
      float* to = p.splits > 1 ? p.split_lse + rows.split_row(half)
                               : address<float>(p.lse, rows.job.sequence.batch, rows.head(half),
                                                rows.query(half));
      if (rows.exists(half) && lane() % 4 == 0) *to = (peaks_[half] + __log2f(total)) * kLn2;
    }
    return normalizer;
  }

 private:
  static constexpr float kSlack = 8;  // Weights stay below 2^8, which fp16 holds.

  float peaks_[2] = {-INFINITY, -INFINITY};  // Scaled, in base 2.
  float totals_[2] = {};                     // Of this lane's keys.
  float factors_[2] = {};
};

}  // namespace pk::attention::forward
