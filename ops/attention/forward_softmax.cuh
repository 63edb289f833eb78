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
__device__ void hide_in_ranges(float (&scores)[kCount], const Rows& rows, int first_key) {
  const Problem& p = rows.p;
  const Ranges* hidden =
      p.hidden + int64_t{p.plan_of(rows.job)} * p.blocks * p.block_keys + first_key;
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

class Softmax {
 public:
  // Turns a block's q k^T into weights. The outputs must then be rescaled before these are added.
  // Without kExtras there must be no mask, cap or dropout.
  template <bool kExtras, int kCount>
  __device__ void update(float (&scores)[kCount], const Rows& rows, int first_key, bool is_masked) {
    const Problem& p = rows.p;
    if (kExtras && p.softcap) {
      const float cap = float(p.softcap) / p.scale, inverse = 1 / cap;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = cap * hyperbolic_tangent(scores[i] * inverse);
    }
    if (is_masked) {
      if (kExtras && p.mask.data)
        with_mask_type(p.mask,
                       [&](auto type) { add_mask<decltype(type)>(scores, rows, first_key); });
      p.row_bounds.data ? hide_in_ranges(scores, rows, first_key)
                        : hide_outside_band(scores, rows, first_key);
    }
    to_weights(scores, p.scale_in_base_2);
    if (kExtras && p.dropout) apply_dropout(scores, rows, first_key);
  }

  template <int kCount>
  __device__ void rescale(float (&out)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= factors_[i / 2 % 2];
  }

  template <typename T, int kCount>
  __device__ void store(const float (&out)[kCount], const Rows& rows) const {
    const Problem& p = rows.p;
    const Job& job = rows.job;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own_total = sum_lanes(totals_[half], 4);
      const float total = job.sequence.is_valid ? own_total : NAN;
      const float factor = reciprocal(total * (1 - float(p.dropout)));
      const float lse = (peaks_[half] + __log2f(total)) * kLn2;
      const int batch = job.sequence.batch, head = rows.head(half), query = rows.query(half);
      const bool exists = query < p.end_query(job);
      const auto result = [&](int i) { return total == 0 ? 0 : out[i + 2 * half] * factor; };
      if (p.splits > 1) {
        const int64_t row = ((job.split * p.batch + batch) * p.heads + head) * p.queries + query;
        if (exists && lane() % 4 == 0) p.split_lse[row] = lse;
        float* to = p.split_out + row * p.value_size + lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          if (exists && 2 * i < p.value_size)
            *reinterpret_cast<float2*>(to + 2 * i) = {result(i), result(i + 1)};
        }
        continue;
      }
      if (exists && lane() % 4 == 0) *address<float>(p.lse, batch, head, query) = lse;
      T* to = address<T>(p.out, batch, query, head);
#pragma unroll
      for (int first = 0; first < kCount; first += 16) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = result(first + i / 2 * 4 + i % 2);
        auto pack = Pack<T, 8>::rounded(values);
        transpose_in_fours(pack.words);
        const int feature = 2 * first + lane() % 4 * 8;
        if (exists && feature < p.value_size) pack.store(to + feature);
      }
    }
  }

 private:
  template <int kCount>
  __device__ void to_weights(float (&scores)[kCount], float scale) {
    float most[2] = {-INFINITY, -INFINITY}, bases[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) most[i / 2 % 2] = fmaxf(most[i / 2 % 2], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = warp_reduce(most[half], [](float a, float b) { return fmaxf(a, b); }, 4);
      const float peak = fmaxf(peaks_[half], own * scale);
      bases[half] = peak == -INFINITY ? 0 : peak;
      factors_[half] = power_of_two(peaks_[half] - bases[half]);
      totals_[half] *= factors_[half];
      peaks_[half] = peak;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      totals_[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], scale, -bases[i / 2 % 2]));
  }

  float peaks_[2] = {-INFINITY, -INFINITY};  // Scaled, in base 2.
  float totals_[2] = {};                     // Of this lane's keys.
  float factors_[2] = {};
};

}  // namespace pk::attention::forward
