// What both GPU kernels do to a warp's accumulators, whose layout mma.sync and wgmma share.
//
// A row tile is 16 rows, which are keys here. Of each 8 columns, a lane holds columns 2 * (lane %
// 4) and the next, first in row lane / 4 and then 8 rows below.
#pragma once

#include "common/cuda/pack.cuh"
#include "common/functions.h"
#include "ops/attention/backward_problem.cuh"

namespace pk::attention {

template <typename M, int kCount>
__device__ void load_mask(float (&scores)[kCount], const Problem& p, int batch, int head, int key,
                          int query) {
  const float unscale = 1 / p.scale;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = min(query + i / 4 * 8 + i % 2, int(p.queries) - 1);
    const int column = min(key + i / 2 % 2 * 8, int(p.keys) - 1);
    const M element = *address<M>(p.mask, batch, head, row, column);
    if constexpr (std::is_same_v<M, uint8_t>) {
      scores[i] = mask_term(element);
    } else {
      scores[i] = to_float(element) * unscale;
    }
  }
}

// Starts a row tile's q k^T from the mask's terms, so that the product's accumulation applies them.
template <bool kGeneral, int kCount>
__device__ void start_from_mask(float (&scores)[kCount], const Problem& p, int batch, int head,
                                int plan, const Span& span, int first_key, int first_query) {
  const int key = first_key + lane() / 4, query = first_query + lane() % 4 * 2;
  const Ranges* own = p.hidden + int64_t{plan} * p.blocks * p.block_keys + key;
  const Ranges hidden[2] = {own[0], own[8]};
  const auto load = [&](auto type) {
    load_mask<decltype(type)>(scores, p, batch, head, key + span.key_shift,
                              query + span.query_shift);
  };
  if (!p.mask.data) {
    for (float& score : scores) score = 0;
  } else if (kGeneral && p.mask.dtype == PK_UINT8) {
    load(uint8_t{});
  } else if (p.mask.dtype == PK_FLOAT32) {
    load(float{});
  } else if (p.mask.dtype == PK_FLOAT16) {
    load(Half{});
  } else {
    load(BFloat16{});
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int column = i / 4 * 8 + i % 2;
    if (bits_of(hidden[i / 2 % 2], query + column / 32 * 32) >> column % 32 & 1)
      scores[i] = -INFINITY;
  }
}

enum Term { kLseTerm, kDeltaTerm };

// A lane's word of the left operand that, times the queries' RowTerms, gives one of the two.
__device__ inline uint32_t selector(Term which) {
  constexpr uint32_t kTwoOnes = 0x3f803f80;
  return lane() / 2 % 2 == which ? kTwoOnes : 0;
}

template <int kCount>
__device__ void to_weights(float (&scores)[kCount], const Problem& p) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = power_of_two(scores[i] * p.scale_in_base_2);
}

// Leaves out the scale, which dq and dk get at the end.
template <int kCount>
__device__ void to_score_gradients(float (&products)[kCount], const float (&weights)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) products[i] *= weights[i];
}

// Stores a row tile of a job's dk or dv: to the gradient, or to its sums if the job has only a
// part.
template <typename T, bool kByLane, int kCount>
__device__ void store_row_tile(const float (&row_tile)[kCount], float factor, const Problem& p,
                               const pk_tensor& gradient, int64_t size, const Accumulator& sums,
                               Job job, const Span& span, int first_key, int first_feature) {
  if (p.splits > 1) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      float* to = sums.fragment(job.head_split, first_key, first_feature + 2 * i);
      if constexpr (kByLane) {
        Pack<float, 4>::rounded(row_tile + i).store(to + 4 * lane());
      } else {
        for (int j = 0; j < 4; ++j) to[j * kWarp + lane()] = row_tile[i + j];
      }
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = first_key + span.key_shift + lane() / 4 + 8 * half;
    T* row = address<T>(gradient, p.batch_of(job), key, p.key_head_of(job));
#pragma unroll
    for (int first = 0; first < kCount; first += 16) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = row_tile[first + i / 2 * 4 + 2 * half + i % 2] * factor;
      auto pack = Pack<T, 8>::rounded(values);
      transpose_in_fours(pack.words);
      const int feature = first_feature + 2 * first + lane() % 4 * 8;
      if (key < span.end_of_cache && feature < size) pack.store(row + feature);
    }
  }
}

}  // namespace pk::attention
