// The soft cap, dropout and a mask's gradient, on a WarpTile of (key, query) scores.
#pragma once

#include "ops/attention/backward_problem.cuh"
#include "ops/attention/dropout.h"

namespace pk::attention {

// The first key and query of a visit.
struct Corner {
  Span span;
  int batch, head, key, query;
};

// Calls body(row tile, accumulator, key, query) for each of a lane's scores, a query at a time.
template <typename Scores, typename Body>
__device__ void for_each_score(const Corner& corner, const Body& body) {
#pragma unroll
  for (int column = 0; column < Scores::kWidth / 4; ++column) {
    const int query =
        corner.query + Scores::column() + column / 2 * 8 + lane() % 4 * 2 + column % 2;
#pragma unroll
    for (int row = 0; row < 2 * Scores::kRowTiles; ++row) {
      const int key = corner.key + Scores::row(row / 2) + lane() / 4 + row % 2 * 8;
      body(row / 2, column / 2 * 4 + row % 2 * 2 + column % 2, key, query);
    }
  }
}

// Calls body(one's accumulator, the other's, its number).
template <typename Scores, typename Body>
__device__ void for_each_pair(Scores& one, const Scores& other, const Body& body) {
  constexpr int kCount = Scores::kWidth / 2;
#pragma unroll
  for (int i = 0; i < Scores::kRowTiles * kCount; ++i)
    body(one.sums[i / kCount][i % kCount], other.sums[i / kCount][i % kCount], i);
}

template <typename Scores>
__device__ void add_capped(Scores& sums, const Scores& products, const Problem& p) {
  const float cap = float(p.softcap) / p.scale, inverse = 1 / cap;
  if (!p.softcap) return for_each_pair(sums, products, [](float& sum, float x, int) { sum += x; });
  for_each_pair(sums, products,
                [&](float& sum, float x, int) { sum += cap * hyperbolic_tangent(x * inverse); });
}

template <typename Scores>
__device__ void multiply_by_slope_of_cap(Scores& ds, const Scores& products, const Problem& p) {
  const float inverse = p.scale / float(p.softcap);
  for_each_pair(ds, products, [&](float& gradient, float x, int) {
    const float tangent = hyperbolic_tangent(x * inverse);
    gradient *= 1 - tangent * tangent;
  });
}

// A bit for each accumulator.
template <typename Scores>
__device__ uint64_t find_dropped(const Problem& p, const Corner& corner) {
  static_assert(Scores::kRowTiles * Scores::kWidth / 2 <= 64);
  const uint64_t seed = Dropout::seed_of(p);
  const uint32_t threshold = Dropout::threshold_of(p.dropout);
  uint64_t dropped = 0;
  for_each_score<Scores>(corner, [&](int row_tile, int i, int key, int query) {
    const bool keeps = Dropout(p, seed, corner.batch, corner.head, query).keeps(key, threshold);
    dropped |= uint64_t{!keeps} << (row_tile * Scores::kWidth / 2 + i);
  });
  return dropped;
}

template <typename Scores>
__device__ void apply_dropout(Scores& values, uint64_t dropped, const Problem& p) {
  const float factor = 1 / (1 - float(p.dropout));
  for_each_pair(values, values,
                [&](float& value, float, int i) { value = dropped >> i & 1 ? 0 : value * factor; });
}

template <typename Scores>
__device__ void store_mask_gradient(const Scores& ds, const Problem& p, const Corner& corner) {
  for_each_score<Scores>(corner, [&](int row_tile, int i, int key, int query) {
    if (key < corner.span.end_key && query < corner.span.end_query)
      *address<float>(p.dmask, corner.batch, corner.head, query, key) = ds.sums[row_tile][i];
  });
}

}  // namespace pk::attention
